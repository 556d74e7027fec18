//! The parts of OpenAI's API that our servers and clients share: routes, the list of models, and errors.

use serde_json::{Value, json};

pub const COMPLETIONS: &str = "/v1/completions";
pub const CHAT_COMPLETIONS: &str = "/v1/chat/completions";
/// This route is not OpenAI's but the System One API's. It is served beside theirs, under the same rules.
pub const SYSTEM_ONE: &str = "/v1/systemone";
pub const MODELS: &str = "/v1/models";
/// A model's name may hold slashes.
pub const MODEL: &str = "/v1/models/{*id}";

pub fn is_route(path: &str) -> bool {
    [COMPLETIONS, CHAT_COMPLETIONS, SYSTEM_ONE, MODELS].contains(&path)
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
