//! From one query's scores to the weights of its values.

use std::ops::Range;

use gauntlet_engine::{BLOCK_TOKENS, BlockId};

use super::Vector;
use super::number::Number;
use crate::elementwise::soft_cap;
use crate::simd::{LANES, Simd};

/// Weights have a scale for each span of this many blocks, so that a long context rounds no worse than a short one.
pub const SPAN: usize = 16;

#[inline(always)]
pub fn blocks_of(positions: &Range<usize>) -> Range<usize> {
    positions.start / BLOCK_TOKENS..positions.end.div_ceil(BLOCK_TOKENS)
}

/// What one token attends to.
pub struct Seen<'a> {
    positions: Range<usize>,
    pub blocks: Range<usize>,
    table: &'a [BlockId],
    value_scales: &'a [Vector],
}

impl<'a> Seen<'a> {
    #[inline(always)]
    pub fn new(positions: Range<usize>, table: &'a [BlockId], value_scales: &'a [Vector]) -> Self {
        Self { blocks: blocks_of(&positions), positions, table, value_scales }
    }

    /// Gives `weights` each block's unnormalised weights, times the values' scales and divided by the span's. Returns
    /// what to normalise by. A score is what `scores` holds times `factor`.
    #[inline(always)]
    pub fn weigh<'w, S: Simd, N: Number>(
        &self,
        simd: S,
        scores: &mut [Vector],
        mut factor: f32,
        cap: Option<f32>,
        weights: impl Iterator<Item = &'w mut [N; LANES]>,
        span_scales: &mut [f32],
    ) -> f32 {
        let Range { start, end } = self.blocks;
        if let Some(cap) = cap {
            for score in &mut scores[start..end] {
                *score = simd.to_array(soft_cap(simd, simd.mul(simd.load(score), simd.splat(factor)), cap));
            }
            factor = 1.0;
        }
        for edge in [start, end - 1] {
            self.hide_unseen(edge, &mut scores[edge], f32::NEG_INFINITY);
        }
        let mut peaks = simd.splat(f32::NEG_INFINITY);
        for score in &scores[start..end] {
            peaks = simd.max(peaks, simd.load(score));
        }

        let (peak, mut totals) = (simd.highest(peaks), simd.splat(0.0));
        for (score, &block) in scores[start..end].iter_mut().zip(&self.table[start..end]) {
            let weight = N::weight(simd, simd.load(score), peak, factor);
            totals = simd.add(totals, weight);
            *score = simd.to_array(simd.mul(weight, simd.load(&self.value_scales[block as usize])));
        }
        for edge in [start, end - 1] {
            self.hide_unseen(edge, &mut scores[edge], 0.0);
        }

        let span = |index: usize| &scores[start.max(index * SPAN)..end.min((index + 1) * SPAN)];
        for (index, scale) in span_scales.iter_mut().enumerate().take(end.div_ceil(SPAN)).skip(start / SPAN) {
            let mut sums = simd.splat(0.0);
            for scaled in span(index) {
                sums = simd.add(sums, simd.load(scaled));
            }
            *scale = N::scale(simd.sum(sums));
        }
        let mut weights = weights.skip(start);
        for (index, scale) in span_scales.iter().enumerate().take(end.div_ceil(SPAN)).skip(start / SPAN) {
            let inverse = simd.splat(1.0 / scale);
            for (scaled, weight) in span(index).iter().zip(&mut weights) {
                *weight = N::from_floats(simd, simd.mul(simd.load(scaled), inverse));
            }
        }
        simd.sum(totals)
    }

    /// Lane by lane, so that it is one masked move.
    #[inline(always)]
    fn hide_unseen(&self, block: usize, vector: &mut Vector, with: f32) {
        let [start, end] =
            [self.positions.start, self.positions.end].map(|at| at as i32 - (block * BLOCK_TOKENS) as i32);
        for (lane, value) in (0..).zip(vector) {
            *value = if (lane >= start) & (lane < end) { *value } else { with };
        }
    }
}
