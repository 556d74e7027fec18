//! The two integer kernels: one for few rows, and one for many.

use std::ops::Range;

use super::{Inputs, IntegerPanels, PAIRS, SLAB_PANELS, Slab, winograd};
use crate::buffer::{Buffer, CACHE_LINE};
use crate::linear::{Band, Finish, RowTerms, SET_PANELS, SET_ROWS};
use crate::simd::{LANES, Simd, tiles, with_rows};

/// Up to this many tiles of rows, each unpacks the weights for itself, in registers.
const FEW_TILES: usize = 2;
/// With more, this many slabs are unpacked at a time, to memory that stays in the cache.
const CHUNK_SLABS: usize = 3;
/// How far ahead of the kernel weights are fetched. The hardware's own prefetcher stops at each page.
const PREFETCH_BYTES: usize = 66 * CACHE_LINE;
/// What one tile fetches of the next chunk while it goes through one unpacked slab.
const LINES_PER_SLAB: usize = PAIRS / 2;

/// A loop of up to 12 turns that is always unrolled, so that shifts are constants and sums are registers.
macro_rules! unrolled {
    ($turns:expr, |$turn:ident| $body:block) => {
        unrolled!($turns, |$turn| $body, 0 1 2 3 4 5 6 7 8 9 10 11)
    };
    ($turns:expr, |$turn:ident| $body:block, $($index:literal)*) => {{$(
        if const { $index < $turns } {
            let $turn: usize = $index;
            $body
        }
    )*}};
}

/// One slab's columns for a set, as pairs of 16-bit weights.
type Unpacked = [[[i32; LANES]; SET_PANELS]; PAIRS];
type IntSums = [[i32; LANES]; SET_PANELS];

impl<const RUNS: usize, const VECTORS: usize> IntegerPanels<RUNS, VECTORS> {
    #[inline(always)]
    pub(super) fn product<S: Simd>(
        &self,
        simd: S,
        set: usize,
        band: &Band<'_, Inputs>,
        scratch: &mut Buffer<u8>,
        finish: Finish<'_>,
    ) {
        let chunk_bytes = CHUNK_SLABS * size_of::<Unpacked>();
        let (chunk, sums) = scratch.take(chunk_bytes + band.rows() * size_of::<IntSums>()).split_at_mut(chunk_bytes);
        let sums = bytemuck::cast_slice_mut(sums);
        for panel in (set + 1) * SET_PANELS..(set + 2) * SET_PANELS {
            simd.prefetch(self.scales.as_ptr().wrapping_add(panel * LANES).cast());
            simd.prefetch(self.excess.as_ptr().wrapping_add(panel).cast());
        }
        if band.rows() <= FEW_TILES * S::PACKED_TILE.rows {
            self.multiply_packed(simd, set, band, sums);
            self.conclude(simd, set, band, 0, sums, finish);
        } else {
            self.multiply_unpacked(simd, set, band, sums, bytemuck::cast_slice_mut(chunk), finish);
        }
    }

    /// For decoding, where the time goes to reading the weights.
    #[inline(always)]
    fn multiply_packed<S: Simd>(&self, simd: S, set: usize, band: &Band<'_, Inputs>, sums: &mut [IntSums]) {
        let (tile_count, rows) = (sums.len().div_ceil(S::PACKED_TILE.rows), sums.len());
        let passes = tile_count * SLAB_PANELS / packed_panels::<S>(rows.div_ceil(tile_count));
        for first_panel in (0..SET_PANELS).step_by(SLAB_PANELS) {
            let stream = self.stream(set * SET_PANELS + first_panel);
            // Several passes over one stream share out fetching the next, so that memory is never idle.
            let distance = if passes == 1 { PREFETCH_BYTES } else { size_of_val(stream) };
            let mut fetch = Fetch { next: stream.as_ptr().cast::<u8>().wrapping_add(distance), passes };
            for rows in tiles(rows, S::PACKED_TILE.rows) {
                with_rows!(S::PACKED_TILE.rows, rows.len(), |R| {
                    for panel in (0..SLAB_PANELS).step_by(packed_panels::<S>(R)) {
                        let panels = first_panel + panel..first_panel + panel + packed_panels::<S>(R);
                        let mut tile = self.begin::<S, R>(
                            simd,
                            set,
                            panels.start,
                            packed_panels::<S>(R),
                            &band.terms[rows.start..],
                        );
                        packed_tile(simd, &mut tile, stream, panel, band, rows.start, &mut fetch);
                        store(simd, &tile, panels, &mut sums[rows.clone()]);
                    }
                });
            }
        }
    }

