//! Int8 or int4 weights times 16-bit activations, summed exactly in 32-bit integers over a whole row.
//!
//! Each group's scale becomes a multiplier, which turns its weights into 16-bit integers on one scale for the
//! row. The weights and the inputs are each scaled to a fixed Euclidean length, so by the Cauchy-Schwarz
//! inequality no sum can overflow, whatever the outliers. The inner loop is then nothing but multiply-adds, and
//! since integer sums have no order, every way of tiling them gives the same bits.
//!
//! The rounding that this adds is about √columns / 700 of an int8 weight's own.

mod packed;
mod slab;
mod tile;
mod unpacked;
mod winograd;

use bytemuck::{cast, cast_slice_mut};
use gauntlet_checkpoint::quantization::Quantized;

use self::slab::{COLUMNS, PAIRS, SLAB_PANELS, SLAB_ROWS, Slab};
use self::tile::IntSums;
use self::unpacked::{CHUNK_SLABS, Unpacked};
use crate::Cpu;
use crate::arena::Array;
use crate::buffer::AlignedBuffer;
use crate::panels::{Band, EpilogueFn, Panels, RowTerms, SET_PANELS, SET_ROWS};
use crate::prefetch::PrefetchQueue;
use crate::simd::{LANES, Simd, dispatch_integers};

/// The lengths that weights and inputs are scaled to. Their product is below 2³¹. Rounding can add up to √columns to
/// each, so that much is subtracted first.
const WEIGHT_LENGTH: f64 = 65_000.0;
const INPUT_LENGTH: f32 = 32_500.0;
/// No weight or input is larger, so that [`winograd`] can add them in 16 bits.
const LARGEST: f32 = 16_380.0;

/// Up to this many tiles of rows, the [`packed`] kernel is the faster.
const FEW_TILES: usize = 2;

type Inputs = [[i16; 2]; PAIRS];

pub type Int8Panels = IntegerPanels<1, 16>;
pub type Int4Panels = IntegerPanels<2, 4>;

pub struct IntegerPanels<const RUNS: usize, const VECTORS: usize> {
    /// Ordered by pair of panels and then by 64 columns, so that a kernel reads one sequential stream.
    slabs: Array<Slab<RUNS, VECTORS>>,
    /// For each row, the value of one unit of its 16-bit weights.
    scales: Vec<f32>,
    /// For each row, the term that Winograd's form adds to its sums, and that must be subtracted.
    excess: Vec<[i32; LANES]>,
    /// The number of slabs in a stream.
    length: usize,
}

impl<const RUNS: usize, const VECTORS: usize> IntegerPanels<RUNS, VECTORS> {
    const UNIT: f64 = Slab::<RUNS, VECTORS>::MULTIPLIER_UNIT as f64;

    pub fn pack(Cpu { pool, kernels, arena }: &Cpu, rows: &[Option<(&Quantized, usize)>], columns: usize) -> Self {
        let length = columns.div_ceil(COLUMNS);
        let runs_of = |index: usize| rows[index].into_iter().flat_map(|(matrix, row)| matrix.runs(row, COLUMNS / RUNS));
        let mut scales = vec![0.0; rows.len()];
        pool.each_chunk(&mut scales, SET_ROWS, |set, scales| {
            (set * SET_ROWS..).zip(scales).for_each(|(index, scale)| *scale = Self::row_scale(runs_of(index), columns));
        });

        let mut slabs = arena.zeros::<Slab<RUNS, VECTORS>>(rows.len() / SLAB_ROWS * length);
        pool.each_chunk(&mut slabs, length, |stream, slabs| {
            for (index, &row_scale) in scales.iter().enumerate().skip(stream * SLAB_ROWS).take(SLAB_ROWS) {
                let factor = Self::UNIT / f64::from(row_scale);
                runs_of(index).enumerate().for_each(|(run, (codes, scale))| {
                    let multiplier = f64::from(scale) * factor;
                    let multiplier = (multiplier + 0.5f64.copysign(multiplier)) as i16;
                    slabs[run / RUNS].set(index % SLAB_ROWS, run % RUNS, codes, multiplier);
                });
            }
        });
        let mut excess = vec![[0; LANES]; rows.len() / LANES];
        pool.each_chunk(&mut excess, SLAB_PANELS, |stream, excess| {
            dispatch_integers!(*kernels, |simd| winograd::weight_excess(
                simd,
                &slabs[stream * length..][..length],
                excess
            ));
        });
        Self { slabs, scales, excess, length }
    }

    /// Returns the smallest scale that keeps a row within `WEIGHT_LENGTH`, and its multipliers within [`LARGEST`].
    fn row_scale<'a>(runs: impl Iterator<Item = (&'a [i8], f32)>, columns: usize) -> f32 {
        let (mut squares, mut largest) = (0.0, 0.0f64);
        runs.for_each(|(codes, scale)| {
            let own: i32 = codes.iter().map(|&code| i32::from(i16::from(code) * i16::from(code))).sum();
            squares += f64::from(own) * f64::from(scale).powi(2);
            largest = largest.max(f64::from(scale).abs());
        });
        let by_length = squares.sqrt() / (WEIGHT_LENGTH - (columns as f64).sqrt());
        at_least(by_length as f32, ((largest * Self::UNIT / f64::from(LARGEST)) as f32).max(f32::MIN_POSITIVE))
    }

    #[inline(always)]
    fn stream(&self, panel: usize) -> &[Slab<RUNS, VECTORS>] {
        &self.slabs[panel / SLAB_PANELS * self.length..][..self.length]
    }
}

