//! Matrix products. Weights are packed in panels of 16 outputs, one to a lane, so that no sum crosses lanes.
//! Inputs are packed in tiles of as many rows as there are accumulators.

use std::ops::Range;

use gauntlet_checkpoint::Dtype;
use gauntlet_engine::{Output, Weights};
use half::bf16;

use crate::float_gemm::FloatPanels;
use crate::int8_gemm::Int8Panels;
use crate::pool::{Disjoint, Pool};
use crate::rows::grown;
use crate::simd::{LANES, MAX_PANELS, Simd, dispatch, tile_height, with_rows};
use crate::{Cpu, Rows};

/// A task's inputs stay in the second-level cache while its panels stream past them.
const INPUT_BYTES_PER_TASK: usize = 320 << 10;
/// Enough that threads finish together, and few enough that each reads long runs of weights.
const TASKS_PER_THREAD: usize = 6;

pub type Sums<S, const R: usize> = [[<S as Simd>::Floats; R]; MAX_PANELS];

/// Panels for a matrix of `rows`, with blank ones so that a kernel never runs off the end.
pub fn panel_count(rows: usize) -> usize {
    rows.div_ceil(LANES).next_multiple_of(MAX_PANELS)
}

/// Weights in one format, with their kernel.
pub trait Panels: Sync {
    /// `SEGMENT` consecutive inputs of one row, as the kernel reads them.
    type Segment: Copy + Send + Sync + 'static;
    const SEGMENT: usize;
    const BLANK: Self::Segment;

    fn with_scratch(work: impl FnOnce(&mut Vec<Self::Segment>));
    /// `inputs` may be short, at the end of a row.
    fn prepare<S: Simd>(simd: S, inputs: &[f32], out: &mut Self::Segment);
    /// `S::PANELS` panels from `first` on, times the first `R` rows of a tile that has `height` for each segment.
    fn multiply<S: Simd, const R: usize>(
        &self,
        simd: S,
        first: usize,
        tile: &[Self::Segment],
        height: usize,
    ) -> Sums<S, R>;
    fn weight(&self, row: usize, column: usize) -> f32;
}

pub struct Matrix {
    rows: usize,
    columns: usize,
    format: Format,
}

enum Format {
    Int8(Int8Panels),
    Bf16(FloatPanels<bf16>),
    F32(FloatPanels<f32>),
}

macro_rules! with_panels {
    ($matrix:expr, |$panels:ident| $body:expr) => {
        match &$matrix.format {
            Format::Int8($panels) => $body,
            Format::Bf16($panels) => $body,
            Format::F32($panels) => $body,
        }
    };
}

impl Matrix {
    pub(crate) fn pack(pool: &Pool, weights: &Weights) -> Self {
        match weights {
            Weights::Int8(parts) => {
                let rows: Vec<_> = parts.iter().flat_map(|part| (0..part.rows).map(move |row| (part, row))).collect();
                Self {
                    rows: rows.len(),
                    columns: parts[0].columns,
                    format: Format::Int8(Int8Panels::pack(pool, &rows)),
                }
            }
            Weights::Float(parts) => {
                let rows: Vec<_> =
                    parts.iter().flat_map(|part| (0..part.shape()[0]).map(move |row| (part, row))).collect();
                let format = if parts.iter().all(|part| part.dtype() == Dtype::BF16) {
                    Format::Bf16(FloatPanels::pack(pool, &rows, bf16::from_f32))
                } else {
                    Format::F32(FloatPanels::pack(pool, &rows, |weight| weight))
                };
                Self { rows: rows.len(), columns: parts[0].shape()[1], format }
            }
        }
    }

    pub(crate) fn columns(&self) -> usize {
        self.columns
    }

    pub(crate) fn read_row(&self, row: usize, mode: Output, out: &mut [f32]) {
        if mode == Output::Replace {
            out.fill(0.0);
        }
        with_panels!(self, |panels| out
            .iter_mut()
            .enumerate()
            .for_each(|(column, out)| *out += panels.weight(row, column)));
    }
}

