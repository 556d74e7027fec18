use std::sync::Arc;
use std::time::Duration;

use gauntlet_proto::paging;
use gauntlet_proto::v1::intake_service_server::IntakeService;
use gauntlet_proto::v1::*;
use gauntlet_requests::{conversations, in_range};
use gauntlet_spine::caller::Caller;
use gauntlet_spine::streams::ResponseStream;
use gauntlet_workflow::Selection;

use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, Streaming};

use crate::admission::Repeat;
use crate::error::Error;
use crate::pipeline::Pipeline;
use crate::preview::Previews;
use crate::{lifecycle, reaper, spec};

/// Each change is read as a whole record, so this bounds the memory of a caller that starts from the beginning.
const CHANGES_AT_ONCE: usize = 100;
const MAX_ANSWERS_AT_ONCE: usize = 64;
const WATCH_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Intake {
    pub pipeline: Arc<Pipeline>,
    pub previews: Previews,
    pub shutdown: CancellationToken,
}

impl Intake {
    async fn resubmit(&self, request: Request<ResubmitSubmissionRequest>) -> Result<Submission, Error> {
        let (caller, ResubmitSubmissionRequest { id, changes, request_id, cause, reset_fields }) =
            (Caller::of(&request), request.into_inner());
        self.pipeline.check_owner(&caller, &id).await?;
        let cause = format!("follows {id}: {}", cause_of(cause, "resubmit")?);
        let spec = spec::changed(spec::reset(self.get(&id).await?, &reset_fields)?, &changes.unwrap_or_default());
        let repeat = Repeat { request_id: &request_id, renew_if_changed: false };
        self.pipeline.admit(&caller, spec, repeat, Some(cause)).await
    }

    async fn list(&self, request: ListSubmissionsRequest, after: i64) -> Result<ListSubmissionsResponse, Error> {
        let ListSubmissionsRequest { page_size, statuses, ids, newest_first, brief, .. } = request;
        in_range("statuses: number of statuses", statuses.len(), 0..=16)?;
        in_range("ids: number of ids", ids.len(), 0..=paging::MAX_PAGE_SIZE as usize)?;
        let (store, only, size) =
            (&self.pipeline.store, Selection { statuses: &statuses, ids: &ids, name: "" }, paging::size(page_size));
        let mut page = store.list(only, newest_first, after, size as u64 + 1).await?;
        let total = if after == 0 && page.len() <= size { page.len() as u64 } else { store.count(only).await? };
        let next_page_token = paging::cut(&mut page, size, |(place, _)| place.to_string());
        let submissions = page.into_iter().map(|(_, submission)| listed(submission, brief)).collect();
        Ok(ListSubmissionsResponse { submissions, next_page_token, total_size: total as u32 })
    }

    async fn get(&self, id: &str) -> Result<Submission, Error> {
        self.pipeline.store.find(id).await
    }

    async fn deactivate(&self, request: Request<DeactivateSubmissionRequest>) -> Result<Submission, Error> {
        let (caller, DeactivateSubmissionRequest { id, cause, by_policy }) =
            (Caller::of(&request), request.into_inner());
        self.pipeline.check_owner(&caller, &id).await?;
        let (cause, grace) = (cause_of(cause, "deactivate")?, self.pipeline.config.teardown_grace);
        let by_policy = by_policy && !caller.is_developer();
        let deactivate = |submission: &mut Submission| lifecycle::deactivate(submission, &cause, by_policy, grace);
        let (by_admin, _unnamed) = (!by_policy && !caller.is_developer(), self.pipeline.while_unnamed(&id).await?);
        self.pipeline.store.overrule(&id, |submission| lifecycle::stop(submission, &cause, by_admin, deactivate)).await
    }

    async fn redeploy(&self, request: Request<RedeploySubmissionRequest>) -> Result<Submission, Error> {
        let (caller, RedeploySubmissionRequest { id, cause }) = (Caller::of(&request), request.into_inner());
        self.pipeline.check_owner(&caller, &id).await?;
        self.pipeline.readmit(&caller, &id, &cause_of(cause, "redeploy")?).await
    }

    async fn pin(&self, PinSubmissionRequest { id, cause, unpin }: PinSubmissionRequest) -> Result<Submission, Error> {
        let (cause, grace) =
            (cause_of(cause, if unpin { "unpin" } else { "pin" })?, self.pipeline.config.teardown_grace);
        self.pipeline.store.overrule(&id, |submission| lifecycle::pin(submission, &cause, !unpin, grace)).await
    }

    async fn teardown(&self, request: Request<TeardownSubmissionRequest>) -> Result<Submission, Error> {
        let (caller, TeardownSubmissionRequest { id, cause }) = (Caller::of(&request), request.into_inner());
        self.pipeline.check_owner(&caller, &id).await?;
        let cause = cause_of(cause, "teardown")?;
        let tear_down = |submission: &mut Submission| lifecycle::tear_down(submission, &cause);
        let stop = |submission: &mut Submission| lifecycle::stop(submission, &cause, !caller.is_developer(), tear_down);
        let unnamed = self.pipeline.while_unnamed(&id).await?;
        let submission = self.pipeline.store.overrule(&id, stop).await?;
        drop(unnamed);
        reaper::reap(&self.pipeline).await;
        Ok(submission)
    }
}

