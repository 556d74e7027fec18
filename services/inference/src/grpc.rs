use std::sync::Arc;
use std::time::Instant;

use async_stream::try_stream;
use futures::TryStreamExt;
use gauntlet_engine::{Event, FinishReason, GenerateRequest, Generation, Ticket, Usage};
use gauntlet_proto::v1::inference_service_server::InferenceService;
use gauntlet_proto::v1::{self as api, generate_response, stream_chat_response};
use gauntlet_requests::{MAX_CANDIDATES, Settings, both, context, conversations, in_range};
use gauntlet_spine::deployment_id::DEPLOYMENT_HEADER;
use gauntlet_spine::streams::ResponseStream;
use gauntlet_text::Conversation;
use tonic::{Request, Response, Status};

use crate::error::Error;
use crate::replica::{Replica, ThoughtRoom, best_first, for_reward, generate_request};
use crate::tenants::Tenants;
use crate::usage::usage;

pub struct Inference(pub Arc<Tenants>);

type RpcResult<T> = Result<Response<T>, Status>;

/// Returns a request's message, and the tenant that it is for.
macro_rules! for_tenant {
    ($tenants:expr, $request:expr) => {{
        let replica =
            $tenants.find($request.metadata().as_ref(), "submission_id", &$request.get_ref().submission_id)?;
        ($request.into_inner(), replica)
    }};
}

/// Reports the errors of the settings and of the conversation together.
fn checked(
    replica: &Replica,
    overrides: api::ChatSettings,
    request: api::ChatRequest,
) -> Result<(Settings, Conversation), Error> {
    let output = overrides.generation_params.as_ref().map_or(0, |params| params.max_output_tokens().max(0));
    let settings = match replica.settings(overrides) {
        Err(Error::Invalid(invalid)) => Err(invalid),
        other => Ok(other?),
    };
    let fits = context::check_output(output as usize, 1, replica.engine.context());
    let (((), settings), conversation) = both(both(fits, settings), conversations::from_request(request))?;
    Ok((settings, conversation))
}

#[tonic::async_trait]
impl InferenceService for Inference {
    type StreamChatStream = ResponseStream<api::StreamChatResponse>;
    type GenerateStream = ResponseStream<api::GenerateResponse>;

    async fn chat(&self, request: Request<api::ChatRequest>) -> RpcResult<api::ChatResponse> {
        let mut events = self.stream_chat(request).await?.into_inner();
        while let Some(response) = events.try_next().await? {
            if let Some(stream_chat_response::Event::Reply(reply)) = response.event {
                return Ok(Response::new(reply));
            }
        }
        Err(Status::internal("the chat ended with no reply"))
    }

    async fn stream_chat(&self, request: Request<api::ChatRequest>) -> RpcResult<Self::StreamChatStream> {
        let (mut request, replica) = for_tenant!(self.0, request);
        let ticket = replica.engine.admit().map_err(Error::from)?;
        let thoughts =
            ThoughtRoom::of(request.generation_params.get_or_insert_default(), request.ignore_eos, usize::MAX);
        let overrides = api::ChatSettings {
            generation_params: request.generation_params.take(),
            formatter: request.formatter.take(),
        };
        let (seed, ignore_eos) = (request.seed, request.ignore_eos);
        let (settings, conversation) = checked(&replica, overrides, request)?;
        if settings.best_of > 1 {
            replica.check_can_choose()?;
        }
        let (input, conversation) = replica.render(conversation, &settings, settings.overflow()).await?;
        context::check_output(settings.max_output_tokens, input.tokens.len(), replica.engine.context())?;
        let request = GenerateRequest { ignore_eos, ..replica.chat_request(&input, &settings, seed, thoughts) };
        let mut generation = replica.engine.generate(&ticket, request).map_err(Error::from)?;

        let wrap = |event| api::StreamChatResponse { event: Some(event) };
        Ok(Response::new(Box::pin(try_stream! {
            let mut candidates = vec![api::Candidate::default(); settings.best_of];
            let tokens = loop {
                match next_news(&mut generation).await? {
                    News::Done(tokens) => break tokens,
                    News::Delta(delta) => {
                        let candidate = &mut candidates[delta.index as usize];
                        candidate.text += &delta.text;
                        candidate.reasoning_content += &delta.reasoning_content;
                        candidate.finish_reason = delta.finish_reason;
                        yield wrap(stream_chat_response::Event::Delta(delta));
                    }
                }
            };
            let written = Instant::now();
            let best = choose(&replica, &ticket, conversation, &mut candidates).await?;
            let api::Candidate { text: reply, reasoning_content, .. } = candidates[best].clone();
            let reward_seconds = replica.head.as_ref().map(|_| written.elapsed().as_secs_f64());
            let usage = Some(api::Usage { reward_seconds, ..usage(tokens, ticket.close()) });
            let response = api::ChatResponse { reply_id: String::new(), reply, model_input: input.text, candidates, usage, reasoning_content };
            yield wrap(stream_chat_response::Event::Reply(response));
        })))
    }

