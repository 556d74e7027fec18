//! Prefetching for a later phase. A phase that is bound by arithmetic leaves memory idle, so it fetches what a phase
//! that is bound by memory will read.

use crate::buffer::CACHE_LINE;
use crate::simd::Simd;

const PIECE_BYTES: usize = 8 * CACHE_LINE;

/// Memory to fetch to the second-level cache, a few pieces at a time. Zen 5 drops most of a longer burst of prefetches.
#[derive(Default)]
pub struct PrefetchQueue {
    pieces: Vec<*const u8>,
    issued: usize,
    per_turn: usize,
}

impl PrefetchQueue {
    #[inline(always)]
    pub fn clear(&mut self) {
        self.pieces.clear();
        self.issued = 0;
    }

    #[inline(always)]
    pub fn push<T>(&mut self, items: &[T]) {
        let start = items.as_ptr().cast::<u8>();
        self.pieces
            .extend((0..size_of_val(items).div_ceil(PIECE_BYTES)).map(|it| start.wrapping_add(it * PIECE_BYTES)));
    }

    /// Divides the pieces evenly among this many calls of [`Self::issue`].
    #[inline(always)]
    pub fn spread_over(&mut self, turns: usize) {
        self.per_turn = self.pieces.len().div_ceil(turns.max(1));
    }

    #[inline(always)]
    pub fn issue<S: Simd>(&mut self, simd: S) {
        let end = self.pieces.len().min(self.issued + self.per_turn);
        for piece in &self.pieces[self.issued..end] {
            (0..PIECE_BYTES).step_by(CACHE_LINE).for_each(|at| simd.prefetch_far(piece.wrapping_add(at)));
        }
        self.issued = end;
    }
}
