//! The commands that ask a running platform.

use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail};
use gauntlet_proto::json;
use gauntlet_proto::v1::*;
use gauntlet_spine::client::{self, Channel};
use serde_json::{Value, json};
use tonic::Status;

use super::rows::RowArgs;
use crate::spec_args::SpecArgs;
use crate::view::progress::Bars;
use crate::view::{self, Output};

pub const DEFAULT_SERVER: &str = "127.0.0.1:7070";
/// As JSON, each is some 35 KB.
const DEFAULT_ROWS: u32 = 20;

#[derive(clap::Args)]
pub struct ServerArgs {
    /// The platform's address, after https:// for TLS. Your key, if it takes keys, goes in GAUNTLET_API_KEY
    #[arg(long, env = "GAUNTLET_SERVER", default_value = DEFAULT_SERVER, value_name = "ADDR")]
    pub server: String,
}

impl ServerArgs {
    pub async fn call<T>(&self, calls: impl AsyncFnOnce(&Channel) -> anyhow::Result<T>) -> anyhow::Result<T> {
        let key = std::env::var("GAUNTLET_API_KEY").unwrap_or_default();
        let gateway =
            Channel::public(&self.server, Some(key.trim()).filter(|key| !key.is_empty())).context("--server")?;
        calls(&gateway).await.map_err(|error| match error.downcast_ref() {
            Some(status) if client::is_from_transport(status) && error.root_cause().to_string().contains("certificate") => {
                anyhow!("{}: {}. GAUNTLET_TLS_CA names the authority to trust", self.server, error.root_cause())
            }
            Some(status) if client::is_from_transport(status) => {
                anyhow!(
                    "cannot reach a platform at {} ({}): start one with `gauntlet up`, or give --server, after https:// for TLS",
                    self.server,
                    error.root_cause()
                )
            }
            Some(status) if status.code() == tonic::Code::Unauthenticated => anyhow!("GAUNTLET_API_KEY: {}", status.message()),
            _ => error,
        })
    }
}

#[derive(clap::Args)]
pub struct SubmissionArgs {
    /// The submission's id, such as smol_v1
    pub id: String,
    #[command(flatten)]
    pub server: ServerArgs,
}

#[derive(clap::Args)]
pub struct SubmitArgs {
    /// A Hugging Face repo (org/name[@revision]), a folder that the platform can read, or a name at the --endpoint
    #[arg(required_unless_present = "file")]
    model: Option<String>,
    /// Follow it until all its stages are done
    #[arg(long, visible_alias = "wait")]
    watch: bool,
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    spec: SpecArgs,
}

pub async fn submit(args: SubmitArgs, out: Output) -> anyhow::Result<()> {
    let request =
        CreateSubmissionRequest { spec: args.spec.specs(args.model.as_slice())?.pop(), request_id: String::new() };
    let submission = args.server.call(async |gateway| {
        let id = gateway.intake().create_submission(request).await?.into_inner().id;
        follow_new(gateway, &id, args.watch).await
    });
    conclude(&submission.await?, out)
}

/// Follows all its stages, or only those that may soon refuse it.
pub async fn follow_new(gateway: &Channel, id: &str, to_the_end: bool) -> anyhow::Result<Submission> {
    let is_accepted = |submission: &Submission| {
        let is_endpoint = submission.spec.as_ref().is_some_and(|spec| spec.endpoint.is_some());
        submission.current_stage().is_some_and(|stage| match stage.name() {
            _ if stage.state() == StageState::Retrying => true,
            StageName::Validate => false,
            _ => !is_endpoint || submission.status().can_chat(),
        })
    };
    follow(gateway, id, &Bars::quiet_on_failure(), |submission| !to_the_end && is_accepted(submission)).await
}

pub async fn watch(args: SubmissionArgs, out: Output) -> anyhow::Result<()> {
    conclude(
        &args
            .server
            .call(async |gateway| follow(gateway, &args.id, &Bars::quiet_on_failure(), |_| false).await)
            .await?,
        out,
    )
}

pub fn conclude(submission: &Submission, out: Output) -> anyhow::Result<()> {
    print_status(submission, out)?;
    match &submission.failure {
        Some(failure) => bail!("{}", view::failure(&submission.id, failure)),
        None => Ok(()),
    }
}

pub fn print_status(submission: &Submission, out: Output) -> anyhow::Result<()> {
    out.print(|| json::to_value(submission), || format!("{}: {}", submission.id, view::submission::status(submission)))
}

