//! Int8 weights times 16-bit activations, summed exactly in 32-bit integers over a whole row.
//!
//! Each group's scale becomes a multiplier, which turns its weights into 16-bit integers on one scale for the
//! row. The weights and the inputs are each scaled to a fixed Euclidean length, so by the Cauchy-Schwarz
//! inequality no sum can overflow, whatever the outliers. The inner loop is then nothing but multiply-adds, and
//! since integer sums have no order, every way of tiling them gives the same bits.
//!
//! The rounding that this adds is about √columns / 700 of the int8 weights' own.

use gauntlet_checkpoint::INT8_GROUP;
use gauntlet_quant::Int8Matrix;

use crate::buffer::{Buffer, CACHE_LINE};
use crate::elementwise::sum_of_squares;
use crate::linear::{Band, Finish, Panels, SET_PANELS, SET_ROWS};
use crate::pool::Pool;
use crate::simd::{LANES, Simd, tiles, with_rows};

const PAIRS: usize = INT8_GROUP / 2;
const QUADS: usize = INT8_GROUP / 4;
const SLAB_PANELS: usize = 2;
const SLAB_ROWS: usize = SLAB_PANELS * LANES;
/// Their product is below 2³¹. Rounding adds up to √columns to each, which is taken off first.
const WEIGHT_LENGTH: f64 = 65_000.0;
const INPUT_LENGTH: f32 = 32_500.0;
/// A weight becomes value × multiplier / this.
const MULTIPLIER_UNIT: f64 = 128.0;
/// Up to this many tiles of rows, each unpacks the weights for itself, in registers.
const FEW_TILES: usize = 2;
/// With more, this many groups are unpacked at a time, to memory that stays in the cache.
const CHUNK_GROUPS: usize = 3;
/// How far ahead of the kernel weights are fetched. The hardware's own prefetcher stops at each page.
const PREFETCH_BYTES: usize = 2 * size_of::<Slab>();

/// One group of columns for two panels.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Slab {
    /// First, so that memory is read strictly in order: a jump costs a quarter of the bandwidth.
    multipliers: [[i16; LANES]; SLAB_PANELS],
    /// A lane holds four columns in the order 0, 2, 1, 3: its low bytes are one pair, and its high bytes the next.
    quads: [[[[i8; 4]; LANES]; SLAB_PANELS]; QUADS],
}

/// One group of columns for a set, as pairs of 16-bit weights.
type Unpacked = [[[i32; LANES]; SET_PANELS]; PAIRS];
type Inputs = [[i16; 2]; PAIRS];
type IntSums = [[i32; LANES]; SET_PANELS];

pub struct Int8Panels {
    /// For each two panels, each group: a kernel reads one stream.
    slabs: Vec<Slab>,
    /// What 1 stands for in each row's 16-bit weights.
    scales: Vec<f32>,
    groups: usize,
}

impl Int8Panels {
    pub fn pack(pool: &Pool, rows: &[Option<(&Int8Matrix, usize)>], columns: usize) -> Self {
        let groups = columns.div_ceil(INT8_GROUP);
        let groups_of = |index: usize| rows[index].into_iter().flat_map(|(matrix, row)| matrix.row(row));
        let mut scales = vec![0.0; rows.len()];
        pool.each_chunk(&mut scales, SET_ROWS, |set, scales| {
            (set * SET_ROWS..).zip(scales).for_each(|(index, scale)| *scale = row_scale(groups_of(index), columns));
        });

        let blank = Slab { quads: [[[[0; 4]; LANES]; SLAB_PANELS]; QUADS], multipliers: [[0; LANES]; SLAB_PANELS] };
        let mut slabs = vec![blank; rows.len() / SLAB_ROWS * groups];
        pool.each_chunk(&mut slabs, groups, |stream, slabs| {
            for index in stream * SLAB_ROWS..(stream + 1) * SLAB_ROWS {
                let (panel, lane) = (index % SLAB_ROWS / LANES, index % LANES);
                for (slab, (values, scale)) in slabs.iter_mut().zip(groups_of(index)) {
                    let mut padded = [[0; 4]; QUADS];
                    padded.as_flattened_mut()[..values.len()].copy_from_slice(values);
                    for (quads, [a, b, c, d]) in slab.quads.iter_mut().zip(padded) {
                        quads[panel][lane] = [a, c, b, d];
                    }
                    let multiplier = f64::from(scale) * MULTIPLIER_UNIT / f64::from(scales[index]);
                    slab.multipliers[panel][lane] = (multiplier + 0.5) as i16;
                }
            }
        });
        Self { slabs, scales, groups }
    }

