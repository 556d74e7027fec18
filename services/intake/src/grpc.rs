use std::sync::Arc;
use std::time::Duration;

use gauntlet_chat::in_range;
use gauntlet_proto::paging;
use gauntlet_proto::v1::intake_service_server::IntakeService;
use gauntlet_proto::v1::*;
use gauntlet_spine::streams::ResponseStream;
use gauntlet_spine::trace;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};

use crate::error::Error;
use crate::pipeline::Pipeline;
use crate::{lifecycle, reaper, spec, timeline};

const MAX_REQUEST_ID_BYTES: usize = 128;
const WATCH_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Intake {
    pub pipeline: Arc<Pipeline>,
    pub shutdown: CancellationToken,
}

impl Intake {
    async fn create(&self, spec: SubmissionSpec, request_id: &str, cause: Option<String>) -> Result<Submission, Error> {
        in_range("request_id: its bytes", request_id.len(), 0..=MAX_REQUEST_ID_BYTES)?;
        let (request_id, spec) = (Some(request_id).filter(|id| !id.is_empty()), spec::complete(spec)?);
        let Pipeline { store, config, admission, .. } = &*self.pipeline;
        let _admitting = admission.lock().await;
        if let Some(earlier) = store.made_by(request_id).await? {
            return Ok(earlier);
        }
        self.check_quota(&spec).await?;
        let cause = cause.unwrap_or_else(|| format!("submitted by {}", spec.developer));
        let build = |id| Submission {
            trace_id: trace::current_id(),
            ..timeline::create(id, spec.clone(), cause.clone(), config.safety.is_some())
        };
        Ok(store.create(&spec.name, request_id, &trace::current(), build).await?)
    }

    async fn check_quota(&self, SubmissionSpec { developer, .. }: &SubmissionSpec) -> Result<(), Error> {
        let (counted, quota) = (self.pipeline.store.all(&lifecycle::IN_QUOTA).await?, self.pipeline.config.quota);
        let person = |name: &str| name.trim().to_lowercase();
        let own = counted.iter().flat_map(|other| &other.spec).filter(|it| person(&it.developer) == person(developer));
        if own.count() < quota as usize {
            Ok(())
        } else {
            Err(Error::OverQuota { developer: developer.clone(), quota })
        }
    }

    async fn resubmit(&self, request: ResubmitSubmissionRequest) -> Result<Submission, Error> {
        let ResubmitSubmissionRequest { id, changes, request_id, cause } = request;
        let cause = format!("follows {id}: {}", cause_of(cause, "resubmit")?);
        self.create(spec::changed(self.get(&id).await?, &changes.unwrap_or_default()), &request_id, Some(cause)).await
    }

    async fn get(&self, id: &str) -> Result<Submission, Error> {
        self.pipeline.store.get(id).await?.ok_or_else(|| Error::NotFound(id.to_owned()))
    }

    async fn deactivate(&self, request: DeactivateSubmissionRequest) -> Result<Submission, Error> {
        let (cause, grace) = (cause_of(request.cause, "deactivate")?, self.pipeline.config.teardown_grace);
        let change = |submission: &mut _| lifecycle::deactivate(submission, &cause, request.by_policy, grace);
        self.pipeline.store.overrule(&request.id, change).await
    }

    async fn redeploy(
        &self,
        RedeploySubmissionRequest { id, cause }: RedeploySubmissionRequest,
    ) -> Result<Submission, Error> {
        let (cause, Pipeline { store, config, admission, reaping, .. }) =
            (cause_of(cause, "redeploy")?, &*self.pipeline);
        let _held = (reaping.lock().await, admission.lock().await);
        let before = self.get(&id).await?;
        if !lifecycle::IN_QUOTA.contains(&before.status()) {
            self.check_quota(&before.spec.unwrap_or_default()).await?;
        }
        store.overrule(&id, |submission| lifecycle::redeploy(submission, &cause, config.safety.is_some())).await
    }

    async fn pin(&self, PinSubmissionRequest { id, cause, unpin }: PinSubmissionRequest) -> Result<Submission, Error> {
        let (cause, grace) =
            (cause_of(cause, if unpin { "unpin" } else { "pin" })?, self.pipeline.config.teardown_grace);
        self.pipeline.store.overrule(&id, |submission| lifecycle::pin(submission, &cause, !unpin, grace)).await
    }

