//! Attention for one team and one key-value head.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use gauntlet_checkpoint::Attention;
use gauntlet_engine::{BlockId, View};

use super::cache::Side;
use super::number::{Number, StoredSums};
use super::softmax::{SPAN, Seen, blocks_of};
use super::{Team, Vector};
use crate::Rows;
use crate::buffer::{Buffer, CACHE_LINE};
use crate::elementwise::sum_of_squares;
use crate::float_gemm::{Square, pair};
use crate::pool::Disjoint;
use crate::simd::{LANES, Simd, tiles, with_rows};

const PREFETCH_BLOCKS: usize = 4;
/// Its buffers hold a vector for each row, for each square or block in turn. Scores alone lie row by row.
pub struct Task<'a> {
    pub team: &'a Team,
    pub attention: Attention,
    pub views: &'a [View],
    pub tables: &'a [BlockId],
    pub kv_head: usize,
    pub group: usize,
    pub head_dim: usize,
    pub width: usize,
    pub qkv: &'a Rows,
    pub out: &'a Disjoint<'a, f32>,
}

/// Rows that go through the same stretch of one block table together.
struct Stretch<'a> {
    rows: Range<usize>,
    table: &'a [BlockId],
    blocks: Range<usize>,
}

#[inline(always)]
fn overlap(a: Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}

