//! The size of a model's cache, and how much of it a request can come to hold.

use gauntlet_checkpoint::WindowedTables;

use crate::BLOCK_TOKENS;

#[derive(Clone, Copy, Debug, Default)]
pub struct CacheShape {
    /// The blocks of keys and values, which all the block tables share.
    pub blocks: usize,
    pub windowed: Option<WindowedTables>,
    /// The slots for recurrent states. It is 0 if the model has no recurrent layer.
    pub states: usize,
}

impl CacheShape {
    /// The cache of a model that has only full attention.
    pub fn of_blocks(blocks: usize) -> Self {
        Self { blocks, ..Self::default() }
    }

    pub fn windowed_tables(&self) -> usize {
        self.windowed.map_or(0, |windowed| windowed.count)
    }

    /// As [`blocks_needed`], summed over all the tables.
    pub fn blocks_needed(&self, prompt: usize, candidates: usize, max_tokens: usize, step_tokens: usize) -> usize {
        let in_windows = self.windowed.map_or(0, |WindowedTables { count, window }| {
            // A step reads the window before its first token, and either end may lie within a block.
            count * blocks_within((window + step_tokens) / BLOCK_TOKENS + 2, prompt, candidates, max_tokens)
        });
        blocks_needed(prompt, candidates, max_tokens) + in_windows
    }
}

/// The most blocks that a request can come to hold in one full table. The last token of a candidate is never computed.
pub fn blocks_needed(prompt: usize, candidates: usize, max_tokens: usize) -> usize {
    blocks_within(usize::MAX, prompt, candidates, max_tokens)
}

/// Enough blocks for any prompt up to `longest`. The worst case ends one token short of a full block, because each
/// candidate then has the most to copy.
pub fn blocks_for_any_prompt(longest: usize, candidates: usize, max_tokens: usize) -> usize {
    blocks_needed(longest | (BLOCK_TOKENS - 1), candidates, max_tokens)
}

/// Each candidate has a state of its own. The one more is the state that they start from.
pub fn states_needed(candidates: usize) -> usize {
    candidates + 1
}

/// `span` is the most blocks that one sequence holds at a time.
fn blocks_within(span: usize, prompt: usize, candidates: usize, max_tokens: usize) -> usize {
    match max_tokens {
        0 | 1 => prompt.div_ceil(BLOCK_TOKENS).min(span),
        _ => {
            let own = (prompt % BLOCK_TOKENS + max_tokens - 1).div_ceil(BLOCK_TOKENS);
            (prompt / BLOCK_TOKENS).min(span) + candidates * own.min(span)
        }
    }
}
