//! Turns tokens into text as they come. Text is held back while it may still be half a character or the start
//! of a stopping word, so the pieces always add up to the same reply.

use std::sync::Arc;

use crate::{Error, Tokenizer};

/// Decoders space a token by what precedes it, so a few earlier tokens are decoded with it.
const CONTEXT_TOKENS: usize = 4;

/// Bounds the work for each token when a model writes bytes that never make a character.
const MAX_PENDING_TOKENS: usize = 64;

pub struct TextStream {
    tokenizer: Arc<Tokenizer>,
    stopping_words: Arc<[String]>,
    /// Tokens already turned into text, then those that are not yet.
    tokens: Vec<u32>,
    decoded: usize,
    /// Bytes of the undecoded tokens' text that were whole characters, and so were taken early.
    taken: usize,
    held: String,
    stopped: bool,
}

impl TextStream {
    pub fn new(tokenizer: Arc<Tokenizer>, prompt: &[u32], stopping_words: Arc<[String]>) -> Self {
        let tokens = prompt[prompt.len().saturating_sub(CONTEXT_TOKENS)..].to_vec();
        Self { tokenizer, stopping_words, decoded: tokens.len(), tokens, taken: 0, held: String::new(), stopped: false }
    }

    /// The text that `token` makes certain.
    pub fn push(&mut self, token: u32) -> Result<String, Error> {
        self.decode(token)?;
        let first_stop = self.stopping_words.iter().filter_map(|word| self.held.find(word.as_str())).min();
        if let Some(stop) = first_stop {
            self.stopped = true;
            self.held.truncate(stop);
            return Ok(self.flush());
        }
        let may_begin_a_stop = |at: &usize| self.stopping_words.iter().any(|word| word.starts_with(&self.held[*at..]));
        let certain = self.held.char_indices().map(|(at, _)| at).find(may_begin_a_stop).unwrap_or(self.held.len());
        Ok(self.held.drain(..certain).collect())
    }

    /// Whether a stopping word has come.
    pub fn stopped(&self) -> bool {
        self.stopped
    }

    /// The text that was held back. Half a character is dropped.
    pub fn flush(&mut self) -> String {
        std::mem::take(&mut self.held)
    }

    fn decode(&mut self, token: u32) -> Result<(), Error> {
        self.tokens.push(token);
        let before = self.tokenizer.decode_plain(&self.tokens[..self.decoded])?;
        let all = self.tokenizer.decode_plain(&self.tokens)?;
        let fresh = match all.strip_prefix(&before) {
            Some(fresh) => fresh.to_owned(),
            // The context was itself half a character.
            None => self.tokenizer.decode_plain(&self.tokens[self.decoded..])?,
        };
        let incomplete =
            fresh.ends_with(char::REPLACEMENT_CHARACTER) && self.tokens.len() - self.decoded <= MAX_PENDING_TOKENS;
        let whole = if incomplete { fresh.trim_end_matches(char::REPLACEMENT_CHARACTER) } else { &fresh };
        self.held.push_str(whole.get(self.taken..).unwrap_or_default());
        if incomplete {
            self.taken = self.taken.max(whole.len());
        } else {
            let keep = (self.tokens.len() - self.decoded).max(CONTEXT_TOKENS);
            self.tokens.drain(..self.tokens.len().saturating_sub(keep));
            (self.decoded, self.taken) = (self.tokens.len(), 0);
        }
        Ok(())
    }
}
