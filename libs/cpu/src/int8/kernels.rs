//! The two integer kernels: one for few rows, and one for many.

use std::ops::Range;

use super::{Inputs, Int8Panels, PAIRS, QUADS, SLAB_PANELS, Slab};
use crate::buffer::{Buffer, CACHE_LINE};
use crate::linear::{Band, Finish, SET_PANELS, SET_ROWS};
use crate::simd::{LANES, Simd, tiles, with_rows};

/// Up to this many tiles of rows, each unpacks the weights for itself, in registers.
const FEW_TILES: usize = 2;
/// With more, this many groups are unpacked at a time, to memory that stays in the cache.
const CHUNK_GROUPS: usize = 3;
/// How far ahead of the kernel weights are fetched. The hardware's own prefetcher stops at each page.
const PREFETCH_BYTES: usize = 2 * size_of::<Slab>();

/// One group of columns for a set, as pairs of 16-bit weights.
type Unpacked = [[[i32; LANES]; SET_PANELS]; PAIRS];
type IntSums = [[i32; LANES]; SET_PANELS];

impl Int8Panels {
    #[inline(always)]
    pub(super) fn product<S: Simd>(
        &self,
        simd: S,
        set: usize,
        band: &Band<'_, Inputs>,
        scratch: &mut Buffer<u8>,
        finish: Finish<'_>,
    ) {
        let chunk_bytes = CHUNK_GROUPS * size_of::<Unpacked>();
        let (chunk, sums) = scratch.take(chunk_bytes + band.rows() * size_of::<IntSums>()).split_at_mut(chunk_bytes);
        let sums = bytemuck::cast_slice_mut(sums);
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
        for panel in (0..SET_PANELS).step_by(S::PACKED_TILE.panels) {
            let stream = self.stream(set * SET_PANELS + panel);
            for rows in tiles(sums.len(), S::PACKED_TILE.rows) {
                with_rows!(S::PACKED_TILE.rows, rows.len(), |R| {
                    let tile = packed_tile::<S, R>(simd, stream, panel % SLAB_PANELS, band, rows.start);
                    store(simd, &tile, panel..panel + S::PACKED_TILE.panels, &mut sums[rows]);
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
        for first_group in (0..self.groups).step_by(CHUNK_GROUPS) {
            let chunk = &mut scratch[..CHUNK_GROUPS.min(self.groups - first_group)];
            for panel in (0..SET_PANELS).step_by(SLAB_PANELS) {
                unpack(simd, &self.stream(set * SET_PANELS + panel)[first_group..], panel, chunk);
            }
            // The first tiles share out fetching the two streams of the next chunk.
            let next = first_group + chunk.len();
            let next = self.stream(set * SET_PANELS).as_ptr().wrapping_add(if next < self.groups {
                next
            } else {
                next + self.groups
            });
            for (index, rows) in tiles(sums.len(), S::UNPACKED_TILE.rows).enumerate() {
                let ahead = next.wrapping_add(index % 2 * self.groups).cast::<u8>();
                let ahead = ahead.wrapping_add((index / 2).min(2) * chunk.len() * QUADS * CACHE_LINE);
                for panel in (0..SET_PANELS).step_by(S::UNPACKED_TILE.panels) {
                    let (panels, sums) = (panel..panel + S::UNPACKED_TILE.panels, &mut sums[rows.clone()]);
                    with_rows!(S::UNPACKED_TILE.rows, rows.len(), |R| {
                        let mut tile = [[simd.zero_ints(); SET_PANELS]; R];
                        if first_group > 0 {
                            resume(simd, &mut tile, panels.clone(), sums);
                        }
                        for (group, weights) in chunk.iter().enumerate() {
                            let ahead = ahead.wrapping_add(group * QUADS * CACHE_LINE);
                            unpacked_group(
                                simd,
                                &mut tile,
                                weights,
                                panel,
                                band.tile(first_group + group, rows.start),
                                ahead,
                            );
                        }
                        store(simd, &tile, panels, sums);
                    });
                }
                if first_group + chunk.len() == self.groups {
                    self.conclude(simd, set, band, rows.start, &mut sums[rows], finish);
                }
            }
        }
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
        for (sums, &input_scale) in sums.iter_mut().zip(&band.scales[first_row..]) {
            for (sum, scales) in sums.iter_mut().zip(scales) {
                let whole = simd.to_floats(simd.load_ints(sum));
                *sum = bytemuck::cast(
                    simd.to_array(simd.mul(simd.mul(whole, simd.load(scales)), simd.splat(input_scale))),
                );
            }
        }
        finish(first_row, bytemuck::cast_slice_mut(sums));
    }
}

/// Sums in registers. Only the first few vectors of a row are used, as many as the tile has panels.
type Tile<S, const R: usize> = [[<S as Simd>::Ints; SET_PANELS]; R];

#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indexes keep the sums in registers")]
fn step<S: Simd, const R: usize>(
    simd: S,
    tile: &mut Tile<S, R>,
    weights: &[S::Ints],
    inputs: &[Inputs; R],
    pair: usize,
) {
    for row in 0..R {
        let input = simd.splat_pair(inputs[row][pair]);
        for panel in 0..weights.len() {
            tile[row][panel] = simd.dot_add(tile[row][panel], weights[panel], input);
        }
    }
}

#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indexes keep the sums in registers")]
fn packed_tile<S: Simd, const R: usize>(
    simd: S,
    stream: &[Slab],
    first: usize,
    band: &Band<'_, Inputs>,
    row: usize,
) -> Tile<S, R> {
    let (mut tile, panels) = ([[simd.zero_ints(); SET_PANELS]; R], S::PACKED_TILE.panels);
    let first = if panels == SLAB_PANELS { 0 } else { first };
    for (group, slab) in stream.iter().enumerate() {
        let (inputs, mut multipliers) = (band.tile::<R>(group, row), [simd.zero_ints(); SLAB_PANELS]);
        simd.prefetch((&raw const slab.multipliers).cast::<u8>().wrapping_add(PREFETCH_BYTES));
        for panel in 0..panels {
            multipliers[panel] = simd.load_twice(&slab.multipliers[first + panel]);
        }
        for (quad, vectors) in slab.quads.iter().enumerate() {
            let (mut low, mut high) = (multipliers, multipliers);
            for panel in 0..panels {
                simd.prefetch((&raw const vectors[first + panel]).cast::<u8>().wrapping_add(PREFETCH_BYTES));
                [low[panel], high[panel]] = simd.unpack(&vectors[first + panel], multipliers[panel]);
            }
            step(simd, &mut tile, &low[..panels], inputs, 2 * quad);
            step(simd, &mut tile, &high[..panels], inputs, 2 * quad + 1);
        }
    }
    tile
}

#[inline(always)]
fn unpack<S: Simd>(simd: S, stream: &[Slab], first_panel: usize, chunk: &mut [Unpacked]) {
    for (slab, out) in stream.iter().zip(chunk) {
        for panel in 0..SLAB_PANELS {
            let multipliers = simd.load_twice(&slab.multipliers[panel]);
            for (vectors, out) in slab.quads.iter().zip(out.as_chunks_mut::<2>().0) {
                let [low, high] = simd.unpack(&vectors[panel], multipliers);
                out[0][first_panel + panel] = simd.ints_to_array(low);
                out[1][first_panel + panel] = simd.ints_to_array(high);
            }
        }
    }
}

#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indexes keep the sums in registers")]
fn unpacked_group<S: Simd, const R: usize>(
    simd: S,
    tile: &mut Tile<S, R>,
    weights: &Unpacked,
    first: usize,
    inputs: &[Inputs; R],
    ahead: *const u8,
) {
    let panels = S::UNPACKED_TILE.panels;
    let first = if panels == SET_PANELS { 0 } else { first };
    for pair in 0..PAIRS {
        simd.prefetch_far(ahead.wrapping_add(pair * CACHE_LINE / 2));
        let mut vectors = [simd.zero_ints(); SET_PANELS];
        for panel in 0..panels {
            vectors[panel] = simd.load_ints(&weights[pair][first + panel]);
        }
        step(simd, tile, &vectors[..panels], inputs, pair);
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
