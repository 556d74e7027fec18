//! The integer kernel for few rows, as in decoding, where the time goes to reading the weights. Each tile unpacks
//! them for itself, in registers.

use super::tile::{IntSums, IntTile, step, unrolled};
use super::{Inputs, IntegerPanels, SLAB_PANELS, Slab};
use crate::buffer::{CACHE_LINE, PREFETCH_BYTES};
use crate::panels::{Band, SET_PANELS};
use crate::prefetch::PrefetchQueue;
use crate::simd::{Simd, tiles, with_rows};

/// With more rows, arithmetic paces the loads, and prefetching twice as far ahead absorbs memory's delays.
const MEMORY_BOUND_ROWS: usize = 2;

impl<const RUNS: usize, const VECTORS: usize> IntegerPanels<RUNS, VECTORS> {
    #[inline(always)]
    pub(super) fn multiply_packed<S: Simd>(
        &self,
        simd: S,
        set: usize,
        band: &Band<'_, Inputs>,
        sums: &mut [IntSums],
        wanted: &mut PrefetchQueue,
    ) {
        let (tile_count, rows) = (sums.len().div_ceil(S::PACKED_TILE.rows), sums.len());
        let passes = tile_count * SLAB_PANELS / packed_panels::<S>(rows.div_ceil(tile_count));
        wanted.spread_over(SET_PANELS / SLAB_PANELS * passes * self.length);
        for first_panel in (0..SET_PANELS).step_by(SLAB_PANELS) {
            let stream = self.stream(set * SET_PANELS + first_panel);
            // If a stream takes several passes, each prefetches a share of the next stream, so that memory is never
            // idle.
            let distance = match passes {
                1 if rows <= MEMORY_BOUND_ROWS => PREFETCH_BYTES,
                1 => 2 * PREFETCH_BYTES,
                _ => size_of_val(stream),
            };
            let mut fetch =
                StreamPrefetch { next: stream.as_ptr().cast::<u8>().wrapping_add(distance), passes, wanted };
            for rows in tiles(rows, S::PACKED_TILE.rows) {
                with_rows!(S::PACKED_TILE.rows, rows.len(), |R| {
                    for panel in (0..SLAB_PANELS).step_by(packed_panels::<S>(R)) {
                        let panels = first_panel + panel..first_panel + panel + packed_panels::<S>(R);
                        let terms = &band.terms[rows.start..];
                        let mut tile = self.begin::<S, R>(simd, set, panels.clone(), terms);
                        packed_tile(simd, &mut tile, stream, panel, band, rows.start, &mut fetch);
                        self.conclude(simd, &tile, set, panels, terms, &mut sums[rows.start..]);
                    }
                });
            }
        }
    }
}

/// A tile with few rows has enough spare registers to take both panels of a slab.
#[inline(always)]
const fn packed_panels<S: Simd>(rows: usize) -> usize {
    if 2 * rows <= S::PACKED_TILE.rows { SLAB_PANELS } else { S::PACKED_TILE.panels }
}

/// The prefetch cursor. Over all the `passes` through a stream, it advances by one stream's length.
struct StreamPrefetch<'a> {
    next: *const u8,
    passes: usize,
    wanted: &'a mut PrefetchQueue,
}

#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indexes keep the sums in registers")]
fn packed_tile<S: Simd, const R: usize, const RUNS: usize, const VECTORS: usize>(
    simd: S,
    tile: &mut IntTile<S, R>,
    stream: &[Slab<RUNS, VECTORS>],
    first: usize,
    band: &Band<'_, Inputs>,
    row: usize,
    fetch: &mut StreamPrefetch<'_>,
) {
    let panels = packed_panels::<S>(R);
    let stride = size_of::<Slab<RUNS, VECTORS>>().div_ceil(RUNS * (1 + VECTORS * panels) * fetch.passes);
    let mut ahead = fetch.next;
    fetch.next = ahead.wrapping_add(size_of_val(stream) / fetch.passes);
    let mut prefetch = || {
        simd.prefetch(ahead);
        ahead = ahead.wrapping_add(stride);
    };
    let first = if panels == SLAB_PANELS { 0 } else { first };
    let fields = Slab::<RUNS, VECTORS>::FIELDS;
    for (segment, slab) in stream.iter().enumerate() {
        let (inputs, mut multipliers) = (band.tile::<R>(segment, row), [simd.zero_ints(); SLAB_PANELS]);
        fetch.wanted.issue(simd);
        if fetch.passes == 1 {
            // The weights that stream past have evicted the next inputs from the first-level cache.
            let next = band.tile::<R>(if segment + 1 < stream.len() { segment + 1 } else { 0 }, row);
            (0..size_of_val(next))
                .step_by(CACHE_LINE)
                .for_each(|at| simd.prefetch(next.as_ptr().cast::<u8>().wrapping_add(at)));
        }
        for run in 0..RUNS {
            prefetch();
            for panel in 0..panels {
                multipliers[panel] = simd.load_twice(&slab.multipliers[run][first + panel]);
            }
            for (index, vectors) in slab.vectors[run].iter().enumerate() {
                (0..panels).for_each(|_| prefetch());
                let mut weights = [[simd.zero_ints(); SET_PANELS]; 2];
                unrolled!(Slab::<RUNS, VECTORS>::FIELDS, |field| {
                    for panel in 0..panels {
                        weights[field % 2][panel] =
                            Slab::<RUNS, VECTORS>::unpack(simd, &vectors[first + panel], field, multipliers[panel]);
                    }
                    step(simd, tile, &weights, panels, inputs, (run * VECTORS + index) * fields + field);
                });
            }
        }
    }
}
