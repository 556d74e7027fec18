//! A cross-encoder's input: the end of a conversation, and one candidate reply.

use std::path::Path;

use tokenizers::{PostProcessor, TruncationDirection};

use crate::tokenizer::{id_count, load_bare};
use crate::{Error, MAX_BYTES_PER_TOKEN, Turn};

const CONTEXT_TOKENS: usize = 256;

#[derive(Clone, Debug)]
pub struct Pair {
    pub tokens: Vec<u32>,
    /// Which of the two texts each token belongs to.
    pub segments: Vec<u32>,
}

pub struct PairTokenizer {
    inner: tokenizers::Tokenizer,
    /// Tokens of the two texts together.
    room: usize,
}

impl PairTokenizer {
    /// `max_tokens` is the most that the model reads.
    pub fn load(folder: &Path, max_tokens: usize) -> Result<Self, Error> {
        let mut inner = load_bare(folder)?;
        // A `[SEP]` in someone's message is text.
        inner.set_encode_special_tokens(true);
        let framing = inner.get_post_processor().map_or(0, |processor| processor.added_tokens(true));
        if framing == 0 || framing + 2 > max_tokens {
            return Err(Error::File {
                file: "tokenizer.json",
                problem: "it cannot frame a pair of texts for this model".into(),
            });
        }
        Ok(Self { inner, room: max_tokens - framing })
    }

    /// One more than the highest token id.
    pub fn size(&self) -> usize {
        id_count(&self.inner)
    }

    /// Pairs the last 256 tokens of the conversation, as `sender: message` lines, with each candidate.
    pub fn encode(&self, turns: &[Turn], candidates: &[String]) -> Result<Vec<Pair>, Error> {
        let lines: Vec<_> = turns.iter().map(|turn| format!("{}: {}", turn.sender, turn.message)).collect();
        let text = lines.join("\n");
        let tail = &text[text.ceil_char_boundary(text.len().saturating_sub(CONTEXT_TOKENS * MAX_BYTES_PER_TOKEN))..];
        let context = self.truncated(tail, CONTEXT_TOKENS.min(self.room * 3 / 4), TruncationDirection::Left)?;
        let room = self.room - context.len();
        let pair = |candidate: &String| {
            let head = &candidate[..candidate.floor_char_boundary(room * MAX_BYTES_PER_TOKEN)];
            let candidate = self.truncated(head, room, TruncationDirection::Right)?;
            let framed = self.inner.post_process(context.clone(), Some(candidate), true)?;
            Ok(Pair { tokens: framed.get_ids().to_vec(), segments: framed.get_type_ids().to_vec() })
        };
        candidates.iter().map(pair).collect()
    }

    fn truncated(&self, text: &str, tokens: usize, side: TruncationDirection) -> Result<tokenizers::Encoding, Error> {
        let mut encoding = self.inner.encode_fast(text, false)?;
        encoding.truncate(tokens, 0, side);
        encoding.take_overflowing();
        Ok(encoding)
    }
}