impl Task<'_> {
    #[inline(always)]
    fn rows(&self) -> usize {
        self.views.len() * self.group
    }

    #[inline(always)]
    fn squares(&self) -> usize {
        self.head_dim.div_ceil(LANES)
    }

    /// Each row's token, and where its head starts in the row of that token.
    #[inline(always)]
    fn places(&self) -> impl Iterator<Item = (usize, usize)> {
        let heads = self.kv_head * self.group..(self.kv_head + 1) * self.group;
        self.team.tokens.clone().flat_map(move |token| heads.clone().map(move |head| (token, head * self.head_dim)))
    }

    /// The positions that a token attends to.
    #[inline(always)]
    fn seen(&self, view: &View) -> Range<usize> {
        self.attention.window.map_or(0, |window| view.visible.saturating_sub(window))..view.visible
    }

    /// Stretch 0 is the shared one, and the others are each token's tail.
    #[inline(always)]
    fn stretch(&self, index: usize, within: &Range<usize>) -> Stretch<'_> {
        let table = self.views[index.saturating_sub(1)].blocks(self.tables);
        let (rows, blocks) = match index {
            0 => (0..self.rows(), 0..self.team.shared_blocks),
            _ => ((index - 1) * self.group..index * self.group, self.team.shared_blocks..table.len()),
        };
        let blocks = overlap(blocks, within);
        Stretch { rows: if blocks.is_empty() { 0..0 } else { rows }, table, blocks }
    }

    #[inline(always)]
    pub fn run<S: Simd, N: Number>(&self, simd: S, [keys, values]: &[Side<'_, N>; 2], scratch: &mut Buffer<Vector>) {
        let (rows, squares) = (self.rows(), self.squares());
        let each = self.views.iter().map(|view| blocks_of(&self.seen(view)));
        let blocks = each.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default();
        let spans = blocks.end.div_ceil(SPAN);
        let counts = [squares, squares, squares, 1, 1, spans.div_ceil(LANES), blocks.end, blocks.end];
        let mut rest = scratch.take(counts.iter().sum::<usize>() * rows);
        let [queries, sums, mixed, scales, totals, span_scales, weights, scores] =
            counts.map(|count| rest.split_off_mut(..count * rows).unwrap_or_default());
        let span_scales = span_scales.as_flattened_mut();
        let (queries, weights): (&mut [[N; LANES]], &mut [[N; LANES]]) =
            (cast_slice_mut(queries), cast_slice_mut(weights));
        let (scales, totals, sums) = (scales.as_flattened_mut(), totals.as_flattened_mut(), cast_slice_mut(sums));

        for (row, (token, column)) in self.places().enumerate() {
            let query = &self.qkv.row(token)[column..][..self.head_dim];
            let scale = N::scale(sum_of_squares(simd, query).sqrt());
            for (square, query) in query.chunks(LANES).enumerate() {
                // Another thread may have had both this team's outputs and the next team's queries.
                simd.prefetch(self.out.address(token * self.width + column + square * LANES));
                simd.prefetch(query.as_ptr().wrapping_add(self.views.len() * self.qkv.width()).cast());
                queries[square * rows + row] =
                    N::from_floats(simd, simd.mul(simd.read(query), simd.splat(1.0 / scale)));
            }
            scales[row] = scale * self.attention.scale;
        }
        for index in 0..=self.views.len() {
            let stretch = self.stretch(index, &blocks);
            for tile in tiles(stretch.rows.len(), S::FLOAT_TILE.rows) {
                let at = stretch.rows.start + tile.start;
                with_rows!(S::FLOAT_TILE.rows, tile.len(), |R| {
                    self.score::<S, N, R>(
                        simd,
                        &stretch,
                        keys,
                        &queries[at..],
                        &mut scores[at * blocks.end..],
                        blocks.end,
                    );
                });
            }
        }
        span_scales.fill(0.0);
        for (token, view) in self.views.iter().enumerate() {
            let seen = Seen::new(self.seen(view), view.blocks(self.tables), values.scales);
            for row in token * self.group..(token + 1) * self.group {
                let (scores, span_scales) = (&mut scores[row * blocks.end..], &mut span_scales[row * spans..]);
                (blocks.start..seen.blocks.start).for_each(|block| weights[block * rows + row] = [N::zeroed(); LANES]);
                let weights = (&mut weights[row..], rows);
                totals[row] = seen.weigh(simd, scores, scales[row], self.attention.cap, weights, span_scales);
            }
        }

        mixed.fill([0.0; LANES]);
        for first in (blocks.start / SPAN * SPAN..blocks.end).step_by(SPAN) {
            let span = overlap(first..first + SPAN, &blocks);
            sums.fill([0; LANES]);
            for index in 0..=self.views.len() {
                let stretch = self.stretch(index, &span);
                for tile in tiles(stretch.rows.len(), S::FLOAT_TILE.rows) {
                    let at = stretch.rows.start + tile.start;
                    with_rows!(S::FLOAT_TILE.rows, tile.len(), |R| {
                        self.mix::<S, N, R>(simd, &stretch, values, &weights[at..], &mut sums[at..]);
                    });
                }
            }
            for (mixed, sums) in mixed.chunks_mut(rows).zip(sums.chunks(rows)) {
                for (row, (mixed, sums)) in mixed.iter_mut().zip(sums).enumerate() {
                    let scale = span_scales[row * spans + first / SPAN];
                    let sums = N::to_floats(simd, N::resume(simd, sums));
                    *mixed = simd.to_array(simd.mul_add(sums, simd.splat(scale), simd.load(mixed)));
                }
            }
        }

        for (row, (token, column)) in self.places().enumerate() {
            let start = token * self.width + column;
            // SAFETY: no other task has both this token and this key-value head.
            #[allow(unsafe_code)]
            let out = unsafe { self.out.part(start..start + self.head_dim) };
            for (square, out) in out.chunks_mut(LANES).enumerate() {
                simd.write(simd.mul(simd.load(&mixed[square * rows + row]), simd.splat(1.0 / totals[row])), out);
            }
        }
    }

    /// Queries times keys, without the queries' scales. A row of `scores` is `length` long.
    #[inline(always)]
    fn score<S: Simd, N: Number, const R: usize>(
        &self,
        simd: S,
        stretch: &Stretch<'_>,
        keys: &Side<'_, N>,
        queries: &[[N; LANES]],
        scores: &mut [Vector],
        length: usize,
    ) {
        let (stride, squares, mut rest) = (self.rows(), self.squares(), scores);
        // Rows of one length need one check of bounds between them.
        let mut scores: [_; R] =
            std::array::from_fn(|_| &mut rest.split_off_mut(..length).expect("a tile has R rows")[..length]);
        for first in stretch.blocks.clone().step_by(S::FLOAT_TILE.panels) {
            let blocks = pair::<S>(first, stretch.blocks.end);
            let ids = blocks.map(|block| stretch.table[block] as usize);
            let [left, right] = ids.map(|id| &keys.squares[id * squares..][..squares]);
            let mut tile = [[N::resume(simd, &[0; LANES]); 2]; R];
            for square in 0..squares {
                for &block in &blocks[..S::FLOAT_TILE.panels] {
                    self.prefetch(simd, keys, stretch, block, square);
                }
                N::accumulate(simd, &mut tile, rows_from(queries, square * stride), [&left[square], &right[square]]);
            }
            for panel in 0..S::FLOAT_TILE.panels {
                let key_scales = simd.load(&keys.scales[ids[panel]]);
                for (scores, sums) in scores.iter_mut().zip(&tile) {
                    scores[blocks[panel]] = simd.to_array(simd.mul(N::to_floats(simd, sums[panel]), key_scales));
                }
            }
        }
    }

    /// Adds weights times values, within one span.
    #[inline(always)]
    fn mix<S: Simd, N: Number, const R: usize>(
        &self,
        simd: S,
        stretch: &Stretch<'_>,
        values: &Side<'_, N>,
        weights: &[[N; LANES]],
        sums: &mut [StoredSums],
    ) {
        let (stride, squares) = (self.rows(), self.squares());
        for first in (0..squares).step_by(S::FLOAT_TILE.panels) {
            let (own, mut tile) = (pair::<S>(first, squares), [[N::resume(simd, &[0; LANES]); 2]; R]);
            for panel in 0..S::FLOAT_TILE.panels {
                for (vectors, sums) in tile.iter_mut().zip(&sums[own[panel] * stride..][..R]) {
                    vectors[panel] = N::resume(simd, sums);
                }
            }
            for block in stretch.blocks.clone() {
                for &square in &own[..S::FLOAT_TILE.panels] {
                    self.prefetch(simd, values, stretch, block, square);
                }
                let (weights, of_block) =
                    (rows_from(weights, block * stride), &values.squares[stretch.table[block] as usize * squares..]);
                N::accumulate(simd, &mut tile, weights, [&of_block[own[0]], &of_block[own[1]]]);
            }
            for panel in 0..S::FLOAT_TILE.panels {
                for (vectors, sums) in tile.iter().zip(&mut sums[own[panel] * stride..][..R]) {
                    *sums = N::keep(simd, vectors[panel]);
                }
            }
        }
    }

    #[inline(always)]
    fn prefetch<S: Simd, N>(&self, simd: S, side: &Side<'_, N>, stretch: &Stretch<'_>, block: usize, square: usize) {
        if let Some(&ahead) = stretch.table.get(block + PREFETCH_BLOCKS) {
            let start = side.squares.as_ptr().wrapping_add(ahead as usize * self.squares() + square).cast::<u8>();
            for line in 0..size_of::<Square<N>>() / CACHE_LINE {
                simd.prefetch(start.wrapping_add(line * CACHE_LINE));
            }
        }
    }
}

#[inline(always)]
fn rows_from<T, const R: usize>(buffer: &[T], first: usize) -> &[T; R] {
    buffer[first..].first_chunk().expect("a tile has R rows")
}
