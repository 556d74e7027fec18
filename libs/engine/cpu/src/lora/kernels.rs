//! The two products of a low-rank update.

use bytemuck::Pod;

use crate::buffer::{CACHE_LINE, PREFETCH_BYTES};
use crate::panels::{SET_PANELS, Sums};
use crate::simd::{LANES, Simd, tiles, with_rows};

/// Four vectors: consecutive columns of a panel of A, or one rank of each panel of a set of B.
pub type Step<Weight> = [[Weight; LANES]; SET_PANELS];

/// A type that factors are stored in.
pub trait Weight: Pod {
    fn load<S: Simd>(simd: S, vector: &[Self; LANES]) -> S::Floats;
}

impl Weight for i8 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, vector: &[i8; LANES]) -> S::Floats {
        simd.load_i8(vector)
    }
}

impl Weight for f32 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, vector: &[f32; LANES]) -> S::Floats {
        simd.load(vector)
    }
}

/// sums\[r\] = Σₖ inputs\[r\]\[k\] × panel\[k\], for rows of `width`. Each of a step's columns has a sum of its own, so that
/// a single row does not wait for each multiply-add in turn. More rows have registers for only two such sums each, and
/// take two passes.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indexes keep the sums in registers")]
pub fn times_a<S: Simd, W: Weight>(
    simd: S,
    panel: &[Step<W>],
    (inputs, width): (&[f32], usize),
    sums: &mut [[f32; LANES]],
) {
    let (whole, last) = panel.split_at(width / SET_PANELS);
    for rows in tiles(sums.len(), tile_rows::<S>(3)) {
        with_rows!(tile_rows::<S>(3), rows.len(), |R| {
            let row = |row: usize| inputs[(rows.start + row) * width..][..width].as_chunks::<SET_PANELS>();
            let scalars: [_; R] = std::array::from_fn(|index| &row(index).0[..whole.len()]);
            let at_once = if R == 1 { SET_PANELS } else { 2 };
            let mut parts = [[[0.0; LANES]; SET_PANELS]; R];
            for first in (0..SET_PANELS).step_by(at_once) {
                let mut tile = [[simd.splat(0.0); SET_PANELS]; R];
                for at in 0..whole.len() {
                    prefetch::<S, W>(simd, whole[at].as_ptr().cast::<u8>().wrapping_add(PREFETCH_BYTES));
                    for column in 0..at_once {
                        let vector = W::load(simd, &whole[at][first + column]);
                        for index in 0..R {
                            let scalar = simd.splat(scalars[index][at][first + column]);
                            tile[index][column] = simd.mul_add(scalar, vector, tile[index][column]);
                        }
                    }
                }
                for index in 0..R {
                    for column in 0..at_once {
                        parts[index][first + column] = simd.to_array(tile[index][column]);
                    }
                }
            }
            for index in 0..R {
                let mut sum = simd.splat(0.0);
                for part in &parts[index] {
                    sum = simd.add(sum, simd.load(part));
                }
                for (column, &input) in row(index).1.iter().enumerate() {
                    sum = simd.mul_add(simd.splat(input), W::load(simd, &last[0][column]), sum);
                }
                sums[rows.start + index] = simd.to_array(sum);
            }
        });
    }
}

/// Adds reduced rows, which are `width` apart, times one set of B. Each panel reads them from its own first rank on. It
/// prefetches as much from `ahead`.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indexes keep the sums in registers")]
pub fn add_times_b<S: Simd, W: Weight>(
    simd: S,
    steps: &[Step<W>],
    first_ranks: [u16; SET_PANELS],
    (inputs, width): (&[f32], usize),
    ahead: *const u8,
    sums: &mut [Sums],
) {
    for rows in tiles(sums.len(), tile_rows::<S>(SET_PANELS)) {
        with_rows!(tile_rows::<S>(SET_PANELS), rows.len(), |R| {
            let sums: &mut [Sums; R] = sums[rows.start..].first_chunk_mut().expect("a tile has R rows");
            let (mut tile, mut scalars) = ([[simd.splat(0.0); SET_PANELS]; R], [[inputs; SET_PANELS]; R]);
            for row in 0..R {
                for panel in 0..SET_PANELS {
                    tile[row][panel] = simd.load(&sums[row][panel]);
                    let first = (rows.start + row) * width + usize::from(first_ranks[panel]);
                    scalars[row][panel] = &inputs[first..][..steps.len()];
                }
            }
            for step in 0..steps.len() {
                prefetch::<S, W>(simd, ahead.wrapping_add(step * size_of::<Step<W>>()));
                for panel in 0..SET_PANELS {
                    let vector = W::load(simd, &steps[step][panel]);
                    for row in 0..R {
                        tile[row][panel] =
                            simd.mul_add(simd.splat(scalars[row][panel][step]), vector, tile[row][panel]);
                    }
                }
            }
            for row in 0..R {
                for panel in 0..SET_PANELS {
                    sums[row][panel] = simd.to_array(tile[row][panel]);
                }
            }
        });
    }
}

#[inline(always)]
fn prefetch<S: Simd, W>(simd: S, step: *const u8) {
    (0..size_of::<Step<W>>()).step_by(CACHE_LINE).for_each(|at| simd.prefetch(step.wrapping_add(at)));
}

/// How many rows fit the registers, if each takes this many.
const fn tile_rows<S: Simd>(vectors_per_row: usize) -> usize {
    match S::FLOAT_TILE.rows * S::FLOAT_TILE.panels / vectors_per_row {
        0 => 1,
        rows => rows,
    }
}
