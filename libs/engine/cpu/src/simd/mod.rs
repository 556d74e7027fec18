//! Vectors of 16 lanes: one AVX-512 register, two of AVX2, or a plain array.
//!
//! A value of a [`Simd`] type proves that the processor has its instructions, so kernels are safe code. They
//! must be `#[inline(always)]` all the way down from [`dispatch`], which is what enables the instructions.

#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
pub mod avx512;
mod kernels;
pub mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::Range;

use bytemuck::Pod;
use gauntlet_checkpoint::quantization::ROUNDER;
use half::{bf16, f16};

pub use self::kernels::{Kernels, UnavailableKernels};
pub(crate) use self::kernels::{dispatch, dispatch_among, dispatch_integers};

pub const LANES: usize = 16;
/// An E4M3 code is read as an f16, whose exponent bias is 8 higher, so it comes out 2⁸ times too small.
pub const FP8_DIVISOR: f32 = 256.0;
/// Adding this rounds to an integer, and leaves that integer plus the exponent bias in the low bits.
const EXPONENT_ROUNDER: f32 = 12_582_912.0 + 127.0;

/// The shape of a block of sums that fits in the registers along with its operands. It has at most 12 rows.
pub struct TileShape {
    pub rows: usize,
    pub panels: usize,
}

pub trait Simd: Copy + Sync {
    type Floats: Copy;
    /// One 32-bit integer in each lane, or a pair of 16-bit ones.
    type Ints: Copy;
    const FLOAT_TILE: TileShape;
    /// The tile for integer weights that are unpacked in registers. `UNPACKED_TILE` is for those unpacked beforehand.
    const PACKED_TILE: TileShape;
    const UNPACKED_TILE: TileShape;
    /// Whether the processor can add vectors while all its multipliers are busy.
    const SPARE_ADDERS: bool = false;

    /// Runs `kernel` as a function of its own, compiled with these instructions.
    fn enabled<T>(self, kernel: impl FnOnce() -> T) -> T;

    fn splat(self, value: f32) -> Self::Floats;
    fn load(self, values: &[f32; LANES]) -> Self::Floats;
    fn load_f16(self, values: &[f16; LANES]) -> Self::Floats;
    fn load_bf16(self, values: &[bf16; LANES]) -> Self::Floats;
    fn load_i8(self, values: &[i8; LANES]) -> Self::Floats;
    /// Each E4M3 number, divided by [`FP8_DIVISOR`].
    fn load_fp8(self, codes: &[i8; LANES]) -> Self::Floats;
    fn to_array(self, vector: Self::Floats) -> [f32; LANES];

    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// Returns `b` in lanes where either is NaN.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// Returns `b` in lanes where either is NaN.
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// a × b + c, rounded once.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// Moves each lane's lowest 9 bits into its sign and exponent.
    fn low_bits_as_exponent(self, vector: Self::Floats) -> Self::Floats;
    /// Each lane's lowest 16 bits.
    fn low_halves(self, vector: Self::Floats) -> [i16; LANES];