    /// For prefill, where it goes to arithmetic.
    #[inline(always)]
    fn multiply_unpacked<S: Simd>(
        &self,
        simd: S,
        set: usize,
        band: &Band<'_, Inputs>,
        sums: &mut [IntSums],
        scratch: &mut [Unpacked],
        finish: Finish<'_>,
    ) {
        for first_slab in (0..self.length).step_by(CHUNK_SLABS) {
            let chunk = &mut scratch[..CHUNK_SLABS.min(self.length - first_slab)];
            for panel in (0..SET_PANELS).step_by(SLAB_PANELS) {
                unpack(simd, &self.stream(set * SET_PANELS + panel)[first_slab..], panel, chunk);
            }
            // The first tiles share out fetching the two streams of the next chunk.
            let next = first_slab + chunk.len();
            let next = self.stream(set * SET_PANELS).as_ptr().wrapping_add(if next < self.length {
                next
            } else {
                next + self.length
            });
            for (index, rows) in tiles(sums.len(), S::UNPACKED_TILE.rows).enumerate() {
                let ahead = next.wrapping_add(index % 2 * self.length).cast::<u8>();
                let ahead = ahead.wrapping_add((index / 2).min(2) * chunk.len() * LINES_PER_SLAB * CACHE_LINE);
                for panel in (0..SET_PANELS).step_by(S::UNPACKED_TILE.panels) {
                    let (panels, sums) = (panel..panel + S::UNPACKED_TILE.panels, &mut sums[rows.clone()]);
                    with_rows!(S::UNPACKED_TILE.rows, rows.len(), |R| {
                        let mut tile = [[simd.zero_ints(); SET_PANELS]; R];
                        if first_slab == 0 {
                            tile = self.begin(simd, set, panel, S::UNPACKED_TILE.panels, &band.terms[rows.start..]);
                        } else {
                            resume(simd, &mut tile, panels.clone(), sums);
                        }
                        for (slab, weights) in chunk.iter().enumerate() {
                            let ahead = ahead.wrapping_add(slab * LINES_PER_SLAB * CACHE_LINE);
                            unpacked_slab(
                                simd,
                                &mut tile,
                                weights,
                                panel,
                                band.tile(first_slab + slab, rows.start),
                                ahead,
                            );
                        }
                        store(simd, &tile, panels, sums);
                    });
                }
                if first_slab + chunk.len() == self.length {
                    self.conclude(simd, set, band, rows.start, &mut sums[rows], finish);
                }
            }
        }
    }

    /// Sums that will come to the products.
    #[inline(always)]
    fn begin<S: Simd, const R: usize>(
        &self,
        simd: S,
        set: usize,
        first: usize,
        panels: usize,
        terms: &[RowTerms],
    ) -> Tile<S, R> {
        let mut tile = [[simd.zero_ints(); SET_PANELS]; R];
        let (excess, terms) = (&self.excess[set * SET_PANELS + first..][..panels], &terms[..R]);
        unrolled!(R, |row| {
            let own = simd.splat_pair(bytemuck::cast(terms[row].excess));
            for (panel, (sum, excess)) in tile[row].iter_mut().zip(excess).enumerate() {
                if winograd::is_paired::<S>(R, row, panel) {
                    *sum = simd.sub_ints(simd.sub_ints(*sum, simd.load_ints(excess)), own);
                }
            }
        });
        tile
    }

    /// Scales whole sums back to floats, in place, and hands them on.
    #[inline(always)]
    fn conclude<S: Simd>(
        &self,
        simd: S,
        set: usize,
        band: &Band<'_, Inputs>,
        first_row: usize,
        sums: &mut [IntSums],
        finish: Finish<'_>,
    ) {
        let scales = &self.scales[set * SET_ROWS..].as_chunks().0[..SET_PANELS];
        for (sums, terms) in sums.iter_mut().zip(&band.terms[first_row..]) {
            for (sum, scales) in sums.iter_mut().zip(scales) {
                let whole = simd.to_floats(simd.load_ints(sum));
                *sum = bytemuck::cast(
                    simd.to_array(simd.mul(simd.mul(whole, simd.load(scales)), simd.splat(terms.scale))),
                );
            }
        }
        finish(first_row, bytemuck::cast_slice_mut(sums));
    }
}

