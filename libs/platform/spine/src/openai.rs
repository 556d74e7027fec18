//! The parts of OpenAI's API that our servers and clients share: routes, the list of models, and errors.

use axum::Json;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

pub const COMPLETIONS: &str = "/v1/completions";
pub const CHAT_COMPLETIONS: &str = "/v1/chat/completions";
/// This route is not OpenAI's but the System One API's. It is served beside theirs, under the same rules.
pub const SYSTEM_ONE: &str = "/v1/systemone";
/// This route is our own, for votes and signals.
pub const FEEDBACK: &str = "/v1/feedback";
pub const MODELS: &str = "/v1/models";
/// A model's name may hold slashes.
pub const MODEL: &str = "/v1/models/{*id}";

pub fn is_route(path: &str) -> bool {
    [COMPLETIONS, CHAT_COMPLETIONS, SYSTEM_ONE, FEEDBACK, MODELS].contains(&path)
}

/// `created` is in seconds since 1970.
pub fn model(id: &str, created: i64, owner: &str) -> Value {
    json!({"id": id, "object": "model", "created": created, "owned_by": owner})
}

/// Finds the message in an error body. Servers differ in where they put it.
pub fn error_message(error: &Value) -> String {
    let places = [&error["error"]["message"], &error["message"], &error["error"], &error["detail"], error];
    places.into_iter().find_map(Value::as_str).map_or_else(|| error.to_string(), str::to_owned)
}

pub fn list(models: impl Iterator<Item = Value>) -> Value {
    json!({"object": "list", "data": models.collect::<Value>()})
}

/// A chat completion whose choices are already whole.
pub struct WholeChat {
    pub id: String,
    pub model: String,
    /// Each choice's message, and its finish reason.
    pub choices: Vec<(Value, &'static str)>,
    pub usage: Value,
}

impl WholeChat {
    /// As a stream, it is one chunk.
    pub fn respond(self, is_streamed: bool) -> Response {
        let (object, field) =
            if is_streamed { ("chat.completion.chunk", "delta") } else { ("chat.completion", "message") };
        let choice = |(index, (mut message, finish_reason)): (usize, (Value, _))| {
            message["role"] = "assistant".into();
            json!({"index": index, field: message, "logprobs": null, "finish_reason": finish_reason})
        };
        let body = json!({
            "id": self.id,
            "object": object,
            "created": crate::now_millis() / 1000,
            "model": self.model,
            "choices": Value::from_iter(self.choices.into_iter().enumerate().map(choice)),
            "usage": self.usage,
        });
        match is_streamed {
            true => {
                ([(CONTENT_TYPE, "text/event-stream")], format!("data: {body}\n\ndata: [DONE]\n\n")).into_response()
            }
            false => Json(body).into_response(),
        }
    }
}
