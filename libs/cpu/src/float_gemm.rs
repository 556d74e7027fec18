//! Float weights, and the float kernel that attention uses too.

use std::cell::RefCell;
use std::ops::Range;

use gauntlet_checkpoint::Tensor;

use crate::linear::{Panels, Sums, panel_count};
use crate::pool::Pool;
use crate::simd::{Element, LANES, MAX_PANELS, Simd};

/// sums\[r\] += Σₖ scalars\[r\]\[k\] × vectors\[k\], for each k of `steps` in order.
#[inline(always)]
pub fn accumulate<S: Simd, E: Element, const R: usize>(
    simd: S,
    sums: &mut [S::Floats; R],
    scalars: &[[f32; LANES]],
    vectors: &[[E; LANES]; LANES],
    steps: Range<usize>,
) {
    let scalars: &[_; R] = scalars.first_chunk().expect("a row of scalars for each sum");
    macro_rules! take {
        ($($step:expr),*) => {$(
            let vector = E::load(simd, &vectors[$step]);
            for row in 0..R {
                sums[row] = simd.mul_add(simd.splat(scalars[row][$step]), vector, sums[row]);
            }
        )*};
    }
    // Spelled out, every address is a constant offset, which the processor fuses with its multiply-add.
    if steps.start == 0 && steps.end >= LANES {
        take!(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    } else {
        for step in steps.start..steps.end.min(LANES) {
            take!(step);
        }
    }
}

/// For each panel and each 16 columns, one vector for each column.
pub struct FloatPanels<E> {
    squares: Vec<[[E; LANES]; LANES]>,
    segments: usize,
}

impl<E: Element> FloatPanels<E> {
    pub fn pack(pool: &Pool, rows: &[(&Tensor, usize)], convert: impl Fn(f32) -> E + Sync) -> Self {
        let columns = rows[0].0.shape()[1];
        let segments = columns.div_ceil(LANES);
        let mut squares = vec![[[E::zeroed(); LANES]; LANES]; panel_count(rows.len()) * segments];
        pool.each_chunk(&mut squares, segments, |panel, squares| {
            let mut weights = vec![0.0; columns];
            for (lane, (tensor, row)) in rows.iter().skip(panel * LANES).take(LANES).enumerate() {
                tensor.read(row * columns, &mut weights);
                squares
                    .as_flattened_mut()
                    .iter_mut()
                    .zip(&weights)
                    .for_each(|(vector, &weight)| vector[lane] = convert(weight));
            }
        });
        Self { squares, segments }
    }
}

impl<E: Element + Into<f32>> Panels for FloatPanels<E> {
    type Segment = [f32; LANES];
    const SEGMENT: usize = LANES;
    const BLANK: Self::Segment = [0.0; LANES];

    fn with_scratch(work: impl FnOnce(&mut Vec<Self::Segment>)) {
        thread_local!(static SCRATCH: RefCell<Vec<[f32; LANES]>> = RefCell::default());
        SCRATCH.with_borrow_mut(work);
    }

    #[inline(always)]
    fn prepare<S: Simd>(simd: S, inputs: &[f32], out: &mut Self::Segment) {
        *out = simd.to_array(simd.read(inputs));
    }

    #[inline(always)]
    fn multiply<S: Simd, const R: usize>(
        &self,
        simd: S,
        first: usize,
        tile: &[Self::Segment],
        height: usize,
    ) -> Sums<S, R> {
        let mut all = [[simd.splat(0.0); R]; MAX_PANELS];
        for (panel, out) in (first..).zip(&mut all[..S::PANELS]) {
            let mut sums = [simd.splat(0.0); R];
            for (segment, square) in self.squares[panel * self.segments..][..self.segments].iter().enumerate() {
                accumulate(simd, &mut sums, &tile[segment * height..], square, 0..LANES);
            }
            *out = sums;
        }
        all
    }

    fn weight(&self, row: usize, column: usize) -> f32 {
        self.squares[row / LANES * self.segments + column / LANES][column % LANES][row % LANES].into()
    }
}