    async fn generate(&self, request: Request<api::GenerateRequest>) -> RpcResult<Self::GenerateStream> {
        let (request, replica) = for_tenant!(self.0, request);
        let ticket = replica.engine.admit().map_err(Error::from)?;
        let settings =
            replica.settings(api::ChatSettings { generation_params: request.generation_params, formatter: None })?;
        let prompt = replica.encode(request.prompt).await?;
        in_range("prompt: its length in tokens (see max_input_tokens)", prompt.len(), 1..=settings.max_input_tokens)?;
        let request =
            GenerateRequest { ignore_eos: request.ignore_eos, ..generate_request(prompt, &settings, request.seed) };
        let mut generation = replica.engine.generate(&ticket, request).map_err(Error::from)?;
        let wrap = |event| api::GenerateResponse { event: Some(event) };
        Ok(Response::new(Box::pin(try_stream! {
            let tokens = loop {
                match next_news(&mut generation).await? {
                    News::Done(tokens) => break tokens,
                    News::Delta(delta) => yield wrap(generate_response::Event::Delta(delta)),
                }
            };
            yield wrap(generate_response::Event::Usage(usage(tokens, ticket.close())));
        })))
    }

    async fn score(&self, request: Request<api::ScoreRequest>) -> RpcResult<api::ScoreResponse> {
        let (request, replica) = for_tenant!(self.0, request);
        let ticket = replica.engine.admit().map_err(Error::from)?;
        in_range("candidates: number of candidates", request.candidates.len(), 1..=MAX_CANDIDATES)?;
        let turns = conversations::turns(request.chat_history, &request.bot_name)?;
        let conversation = Conversation { memory: request.memory, prompt: request.prompt, turns, ..Default::default() };
        let (scores, tokens) = replica.rewards(&ticket, conversation, request.candidates).await?;
        Ok(Response::new(api::ScoreResponse { scores, usage: Some(usage(tokens, ticket.close())) }))
    }

    async fn decide(&self, request: Request<api::DecideRequest>) -> RpcResult<api::DecideResponse> {
        let (request, replica) = for_tenant!(self.0, request);
        Ok(Response::new(crate::decide::decide(&replica, request).await?))
    }

    /// A call that names nobody gets the requests of all tenants.
    async fn get_replica(&self, request: Request<api::GetReplicaRequest>) -> RpcResult<api::Replica> {
        let is_for_all =
            request.get_ref().submission_id.is_empty() && !request.metadata().contains_key(DEPLOYMENT_HEADER);
        let tenants = match is_for_all {
            true => Vec::from_iter(self.0.all().into_iter().map(|(_, tenant)| tenant)),
            false => vec![for_tenant!(self.0, request).1],
        };
        let replica = if let [only] = tenants.as_slice() { only } else { &self.0.base };
        // Nearly all of an external engine's memory is in other processes, which may be in another container.
        let resident = if replica.engine.is_external() { [None; 2] } else { crate::memory::resident() };
        let (load, [memory_bytes, peak_memory_bytes]) = (replica.engine.load(), resident);
        let loads = || tenants.iter().map(|tenant| tenant.engine.load());
        Ok(Response::new(api::Replica {
            hardware: Some(replica.hardware.clone()),
            requests: loads().map(|load| load.requests as u32).sum(),
            requests_seen: tenants.iter().map(|tenant| tenant.engine.requests_seen()).sum(),
            requests_waiting: loads().map(|load| load.waiting as u32).sum(),
            kv_blocks_used: load.blocks_in_use as u32,
            kv_blocks_total: load.blocks as u32,
            kv_cache_bytes: replica.cache_bytes,
            weight_bytes: replica.weight_bytes + replica.adapter.as_ref().map_or(0, |adapter| adapter.bytes),
            model_revision: replica.revision.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            memory_bytes,
            peak_memory_bytes,
            warnings: Vec::new(),
        }))
    }
}

/// Scores the candidates if there is a reward model, and returns the best one's index.
async fn choose(
    replica: &Replica,
    ticket: &Ticket,
    conversation: Conversation,
    candidates: &mut [api::Candidate],
) -> Result<usize, Error> {
    candidates.iter_mut().for_each(|candidate| candidate.text = candidate.text.trim().to_owned());
    if replica.head.is_none() {
        return Ok(0);
    }
    let texts = candidates.iter().map(|candidate| for_reward(&candidate.text)).collect();
    let (rewards, _) = replica.rewards(ticket, conversation, texts).await?;
    candidates.iter_mut().zip(&rewards).for_each(|(candidate, &reward)| candidate.reward = Some(reward));
    Ok(best_first(&rewards)[0])
}

enum News {
    Delta(api::Delta),
    Done(Usage),
}

/// Returns the next event that carries text, thoughts, a finish reason or the final usage.
async fn next_news(generation: &mut Generation) -> Result<News, Error> {
    loop {
        match generation.next().await? {
            Event::Token { candidate, text, thoughts, finish, .. }
                if !text.is_empty() || !thoughts.is_empty() || finish.is_some() =>
            {
                let reason = match finish {
                    None => api::FinishReason::Unspecified,
                    Some(FinishReason::Stop) => api::FinishReason::Stop,
                    Some(FinishReason::Length) => api::FinishReason::Length,
                };
                return Ok(News::Delta(api::Delta {
                    index: candidate as u32,
                    text,
                    finish_reason: reason.into(),
                    reasoning_content: thoughts,
                }));
            }
            Event::Done(usage) => return Ok(News::Done(usage)),
            Event::Token { .. } | Event::PromptScore(_) | Event::NextTokens(_) => {}
        }
    }
}
