//! `gauntlet run`: starts a platform, and then uses it as any client would, through the gateway.

use std::time::Duration;

use anyhow::{Context, bail};
use futures::future::try_join_all;
use gauntlet_proto::JUDGE_BOARD;
use gauntlet_proto::v1::*;
use gauntlet_source::Source;
use gauntlet_spine::client::Channel;
use prost::Message;
use tokio_util::sync::CancellationToken;

use super::board::read_leaderboard;
use super::follow::{Outage, follow};
use super::platform_flags::PlatformFlags;
use super::server::{DEFAULT_SERVER, ServerArgs};
use crate::platform::PlatformArgs;
use crate::spec_args::SpecArgs;
use crate::view::progress::Bars;
use crate::view::{self, Output};

const POLL_INTERVAL: Duration = Duration::from_millis(300);

#[derive(clap::Args)]
pub struct RunArgs {
    /// Hugging Face repos (org/name[@revision]) or folders
    #[arg(value_name = "MODEL", required_unless_present = "file")]
    models: Vec<String>,
    /// Use the platform that runs here, with its judge and its battles [default: start one on --data, whatever GAUNTLET_SERVER says]
    #[arg(long, value_name = "ADDR")]
    server: Option<String>,
    #[command(flatten)]
    typed: PlatformFlags,
    #[command(flatten)]
    platform: PlatformArgs,
    #[command(flatten)]
    spec: SpecArgs,
}

pub async fn run(mut args: RunArgs, out: Output, shutdown: &CancellationToken) -> anyhow::Result<()> {
    let specs = args.spec.specs(&args.models)?;
    let reward_model = specs[0].reward_model.clone();
    let job = async |gateway: &Channel| {
        shutdown
            .run_until_cancelled(job(gateway, specs))
            .await
            .context("interrupted: the same command carries on from here")?
    };
    let ((submissions, mut board), way_to_console) = match (args.server, args.typed.0.first()) {
        (Some(_), Some((flag, _))) => bail!("--{flag}: it sets up a new platform, so it cannot be used with --server"),
        (Some(server), None) => {
            let first = server.split(',').next().unwrap_or_default();
            let way = format!("open {}{first}/console", if first.contains("://") { "" } else { "http://" });
            (ServerArgs { server }.call(job).await?, way)
        }
        (None, _) => {
            args.platform.check_judge().await?;
            if args.platform.ranking.judge.is_none() && !reward_model.is_empty() {
                args.typed.0.push(("judge".into(), reward_model.clone()));
                args.platform.ranking.judge = Some(reward_model);
            }
            let (platform, gateway, _lock) = args.platform.start_for_one_job().await?;
            let up = args.typed.up()?;
            (platform.during(job(&gateway)).await?, format!("start `{up}`, then open http://{DEFAULT_SERVER}/console"))
        }
    };

    // Earlier runs in this data folder stay on the board if they have battled.
    board
        .standings
        .retain(|row| row.num_battles > 0 || submissions.iter().any(|submission| submission.id == row.submission_id));
    board.total_size = board.standings.len() as u32;
    let failed: Vec<_> = submissions
        .iter()
        .filter_map(|submission| Some(view::failure(&submission.id, submission.failure.as_ref()?)))
        .collect();
    let any_live = failed.len() < submissions.len();
    if any_live || out.json {
        view::leaderboard::print(&board, out)?;
    }
    if any_live {
        eprintln!("\nTo see these results in the console, and to chat and vote, {way_to_console}");
    }
    match failed.as_slice() {
        _ if !board.blocked_by.is_empty() => bail!("the battles could not be finished: {}", board.blocked_by),
        [] => Ok(()),
        [only] => bail!("{only}"),
        several => bail!("{} of {} models failed", several.len(), submissions.len()),
    }
}

async fn job(gateway: &Channel, specs: Vec<SubmissionSpec>) -> anyhow::Result<(Vec<Submission>, Leaderboard)> {
    let (bars, mut ids) = (if specs.len() == 1 { Bars::quiet_on_failure() } else { Bars::default() }, Vec::new());
    for spec in specs {
        let id = submit_or_resume(gateway, spec, &ids).await?;
        if ids.contains(&id) {
            eprintln!("warning: {id} was named twice, and is entered once");
        } else {
            ids.push(id);
        }
    }
    let submissions = try_join_all(ids.iter().map(|id| follow(gateway, id, &bars, |_| false))).await?;

    let mut battles = bars.battles();
    let one_row = GetLeaderboardRequest { board: JUDGE_BOARD.into(), page_size: 1, ..Default::default() };
    let is_final = |board: &Leaderboard| board.battles_remaining == 0 || !board.blocked_by.is_empty();
    let mut look = async || {
        let top = gateway.ranking().get_leaderboard(one_row.clone()).await?.into_inner();
        battles.update(top.battles_remaining);
        if is_final(&top) { read_leaderboard(gateway, one_row.clone()).await } else { Ok(top) }
    };
    let mut outage = Outage::default();
    loop {
        match look().await {
            Ok(board) if is_final(&board) => return Ok((submissions, board)),
            Ok(_) => outage = Outage::default(),
            Err(status) => outage.wait(status).await?,
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// The request id comes from what is submitted, so the same command finds its earlier submissions. One that has
/// failed or been torn down before this run is followed by a new version.
async fn submit_or_resume(gateway: &Channel, spec: SubmissionSpec, of_this_run: &[String]) -> anyhow::Result<String> {
    let mut identity = blake3::Hasher::new();
    identity.update(&SubmissionSpec { developer: String::new(), ..spec.clone() }.encode_to_vec());
    for model in [&spec.model, &spec.reward_model] {
        if let Ok(Source::Folder(folder)) = Source::parse(model) {
            identity.update(gauntlet_source::fingerprint(&folder).unwrap_or_default().as_bytes());
        }
    }

    loop {
        let request = CreateSubmissionRequest { spec: Some(spec.clone()), request_id: identity.finalize().to_string() };
        let submission = gateway.intake().create_submission(request).await?.into_inner();

        if !submission.has_ended() || of_this_run.contains(&submission.id) {
            return Ok(submission.id);
        }
        identity.update(submission.id.as_bytes());
    }
}
