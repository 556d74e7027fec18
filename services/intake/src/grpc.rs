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
use crate::{spec, timeline};

const MAX_REQUEST_ID_BYTES: usize = 128;
const WATCH_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Intake {
    pub pipeline: Arc<Pipeline>,
    pub shutdown: CancellationToken,
}

impl Intake {
    async fn create(&self, request: CreateSubmissionRequest) -> Result<Submission, Error> {
        in_range("request_id: its bytes", request.request_id.len(), 0..=MAX_REQUEST_ID_BYTES)?;
        let request_id = Some(request.request_id.as_str()).filter(|id| !id.is_empty());
        let spec = spec::complete(request.spec.unwrap_or_default())?;
        let build = |id| timeline::create(id, spec.clone(), trace::current_id());
        Ok(self.pipeline.store.create(&spec.name, request_id, &trace::current(), build).await?)
    }

    async fn get(&self, id: &str) -> Result<Submission, Error> {
        self.pipeline.store.get(id).await?.ok_or_else(|| Error::NotFound(id.to_owned()))
    }

    async fn teardown(
        &self,
        TeardownSubmissionRequest { id, cause }: TeardownSubmissionRequest,
    ) -> Result<Submission, Error> {
        spec::one_line("cause", &cause)?;
        let cause = if cause.is_empty() { "teardown was requested".into() } else { cause };
        let close =
            |submission: &mut Submission| timeline::close(submission, SubmissionStatus::TornDown, cause.clone());
        let submission = self.pipeline.store.overrule(&id, close).await?.ok_or(Error::NotFound(id))?;
        self.pipeline.reap().await;
        Ok(submission)
    }
}

#[tonic::async_trait]
impl IntakeService for Intake {
    type WatchSubmissionStream = ResponseStream<Submission>;

    async fn create_submission(
        &self,
        request: Request<CreateSubmissionRequest>,
    ) -> Result<Response<Submission>, Status> {
        Ok(Response::new(self.create(request.into_inner()).await?))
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
