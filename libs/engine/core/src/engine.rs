//! The handle through which requests reach the engine's thread.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Sender, channel};

use std::{io, thread};

use futures::StreamExt;
use futures::stream::BoxStream;
use gauntlet_checkpoint::AdapterWeights;
use gauntlet_text::{Passage, Tokenizer};
use serde_json::Value;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use crate::candidate_writer::CandidateWriter;
use crate::chat_model::ChatModel;
use crate::decision_runner::DecisionRunner;
use crate::external::ExternalModel;
use crate::external_request::{Events, ExternalRequest};
use crate::model_runner::ModelRunner;
use crate::models::{CausalModel, Classifier, ClassifierOutput, DecoderShape};
use crate::output_processor::RequestState;
use crate::scheduler::Scheduler;
use crate::ticket::{Queue, Ticket};
use crate::watchdog::Heartbeat;
use crate::worker::{Classification, Command, Worker};
use crate::{Adapter, BLOCK_TOKENS, CacheShape, Decider, EngineConfig, Error, Event, GenerateRequest, states_needed};

/// A chat model with its tokenizer, as [`Engine::start`] takes it.
pub struct Generator {
    pub decoder: Box<dyn CausalModel>,
    pub tokenizer: Arc<Tokenizer>,
    /// The tokenizer's own end-of-sequence token is added to these.
    pub eos_tokens: BTreeSet<u32>,
}

/// As [`Generator`], for a chat model that another engine runs.
pub struct ExternalGenerator {
    pub model: Arc<dyn ExternalModel>,
    pub context: usize,
    pub vocabulary: usize,
    pub tokenizer: Arc<Tokenizer>,
    pub eos_tokens: BTreeSet<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EngineLoad {
    pub requests: usize,
    /// How many of the requests have not had their first step.
    pub waiting: usize,
    /// Both of these count in blocks of every layer, even where the layers have several block tables.
    pub blocks_in_use: usize,
    pub blocks: usize,
}

/// One tenant's handle to an engine. [`Self::for_tenant`] makes another.
pub struct Engine {
    /// The channel is unbounded, but the queue limits it: every command needs a ticket, and each ticket has only a few
    /// commands at a time.
    commands: Sender<Command>,
    queue: Queue,
    adapter: Option<Adapter>,
    config: EngineConfig,
    chat_model: Option<Arc<ChatModel>>,
    has_classifier: bool,
    decider: Option<DecoderShape>,
    blocks_in_use: Arc<AtomicUsize>,
    stopped: CancellationToken,
}

impl Engine {
    pub fn start(
        generator: Option<Generator>,
        classifier: Option<Box<dyn Classifier>>,
        config: EngineConfig,
    ) -> io::Result<Self> {
        let describe = |Generator { decoder, tokenizer, eos_tokens }| {
            let model = ChatModel::new(decoder.shape(), config.step_tokens, tokenizer, eos_tokens);
            (decoder, model)
        };
        let (decoder, chat_model) = generator.map(describe).unzip();
        Self::spawn(chat_model, decoder, classifier, None, config)
    }

    /// Starts an engine whose chat model runs elsewhere. Its own thread runs only the classifier.
    pub fn start_external(
        ExternalGenerator { model, context, vocabulary, tokenizer, eos_tokens }: ExternalGenerator,
        classifier: Option<Box<dyn Classifier>>,
        config: EngineConfig,
    ) -> io::Result<Self> {
        let shape = DecoderShape { vocabulary, context, cache: CacheShape::default(), cache_bytes: 0 };
        let chat_model =
            ChatModel { external: Some(model), ..ChatModel::new(shape, config.step_tokens, tokenizer, eos_tokens) };
        Self::spawn(Some(chat_model), None, classifier, None, config)
    }

    /// Starts an engine whose only model is a decision model.
    pub fn start_deciding(decider: Decider, config: EngineConfig) -> io::Result<Self> {
        Self::spawn(None, None, None, Some(decider), config)
    }

