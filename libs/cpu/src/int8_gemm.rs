//! Int8 weights times 16-bit activations, summed exactly in 32-bit integers within each group.
//!
//! Without VNNI, a 16-bit multiply-add does as much per cycle as the 8-bit one, which needs extra steps to
//! keep from saturating. And 16 bits hold the outliers in a language model's activations, which 8 do not.

use std::cell::RefCell;

use gauntlet_checkpoint::INT8_GROUP;
use gauntlet_quant::Int8Matrix;
use half::bf16;

use crate::linear::{Panels, Sums, panel_count};
use crate::pool::Pool;
use crate::simd::{LANES, MAX_PANELS, Simd};

const PAIRS: usize = INT8_GROUP / 2;
const SET_ROWS: usize = MAX_PANELS * LANES;
/// How far ahead of the kernel weights are fetched. The hardware's own prefetcher stops at each page.
const PREFETCH_BYTES: usize = 4 * size_of::<WeightGroup>();

/// One group of columns for the 16 rows of a panel.
#[derive(Clone, Copy)]
#[repr(C, align(32))]
struct WeightGroup {
    pairs: [[[i8; 2]; LANES]; PAIRS],
    scales: [bf16; LANES],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct InputGroup {
    pairs: [[i16; 2]; PAIRS],
    scale: f32,
}

pub struct Int8Panels {
    /// For each set of panels and each group, that group of each panel: the kernel reads one stream.
    weights: Vec<[WeightGroup; MAX_PANELS]>,
    groups: usize,
}

impl Int8Panels {
    pub fn pack(pool: &Pool, rows: &[(&Int8Matrix, usize)]) -> Self {
        let (columns, groups) = (rows[0].0.columns, rows[0].0.groups());
        let blank = WeightGroup { pairs: [[[0; 2]; LANES]; PAIRS], scales: [bf16::ZERO; LANES] };
        let mut weights = vec![[blank; MAX_PANELS]; panel_count(rows.len()) / MAX_PANELS * groups];
        pool.each_chunk(&mut weights, groups, |set, packed| {
            for (index, (matrix, row)) in rows[set * SET_ROWS..].iter().take(SET_ROWS).enumerate() {
                let values = matrix.values[row * columns..][..columns].chunks(INT8_GROUP);
                for ((packed, values), scale) in packed.iter_mut().zip(values).zip(&matrix.scales[row * groups..]) {
                    let (packed, lane) = (&mut packed[index / LANES], index % LANES);
                    let (pairs, odd) = values.as_chunks();
                    packed.pairs.iter_mut().zip(pairs).for_each(|(vector, pair)| vector[lane] = *pair);
                    if let [last] = odd {
                        packed.pairs[pairs.len()][lane] = [*last, 0];
                    }
                    packed.scales[lane] = *scale;
                }
            }
        });
        Self { weights, groups }
    }
}

impl Panels for Int8Panels {
    type Segment = InputGroup;
    const SEGMENT: usize = INT8_GROUP;
    const BLANK: InputGroup = InputGroup { pairs: [[0; 2]; PAIRS], scale: 0.0 };

    fn with_scratch(work: impl FnOnce(&mut Vec<InputGroup>)) {
        thread_local!(static SCRATCH: RefCell<Vec<InputGroup>> = RefCell::default());
        SCRATCH.with_borrow_mut(work);
    }

    #[inline(always)]
    fn prepare<S: Simd>(_: S, inputs: &[f32], out: &mut InputGroup) {
        match inputs.first_chunk() {
            Some(whole) => quantize(whole, out),
            None => {
                let mut padded = [0.0; INT8_GROUP];
                padded[..inputs.len()].copy_from_slice(inputs);
                quantize(&padded, out);
            }
        }
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant indexes keep the sums in registers")]
    fn multiply<S: Simd, const R: usize>(
        &self,
        simd: S,
        first: usize,
        tile: &[InputGroup],
        height: usize,
    ) -> Sums<S, R> {
        let mut totals = [[simd.splat(0.0); R]; MAX_PANELS];
        for (group, set) in self.weights[first / MAX_PANELS * self.groups..][..self.groups].iter().enumerate() {
            let inputs: &[InputGroup; R] = tile[group * height..].first_chunk().expect("a tile has R rows");
            let weights = &set[first % MAX_PANELS..][..S::PANELS];
            let mut sums = [[simd.zero_ints(); R]; MAX_PANELS];
            for pair in 0..PAIRS {
                let mut vectors = [simd.widen(&weights[0].pairs[pair]); MAX_PANELS];
                for panel in 0..S::PANELS {
                    simd.prefetch((&raw const weights[panel].pairs[pair]).cast::<u8>().wrapping_add(PREFETCH_BYTES));
                    vectors[panel] = simd.widen(&weights[panel].pairs[pair]);
                }
                for row in 0..R {
                    for panel in 0..S::PANELS {
                        sums[panel][row] = simd.dot_add(sums[panel][row], vectors[panel], &inputs[row].pairs[pair]);
                    }
                }
            }
            for panel in 0..S::PANELS {
                let scales = simd.load_bf16(&weights[panel].scales);
                for row in 0..R {
                    let scales = simd.mul(scales, simd.splat(inputs[row].scale));
                    totals[panel][row] = simd.mul_add(simd.to_floats(sums[panel][row]), scales, totals[panel][row]);
                }
            }
        }
        totals
    }

    fn weight(&self, row: usize, column: usize) -> f32 {
        let (group, lane) =
            (&self.weights[row / SET_ROWS * self.groups + column / INT8_GROUP][row % SET_ROWS / LANES], row % LANES);
        f32::from(group.pairs[column % INT8_GROUP / 2][lane][column % 2]) * group.scales[lane].to_f32()
    }
}

#[inline(always)]
fn quantize(inputs: &[f32; INT8_GROUP], out: &mut InputGroup) {
    const LARGEST: f32 = i16::MAX as f32;
    // Adding this rounds to the nearest integer, and leaves it in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    // Magnitudes order as their bits do, with NaN on top, so a NaN reaches the output through the scale.
    let mut largest = 1e-20f32.to_bits();
    for input in inputs {
        largest = largest.max(input.abs().to_bits());
    }
    out.scale = f32::from_bits(largest) / LARGEST;
    let inverse = 1.0 / out.scale;
    for (value, input) in out.pairs.as_flattened_mut().iter_mut().zip(inputs) {
        *value = (input * inverse + ROUNDER).to_bits() as i16;
    }
}
