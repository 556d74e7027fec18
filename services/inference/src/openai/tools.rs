//! A chat with tools, which is passed on to an external engine: it renders the tools, and parses their calls.
//!
//! Only known fields and text go through. The engine would otherwise fetch a caller's URL, or run a caller's template.

use std::convert::Infallible;

use axum::Json;
use axum::response::sse::{self, Sse};
use axum::response::{IntoResponse, Response};
use futures::{StreamExt, TryStreamExt, stream};
use gauntlet_engine::Ticket;
use gauntlet_proto::json::struct_from_map;
use gauntlet_proto::v1::{ChatSettings, GenerationParams};
use gauntlet_requests::ENABLE_THINKING;
use gauntlet_spine::HttpError;
use gauntlet_text::Style;
use serde_json::{Map, Value, json};

use super::body::Common;
use crate::error::Error;
use crate::replica::Replica;
use gauntlet_requests::openai::BodyFields;

const PASSED_FIELDS: [&str; 5] = ["tools", "tool_choice", "parallel_tool_calls", "logprobs", "top_logprobs"];
const MESSAGE_FIELDS: [&str; 5] = ["role", "content", "name", "tool_calls", "tool_call_id"];

pub fn are_used(body: &BodyFields) -> bool {
    let is_filled = |list: Option<&Value>| list.and_then(Value::as_array).is_some_and(|list| !list.is_empty());
    let mut messages = body.get("messages").and_then(Value::as_array).into_iter().flatten();
    is_filled(body.get("tools")) || messages.any(|it| it["role"] == "tool" || is_filled(it.get("tool_calls")))
}

pub async fn pass_on(replica: &Replica, ticket: Ticket, body: BodyFields) -> Result<Response, Error> {
    let (Common { model, id, stream, .. }, body) = passed_body(replica, body)?;
    let mut chunks = replica.engine.pass_chat(ticket, body)?.map_ok(move |mut chunk| {
        chunk["model"] = model.clone().into();
        chunk["id"] = format!("chatcmpl-{id}").into();
        chunk
    });
    // The first is awaited here, so that a refusal gets its HTTP status.
    let first = chunks.try_next().await?.ok_or(gauntlet_engine::Error::Stopped)?;
    if !stream {
        return Ok(Json(first).into_response());
    }
    let rest = chunks.map(|chunk| chunk.unwrap_or_else(|error| HttpError(Error::from(error).into()).body()));
    let data = stream::iter([first]).chain(rest).map(|chunk| chunk.to_string()).chain(stream::iter(["[DONE]".into()]));
    Ok(Sse::new(data.map(|data| Ok::<_, Infallible>(sse::Event::default().data(data)))).into_response())
}

fn passed_body(replica: &Replica, mut body: BodyFields) -> Result<(Common, Value), Error> {
    let (common, max_output_tokens) = (Common::take(&mut body)?, body.max_tokens()?);
    let kwargs = body.take::<Map<String, Value>>("chat_template_kwargs")?.unwrap_or_default();
    let params = GenerationParams {
        max_output_tokens,
        chat_template_kwargs: Some(struct_from_map(&kwargs)),
        ..common.params.clone()
    };
    let mut settings = replica.settings(ChatSettings { generation_params: Some(params), formatter: None })?;
    if settings.style != Style::ChatTemplate {
        return Err(body
            .invalid("tools", "only a chat template has a place for them, and this model is served with a formatter")
            .into());
    }
    settings.chat_template_kwargs.entry(ENABLE_THINKING).or_insert(false.into());
    // As in any chat, a replica with no settings follows OpenAI.
    let has_settings = replica.defaults.is_some();
    let mut passed = json!({
        "messages": messages(body.require("messages")?)?,
        "n": common.n,
        "temperature": settings.temperature,
        "top_p": settings.top_p,
        "top_k": if has_settings || common.params.top_k.is_some() { settings.top_k } else { 0 },
        "min_p": settings.min_p,
        "presence_penalty": settings.presence_penalty,
        "frequency_penalty": settings.frequency_penalty,
        "repetition_penalty": settings.repetition_penalty,
        "stop": settings.stopping_words,
        "max_tokens": (has_settings || max_output_tokens.is_some()).then_some(settings.reserved_output_tokens()),
        "chat_template_kwargs": settings.chat_template_kwargs,
        "seed": common.seed.map(u64::cast_signed),
        "ignore_eos": common.ignore_eos,
        "response_format": common.response_format,
        "stream": common.stream,
        "stream_options": common.stream_usage.then(|| json!({"include_usage": true})),
    });
    for field in PASSED_FIELDS {
        if let Some(value) = body.take::<Value>(field)?.filter(|value| *value != json!([])) {
            passed[field] = value;
        }
    }
    body.finish()?;
    Ok((common, passed))
}

fn messages(given: Vec<Map<String, Value>>) -> Result<Vec<Map<String, Value>>, Error> {
    let keep = |(index, mut message): (usize, Map<String, Value>)| {
        message.retain(|field, value| MESSAGE_FIELDS.contains(&field.as_str()) && !value.is_null());
        for part in message.get_mut("content").and_then(Value::as_array_mut).into_iter().flatten() {
            let text = part["text"].as_str().filter(|_| part["type"] == "text");
            let text =
                text.ok_or_else(|| Error::invalid(format!("messages[{index}].content: only text is supported")))?;
            *part = json!({"type": "text", "text": text});
        }
        Ok(message)
    };
    given.into_iter().enumerate().map(keep).collect()
}
