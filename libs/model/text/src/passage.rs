//! The tokens that a reward model or classifier reads in one pass.

use crate::Error;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Passage {
    /// There is always at least one token.
    pub tokens: Vec<u32>,
    /// For an encoder, which of the two texts each token belongs to. For a trained scorer, its [`Segment`]. For a
    /// decision model, 1 where its head reads the token's state.
    pub segments: Vec<u32>,
}

impl Passage {
    /// The longest passage, even for a model with a longer context. This bounds the memory that scoring needs.
    pub const MAX_TOKENS: usize = 2048;

    pub(crate) fn causal(tokens: Vec<u32>) -> Result<Self, Error> {
        if tokens.is_empty() { Err(Error::Empty) } else { Ok(Self { tokens, segments: Vec::new() }) }
    }

    pub(crate) fn extend(&mut self, tokens: &[u32], segment: Segment) {
        self.tokens.extend(tokens);
        self.segments.resize(self.tokens.len(), segment as u32);
    }
}

/// The values of a transcript's [`Passage::segments`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Segment {
    /// Tokens that the backbone reads, but whose hidden states are not pooled.
    Context,
    Message,
    Reply,
    Closing,
}
