//! What a replica and the gateway share of OpenAI's API: its routes, and its list of models.

use serde_json::{Value, json};

pub const COMPLETIONS: &str = "/v1/completions";
pub const CHAT_COMPLETIONS: &str = "/v1/chat/completions";
pub const MODELS: &str = "/v1/models";
/// A model's name may hold slashes.
pub const MODEL: &str = "/v1/models/{*id}";

pub fn is_route(path: &str) -> bool {
    [COMPLETIONS, CHAT_COMPLETIONS, MODELS].contains(&path)
}

/// `created` is in seconds since 1970.
pub fn model(id: &str, created: i64, owner: &str) -> Value {
    json!({"id": id, "object": "model", "created": created, "owned_by": owner})
}

pub fn list(models: impl Iterator<Item = Value>) -> Value {
    json!({"object": "list", "data": models.collect::<Value>()})
}
