//! Text to tokens and back: a conversation as a model's input, and a model's tokens as a reply.

mod chat_template;
mod formatter;
mod input;
mod pairs;
mod text_stream;
mod tokenizer;

pub use formatter::Formatter;
pub use input::{ModelInput, Style};
pub use pairs::{Pair, PairTokenizer};
pub use text_stream::TextStream;
pub use tokenizer::Tokenizer;

/// Text with more bytes than this for each token of a budget is taken not to fit, without being tokenized.
pub const MAX_BYTES_PER_TOKEN: usize = 32;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{file}: {problem}")]
    File { file: &'static str, problem: String },
    #[error("the tokenizer failed: {0}")]
    Tokenizer(String),
    #[error("the model's chat template failed: {0}")]
    ChatTemplate(String),
    #[error("formatter.{template}: {problem}")]
    Formatter { template: &'static str, problem: String },
    #[error("max_input_tokens: {budget} is too few, since the templates and names alone take {needed}")]
    NoRoom { budget: usize, needed: usize },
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

#[derive(Clone, Debug)]
pub struct Turn {
    pub sender: String,
    pub message: String,
}

/// The part of a conversation that fits the model's input.
#[derive(Clone)]
struct Window<'a> {
    bot_name: &'a str,
    user_name: &'a str,
    memory: &'a str,
    /// Absent once it has been cut away, template and all.
    prompt: Option<&'a str>,
    /// Whether each turn is the bot's, and its message.
    turns: Vec<(bool, &'a str)>,
}

#[cfg(test)]
mod tests;
