//! `gauntlet run`: starts a platform, and then uses it as any client would, through the gateway.

use anyhow::{Context, ensure};
use futures::future::try_join_all;
use gauntlet_hub::{DEFAULT_REWARD_MODEL, Source};
use gauntlet_proto::json;
use gauntlet_proto::v1::*;
use gauntlet_spine::client::Channel;
use prost::Message;
use tokio_util::sync::CancellationToken;

use super::compare::{conclude, judges_board, settled};
use super::follow::follow;
use super::platform_flags::PlatformFlags;
use super::report::{ReportArg, Reports};
use super::server::{DEFAULT_SERVER, ServerArgs};
use crate::platform::PlatformArgs;
use crate::spec_args::SpecArgs;
use crate::sweep::{self, Sweep};
use crate::view::progress::Bars;
use crate::view::{self, Output};

const MAX_CANDIDATES: usize = 100;
/// A model that is run alone is compared with this many of the latest live submissions.
const INCUMBENTS: u32 = 19;

#[derive(clap::Args)]
pub struct RunArgs {
    /// Hugging Face repos (org/name[@revision]) or folders, with models or adapters
    #[arg(value_name = "MODEL", required_unless_present = "file")]
    models: Vec<String>,
    /// The production model (repo, folder or submission id), kept unless a model is better, or equal and cheaper. The exit status is 3 if any is worse
    #[arg(long, value_name = "MODEL", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    baseline: Option<String>,
    /// Enter each model once for each value of a generation parameter, profile or seed, such as temperature=0.3,0.7,1. Repeat it to try every combination
    #[arg(long = "sweep", value_name = "NAME=A,B")]
    sweeps: Vec<Sweep>,
    #[command(flatten)]
    report: ReportArg,
    /// Use the platform at this address, with its own judge [default: start one on --data, ignoring GAUNTLET_SERVER]
    #[arg(long, value_name = "ADDR")]
    server: Option<String>,
    #[command(flatten)]
    typed: PlatformFlags,
    #[command(flatten)]
    platform: PlatformArgs,
    #[command(flatten)]
    spec: SpecArgs,
}

struct Results {
    submissions: Vec<Submission>,
    board: Leaderboard,
    verdict: RankingVerdict,
}

#[derive(Clone, Copy)]
struct Baseline<'a> {
    name: &'a str,
    /// The models as they were given, before any sweep.
    candidates: &'a [SubmissionSpec],
    is_swept: bool,
}

pub async fn run(args: RunArgs, out: Output, shutdown: &CancellationToken) -> anyhow::Result<()> {
    let (models, reports) = (args.spec.specs(&args.models)?, args.report.check()?);
    let count = models.len().saturating_mul(sweep::combinations(&args.sweeps));
    ensure!(count <= MAX_CANDIDATES, "one run compares at most {MAX_CANDIDATES} candidates, not {count}");
    let specs = sweep::expand(&models, &args.sweeps).context("--sweep")?;
    let is_swept = !args.sweeps.is_empty();
    let baseline = args.baseline.as_deref().map(|name| Baseline { name, candidates: &models, is_swept });
    let job = async |gateway: &Channel| {
        shutdown
            .run_until_cancelled(job(gateway, specs, baseline, &reports))
            .await
            .context("interrupted: the same command carries on from here")?
    };
    let (Results { submissions, mut board, verdict }, way_to_console) = match args.server {
        Some(server) => {
            args.typed.refuse_with_server(|_| true)?;
            let first = server.split(',').next().unwrap_or_default();
            let way = format!("open {}{first}/console", if first.contains("://") { "" } else { "http://" });
            (ServerArgs { server }.call(job).await?, way)
        }
        None => {
            args.platform.check_judge().await?;
            let (platform, gateway, _lock) = args.platform.start_for_one_job().await?;
            let up = args.typed.up()?;
            (platform.during(job(&gateway)).await?, format!("start `{up}`, then open http://{DEFAULT_SERVER}/console"))
        }
    };

    // Earlier runs in this data folder stay on the board if they have battled.
    board
        .standings
        .retain(|row| row.num_battles > 0 || submissions.iter().any(|submission| submission.id == row.submission_id));
    // Report only the battles that the verdict still needs, since the run does not wait for others.
    (board.total_size, board.battles_remaining) = (board.standings.len() as u32, verdict.battles_remaining);
    // Checkpoints of two training runs may share a name and differ only in their version, so say which is which.
    let specs = Vec::from_iter(submissions.iter().filter_map(|it| Some((&it.id, it.spec.as_ref()?))));
    for (id, spec) in &specs {
        if specs.iter().any(|(_, other)| other.name == spec.name && other.model != spec.model) {
            eprintln!("{id} is {}", spec.model);
        }
    }
    let any_live = submissions.iter().any(|submission| submission.failure.is_none());
    if any_live {
        eprintln!("\nTo see these results in the console, and to chat and vote, {way_to_console}\n");
    }
    if any_live || out.json {
        let as_json = || {
            let mut value = view::leaderboard::to_json(&board);
            value["verdict"] = json::to_value(&verdict);
            value
        };
        out.print(as_json, || format!("{}\n\n{}", view::leaderboard::text(&board), view::verdict::text(&verdict)))?;
    }
    conclude(&submissions, &verdict)
}

