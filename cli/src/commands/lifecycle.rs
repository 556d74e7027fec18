//! The commands that change a submission by hand.

use gauntlet_hub::Source;
use gauntlet_proto::v1::*;
use gauntlet_spine::client::Intake;
use tonic::{Response, Status};

use super::follow::{conclude, follow_new, print_status};
use super::server::SubmissionArgs;
use crate::spec_args::SpecArgs;
use crate::view::Output;

#[derive(clap::Args)]
pub struct ChangeArgs {
    #[command(flatten)]
    submission: SubmissionArgs,
    #[command(flatten)]
    cause: CauseArgs,
}

#[derive(clap::Args)]
pub struct CauseArgs {
    /// The reason for the change, which is recorded with your user name
    #[arg(long, value_name = "TEXT")]
    cause: Option<String>,
}

impl CauseArgs {
    pub fn of(&self, action: &str) -> String {
        let by = std::env::var("USER").map(|user| format!(" by {user}")).unwrap_or_default();
        let why = self.cause.as_ref().map(|cause| format!(": {cause}")).unwrap_or_default();
        format!("{action} was requested{by}{why}")
    }
}

impl ChangeArgs {
    /// Runs `call` with the submission's id, and a cause that names the action and the user.
    async fn change(
        &self,
        action: &str,
        call: impl AsyncFnOnce(Intake, String, String) -> Result<Response<Submission>, Status>,
    ) -> anyhow::Result<Submission> {
        let (SubmissionArgs { id, server }, cause) = (&self.submission, self.cause.of(action));
        server.call(async |gateway| Ok(call(gateway.intake(), id.clone(), cause).await?.into_inner())).await
    }

    async fn follow(&self, id: &str, to_the_end: bool, out: Output) -> anyhow::Result<()> {
        conclude(&self.submission.server.call(async |gateway| follow_new(gateway, id, to_the_end).await).await?, out)
    }
}

#[derive(clap::Args)]
pub struct RedeployArgs {
    #[command(flatten)]
    change: ChangeArgs,
    /// Follow the submission until all its stages are done
    #[arg(long, visible_alias = "wait")]
    watch: bool,
}

#[derive(clap::Args)]
pub struct ResubmitArgs {
    #[command(flatten)]
    earlier: RedeployArgs,
    /// Use another repo, folder or model name at the endpoint [default: the same model, at the same commit]
    #[arg(long, value_name = "MODEL")]
    model: Option<String>,
    #[command(flatten)]
    spec: SpecArgs,
}

pub async fn deactivate(args: ChangeArgs, out: Output) -> anyhow::Result<()> {
    let call = async |mut intake: Intake, id, cause| {
        intake.deactivate_submission(DeactivateSubmissionRequest { id, cause, by_policy: false }).await
    };
    print_status(&args.change("deactivate", call).await?, out)
}

pub async fn pin(args: ChangeArgs, pinned: bool, out: Output) -> anyhow::Result<()> {
    let call = async |mut intake: Intake, id, cause| {
        intake.pin_submission(PinSubmissionRequest { id, cause, unpin: !pinned }).await
    };
    print_status(&args.change(if pinned { "pin" } else { "unpin" }, call).await?, out)
}

pub async fn teardown(args: ChangeArgs, out: Output) -> anyhow::Result<()> {
    let call =
        async |mut intake: Intake, id, cause| intake.teardown_submission(TeardownSubmissionRequest { id, cause }).await;
    print_status(&args.change("teardown", call).await?, out)
}

pub async fn redeploy(RedeployArgs { change, watch }: RedeployArgs, out: Output) -> anyhow::Result<()> {
    let call =
        async |mut intake: Intake, id, cause| intake.redeploy_submission(RedeploySubmissionRequest { id, cause }).await;
    change.follow(&change.change("redeploy", call).await?.id, watch, out).await
}

pub async fn resubmit(ResubmitArgs { earlier, model, spec }: ResubmitArgs, out: Output) -> anyhow::Result<()> {
    let (RedeployArgs { change, watch }, mut changes) = (earlier, spec.given()?);
    changes.model = model.unwrap_or(changes.model);
    let call = async |mut intake: Intake, id: String, cause| {
        let earlier = intake.get_submission(GetSubmissionRequest { id: id.clone() }).await?.into_inner();
        if earlier.spec.is_some_and(|spec| spec.endpoint.is_none()) {
            changes.model = Source::canonical(&changes.model);
        }
        intake
            .resubmit_submission(ResubmitSubmissionRequest { id, changes: Some(changes), cause, ..Default::default() })
            .await
    };
    change.follow(&change.change("resubmit", call).await?.id, watch, out).await
}
