//! The bookkeeping of what sequences keep on the device: blocks of keys and values, and recurrent states. It touches no
//! tensor. Its effects reach the device as the tables, copies and runs of a [`Batch`].

mod blocks;
mod resume;
mod shape;
mod states;

use std::ops::Range;

pub use self::blocks::Lifetime;
use self::blocks::{BlockPool, Prefix};
pub use self::resume::Prompt;
pub use self::shape::{CacheShape, blocks_for_any_prompt, blocks_needed, states_needed};
use self::states::StatePool;
use crate::{AdapterId, BLOCK_TOKENS, Batch, BlockCopy, BlockId, StateId, StateRun};

/// What one prompt or candidate holds.
#[derive(Clone, Default)]
pub struct Sequence {
    /// How many of its tokens are in the cache, or will be after the current step.
    pub computed: usize,
    /// The full table, and then the windowed ones. There are none if the sequence holds nothing.
    tables: Vec<Vec<BlockId>>,
    /// The windowed tables hold no block before this index. Their earlier entries are stale.
    window_start: usize,
    state: Option<StateId>,
    adapter: Option<AdapterId>,
    /// The id of its tokens, as far as they are in the prefix cache.
    prefix: Prefix,
}

impl Sequence {
    pub fn is_empty(&self) -> bool {
        self.tables.is_empty()
    }

    fn held_blocks(&self) -> impl DoubleEndedIterator<Item = &[BlockId]> {
        self.tables.iter().enumerate().map(|(index, table)| &table[if index == 0 { 0 } else { self.window_start }..])
    }

    /// The block that the next token goes to, if it is partly filled.
    fn open_block(&self) -> Option<usize> {
        (!self.computed.is_multiple_of(BLOCK_TOKENS)).then_some(self.computed / BLOCK_TOKENS)
    }

    /// The blocks that its tables lack for `length` tokens.
    pub fn blocks_to_reach(&self, length: usize) -> usize {
        self.tables.iter().map(|table| length.div_ceil(BLOCK_TOKENS).saturating_sub(table.len())).sum()
    }
}

pub struct CacheManager {
    pub shape: CacheShape,
    blocks: BlockPool,
    states: StatePool,
    /// What the current step reads, but no sequence holds any more. It is released when the step ends.
    lent_blocks: Vec<BlockId>,
    lent_states: Vec<StateId>,
}

impl CacheManager {
    pub fn new(shape: CacheShape) -> Self {
        let (blocks, states) = (BlockPool::new(shape.blocks), StatePool::new(shape.states));
        Self { shape, blocks, states, lent_blocks: Vec::new(), lent_states: Vec::new() }
    }

    pub fn has_states(&self) -> bool {
        self.shape.states > 0
    }

    pub fn available_blocks(&self) -> usize {
        self.blocks.available()
    }

    pub fn blocks_in_use(&self) -> usize {
        self.blocks.in_use()
    }

    #[cfg(test)]
    pub fn states_in_use(&self) -> usize {
        self.states.in_use()
    }

    /// Returns a sequence that shares all that `sequence` holds.
    pub fn fork(&mut self, sequence: &Sequence) -> Sequence {
        sequence.held_blocks().for_each(|blocks| self.blocks.hold(blocks));
        sequence.state.into_iter().for_each(|state| self.states.hold(state));
        sequence.clone()
    }

    pub fn release(&mut self, sequence: &mut Sequence) {
        let sequence = std::mem::take(sequence);
        // A windowed block is of no use without its full one, so the full table is released last and evicted last.
        sequence.held_blocks().rev().for_each(|blocks| self.blocks.release(blocks));
        sequence.state.into_iter().for_each(|state| self.states.release(state));
    }

    /// Releases the blocks that have left the window of the sequence's next token.
    pub fn slide_window(&mut self, sequence: &mut Sequence) {
        let start = self.window_start(sequence.computed);
        for table in sequence.tables.iter().skip(1) {
            self.blocks.release(&table[sequence.window_start..start]);
        }
        sequence.window_start = start;
    }

    pub fn end_step(&mut self) {
        self.blocks.release(&std::mem::take(&mut self.lent_blocks));
        self.lent_states.drain(..).for_each(|state| self.states.release(state));
    }