async fn job(
    gateway: &Channel,
    specs: Vec<SubmissionSpec>,
    baseline: Option<Baseline<'_>>,
    reports: &Reports,
) -> anyhow::Result<Results> {
    let is_alone = specs.len() == 1 && baseline.is_none();
    let (bars, mut ids) = (if is_alone { Bars::quiet_on_failure() } else { Bars::default() }, Vec::new());
    if let Some(baseline) = baseline {
        ids.push(find_baseline(gateway, baseline).await.context("--baseline")?);
    }
    let mut request = CompareRequest { baseline: ids.concat(), submission_ids: Vec::new() };
    for spec in specs {
        let id = submit_or_resume(gateway, spec, "", &ids).await?;
        if request.submission_ids.contains(&id) {
            eprintln!("warning: {id} was named twice, and is entered once");
        } else {
            ids.extend((id != request.baseline).then(|| id.clone()));
            request.submission_ids.push(id);
        }
    }
    ensure!(
        ids.len() > 1 || baseline.is_none(),
        "--baseline: {} is the candidate itself, so there is nothing to compare",
        ids[0]
    );
    let submissions = try_join_all(ids.iter().map(|id| follow(gateway, id, &bars, |_| false))).await?;
    if is_alone && submissions[0].failure.is_none() {
        let statuses = vec![SubmissionStatus::Deployed.into()];
        let latest = ListSubmissionsRequest {
            statuses,
            page_size: INCUMBENTS,
            newest_first: true,
            brief: true,
            ..Default::default()
        };
        let live = gateway.intake().list_submissions(latest).await?.into_inner().submissions;
        request.submission_ids.extend(live.into_iter().map(|submission| submission.id));
    }
    let verdict = settled(gateway, &request, &bars).await?;
    let board = judges_board(gateway).await?;
    reports.write(gateway, &verdict, &board).await?;
    Ok(Results { submissions, board, verdict })
}

/// Finds or submits the baseline, and returns its id. It gets the candidates' settings, so that only the models differ.
/// If the candidate is the baseline's own model, the settings are under test, so the baseline gets the defaults.
async fn find_baseline(
    gateway: &Channel,
    Baseline { name, candidates, is_swept }: Baseline<'_>,
) -> anyhow::Result<String> {
    match gateway.intake().get_submission(GetSubmissionRequest { id: name.into() }).await {
        Err(status) if status.code() == tonic::Code::NotFound => {}
        found => return Ok(found?.into_inner().id),
    }
    let SubmissionSpec { endpoint, developer, latency_budget_seconds, base, tokenizer, .. } = candidates[0].clone();
    // An endpoint may accept any model name, so a mistyped id would silently be compared in place of production.
    let is_like_an_id = name.rsplit_once("_v").is_some_and(|(_, version)| version.parse::<u32>().is_ok());
    ensure!(endpoint.is_none() || !is_like_an_id, "there is no submission {name:?}");
    let model = match endpoint {
        Some(_) => name.into(),
        None => Source::parse(name).with_context(|| format!("{name} is no submission, and no model"))?.to_string(),
    };
    if !is_swept && candidates.iter().all(|candidate| candidate.model == model) {
        eprintln!(
            "The baseline is the same model, so it gets the default settings, and the candidate those that were given."
        );
        let spec = SubmissionSpec {
            model,
            base,
            tokenizer,
            endpoint,
            developer,
            latency_budget_seconds,
            ..SubmissionSpec::default()
        };
        return submit_or_resume(gateway, spec, "baseline", &[]).await;
    }
    let mut unnamed =
        SubmissionSpec { name: String::new(), display_name: String::new(), model, ..candidates[0].clone() };
    // A baseline that loads without the candidates' base and tokenizer has its own, which must not be overridden.
    if !(base.is_empty() && tokenizer.is_empty()) && Source::parse(&unnamed.model)?.inspect(None).await.is_ok() {
        (unnamed.base, unnamed.tokenizer) = Default::default();
    }
    let named = candidates.iter().find(|candidate| candidate.model == unnamed.model).cloned();
    submit_or_resume(gateway, named.unwrap_or(unnamed), "", &[]).await
}

/// Submits `spec`, or finds the submission that an earlier run made of it: the request id is a hash of the spec and
/// `role`. A new version is submitted if the earlier one failed or was torn down before this run, or if its model has
/// changed.
async fn submit_or_resume(
    gateway: &Channel,
    spec: SubmissionSpec,
    role: &str,
    of_this_run: &[String],
) -> anyhow::Result<String> {
    let mut identity = blake3::Hasher::new();
    identity
        .update(&SubmissionSpec { developer: String::new(), ..spec.clone() }.encode_to_vec())
        .update(role.as_bytes());
    // Hash the default reward model too: a submission made under an older default would not compare fairly.
    if spec.reward_model.is_empty() && spec.endpoint.is_none() {
        identity.update(DEFAULT_REWARD_MODEL.as_bytes());
    }

    loop {
        let request = CreateSubmissionRequest {
            spec: Some(spec.clone()),
            request_id: identity.finalize().to_string(),
            renew_if_changed: true,
        };
        let submission = gateway.intake().create_submission(request).await?.into_inner();

        if !submission.has_ended() || of_this_run.contains(&submission.id) {
            return Ok(submission.id);
        }
        identity.update(submission.id.as_bytes());
    }
}
