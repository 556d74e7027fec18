//! `POST /v1/chat/completions`.
//!
//! A submission's replica applies the submission's formatter, parameters and best-of-N. One with no settings
//! follows OpenAI: no top-k, as many tokens as there is room for, and an input that is refused rather than cut.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_stream::try_stream;
use axum::response::Response;
use gauntlet_engine::{Event, FinishReason, GenerateRequest, TokenScore, Usage};
use gauntlet_proto::json::struct_from_map;
use gauntlet_proto::v1::{ChatSettings, GenerationParams};
use gauntlet_requests::{ENABLE_THINKING, MAX_CANDIDATES, in_range};
use gauntlet_text::{Conversation, Overflow, Style, Tokenizer};
use serde_json::{Map, Value, json};

use super::body::{Common, check_scores, in_openai_terms, most_scored_tokens};
use super::response::{Choice, ResponsePart, join, respond};
use super::{spell, tools};
use crate::error::Error;
use crate::replica::{Replica, ThoughtRoom, best_first, for_reward};
use gauntlet_requests::openai::{BodyFields, messages};

pub async fn complete(replica: Arc<Replica>, body: &[u8]) -> Result<Response, Error> {
    let ticket = replica.engine.admit()?;
    let body = BodyFields::parse(body)?;
    if replica.engine.is_external() && tools::are_used(&body) {
        return tools::pass_on(&replica, ticket, body).await.map_err(in_openai_terms);
    }
    let (common, PreparedChat { request, conversation, after_a_colon }) =
        job(&replica, body).await.map_err(in_openai_terms)?;
    let mut writer = MessageWriter {
        tokenizer: replica.tokenizer()?,
        tokens_as_ids: common.tokens_as_ids,
        begun: vec![false; request.candidates],
        trimming: vec![after_a_colon; request.candidates],
    };
    let (choosing, n) = (request.candidates > common.n, common.n);
    let mut so_far = Usage { prompt_tokens: request.prompt.len(), ..Usage::default() };
    let mut generation = replica.engine.generate(&ticket, request).map_err(|error| match error {
        gauntlet_engine::Error::Invalid(problem) => Error::invalid(problem.replacen("prompt: ", "messages: ", 1)),
        other => other.into(),
    })?;
    let parts = try_stream! {
        let mut held = BTreeMap::new();
        let usage = loop {
            match generation.next().await? {
                Event::Token { candidate, token, text, thoughts, score, finish } => {
                    let piece = Message { thoughts, ..writer.piece(candidate, token, text, score.as_ref(), finish)? };
                    so_far.output_tokens += 1;
                    if choosing { join(&mut held, piece) } else { yield ResponsePart::Piece(piece, so_far) }
                }
                Event::Done(usage) => break usage,
                Event::PromptScore(_) | Event::NextTokens(_) => {}
            }
        };
        let mut order = Vec::new();
        if choosing {
            let candidates = held.values().map(|message| for_reward(&message.content)).collect();
            order = best_first(&replica.rewards(&ticket, conversation, candidates).await?.0);
        }
        let timing = ticket.close();
        for (index, message) in order.iter().filter_map(|candidate| held.remove(candidate)).take(n).enumerate() {
            yield ResponsePart::Piece(Message { index, ..message }, usage);
        }
        yield ResponsePart::End(usage, timing);
    };
    respond(&common, n, Box::pin(parts)).await
}

struct PreparedChat {
    request: GenerateRequest,
    conversation: Conversation,
    /// Whether to drop the reply's leading space. A formatter's input ends like `Bot:`, and that space is not part of
    /// the reply.
    after_a_colon: bool,
}

