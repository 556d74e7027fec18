//! A replica that relays chats to an external server, so that the platform can treat an endpoint like any other model.

mod reply;
mod upstream;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::State;
use axum::routing::post;
use futures::StreamExt;
use gauntlet_proto::v1::inference_service_server::{InferenceService, InferenceServiceServer};
use gauntlet_proto::v1::*;
use gauntlet_requests::blinding::has_thought_tag;
use gauntlet_requests::{DEFAULT_THINKING_TOKENS, ENABLE_THINKING, Settings, conversations, endpoint};
use gauntlet_spine::streams::ResponseStream;
use gauntlet_spine::{HttpError, Server, openai};
use serde_json::{Value, json};
use tokio::time::Instant;
use tonic::{Request, Response, Status};

use self::reply::EndpointReply;
use self::upstream::Upstream;
use crate::openai::RelayedCompletion;

/// An estimate, since the server's tokenizer is unknown: English averages four bytes a token.
const BYTES_PER_TOKEN: usize = 4;
/// How long a caller with no deadline waits for a busy server.
const USUAL_PATIENCE: Duration = Duration::from_secs(90);

/// What replies have shown about whether the model thinks. The state only ever advances down this list.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Thinks {
    Unknown,
    NotSoFar,
    /// The model has thought, so `enable_thinking: false` is now sent to see whether that stops it. It is not sent
    /// earlier, because some servers refuse it.
    ByDefault,
    UnlessTurnedOff,
    /// The model cannot be stopped from thinking, so it gets extra tokens for its thoughts, and no stopping words.
    Always,
}

pub struct Relay {
    upstream: Upstream,
    model: String,
    /// The submission's settings. A judge or a guard has none, so its server decides whether it thinks.
    defaults: Option<ChatSettings>,
    thinks: Mutex<Thinks>,
    template_opens_thoughts: AtomicBool,
    /// Each open request holds a clone, so the reference count gives their number.
    open: Arc<()>,
    seen: AtomicU64,
}

/// A chat that has been checked, and cut to its limit.
struct RelayedChat {
    chat: ChatRequest,
    /// The parameters that the submission or the request has set.
    given: GenerationParams,
    settings: Settings,
    wait_until: Instant,
    waited: Duration,
}

