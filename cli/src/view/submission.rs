use gauntlet_proto::json;
use gauntlet_proto::v1::{LatencyLevel, LatencyProfile, Stage, Standing, Submission};
use gauntlet_requests::engine::EngineKind;

use super::units::time;
use super::{failure, or_dash, table, units};

pub const NONE_TO_SHOW: &str = "There are no submissions to show. Add one with `gauntlet submit MODEL`.";
pub const MORE_ROWS: &str = "`--all` or `--limit N` prints more, and `--live` only the live.";

pub fn status(submission: &Submission) -> String {
    match submission.teardown_time {
        Some(teardown) => format!("{}, until its teardown at {}", submission.status(), time(Some(teardown))),
        None if submission.pinned => format!("{}, pinned", submission.status()),
        None => submission.status().to_string(),
    }
}

pub fn list(submissions: &[Submission]) -> String {
    if submissions.is_empty() {
        return NONE_TO_SHOW.into();
    }
    let row = |submission: &Submission| {
        let spec = submission.spec.clone().unwrap_or_default();
        let stage = or_dash(submission.current_stage(), |stage| stage.name().to_string());
        [
            submission.id.clone(),
            submission.status().to_string() + if submission.pinned { ", pinned" } else { "" },
            stage,
            spec.developer,
            time(submission.create_time),
            spec.model,
        ]
    };
    table(["Submission", "Status", "Stage", "Developer", "Created", "Model"], submissions.iter().map(row))
}

pub fn details(submission: &Submission, boards: [(&str, &Standing); 2]) -> String {
    let mut sections = vec![table([&submission.id, ""], facts(submission).map(|(name, value)| [name.into(), value]))];
    sections.push(table(
        ["Board", ">Rank", ">Rating (95%)", ">Battles", ">Wins", ">Ties", ">Win ratio"],
        boards.map(board_row),
    ));
    sections.push(stages(&submission.timeline));
    let report = submission.artifact.as_ref().and_then(|artifact| artifact.report.as_ref());
    sections.extend(report.map(super::quantization::report));
    sections.extend(submission.latency_profile.as_ref().map(latency_profile));
    sections.extend(submission.safety.as_ref().and_then(super::safety::flagged));

    let logs =
        submission.timeline.iter().flat_map(|stage| stage.log.iter().map(|line| format!("{}, {line}", stage.name())));
    let changes = submission
        .status_changes
        .iter()
        .map(|change| format!("{}  {}: {}", time(change.time), change.status(), change.cause));
    let warnings = submission.warnings.iter().map(|warning| format!("warning: {warning}"));
    let cause = submission.failure.iter().map(|cause| failure(&submission.id, cause));
    sections.push(changes.chain(logs).chain(warnings).chain(cause).collect::<Vec<_>>().join("\n"));
    sections.join("\n\n")
}

fn facts(submission: &Submission) -> impl Iterator<Item = (&'static str, String)> {
    let (spec, info) = (submission.spec.clone().unwrap_or_default(), submission.model_info.as_ref());
    let engine = EngineKind::of(&spec);
    let served = submission
        .artifact
        .as_ref()
        .map(|artifact| format!(", {} as {}", units::bytes(artifact.size_bytes), artifact.quantization));
    let percentiles = submission
        .stress_check
        .iter()
        .flat_map(|check| &check.percentiles)
        .filter(|at| [50, 90, 99].contains(&at.percent));
    let percentiles: Vec<_> = percentiles.map(|at| format!("p{} {}", at.percent, units::seconds(at.seconds))).collect();
    let params = json::to_value(&spec.generation_params.unwrap_or_default());
    let params = params.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    let params: Vec<_> =
        params.map(|(name, value)| format!("{name} {}", value.get("words").unwrap_or(value))).collect();
    [
        ("Status", status(submission)),
        ("Display name", spec.display_name),
        ("Model", spec.model + &spec.endpoint.map(|endpoint| format!(" at {}", endpoint.url)).unwrap_or_default()),
        ("Base", or_dash(info.filter(|info| !info.base.is_empty()), |info| info.base.clone())),
        ("Model group", spec.model_group),
        ("Developer", spec.developer + if spec.internal { " (internal)" } else { "" }),
        ("Created", time(submission.create_time)),
        ("Architecture", or_dash(info, |info| info.architecture.clone())),
        ("Parameters", or_dash(info, |info| units::count(info.parameters))),
        (
            "Size",
            or_dash(info, |info| format!("{} submitted{}", units::bytes(info.size_bytes), served.unwrap_or_default())),
        ),
        ("Generation", params.chunks(5).map(|line| line.join(", ")).collect::<Vec<_>>().join("\n")),
        ("Reward model", spec.reward_model),
        ("Engine", or_dash(submission.artifact.as_ref(), |_| engine.to_string())),
        ("Hardware", or_dash(submission.hardware.as_ref(), units::hardware)),
        ("Stress check", or_dash(submission.stress_check.as_ref(), |_| percentiles.join(", "))),
        ("Safety", or_dash(submission.safety.as_ref(), super::safety::summary)),
        ("Trace", submission.trace_id.clone()),
    ]
    .into_iter()
}

fn board_row((name, standing): (&str, &Standing)) -> [String; 7] {
    [
        name.into(),
        or_dash(standing.rank, |rank| rank.to_string()),
        or_dash(units::rating(standing), String::from),
        match standing.num_battles_pending {
            0 => standing.num_battles.to_string(),
            pending => format!("{}, and {pending} since the last fit", standing.num_battles),
        },
        standing.num_wins.to_string(),
        standing.num_ties.to_string(),
        or_dash(standing.win_ratio, units::percent),
    ]
}

pub fn stages(timeline: &[Stage]) -> String {
    table(["Stage", "State", "Started", ">Took", ">Attempts", "Detail"], timeline.iter().map(stage_row))
}

fn stage_row(stage: &Stage) -> [String; 6] {
    // Long or multi-line values, such as the sample input, are shown only with `--json`.
    let is_shown = |name: &str, value: &str| name == "not_shared" || !value.contains('\n') && value.len() <= 64;
    let detail = stage.detail.iter().filter(|(name, value)| is_shown(name, value));
    [
        stage.name().to_string(),
        stage.state().to_string(),
        time(stage.start_time),
        or_dash(units::duration(stage), String::from),
        stage.attempts.to_string(),
        detail.map(|(name, value)| format!("{name}: {value}")).collect::<Vec<_>>().join("\n"),
    ]
}

pub fn latency_profile(profile: &LatencyProfile) -> String {
    let row = |level: &LatencyLevel| {
        [
            level.concurrency.to_string(),
            level.requests.to_string(),
            format!("{:.2}", level.throughput),
            units::seconds(level.mean_seconds),
            units::seconds(level.p50_seconds),
            units::seconds(level.p90_seconds),
            format!("{:.0}", level.input_tokens),
            format!("{:.0}", level.output_tokens),
        ]
    };
    let titles =
        [">Concurrency", ">Requests", ">Requests/s", ">Mean", ">p50", ">p90", ">Tokens in", ">Out, all candidates"];
    format!("{}\nThroughput: {}", table(titles, profile.levels.iter().map(row)), units::throughput(profile))
}