    /// How many blocks these forks of one prompt take in [`Self::copy_on_write`].
    pub fn copies_needed<'a>(&self, forks: impl Iterator<Item = &'a Sequence> + Clone) -> usize {
        let in_table = |table: usize| {
            let shares = |fork: &&Sequence| fork.open_block().is_some_and(|at| self.is_shared(fork.tables[table][at]));
            // The last fork to write to a shared block is by then its only holder, and needs no copy.
            forks.clone().filter(shares).count().saturating_sub(1)
        };
        (0..=self.shape.windowed_tables()).map(in_table).sum()
    }

    /// Gives a fork its own copy of a partly filled block that it shares.
    pub fn copy_on_write(&mut self, fork: &mut Sequence, batch: &mut Batch) {
        let Some(at) = fork.open_block() else { return };
        for (table, kv) in fork.tables.iter_mut().zip(batch.all_kv()) {
            if self.is_shared(table[at]) {
                let shared = std::mem::replace(&mut table[at], self.blocks.allocate());
                self.blocks.release(&[shared]);
                kv.copies.push(BlockCopy { from: shared, to: table[at], tokens: fork.computed % BLOCK_TOKENS });
            }
        }
    }

    /// Adds a sequence's next tokens to the batch, and returns the row of the first. The caller must have checked that
    /// the [blocks](Sequence::blocks_to_reach) are available.
    pub fn extend(&mut self, sequence: &mut Sequence, tokens: &[u32], batch: &mut Batch) -> usize {
        let positions = sequence.computed..sequence.computed + tokens.len();
        let length = positions.end.div_ceil(BLOCK_TOKENS);
        sequence.tables.iter_mut().for_each(|table| self.grow(table, length));
        let first_row = batch.push(tokens, positions.start, &sequence.tables[0][..length]);
        for (table, kv) in sequence.tables[1..].iter().zip(&mut batch.windowed_kv) {
            kv.push(positions.clone(), &table[..length]);
        }
        sequence.adapter.into_iter().for_each(|adapter| batch.adapt(first_row, adapter));
        if self.has_states() {
            self.advance_state(sequence, first_row..batch.tokens.len(), batch);
        }
        sequence.computed = positions.end;
        first_row
    }

    /// Whether the sequence's next tokens would leave its state behind, and so take one more slot.
    pub fn must_copy_state(&self, sequence: &Sequence) -> bool {
        sequence.state.is_some_and(|state| !self.states.is_exclusive(state))
    }

    /// Keeps the state as it is after `tokens`, which must be all that the sequence has computed.
    pub fn snapshot(&mut self, sequence: &Sequence, tokens: &[u32]) {
        sequence.state.into_iter().for_each(|state| self.states.keep_as_snapshot(state, sequence.adapter, tokens));
    }

    /// Puts the sequence's next block, which has the index `at`, in the prefix cache.
    pub fn remember(&mut self, sequence: &mut Sequence, at: usize, tokens: &[u32], lifetime: Lifetime) {
        let blocks = Vec::from_iter(sequence.tables.iter().map(|table| table[at]));
        sequence.prefix = self.blocks.remember(sequence.prefix, tokens, &blocks, lifetime);
    }

    fn advance_state(&mut self, sequence: &mut Sequence, rows: Range<usize>, batch: &mut Batch) {
        let from = sequence.state;
        let to = from.filter(|&state| self.states.is_exclusive(state)).unwrap_or_else(|| {
            self.lent_states.extend(from);
            self.states.allocate()
        });
        sequence.state = Some(to);
        batch.state_runs.push(StateRun { rows, from, to });
    }

    fn grow(&mut self, table: &mut Vec<BlockId>, length: usize) {
        table.resize_with(length.max(table.len()), || self.blocks.allocate());
    }

    fn is_shared(&self, block: BlockId) -> bool {
        self.blocks.holders(block) > 1
    }

    /// The first block that the token at `position` reads in a windowed table.
    fn window_start(&self, position: usize) -> usize {
        self.shape.windowed.map_or(0, |windowed| (position + 1).saturating_sub(windowed.window) / BLOCK_TOKENS)
    }
}
