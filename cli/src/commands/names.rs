//! `promote`, `rollback` and `names`: the stable names that clients call.

use gauntlet_proto::json;
use gauntlet_proto::v1::*;
use gauntlet_spine::client::Intake;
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
pub struct NamesArgs {
    /// Show this name with its history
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
        Some(id) => {
            let request = GetNameRequest { id, brief: false };
            print(&server, async |mut intake| intake.get_name(request).await, view::names::details, out).await
        }
        None => {
            let all = server.call(async |gateway| Ok(gateway.intake().list_names(ListNamesRequest {}).await?)).await?;
            out.print(|| json::to_value(all.get_ref()), || view::names::list(&all.get_ref().names))
        }
    }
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
