//! Sends pieces of choices as a stream, or joins them into one response.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::convert::Infallible;

use axum::Json;
use axum::response::sse::{self, Sse};
use axum::response::{IntoResponse, Response};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use gauntlet_engine::{FinishReason, Timing, Usage};
use gauntlet_spine::HttpError;
use serde_json::{Value, json};

use super::body::Common;
use crate::error::Error;

/// A choice, or a piece of one.
pub trait Choice: Send + Sized + 'static {
    const ID_PREFIX: &str;
    /// The `object` field of a whole response, and that of a streamed chunk.
    const OBJECTS: [&str; 2];

    fn index(&self) -> usize;
    fn finish(&self) -> Option<FinishReason>;
    fn append(&mut self, piece: Self);
    /// The choice's JSON fields, except the index and the finish reason.
    fn content(self, streamed: bool) -> Value;
}

pub enum ResponsePart<C> {
    /// A piece of a choice, with the request's usage so far.
    Piece(C, Usage),
    End(Usage, Timing),
}

type PartStream<C> = BoxStream<'static, Result<ResponsePart<C>, Error>>;

pub async fn respond<C: Choice>(request: &Common, choices: usize, mut parts: PartStream<C>) -> Result<Response, Error> {
    let envelope = Envelope {
        streamed: request.stream,
        fields: json!({
            "id": format!("{}-{}", C::ID_PREFIX, request.id),
            "object": C::OBJECTS[usize::from(request.stream)],
            "created": gauntlet_spine::now_millis() / 1000,
            "model": request.model,
        }),
    };
    if request.stream {
        return Ok(stream(envelope, choices, request, parts));
    }
    let mut choices = BTreeMap::new();
    loop {
        match parts.try_next().await?.ok_or(gauntlet_engine::Error::Stopped)? {
            ResponsePart::Piece(piece, _) => join(&mut choices, piece),
            ResponsePart::End(usage, timing) => {
                return Ok(Json(envelope.with(choices.into_values(), Some(usage), Some(timing))).into_response());
            }
        }
    }
}

pub fn join<C: Choice>(choices: &mut BTreeMap<usize, C>, piece: C) {
    match choices.entry(piece.index()) {
        Entry::Occupied(mut choice) => choice.get_mut().append(piece),
        Entry::Vacant(place) => drop(place.insert(piece)),
    }
}

fn stream<C: Choice>(
    envelope: Envelope,
    mut unfinished: usize,
    request: &Common,
    mut parts: PartStream<C>,
) -> Response {
    let Common { stream_usage, running_usage, .. } = *request;
    let events = async_stream::stream! {
        // The last piece is held until the end, which follows at once, so that it can carry the timings.
        let mut last = None;
        while let Some(part) = parts.next().await {
            match part {
                Ok(ResponsePart::Piece(piece, so_far)) => {
                    unfinished -= usize::from(piece.finish().is_some());
                    if unfinished == 0 {
                        last = Some(piece);
                    } else {
                        yield envelope.with([piece], running_usage.then_some(so_far), None).to_string();
                    }
                }
                Ok(ResponsePart::End(usage, timing)) => {
                    yield envelope.with(last.take(), running_usage.then_some(usage), Some(timing)).to_string();
                    if stream_usage {
                        yield envelope.with(None::<C>, Some(usage), Some(timing)).to_string();
                    }
                }
                Err(error) => yield HttpError(error.into()).body().to_string(),
            }
        }
        yield "[DONE]".to_owned();
    };
    Sse::new(events.map(|data| Ok::<_, Infallible>(sse::Event::default().data(data)))).into_response()
}

/// The fields that a response and each of its chunks repeat.
struct Envelope {
    fields: Value,
    streamed: bool,
}

impl Envelope {
    fn with<C: Choice>(
        &self,
        choices: impl IntoIterator<Item = C>,
        usage: Option<Usage>,
        timing: Option<Timing>,
    ) -> Value {
        let choice = |choice: C| {
            let (index, finish) = (choice.index(), choice.finish());
            let mut fields = choice.content(self.streamed);
            fields["index"] = index.into();
            fields["finish_reason"] =
                finish.map(|finish| if finish == FinishReason::Stop { "stop" } else { "length" }).into();
            fields
        };
        let mut body = self.fields.clone();
        body["choices"] = choices.into_iter().map(choice).collect();
        body["usage"] = json!(usage.map(|usage| json!({
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        })));
        if let Some(tokens) = usage.map(|usage| usage.reasoning_tokens).filter(|&tokens| tokens > 0) {
            body["usage"]["completion_tokens_details"] = json!({"reasoning_tokens": tokens});
        }
        if let Some(Timing { queue, compute }) = timing {
            body["timings"] = json!({"queue_seconds": queue.as_secs_f64(), "compute_seconds": compute.as_secs_f64()});
        }
        body
    }
}
