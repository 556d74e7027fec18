//! `promote`, `rollback`, `challenge`, `names` and `signals`: the stable names that clients call, and their traffic.

use gauntlet_proto::v1::*;
use gauntlet_proto::{HUMAN_BOARD, json};
use gauntlet_spine::client::{Channel, Intake};
use gauntlet_spine::names::is_submission_id;
use serde_json::Value;
use tonic::{Response, Status};

use super::lifecycle::CauseArgs;
use super::server::{ServerArgs, SubmissionArgs};
use crate::view::{self, Output};

#[derive(clap::Args)]
pub struct PromoteArgs {
    #[command(flatten)]
    submission: SubmissionArgs,
    /// The name that clients call, such as chat. It is made if it is new
    #[arg(long = "as", value_name = "NAME")]
    name: String,
    #[command(flatten)]
    cause: CauseArgs,
}

#[derive(clap::Args)]
pub struct RollbackArgs {
    /// The name, such as chat
    name: String,
    /// Fail unless this submission is the champion, so that a repeated command does not go back twice
    #[arg(long, value_name = "ID")]
    from: Option<String>,
    #[command(flatten)]
    cause: CauseArgs,
    #[command(flatten)]
    server: ServerArgs,
}

#[derive(clap::Args)]
pub struct ChallengeArgs {
    /// The name, such as chat
    name: String,
    /// Submissions to add as challengers. Each serves once the judge has compared it with the champion
    #[arg(value_name = "ID")]
    add: Vec<String>,
    /// A challenger to take out. May be repeated
    #[arg(long, value_name = "ID")]
    remove: Vec<String>,
    /// The share of users that the challengers get between them, such as 5% or 0.05 [default: as it is, at first 10%]
    #[arg(long, value_name = "SHARE", value_parser = share)]
    share: Option<f64>,
    /// Promote a challenger by itself once people prefer it. --auto-promote=false turns that off again
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    auto_promote: Option<bool>,
    /// How long a challenger may take before the champion answers in its place [default: as it is, at first 30]
    #[arg(long, value_name = "SECONDS")]
    deadline: Option<u32>,
    #[command(flatten)]
    cause: CauseArgs,
    #[command(flatten)]
    server: ServerArgs,
}

fn share(text: &str) -> Result<f64, &'static str> {
    let (number, whole) = text.strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
    let share = number.trim().parse::<f64>().ok().map(|number| number / whole).filter(|it| (0.0..=1.0).contains(it));
    share.ok_or("expected a share from 0 to 1, or from 0% to 100%")
}

#[derive(clap::Args)]
pub struct SignalsArgs {
    /// A submission's id, or a stable name
    #[arg(value_name = "ID_OR_NAME")]
    model: String,
    #[command(flatten)]
    server: ServerArgs,
}

#[derive(clap::Args)]
pub struct NamesArgs {
    /// Show this name with its challengers, traffic and history
    name: Option<String>,
    /// Delete the name. Its clients' requests then fail
    #[arg(long, requires = "name")]
    delete: bool,
    #[command(flatten)]
    server: ServerArgs,
}

pub async fn promote(PromoteArgs { submission, name, cause }: PromoteArgs, out: Output) -> anyhow::Result<()> {
    let request = PromoteRequest { id: name, submission_id: submission.id, cause: cause.of("promote") };
    print(&submission.server, async |mut intake| intake.promote(request).await, view::names::summary, out).await
}

pub async fn rollback(RollbackArgs { name, from, cause, server }: RollbackArgs, out: Output) -> anyhow::Result<()> {
    let request = RollbackRequest { id: name, from: from.unwrap_or_default(), cause: cause.of("rollback") };
    print(&server, async |mut intake| intake.rollback(request).await, view::names::summary, out).await
}

pub async fn names(NamesArgs { name, delete, server }: NamesArgs, out: Output) -> anyhow::Result<()> {
    match name {
        Some(id) if delete => {
            let text = |name: &StableName| format!("{} is deleted. It pointed to {}", name.id, name.champion);
            print(&server, async |mut intake| intake.delete_name(DeleteNameRequest { id }).await, text, out).await
        }
        Some(id) => server.call(async |gateway| show(gateway, id, out).await).await,
        None => {
            let all = server.call(async |gateway| Ok(gateway.intake().list_names(ListNamesRequest {}).await?)).await?;
            out.print(|| json::to_value(all.get_ref()), || view::names::list(&all.get_ref().names))
        }
    }
}

