#![allow(unsafe_code)]

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::cast;
use half::{bf16, f16};

use super::x86::intrinsics;
use super::{LANES, Simd, TileShape};

/// A value of this type can exist only on a processor that has these instructions. With VNNI, [`Simd::dot_add`] is one
/// instruction instead of two.
#[derive(Clone, Copy, Debug)]
pub struct Avx512<const VNNI: bool, const SPARE_ADDERS: bool>(());

impl<const VNNI: bool, const SPARE_ADDERS: bool> Avx512<VNNI, SPARE_ADDERS> {
    pub fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && (!VNNI || is_x86_feature_detected!("avx512vnni")))
        .then_some(Self(()))
    }

    pub fn plain(self) -> Avx512<false, false> {
        Avx512(())
    }
}

type Floats = __m512;
type Ints = __m512i;

// The integer kernels fill every register, and only fit in the order in which they are written. Given intrinsics or
// `pure` assembly, the compiler splits, regroups and moves these instructions until sums spill to the stack.

#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn add_pairs(a: Ints, b: Ints) -> Ints {
    let sums;
    // SAFETY: it touches only these three registers.
    unsafe {
        asm!("vpaddw {}, {}, {}", lateout(zmm_reg) sums, in(zmm_reg) a, in(zmm_reg) b, options(nomem, nostack, preserves_flags))
    };
    sums
}

#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn fused_dot_add(mut sums: Ints, a: Ints, b: Ints) -> Ints {
    // SAFETY: it touches only these three registers.
    unsafe {
        asm!("vpdpwssd {}, {}, {}", inout(zmm_reg) sums, in(zmm_reg) a, in(zmm_reg) b, options(nomem, nostack, preserves_flags))
    };
    sums
}

#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn split_dot_add(mut sums: Ints, a: Ints, b: Ints) -> Ints {
    let _product: Ints;
    // SAFETY: it touches only these four registers.
    unsafe {
        asm!(
            "vpmaddwd {product}, {a}, {b}",
            "vpaddd {sums}, {sums}, {product}",
            product = out(zmm_reg) _product,
            sums = inout(zmm_reg) sums,
            a = in(zmm_reg) a,
            b = in(zmm_reg) b,
            options(nomem, nostack, preserves_flags),
        )
    };
    sums
}

impl<const VNNI: bool, const SPARE_ADDERS: bool> Simd for Avx512<VNNI, SPARE_ADDERS> {
    type Floats = Floats;
    type Ints = Ints;
    const FLOAT_TILE: TileShape = TileShape { rows: 12, panels: 2 };
    const PACKED_TILE: TileShape = TileShape { rows: 8, panels: 2 };
    /// Winograd's form needs four more registers, so it gets one row less. A wide tile needs the fewest broadcasts for
    /// each sum.
    const UNPACKED_TILE: TileShape = TileShape { rows: if SPARE_ADDERS { 5 } else { 6 }, panels: 4 };
    const SPARE_ADDERS: bool = SPARE_ADDERS;

    #[inline(always)]
    fn enabled<T>(self, kernel: impl FnOnce() -> T) -> T {
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn run<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn run_with_vnni<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        // SAFETY: `self` came from `detect`.
        unsafe { if const { VNNI } { run_with_vnni(kernel) } else { run(kernel) } }
    }

    intrinsics! {
        fn splat(value: f32) -> Floats { _mm512_set1_ps(value) }
        // The plain conversion suppresses exceptions, which keeps it from reading straight from memory.
        fn load_f16(values: &[f16; LANES]) -> Floats { _mm512_cvt_roundph_ps::<_MM_FROUND_CUR_DIRECTION>(cast(*values)) }
        fn load_bf16(values: &[bf16; LANES]) -> Floats {
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(cast(*values))))
        }
        fn load_i8(values: &[i8; LANES]) -> Floats { _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(cast(*values))) }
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
        fn low_halves(vector: Floats) -> [i16; LANES] { cast(_mm512_cvtepi32_epi16(_mm512_castps_si512(vector))) }
        fn zero_ints() -> Ints { _mm512_setzero_si512() }
        fn splat_pair(pair: [i16; 2]) -> Ints { _mm512_set1_epi32(cast(pair)) }
        fn load_twice(values: &[i16; LANES]) -> Ints {{
            let once = _mm512_cvtepu16_epi32(cast(*values));
            _mm512_or_si512(once, _mm512_slli_epi32::<16>(once))
        }}
        fn scale_field(pairs: Ints, shift: i32, mask: i16, multipliers: Ints) -> Ints {{
            let shifted = _mm512_sll_epi16(pairs, _mm_cvtsi32_si128(shift));
            _mm512_mulhrs_epi16(_mm512_and_si512(shifted, _mm512_set1_epi16(mask)), multipliers)
        }}
        fn dot_add(sums: Ints, a: Ints, b: Ints) -> Ints {
            if const { VNNI } { fused_dot_add(sums, a, b) } else { split_dot_add(sums, a, b) }
        }
        fn sub_ints(a: Ints, b: Ints) -> Ints { _mm512_sub_epi32(a, b) }
        fn odd_lanes_down(ints: Ints) -> Ints { _mm512_srli_epi64::<32>(ints) }
        fn add_pairs(a: Ints, b: Ints) -> Ints { add_pairs(a, b) }
        fn to_floats(ints: Ints) -> Floats { _mm512_cvtepi32_ps(ints) }
    }
}
