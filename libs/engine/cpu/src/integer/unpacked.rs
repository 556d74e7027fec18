//! The integer kernel for many rows, as in prefill, where the time goes to arithmetic. Weights are unpacked once for
//! all tiles, a chunk at a time, to memory that stays in the cache.

use std::ops::Range;

use super::tile::{IntSums, IntTile, step, unrolled};
use super::{Inputs, IntegerPanels, PAIRS, SLAB_PANELS, Slab};
use crate::buffer::CACHE_LINE;
use crate::panels::{Band, EpilogueFn, SET_PANELS};
use crate::prefetch::PrefetchQueue;
use crate::simd::{LANES, Simd, with_rows};

pub const CHUNK_SLABS: usize = 3;
/// A tile goes through a slab four pairs at a time.
const TURNS: usize = PAIRS / 4;

/// One slab's columns for a set, as pairs of 16-bit weights.
pub type Unpacked = [[[i32; LANES]; SET_PANELS]; PAIRS];

/// The arguments for multiplying a band by one chunk of a set.
struct ChunkPass<'a> {
    set: usize,
    band: &'a Band<'a, Inputs>,
    first_slab: usize,
    chunk: &'a [Unpacked],
    finish: EpilogueFn<'a>,
}

/// Prefetches both streams of the next chunk while the tiles work on this one.
#[derive(Clone, Copy)]
struct ChunkPrefetch {
    next: [*const u8; 2],
    stride: usize,
}

impl<const RUNS: usize, const VECTORS: usize> IntegerPanels<RUNS, VECTORS> {
    #[inline(always)]
    pub(super) fn multiply_unpacked<S: Simd>(
        &self,
        simd: S,
        set: usize,
        band: &Band<'_, Inputs>,
        (sums, scratch): (&mut [IntSums], &mut [Unpacked]),
        wanted: &mut PrefetchQueue,
        finish: EpilogueFn<'_>,
    ) {
        let tiles = sums.len().div_ceil(S::UNPACKED_TILE.rows);
        let height = sums.len().div_ceil(tiles);
        let (rest, turns) = (sums.len() % height, tiles * (SET_PANELS / S::UNPACKED_TILE.panels) * TURNS);
        let stride = size_of::<Slab<RUNS, VECTORS>>().div_ceil(turns).min(CACHE_LINE);
        wanted.spread_over(self.length.div_ceil(CHUNK_SLABS));
        for first_slab in (0..self.length).step_by(CHUNK_SLABS) {
            wanted.issue(simd);
            let end = self.length.min(first_slab + CHUNK_SLABS);
            let chunk = &mut scratch[..end - first_slab];
            for panel in (0..SET_PANELS).step_by(SLAB_PANELS) {
                unpack(simd, &self.stream(set * SET_PANELS + panel)[first_slab..], panel, chunk);
            }
            let next = if end < self.length { end } else { 2 * self.length };
            let next = self.stream(set * SET_PANELS).as_ptr().wrapping_add(next);
            let mut fetch = ChunkPrefetch { next: [next.cast(), next.wrapping_add(self.length).cast()], stride };
            let pass = ChunkPass { set, band, first_slab, chunk, finish };
            for (height, rows) in [(height, 0..sums.len() - rest), (rest, sums.len() - rest..sums.len())] {
                if !rows.is_empty() {
                    // The tiles run in a function of their own, because they need every register. One spill costs a
                    // sixth of the speed.
                    fetch = with_rows!(S::UNPACKED_TILE.rows, height, |R| simd.enabled(
                        #[inline(always)]
                        || self.run_tiles::<S, R>(simd, &pass, fetch, rows.start, sums[rows].as_chunks_mut().0)
                    ));
                }
            }
        }
    }

