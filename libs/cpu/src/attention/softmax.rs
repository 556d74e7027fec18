//! From one query's scores to the weights of its values.

use std::ops::Range;

use gauntlet_engine::{BLOCK_TOKENS, BlockId};

use super::Vector;
use super::number::Number;
use crate::elementwise::soft_cap;
use crate::simd::{LANES, Simd};

/// Weights have a scale for each span of this many blocks, so that a long context rounds no worse than a short one.
pub const SPAN: usize = 16;

/// Any 16 of these in a row cap the lanes on one side of an edge. A mask gets compiled to a branch for each lane.
static CEILINGS: [Vector; 3] = [[f32::NEG_INFINITY; LANES], [f32::INFINITY; LANES], [f32::NEG_INFINITY; LANES]];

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

    /// Gives `weights`, one in every `stride`, each block's unnormalised weights, times the values' scales and divided
    /// by the span's. Returns what to normalise by. A score is what `scores` holds times `factor`.
    #[inline(always)]
    pub fn weigh<S: Simd, N: Number>(
        &self,
        simd: S,
        scores: &mut [Vector],
        mut factor: f32,
        cap: Option<f32>,
        (weights, stride): (&mut [[N; LANES]], usize),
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
            scores[edge] = simd.to_array(simd.min(simd.load(&scores[edge]), self.ceiling(simd, edge)));
        }
        let mut peaks = simd.splat(f32::NEG_INFINITY);
        for score in &scores[start..end] {
            peaks = simd.max(peaks, simd.load(score));
        }

        let (peak, mut totals) = (simd.highest(peaks), simd.splat(0.0));
        let span = |index: usize| start.max(index * SPAN)..end.min((index + 1) * SPAN);
        let spans = start / SPAN..end.div_ceil(SPAN);
        for (scale, index) in span_scales[spans.clone()].iter_mut().zip(spans.clone()) {
            let (blocks, mut sums) = (span(index), simd.splat(0.0));
            for ((score, &id), block) in scores[blocks.clone()].iter_mut().zip(&self.table[blocks.clone()]).zip(blocks)
            {
                let weight = N::weight(simd, simd.load(score), peak, factor);
                totals = simd.add(totals, weight);
                let mut scaled = simd.mul(weight, simd.load(&self.value_scales[id as usize]));
                if block == start || block + 1 == end {
                    scaled = simd.min(scaled, simd.max(self.ceiling(simd, block), simd.splat(0.0)));
                }
                (*score, sums) = (simd.to_array(scaled), simd.add(sums, scaled));
            }
            *scale = N::scale(simd.sum(sums));
        }
        for (scale, index) in span_scales[spans.clone()].iter().zip(spans) {
            let (inverse, mut place) = (simd.splat(1.0 / scale), span(index).start * stride);
            for scaled in &scores[span(index)] {
                weights[place] = N::from_floats(simd, simd.mul(simd.load(scaled), inverse));
                place += stride;
            }
        }
        simd.sum(totals)
    }

    /// Infinite for the positions that are seen, and minus that for the others. Taking the minimum with it hides even
    /// a NaN that the block held before, and a NaN that is seen becomes infinite, which still reaches the output.
    #[inline(always)]
    fn ceiling<S: Simd>(&self, simd: S, block: usize) -> S::Floats {
        let [start, end] = [self.positions.start, self.positions.end];
        let [start, end] = [start, end].map(|position| position.saturating_sub(block * BLOCK_TOKENS).min(LANES));
        let ceilings = CEILINGS.as_flattened();
        simd.min(simd.read(&ceilings[LANES - start..]), simd.read(&ceilings[2 * LANES - end..]))
    }
}
