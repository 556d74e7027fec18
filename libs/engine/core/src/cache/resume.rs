//! Starts a prompt from as far into it as the prefix cache allows.
//!
//! The full table can be cut at any token. A windowed table also needs the window before that token, which may have
//! been evicted, and a recurrent state needs a snapshot of exactly that token.

use super::blocks::{CachedBlock, Prefix};
use super::{CacheManager, Sequence};
use crate::{AdapterId, BLOCK_TOKENS, Batch, BlockCopy, BlockId, StateId};

/// Tokens, and the adapter that they are computed with.
#[derive(Clone, Copy)]
pub struct Prompt<'a> {
    pub tokens: &'a [u32],
    pub adapter: Option<AdapterId>,
}

/// A prompt that was admitted.
pub struct Resumed {
    pub sequence: Sequence,
    /// How many of its tokens an earlier prompt also had. It may be more than the sequence could skip.
    pub seen_before: usize,
}

/// A position that a prompt can start from.
struct ResumePoint {
    position: usize,
    snapshot: Option<StateId>,
    /// For each table, the blocks before the position that it needs. The last may be only partly the same.
    blocks: Vec<Vec<BlockId>>,
}

impl CacheManager {
    /// Allocates the whole prompt's full table, and its windowed tables for a first step of `step_tokens`. Returns `None`
    /// if that would leave fewer than `spare_blocks`, or if the best snapshot is still being computed by `batch`.
    ///
    /// Cached tokens produce no logits, so at most the first `skippable` are taken from the cache.
    pub fn admit(
        &mut self,
        Prompt { tokens: prompt, adapter }: Prompt<'_>,
        skippable: usize,
        step_tokens: usize,
        spare_blocks: usize,
        batch: &mut Batch,
    ) -> Option<Resumed> {
        let mut cached = self.blocks.find(Prefix::start_of(adapter), &prompt[..skippable]);
        let whole = cached.len() * BLOCK_TOKENS;
        // At least one token is left to compute, so a copy never sits in an empty batch, which would not run.
        let rest = prompt.get(whole..skippable.min(prompt.len() - 1)).unwrap_or_default();
        let part = self.blocks.find_part(prefix_of(adapter, &cached), rest);
        let seen_before = whole + part.map_or(0, |(_, tokens)| tokens);
        cached.extend(part.map(|(block, _)| block));

        let lengths = |point: &ResumePoint| {
            [prompt.len(), prompt.len().min(point.position + step_tokens)].map(|tokens| tokens.div_ceil(BLOCK_TOKENS))
        };
        let fits = |point: &ResumePoint| {
            let idle = point.blocks.iter().flatten().filter(|&&block| self.blocks.holders(block) == 0).count();
            let [full, windowed] = lengths(point).map(|length| length - point.position / BLOCK_TOKENS);
            idle + full + windowed * self.shape.windowed_tables() + spare_blocks <= self.blocks.available()
        };
        // Starting within a block holds that block beside its copy, and there may be room only for the copy.
        let seen = Prompt { tokens: &prompt[..seen_before], adapter };
        let points = [1, BLOCK_TOKENS].into_iter().map(|unit| self.resume_point(seen, &cached, unit));
        let point = points.into_iter().find(fits)?;
        if batch.state_runs.iter().any(|run| Some(run.to) == point.snapshot) {
            return None;
        }
        Some(Resumed { sequence: self.start(adapter, &point, &cached, lengths(&point), batch), seen_before })
    }

    /// Returns the furthest point within `tokens` whose position is a multiple of `unit`.
    fn resume_point(&self, Prompt { tokens, adapter }: Prompt<'_>, cached: &[CachedBlock], unit: usize) -> ResumePoint {
        let mut options =
            Vec::from_iter(self.states.snapshots_of(adapter, tokens).map(|(length, id)| (length, Some(id))));
        if !self.has_states() {
            options.extend((0..tokens.len()).step_by(BLOCK_TOKENS).chain([tokens.len()]).map(|at| (at, None)));
        }
        options.push((0, None));
        options.sort_unstable();
        let point = |(position, snapshot): (usize, Option<StateId>)| {
            let needed = &cached[..position.div_ceil(BLOCK_TOKENS)];
            let in_window = |table| -> Option<Vec<_>> {
                let window = &needed[self.window_start(position)..];
                window.iter().map(|&block| self.blocks.find_windowed(block, table)).collect()
            };
            let mut blocks = (0..self.shape.windowed_tables()).map(in_window).collect::<Option<Vec<_>>>()?;
            blocks.insert(0, needed.iter().map(|block| block.id).collect());
            Some(ResumePoint { position, snapshot, blocks })
        };
        let mut furthest_first = options.into_iter().rev().filter(|(position, _)| position.is_multiple_of(unit));
        furthest_first.find_map(point).expect("position 0 needs nothing")
    }

    /// `lengths` has the blocks of the full table, and of each windowed one.
    fn start(
        &mut self,
        adapter: Option<AdapterId>,
        point: &ResumePoint,
        cached: &[CachedBlock],
        lengths: [usize; 2],
        batch: &mut Batch,
    ) -> Sequence {
        let (whole, tokens) = (point.position / BLOCK_TOKENS, point.position % BLOCK_TOKENS);
        let window_start = self.window_start(point.position);
        // Everything is held before anything is allocated, or an allocation could evict it.
        point.blocks.iter().for_each(|blocks| self.blocks.hold(blocks));
        point.snapshot.into_iter().for_each(|state| self.states.hold(state));

        let mut tables = Vec::new();
        for (index, (blocks, kv)) in point.blocks.iter().zip(batch.all_kv()).enumerate() {
            let stale = if index == 0 { &[] } else { &point.blocks[0][..window_start] };
            let mut table = [stale, blocks.as_slice()].concat();
            let part = (tokens > 0).then(|| table.pop()).flatten();
            self.grow(&mut table, lengths[index.min(1)]);
            kv.copies.extend(part.map(|from| BlockCopy { from, to: table[whole], tokens }));
            self.lent_blocks.extend(part);
            tables.push(table);
        }
        let prefix = prefix_of(adapter, &cached[..whole]);
        Sequence { computed: point.position, tables, window_start, state: point.snapshot, adapter, prefix }
    }
}

fn prefix_of(adapter: Option<AdapterId>, blocks: &[CachedBlock]) -> Prefix {
    blocks.last().map_or(Prefix::start_of(adapter), |block| block.prefix)
}
