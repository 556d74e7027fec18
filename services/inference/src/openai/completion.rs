//! `POST /v1/completions`. OpenAI's defaults apply, not the replica's.

use std::sync::Arc;

use async_stream::try_stream;
use axum::response::Response;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use gauntlet_engine::{Event, GenerateRequest, Ticket, Usage};
use gauntlet_proto::v1::{ChatSettings, GenerationParams};
use gauntlet_requests::{Invalid, Settings, in_range};
use serde::Deserialize;
use serde_json::json;

use super::body::{Common, check_scores, in_openai_terms};
use super::choices::ChoiceWriter;
use super::response::{ResponsePart, respond};
use crate::error::Error;
use crate::replica::{Replica, generate_request};
use gauntlet_requests::openai::BodyFields;

/// The most choices over all of a request's prompts.
const MAX_CHOICES: usize = 1024;
/// How many prompts are in the engine at once: enough to fill its steps, and few enough that other clients get a turn.
const PROMPTS_AT_ONCE: usize = 32;

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a text, a list of token ids, or a list of either")]
enum Prompts {
    One(Prompt),
    Many(Vec<Prompt>),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
}

pub async fn complete(replica: Arc<Replica>, body: &[u8]) -> Result<Response, Error> {
    let ticket = replica.engine.admit()?;
    let mut body = BodyFields::parse(body)?;
    let common = Common::take(&mut body)?;
    let prompts = match body.require("prompt")? {
        Prompts::One(prompt) => vec![prompt],
        Prompts::Many(prompts) => prompts,
    };
    in_range("prompt: the number of prompts times n", prompts.len() * common.n, 1..=MAX_CHOICES)?;
    let (echo, logprobs) = (body.flag("echo")?, body.alternatives("logprobs")?);
    let max_tokens = body.take::<u32>("max_tokens")?.unwrap_or(16) as usize;
    if max_tokens == 0 && !echo {
        return Err(body.invalid("max_tokens", "must be at least 1, unless echo is set").into());
    }
    body.allow("best_of", &json!(common.n));
    body.allow("suffix", &json!(""));
    body.finish()?;

    let top_k = common.params.top_k.or(Some(0));
    let params = GenerationParams { top_k, best_of: Some(common.n as i32), ..common.params.clone() };
    let settings = Settings::resolve(&ChatSettings { generation_params: Some(params), formatter: None }, true);
    let settings = settings.map_err(|error| in_openai_terms(error.into()))?;
    let (mut jobs, mut writers, mut so_far) = (Vec::new(), Vec::new(), Usage::default());
    let count = prompts.len();
    for (index, prompt) in prompts.into_iter().enumerate() {
        let prepare = async {
            let (text, tokens) = match prompt {
                Prompt::Text(text) => (Some(text.clone()), replica.encode(text).await?),
                Prompt::Tokens(tokens) => (None, tokens),
            };
            let job = GenerateRequest {
                max_tokens,
                ignore_eos: common.ignore_eos,
                logprobs,
                response_format: common.response_format.clone(),
                score_from: (echo && logprobs.is_some()).then_some(1),
                ..generate_request(tokens, &settings, common.seed)
            };
            check_scores(&job, count)?;
            replica.engine.check(&job)?;
            Ok((text, job))
        };
        let (text, job) = prepare.await.map_err(|error| if count > 1 { blame(index, error) } else { error })?;
        let echo = echo.then_some(text);
        writers.push(ChoiceWriter::new(replica.tokenizer()?, common.tokens_as_ids, echo, &job, index * common.n));
        so_far.prompt_tokens += job.prompt.len();
        jobs.push(job);
    }
    let parts = try_stream! {
        let mut events = all_events(replica, ticket.clone(), jobs);
        while let Some((index, event)) = events.try_next().await? {
            match event {
                Event::Token { .. } => so_far.output_tokens += 1,
                Event::Done(usage) => so_far.cached_tokens += usage.cached_tokens,
                Event::PromptScore(_) | Event::NextTokens(_) => {}
            }
            for piece in writers[index].pieces(event)? {
                yield ResponsePart::Piece(piece, so_far);
            }
        }
        drop(events);
        yield ResponsePart::End(so_far, ticket.close());
    };
    respond(&common, count * common.n, Box::pin(parts)).await
}

/// The events of every job, each with its job's index.
fn all_events(
    replica: Arc<Replica>,
    ticket: Ticket,
    jobs: Vec<GenerateRequest>,
) -> BoxStream<'static, Result<(usize, Event), Error>> {
    let events_of = move |(index, job)| {
        let generation = replica.engine.generate(&ticket, job);
        Box::pin(try_stream! {
            let (mut generation, mut is_done) = (generation?, false);
            while !is_done {
                let event = generation.next().await?;
                is_done = matches!(event, Event::Done(_));
                yield (index, event);
            }
        })
    };
    futures::stream::iter(jobs).enumerate().map(events_of).flatten_unordered(PROMPTS_AT_ONCE).boxed()
}

fn blame(index: usize, error: Error) -> Error {
    match error {
        Error::Invalid(Invalid(problem)) | Error::Engine(gauntlet_engine::Error::Invalid(problem)) => {
            Error::invalid(problem.replacen("prompt: ", &format!("prompt[{index}]: "), 1))
        }
        other => other,
    }
}