pub async fn challenge(args: ChallengeArgs, out: Output) -> anyhow::Result<()> {
    let request = UpdateChallengersRequest {
        id: args.name,
        add: args.add,
        remove: args.remove,
        challenger_share: args.share,
        auto_promote: args.auto_promote,
        challenger_deadline_seconds: args.deadline,
        cause: args.cause.of("challenge"),
    };
    let update = async |gateway: &Channel| {
        let name = gateway.intake().update_challengers(request).await?.into_inner();
        let (_, comparisons) = figures_if_any(gateway, &name).await;
        out.print(|| json::to_value(&name), || view::names::challengers(&name, &comparisons))
    };
    args.server.call(update).await
}

pub async fn signals(SignalsArgs { model, server }: SignalsArgs, out: Output) -> anyhow::Result<()> {
    let found = server.call(async |gateway| {
        let request = if is_submission_id(&model) {
            gateway.intake().get_submission(GetSubmissionRequest { id: model.clone() }).await?;
            GetSignalsRequest { submission_id: model, ..Default::default() }
        } else {
            gateway.intake().get_name(GetNameRequest { id: model.clone(), brief: true }).await?;
            GetSignalsRequest { name: model, ..Default::default() }
        };
        Ok(gateway.signals().get_signals(request).await?.into_inner())
    });
    let found = found.await?;
    out.print(|| json::to_value(&found), || view::signals::table_of(&found.entries))
}

async fn show(gateway: &Channel, id: String, out: Output) -> anyhow::Result<()> {
    let name = gateway.intake().get_name(GetNameRequest { id, brief: false }).await?.into_inner();
    let (traffic, comparisons) = figures_if_any(gateway, &name).await;
    let as_json = || {
        let mut value = json::to_value(&name);
        value["traffic"] = Value::from_iter(traffic.iter().map(json::to_value));
        value["comparisons"] = Value::from_iter(comparisons.iter().map(json::to_value));
        value
    };
    let sections = || {
        [
            view::names::summary(&name),
            view::names::challengers(&name, &comparisons),
            view::signals::table_of(&traffic),
            view::names::history(&name),
        ]
    };
    out.print(as_json, || sections().join("\n\n"))
}

/// Whoever is about to roll back needs the name even while ranking is down.
async fn figures_if_any(gateway: &Channel, name: &StableName) -> (Vec<EntrySignals>, Vec<PairedComparison>) {
    figures(gateway, name).await.unwrap_or_else(|status| {
        eprintln!("warning: its traffic and votes are missing: {}", status.message());
        Default::default()
    })
}

/// A name's traffic, and people's votes between each challenger and its champion.
async fn figures(gateway: &Channel, name: &StableName) -> Result<(Vec<EntrySignals>, Vec<PairedComparison>), Status> {
    let request = GetSignalsRequest { name: name.id.clone(), ..Default::default() };
    let traffic = gateway.signals().get_signals(request).await?.into_inner().entries;
    let submission_ids = Vec::from_iter(name.challengers.iter().map(|it| it.submission_id.clone()));
    if submission_ids.is_empty() {
        return Ok((traffic, Vec::new()));
    }
    let request = GetVerdictRequest { submission_ids, baseline: name.champion.clone(), board: HUMAN_BOARD.into() };
    Ok((traffic, gateway.ranking().get_verdict(request).await?.into_inner().comparisons))
}

async fn print(
    server: &ServerArgs,
    call: impl AsyncFnOnce(Intake) -> Result<Response<StableName>, Status>,
    text: impl FnOnce(&StableName) -> String,
    out: Output,
) -> anyhow::Result<()> {
    let name = server.call(async |gateway| Ok(call(gateway.intake()).await?.into_inner())).await?;
    out.print(|| json::to_value(&name), || text(&name))
}