    async fn teardown(
        &self,
        TeardownSubmissionRequest { id, cause }: TeardownSubmissionRequest,
    ) -> Result<Submission, Error> {
        let cause = cause_of(cause, "teardown")?;
        let submission =
            self.pipeline.store.overrule(&id, |submission| lifecycle::tear_down(submission, &cause)).await?;
        reaper::reap(&self.pipeline).await;
        Ok(submission)
    }
}

fn cause_of(given: String, action: &str) -> Result<String, Error> {
    spec::one_line("cause", &given)?;
    Ok(if given.is_empty() { format!("{action} was requested") } else { given })
}

#[tonic::async_trait]
impl IntakeService for Intake {
    type WatchSubmissionStream = ResponseStream<Submission>;

    async fn create_submission(
        &self,
        request: Request<CreateSubmissionRequest>,
    ) -> Result<Response<Submission>, Status> {
        let CreateSubmissionRequest { spec, request_id } = request.into_inner();
        Ok(Response::new(self.create(spec.unwrap_or_default(), &request_id, None).await?))
    }

    async fn get_submission(&self, request: Request<GetSubmissionRequest>) -> Result<Response<Submission>, Status> {
        Ok(Response::new(self.get(&request.into_inner().id).await?))
    }

    async fn list_submissions(
        &self,
        request: Request<ListSubmissionsRequest>,
    ) -> Result<Response<ListSubmissionsResponse>, Status> {
        let request = request.into_inner();
        in_range("statuses: their number", request.statuses.len(), 0..=16).map_err(Error::from)?;
        let (after, size) = (paging::position(&request.page_token)?, paging::size(request.page_size));
        let mut page =
            self.pipeline.store.list(after, &request.statuses, size as u64 + 1).await.map_err(Error::from)?;
        let next_page_token = paging::cut(&mut page, size, |(place, _)| place.to_string());
        let mut submissions: Vec<_> = page.into_iter().map(|(_, submission)| submission).collect();
        let settings = submissions.iter_mut().filter_map(|one| one.spec.as_mut()?.quantization_settings.as_mut());
        settings.for_each(|settings| settings.conversations.clear());
        submissions.iter_mut().flat_map(|one| &mut one.safety).for_each(|safety| safety.flagged.clear());
        Ok(Response::new(ListSubmissionsResponse { submissions, next_page_token }))
    }

    async fn watch_submission(
        &self,
        request: Request<WatchSubmissionRequest>,
    ) -> Result<Response<Self::WatchSubmissionStream>, Status> {
        let (intake, id) = (self.clone(), request.into_inner().id);
        let mut changes = self.pipeline.store.changed.listen();
        let mut sent = self.get(&id).await?;
        Ok(Response::new(Box::pin(async_stream::try_stream! {
            yield sent.clone();
            while sent.current_stage().is_some() {
                let woken = intake.shutdown.run_until_cancelled(changes.wait(WATCH_INTERVAL)).await;
                woken.ok_or_else(|| Status::unavailable("the platform is shutting down"))?;
                let latest = intake.get(&id).await?;
                if latest != sent {
                    sent = latest;
                    yield sent.clone();
                }
            }
        })))
    }

    async fn deactivate_submission(
        &self,
        request: Request<DeactivateSubmissionRequest>,
    ) -> Result<Response<Submission>, Status> {
        Ok(Response::new(self.deactivate(request.into_inner()).await?))
    }

    async fn redeploy_submission(
        &self,
        request: Request<RedeploySubmissionRequest>,
    ) -> Result<Response<Submission>, Status> {
        Ok(Response::new(self.redeploy(request.into_inner()).await?))
    }

    async fn pin_submission(&self, request: Request<PinSubmissionRequest>) -> Result<Response<Submission>, Status> {
        Ok(Response::new(self.pin(request.into_inner()).await?))
    }

    async fn resubmit_submission(
        &self,
        request: Request<ResubmitSubmissionRequest>,
    ) -> Result<Response<Submission>, Status> {
        Ok(Response::new(self.resubmit(request.into_inner()).await?))
    }

    async fn teardown_submission(
        &self,
        request: Request<TeardownSubmissionRequest>,
    ) -> Result<Response<Submission>, Status> {
        Ok(Response::new(self.teardown(request.into_inner()).await?))
    }

    async fn collect_artifacts(
        &self,
        request: Request<CollectArtifactsRequest>,
    ) -> Result<Response<CollectedArtifacts>, Status> {
        crate::collect::artifacts(&self.pipeline, request.into_inner()).await
    }
}