    fn spawn(
        chat_model: Option<ChatModel>,
        decoder: Option<Box<dyn CausalModel>>,
        classifier: Option<Box<dyn Classifier>>,
        decider: Option<Decider>,
        config: EngineConfig,
    ) -> io::Result<Self> {
        let (commands, inbox) = channel();
        let engine = Self {
            commands,
            queue: Queue::new(config.requests),
            adapter: None,
            config,
            chat_model: chat_model.map(Arc::new),
            has_classifier: classifier.is_some(),
            decider: decider.as_ref().map(|decider| decider.backbone.shape()),
            blocks_in_use: Arc::default(),
            stopped: CancellationToken::new(),
        };
        let heartbeat = Heartbeat::default();
        let real_tokens = engine.chat_model.as_deref().map_or(0, ChatModel::real_tokens);
        let worker = Worker {
            runner: decoder.map(|decoder| ModelRunner::new(decoder, real_tokens)),
            classifier,
            recent_outputs: Default::default(),
            decider: decider.map(|decider| DecisionRunner::new(decider, config.step_tokens)),
            scheduler: Scheduler::new(
                engine.chat_model.as_ref().map(|it| it.shape.cache).unwrap_or_default(),
                config.step_tokens,
            ),
            heartbeat: heartbeat.clone(),
            blocks_in_use: engine.blocks_in_use.clone(),
        };
        let (on_exit, stopped) = (engine.stopped.clone().drop_guard(), engine.stopped.clone());
        thread::Builder::new().name("engine".into()).spawn(move || {
            let _also_on_a_panic = on_exit;
            if let Err(fault) = worker.run(&inbox) {
                tracing::error!("the engine has stopped: {fault}");
            }
        })?;
        thread::Builder::new()
            .name("watchdog".into())
            .spawn(move || heartbeat.watch(config.stall_timeout, &stopped))?;
        Ok(engine)
    }

    /// Returns a handle to the same engine with a queue of its own. Its requests go through `adapter`, if there is one.
    pub fn for_tenant(&self, adapter: Option<Adapter>) -> Self {
        Self {
            commands: self.commands.clone(),
            queue: Queue::new(self.config.requests),
            adapter,
            chat_model: self.chat_model.clone(),
            blocks_in_use: self.blocks_in_use.clone(),
            stopped: self.stopped.clone(),
            ..*self
        }
    }

    /// Loads an adapter between two steps. `weights` must have been read for the chat model's network.
    pub async fn load_adapter(&self, weights: AdapterWeights) -> Result<Adapter, Error> {
        if let Some(model) = self.external() {
            let owner = model.clone();
            let adapter = Adapter::new(move |id| owner.unload_adapter(id));
            return model.load_adapter(adapter.id(), weights).await.map(|()| adapter);
        }
        let (commands, (reply, loaded)) = (self.commands.clone(), oneshot::channel());
        let adapter = Adapter::new(move |id| _ = commands.send(Command::UnloadAdapter(id)));
        self.call(Command::LoadAdapter { id: adapter.id(), weights, reply }, loaded).await.map(|()| adapter)
    }

    /// Whether the cache can hold one request of this size.
    pub fn has_room_for(&self, prompt: usize, candidates: usize, max_tokens: usize) -> bool {
        let cache = self.cache_shape();
        // A prompt that ends one token short of a full block leaves each candidate the most to copy.
        self.chat_model.as_ref().is_some_and(|model| model.fits(prompt | (BLOCK_TOKENS - 1), candidates, max_tokens))
            && (cache.states == 0 || states_needed(candidates) <= cache.states)
    }

    fn external(&self) -> Option<&Arc<dyn ExternalModel>> {
        self.chat_model.as_ref()?.external.as_ref()
    }

    /// Whether another engine runs the chat model.
    pub fn is_external(&self) -> bool {
        self.external().is_some()
    }

    /// As [`ExternalModel::pass_chat`]. The ticket is held until the stream ends.
    pub fn pass_chat(&self, ticket: Ticket, body: Value) -> Result<BoxStream<'static, Result<Value, Error>>, Error> {
        let (model, adapter) = (self.external().ok_or(Error::NoModel("external"))?, self.adapter.clone());
        ticket.start();
        let chunks = model.pass_chat(adapter.as_ref().map(Adapter::id), body);
        Ok(chunks
            .inspect(move |_| {
                let _held = (&ticket, &adapter);
            })
            .boxed())
    }

    /// The token is cancelled when the engine panics, stalls or loses its device.
    pub fn stopped(&self) -> CancellationToken {
        self.stopped.child_token()
    }

