//! Jobs that train a reward model on the platform's votes, and offer it if it beats the current one on later votes.

mod stages;
mod votes;

use std::sync::Arc;
use std::time::SystemTime;

use gauntlet_hub::{DEFAULT_BACKBONE, Source};
use gauntlet_proto::paging;
use gauntlet_proto::v1::training_service_server::TrainingService;
use gauntlet_proto::v1::*;
use gauntlet_requests::{max_bytes, one_line};
use gauntlet_spine::trace;
use gauntlet_workflow::{Kind, NotFound, Selection, timeline};
use sea_orm::DbErr;
use tonic::{Request, Response, Status};

pub use self::stages::Stages;
use crate::store::unavailable;

const NAME: &str = "training";
const MAX_REQUEST_ID_BYTES: usize = 128;

pub struct Trainings;
pub type Records = gauntlet_workflow::Store<Trainings>;

pub struct Error(Status);

impl From<DbErr> for Error {
    fn from(error: DbErr) -> Self {
        Self(unavailable(error))
    }
}

impl From<NotFound> for Error {
    fn from(error: NotFound) -> Self {
        Self(Status::not_found(error.to_string()))
    }
}

impl From<Error> for Status {
    fn from(Error(status): Error) -> Self {
        status
    }
}

impl Kind for Trainings {
    type Record = Training;
    type Error = Error;

    const TABLE: &str = "trainings";
    const NOUN: &str = NAME;

    fn id_for(name: &str, number: u64) -> String {
        format!("{name}-{number}")
    }

    fn status(training: &Training) -> i32 {
        training.status
    }
}

pub struct Service(pub Arc<Records>);

/// A model's name is given out only once it has won its comparison.
fn shown(mut training: Training) -> Training {
    if training.status() != TrainingStatus::Offered {
        training.reward_model.clear();
    }
    training
}

#[tonic::async_trait]
impl TrainingService for Service {
    async fn create_training(&self, request: Request<CreateTrainingRequest>) -> Result<Response<Training>, Status> {
        let CreateTrainingRequest { base, current, request_id } = request.into_inner();
        [("base", &base), ("current", &current), ("request_id", &request_id)]
            .iter()
            .try_for_each(|(field, text)| one_line(field, text))?;
        max_bytes("request_id", request_id.len(), MAX_REQUEST_ID_BYTES)?;
        let base = Source::canonical(if base.is_empty() { DEFAULT_BACKBONE } else { &base });
        let request_id = Some(request_id.as_str()).filter(|id| !id.is_empty());
        if let Some(earlier) = self.0.made_by(request_id).await.map_err(unavailable)? {
            return Ok(Response::new(shown(earlier)));
        }
        if let Some(Training { id, .. }) = self.0.with_status(TrainingStatus::Pending.into()).await?.pop() {
            return Err(Status::failed_precondition(format!("{id} is still under way: wait for it, or cancel it")));
        }
        let training = Training {
            status: TrainingStatus::Pending.into(),
            create_time: Some(SystemTime::now().into()),
            timeline: [StageName::Collect, StageName::Train, StageName::Compare].map(timeline::waiting).into(),
            base,
            current: Source::canonical(&current),
            ..Training::default()
        };
        let made = self.0.create(NAME, request_id, &trace::current(), |id| Training { id, ..training.clone() }).await;
        made.map(Response::new).map_err(unavailable)
    }

    async fn get_training(&self, request: Request<GetTrainingRequest>) -> Result<Response<Training>, Status> {
        Ok(Response::new(shown(self.0.find(&request.get_ref().id).await?)))
    }

    async fn list_trainings(
        &self,
        request: Request<ListTrainingsRequest>,
    ) -> Result<Response<ListTrainingsResponse>, Status> {
        let (after, size) =
            (paging::position(&request.get_ref().page_token)?, paging::size(request.get_ref().page_size));
        let mut page = self.0.list(Selection::default(), true, after, size as u64 + 1).await.map_err(unavailable)?;
        let next_page_token = paging::cut(&mut page, size, |(place, _)| place.to_string());
        let trainings = page.into_iter().map(|(_, training)| shown(training)).collect();
        Ok(Response::new(ListTrainingsResponse { trainings, next_page_token }))
    }

    async fn cancel_training(&self, request: Request<CancelTrainingRequest>) -> Result<Response<Training>, Status> {
        let cancel = |training: &mut Training| {
            if training.status() == TrainingStatus::Pending {
                training.set_status(TrainingStatus::Cancelled);
                training.conclusion = "It was cancelled.".into();
                timeline::cancel_the_rest(training);
            }
            Ok(())
        };
        Ok(Response::new(shown(self.0.overrule(&request.get_ref().id, cancel).await?)))
    }
}
