//! What a linear layer needs from the kernel of each weight format.
//!
//! A panel is 16 rows of weights, one for each lane, and a set is four panels. A band is the input rows of one task.

use bytemuck::Pod;

use crate::buffer::AlignedBuffer;
use crate::prefetch::PrefetchQueue;
use crate::simd::{LANES, Simd};

pub const SET_PANELS: usize = 4;
pub const SET_ROWS: usize = SET_PANELS * LANES;

/// One row's sums for a set.
pub type Sums = [[f32; LANES]; SET_PANELS];

/// Receives the sums of some of a band's rows, and the index of the first. It is called after each tile, so that its
/// stores overlap with the next tile's arithmetic.
pub type EpilogueFn<'a> = &'a dyn Fn(usize, &mut [Sums]);

/// Prepared inputs: the first segment of every row, then the second, and so on.
pub struct Band<'a, Segment> {
    pub segments: &'a [Segment],
    pub all_rows: usize,
    pub first_row: usize,
    pub terms: &'a [RowTerms],
}

/// What the integer kernels need to know of a whole row of inputs.
#[derive(Clone, Copy, Default)]
pub struct RowTerms {
    /// The divisor that the row was rounded with.
    pub scale: f32,
    /// The term that Winograd's form adds to each of the row's sums.
    pub excess: i32,
}

impl<Segment> Band<'_, Segment> {
    #[inline(always)]
    pub fn rows(&self) -> usize {
        self.terms.len()
    }
    #[inline(always)]
    pub fn tile<const R: usize>(&self, segment: usize, row: usize) -> &[Segment; R] {
        self.segments[segment * self.all_rows + self.first_row + row..].first_chunk().expect("a tile has R rows")
    }
}

/// Weights in one format, with their kernel.
pub trait Panels: Sync {
    /// `SEGMENT` consecutive inputs of one row, as the kernel reads them.
    type Segment: Pod + Send + Sync;
    const SEGMENT: usize;
    const IN_INTEGERS: bool = false;

    /// Converts a row of inputs, and passes each segment to `put` with its index. It may also prefetch the row at
    /// `ahead`.
    fn prepare<S: Simd>(simd: S, row: &[f32], ahead: *const f32, put: impl Fn(usize, Self::Segment)) -> RowTerms;

    /// Multiplies the band by one set, and meanwhile fetches `wanted`.
    fn multiply<S: Simd>(
        &self,
        simd: S,
        set: usize,
        band: &Band<'_, Self::Segment>,
        scratch: &mut AlignedBuffer<u8>,
        wanted: &mut PrefetchQueue,
        finish: EpilogueFn<'_>,
    );

    /// Adds a row of weights, times `factor`.
    fn add_row(&self, row: usize, factor: f32, out: &mut [f32]);
}
