#![allow(unsafe_code)]

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::cast;
use half::{bf16, f16};

use super::x86::intrinsics;
use super::{LANES, Simd, TileShape};

/// A value of this type can exist only on a processor that has these instructions.
#[derive(Clone, Copy, Debug)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c"))
            .then_some(Self(()))
    }
}

/// Applies an expression to each of a vector's two registers.
macro_rules! both {
    (|$half:ident| $body:expr) => {
        [
            {
                let $half = 0;
                $body
            },
            {
                let $half = 1;
                $body
            },
        ]
    };
}

#[inline(always)]
fn halves<T: bytemuck::Pod>(values: &T) -> [__m128i; 2] {
    cast(*values)
}

/// This is assembly so that the compiler cannot reorder it and spill sums: see [`super::avx512`].
#[inline]
#[target_feature(enable = "avx2")]
fn split_dot_add(mut sums: __m256i, a: __m256i, b: __m256i) -> __m256i {
    let _product: __m256i;
    // SAFETY: it touches only these four registers.
    unsafe {
        asm!(
            "vpmaddwd {product}, {a}, {b}",
            "vpaddd {sums}, {sums}, {product}",
            product = out(ymm_reg) _product,
            sums = inout(ymm_reg) sums,
            a = in(ymm_reg) a,
            b = in(ymm_reg) b,
            options(nomem, nostack, preserves_flags),
        )
    };
    sums
}

type Floats = [__m256; 2];
type Ints = [__m256i; 2];

impl Simd for Avx2 {
    type Floats = Floats;
    type Ints = Ints;
    const FLOAT_TILE: TileShape = TileShape { rows: 6, panels: 1 };
    const PACKED_TILE: TileShape = TileShape { rows: 4, panels: 1 };
    const UNPACKED_TILE: TileShape = TileShape { rows: 6, panels: 1 };

    #[inline(always)]
    fn enabled<T>(self, kernel: impl FnOnce() -> T) -> T {
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,f16c")]
        fn run<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        // SAFETY: `self` came from `detect`.
        unsafe { run(kernel) }
    }

    intrinsics! {
        fn splat(value: f32) -> Floats { [_mm256_set1_ps(value); 2] }
        fn load_f16(values: &[f16; LANES]) -> Floats { both!(|h| _mm256_cvtph_ps(halves(values)[h])) }
        fn load_bf16(values: &[bf16; LANES]) -> Floats {
            both!(|h| _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(halves(values)[h]))))
        }
        fn load_i8(values: &[i8; LANES]) -> Floats {
            both!(|h| _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(cast::<_, [i64; 2]>(*values)[h]))))
        }
        fn add(a: Floats, b: Floats) -> Floats { both!(|h| _mm256_add_ps(a[h], b[h])) }
        fn sub(a: Floats, b: Floats) -> Floats { both!(|h| _mm256_sub_ps(a[h], b[h])) }
        fn mul(a: Floats, b: Floats) -> Floats { both!(|h| _mm256_mul_ps(a[h], b[h])) }
        fn div(a: Floats, b: Floats) -> Floats { both!(|h| _mm256_div_ps(a[h], b[h])) }
        fn max(a: Floats, b: Floats) -> Floats { both!(|h| _mm256_max_ps(a[h], b[h])) }
        fn min(a: Floats, b: Floats) -> Floats { both!(|h| _mm256_min_ps(a[h], b[h])) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { both!(|h| _mm256_fmadd_ps(a[h], b[h], c[h])) }
        fn low_bits_as_exponent(vector: Floats) -> Floats {
            both!(|h| _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(vector[h]))))
        }
        fn low_halves(vector: Floats) -> [i16; LANES] {{
            let [low, high] = both!(|h| _mm256_and_si256(_mm256_castps_si256(vector[h]), _mm256_set1_epi32(0xffff)));
            cast(_mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packus_epi32(low, high)))
        }}
        fn zero_ints() -> Ints { [_mm256_setzero_si256(); 2] }
        fn splat_pair(pair: [i16; 2]) -> Ints { [_mm256_set1_epi32(cast(pair)); 2] }
        fn load_twice(values: &[i16; LANES]) -> Ints {
            both!(|h| {
                let once = _mm256_cvtepu16_epi32(halves(values)[h]);
                _mm256_or_si256(once, _mm256_slli_epi32::<16>(once))
            })
        }
        fn scale_field(pairs: Ints, shift: i32, mask: i16, multipliers: Ints) -> Ints {
            both!(|h| {
                let shifted = _mm256_sll_epi16(pairs[h], _mm_cvtsi32_si128(shift));
                _mm256_mulhrs_epi16(_mm256_and_si256(shifted, _mm256_set1_epi16(mask)), multipliers[h])
            })
        }
        fn dot_add(sums: Ints, a: Ints, b: Ints) -> Ints { both!(|h| split_dot_add(sums[h], a[h], b[h])) }
        fn sub_ints(a: Ints, b: Ints) -> Ints { both!(|h| _mm256_sub_epi32(a[h], b[h])) }
        fn odd_lanes_down(ints: Ints) -> Ints { both!(|h| _mm256_srli_epi64::<32>(ints[h])) }
        fn add_pairs(a: Ints, b: Ints) -> Ints { both!(|h| _mm256_add_epi16(a[h], b[h])) }
        fn to_floats(ints: Ints) -> Floats { both!(|h| _mm256_cvtepi32_ps(ints[h])) }
    }
}