async fn job(replica: &Replica, mut body: BodyFields) -> Result<(Common, PreparedChat), Error> {
    let (common, conversation) = (Common::take(&mut body)?, messages::conversation(body.require("messages")?)?);
    let max_tokens = body.max_tokens()?;
    let logprobs = match (body.flag("logprobs")?, body.alternatives("top_logprobs")?) {
        (false, Some(1..)) => return Err(body.invalid("top_logprobs", "needs logprobs to be true").into()),
        (wanted, alternatives) => wanted.then(|| alternatives.unwrap_or(0)),
    };
    let best_of =
        body.take("best_of")?.map(|count| in_range("best_of", count, common.n as i32..=MAX_CANDIDATES as i32));
    let mut kwargs = body.take::<Map<String, Value>>("chat_template_kwargs")?.unwrap_or_default();
    // Alibaba's clients send it beside the other parameters.
    if let Some(thinks) = body.take::<bool>(ENABLE_THINKING)? {
        kwargs.entry(ENABLE_THINKING).or_insert(thinks.into());
    }
    match body.take::<String>("reasoning_effort")?.as_deref() {
        None => {}
        Some("none") => drop(kwargs.entry(ENABLE_THINKING).or_insert(false.into())),
        Some(_) => {
            let advice = "only \"none\" is supported: use chat_template_kwargs and thinking_token_budget";
            return Err(body.invalid("reasoning_effort", advice).into());
        }
    }
    let params = GenerationParams {
        max_output_tokens: max_tokens,
        best_of: best_of.transpose()?,
        chat_template_kwargs: Some(struct_from_map(&kwargs)),
        thinking_token_budget: body.take("thinking_token_budget")?,
        ..common.params.clone()
    };
    for (field, default) in [
        ("tools", json!([])),
        ("functions", json!([])),
        // With no tools, there is none to choose.
        ("tool_choice", json!("none")),
        ("tool_choice", json!("auto")),
        ("function_call", json!("none")),
        ("function_call", json!("auto")),
        ("modalities", json!(["text"])),
        ("echo", json!(false)),
        ("add_generation_prompt", json!(true)),
        ("continue_final_message", json!(false)),
    ] {
        body.allow(field, &default);
    }
    body.pass_over::<bool>(&["parallel_tool_calls"])?;
    if body.get("tools").is_some() {
        return Err(body.invalid("tools", "our own engine calls none: use --engine vllm").into());
    }
    body.finish()?;

    let mut settings = replica.settings(ChatSettings { generation_params: Some(params.clone()), formatter: None })?;
    settings.best_of = settings.best_of.max(common.n);
    if settings.best_of > common.n {
        replica.check_can_choose()?;
    }
    let (alone, mut overflow) = (replica.defaults.is_none(), settings.overflow());
    if alone {
        settings.top_k = common.params.top_k.map_or(0, |_| settings.top_k);
        (settings.max_input_tokens, overflow) = (replica.engine.context(), Overflow::Refuse);
    }
    let (input, conversation) =
        replica.render(conversation, &settings, overflow).await.map_err(|error| match error {
            Error::Prompt(error @ gauntlet_text::Error::TooLong(_)) => Error::invalid(format!("messages: {error}")),
            other => other,
        })?;
    let most_in_all = most_scored_tokens(settings.best_of, logprobs);
    let mut thoughts = ThoughtRoom::of(&params, common.ignore_eos, most_in_all);
    if alone && max_tokens.is_none() {
        let room = replica.engine.room_after(input.tokens.len(), settings.best_of);
        (settings.max_output_tokens, thoughts) = (room.clamp(1, most_in_all), ThoughtRoom::WithinAnswer);
    }
    let mut request = GenerateRequest {
        ignore_eos: common.ignore_eos,
        logprobs,
        response_format: common.response_format.clone(),
        ..replica.chat_request(&input, &settings, common.seed, thoughts)
    };
    // The format holds from the first token, so there can be no thoughts. A formatter's newline would cut JSON short.
    if request.response_format.is_some() {
        (request.reasoning, request.max_tokens) = (None, settings.max_output_tokens);
        request.stopping_words = common.params.stopping_words.clone().unwrap_or_default().words;
    }
    check_scores(&request, 1)?;
    Ok((common, PreparedChat { request, conversation, after_a_colon: matches!(settings.style, Style::Formatter(_)) }))
}

struct Message {
    index: usize,
    /// Whether this is the first piece of its choice, which carries the role.
    first: bool,
    content: String,
    thoughts: String,
    logprobs: Option<Vec<Value>>,
    finish: Option<FinishReason>,
}

impl Choice for Message {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECTS: [&str; 2] = ["chat.completion", "chat.completion.chunk"];

    fn index(&self) -> usize {
        self.index
    }

    fn finish(&self) -> Option<FinishReason> {
        self.finish
    }

    fn append(&mut self, piece: Self) {
        self.content += &piece.content;
        self.thoughts += &piece.thoughts;
        self.finish = piece.finish;
        self.logprobs.iter_mut().zip(piece.logprobs).for_each(|(all, more)| all.extend(more));
    }

    fn content(self, streamed: bool) -> Value {
        let mut message = json!({"content": self.content});
        if !self.thoughts.is_empty() {
            message["reasoning_content"] = self.thoughts.into();
        }
        if self.first {
            message["role"] = "assistant".into();
        }
        json!({if streamed { "delta" } else { "message" }: message, "logprobs": self.logprobs.map(|all| json!({"content": all}))})
    }
}

struct MessageWriter {
    tokenizer: Arc<Tokenizer>,
    tokens_as_ids: bool,
    begun: Vec<bool>,
    /// Whether each candidate's leading space is still to be dropped.
    trimming: Vec<bool>,
}

impl MessageWriter {
    fn piece(
        &mut self,
        index: usize,
        token: u32,
        mut content: String,
        score: Option<&TokenScore>,
        finish: Option<FinishReason>,
    ) -> Result<Message, Error> {
        if self.trimming[index] {
            content = content.trim_start().to_owned();
            self.trimming[index] = content.is_empty();
        }
        let scored = |score: &TokenScore| {
            let mut entry = self.entry(token, score.logprob)?;
            entry["top_logprobs"] =
                score.top.iter().map(|&(token, logprob)| self.entry(token, logprob)).collect::<Result<_, _>>()?;
            Ok::<_, Error>(vec![entry])
        };
        let logprobs = score.map(scored).transpose()?;
        let first = !std::mem::replace(&mut self.begun[index], true);
        Ok(Message { index, first, content, thoughts: String::new(), logprobs, finish })
    }

    /// `bytes` is null for a token that is only part of a character.
    fn entry(&self, token: u32, logprob: f32) -> Result<Value, Error> {
        let text = self.tokenizer.spell(token)?;
        let bytes = (!text.contains(char::REPLACEMENT_CHARACTER)).then_some(text.as_bytes());
        Ok(json!({"token": spell(&self.tokenizer, token, self.tokens_as_ids)?, "logprob": logprob, "bytes": bytes}))
    }
}
