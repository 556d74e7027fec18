#![allow(unsafe_code)]

use std::arch::x86_64::*;

use bytemuck::cast;
use half::{bf16, f16};

use super::{LANES, Simd, intrinsics};

/// Exists only on a processor that has these instructions.
#[derive(Clone, Copy, Debug)]
pub struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl"))
        .then_some(Self(()))
    }

    #[inline(always)]
    pub fn enabled<T>(self, kernel: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn run<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        // SAFETY: `self` came from `detect`.
        unsafe { run(kernel) }
    }
}

type Floats = __m512;
type Ints = __m512i;

impl Simd for Avx512 {
    type Floats = Floats;
    type Ints = Ints;
    type Pairs = Ints;
    const ROWS: usize = 12;
    const PANELS: usize = 2;

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Floats {
        cast(*values)
    }

    #[inline(always)]
    fn to_array(self, vector: Floats) -> [f32; LANES] {
        cast(vector)
    }

    intrinsics! {
        fn splat(value: f32) -> Floats { _mm512_set1_ps(value) }
        fn load_f16(values: &[f16; LANES]) -> Floats { _mm512_cvtph_ps(cast(*values)) }
        fn load_bf16(values: &[bf16; LANES]) -> Floats {
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(cast(*values))))
        }
        fn to_f16(vector: Floats) -> [f16; LANES] { cast(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(vector)) }
        fn add(a: Floats, b: Floats) -> Floats { _mm512_add_ps(a, b) }
        fn sub(a: Floats, b: Floats) -> Floats { _mm512_sub_ps(a, b) }
        fn mul(a: Floats, b: Floats) -> Floats { _mm512_mul_ps(a, b) }
        fn div(a: Floats, b: Floats) -> Floats { _mm512_div_ps(a, b) }
        fn max(a: Floats, b: Floats) -> Floats { _mm512_max_ps(a, b) }
        fn min(a: Floats, b: Floats) -> Floats { _mm512_min_ps(a, b) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { _mm512_fmadd_ps(a, b, c) }
        fn low_bits_as_exponent(vector: Floats) -> Floats {
            _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(vector)))
        }
        fn zero_ints() -> Ints { _mm512_setzero_si512() }
        fn widen(pairs: &[[i8; 2]; LANES]) -> Ints { _mm512_cvtepi8_epi16(cast(*pairs)) }
        fn dot_add(sums: Ints, pairs: Ints, pair: &[i16; 2]) -> Ints {
            _mm512_add_epi32(sums, _mm512_madd_epi16(pairs, _mm512_set1_epi32(cast(*pair))))
        }
        fn to_floats(ints: Ints) -> Floats { _mm512_cvtepi32_ps(ints) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults, wherever it points.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }
}
