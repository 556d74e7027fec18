//! OpenAI's routes and System One's, where a model is a live submission or a stable name.

use axum::body::{Body, Bytes};
use axum::extract::{Path, State};
use axum::http::{Method, Request, Uri};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Json, Router};
use gauntlet_proto::v1::{GetNameRequest, ListNamesRequest, StableName, Submission, SubmissionStatus};
use gauntlet_spine::deployment_id::{is_not_here, not_here};
use gauntlet_spine::names::is_submission_id;
use gauntlet_spine::openai::{self, CHAT_COMPLETIONS, COMPLETIONS, MODEL, MODELS, SYSTEM_ONE};
use gauntlet_spine::{HttpError, client};
use http_body_util::BodyExt;
use serde_json::{Map, Value};
use tonic::{Code, Status};

use crate::inference::replica_error;
use crate::routes::Routes;

pub fn router(routes: Routes) -> Router {
    Router::new()
        .route(COMPLETIONS, post(complete))
        .route(CHAT_COMPLETIONS, post(complete))
        .route(SYSTEM_ONE, post(complete))
        .route(MODELS, get(list))
        .route(MODEL, get(retrieve))
        .with_state(routes)
}

async fn complete(State(routes): State<Routes>, uri: Uri, mut body: Bytes) -> Result<Response, HttpError> {
    #[derive(serde::Deserialize)]
    #[serde(expecting = "a JSON object")]
    struct Named {
        #[serde(default)]
        model: Value,
    }
    let named: Named = serde_json::from_slice(&body).map_err(malformed)?;
    let mut id = named.model.as_str().unwrap_or_default().to_owned();
    // The reply repeats the request's model, so it then says which submission answered.
    if let Some(champion) = routes.names.champion(&id).await.map_err(as_missing_model)? {
        let mut fields: Map<String, Value> = serde_json::from_slice(&body).map_err(malformed)?;
        fields["model"] = champion.as_str().into();
        (id, body) = (champion, Value::Object(fields).to_string().into());
    }
    let call = |replica| {
        let mut request = Request::new(Body::from(body.clone()));
        (*request.method_mut(), *request.uri_mut()) = (Method::POST, uri.clone());
        async {
            let response = crate::forward(replica, "the replica", request).await?;
            if is_not_here(response.headers()) { Err(not_here()) } else { Ok(response) }
        }
    };
    let response = routes.call("model", &id, &body[..], call).await;
    let (response, open) = response.map_err(replica_error).map_err(as_missing_model)?;
    Ok(response.map(|body| {
        Body::new(body.map_err(move |error| {
            let _held_until_the_body_is_dropped = &open;
            error
        }))
    }))
}

async fn list(State(routes): State<Routes>) -> Result<Json<Value>, HttpError> {
    let deployed = client::submissions(&routes.intake, &[SubmissionStatus::Deployed]).await?;
    let names = routes.intake.clone().list_names(ListNamesRequest {}).await?.into_inner().names;
    Ok(Json(openai::list(deployed.iter().map(describe).chain(names.iter().map(describe_name)))))
}

async fn retrieve(State(routes): State<Routes>, Path(id): Path<String>) -> Result<Json<Value>, HttpError> {
    if is_submission_id(&id) {
        return Ok(Json(describe(&routes.deployed(&id).await.map_err(as_missing_model)?)));
    }
    let name = routes.intake.clone().get_name(GetNameRequest { id, brief: true }).await.map_err(as_missing_model)?;
    Ok(Json(describe_name(name.get_ref())))
}

fn malformed(error: serde_json::Error) -> Status {
    Status::invalid_argument(format!("the body is not a JSON object: {error}"))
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
fn as_missing_model(status: Status) -> Status {
    match status.code() {
        Code::NotFound | Code::FailedPrecondition => Status::not_found(format!("model: {}", status.message())),
        _ => status,
    }
}
