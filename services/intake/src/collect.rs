//! Finds which artifacts are in use, and has the quantizer delete the rest.

use std::time::{Duration, SystemTime};

use gauntlet_proto::v1::*;
use gauntlet_spine::client;
use tonic::{Response, Status};

use crate::error::Error;
use crate::pipeline::Pipeline;

const DEFAULT_MIN_AGE_SECONDS: u32 = 3600;
const PAGE_SIZE: u64 = 100;

pub async fn artifacts(
    pipeline: &Pipeline,
    request: CollectArtifactsRequest,
) -> Result<Response<CollectedArtifacts>, Status> {
    let mut since =
        SystemTime::now() - Duration::from_secs(request.min_age_seconds.unwrap_or(DEFAULT_MIN_AGE_SECONDS).into());
    let (statuses, mut keep, mut after) =
        ([SubmissionStatus::Pending, SubmissionStatus::Deployed].map(i32::from), Vec::new(), 0);
    loop {
        let page = pipeline.store.list(after, &statuses, PAGE_SIZE).await.map_err(Error::from)?;
        let Some(&(last, _)) = page.last() else { break };
        after = last;
        for (_, submission) in page {
            // Until its quantize stage ends, the artifacts that a submission has asked for are not on record.
            if submission.artifact.is_none() {
                since =
                    submission.create_time.and_then(|time| time.try_into().ok()).map_or(since, |time| since.min(time));
            }
            keep.extend(
                [submission.artifact, submission.reward_artifact].into_iter().flatten().map(|artifact| artifact.key),
            );
        }
    }
    let deployments = client::deployments(&pipeline.stages.replicas.deployer()).await?;
    keep.extend(
        deployments
            .into_iter()
            .filter_map(|deployment| deployment.spec)
            .flat_map(|spec| [spec.model_artifact, spec.reward_artifact]),
    );
    let sweep = SweepArtifactsRequest { keep, keep_since: Some(since.into()), dry_run: request.dry_run };
    Ok(Response::new(pipeline.stages.quantizer.clone().sweep_artifacts(sweep).await?.into_inner()))
}
