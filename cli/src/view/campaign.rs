use gauntlet_proto::v1::*;
use gauntlet_stats::race::{LEAST_TOKEN_SHARE, TURNS_FOR_A_GAIN};

use super::units::time;
use super::{or_dash, table, units};

const MAX_DETAIL_LINES: usize = 12;

fn interval(figures: [f64; 3]) -> String {
    let [score, lower, upper] = figures.map(units::change);
    format!("{score} ({lower} to {upper})")
}

fn challenge(Challenge { leader_id, score, lower, upper }: &Challenge) -> String {
    format!("{} against {leader_id}", interval([*score, *lower, *upper]))
}

fn bouts(result: &RaceResult) -> String {
    match result.whole_runs_cause.as_str() {
        "" => result.bouts.to_string(),
        cause => format!("{}, in whole runs: {cause}", result.bouts),
    }
}

fn gain(result: &RaceResult) -> String {
    let figures = interval([result.score(), result.lower(), result.upper()]);
    match result.gain() {
        _ if !result.disqualified.is_empty() => "disqualified".into(),
        Some(_) if (1..TURNS_FOR_A_GAIN).contains(&(result.turns as usize)) => {
            format!("{figures}, in only {} turns", result.turns)
        }
        Some(_) => figures,
        None if result.token_share() < LEAST_TOKEN_SHARE => {
            format!("no gain: it writes {:.0}% of the tokens", result.token_share() * 100.0)
        }
        None if result.upper() < 0.0 => format!("slower: {figures}"),
        None => format!("no gain: {figures}"),
    }
}

fn milliseconds(value: Option<f64>) -> String {
    or_dash(value, |value| format!("{value:.1} ms"))
}

pub fn log_hint(id: &str, build: &Option<Build>) -> String {
    let has_failed = build.as_ref().is_some_and(|build| !build.failure.is_empty());
    if has_failed { format!(". `gauntlet campaign show {id} --log` prints the build's log") } else { String::new() }
}

pub fn outcome(entry: &Entry) -> String {
    let failed = entry.timeline.iter().find(|stage| stage.state() == StageState::Failed);
    match (entry.status(), failed) {
        (EntryStatus::Rejected, Some(stage)) => format!("rejected at \"{}\": {}", stage.name(), entry.cause),
        (EntryStatus::Committed, _) => "committed, and waiting for its patch".into(),
        (EntryStatus::Pending, _) => {
            or_dash(entry.timeline.iter().find(|it| !it.is_finished()), |it| format!("at \"{}\"", it.name()))
        }
        (status, _) if entry.cause.is_empty() => status.to_string(),
        (status, _) => format!("{status}: {}", entry.cause),
    }
}

fn stages(timeline: &[Stage]) -> String {
    let row = |stage: &Stage| {
        let detail =
            stage.detail.iter().map(|(name, value)| format!("{name}: {value}")).chain(stage.log.iter().cloned());
        let progress = stage.progress.iter().map(|progress| progress.activity.clone());
        let detail = Vec::from_iter(detail.chain(progress)).join("\n");
        let more = (detail.lines().count() > MAX_DETAIL_LINES).then_some("...");
        let lines = Vec::from_iter(detail.lines().take(MAX_DETAIL_LINES).chain(more));
        [
            stage.name().to_string(),
            stage.state().to_string(),
            time(stage.start_time),
            or_dash(units::duration(stage), String::from),
            lines.join("\n"),
        ]
    };
    table(["Stage", "State", "Started", ">Took", "Detail"], timeline.iter().map(row))
}

fn results<'a>(
    results: impl Iterator<Item = &'a RaceResult>,
    leader: &str,
    note: impl Fn(&RaceResult) -> String,
) -> String {
    let row = |result: &RaceResult| {
        let name = format!("{}{}", result.entry_id, if result.entry_id == leader { " (leads)" } else { "" });
        [name, gain(result), milliseconds(result.p99_first_token_ms), milliseconds(result.p99_gap_ms), note(result)]
    };
    table(["Entry", "Time saved (95%)", ">p99 first token", ">p99 gap", "Note"], results.map(row))
}

pub fn list(campaigns: &[Campaign]) -> String {
    if campaigns.is_empty() {
        return "There are no campaigns. Start one with `gauntlet campaign create FILE`.".into();
    }
    let row = |campaign: &Campaign| {
        let spec = campaign.spec.clone().unwrap_or_default();
        let engine = spec.engine.unwrap_or_default();
        [
            campaign.id.clone(),
            campaign.status().to_string(),
            time(campaign.create_time),
            format!("{} at {:.12}", engine.repository, engine.commit),
        ]
    };
    table(["Campaign", "Status", "Created", "Engine"], campaigns.iter().map(row))
}

