//! Attention for one shared-prefix group and one key-value head.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use gauntlet_checkpoint::AttentionParams;
use gauntlet_engine::{BlockId, KvView};

use super::block_run::{BlockRun, SpanWeights};
use super::cache::Side;
use super::number::{Number, StoredSums};
use super::softmax::{SPAN, Scores, Softmax, VisibleRange, blocks_of};
use super::{SharedPrefixGroup, Vector};
use crate::Rows;
use crate::buffer::AlignedBuffer;
use crate::elementwise::sum_of_squares;
use crate::pool::Disjoint;
use crate::simd::{LANES, Simd};

/// A row is one query head of one token.
pub struct AttentionTask<'a> {
    pub prefix_group: &'a SharedPrefixGroup,
    pub attention: AttentionParams,
    pub views: &'a [KvView],
    pub tables: &'a [BlockId],
    pub kv_head: usize,
    pub heads_per_kv: usize,
    pub head_dim: usize,
    pub width: usize,
    pub qkv: &'a Rows,
    pub out: &'a Disjoint<'a, f32>,
}

#[derive(Default)]
pub struct Scratch {
    /// These three hold one vector for each row for the first square, then for the second, and so on.
    queries: AlignedBuffer<u8>,
    sums: AlignedBuffer<StoredSums>,
    mixed: AlignedBuffer<Vector>,
    /// These three hold one item for each row.
    softmaxes: AlignedBuffer<Softmax>,
    scores: AlignedBuffer<Scores>,
    weights: AlignedBuffer<u8>,
    /// These two hold one item for each token, except that tokens which see the same values share their scales.
    value_scales: AlignedBuffer<Scores>,
    seen: Vec<VisibleRange>,
}

