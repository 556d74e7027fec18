//! Measures this machine's peak memory bandwidth and arithmetic rates, on all of the engine's threads.

use std::hint::black_box;
use std::time::Instant;

use crate::Cpu;
use crate::buffer::PREFETCH_BYTES;
use crate::simd::{LANES, Simd, dispatch, dispatch_integers};

/// This is larger than the caches, so that reading it measures memory.
const READ_BYTES: usize = 512 << 20;
const STEPS: usize = 1 << 21;
/// The most independent sums. Each instruction set uses as many as its registers hold.
const CHAINS: usize = 12;
const TRIALS: usize = 7;

/// Rates per second, each the best of several trials.
#[derive(Clone, Copy, Debug)]
pub struct CpuPeaks {
    pub bytes_read: f64,
    /// Multiply-adds of 16-bit integers, which int8 weights are widened to. One in Winograd's form counts as two.
    pub integer_multiply_adds: f64,
    pub float_multiply_adds: f64,
}

impl Cpu {
    pub fn measure_peaks(&self) -> CpuPeaks {
        let threads = self.pool.threads();
        let memory = vec![[1.0; LANES]; READ_BYTES / size_of::<[f32; LANES]>()];
        let share = memory.len() / threads;
        CpuPeaks {
            bytes_read: self
                .rate(|thread| dispatch!(self.kernels, |simd| read(simd, &memory[thread * share..][..share]))),
            integer_multiply_adds: self.rate(|_| dispatch_integers!(self.kernels, |simd| multiply_integers(simd))),
            float_multiply_adds: self.rate(|_| dispatch!(self.kernels, |simd| multiply_floats(simd))),
        }
    }

    /// `work` returns how much it did, which is the same on each thread.
    fn rate(&self, work: impl Fn(usize) -> usize + Sync) -> f64 {
        let (threads, amount) = (self.pool.threads(), work(0));
        let trial = |_| {
            let start = Instant::now();
            self.pool.run(threads, |thread| _ = black_box(work(thread)));
            (amount * threads) as f64 / start.elapsed().as_secs_f64()
        };
        (0..TRIALS).map(trial).fold(0.0, f64::max)
    }
}

#[inline(always)]
fn read<S: Simd>(simd: S, memory: &[[f32; LANES]]) -> usize {
    let mut sums = [simd.splat(0.0); 4];
    for vectors in memory.as_chunks::<4>().0 {
        for (sum, vector) in sums.iter_mut().zip(vectors) {
            simd.prefetch(vector.as_ptr().cast::<u8>().wrapping_add(PREFETCH_BYTES));
            *sum = simd.add(*sum, simd.load(vector));
        }
    }
    black_box(sums);
    size_of_val(memory)
}

/// A plain product depends on its own sum, so that the compiler cannot hoist it out of the loop. Winograd's additions are
/// assembly, which stays where it is, and as in the kernels they do not wait for a sum.
#[inline(always)]
fn multiply_integers<S: Simd>(simd: S) -> usize {
    let (mut sums, factor) = (black_box([simd.splat_pair([1, 2]); CHAINS]), simd.splat_pair(black_box([3, 4])));
    let (other, is_winograd) =
        (simd.splat_pair(black_box([5, 6])), |chain: usize| S::SPARE_ADDERS && chain.is_multiple_of(2));

    for _ in 0..STEPS {
        for (chain, sum) in sums[..S::FLOAT_TILE.rows].iter_mut().enumerate() {
            *sum = if is_winograd(chain) {
                simd.dot_add(*sum, simd.add_pairs(other, factor), simd.add_pairs(factor, other))
            } else {
                simd.dot_add(*sum, *sum, factor)
            };
        }
    }
    black_box(sums);
    STEPS * (0..S::FLOAT_TILE.rows).map(|chain| if is_winograd(chain) { 4 } else { 2 }).sum::<usize>() * LANES
}

#[inline(always)]
fn multiply_floats<S: Simd>(simd: S) -> usize {
    let (mut sums, factor) = (black_box([simd.splat(1.0); CHAINS]), simd.splat(black_box(0.5)));
    for _ in 0..STEPS {
        for sum in &mut sums[..S::FLOAT_TILE.rows] {
            *sum = simd.mul_add(factor, factor, *sum);
        }
    }
    black_box(sums);
    STEPS * S::FLOAT_TILE.rows * LANES
}
