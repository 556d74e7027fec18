//! What a reward model or classifier reads: one text, or a pair such as a conversation and a reply.

use std::path::Path;

use tokenizers::{Encoding, PostProcessor, Token};

use crate::files::Files;
use crate::tokenizer::id_count;
use crate::{Error, MAX_BYTES_PER_TOKEN, Tokenizer, Turn, input};

/// How much of a conversation a reward model reads.
const CONTEXT_TOKENS: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Passage {
    /// Never empty.
    pub tokens: Vec<u32>,
    /// Which of the two texts each token belongs to. Only an encoder has them.
    pub segments: Vec<u32>,
}

impl Passage {
    /// A model with a longer context reads only this many, which bounds the memory that it needs.
    pub const MAX_TOKENS: usize = 2048;

    fn causal(tokens: Vec<u32>) -> Result<Self, Error> {
        if tokens.is_empty() { Err(Error::Empty) } else { Ok(Self { tokens, segments: Vec::new() }) }
    }
}

pub struct PassageTokenizer {
    reader: Reader,
    gives_segments: bool,
    max_tokens: usize,
    /// Tokens of the two texts together.
    room: usize,
}

enum Reader {
    Encoder(Box<tokenizers::Tokenizer>),
    Decoder(Box<Tokenizer>),
}

/// A tokenized text, to stand first in any number of passages.
pub struct Text {
    tokens: Vec<u32>,
    /// Whether it had too many bytes to be tokenized whole.
    cut: bool,
}

impl PassageTokenizer {
    /// `context` is the most that the model reads.
    pub fn load(folder: &Path, context: usize, causal: bool) -> Result<Self, Error> {
        let files = Files::read(folder)?;
        let (reader, framing) = if causal {
            let tokenizer = Tokenizer::load(folder)?;
            let framing = tokenizer.frame(&[]).len();
            (Reader::Decoder(Box::new(tokenizer)), framing)
        } else {
            let mut tokenizer = files.tokenizer()?;
            // A `[SEP]` in someone's message is text.
            tokenizer.set_encode_special_tokens(true);
            let framing = tokenizer.get_post_processor().map_or(0, |processor| processor.added_tokens(true));
            (Reader::Encoder(Box::new(tokenizer)), framing)
        };
        let max_tokens = context.min(Passage::MAX_TOKENS);
        if (framing == 0 && !causal) || framing + 2 > max_tokens {
            let problem = "it cannot frame a pair of texts for this model".into();
            return Err(Error::File { file: "tokenizer.json", problem });
        }
        Ok(Self { reader, gives_segments: files.gives_segments(), max_tokens, room: max_tokens - framing })
    }

    pub fn max_tokens(&self) -> usize {
        self.max_tokens
    }

    /// One more than the highest token id.
    pub fn size(&self) -> usize {
        match &self.reader {
            Reader::Encoder(tokenizer) => id_count(tokenizer),
            Reader::Decoder(tokenizer) => tokenizer.size(),
        }
    }

    /// The last 256 tokens of the conversation, followed by each candidate. A decoder with a chat template reads
    /// them through it; any other model reads `sender: message` lines.
    pub fn replies(&self, turns: &[Turn], candidates: &[String]) -> Result<Vec<Passage>, Error> {
        let context_tokens = CONTEXT_TOKENS.min(self.room * 3 / 4);
        if let Reader::Decoder(tokenizer) = &self.reader
            && tokenizer.has_chat_template()
        {
            let replies = input::with_replies(tokenizer, turns, context_tokens, candidates, self.max_tokens)?;
            return replies.into_iter().map(Passage::causal).collect();
        }
        let lines: Vec<_> = turns.iter().map(|turn| format!("{}: {}", turn.sender, turn.message)).collect();
        let text = lines.join("\n");
        let tail = &text[text.ceil_char_boundary(text.len().saturating_sub(CONTEXT_TOKENS * MAX_BYTES_PER_TOKEN))..];
        let tokens = self.tokenize(tail)?;
        let context = &tokens[tokens.len().saturating_sub(context_tokens)..];
        let passage =
            |candidate: &String| self.frame(context, Some(&self.second(candidate, self.room - context.len())?.tokens));
        candidates.iter().map(passage).collect()
    }

    /// As much of the start of `text` as the model can read.
    pub fn text(&self, text: &str) -> Result<Text, Error> {
        // A passage with one text has less framing than `room` allows for.
        self.start_of(text, self.max_tokens)
    }

    /// `first`, with `second` after it if there is one, and whether the first had to lose its end. The second may
    /// take up to half of the room from it, and is refused if that is not enough.
    pub fn passage(&self, first: &Text, second: Option<&str>) -> Result<(Passage, bool), Error> {
        let most = self.room.saturating_sub(first.tokens.len()).max(self.room / 2);
        let second = second.map(|second| self.second(second, most)).transpose()?;
        if second.as_ref().is_some_and(|second| second.cut) {
            return Err(Error::TooLong(most));
        }
        let room = match (&second, &self.reader) {
            (None, Reader::Encoder(tokenizer)) => {
                self.max_tokens - tokenizer.get_post_processor().map_or(0, |processor| processor.added_tokens(false))
            }
            _ => self.room - second.as_ref().map_or(0, |second| second.tokens.len()),
        };
        let cut = first.cut || first.tokens.len() > room;
        let first = &first.tokens[..first.tokens.len().min(room)];
        Ok((self.frame(first, second.as_ref().map(|second| second.tokens.as_slice()))?, cut))
    }

    /// For a decoder, a newline parts the two texts.
    fn second(&self, text: &str, most: usize) -> Result<Text, Error> {
        match self.reader {
            Reader::Encoder(_) => self.start_of(text, most),
            Reader::Decoder(_) => self.start_of(&format!("\n{text}"), most),
        }
    }

    fn start_of(&self, text: &str, most: usize) -> Result<Text, Error> {
        let head = &text[..text.floor_char_boundary(most * MAX_BYTES_PER_TOKEN)];
        let mut tokens = self.tokenize(head)?;
        let cut = head.len() < text.len() || tokens.len() > most;
        tokens.truncate(most);
        Ok(Text { tokens, cut })
    }

    fn tokenize(&self, text: &str) -> Result<Vec<u32>, Error> {
        match &self.reader {
            Reader::Encoder(tokenizer) => Ok(tokenizer.encode_fast(text, false)?.get_ids().to_vec()),
            Reader::Decoder(tokenizer) => tokenizer.encode_bare(&tokenizer.guard(text)),
        }
    }

    fn frame(&self, first: &[u32], second: Option<&[u32]>) -> Result<Passage, Error> {
        let tokenizer = match &self.reader {
            Reader::Encoder(tokenizer) => tokenizer,
            Reader::Decoder(tokenizer) => {
                return Passage::causal(tokenizer.frame(&[first, second.unwrap_or_default()].concat()));
            }
        };
        let encoding = |ids: &[u32], segment| {
            Encoding::from_tokens(ids.iter().map(|&id| Token::new(id, String::new(), (0, 0))).collect(), segment)
        };
        let framed = tokenizer.post_process(encoding(first, 0), second.map(|second| encoding(second, 1)), true)?;
        let segments = if self.gives_segments { framed.get_type_ids().to_vec() } else { vec![0; framed.len()] };
        Ok(Passage { tokens: framed.get_ids().to_vec(), segments })
    }
}