impl AttentionTask<'_> {
    #[inline(always)]
    fn rows(&self) -> usize {
        self.views.len() * self.heads_per_kv
    }

    /// Returns a row's token, and the column at which the row's head starts.
    #[inline(always)]
    fn place(&self, row: usize) -> (usize, usize) {
        (
            self.prefix_group.tokens.start + row / self.heads_per_kv,
            (self.kv_head * self.heads_per_kv + row % self.heads_per_kv) * self.head_dim,
        )
    }

    /// The positions that a token attends to.
    #[inline(always)]
    fn seen(&self, view: &KvView) -> Range<usize> {
        self.attention.window.map_or(0, |window| view.visible.saturating_sub(window)).max(view.first)..view.visible
    }

    /// Run 0 is the shared prefix, and run i + 1 is the tail of token i.
    #[inline(always)]
    fn block_run(&self, index: usize, within: &Range<usize>) -> Option<BlockRun<'_>> {
        let table = self.views[index.saturating_sub(1)].blocks(self.tables);
        let (rows, blocks) = match index {
            0 => (0..self.rows(), 0..self.prefix_group.shared_blocks),
            _ => (
                (index - 1) * self.heads_per_kv..index * self.heads_per_kv,
                self.prefix_group.shared_blocks..table.len(),
            ),
        };
        let (start, end, first) =
            (blocks.start.max(within.start), blocks.end.min(within.end), within.start / SPAN * SPAN);
        (start < end).then(|| BlockRun {
            rows,
            all_rows: self.rows(),
            squares: self.head_dim.div_ceil(LANES),
            table: &table[first..],
            blocks: start - first..end - first,
        })
    }

    #[inline(always)]
    pub fn run<S: Simd, N: Number>(&self, simd: S, [keys, values]: &[Side<'_, N>; 2], scratch: &mut Scratch) {
        let (rows, vectors) = (self.rows(), self.rows() * self.head_dim.div_ceil(LANES));
        let queries = cast_slice_mut(scratch.queries.take(vectors * size_of::<[N; LANES]>()));
        let weights = cast_slice_mut(scratch.weights.take(rows * size_of::<SpanWeights<N>>()));
        let (sums, mixed) = (scratch.sums.take(vectors), scratch.mixed.take(vectors));
        let (softmaxes, scores) = (scratch.softmaxes.take(rows), scratch.scores.take(rows));
        self.read_queries(simd, queries, softmaxes);
        sums.fill([0; LANES]);
        mixed.fill([0.0; LANES]);

        let each = self.views.iter().map(|view| blocks_of(&self.seen(view)));
        let blocks = each.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default();
        for first in (blocks.start / SPAN * SPAN..blocks.end).step_by(SPAN) {
            let span = first.max(blocks.start)..first + SPAN;
            let is_shared = span.end <= self.prefix_group.shared_blocks;
            let block_runs = if is_shared { 1 } else { 1 + self.views.len() };
            for index in 0..block_runs {
                if let Some(block_run) = self.block_run(index, &span) {
                    block_run.score(simd, queries, [keys, values], scores);
                }
            }
            scratch.seen.clear();
            scratch.seen.extend(self.views.iter().map(|view| VisibleRange::new(self.seen(view), first)));
            let is_alike = is_shared && scratch.seen.iter().all(VisibleRange::is_whole);
            let value_scales = scratch.value_scales.take(if is_alike { 1 } else { self.views.len() });
            for ((scales, view), seen) in value_scales.iter_mut().zip(self.views).zip(&scratch.seen) {
                if !seen.blocks.is_empty() {
                    seen.gather(simd, &view.blocks(self.tables)[first..], values.scales, scales);
                }
            }
            self.weigh(simd, &scratch.seen, value_scales, softmaxes, scores, weights);
            for index in 0..block_runs {
                if let Some(block_run) = self.block_run(index, &span) {
                    block_run.mix(simd, weights, [keys, values], sums);
                }
            }
            for (mixed, sums) in mixed.chunks_exact_mut(rows).zip(sums.chunks_exact_mut(rows)) {
                for ((mixed, sums), softmax) in mixed.iter_mut().zip(sums).zip(&*softmaxes) {
                    let latest = N::to_floats(simd, N::resume(simd, sums));
                    (*mixed, *sums) = (simd.to_array(softmax.merge(simd, simd.load(mixed), latest)), [0; LANES]);
                }
            }
        }
        self.write(simd, mixed, softmaxes);
    }

    #[inline(always)]
    fn read_queries<S: Simd, N: Number>(&self, simd: S, queries: &mut [[N; LANES]], softmaxes: &mut [Softmax]) {
        for (row, softmax) in softmaxes.iter_mut().enumerate() {
            let (token, column) = self.place(row);
            let query = &self.qkv.row(token)[column..][..self.head_dim];
            let scale = N::scale(sum_of_squares(simd, query).sqrt());
            for (square, query) in query.chunks(LANES).enumerate() {
                // This group's outputs and the next group's queries may be in another core's cache, so both are
                // prefetched.
                simd.prefetch(self.out.address(token * self.width + column + square * LANES));
                simd.prefetch(query.as_ptr().wrapping_add(self.views.len() * self.qkv.width()).cast());
                queries[square * self.rows() + row] = N::from_floats(simd, simd.read(query), 1.0 / scale);
            }
            *softmax = Softmax::new(scale * self.attention.scale);
        }
    }

    #[inline(always)]
    fn weigh<S: Simd, N: Number>(
        &self,
        simd: S,
        seen: &[VisibleRange],
        value_scales: &[Scores],
        softmaxes: &mut [Softmax],
        scores: &mut [Scores],
        weights: &mut [SpanWeights<N>],
    ) {
        let (cap, rows_of) =
            (self.attention.cap, |token: usize| token * self.heads_per_kv..(token + 1) * self.heads_per_kv);
        let tokens = seen.iter().enumerate().filter(|(_, seen)| !seen.blocks.is_empty());
        for (token, seen) in seen.iter().enumerate() {
            for row in rows_of(token) {
                weights[row][..seen.blocks.start].fill([N::zeroed(); LANES]);
                if seen.blocks.is_empty() {
                    softmaxes[row].skip();
                } else {
                    softmaxes[row].find_peak(simd, seen, cap, &mut scores[row]);
                }
            }
        }
        for (token, VisibleRange { blocks, .. }) in tokens.clone() {
            let scales = &value_scales[token.min(value_scales.len() - 1)][blocks.clone()];
            for row in rows_of(token) {
                softmaxes[row].weigh::<S, N>(simd, cap.is_some(), &mut scores[row][blocks.clone()], scales);
            }
        }
        for (token, VisibleRange { blocks, .. }) in tokens {
            for row in rows_of(token) {
                softmaxes[row].round(simd, &scores[row][blocks.clone()], &mut weights[row][blocks.clone()]);
            }
        }
    }

    #[inline(always)]
    fn write<S: Simd>(&self, simd: S, mixed: &[Vector], softmaxes: &[Softmax]) {
        for (row, softmax) in softmaxes.iter().enumerate() {
            let ((token, column), inverse) = (self.place(row), simd.splat(1.0 / softmax.total(simd)));
            let start = token * self.width + column;
            // SAFETY: no other task has both this token and this key-value head.
            #[allow(unsafe_code)]
            let out = unsafe { self.out.part(start..start + self.head_dim) };
            for (square, out) in out.chunks_mut(LANES).enumerate() {
                simd.write(simd.mul(simd.load(&mixed[square * self.rows() + row]), inverse), out);
            }
        }
    }
}