/// Strips the large parts from a submission that goes into a list.
fn listed(mut submission: Submission, is_brief: bool) -> Submission {
    let settings = submission.spec.as_mut().and_then(|spec| spec.quantization_settings.as_mut());
    settings.into_iter().for_each(|settings| settings.conversations.clear());
    submission.safety.iter_mut().for_each(|safety| safety.flagged.clear());
    if is_brief {
        submission.timeline.iter_mut().for_each(|stage| (stage.detail, stage.log) = Default::default());
        submission.spec.iter_mut().for_each(|spec| spec.formatter = None);
        submission.latency_profile.iter_mut().for_each(|profile| profile.report = None);
        (submission.stress_check, submission.reward_model_info, submission.reward_artifact) = (None, None, None);
    }
    submission
}

fn cause_of(given: String, action: &str) -> Result<String, Error> {
    gauntlet_requests::one_line("cause", &given)?;
    Ok(if given.is_empty() { format!("{action} was requested") } else { given })
}

#[tonic::async_trait]
impl IntakeService for Intake {
    type WatchSubmissionStream = ResponseStream<Submission>;
    type CheckSafetyScorerStream = ResponseStream<SafetyCheck>;
    type ReadSubmissionArtifactStream = tonic::Streaming<FilePiece>;

    async fn create_submission(
        &self,
        request: Request<CreateSubmissionRequest>,
    ) -> Result<Response<Submission>, Status> {
        let (caller, CreateSubmissionRequest { spec, request_id, renew_if_changed }) =
            (Caller::of(&request), request.into_inner());
        let repeat = Repeat { request_id: &request_id, renew_if_changed };
        Ok(Response::new(self.pipeline.admit(&caller, spec.unwrap_or_default(), repeat, None).await?))
    }

    async fn preview_submission(
        &self,
        request: Request<PreviewSubmissionRequest>,
    ) -> Result<Response<SubmissionPreview>, Status> {
        let PreviewSubmissionRequest { spec, earlier_id, conversation, reset_fields } = request.into_inner();
        let mut spec = spec.unwrap_or_default();
        if !earlier_id.is_empty() {
            spec = spec::changed(spec::reset(self.get(&earlier_id).await?, &reset_fields)?, &spec);
        }
        Ok(Response::new(self.previews.make(spec, conversation).await?))
    }

    async fn get_submission(&self, request: Request<GetSubmissionRequest>) -> Result<Response<Submission>, Status> {
        Ok(Response::new(self.get(&request.into_inner().id).await?))
    }

    async fn list_submissions(
        &self,
        request: Request<ListSubmissionsRequest>,
    ) -> Result<Response<ListSubmissionsResponse>, Status> {
        let after = paging::position(&request.get_ref().page_token)?;
        Ok(Response::new(self.list(request.into_inner(), after).await?))
    }

    async fn list_changes(
        &self,
        request: Request<ListChangesRequest>,
    ) -> Result<Response<ListChangesResponse>, Status> {
        let after = request.into_inner().cursor;
        let changes = self.pipeline.store.changes(after, CHANGES_AT_ONCE as u64).await.map_err(Error::from)?;
        Ok(Response::new(ListChangesResponse {
            cursor: changes.last().map_or(after, |&(place, _)| place),
            more: changes.len() == CHANGES_AT_ONCE,
            submissions: changes.into_iter().map(|(_, submission)| listed(submission, true)).collect(),
        }))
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
        Ok(Response::new(self.deactivate(request).await?))
    }

    async fn redeploy_submission(
        &self,
        request: Request<RedeploySubmissionRequest>,
    ) -> Result<Response<Submission>, Status> {
        Ok(Response::new(self.redeploy(request).await?))
    }

    async fn pin_submission(&self, request: Request<PinSubmissionRequest>) -> Result<Response<Submission>, Status> {
        Ok(Response::new(self.pin(request.into_inner()).await?))
    }

    async fn resubmit_submission(
        &self,
        request: Request<ResubmitSubmissionRequest>,
    ) -> Result<Response<Submission>, Status> {
        Ok(Response::new(self.resubmit(request).await?))
    }

    async fn teardown_submission(
        &self,
        request: Request<TeardownSubmissionRequest>,
    ) -> Result<Response<Submission>, Status> {
        Ok(Response::new(self.teardown(request).await?))
    }

    async fn promote(&self, request: Request<PromoteRequest>) -> Result<Response<StableName>, Status> {
        let (caller, PromoteRequest { id, submission_id, cause }) = (Caller::of(&request), request.into_inner());
        Ok(Response::new(self.pipeline.promote(&caller, &id, &submission_id, cause_of(cause, "promote")?).await?))
    }