/// A low tile has registers to spare for both panels of a slab.
#[inline(always)]
const fn packed_panels<S: Simd>(rows: usize) -> usize {
    if 2 * rows <= S::PACKED_TILE.rows { SLAB_PANELS } else { S::PACKED_TILE.panels }
}

/// Runs ahead of the kernel, by one stream's length in all its `passes` over a stream.
struct Fetch {
    next: *const u8,
    passes: usize,
}

/// Sums in registers. Only the first few vectors of a row are used, as many as the tile has panels.
type Tile<S, const R: usize> = [[<S as Simd>::Ints; SET_PANELS]; R];

/// Adds one pair of columns, which must come in order. Rows in Winograd's form wait for every second one, so
/// `weights` has those of the latest even and odd pairs.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indexes keep the sums in registers")]
fn step<S: Simd, const R: usize>(
    simd: S,
    tile: &mut Tile<S, R>,
    weights: &[[S::Ints; SET_PANELS]; 2],
    panels: usize,
    inputs: &[Inputs; R],
    pair: usize,
) {
    let [even, odd] = weights;
    if !winograd::is_paired::<S>(R, 0, 0) {
        for row in 0..R {
            let input = simd.splat_pair(inputs[row][pair]);
            for panel in 0..panels {
                tile[row][panel] = simd.dot_add(tile[row][panel], weights[pair % 2][panel], input);
            }
        }
    } else if pair % 2 == 1 {
        unrolled!(R, |row| {
            let (first, second) = (simd.splat_pair(inputs[row][pair - 1]), simd.splat_pair(inputs[row][pair]));
            for panel in 0..panels {
                let sum = tile[row][panel];
                tile[row][panel] = if winograd::is_paired::<S>(R, row, panel) {
                    simd.dot_add(sum, simd.add_pairs(even[panel], second), simd.add_pairs(odd[panel], first))
                } else {
                    simd.dot_add(simd.dot_add(sum, even[panel], first), odd[panel], second)
                };
            }
        });
    }
}

#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indexes keep the sums in registers")]
fn packed_tile<S: Simd, const R: usize, const RUNS: usize, const VECTORS: usize>(
    simd: S,
    tile: &mut Tile<S, R>,
    stream: &[Slab<RUNS, VECTORS>],
    first: usize,
    band: &Band<'_, Inputs>,
    row: usize,
    fetch: &mut Fetch,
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
#[allow(clippy::needless_range_loop, reason = "constant indexes keep the sums in registers")]
fn unpacked_slab<S: Simd, const R: usize>(
    simd: S,
    tile: &mut Tile<S, R>,
    weights: &Unpacked,
    first: usize,
    inputs: &[Inputs; R],
    ahead: *const u8,
) {
    let panels = S::UNPACKED_TILE.panels;
    let first = if panels == SET_PANELS { 0 } else { first };
    for both in 0..PAIRS / 2 {
        simd.prefetch_far(ahead.wrapping_add(both * CACHE_LINE));
        let mut vectors = [[simd.zero_ints(); SET_PANELS]; 2];
        for (vectors, weights) in vectors.iter_mut().zip(&weights[2 * both..][..2]) {
            for panel in 0..panels {
                vectors[panel] = simd.load_ints(&weights[first + panel]);
            }
        }
        step(simd, tile, &vectors, panels, inputs, 2 * both);
        step(simd, tile, &vectors, panels, inputs, 2 * both + 1);
    }
}

#[inline(always)]
fn resume<S: Simd, const R: usize>(simd: S, tile: &mut Tile<S, R>, panels: Range<usize>, sums: &[IntSums]) {
    for (vectors, sums) in tile.iter_mut().zip(&sums[..R]) {
        for (vector, sums) in vectors.iter_mut().zip(&sums[panels.clone()]) {
            *vector = simd.load_ints(sums);
        }
    }
}

#[inline(always)]
fn store<S: Simd, const R: usize>(simd: S, tile: &Tile<S, R>, panels: Range<usize>, sums: &mut [IntSums]) {
    for (vectors, sums) in tile.iter().zip(&mut sums[..R]) {
        for (vector, sums) in vectors.iter().zip(&mut sums[panels.clone()]) {
            *sums = simd.ints_to_array(*vector);
        }
    }
}
