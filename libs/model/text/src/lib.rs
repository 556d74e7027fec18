//! Text to tokens and back: a conversation as a model's input, and a model's tokens as a reply.

mod canonical_json;
mod chat_template;
mod decision_prompt;
mod files;
mod formatter;
mod input;
mod passage;
mod passage_tokenizer;
mod questions;
mod reasoning;
mod text_stream;
mod tokenizer;
mod transcript;

pub use canonical_json::canonical_json;
pub use chat_template::template_is_overdue;
pub use decision_prompt::{DecisionInput, DecisionPrompt, DecisionQuestion};
pub use formatter::Formatter;
pub use input::{ModelInput, Overflow, Style};
pub use passage::{Passage, Segment};
pub use passage_tokenizer::{PassageTokenizer, Text};
pub use questions::Questions;
pub use reasoning::{Phase, opens_thought};
pub use text_stream::TextStream;
pub use tokenizer::Tokenizer;
pub use transcript::Transcriber;

/// Text with more bytes than this per token of the budget is assumed not to fit, and is not tokenized.
pub const MAX_BYTES_PER_TOKEN: usize = 32;

/// Variables for a chat template, such as `enable_thinking`, which is false unless it is given here.
pub type TemplateKwargs = serde_json::Map<String, serde_json::Value>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{file}: {problem}")]
    File { file: &'static str, problem: String },
    #[error("the tokenizer failed: {0}")]
    Tokenizer(String),
    #[error("the model's chat template failed: {0}")]
    ChatTemplate(String),
    #[error("its input would hold the token {0}, which the model has no embedding for: was it resized in training?")]
    Unembedded(String),
    #[error("formatter.{template}: {problem}")]
    Formatter { template: &'static str, problem: String },
    #[error("max_input_tokens: {budget} is too few, since the templates and names alone take {needed}")]
    NoRoom { budget: usize, needed: usize },
    #[error("it has more than the {0} tokens that there is room for")]
    TooLong(usize),
    #[error("the conversation renders to no tokens: give it a message, or the formatter a response_template")]
    Empty,
}

impl From<tokenizers::Error> for Error {
    fn from(error: tokenizers::Error) -> Self {
        Self::Tokenizer(error.to_string())
    }
}

#[derive(Clone, Debug, Default)]
pub struct Conversation {
    pub bot_name: String,
    pub user_name: String,
    pub memory: String,
    pub prompt: String,
    pub turns: Vec<Turn>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    System,
    User,
    Bot,
}

#[derive(Clone, Debug)]
pub struct Turn {
    pub role: Role,
    pub sender: String,
    pub message: String,
}

/// The part of a conversation that fits the model's input.
#[derive(Clone, Default)]
struct Window<'a> {
    bot_name: &'a str,
    user_name: &'a str,
    memory: &'a str,
    /// This is `None` once truncation has dropped the prompt, and then its template is left out too.
    prompt: Option<&'a str>,
    turns: Vec<(Role, &'a str)>,
    /// The bot's reply, for a reward model to read. If it is `None`, the input ends with the generation prompt.
    reply: Option<&'a str>,
}

#[cfg(test)]
mod tests;