/// Shows a submission's progress until its stages are done, or until `enough`.
pub async fn follow(
    gateway: &Channel,
    id: &str,
    bars: &Bars,
    enough: impl Fn(&Submission) -> bool,
) -> anyhow::Result<Submission> {
    let watch = async || gateway.intake().watch_submission(WatchSubmissionRequest { id: id.into() }).await;
    let (mut updates, mut bar, mut outage) = (watch().await?.into_inner(), bars.submission(id), Outage::default());
    loop {
        match updates.message().await {
            Ok(Some(submission)) => {
                bar.update(&submission);
                if submission.current_stage().is_none() || enough(&submission) {
                    return Ok(submission);
                }
                outage = Outage::default();
            }
            // A stream that is cut on its way through the gateway may end with any status, or with none.
            broken => {
                let cause = broken.err().map(|status| format!(": {}", status.message())).unwrap_or_default();
                let mut status = Status::unavailable(format!("the platform stopped reporting on {id}{cause}"));
                updates = loop {
                    outage.wait(status).await?;
                    match watch().await {
                        Ok(again) => break again.into_inner(),
                        Err(refusal) => status = refusal,
                    }
                };
            }
        }
    }
}

/// A time in which calls fail, as they do while a copy of a service restarts.
#[derive(Default)]
pub struct Outage {
    began: Option<Instant>,
}

impl Outage {
    const PATIENCE: Duration = Duration::from_secs(30);
    const PAUSE: Duration = Duration::from_secs(1);

    /// Waits for the next try, or gives `status` back if that would be in vain.
    pub async fn wait(&mut self, status: Status) -> Result<(), Status> {
        if !client::is_transient(&status) || self.began.get_or_insert_with(Instant::now).elapsed() > Self::PATIENCE {
            return Err(status);
        }
        tokio::time::sleep(Self::PAUSE).await;
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct ListArgs {
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    rows: RowArgs,
    /// Only those that are live
    #[arg(long)]
    live: bool,
}

/// The latest, in the order in which they came.
pub async fn list(ListArgs { server, rows, live }: ListArgs, out: Output) -> anyhow::Result<()> {
    let statuses = Vec::from_iter(live.then_some(SubmissionStatus::Deployed.into()));
    let mut request = ListSubmissionsRequest { statuses, newest_first: true, brief: !out.json, ..Default::default() };
    let latest = server.call(async |gateway| {
        let (mut submissions, mut total) = (Vec::new(), 0);
        while let Some(page_size) = rows.or_at_most(DEFAULT_ROWS).next_page(submissions.len()) {
            request.page_size = page_size;
            let page = gateway.intake().list_submissions(request.clone()).await?.into_inner();
            submissions.extend(page.submissions);
            (request.page_token, total) = (page.next_page_token, page.total_size);
            if request.page_token.is_empty() {
                return Ok((submissions, total, None));
            }
        }
        let note = format!("These are the latest {} of {total}. {}", submissions.len(), view::submission::MORE_ROWS);
        Ok((submissions, total, Some(note)))
    });
    let (mut submissions, total, note) = latest.await?;
    submissions.reverse();
    let as_json = || {
        let rows = Value::from_iter(submissions.iter().map(json::to_value));
        Value::from_iter([("submissions", rows), ("total_size", total.into()), ("notes", json!(note.as_slice()))])
    };
    out.print(as_json, || [&[view::submission::list(&submissions)], note.as_slice()].concat().join("\n\n"))
}

pub async fn show(SubmissionArgs { id, server }: SubmissionArgs, out: Output) -> anyhow::Result<()> {
    let both = server.call(async |gateway| {
        let (mut intake, mut ranking) = (gateway.intake(), gateway.ranking());
        let (submission, standing) = tokio::join!(
            intake.get_submission(GetSubmissionRequest { id: id.clone() }),
            ranking.get_standing(GetStandingRequest { submission_id: id, board: String::new() })
        );
        Ok((submission?.into_inner(), standing?.into_inner()))
    });
    let (submission, standing) = both.await?;
    let as_json = || {
        let mut value = json::to_value(&submission);
        value["standing"] = json::to_value(&standing);
        value
    };
    out.print(as_json, || view::submission::details(&submission, &standing))
}

#[derive(clap::Args)]
pub struct CollectArgs {
    /// Keep those that were made or asked for less than this long ago [default: 3600]
    #[arg(long, value_name = "SECONDS")]
    min_age: Option<u32>,
    /// Only say what would be deleted
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    server: ServerArgs,
}

pub async fn collect(CollectArgs { min_age, dry_run, server }: CollectArgs, out: Output) -> anyhow::Result<()> {
    let request = CollectArtifactsRequest { min_age_seconds: min_age, dry_run };
    let done = server.call(async |gateway| Ok(gateway.intake().collect_artifacts(request).await?.into_inner())).await?;
    let (verb, size) = (if dry_run { "Would delete" } else { "Deleted" }, view::units::bytes(done.freed_bytes));
    let (count, all) = (done.keys.len(), done.keys.len() + done.kept as usize);
    out.print(|| json::to_value(&done), || format!("{verb} {count} of {all} artifacts, which frees {size}"))
}
