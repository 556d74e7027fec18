//! The tokens of one step, from any number of sequences, as flat lists.

use std::ops::Range;

pub const BLOCK_TOKENS: usize = 16;

/// Ids from this one up are placeholders for tokens that a device is still sampling: see [`crate::DeviceSampler`].
pub const PLACEHOLDER: u32 = 1 << 31;

pub type AdapterId = u32;
pub type BlockId = u32;
/// A slot that holds one sequence's recurrent state, for every layer that has one.
pub type StateId = u32;

/// What one token attends to: the positions `first..visible` of the block table that starts at `table`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvView {
    pub table: usize,
    /// Only an encoder's local attention sets this. A decoder's sliding window belongs to its layer's parameters.
    pub first: usize,
    pub visible: usize,
}

impl KvView {
    pub fn blocks<'a>(&self, tables: &'a [BlockId]) -> &'a [BlockId] {
        &tables[self.table..][..self.visible.div_ceil(BLOCK_TOKENS)]
    }
}

/// Copies the keys and values of the first `tokens` positions from one block to another, for copy-on-write.
#[derive(Clone, Copy, Debug)]
pub struct BlockCopy {
    pub from: BlockId,
    pub to: BlockId,
    pub tokens: usize,
}

/// Where the batch's keys and values are, for the layers that share one block table.
#[derive(Clone, Debug, Default)]
pub struct KvTables {
    /// The slot mapping: each token's key and value go to block × `BLOCK_TOKENS` + offset.
    pub slots: Vec<u32>,
    /// Every sequence's block table, end to end.
    pub tables: Vec<BlockId>,
    /// These run in order after a layer's keys are stored, so a copy may read what this same batch computes.
    pub copies: Vec<BlockCopy>,
}

impl KvTables {
    fn clear(&mut self) {
        self.slots.clear();
        self.tables.clear();
        self.copies.clear();
    }

    pub(crate) fn push(&mut self, positions: Range<usize>, blocks: &[BlockId]) {
        self.tables.extend(blocks);
        let slot = |at: usize| blocks[at / BLOCK_TOKENS] * BLOCK_TOKENS as u32 + (at % BLOCK_TOKENS) as u32;
        self.slots.extend(positions.map(slot));
    }
}

/// Consecutive rows of one sequence, which take a recurrent state from one slot and leave it in another, or in the
/// same one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StateRun {
    pub rows: Range<usize>,
    /// This is `None` at the start of a sequence, where the state is zero.
    pub from: Option<StateId>,
    pub to: StateId,
}

impl StateRun {
    /// Groups runs so that each one continues from the one before it. No chain uses a slot that another writes, so
    /// chains can run in parallel.
    pub fn chains(runs: &[Self]) -> impl Iterator<Item = &[Self]> {
        runs.chunk_by(|earlier, later| later.from == Some(earlier.to))
    }
}

#[derive(Clone, Debug, Default)]
pub struct Batch {
    pub tokens: Vec<u32>,
    pub positions: Vec<u32>,
    /// A view is valid in `kv` and in each of `windowed_kv`.
    pub views: Vec<KvView>,
    pub kv: KvTables,
    /// One for each of the model's windowed tables. A table's entries from before its window are valid ids, but their
    /// blocks may hold anything.
    pub windowed_kv: Vec<KvTables>,
    /// If the model has recurrent layers, these cover every row in order.
    pub state_runs: Vec<StateRun>,
    /// The rows that go through an adapter, in rising order.
    pub adapters: Vec<(Range<usize>, AdapterId)>,
    /// The rows for which logits or hidden states are wanted.
    pub outputs: Vec<u32>,
}

impl Batch {
    /// Empties the batch, and gives it this many windowed tables.
    pub fn reset(&mut self, windowed_tables: usize) {
        self.tokens.clear();
        self.positions.clear();
        self.views.clear();
        self.state_runs.clear();
        self.adapters.clear();
        self.outputs.clear();
        self.windowed_kv.resize_with(windowed_tables, KvTables::default);
        self.all_kv().for_each(KvTables::clear);
    }

