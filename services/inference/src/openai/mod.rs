//! OpenAI's routes, with vLLM's extensions.

mod body;
mod chat;
mod choices;
mod completion;
mod messages;
mod response;

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::routing::{get, post};
use axum::{Json, Router};
use gauntlet_spine::HttpError;
use gauntlet_spine::openai::{self, CHAT_COMPLETIONS, COMPLETIONS, MODEL, MODELS};
use gauntlet_text::Tokenizer;

use crate::error::Error;
use crate::replica::Replica;

pub fn routes(replica: Arc<Replica>) -> Router {
    let complete = async |State(replica): State<Arc<Replica>>, body: Bytes| {
        completion::complete(replica, &body).await.map_err(|error| HttpError(error.into()))
    };
    let chat = async |State(replica): State<Arc<Replica>>, body: Bytes| {
        chat::complete(replica, &body).await.map_err(|error| HttpError(error.into()))
    };
    let started = gauntlet_spine::now_millis() / 1000;
    let model = move |id: &str| openai::model(id, started, "gauntlet");
    // `vllm bench serve` finds the model's tokenizer by its `root`.
    let mut listed = model(&replica.model);
    listed["root"] = replica.model.clone().into();
    let is_listed = replica.tokenizer.is_some() || replica.decision_prompt.is_some();
    let list = openai::list(is_listed.then_some(listed).into_iter());
    Router::new()
        .route(COMPLETIONS, post(complete))
        .route(CHAT_COMPLETIONS, post(chat))
        .route(MODELS, get(async move || Json(list)))
        // A replica answers to any name.
        .route(MODEL, get(async move |Path(id): Path<String>| Json(model(&id))))
        .with_state(replica)
}

fn spell(tokenizer: &Tokenizer, token: u32, as_id: bool) -> Result<String, Error> {
    Ok(if as_id { format!("token_id:{token}") } else { tokenizer.spell(token)? })
}