/// Unlike `f32::max`, this keeps a NaN, which must reach the output.
#[inline(always)]
pub fn at_least(value: f32, floor: f32) -> f32 {
    if value < floor { floor } else { value }
}

impl<const RUNS: usize, const VECTORS: usize> Panels for IntegerPanels<RUNS, VECTORS> {
    type Segment = Inputs;
    const SEGMENT: usize = COLUMNS;
    const IN_INTEGERS: bool = true;

    #[inline(always)]
    fn prepare<S: Simd>(simd: S, row: &[f32], ahead: *const f32, put: impl Fn(usize, Inputs)) -> RowTerms {
        let ((whole, rest), scale) = (row.as_chunks(), input_scale(simd, row));
        let (mut excess, inverse) = (simd.zero_ints(), 1.0 / scale);
        for (segment, inputs) in whole.iter().enumerate() {
            (0..COLUMNS).step_by(LANES).for_each(|at| simd.prefetch(ahead.wrapping_add(segment * COLUMNS + at).cast()));
            let rounded = round(simd, inputs, inverse);
            excess = winograd::add_input_excess(simd, excess, &rounded);
            put(segment, rounded);
        }
        if !rest.is_empty() {
            let mut padded = [0.0; COLUMNS];
            padded[..rest.len()].copy_from_slice(rest);
            let rounded = round(simd, &padded, inverse);
            excess = winograd::add_input_excess(simd, excess, &rounded);
            put(whole.len(), rounded);
        }
        RowTerms { scale, excess: simd.ints_to_array(excess).into_iter().fold(0, i32::wrapping_add) }
    }

    #[inline(always)]
    fn multiply<S: Simd>(
        &self,
        simd: S,
        set: usize,
        band: &Band<'_, Inputs>,
        scratch: &mut AlignedBuffer<u8>,
        wanted: &mut PrefetchQueue,
        finish: EpilogueFn<'_>,
    ) {
        let chunk_bytes = CHUNK_SLABS * size_of::<Unpacked>();
        let (chunk, sums) = scratch.take(chunk_bytes + band.rows() * size_of::<IntSums>()).split_at_mut(chunk_bytes);
        for panel in (set + 1) * SET_PANELS..(set + 2) * SET_PANELS {
            simd.prefetch(self.scales.as_ptr().wrapping_add(panel * LANES).cast());
            simd.prefetch(self.excess.as_ptr().wrapping_add(panel).cast());
        }
        if band.rows() <= FEW_TILES * S::PACKED_TILE.rows {
            self.multiply_packed(simd, set, band, cast_slice_mut(sums), wanted);
            finish(0, cast_slice_mut(sums));
        } else {
            self.multiply_unpacked(simd, set, band, (cast_slice_mut(sums), cast_slice_mut(chunk)), wanted, finish);
        }
    }

    fn add_row(&self, row: usize, factor: f32, out: &mut [f32]) {
        for (slab, out) in self.stream(row / LANES).iter().zip(out.chunks_mut(COLUMNS)) {
            out.iter_mut()
                .zip(slab.row(row % SLAB_ROWS))
                .for_each(|(out, weight)| *out += weight * self.scales[row] * factor);
        }
    }
}

#[inline(always)]
fn input_scale<S: Simd>(simd: S, row: &[f32]) -> f32 {
    let ((pairs, rest), mut sums, mut peaks) = (row.as_chunks::<{ 2 * LANES }>(), simd.splat(0.0), simd.splat(0.0));
    for pair in pairs {
        let (a, b) = (simd.read(pair), simd.read(&pair[LANES..]));
        let (a, b) = (simd.mul(a, a), simd.mul(b, b));
        (sums, peaks) = (simd.add(sums, simd.add(a, b)), simd.max(peaks, simd.max(a, b)));
    }
    for chunk in rest.chunks(LANES) {
        let squares = simd.mul(simd.read(chunk), simd.read(chunk));
        (sums, peaks) = (simd.add(sums, squares), simd.max(peaks, squares));
    }
    let by_length = simd.sum(sums).sqrt() / (INPUT_LENGTH - (row.len() as f32).sqrt());
    // Below the floor, the squares may have underflowed.
    at_least(by_length, (simd.highest(peaks).sqrt() / LARGEST).max(1e-18))
}

#[inline(always)]
fn round<S: Simd>(simd: S, inputs: &[f32; COLUMNS], factor: f32) -> Inputs {
    let mut out = [[0; LANES]; COLUMNS / LANES];
    for (out, inputs) in out.iter_mut().zip(inputs.as_chunks().0) {
        *out = simd.round(simd.load(inputs), factor);
    }
    cast(out)
}
