//! OpenAI's routes and System One's, where a model is a live submission or a stable name.

mod battle;
mod completions;
mod feedback;
mod models;

use std::sync::Arc;

use axum::Router;
use axum::routing::{get, post};
use gauntlet_spine::openai::{CHAT_COMPLETIONS, COMPLETIONS, FEEDBACK, MODEL, MODELS, SYSTEM_ONE};

use crate::dispatch::Dispatcher;

pub fn router(dispatcher: Arc<Dispatcher>) -> Router {
    Router::new()
        .route(COMPLETIONS, post(completions::complete))
        .route(CHAT_COMPLETIONS, post(completions::complete))
        .route(SYSTEM_ONE, post(completions::complete))
        .route(FEEDBACK, post(feedback::report))
        .route(MODELS, get(models::list))
        .route(MODEL, get(models::retrieve))
        .with_state(dispatcher)
}
