//! A chat completion for an endpoint, whose replica answers whole chats and nothing else.

use axum::response::Response;
use gauntlet_proto::json::struct_from_map;
use gauntlet_proto::v1::{ChatRequest, ChatResponse, FinishReason, GenerationParams};
use gauntlet_requests::openai::{BodyFields, messages};
use gauntlet_spine::openai::WholeChat;
use serde_json::json;

use super::body::Common;
use crate::error::Error;

pub struct RelayedCompletion(Common);

impl RelayedCompletion {
    pub fn parse(body: &[u8]) -> Result<(Self, ChatRequest), Error> {
        let mut body = BodyFields::parse(body)?;
        let (common, chat) = (Common::take(&mut body)?, messages::chat_request(body.require("messages")?)?);
        let params = GenerationParams {
            max_output_tokens: body.max_tokens()?,
            chat_template_kwargs: body.take("chat_template_kwargs")?.as_ref().map(struct_from_map),
            ..common.params.clone()
        };
        for (field, is_set) in [("n", common.n > 1), ("response_format", common.response_format.is_some())] {
            if is_set {
                return Err(body.invalid(field, "not supported for an endpoint").into());
            }
        }
        body.allow("logprobs", &json!(false));
        body.finish()?;
        let chat =
            ChatRequest { generation_params: Some(params), seed: common.seed, ignore_eos: common.ignore_eos, ..chat };
        Ok((Self(common), chat))
    }

    pub fn respond(self, reply: ChatResponse) -> Response {
        let (Common { id, model, stream, .. }, usage) = (self.0, reply.usage.unwrap_or_default());
        let mut message = json!({"content": reply.reply});
        if !reply.reasoning_content.is_empty() {
            message["reasoning_content"] = reply.reasoning_content.as_str().into();
        }
        let choices = vec![(message, if reply.finish_reason() == FinishReason::Length { "length" } else { "stop" })];
        let (input, output) = (usage.input_tokens, usage.output_tokens);
        let usage =
            json!({"prompt_tokens": input, "completion_tokens": output, "total_tokens": input.saturating_add(output)});
        WholeChat { id: format!("chatcmpl-{id}"), model, choices, usage }.respond(stream)
    }
}