pub fn apply(cpu: &Cpu, input: &Rows, matrix: &Matrix, bias: Option<&[f32]>, mode: Output, out: &mut Rows) {
    assert_eq!(input.width(), matrix.columns);
    let out = Disjoint::new(out.reshape(input.count(), matrix.rows));
    let target = Target { out, rows: input.count(), width: matrix.rows, bias, mode };
    with_panels!(matrix, |panels| multiply(cpu, input, panels, &target));
}

struct Target<'a> {
    out: Disjoint<'a, f32>,
    rows: usize,
    width: usize,
    bias: Option<&'a [f32]>,
    mode: Output,
}

fn multiply<P: Panels>(cpu: &Cpu, input: &Rows, panels: &P, target: &Target<'_>) {
    let height = dispatch!(cpu.kernels, |simd| tile_height(simd, input.count()));
    let (tile_count, tile_length) = (input.count().div_ceil(height), input.width().div_ceil(P::SEGMENT) * height);
    P::with_scratch(|scratch| {
        let tiles = grown(scratch, tile_count * tile_length, P::BLANK);
        cpu.pool.each_chunk(tiles, tile_length, |index, tile| {
            let rows = index * height..input.count().min((index + 1) * height);
            dispatch!(cpu.kernels, |simd| prepare_tile::<_, P>(simd, input, rows, height, tile));
        });

        let bands = size_of_val(tiles).div_ceil(INPUT_BYTES_PER_TASK).min(tile_count);
        let panel_sets = panel_count(target.width) / MAX_PANELS;
        let stripes = panel_sets.min(cpu.pool.threads() * TASKS_PER_THREAD);
        let share = |index: usize, parts: usize, total: usize| index * total / parts..(index + 1) * total / parts;
        cpu.pool.run(bands * stripes, |task| {
            let (band, stripe) = (share(task / stripes, bands, tile_count), share(task % stripes, stripes, panel_sets));
            let stripe = stripe.start * MAX_PANELS..stripe.end * MAX_PANELS;
            let band_tiles = &tiles[band.start * tile_length..band.end * tile_length];
            let work =
                Work { panels, stripe, tiles: band_tiles, tile_length, height, first_row: band.start * height, target };
            dispatch!(cpu.kernels, |simd| work.run(simd));
        });
    });
}

#[inline(always)]
fn prepare_tile<S: Simd, P: Panels>(simd: S, input: &Rows, rows: Range<usize>, height: usize, tile: &mut [P::Segment]) {
    for (offset, row) in rows.enumerate() {
        for (segment, inputs) in input.row(row).chunks(P::SEGMENT).enumerate() {
            P::prepare(simd, inputs, &mut tile[segment * height + offset]);
        }
    }
}

/// A band of rows times a stripe of panels.
struct Work<'a, P: Panels> {
    panels: &'a P,
    stripe: Range<usize>,
    tiles: &'a [P::Segment],
    tile_length: usize,
    height: usize,
    first_row: usize,
    target: &'a Target<'a>,
}

impl<P: Panels> Work<'_, P> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        for first in self.stripe.clone().step_by(S::PANELS) {
            for (index, tile) in self.tiles.chunks(self.tile_length).enumerate() {
                let first_row = self.first_row + index * self.height;
                with_rows!(S, self.height.min(self.target.rows - first_row), |R| {
                    let sums = self.panels.multiply::<S, R>(simd, first, tile, self.height);
                    for (panel, sums) in (first..).zip(&sums[..S::PANELS]) {
                        self.write(simd, first_row, panel, sums);
                    }
                });
            }
        }
    }

    #[inline(always)]
    fn write<S: Simd>(&self, simd: S, first_row: usize, panel: usize, sums: &[S::Floats]) {
        let Target { out, width, bias, mode, .. } = self.target;
        let columns = (*width).min(panel * LANES)..(*width).min((panel + 1) * LANES);
        let bias = match bias {
            Some(bias) => simd.read(&bias[columns.clone()]),
            None => simd.splat(0.0),
        };
        for (row, &sum) in (first_row..).zip(sums) {
            // SAFETY: no other task has both this band of rows and this stripe of columns.
            #[allow(unsafe_code)]
            let out = unsafe { out.part(row * width + columns.start..row * width + columns.end) };
            let value = simd.add(sum, bias);
            simd.write(if *mode == Output::Add { simd.add(simd.read(out), value) } else { value }, out);
        }
    }
}