pub fn campaign(campaign: &Campaign, standings: &CampaignStandings, entries: &[Entry], rounds: &[Round]) -> String {
    let spec = campaign.spec.clone().unwrap_or_default();
    let (engine, workload, limits) = (
        spec.engine.clone().unwrap_or_default(),
        spec.workload.clone().unwrap_or_default(),
        spec.thresholds.unwrap_or_default(),
    );
    let next_round = if campaign.status() == CampaignStatus::Open {
        format!("; one starts at {} entries or after {} s", spec.round_entries(), spec.round_wait_seconds())
    } else {
        String::new()
    };
    let facts = [
        (
            "Status",
            [campaign.status().to_string(), campaign.cause.clone()].join(": ").trim_end_matches([':', ' ']).into(),
        ),
        ("Engine", format!("{} at {}", engine.repository, engine.commit)),
        ("May touch", spec.allowed_paths.join("\n")),
        ("Model", spec.model.clone()),
        (
            "Workload",
            format!(
                "{} tokens in and up to {} out, with concurrency {} and candidates {}",
                workload.input_tokens(),
                workload.output_tokens(),
                workload.requests_at_once(),
                workload.candidate_count()
            ),
        ),
        (
            "p99 ceilings",
            format!("{} ms to the first token, {} ms between tokens", limits.p99_first_token_ms(), limits.p99_gap_ms()),
        ),
        ("Rounds", format!("{} so far{next_round}", rounds.len())),
    ];
    let mut sections = vec![table([&campaign.id, ""], facts.map(|(name, value)| [name.into(), value]))];
    sections.extend(entries.is_empty().then(|| stages(&campaign.timeline)));

    let note = |result: &RaceResult| {
        let title = or_dash(entries.iter().find(|it| it.id == result.entry_id), |it| {
            format!("{:.60}, by {:.30}", it.title, it.submitter)
        });
        result.challenge.iter().fold(title, |title, it| format!("{title}\n{}", challenge(it)))
    };
    let raced = standings.standings.iter().flat_map(|row| &row.result).filter(|result| result.disqualified.is_empty());
    sections.extend(raced.clone().next().map(|_| results(raced, &standings.leader_id, note)));
    let others = Vec::from_iter(entries.iter().filter(|entry| entry.status() != EntryStatus::Scored));
    let row = |entry: &&Entry| [entry.id.clone(), format!("{:.30}", entry.submitter), outcome(entry)];
    sections.extend((!others.is_empty()).then(|| table(["Entry", "Submitter", "Status"], others.iter().map(row))));
    sections.join("\n\n")
}

pub fn round(round: &Round, leader: &str) -> String {
    let mut sections = vec![format!("{}, with seed {}", round.id, round.seed), stages(&round.timeline)];
    if let Some(race) = &round.race {
        let note = |result: &RaceResult| result.challenge.as_ref().map_or(result.disqualified.clone(), challenge);
        sections.push(results(race.results.iter(), leader, note));
        let drift = race.baseline.as_ref().and_then(|baseline| baseline.score);
        sections.extend(drift.map(|drift| format!("The baseline scored {:+.1}% against itself.", drift * 100.0)));
    }
    sections.join("\n\n")
}

pub fn entry(entry: &Entry, limits: &Thresholds, leads: bool) -> String {
    let result = entry.result.clone().unwrap_or_default();
    let against = |found: Option<f64>, ceiling: f64| format!("{}, with a ceiling of {ceiling} ms", milliseconds(found));
    let misses = |(share, limit): (f64, f64)| format!("{:.1}%, with a ceiling of {:.1}%", share * 100.0, limit * 100.0);
    let passed = entry.timeline.iter().filter(|stage| stage.state() == StageState::Succeeded).count();
    let facts = [
        ("Status", outcome(entry) + if leads { ", and it leads" } else { "" }),
        ("Title", entry.title.clone()),
        ("Submitter", entry.submitter.clone()),
        ("Stages passed", format!("{passed} of {}", entry.timeline.len())),
        ("Time saved (95%)", or_dash(entry.result.as_ref(), gain)),
        ("For the lead", or_dash(result.challenge.as_ref(), challenge)),
        ("Bouts", or_dash(Some(&result).filter(|result| result.bouts > 0), bouts)),
        ("p99 first token", against(result.p99_first_token_ms, limits.p99_first_token_ms())),
        ("p99 gap", against(result.p99_gap_ms, limits.p99_gap_ms())),
        ("Tokens", or_dash(result.token_share, |share| format!("{:.0}% of the baseline's", share * 100.0))),
        ("Missed tokens", or_dash(result.miss_share.zip(result.max_miss_share), misses)),
        ("Mean log-probability", or_dash(result.mean_logprob, |mean| format!("{mean:.2}"))),
        ("Commit to settled", or_dash(entry.settle_seconds, |seconds| format!("{seconds:.0} s"))),
        ("Trace", entry.trace_id.clone()),
    ];
    format!(
        "{}\n\n{}",
        table([&entry.id, ""], facts.map(|(name, value)| [name.into(), value])),
        stages(&entry.timeline)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scored(entry_id: &str, score: f64) -> RaceResult {
        let [score, lower, upper] = [score, score - 0.02, score + 0.02].map(Some);
        RaceResult { entry_id: entry_id.into(), score, lower, upper, token_share: Some(1.0), ..RaceResult::default() }
    }

    #[test]
    fn a_score_is_labelled_by_its_whole_interval() {
        let label = |score| gain(&scored("cpu_e1", score)).split_once(':').map(|(label, _)| label.to_owned());
        let labels = [0.03, 0.01, -0.01, -0.03].map(label);
        assert_eq!(labels.each_ref().map(Option::as_deref), [None, Some("no gain"), Some("no gain"), Some("slower")]);
    }

    #[test]
    fn a_gain_says_if_the_time_ran_out_after_few_turns() {
        let shows_turns =
            |turns: u32| gain(&RaceResult { turns, ..scored("cpu_e1", 0.1) }).contains(&turns.to_string());
        assert_eq!([36, 300].map(shows_turns), [true, false]);
    }

    #[test]
    fn the_standings_show_a_challengers_duel_with_the_leader() {
        let challenge = Some(Challenge { leader_id: "cpu_e1".into(), score: 0.004, lower: -0.011, upper: 0.019 });
        let row =
            CampaignStanding { result: Some(RaceResult { challenge, ..scored("cpu_e2", 0.1) }), ..Default::default() };
        let standings = CampaignStandings { standings: vec![row], ..CampaignStandings::default() };
        let shown = campaign(&Campaign::default(), &standings, &[], &[]);
        assert!(shown.contains("+0.4% (-1.1% to +1.9%)") && shown.contains("cpu_e1"), "{shown}");
    }
}
