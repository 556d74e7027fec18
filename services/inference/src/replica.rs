//! A replica's operations, shared by gRPC and OpenAI's routes.

use std::sync::Arc;

use gauntlet_checkpoint::Classes;
use gauntlet_engine::Error::NoModel;
use gauntlet_engine::{Engine, GenerateRequest, Reasoning, SamplingParams, Ticket, Usage};
use gauntlet_proto::v1::{ChatSettings, GenerationParams, Hardware};
use gauntlet_requests::blinding::without_reasoning;
use gauntlet_requests::{DEFAULT_THINKING_TOKENS, Settings, in_range};
use gauntlet_text::{
    Conversation, DecisionPrompt, MAX_BYTES_PER_TOKEN, ModelInput, Overflow, Passage, PassageTokenizer, Tokenizer,
};
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;

use crate::adapters::LoadedAdapter;
use crate::error::Error;

/// The replica as one tenant sees it. Tenants share its models and its cache.
pub struct Replica {
    pub engine: Engine,
    pub adapter: Option<Arc<LoadedAdapter>>,
    /// The model's name, as the user gave it.
    pub model: String,
    pub revision: String,
    pub tokenizer: Option<Arc<Tokenizer>>,
    pub head: Option<Arc<ClassifierHead>>,
    /// Only the replica of a decision model has this, and it has neither of the above.
    pub decision_prompt: Option<Arc<DecisionPrompt>>,
    /// The default settings, from the submission or from `--settings`.
    pub defaults: Option<ChatSettings>,
    pub hardware: Hardware,
    pub weight_bytes: u64,
    pub cache_bytes: u64,
    /// Whether the chat model starts a thought unprompted. The first Decide request measures this.
    pub thinks_unasked: OnceCell<bool>,
}

/// The tokenizer and the labels of the reward model or classifier.
pub struct ClassifierHead {
    pub tokenizer: PassageTokenizer,
    pub classes: Classes,
}

/// Where the tokens for a reply's thoughts come from.
#[derive(Clone, Copy)]
pub enum ThoughtRoom {
    /// Thoughts get tokens on top of the answer's, as far as the context, the KV cache and `most_in_all` allow.
    Added { most_in_all: usize },
    /// Thoughts take up to half of `max_output_tokens`.
    WithinAnswer,
}

impl ThoughtRoom {
    /// A load test sets `ignore_eos` to fix a reply's total length, so thoughts then count within it, unless the
    /// request gives them a budget.
    pub fn of(request: &GenerationParams, ignore_eos: bool, most_in_all: usize) -> Self {
        if ignore_eos && request.thinking_token_budget.is_none() {
            Self::WithinAnswer
        } else {
            Self::Added { most_in_all }
        }
    }
}

impl Replica {
    /// Returns the same models with other defaults, a queue of their own and perhaps an adapter.
    pub fn for_tenant(&self, defaults: Option<ChatSettings>, adapter: Option<Arc<LoadedAdapter>>) -> Self {
        Self {
            engine: self.engine.for_tenant(adapter.as_ref().map(|adapter| adapter.handle.clone())),
            model: self.model.clone(),
            revision: adapter.as_ref().and_then(|it| it.revision.clone()).unwrap_or_else(|| self.revision.clone()),
            adapter,
            tokenizer: self.tokenizer.clone(),
            head: self.head.clone(),
            decision_prompt: self.decision_prompt.clone(),
            defaults,
            hardware: self.hardware.clone(),
            thinks_unasked: OnceCell::new(),
            ..*self
        }
    }

    pub fn tokenizer(&self) -> Result<Arc<Tokenizer>, Error> {
        if self.decision_prompt.is_some() {
            return Err(Error::OnlyDecides);
        }
        Ok(self.tokenizer.clone().ok_or(NoModel("chat"))?)
    }

    pub fn head(&self) -> Result<Arc<ClassifierHead>, Error> {
        Ok(self.head.clone().ok_or(NoModel("reward"))?)
    }

    /// Lays a request's settings over the replica's defaults.
    pub fn settings(&self, request: ChatSettings) -> Result<Settings, Error> {
        let mut settings =
            gauntlet_requests::overlay(self.defaults.as_ref().unwrap_or(&ChatSettings::default()), request);
        if self.head.is_none() {
            settings.generation_params.get_or_insert_default().best_of.get_or_insert(1);
        }
        gauntlet_requests::fit_default_input(&mut settings, self.engine.context());
        Ok(Settings::resolve(&settings, self.tokenizer()?.has_chat_template())?)
    }

    pub async fn encode(&self, text: String) -> Result<Vec<u32>, Error> {
        let tokenizer = self.tokenizer()?;
        in_range("prompt: its length in bytes", text.len(), 0..=self.engine.context() * MAX_BYTES_PER_TOKEN)?;
        Ok(spawn_blocking(move || tokenizer.encode(&text)).await??)
    }