impl Relay {
    pub fn new(
        url: &str,
        model: String,
        key_file: Option<PathBuf>,
        defaults: Option<ChatSettings>,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            upstream: Upstream::new(url, key_file)?,
            model,
            defaults,
            thinks: Mutex::new(Thinks::Unknown),
            template_opens_thoughts: AtomicBool::new(false),
            open: Arc::default(),
            seen: AtomicU64::new(0),
        })
    }

    pub fn server(self) -> Server {
        let (relay, refuse) = (Arc::new(self), || post(async || HttpError::from(only_chats())));
        let complete = async |State(relay): State<Arc<Self>>, body: Bytes| {
            let (completion, chat) = RelayedCompletion::parse(&body).map_err(Status::from)?;
            Ok::<_, HttpError>(completion.respond(relay.reply(Request::new(chat)).await?))
        };
        let routes = axum::Router::new().route(openai::CHAT_COMPLETIONS, post(complete)).with_state(relay.clone());
        let routes = routes.route(openai::COMPLETIONS, refuse()).route(openai::SYSTEM_ONE, refuse());
        Server::new("inference").http(routes).grpc(InferenceServiceServer::from_arc(relay))
    }

    async fn reply(&self, request: Request<ChatRequest>) -> Result<ChatResponse, Status> {
        let (_open, start) = (self.open.clone(), Instant::now());
        self.seen.fetch_add(1, Ordering::Relaxed);
        let mut job = self.job(request)?;
        let mut response = self.answer(&mut job).await?.into_response(&job.settings.stopping_words);
        let usage = response.usage.get_or_insert_default();
        usage.queue_seconds = job.waited.as_secs_f64();
        usage.compute_seconds = start.elapsed().saturating_sub(job.waited).as_secs_f64();
        Ok(response)
    }

    fn job(&self, request: Request<ChatRequest>) -> Result<RelayedChat, Status> {
        // A quarter of the caller's time is kept for the reply, since a missed deadline counts against a submission.
        let patience =
            gauntlet_spine::grpc_timeout(request.metadata().as_ref()).map_or(USUAL_PATIENCE, |it| it / 4 * 3);
        let mut chat = request.into_inner();
        let own = ChatSettings { generation_params: chat.generation_params.take(), formatter: chat.formatter.take() };
        let given = gauntlet_requests::overlay(self.defaults.as_ref().unwrap_or(&ChatSettings::default()), own);
        let settings = gauntlet_requests::both(endpoint::check_settings(&given), Settings::resolve(&given, true));
        let (((), settings), conversation) =
            gauntlet_requests::both(settings, conversations::from_request(chat.clone()))?;
        let given = given.generation_params.unwrap_or_default();
        chat.bot_name = conversation.bot_name;
        drop_oldest_turns(&mut chat, settings.max_input_tokens * BYTES_PER_TOKEN);
        Ok(RelayedChat { chat, given, settings, wait_until: Instant::now() + patience, waited: Duration::ZERO })
    }

    /// Gets a reply, and asks again if it shows that the model thinks more than the request allowed for.
    async fn answer(&self, job: &mut RelayedChat) -> Result<EndpointReply, Status> {
        // The model may only be quoting a tag from this chat, which must not change how other chats are handled.
        let quotes_a_tag = has_thought_tag(&endpoint::messages(&job.chat).to_string());
        loop {
            let known = if job.settings.enables_thinking() { Thinks::Always } else { *self.thinks() };
            let reply = self.ask(job, known, known == Thinks::Always, quotes_a_tag).await?;
            if known == Thinks::Always || quotes_a_tag {
                return Ok(reply);
            }
            let may_have_been_stopped = reply.is_cut_off || !job.settings.stopping_words.is_empty();
            // If the template supplies `<think>`, reasoning that is cut off before `</think>` looks like an answer. A
            // longer reply tells which it is.
            let thinks = reply.has_thought
                || (matches!(known, Thinks::Unknown | Thinks::ByDefault)
                    && may_have_been_stopped
                    && self.ask(job, known, true, false).await.is_ok_and(|longer| longer.has_thought));
            let may_turn_off = self.defaults.is_some() && known < Thinks::ByDefault;
            let found = match thinks {
                false if known < Thinks::ByDefault => Thinks::NotSoFar,
                false => Thinks::UnlessTurnedOff,
                true if may_turn_off => Thinks::ByDefault,
                true => Thinks::Always,
            };
            self.learn(found);
            if !thinks || (found == Thinks::Always && !may_have_been_stopped) {
                return Ok(reply);
            }
        }
    }

    async fn ask(
        &self,
        job: &mut RelayedChat,
        thinks: Thinks,
        has_room: bool,
        quotes_a_tag: bool,
    ) -> Result<EndpointReply, Status> {
        let budget = job.settings.thinking_token_budget.unwrap_or(DEFAULT_THINKING_TOKENS);
        let turns_off = matches!(thinks, Thinks::ByDefault | Thinks::UnlessTurnedOff);
        let for_thoughts = has_room.then_some(budget);
        let exchange = self
            .upstream
            .ask(self.body(job, turns_off, for_thoughts), for_thoughts.unwrap_or(0), job.wait_until)
            .await?;
        job.waited += exchange.waited;
        let is_opened = has_room && self.template_opens_thoughts.load(Ordering::Relaxed);
        let mut reply = EndpointReply::of(exchange, is_opened);
        self.template_opens_thoughts.fetch_or(reply.was_opened_by_template && !quotes_a_tag, Ordering::Relaxed);
        if has_room {
            reply.cut_answer(job.settings.max_output_tokens);
        }
        Ok(reply)
    }

    /// Of the sampling parameters, only those that were set are sent, since many servers refuse some of them.
    fn body(
        &self,
        RelayedChat { chat, given, settings, .. }: &RelayedChat,
        turns_off: bool,
        for_thoughts: Option<usize>,
    ) -> Value {
        let mut kwargs = settings.chat_template_kwargs.clone();
        kwargs.extend(turns_off.then(|| (ENABLE_THINKING.into(), false.into())));
        let fields = [
            ("model", json!(self.model)),
            ("messages", endpoint::messages(chat)),
            ("max_tokens", json!(settings.max_output_tokens + for_thoughts.unwrap_or(0))),
            ("temperature", json!(settings.temperature)),
            ("top_p", json!(given.top_p)),
            ("top_k", json!(given.top_k)),
            ("min_p", json!(given.min_p)),
            ("presence_penalty", json!(given.presence_penalty)),
            ("frequency_penalty", json!(given.frequency_penalty)),
            ("repetition_penalty", json!(given.repetition_penalty)),
            ("stop", json!(Some(&settings.stopping_words).filter(|words| !words.is_empty() && for_thoughts.is_none()))),
            ("seed", json!(chat.seed.map(|seed| seed % (1 << 31)))),
            ("ignore_eos", json!(chat.ignore_eos.then_some(true))),
            ("chat_template_kwargs", json!(Some(kwargs).filter(|kwargs| !kwargs.is_empty()))),
            ("thinking_token_budget", json!(given.thinking_token_budget)),
        ];
        fields.into_iter().filter(|(_, value)| !value.is_null()).collect()
    }

    fn thinks(&self) -> MutexGuard<'_, Thinks> {
        self.thinks.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn learn(&self, found: Thinks) {
        let mut known = self.thinks();
        *known = found.max(*known);
    }
}

