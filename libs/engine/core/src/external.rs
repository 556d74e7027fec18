//! The seam for a chat model that another engine runs, such as vLLM.
//!
//! Only token ids cross it. Templates, stopping words, thoughts, queues and the reward model stay on our side, so they
//! behave the same on every engine.

use std::collections::BTreeSet;

use futures::future::BoxFuture;
use futures::stream::BoxStream;
use gauntlet_checkpoint::AdapterWeights;
use serde_json::Value;

use crate::{AdapterId, Error, SamplingParams, TokenScore};

/// Dropping a future or a stream cancels its work.
pub trait ExternalModel: Send + Sync {
    /// Continues a prompt. The stream ends at a stop token or at `max_tokens`, and perhaps at a stopping word.
    fn sample(&self, prompt: Prompt, sampling: Sampling) -> BoxStream<'static, Result<Sampled, Error>>;

    /// Scores each of the prompt's tokens after the first, with this many alternatives.
    fn score_prompt(&self, prompt: Prompt, alternatives: usize) -> BoxFuture<'_, Result<Vec<TokenScore>, Error>>;

    /// Returns the log-probability of each of `tokens` as the one after the prompt, and the prompt's cached tokens.
    fn score_next(&self, prompt: Prompt, tokens: Vec<u32>) -> BoxFuture<'_, Result<(Vec<f32>, usize), Error>>;

    /// Passes on the body of an OpenAI chat completion. It yields the response, or each chunk of a streamed one.
    fn pass_chat(&self, adapter: Option<AdapterId>, body: Value) -> BoxStream<'static, Result<Value, Error>>;

    fn load_adapter(&self, id: AdapterId, weights: AdapterWeights) -> BoxFuture<'_, Result<(), Error>>;

    fn unload_adapter(&self, id: AdapterId);
}

pub struct Prompt {
    pub tokens: Vec<u32>,
    pub adapter: Option<AdapterId>,
}

pub struct Sampling {
    pub params: SamplingParams,
    pub seed: u64,
    pub max_tokens: usize,
    /// The only tokens that end the sequence. The model's own end-of-sequence tokens do not, unless they are here.
    pub stop_tokens: BTreeSet<u32>,
    /// Stopping at these only saves work, so an engine is free to miss them.
    pub stopping_words: Vec<String>,
    pub logprobs: Option<usize>,
    pub response_format: Option<Value>,
}

/// The tokens that have been sampled since the last such piece.
#[derive(Default)]
pub struct Sampled {
    pub tokens: Vec<(u32, Option<TokenScore>)>,
    /// How many of the prompt's tokens were cached. An engine may say so only in its last piece.
    pub cached_tokens: Option<usize>,
}