    #[inline(always)]
    fn run_tiles<S: Simd, const R: usize>(
        &self,
        simd: S,
        pass: &ChunkPass<'_>,
        mut fetch: ChunkPrefetch,
        mut row: usize,
        tiles: &mut [[IntSums; R]],
    ) -> ChunkPrefetch {
        let &ChunkPass { set, band, first_slab, chunk, finish } = pass;
        let is_last = first_slab + chunk.len() == self.length;
        for sums in tiles {
            for first in (0..SET_PANELS).step_by(S::UNPACKED_TILE.panels) {
                let (panels, terms) = (first..first + S::UNPACKED_TILE.panels, &band.terms[row..]);
                let mut tile: IntTile<S, R> = match first_slab {
                    0 => self.begin(simd, set, panels.clone(), terms),
                    _ => resume(simd, panels.clone(), sums),
                };
                for (slab, weights) in (first_slab..).zip(chunk) {
                    add_slab(simd, &mut tile, weights, first, band.tile(slab, row), &mut fetch);
                }
                if is_last {
                    self.conclude(simd, &tile, set, panels, terms, sums);
                } else {
                    keep(simd, &tile, panels, sums);
                }
            }
            if is_last {
                finish(row, bytemuck::cast_slice_mut(sums));
            }
            row += R;
        }
        fetch
    }
}

#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indexes keep the sums in registers")]
fn add_slab<S: Simd, const R: usize>(
    simd: S,
    tile: &mut IntTile<S, R>,
    weights: &Unpacked,
    first: usize,
    inputs: &[Inputs; R],
    fetch: &mut ChunkPrefetch,
) {
    let panels = S::UNPACKED_TILE.panels;
    for turn in 0..TURNS {
        for next in &mut fetch.next {
            simd.prefetch_far(*next);
            *next = next.wrapping_add(fetch.stride);
        }
        let mut vectors = [[simd.zero_ints(); SET_PANELS]; 2];
        unrolled!(PAIRS / TURNS, |at| {
            let pair = turn * (PAIRS / TURNS) + at;
            for panel in 0..panels {
                vectors[at % 2][panel] = simd.load_ints(&weights[pair][first + panel]);
            }
            step(simd, tile, &vectors, panels, inputs, pair);
        });
    }
}

#[inline(always)]
fn unpack<S: Simd, const RUNS: usize, const VECTORS: usize>(
    simd: S,
    stream: &[Slab<RUNS, VECTORS>],
    first_panel: usize,
    chunk: &mut [Unpacked],
) {
    let fields = Slab::<RUNS, VECTORS>::FIELDS;
    for (slab, out) in stream.iter().zip(chunk) {
        for (run, out) in out.chunks_exact_mut(PAIRS / RUNS).enumerate() {
            for panel in 0..SLAB_PANELS {
                let multipliers = simd.load_twice(&slab.multipliers[run][panel]);
                for (vectors, out) in slab.vectors[run].iter().zip(out.chunks_exact_mut(fields)) {
                    unrolled!(Slab::<RUNS, VECTORS>::FIELDS, |field| {
                        let weights = Slab::<RUNS, VECTORS>::unpack(simd, &vectors[panel], field, multipliers);
                        out[field][first_panel + panel] = simd.ints_to_array(weights);
                    });
                }
            }
        }
    }
}

#[inline(always)]
fn resume<S: Simd, const R: usize>(simd: S, panels: Range<usize>, sums: &[IntSums]) -> IntTile<S, R> {
    let mut tile = [[simd.zero_ints(); SET_PANELS]; R];
    for (vectors, sums) in tile.iter_mut().zip(&sums[..R]) {
        for (vector, sums) in vectors.iter_mut().zip(&sums[panels.clone()]) {
            *vector = simd.load_ints(sums);
        }
    }
    tile
}

#[inline(always)]
fn keep<S: Simd, const R: usize>(simd: S, tile: &IntTile<S, R>, panels: Range<usize>, sums: &mut [IntSums]) {
    for (vectors, sums) in tile.iter().zip(&mut sums[..R]) {
        for (vector, sums) in vectors.iter().zip(&mut sums[panels.clone()]) {
            *sums = simd.ints_to_array(*vector);
        }
    }
}