    fn zero_ints(self) -> Self::Ints;
    fn splat_pair(self, pair: [i16; 2]) -> Self::Ints;
    fn load_ints(self, values: &[i32; LANES]) -> Self::Ints;
    /// Loads each value into both halves of its lane.
    fn load_twice(self, values: &[i16; LANES]) -> Self::Ints;
    fn ints_to_array(self, ints: Self::Ints) -> [i32; LANES];
    /// For each 16-bit integer, ((it << shift) & mask) × multiplier / 2¹⁵, with halves rounded up.
    fn scale_field(self, pairs: Self::Ints, shift: i32, mask: i16, multipliers: Self::Ints) -> Self::Ints;
    /// Each lane holds two 16-bit numbers. This adds `a0 * b0 + a1 * b1` to the lane's sum, wrapping on overflow.
    fn dot_add(self, sums: Self::Ints, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn sub_ints(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// Moves each odd lane into the even lane below it, and zeroes the odd lanes.
    fn odd_lanes_down(self, ints: Self::Ints) -> Self::Ints;
    fn add_pairs(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn to_floats(self, ints: Self::Ints) -> Self::Floats;

    /// Prefetching is only a hint, so `address` need not be valid.
    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}

    /// As [`Self::prefetch`], to the second-level cache.
    #[inline(always)]
    fn prefetch_far(self, _address: *const u8) {}

    /// Loads the first 16 of `values`, padded with zeros if there are fewer.
    #[inline(always)]
    fn read(self, values: &[f32]) -> Self::Floats {
        match values.first_chunk() {
            Some(whole) => self.load(whole),
            None => {
                let mut padded = [0.0; LANES];
                copy_few(values, &mut padded);
                self.load(&padded)
            }
        }
    }

    /// Writes as many lanes as `out` has room for.
    #[inline(always)]
    fn write(self, vector: Self::Floats, out: &mut [f32]) {
        match out.first_chunk_mut() {
            Some(whole) => *whole = self.to_array(vector),
            None => copy_few(&self.to_array(vector), out),
        }
    }

    /// The nearest integers to `vector` × `factor`, which must fit.
    #[inline(always)]
    fn round(self, vector: Self::Floats, factor: f32) -> [i16; LANES] {
        self.low_halves(self.mul_add(vector, self.splat(factor), self.splat(ROUNDER)))
    }

    /// Adds each lane to the one 8 above it, then 4, 2 and 1. Every instruction set uses this order, to get the same
    /// bits.
    fn sum(self, vector: Self::Floats) -> f32;
    fn highest(self, vector: Self::Floats) -> f32;

    /// Returns 2 to the power of x × `factor`, for x ≤ 0. The error is 4 parts in a million, which is finer than 16
    /// bits can hold. As in [`Self::exp`], results are clamped above the subnormal range.
    #[inline(always)]
    fn rough_exp2(self, x: Self::Floats, factor: f32) -> Self::Floats {
        let (x, factor) = (self.max(self.splat(-86.0 / factor), x), self.splat(factor));
        let shifted = self.mul_add(x, factor, self.splat(EXPONENT_ROUNDER));
        let rest = self.mul_add(x, factor, self.sub(self.splat(EXPONENT_ROUNDER), shifted));
        let series = self.polynomial(rest, &[0.009_582_85, 0.055_906_42, 0.240_240_99, 0.693_124_2, 1.0]);
        self.mul(series, self.low_bits_as_exponent(shifted))
    }

    /// eˣ = 2ⁿ eʳ with |r| ≤ ln 2 / 2, to about 2 units in the last place. Inputs are held within ±60, which
    /// keeps later products clear of the slow subnormal range.
    #[inline(always)]
    fn exp(self, x: Self::Floats) -> Self::Floats {
        const LN_2_HIGH: f32 = 355.0 / 512.0;
        const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
        let x = self.min(self.splat(60.0), self.max(self.splat(-60.0), x));
        let shifted = self.mul_add(x, self.splat(std::f32::consts::LOG2_E), self.splat(EXPONENT_ROUNDER));
        let n = self.sub(shifted, self.splat(EXPONENT_ROUNDER));
        let r = self.mul_add(n, self.splat(-LN_2_LOW), self.mul_add(n, self.splat(-LN_2_HIGH), x));
        let series = self.polynomial(r, &[1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0]);
        self.mul(series, self.low_bits_as_exponent(shifted))
    }

    /// `coefficients` has the highest power first.
    #[inline(always)]
    fn polynomial(self, x: Self::Floats, coefficients: &[f32]) -> Self::Floats {
        let mut value = self.splat(coefficients[0]);
        for &coefficient in &coefficients[1..] {
            value = self.mul_add(value, x, self.splat(coefficient));
        }
        value
    }
}

/// This is kept out of line, or the compiler would send whole vectors through the same `memcpy`.
#[cold]
#[inline(never)]
fn copy_few(from: &[f32], to: &mut [f32]) {
    to.iter_mut().zip(from).for_each(|(to, from)| *to = *from);
}

/// A type that floats are stored in.
pub trait Element: Pod + Send + Sync {
    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Floats;
}

impl Element for f32 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Floats {
        simd.load(values)
    }
}

impl Element for f16 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Floats {
        simd.load_f16(values)
    }
}

impl Element for bf16 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Floats {
        simd.load_bf16(values)
    }
}

/// The codes of fp8 weights.
impl Element for i8 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Floats {
        simd.load_fp8(values)
    }
}

/// Runs `$body` with `$rows` (from 1 to `$most`) as the constant `$R`, so that accumulators can stay in registers.
macro_rules! with_rows {
    ($most:expr, $rows:expr, |$R:ident| $body:expr) => {
        $crate::simd::with_rows!($most, $rows, |$R| $body, 1 2 3 4 5 6 7 8 9 10 11 12)
    };
    ($most:expr, $rows:expr, |$R:ident| $body:expr, $($count:literal)*) => {
        match $rows {
            $($count if const { $count <= $most } => {
                const $R: usize = $count;
                $body
            })*
            _ => unreachable!("a tile has too many rows"),
        }
    };
}
pub(crate) use with_rows;

/// Cuts `rows` into the fewest tiles of at most `most`, of nearly equal height.
#[inline(always)]
pub fn tiles(rows: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    let count = rows.div_ceil(most);
    let height = if count <= 1 { rows } else { rows.div_ceil(count) };
    (0..count).map(move |tile| tile * height..rows.min((tile + 1) * height))
}
