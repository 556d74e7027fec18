//! Passes a completion to a replica, and its response back.

use std::sync::Arc;

use axum::Extension;
use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::{Method, Request, StatusCode, Uri};
use axum::response::Response;
use futures::{StreamExt, stream};
use gauntlet_spine::HttpError;
use gauntlet_spine::caller::Caller;
use gauntlet_spine::deployment_id::{is_not_here, not_here};
use gauntlet_spine::openai::{CHAT_COMPLETIONS, SYSTEM_ONE};
use http_body_util::BodyExt;
use serde_json::{Map, Value};
use tonic::Status;

use super::battle;
use super::models::as_missing_model;
use crate::dispatch::{Answer, Dispatcher, Target, Wanted, replica_error};
use crate::prefix::HasPrefix;
use crate::trials::Trial;

/// The fields that the gateway reads. The replica checks their types.
#[derive(Default, serde::Deserialize)]
#[serde(default, expecting = "a JSON object")]
struct Heading {
    model: Value,
    user: Value,
    battle: Value,
}

struct Completion<'a> {
    uri: Uri,
    body: Bytes,
    heading: &'a Heading,
}

impl Answer for Response {
    fn is_a_reply(&self) -> bool {
        self.status().is_success()
    }
}

pub async fn complete(
    State(dispatcher): State<Arc<Dispatcher>>,
    Extension(caller): Extension<Caller>,
    uri: Uri,
    body: Bytes,
) -> Result<Response, HttpError> {
    let heading: &Heading = &serde_json::from_slice(&body).map_err(malformed)?;
    let [model, user] = [&heading.model, &heading.user].map(|field| field.as_str().unwrap_or_default());
    match heading.battle {
        Value::Null | Value::Bool(false) => {}
        Value::Bool(true) if uri.path() == CHAT_COMPLETIONS => {
            if let Some(response) = battle::hold(&dispatcher.ranking, &caller, &body).await? {
                return Ok(response);
            }
        }
        _ => return Err(Status::invalid_argument("battle: must be true or false, and only a chat can be one").into()),
    }
    let completion = Completion { uri, body, heading };
    let attempt = |target| completion.attempt(&dispatcher, target);
    let response = match completion.uri.path() {
        SYSTEM_ONE => async { attempt(dispatcher.champion(model).await?).await }.await,
        _ => {
            dispatcher
                .reply(Wanted { field: "model", model, user, caller: &caller }, || completion.body.prefix(), attempt)
                .await
        }
    };
    Ok(response.map_err(as_missing_model)?)
}

impl Completion<'_> {
    /// The reply repeats the request's model and id, so it then says which submission answered.
    fn body_for(&self, Target { id, reply_id, .. }: &Target) -> Result<Bytes, Status> {
        let is_unchanged = self.heading.model.as_str().is_none_or(|model| model == id) && reply_id.is_empty();
        if is_unchanged && self.heading.battle.is_null() {
            return Ok(self.body.clone());
        }
        let mut fields: Map<String, Value> = serde_json::from_slice(&self.body).map_err(malformed)?;
        fields.remove("battle");
        fields.insert("model".into(), id.as_str().into());
        fields.extend((!reply_id.is_empty()).then(|| ("request_id".into(), reply_id.as_str().into())));
        Ok(Value::Object(fields).to_string().into())
    }

    async fn attempt(&self, dispatcher: &Dispatcher, target: Target) -> Result<Response, Status> {
        let body = self.body_for(&target)?;
        let call = |replica| {
            let mut request = Request::new(Body::from(body.clone()));
            (*request.method_mut(), *request.uri_mut()) = (Method::POST, self.uri.clone());
            async {
                let response = crate::forward(replica, "the replica", request).await?;
                if is_not_here(response.headers()) { Err(not_here()) } else { Ok(response) }
            }
        };
        let answer = dispatcher.routes.call("model", &target.id, target.haste(), &body[..], call).await;
        let (response, open) = answer.map_err(replica_error)?;
        let response = response.map(|body| {
            Body::new(body.map_err(move |error| {
                let _held_until_the_body_is_dropped = &open;
                error
            }))
        });
        match target.trial {
            Some(trial) => once_begun(response, trial).await,
            None => Ok(response),
        }
    }
}

/// Waits for the first piece of a challenger's response, since a stream has its error there, and not in its status.
async fn once_begun(response: Response, trial: Trial) -> Result<Response, Status> {
    let has_failed =
        |piece: &Result<Bytes, axum::Error>| piece.as_ref().map_or(true, |it| it.starts_with(b"data: {\"error\""));
    let (head, body) = response.into_parts();
    let mut pieces = body.into_data_stream();
    match (head.status, pieces.next().await) {
        (StatusCode::OK, Some(first)) if !has_failed(&first) => {
            let rest = pieces.inspect(move |piece| {
                if has_failed(piece) {
                    trial.failed("the last broke off");
                }
            });
            Ok(Response::from_parts(head, Body::from_stream(stream::iter([first]).chain(rest))))
        }
        (StatusCode::TOO_MANY_REQUESTS, _) => Err(Status::resource_exhausted("the challenger is busy")),
        (StatusCode::BAD_REQUEST, _) => Err(Status::invalid_argument("the challenger refused the request")),
        _ => Err(Status::internal("the challenger failed")),
    }
}

fn malformed(error: serde_json::Error) -> Status {
    Status::invalid_argument(format!("the body is not a JSON object: {error}"))
}
