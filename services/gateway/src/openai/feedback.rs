//! `POST /v1/feedback`: a vote on a battle, or a signal on one reply, by the completion's id.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::State;
use axum::{Extension, Json};
use gauntlet_proto::v1::{CastVoteRequest, Outcome, ReportSignalRequest, Signal};
use gauntlet_requests::openai::BodyFields;
use gauntlet_spine::HttpError;
use gauntlet_spine::caller::Caller;
use gauntlet_spine::client::Channel;
use serde_json::{Value, json};
use tonic::Status;

use super::battle::ID_PREFIX;
use crate::dispatch::Dispatcher;

pub async fn report(
    State(dispatcher): State<Arc<Dispatcher>>,
    Extension(caller): Extension<Caller>,
    body: Bytes,
) -> Result<Json<Value>, HttpError> {
    let answer = async {
        let mut body = BodyFields::parse(&body)?;
        let (id, user): (String, _) = (body.require("reply_id")?, body.take("user")?.unwrap_or_default());
        match id.strip_prefix(ID_PREFIX) {
            Some(battle_id) => vote(&dispatcher.ranking, &caller, battle_id.into(), user, body).await,
            None => signal(&dispatcher.ranking, &caller, id, user, body).await,
        }
    };
    Ok(Json(answer.await?))
}

async fn vote(
    ranking: &Channel,
    caller: &Caller,
    battle_id: String,
    user: String,
    mut body: BodyFields,
) -> Result<Value, Status> {
    let choice = body.take::<Value>("choice")?.unwrap_or_default();
    let outcome = match (choice.as_u64(), choice.as_str()) {
        (Some(0), _) => Outcome::Left,
        (Some(1), _) => Outcome::Right,
        (_, Some("tie")) => Outcome::Tie,
        (_, Some("both_bad")) => Outcome::BothBad,
        _ => return Err(body.invalid("choice", r#"a battle takes 0, 1, "tie" or "both_bad", and no signal"#).into()),
    };
    let feedback = body.take("feedback")?.unwrap_or_default();
    body.finish_with("not supported in a vote")?;
    let request = CastVoteRequest { battle_id, outcome: outcome.into(), feedback, user };
    let battle = ranking.ranking().cast_vote(caller.request(request)).await;
    let battle =
        battle.map_err(|it| Status::new(it.code(), it.message().replacen("battle_id", "reply_id", 1)))?.into_inner();
    let left_out = Some(&battle.left_out).filter(|cause| !cause.is_empty());
    Ok(json!({"object": "feedback", "models": battle.sides().map(|side| &side.submission_id), "left_out": left_out}))
}

async fn signal(
    ranking: &Channel,
    caller: &Caller,
    reply_id: String,
    user: String,
    mut body: BodyFields,
) -> Result<Value, Status> {
    if body.get("choice").is_some() {
        return Err(body.invalid("choice", "reply_id is not a battle's, so it takes only a signal").into());
    }
    let name = body.take::<String>("signal")?.unwrap_or_default();
    let signal = Signal::from_str_name(&format!("SIGNAL_{}", name.to_ascii_uppercase())).unwrap_or_default();
    body.finish_with("not supported in a signal")?;
    let request = ReportSignalRequest { reply_id, signal: signal.into(), user };
    let stored = ranking.signals().report_signal(caller.request(request)).await?.into_inner();
    Ok(json!({"object": "feedback", "models": [stored.submission_id], "left_out": null}))
}
