//! `POST /v1/completions`, as OpenAI defines it, with vLLM's extensions.

mod choices;
mod request;

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::State;
use axum::response::sse::{self, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use gauntlet_engine::{Event, Generation, Usage};
use gauntlet_spine::HttpError;
use serde_json::{Value, json};

use self::choices::{Choice, Writer};
use self::request::CompletionRequest;
use crate::error::Error;
use crate::replica::Replica;

pub fn routes(replica: Arc<Replica>) -> Router {
    let handler = async |State(replica): State<Arc<Replica>>, body: Bytes| {
        complete(&replica, &body).await.map_err(|error| HttpError(error.into()))
    };
    Router::new().route("/v1/completions", post(handler)).with_state(replica)
}

async fn complete(replica: &Replica, body: &[u8]) -> Result<Response, Error> {
    let request = CompletionRequest::parse(body)?;
    let (prompt_text, job) = request.job(replica).await?;
    let writer = Writer::new(replica.tokenizer()?, &request, prompt_text, &job);
    let envelope = Envelope(json!({
        "id": format!("cmpl-{:032x}", rand::random::<u128>()),
        "object": "text_completion",
        "created": gauntlet_spine::now_millis() / 1000,
        "model": request.model.as_deref().unwrap_or_default(),
    }));
    let completion = Completion { generation: replica.engine.generate(job)?, writer };
    if request.streams() {
        return Ok(stream(completion, envelope, request.streams_usage()));
    }
    let (choices, usage) = completion.collect().await?;
    Ok(Json(envelope.with(&choices, Some(usage))).into_response())
}

struct Completion {
    generation: Generation,
    writer: Writer,
}

impl Completion {
    /// The next pieces of choices, and the usage once they are the last.
    async fn next(&mut self) -> Result<(Vec<Choice>, Option<Usage>), Error> {
        let event = self.generation.next().await?;
        let usage = if let Event::Done(usage) = event { Some(usage) } else { None };
        Ok((self.writer.pieces(event)?, usage))
    }

    async fn collect(mut self) -> Result<(Vec<Choice>, Usage), Error> {
        let mut choices = self.writer.blank_choices();
        loop {
            let (pieces, usage) = self.next().await?;
            pieces.into_iter().for_each(|piece| choices[piece.index].append(piece));
            if let Some(usage) = usage {
                return Ok((choices, usage));
            }
        }
    }
}

fn stream(mut completion: Completion, envelope: Envelope, with_usage: bool) -> Response {
    let events = async_stream::stream! {
        loop {
            let (pieces, usage) = match completion.next().await {
                Ok(next) => next,
                Err(error) => {
                    yield HttpError(error.into()).body().to_string();
                    break;
                }
            };
            for piece in pieces {
                yield envelope.with(&[piece], None).to_string();
            }
            if usage.is_some() {
                if with_usage {
                    yield envelope.with(&[], usage).to_string();
                }
                break;
            }
        }
        yield "[DONE]".to_owned();
    };
    Sse::new(futures::StreamExt::map(events, |data| Ok::<_, Infallible>(sse::Event::default().data(data))))
        .into_response()
}

/// The fields that a response and each of its chunks repeat.
struct Envelope(Value);

impl Envelope {
    fn with(&self, choices: &[Choice], usage: Option<Usage>) -> Value {
        let mut body = self.0.clone();
        body["choices"] = json!(choices);
        body["usage"] = json!(usage.map(|usage| json!({
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        })));
        body
    }
}
