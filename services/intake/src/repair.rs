//! Notices a live submission whose replica cannot start. If it has lost an artifact or its place in a pool, it goes
//! back through the pipeline. Any other cause may pass by itself, as an outage does, so the submission only carries a warning.

use std::collections::HashSet;
use std::time::Duration;

use gauntlet_proto::v1::{Deployment, ReplicaState};
use gauntlet_spine::client;
use tonic::Status;

use crate::error::Error;
use crate::lifecycle;
use crate::pipeline::Pipeline;

const INTERVAL: Duration = Duration::from_secs(2);

/// The deployments that fail although their artifacts are whole, each with its cause. Checking an artifact reads all
/// of it, so that is done once for each cause.
type Checked = HashSet<(String, String)>;

pub async fn run(pipeline: &Pipeline) {
    let mut checked = Checked::new();
    loop {
        tokio::time::sleep(INTERVAL).await;
        // The reaper already says when the deployer is away.
        let Ok(mut failing) = client::deployments(&pipeline.stages.replicas.deployer()).await else { continue };
        failing.retain(|deployment| deployment.state() == ReplicaState::Failing);
        checked.retain(|(id, cause)| failing.iter().any(|it| it.id == *id && it.last_error == *cause));
        for deployment in failing {
            if let Err(status) = mend(pipeline, &deployment, &mut checked).await {
                tracing::warn!(deployment = deployment.id, cause = status.message(), "cannot mend it yet");
            }
        }
    }
}

async fn mend(pipeline: &Pipeline, deployment: &Deployment, checked: &mut Checked) -> Result<(), Status> {
    let (Pipeline { store, stages, .. }, Deployment { id, last_error, .. }) = (pipeline, deployment);
    let owner = store.get(id).await.map_err(Error::from)?;
    let Some(owner) = owner.filter(|owner| owner.status().can_chat()) else { return Ok(()) };
    store.overrule(id, |submission| lifecycle::note_replica(submission, Some(last_error))).await?;
    if deployment.no_room_in_pool {
        store.overrule(id, lifecycle::rehouse).await?;
        return Ok(());
    }
    let failure = (id.clone(), last_error.clone());
    if checked.contains(&failure) || stages.has_artifacts(&owner).await? {
        checked.insert(failure);
        return Ok(());
    }
    store.overrule(id, lifecycle::rebuild).await?;
    Ok(())
}