    /// The chat model's context length, or 0 if there is no chat model.
    pub fn context(&self) -> usize {
        self.chat_model.as_ref().map_or(0, |model| model.shape.context)
    }

    /// The most tokens that each of `candidates` can write after a prompt, within the context and the KV cache.
    pub fn room_after(&self, prompt: usize, candidates: usize) -> usize {
        self.chat_model.as_ref().map_or(0, |model| model.room_after(prompt, candidates))
    }

    /// How many tokens the opening and closing tags of a thought may add to its budget.
    pub fn tag_tokens(&self) -> usize {
        self.chat_model.as_ref().map_or(0, |model| 2 * model.closing_of_thought.len())
    }

    pub fn load(&self) -> EngineLoad {
        let ((requests, waiting), cache) = (self.queue.depth(), self.cache_shape());
        let tables = 1 + cache.windowed_tables();
        EngineLoad {
            requests,
            waiting,
            blocks_in_use: self.blocks_in_use.load(Ordering::Relaxed) / tables,
            blocks: cache.blocks / tables,
        }
    }

    fn cache_shape(&self) -> CacheShape {
        self.chat_model.as_ref().map(|model| model.shape).or(self.decider).map(|it| it.cache).unwrap_or_default()
    }

    /// The most tokens of a question's prompt, within the context and the KV cache, if there is a decision model.
    pub fn decision_room(&self) -> Option<usize> {
        self.decider.map(|shape| shape.context.min(self.load().blocks * BLOCK_TOKENS))
    }

    pub fn requests_seen(&self) -> u64 {
        self.queue.entered()
    }

    /// Reserves a slot in the queue for a request, or refuses it at once.
    pub fn admit(&self) -> Result<Ticket, Error> {
        if self.stopped.is_cancelled() {
            return Err(Error::Stopped);
        }
        self.queue.enter().ok_or(Error::QueueFull(self.config.requests))
    }

    /// Validates a request as [`Self::generate`] does, without running it.
    pub fn check(&self, request: &GenerateRequest) -> Result<(), Error> {
        self.chat_model.as_ref().ok_or(Error::NoModel("chat"))?.check(request).map_err(Error::Invalid)
    }

    /// Dropping the result cancels the request.
    pub fn generate(&self, ticket: &Ticket, request: GenerateRequest) -> Result<Generation, Error> {
        let model = self.chat_model.as_ref().ok_or(Error::NoModel("chat"))?;
        model.check(&request).map_err(Error::Invalid)?;
        let (ticket, adapter) = (ticket.submit(), self.adapter.clone());
        let events = if let Some(external) = &model.external {
            let writers = CandidateWriter::for_each(&request, model);
            ExternalRequest { model: external.clone(), request, adapter }.events(writers, ticket)
        } else {
            let (request, mut events) = RequestState::start(request, model, ticket, adapter);
            self.commands.send(Command::Generate(Box::new(request))).map_err(|_| Error::Stopped)?;
            futures::stream::poll_fn(move |context| events.poll_recv(context)).boxed()
        };
        Ok(Generation { events, stopped: self.stopped.clone() })
    }

    /// No tokens are generated while this runs, so callers should split a long list into several calls.
    pub async fn classify(&self, ticket: &Ticket, passages: Vec<Passage>) -> Result<Vec<ClassifierOutput>, Error> {
        if !self.has_classifier {
            return Err(Error::NoModel("reward"));
        }
        let (reply, outputs) = oneshot::channel();
        self.call(Command::Classify(Classification { passages, reply, ticket: ticket.submit() }), outputs).await
    }

    /// Sends a command to the engine's thread, and waits for its reply.
    pub(crate) async fn call<T>(
        &self,
        command: Command,
        reply: oneshot::Receiver<Result<T, Error>>,
    ) -> Result<T, Error> {
        self.commands.send(command).map_err(|_| Error::Stopped)?;
        self.stopped.run_until_cancelled(reply).await.and_then(Result::ok).ok_or(Error::Stopped)?
    }
}

/// The stream of a running request's events.
pub struct Generation {
    events: Events,
    stopped: CancellationToken,
}

impl Generation {
    /// Nothing follows an error or [`Event::Done`].
    pub async fn next(&mut self) -> Result<Event, Error> {
        self.stopped.run_until_cancelled(self.events.next()).await.flatten().ok_or(Error::Stopped)?
    }
}
