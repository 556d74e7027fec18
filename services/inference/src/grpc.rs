use std::sync::Arc;

use async_stream::try_stream;
use futures::TryStreamExt;
use gauntlet_chat::{MAX_CANDIDATES, conversations, in_range};
use gauntlet_engine::{Event, Finish, GenerateRequest, Generation};
use gauntlet_proto::v1::inference_service_server::InferenceService;
use gauntlet_proto::v1::{self as api, generate_response, stream_chat_response};
use gauntlet_spine::streams::ResponseStream;
use tonic::{Request, Response, Status};

use crate::error::Error;
use crate::replica::{Chat, Replica, generate_request};

pub struct Inference(pub Arc<Replica>);

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl InferenceService for Inference {
    type StreamChatStream = ResponseStream<api::StreamChatResponse>;
    type GenerateStream = ResponseStream<api::GenerateResponse>;

    async fn chat(&self, request: Request<api::ChatRequest>) -> Reply<api::ChatResponse> {
        let mut events = self.stream_chat(request).await?.into_inner();
        while let Some(response) = events.try_next().await? {
            if let Some(stream_chat_response::Event::Reply(reply)) = response.event {
                return Ok(Response::new(reply));
            }
        }
        Err(Status::internal("the chat ended with no reply"))
    }

    async fn stream_chat(&self, request: Request<api::ChatRequest>) -> Reply<Self::StreamChatStream> {
        let (mut request, replica) = (request.into_inner(), self.0.clone());
        let overrides = api::ChatSettings {
            generation_params: request.generation_params.take(),
            formatter: request.formatter.take(),
        };
        let (settings, seed) = (replica.settings(overrides)?, request.seed);
        let conversation = conversations::from_request(request).map_err(Error::from)?;
        let Chat { mut generation, candidates, model_input, turns } =
            replica.start_chat(conversation, settings, seed).await?;

        let wrap = |event| api::StreamChatResponse { event: Some(event) };
        Ok(Response::new(Box::pin(try_stream! {
            let mut candidates = vec![api::Candidate::default(); candidates];
            let usage = loop {
                match next_event(&mut generation).await? {
                    generate_response::Event::Usage(usage) => break usage,
                    generate_response::Event::Delta(delta) => {
                        let candidate = &mut candidates[delta.index as usize];
                        candidate.text += &delta.text;
                        candidate.finish_reason = delta.finish_reason;
                        yield wrap(stream_chat_response::Event::Delta(delta));
                    }
                }
            };
            let reply = choose(&replica, turns, &mut candidates).await?;
            yield wrap(stream_chat_response::Event::Reply(api::ChatResponse { reply, model_input, candidates, usage: Some(usage) }));
        })))
    }

    async fn generate(&self, request: Request<api::GenerateRequest>) -> Reply<Self::GenerateStream> {
        let request = request.into_inner();
        let settings =
            self.0.settings(api::ChatSettings { generation_params: request.generation_params, formatter: None })?;
        let prompt = self.0.encode(request.prompt).await?;
        in_range("prompt: its tokens (see max_input_tokens)", prompt.len(), 1..=settings.max_input_tokens)
            .map_err(Error::from)?;
        let request =
            GenerateRequest { ignore_eos: request.ignore_eos, ..generate_request(prompt, &settings, request.seed) };
        let mut generation = self.0.engine.generate(request).map_err(Error::from)?;
        Ok(Response::new(Box::pin(try_stream! {
            let mut done = false;
            while !done {
                let event = next_event(&mut generation).await?;
                done = matches!(event, generate_response::Event::Usage(_));
                yield api::GenerateResponse { event: Some(event) };
            }
        })))
    }

    async fn score(&self, request: Request<api::ScoreRequest>) -> Reply<api::ScoreResponse> {
        let request = request.into_inner();
        in_range("candidates: their number", request.candidates.len(), 1..=MAX_CANDIDATES).map_err(Error::from)?;
        let pairs =
            self.0.pairs(conversations::turns(request.chat_history).map_err(Error::from)?, request.candidates).await?;
        let scores = self.0.engine.score(pairs).await.map_err(Error::from)?;
        Ok(Response::new(api::ScoreResponse { scores: scores.into_iter().map(f64::from).collect() }))
    }

    async fn get_replica(&self, _: Request<api::GetReplicaRequest>) -> Reply<api::Replica> {
        let load = self.0.engine.load();
        Ok(Response::new(api::Replica {
            hardware: Some(self.0.hardware.clone()),
            requests: load.requests as u32,
            kv_blocks_used: load.blocks_in_use as u32,
            kv_blocks_total: load.blocks as u32,
        }))
    }
}

/// Scores the candidates, and returns the best one's text. A tie goes to the earlier one.
async fn choose(
    replica: &Replica,
    turns: Vec<gauntlet_prompt::Turn>,
    candidates: &mut [api::Candidate],
) -> Result<String, Error> {
    candidates.iter_mut().for_each(|candidate| candidate.text = candidate.text.trim().to_owned());
    let rewards = replica.rewards(turns, candidates.iter().map(|candidate| candidate.text.clone()).collect()).await?;
    candidates
        .iter_mut()
        .zip(rewards.unwrap_or_default())
        .for_each(|(candidate, reward)| candidate.reward = Some(reward.into()));
    let best = candidates.iter().rev().max_by(|a, b| a.reward().total_cmp(&b.reward()));
    Ok(best.map(|best| best.text.clone()).unwrap_or_default())
}

/// The next event that has something to tell.
async fn next_event(generation: &mut Generation) -> Result<generate_response::Event, Error> {
    loop {
        match generation.next().await? {
            Event::Token { candidate, text, finish, .. } if !text.is_empty() || finish.is_some() => {
                let reason = match finish {
                    None => api::FinishReason::Unspecified,
                    Some(Finish::Stop) => api::FinishReason::Stop,
                    Some(Finish::Length) => api::FinishReason::Length,
                };
                return Ok(generate_response::Event::Delta(api::Delta {
                    index: candidate as u32,
                    text,
                    finish_reason: reason.into(),
                }));
            }
            Event::Done(usage) => {
                return Ok(generate_response::Event::Usage(api::Usage {
                    input_tokens: usage.prompt_tokens as u32,
                    cached_tokens: usage.cached_tokens as u32,
                    output_tokens: usage.output_tokens as u32,
                }));
            }
            Event::Token { .. } | Event::PromptScore(_) => {}
        }
    }
}