    /// The full table, and then the windowed ones.
    pub(crate) fn all_kv(&mut self) -> impl Iterator<Item = &mut KvTables> {
        [&mut self.kv].into_iter().chain(&mut self.windowed_kv)
    }

    /// Adds one sequence's tokens, from position `start` on, with a causal view for each. Returns the row of the first.
    pub fn push(&mut self, tokens: &[u32], start: usize, blocks: &[BlockId]) -> usize {
        let (first_row, table, positions) = (self.tokens.len(), self.kv.tables.len(), start..start + tokens.len());
        self.tokens.extend(tokens);
        self.positions.extend(positions.clone().map(|position| position as u32));
        self.views.extend(positions.clone().map(|position| KvView { table, first: 0, visible: position + 1 }));
        self.kv.push(positions, blocks);
        first_row
    }

    /// Sends the latest rows, from `first_row` on, through an adapter.
    pub fn adapt(&mut self, first_row: usize, adapter: AdapterId) {
        add_run(&mut self.adapters, first_row..self.tokens.len(), adapter);
    }

    /// As [`Self::adapters`], for a batch that is cut down to its outputs.
    pub(crate) fn output_adapters(&self) -> Vec<(Range<usize>, AdapterId)> {
        let mut runs = Vec::new();
        for (index, row) in self.outputs.iter().map(|&row| row as usize).enumerate() {
            let found = self.adapters.get(self.adapters.partition_point(|(rows, _)| rows.end <= row));
            if let Some(&(_, adapter)) = found.filter(|(rows, _)| rows.contains(&row)) {
                add_run(&mut runs, index..index + 1, adapter);
            }
        }
        runs
    }

    /// Turns a batch that was built by hand, with one table, into one for a model with `windowed_tables` as well. Each
    /// block becomes as many neighbours as there are tables.
    pub fn with_windowed_tables(self, windowed_tables: usize) -> Self {
        let (count, size) = (1 + windowed_tables as u32, BLOCK_TOKENS as u32);
        let table = |index: u32| {
            let own = |block: BlockId| block * count + index;
            let copy = |copy: &BlockCopy| BlockCopy { from: own(copy.from), to: own(copy.to), ..*copy };
            KvTables {
                slots: self.kv.slots.iter().map(|slot| own(slot / size) * size + slot % size).collect(),
                tables: self.kv.tables.iter().copied().map(own).collect(),
                copies: self.kv.copies.iter().map(copy).collect(),
            }
        };
        let (kv, windowed_kv) = (table(0), (1..count).map(table).collect());
        Self { kv, windowed_kv, ..self }
    }

    /// Replaces placeholders with the tokens that were sampled. A failed sample has already ended its request, so any
    /// token can stand in for it.
    pub(crate) fn resolve(&mut self, sampled: &[Option<u32>]) {
        for token in self.tokens.iter_mut().filter(|token| **token >= PLACEHOLDER) {
            *token = sampled[(*token - PLACEHOLDER) as usize].unwrap_or_default();
        }
    }

    /// Views in which each token sees `reach` positions on both sides, within what its own view covers. The batch's
    /// sequences must be whole, with positions that count from `first_position`.
    pub fn local_views(&self, first_position: usize, reach: usize) -> Vec<KvView> {
        let local = |(view, &position): (&KvView, &u32)| {
            let own = position as usize - first_position;
            KvView {
                first: own.saturating_sub(reach),
                visible: view.visible.min((own + 1).saturating_add(reach)),
                ..*view
            }
        };
        self.views.iter().zip(&self.positions).map(local).collect()
    }

    pub fn output_views(&self) -> Vec<KvView> {
        self.outputs.iter().map(|&row| self.views[row as usize]).collect()
    }
}

/// Neighbouring rows of one adapter form one run, so that a kernel reads its factors once for all of them.
fn add_run(runs: &mut Vec<(Range<usize>, AdapterId)>, rows: Range<usize>, adapter: AdapterId) {
    match runs.last_mut() {
        Some((last, same)) if *same == adapter && last.end == rows.start => last.end = rows.end,
        _ => runs.push((rows, adapter)),
    }
}
