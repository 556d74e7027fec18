//! A chat completion with `"battle": true`, whose two choices are the sides of a blind battle.

use axum::response::Response;
use gauntlet_proto::v1::{BlindBattle, CreateBattleRequest};
use gauntlet_requests::openai::{BodyFields, messages};
use gauntlet_spine::caller::Caller;
use gauntlet_spine::client::Channel;
use gauntlet_spine::names::is_submission_id;
use gauntlet_spine::openai::WholeChat;
use serde_json::{Value, json};
use tonic::{Code, Status};

pub const ID_PREFIX: &str = "battle-";
/// The `model` that stands for any two live submissions.
const ANY: &str = "*";

/// Returns `None` if a name can hold no battle just now, so that its user gets an ordinary reply.
pub async fn hold(ranking: &Channel, caller: &Caller, body: &[u8]) -> Result<Option<Response>, Status> {
    let mut body = BodyFields::parse(body)?;
    let model: String = body.require("model")?;
    if model.is_empty() || is_submission_id(&model) {
        return Err(body
            .invalid("model", format!("for a battle, must be a stable name, or {ANY} for any two submissions"))
            .into());
    }
    let (conversation, is_streamed) = (Some(messages::chat_request(body.require("messages")?)?), body.flag("stream")?);
    let user = body.take("user")?.unwrap_or_default();
    body.pass_over::<Value>(&["battle", "stream_options", "metadata", "store", "safety_identifier"])?;
    body.allow("n", &json!(2));
    body.finish_with("not supported in a battle, since each side answers as it was submitted")?;

    let request =
        CreateBattleRequest { conversation, user, name: if model == ANY { String::new() } else { model.clone() } };
    match ranking.ranking().create_battle(caller.request(request)).await.map(tonic::Response::into_inner) {
        Ok(BlindBattle { id, left_reply, right_reply }) => {
            let choices = [left_reply, right_reply].map(|reply| (json!({"content": reply}), "stop")).into();
            Ok(Some(
                WholeChat { id: format!("{ID_PREFIX}{id}"), model, choices, usage: Value::Null }.respond(is_streamed),
            ))
        }
        Err(status) if model == ANY || status.code() == Code::InvalidArgument => Err(status),
        Err(_) => Ok(None),
    }
}