    /// Renders the model's input. The conversation is handed back, because the reward model needs it later.
    pub async fn render(
        &self,
        conversation: Conversation,
        settings: &Settings,
        overflow: Overflow,
    ) -> Result<(ModelInput, Conversation), Error> {
        let (tokenizer, style, budget) = (self.tokenizer()?, settings.style.clone(), settings.max_input_tokens);
        let kwargs = settings.chat_template_kwargs.clone();
        let render = move || {
            style.render_with(&kwargs, &tokenizer, &conversation, budget, overflow).map(|input| (input, conversation))
        };
        Ok(spawn_blocking(render).await??)
    }

    /// A request for the replies to `input`, each of which may begin with thoughts.
    pub fn chat_request(
        &self,
        input: &ModelInput,
        settings: &Settings,
        seed: Option<u64>,
        thoughts: ThoughtRoom,
    ) -> GenerateRequest {
        let (answer_tokens, tags) = (settings.max_output_tokens, self.engine.tag_tokens());
        let budget = settings.thinking_token_budget.unwrap_or(DEFAULT_THINKING_TOKENS);
        let (budget, max_tokens) = match thoughts {
            ThoughtRoom::WithinAnswer => (budget.min(answer_tokens / 2), answer_tokens),
            ThoughtRoom::Added { most_in_all } => {
                let room = self.engine.room_after(input.tokens.len(), settings.best_of).min(most_in_all);
                let added = room.saturating_sub(answer_tokens).min(budget + tags);
                (added.saturating_sub(tags), answer_tokens + added)
            }
        };
        let reasoning = Some(Reasoning { is_open: gauntlet_text::opens_thought(&input.text), budget, answer_tokens });
        GenerateRequest {
            max_tokens,
            reasoning,
            end_of_turn: input.end_of_turn.clone(),
            ..generate_request(input.tokens.clone(), settings, seed)
        }
    }

    /// Refuses best-of-N if there is no reward model to choose with.
    pub fn check_can_choose(&self) -> Result<(), Error> {
        let refusal =
            || Error::invalid("best_of: this replica has no reward model to choose with (see --reward-model)");
        self.head.as_ref().map(drop).ok_or_else(refusal)
    }

    pub async fn rewards(
        &self,
        ticket: &Ticket,
        conversation: Conversation,
        candidates: Vec<String>,
    ) -> Result<(Vec<f64>, Usage), Error> {
        let head = self.head()?;
        if !head.classes.gives_reward() {
            return Err(Error::NoReward(head.classes.labels.len()));
        }
        let passages = spawn_blocking(move || head.tokenizer.replies(&conversation, &candidates)).await??;
        let mut usage = Usage::default();
        let logits = self.classify(ticket, passages, &mut usage).await?;
        Ok((logits.iter().map(|logits| reward(logits)).collect(), usage))
    }

    /// Returns each passage's logits, and adds the passages' tokens to `usage`.
    pub async fn classify(
        &self,
        ticket: &Ticket,
        passages: Vec<Passage>,
        usage: &mut Usage,
    ) -> Result<Vec<Vec<f32>>, Error> {
        usage.prompt_tokens += passages.iter().map(|passage| passage.tokens.len()).sum::<usize>();
        let outputs = self.engine.classify(ticket, passages).await?;
        usage.cached_tokens += outputs.iter().map(|output| output.cached_tokens).sum::<usize>();
        Ok(outputs.into_iter().map(|output| output.logits).collect())
    }
}

/// Strips reasoning from a candidate before it is scored. Some can remain, because a model may close a thought that was
/// never opened.
pub fn for_reward(text: &str) -> String {
    without_reasoning(text).to_owned()
}

/// The indexes of `rewards`, highest first. A tie goes to the earlier one.
pub fn best_first(rewards: &[f64]) -> Vec<usize> {
    let mut order: Vec<_> = (0..rewards.len()).collect();
    order.sort_by(|&a, &b| rewards[b].total_cmp(&rewards[a]));
    order
}

pub fn reward(logits: &[f32]) -> f64 {
    match *logits {
        [no, yes] => f64::from(yes) - f64::from(no),
        _ => f64::from(logits[0]),
    }
}

pub fn generate_request(prompt: Vec<u32>, settings: &Settings, seed: Option<u64>) -> GenerateRequest {
    GenerateRequest {
        prompt,
        candidates: settings.best_of,
        max_tokens: settings.max_output_tokens,
        sampling: SamplingParams {
            temperature: settings.temperature as f32,
            top_k: settings.top_k,
            top_p: settings.top_p as f32,
            min_p: settings.min_p as f32,
            presence_penalty: settings.presence_penalty as f32,
            frequency_penalty: settings.frequency_penalty as f32,
            repetition_penalty: settings.repetition_penalty as f32,
        },
        seed: seed.unwrap_or_else(rand::random),
        stopping_words: settings.stopping_words.clone(),
        ..GenerateRequest::default()
    }
}
