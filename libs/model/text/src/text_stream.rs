//! Incremental detokenization. Text is held back while a later token may still change it, or while it may be the start
//! of a stopping word, so the pieces add up to what decoding all the tokens at once gives.

use std::sync::Arc;

use crate::reasoning::{MISTRAL_THINK_END, MISTRAL_THINK_START, Phase, ReasoningParser, THINK_END, THINK_START};
use crate::{Error, Tokenizer};

/// A character has at most four bytes, so an unfinished one lies within this many tokens.
const CHARACTER_TOKENS: usize = 4;

pub struct TextStream {
    tokenizer: Arc<Tokenizer>,
    stopping_words: Arc<[String]>,
    /// Whether any text came before. Decoders treat the leading space of a text's first token differently.
    follows_text: bool,
    /// The tokens whose text is not yet certain.
    pending: Vec<u32>,
    /// How many bytes of the text of `pending` were already passed on, since they were whole characters.
    taken: usize,
    /// The bytes of the byte-fallback tokens that end `pending`. If any part of such a run is invalid UTF-8, the
    /// decoder replaces all of it, so its text is uncertain until the run ends.
    byte_run: Vec<u8>,
    parser: ReasoningParser,
    /// `<think>` and `</think>`, where they are special tokens, which decoding would otherwise skip.
    special_tags: Vec<(u32, &'static str)>,
    /// The end of the answer, while it may be the start of a stopping word.
    held: String,
    stopped: bool,
}

impl TextStream {
    pub fn new(tokenizer: Arc<Tokenizer>, prompt: &[u32], stopping_words: Arc<[String]>) -> Self {
        Self {
            follows_text: prompt.iter().rev().any(|&token| tokenizer.is_text(token)),
            tokenizer,
            stopping_words,
            pending: Vec::new(),
            taken: 0,
            byte_run: Vec::new(),
            parser: ReasoningParser::none(),
            special_tags: Vec::new(),
            held: String::new(),
            stopped: false,
        }
    }

    /// Separates the reasoning from the reply, so that only the answer is returned and searched for stopping words.
    pub fn with_thoughts(self, is_opened_by_input: bool) -> Self {
        let special = |(spelling, tag)| Some((self.tokenizer.special_token(spelling)?, tag));
        let spellings = [THINK_START, THINK_END, MISTRAL_THINK_START, MISTRAL_THINK_END].into_iter();
        let special_tags = spellings.zip([THINK_START, THINK_END].into_iter().cycle()).filter_map(special).collect();
        Self { parser: ReasoningParser::new(is_opened_by_input), special_tags, ..self }
    }

    pub fn phase(&self) -> Phase {
        self.parser.phase()
    }

    /// The thoughts that have become certain since the last call.
    pub fn take_thoughts(&mut self) -> String {
        std::mem::take(&mut self.parser.thoughts)
    }

    /// Adds a token, and returns the text that can no longer change.
    pub fn push(&mut self, token: u32) -> Result<String, Error> {
        if self.tokenizer.is_text(token) {
            self.decode(token)?;
        } else if let Some(&(_, tag)) = self.special_tags.iter().find(|(id, _)| *id == token)
            && self.phase() == if tag == THINK_END { Phase::Thought } else { Phase::Opening }
        {
            if !self.byte_run.is_empty() {
                self.take_pending()?;
            }
            self.parser.push(tag, &mut self.held);
        }
        if let Some(stop) = self.first_stop(&self.held) {
            self.stopped = true;
            self.held.truncate(stop);
            return Ok(std::mem::take(&mut self.held));
        }
        let may_begin_a_stop = |at: &usize| self.stopping_words.iter().any(|word| word.starts_with(&self.held[*at..]));
        let certain = self.held.char_indices().map(|(at, _)| at).find(may_begin_a_stop).unwrap_or(self.held.len());
        Ok(self.held.drain(..certain).collect())
    }

    /// Whether a stopping word has come.
    pub fn stopped(&self) -> bool {
        self.stopped
    }

    /// Ends the stream, and returns the text that was held back. An unfinished last character is dropped.
    pub fn flush(&mut self) -> String {
        if !self.stopped && !self.byte_run.is_empty() {
            if let Err(error) = str::from_utf8(&self.byte_run)
                && error.error_len().is_none()
            {
                self.pending.truncate(self.pending.len() - (self.byte_run.len() - error.valid_up_to()));
            }
            // A decoder that knows byte fallback cannot fail on bytes.
            _ = self.take_pending();
        }
        self.parser.flush(&mut self.held);
        // The white space that the reasoning parser held back has not been searched for stopping words yet.
        if let Some(stop) = self.first_stop(&self.held) {
            self.stopped = true;
            self.held.truncate(stop);
        }
        std::mem::take(&mut self.held)
    }

    fn first_stop(&self, text: &str) -> Option<usize> {
        self.stopping_words.iter().filter_map(|word| text.find(word.as_str())).min()
    }

    fn decode(&mut self, token: u32) -> Result<(), Error> {
        self.pending.push(token);
        let Some(byte) = self.tokenizer.fallback_byte(token) else { return self.take_pending() };
        self.byte_run.push(byte);
        // A stopping word makes this the last token, so the run ends here.
        let stops = |run: &str| self.first_stop(&[self.held.as_str(), run].concat()).is_some();
        if str::from_utf8(&self.byte_run).is_ok_and(stops) { self.take_pending() } else { Ok(()) }
    }

    fn take_pending(&mut self) -> Result<(), Error> {
        let text = self.tokenizer.decode_continuation(&self.pending, self.follows_text)?;
        let whole = text.strip_suffix(char::REPLACEMENT_CHARACTER).filter(|_| self.tokenizer.is_byte_level());
        self.parser.push(whole.unwrap_or(&text).get(self.taken..).unwrap_or_default(), &mut self.held);
        self.byte_run.clear();
        (self.follows_text, self.taken) = (true, 0);
        let kept = if whole.is_some() { CHARACTER_TOKENS } else { 0 };
        self.pending.drain(..self.pending.len().saturating_sub(kept));
        if whole.is_some() {
            let tail = self.tokenizer.decode_continuation(&self.pending, true)?;
            self.taken = tail.strip_suffix(char::REPLACEMENT_CHARACTER).unwrap_or(&tail).len();
        }
        Ok(())
    }
}