/// Drops the oldest turns until the chat fits, but always keeps the newest. After a cut the chat starts with a user's
/// turn, as some templates require.
fn drop_oldest_turns(chat: &mut ChatRequest, most_bytes: usize) {
    let turns = &chat.chat_history;
    let mut bytes = chat.memory.len() + chat.prompt.len() + turns.iter().map(|turn| turn.message.len()).sum::<usize>();
    let mut first = 0;
    while first + 1 < turns.len() && (bytes > most_bytes || (first > 0 && turns[first].sender == chat.bot_name)) {
        bytes -= turns[first].message.len();
        first += 1;
    }
    chat.chat_history.drain(..first);
}

fn only_chats() -> Status {
    Status::invalid_argument("the submission is an endpoint, which answers only chats")
}

#[tonic::async_trait]
impl InferenceService for Relay {
    type StreamChatStream = ResponseStream<StreamChatResponse>;
    type GenerateStream = ResponseStream<GenerateResponse>;

    async fn chat(&self, request: Request<ChatRequest>) -> Result<Response<ChatResponse>, Status> {
        self.reply(request).await.map(Response::new)
    }

    async fn stream_chat(&self, request: Request<ChatRequest>) -> Result<Response<Self::StreamChatStream>, Status> {
        use stream_chat_response::Event;
        let reply = self.reply(request).await?;
        let Candidate { text, finish_reason, reasoning_content, .. } = reply.candidates[0].clone();
        let whole = Delta { index: 0, text, finish_reason, reasoning_content };
        let events = [Event::Delta(whole), Event::Reply(reply)].map(|event| StreamChatResponse { event: Some(event) });
        Ok(Response::new(futures::stream::iter(events).map(Ok).boxed()))
    }

    async fn generate(&self, _: Request<GenerateRequest>) -> Result<Response<Self::GenerateStream>, Status> {
        Err(only_chats())
    }

    async fn score(&self, _: Request<ScoreRequest>) -> Result<Response<ScoreResponse>, Status> {
        Err(only_chats())
    }

    async fn decide(&self, _: Request<DecideRequest>) -> Result<Response<DecideResponse>, Status> {
        Err(only_chats())
    }

    async fn get_replica(&self, _: Request<GetReplicaRequest>) -> Result<Response<Replica>, Status> {
        let hardware =
            Hardware { device: format!("the endpoint {}", self.upstream.address.host), ..Hardware::default() };
        let (requests, requests_seen) = (Arc::strong_count(&self.open) as u32 - 1, self.seen.load(Ordering::Relaxed));
        let warnings = self.upstream.quirks.warnings();
        Ok(Response::new(Replica { hardware: Some(hardware), requests, requests_seen, warnings, ..Replica::default() }))
    }
}
