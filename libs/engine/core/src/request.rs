//! The engine's requests, and the events that answer them.

#[derive(Clone, Debug, PartialEq)]
pub struct SamplingParams {
    /// A temperature of 0 is greedy decoding.
    pub temperature: f32,
    /// A `top_k` of 0 keeps every token.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    /// A value of 1 turns this off. Unlike the other penalties, it also counts the prompt's tokens.
    pub repetition_penalty: f32,
}

impl Default for SamplingParams {
    /// The defaults leave the model's distribution unchanged.
    fn default() -> Self {
        Self {
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            repetition_penalty: 1.0,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct GenerateRequest {
    pub prompt: Vec<u32>,
    pub candidates: usize,
    /// The limit for each candidate, thoughts included.
    pub max_tokens: usize,
    pub sampling: SamplingParams,
    pub seed: u64,
    /// Each is plain text, or the spelling of a special token.
    pub stopping_words: Vec<String>,
    /// Stopping words that mark the end of a turn. `ignore_eos` turns them off along with the EOS tokens.
    pub end_of_turn: Vec<String>,
    pub ignore_eos: bool,
    /// If set, each generated token comes with its log-probability and this many of the likeliest alternatives.
    pub logprobs: Option<usize>,
    /// If set, the prompt's tokens from this position on get log-probabilities too.
    pub score_from: Option<usize>,
    /// Tokens to score as if each came next after the prompt.
    pub next_tokens: Vec<u32>,
    /// If set, other requests will begin with this many of the prompt's tokens, and the rest is not worth caching.
    pub shared_tokens: Option<usize>,
    /// This is `None` for a raw prompt, whose output is never searched for thoughts.
    pub reasoning: Option<Reasoning>,
    /// OpenAI's `response_format`, which only an external model can follow.
    pub response_format: Option<serde_json::Value>,
}

/// The limits of a reply that may begin with thoughts. Stopping words apply only to its answer.
#[derive(Clone, Copy, Debug)]
pub struct Reasoning {
    /// Whether the prompt has already opened the thoughts.
    pub is_open: bool,
    /// If the thoughts are still open after this many tokens, the engine forces the closing tag.
    pub budget: usize,
    pub answer_tokens: usize,
}

/// Log-probabilities under the model's own distribution, before temperature and penalties.
#[derive(Clone, Debug, PartialEq)]
pub struct TokenScore {
    pub logprob: f32,
    /// The alternatives, likeliest first.
    pub top: Vec<(u32, f32)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishReason {
    Stop,
    Length,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub output_tokens: usize,
    /// How many of the output tokens came before the answers.
    pub reasoning_tokens: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// Sent for each scored token of the prompt, in order. The first token has no score.
    PromptScore(TokenScore),
    /// The log-probabilities of the request's `next_tokens`, if it has any.
    NextTokens(Vec<f32>),
    Token {
        candidate: usize,
        token: u32,
        text: String,
        thoughts: String,
        score: Option<TokenScore>,
        finish: Option<FinishReason>,
    },
    /// The last event.
    Done(Usage),
}

impl Event {
    pub(crate) fn ends_candidate(&self) -> bool {
        matches!(self, Self::Token { finish: Some(_), .. })
    }
}
