//! Lists live submissions and stable names as models.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use gauntlet_proto::v1::{GetNameRequest, ListNamesRequest, StableName, Submission, SubmissionStatus};
use gauntlet_spine::names::is_submission_id;
use gauntlet_spine::{HttpError, client, openai};
use serde_json::Value;
use tonic::{Code, Status};

use crate::dispatch::Dispatcher;

pub async fn list(State(dispatcher): State<Arc<Dispatcher>>) -> Result<Json<Value>, HttpError> {
    let deployed = client::submissions(&dispatcher.routes.intake, &[SubmissionStatus::Deployed]).await?;
    let names = dispatcher.routes.intake.clone().list_names(ListNamesRequest {}).await?.into_inner().names;
    Ok(Json(openai::list(deployed.iter().map(describe).chain(names.iter().map(describe_name)))))
}

pub async fn retrieve(
    State(dispatcher): State<Arc<Dispatcher>>,
    Path(id): Path<String>,
) -> Result<Json<Value>, HttpError> {
    if is_submission_id(&id) {
        return Ok(Json(describe(&dispatcher.routes.deployed(&id).await.map_err(as_missing_model)?)));
    }
    let name = dispatcher
        .routes
        .intake
        .clone()
        .get_name(GetNameRequest { id, brief: true })
        .await
        .map_err(as_missing_model)?;
    Ok(Json(describe_name(name.get_ref())))
}

fn describe_name(name: &StableName) -> Value {
    let mut model = openai::model(&name.id, name.create_time.map_or(0, |time| time.seconds), &name.owner);
    model["root"] = name.champion.as_str().into();
    model
}

fn describe(submission: &Submission) -> Value {
    let developer = submission.spec.as_ref().map_or("", |spec| &spec.developer);
    openai::model(&submission.id, submission.create_time.map_or(0, |time| time.seconds), developer)
}

/// To an OpenAI client, a submission that is not live is a model that does not exist.
pub fn as_missing_model(status: Status) -> Status {
    match status.code() {
        Code::NotFound | Code::FailedPrecondition => Status::not_found(format!("model: {}", status.message())),
        _ => status,
    }
}
