//! Int8 weights times 16-bit activations, summed exactly in 32-bit integers over a whole row.
//!
//! Each group's scale becomes a multiplier, which turns its weights into 16-bit integers on one scale for the
//! row. The weights and the inputs are each scaled to a fixed Euclidean length, so by the Cauchy-Schwarz
//! inequality no sum can overflow, whatever the outliers. The inner loop is then nothing but multiply-adds, and
//! since integer sums have no order, every way of tiling them gives the same bits.
//!
//! The rounding that this adds is about √columns / 700 of the int8 weights' own.

mod kernels;

use gauntlet_checkpoint::INT8_GROUP;
use gauntlet_quant::Int8Matrix;

use crate::buffer::Buffer;
use crate::elementwise::sum_of_squares;
use crate::linear::{Band, Finish, Panels, SET_ROWS};
use crate::pool::Pool;
use crate::simd::{LANES, Simd};

const PAIRS: usize = INT8_GROUP / 2;
const QUADS: usize = INT8_GROUP / 4;
const SLAB_PANELS: usize = 2;
const SLAB_ROWS: usize = SLAB_PANELS * LANES;
/// Their product is below 2³¹. Rounding adds up to √columns to each, which is taken off first.
const WEIGHT_LENGTH: f64 = 65_000.0;
const INPUT_LENGTH: f32 = 32_500.0;
/// A weight becomes value × multiplier / this.
const MULTIPLIER_UNIT: f64 = 128.0;

/// One group of columns for two panels.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Slab {
    /// First, so that memory is read strictly in order: a jump costs a quarter of the bandwidth.
    multipliers: [[i16; LANES]; SLAB_PANELS],
    /// A lane holds four columns in the order 0, 2, 1, 3: its low bytes are one pair, and its high bytes the next.
    quads: [[[[i8; 4]; LANES]; SLAB_PANELS]; QUADS],
}

type Inputs = [[i16; 2]; PAIRS];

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
            for (index, &row_scale) in scales.iter().enumerate().skip(stream * SLAB_ROWS).take(SLAB_ROWS) {
                let (panel, lane) = (index % SLAB_ROWS / LANES, index % LANES);
                for (slab, (values, scale)) in slabs.iter_mut().zip(groups_of(index)) {
                    let mut padded = [[0; 4]; QUADS];
                    padded.as_flattened_mut()[..values.len()].copy_from_slice(values);
                    for (quads, [a, b, c, d]) in slab.quads.iter_mut().zip(padded) {
                        quads[panel][lane] = [a, c, b, d];
                    }
                    let multiplier = f64::from(scale) * MULTIPLIER_UNIT / f64::from(row_scale);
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
        self.product(simd, set, band, scratch, finish);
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