    async fn rollback(&self, request: Request<RollbackRequest>) -> Result<Response<StableName>, Status> {
        let (caller, RollbackRequest { id, from, cause }) = (Caller::of(&request), request.into_inner());
        Ok(Response::new(self.pipeline.roll_back(&caller, &id, &from, cause_of(cause, "rollback")?).await?))
    }

    async fn update_challengers(
        &self,
        request: Request<UpdateChallengersRequest>,
    ) -> Result<Response<StableName>, Status> {
        let (caller, mut request) = (Caller::of(&request), request.into_inner());
        request.cause = cause_of(request.cause, "a change")?;
        Ok(Response::new(self.pipeline.update_challengers(&caller, &request).await?))
    }

    async fn settle_challenger(
        &self,
        request: Request<SettleChallengerRequest>,
    ) -> Result<Response<StableName>, Status> {
        let mut request = request.into_inner();
        // A cause may quote a replica's error.
        request.cause = cause_of(format!("{:.1000}", request.cause.replace(char::is_control, " ")), "a decision")?;
        Ok(Response::new(self.pipeline.settle_challenger(request).await?))
    }

    async fn get_name(&self, request: Request<GetNameRequest>) -> Result<Response<StableName>, Status> {
        let GetNameRequest { id, brief } = request.into_inner();
        Ok(Response::new(self.pipeline.find_name(&id, brief).await?))
    }

    async fn list_names(&self, _: Request<ListNamesRequest>) -> Result<Response<ListNamesResponse>, Status> {
        Ok(Response::new(ListNamesResponse { names: self.pipeline.store.names().await.map_err(Error::from)? }))
    }

    async fn delete_name(&self, request: Request<DeleteNameRequest>) -> Result<Response<StableName>, Status> {
        Ok(Response::new(self.pipeline.delete_name(&Caller::of(&request), &request.get_ref().id).await?))
    }

    async fn read_submission_artifact(
        &self,
        request: Request<ReadSubmissionArtifactRequest>,
    ) -> Result<Response<Self::ReadSubmissionArtifactStream>, Status> {
        let (caller, ReadSubmissionArtifactRequest { id, key }) = (Caller::of(&request), request.into_inner());
        self.pipeline.check_owner(&caller, &id).await?;
        let Submission { artifact, reward_artifact, .. } = self.pipeline.store.find(&id).await?;
        if !artifact.iter().chain(&reward_artifact).flat_map(Artifact::keys).any(|own| *own == key) {
            return Err(Status::invalid_argument(format!("key: it is not that of an artifact of {id}")));
        }
        let pieces = self.pipeline.stages.quantizer.clone().read_artifact(ReadArtifactRequest { key }).await?;
        Ok(Response::new(pieces.into_inner()))
    }

    async fn collect_artifacts(
        &self,
        request: Request<CollectArtifactsRequest>,
    ) -> Result<Response<CollectedArtifacts>, Status> {
        crate::collect::artifacts(&self.pipeline, request.into_inner()).await
    }

    async fn answer_conversations(
        &self,
        request: Request<AnswerConversationsRequest>,
    ) -> Result<Response<AnswerConversationsResponse>, Status> {
        let AnswerConversationsRequest { submission_id, conversations } = request.into_inner();
        in_range("conversations: number of conversations", conversations.len(), 1..=MAX_ANSWERS_AT_ONCE)?;
        conversations.iter().try_for_each(conversations::check_shared)?;
        let answers = self.pipeline.answers(&submission_id, &conversations).await?;
        Ok(Response::new(AnswerConversationsResponse { answers }))
    }

    async fn list_answers(
        &self,
        request: Request<ListAnswersRequest>,
    ) -> Result<Response<ListAnswersResponse>, Status> {
        let ListAnswersRequest { page_size, page_token, submission_id, conversation_ids, ids_only } =
            request.into_inner();
        in_range("conversation_ids: number of ids", conversation_ids.len(), 0..=paging::MAX_PAGE_SIZE as usize)?;
        let (after, size) = (paging::position(&page_token)?, paging::size(page_size));
        self.get(&submission_id).await?;
        let page = self.pipeline.store.answers(&submission_id, &conversation_ids, (after, size + 1), ids_only).await;
        let mut page = page.map_err(Error::from)?;
        let next_page_token = paging::cut(&mut page, size, |(place, _)| place.to_string());
        let answers = page.into_iter().map(|(_, answer)| answer).collect();
        Ok(Response::new(ListAnswersResponse { answers, next_page_token }))
    }

    async fn check_safety_scorer(
        &self,
        request: Request<Streaming<CheckSafetyScorerRequest>>,
    ) -> Result<Response<Self::CheckSafetyScorerStream>, Status> {
        Ok(Response::new(crate::safety::check(self.pipeline.clone(), request.into_inner())))
    }
}
