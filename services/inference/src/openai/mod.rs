//! OpenAI's routes, with vLLM's extensions.

mod body;
mod chat;
mod choices;
mod completion;
mod relayed;
mod response;
mod tools;

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::HeaderMap;
use axum::routing::{get, post};
use axum::{Json, Router};
use gauntlet_spine::HttpError;
use gauntlet_spine::openai::{self, CHAT_COMPLETIONS, COMPLETIONS, MODEL, MODELS};
use gauntlet_text::Tokenizer;

pub use self::relayed::RelayedCompletion;
use crate::error::Error;
use crate::tenants::Tenants;

pub fn routes(tenants: Arc<Tenants>) -> Router {
    let complete = async |State(tenants): State<Arc<Tenants>>, headers: HeaderMap, body: Bytes| {
        completion::complete(tenants.find_model(&headers, &body)?, &body).await.map_err(|error| HttpError(error.into()))
    };
    let chat = async |State(tenants): State<Arc<Tenants>>, headers: HeaderMap, body: Bytes| {
        chat::complete(tenants.find_model(&headers, &body)?, &body).await.map_err(|error| HttpError(error.into()))
    };
    let started = gauntlet_spine::now_millis() / 1000;
    let model = move |id: &str| openai::model(id, started, "gauntlet");
    let list = async move |State(tenants): State<Arc<Tenants>>| {
        let (base, names) = (&tenants.base, tenants.names());
        let is_listed = base.tokenizer.is_some() || base.decision_prompt.is_some();
        Json(openai::list(names.iter().filter(|_| is_listed).map(|name| {
            // `vllm bench serve` finds the model's tokenizer by its `root`.
            let mut listed = model(name);
            listed["root"] = base.model.clone().into();
            listed
        })))
    };
    Router::new()
        .route(COMPLETIONS, post(complete))
        .route(CHAT_COMPLETIONS, post(chat))
        .route(MODELS, get(list))
        // A replica of one model answers to any name.
        .route(MODEL, get(async move |Path(id): Path<String>| Json(model(&id))))
        .with_state(tenants)
}

fn spell(tokenizer: &Tokenizer, token: u32, as_id: bool) -> Result<String, Error> {
    Ok(if as_id { format!("token_id:{token}") } else { tokenizer.spell(token)? })
}
