//! Finds which artifacts are in use, and has the quantizer delete the rest.

use std::time::{Duration, SystemTime};

use gauntlet_proto::v1::*;
use gauntlet_spine::client;
use tonic::{Response, Status};

use crate::error::Error;
use crate::pipeline::Pipeline;

const DEFAULT_MIN_AGE_SECONDS: u32 = 3600;

pub async fn artifacts(
    pipeline: &Pipeline,
    request: CollectArtifactsRequest,
) -> Result<Response<CollectedArtifacts>, Status> {
    let mut since =
        SystemTime::now() - Duration::from_secs(request.min_age_seconds.unwrap_or(DEFAULT_MIN_AGE_SECONDS).into());
    let (statuses, mut keep) =
        ([SubmissionStatus::Pending, SubmissionStatus::Deployed, SubmissionStatus::Inactive], Vec::new());
    for submission in pipeline.store.all(&statuses).await.map_err(Error::from)? {
        // Until its quantize stage ends, the artifacts that a submission has asked for are not on record.
        if submission.timeline.iter().any(|stage| stage.name() == StageName::Quantize && !stage.is_finished()) {
            since = submission.create_time.and_then(|time| time.try_into().ok()).map_or(since, |time| since.min(time));
        }
        keep.extend(submission.artifact.iter().chain(&submission.reward_artifact).flat_map(Artifact::keys).cloned());
    }
    let deployments = client::deployments(&pipeline.stages.replicas.deployer()).await?;
    keep.extend(
        deployments
            .into_iter()
            .filter_map(|deployment| deployment.spec)
            .flat_map(|spec| [spec.model_artifact, spec.reward_artifact, spec.adapter_artifact]),
    );
    let sweep = SweepArtifactsRequest { keep, keep_since: Some(since.into()), dry_run: request.dry_run };
    Ok(Response::new(pipeline.stages.quantizer.clone().sweep_artifacts(sweep).await?.into_inner()))
}