    #[inline(always)]
    fn stream(&self, panel: usize) -> &[Slab] {
        &self.slabs[panel / SLAB_PANELS * self.groups..][..self.groups]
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

/// The finest scale that keeps a row within its length, and its multipliers within 16 bits.
fn row_scale<'a>(groups: impl Iterator<Item = (&'a [i8], f32)>, columns: usize) -> f32 {
    let (mut squares, mut largest) = (0.0, 0.0f64);
    for (values, scale) in groups {
        let own: i32 = values.iter().map(|&value| i32::from(i16::from(value) * i16::from(value))).sum();
        squares += f64::from(own) * f64::from(scale).powi(2);
        largest = largest.max(f64::from(scale).abs());
    }
    let by_length = squares.sqrt() / (WEIGHT_LENGTH - (columns as f64).sqrt());
    at_least(by_length as f32, ((largest * MULTIPLIER_UNIT / f64::from(i16::MAX)) as f32).max(f32::MIN_POSITIVE))
}

/// Unlike `max` it keeps a NaN, which must reach the output.
#[inline(always)]
fn at_least(value: f32, floor: f32) -> f32 {
    if value < floor { floor } else { value }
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
fn resume<S: Simd, const R: usize>(simd: S, tile: &mut Tile<S, R>, panels: std::ops::Range<usize>, sums: &[IntSums]) {
    for (vectors, sums) in tile.iter_mut().zip(&sums[..R]) {
        for (vector, sums) in vectors.iter_mut().zip(&sums[panels.clone()]) {
            *vector = simd.load_ints(sums);
        }
    }
}

#[inline(always)]
fn store<S: Simd, const R: usize>(simd: S, tile: &Tile<S, R>, panels: std::ops::Range<usize>, sums: &mut [IntSums]) {
    for (vectors, sums) in tile.iter().zip(&mut sums[..R]) {
        for (vector, sums) in vectors.iter().zip(&mut sums[panels.clone()]) {
            *sums = simd.ints_to_array(*vector);
        }
    }
}

impl Panels for Int8Panels {
    type Segment = Inputs;
    const SEGMENT: usize = INT8_GROUP;

    #[inline(always)]
    fn input_scale<S: Simd>(simd: S, row: &[f32]) -> f32 {
        // Below the floor, the squares may have underflowed.
        at_least(sum_of_squares(simd, row).sqrt() / (INPUT_LENGTH - (row.len() as f32).sqrt()), 1e-18)
    }

    #[inline(always)]
    fn prepare<S: Simd>(_: S, inputs: &[f32], inverse_scale: f32, out: &mut Inputs) {
        match inputs.first_chunk() {
            Some(whole) => round(whole, inverse_scale, out),
            None => {
                let mut padded = [0.0; INT8_GROUP];
                padded[..inputs.len()].copy_from_slice(inputs);
                round(&padded, inverse_scale, out);
            }
        }
    }

    #[inline(always)]
    fn multiply<S: Simd>(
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

    fn weight(&self, row: usize, column: usize) -> f32 {
        let (slab, panel, lane) =
            (&self.stream(row / LANES)[column / INT8_GROUP], row % SLAB_ROWS / LANES, row % LANES);
        let value = slab.quads[column % INT8_GROUP / 4][panel][lane][[0, 2, 1, 3][column % 4]];
        f32::from(value) * f32::from(slab.multipliers[panel][lane]) / MULTIPLIER_UNIT as f32 * self.scales[row]
    }
}

#[inline(always)]
fn round(inputs: &[f32; INT8_GROUP], factor: f32, out: &mut Inputs) {
    // Adding this rounds to the nearest integer, and leaves it in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    for (value, input) in out.as_flattened_mut().iter_mut().zip(inputs) {
        *value = (input * factor + ROUNDER).to_bits() as i16;
    }
}
