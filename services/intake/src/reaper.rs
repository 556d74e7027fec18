//! The reconciler that ends grace periods, and removes the deployments of submissions that have ended.

use std::time::Duration;

use gauntlet_proto::v1::{DeleteDeploymentRequest, SubmissionStatus};
use gauntlet_spine::client;
use tonic::Status;

use crate::error::Error;
use crate::lifecycle;
use crate::pipeline::Pipeline;

pub async fn run(pipeline: &Pipeline) {
    let interval = pipeline.config.teardown_grace.clamp(Duration::from_secs(1), Duration::from_secs(15));
    let mut endings = pipeline.ended.listen();
    loop {
        reap(pipeline).await;
        endings.wait(interval).await;
    }
}

/// Returns when the replicas have ended.
pub async fn reap(pipeline: &Pipeline) {
    if let Err(status) = pass(pipeline).await {
        tracing::warn!(cause = status.message(), "cannot remove the deployments of ended submissions yet");
    }
}

async fn pass(Pipeline { store, stages, reaping, .. }: &Pipeline) -> Result<(), Status> {
    let _reaping = reaping.hold().await.map_err(Error::from)?;
    for submission in store.all(&[SubmissionStatus::Inactive]).await.map_err(Error::from)? {
        store.overrule(&submission.id, lifecycle::end_grace_if_over).await?;
    }
    let mut deployer = stages.replicas.deployer();
    for deployment in client::deployments(&deployer).await? {
        let owner = store.get(&deployment.spec.unwrap_or_default().submission_id).await.map_err(Error::from)?;
        if owner.is_some_and(|submission| submission.has_ended()) {
            deployer.delete_deployment(DeleteDeploymentRequest { id: deployment.id }).await?;
        }
    }
    Ok(())
}
