//! Plain arrays, for any processor.

use std::array::from_fn;

use bytemuck::cast;
use gauntlet_checkpoint::Format;
use half::{bf16, f16};

use super::{FP8_DIVISOR, LANES, Simd, TileShape};

#[derive(Clone, Copy, Debug)]
pub struct Portable;

type Floats = [f32; LANES];
type Ints = [i32; LANES];
type Pairs = [[i16; 2]; LANES];

fn fold(mut lanes: Floats, join: impl Fn(f32, f32) -> f32) -> f32 {
    for width in [8, 4, 2, 1] {
        for lane in 0..width {
            lanes[lane] = join(lanes[lane], lanes[lane + width]);
        }
    }
    lanes[0]
}

impl Simd for Portable {
    type Floats = Floats;
    type Ints = Ints;
    const FLOAT_TILE: TileShape = TileShape { rows: 2, panels: 1 };
    const PACKED_TILE: TileShape = TileShape { rows: 1, panels: 1 };
    const UNPACKED_TILE: TileShape = TileShape { rows: 2, panels: 1 };

    fn enabled<T>(self, kernel: impl FnOnce() -> T) -> T {
        kernel()
    }

    fn splat(self, value: f32) -> Floats {
        [value; LANES]
    }

    fn load(self, values: &Floats) -> Floats {
        *values
    }

    fn load_f16(self, values: &[f16; LANES]) -> Floats {
        values.map(f16::to_f32)
    }

    fn load_bf16(self, values: &[bf16; LANES]) -> Floats {
        values.map(bf16::to_f32)
    }

    fn load_i8(self, values: &[i8; LANES]) -> Self::Floats {
        values.map(f32::from)
    }

    fn load_fp8(self, codes: &[i8; LANES]) -> Floats {
        codes.map(|code| Format::Fp8.decode(code) / FP8_DIVISOR)
    }

    fn to_array(self, vector: Floats) -> Floats {
        vector
    }

    fn add(self, a: Floats, b: Floats) -> Floats {
        from_fn(|lane| a[lane] + b[lane])
    }

    fn sub(self, a: Floats, b: Floats) -> Floats {
        from_fn(|lane| a[lane] - b[lane])
    }

    fn mul(self, a: Floats, b: Floats) -> Floats {
        from_fn(|lane| a[lane] * b[lane])
    }

    fn div(self, a: Floats, b: Floats) -> Floats {
        from_fn(|lane| a[lane] / b[lane])
    }

    fn max(self, a: Floats, b: Floats) -> Floats {
        from_fn(|lane| if a[lane] > b[lane] { a[lane] } else { b[lane] })
    }

    fn min(self, a: Floats, b: Floats) -> Floats {
        from_fn(|lane| if a[lane] < b[lane] { a[lane] } else { b[lane] })
    }

    fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats {
        from_fn(|lane| a[lane].mul_add(b[lane], c[lane]))
    }

    fn low_bits_as_exponent(self, vector: Floats) -> Floats {
        vector.map(|value| f32::from_bits(value.to_bits() << 23))
    }

    fn low_halves(self, vector: Floats) -> [i16; LANES] {
        vector.map(|value| value.to_bits() as i16)
    }

    fn sum(self, vector: Floats) -> f32 {
        fold(vector, |a, b| a + b)
    }

    fn highest(self, vector: Floats) -> f32 {
        fold(vector, |a, b| if a > b { a } else { b })
    }

    fn zero_ints(self) -> Ints {
        [0; LANES]
    }

    fn splat_pair(self, pair: [i16; 2]) -> Ints {
        [cast(pair); LANES]
    }

    fn load_ints(self, values: &Ints) -> Ints {
        *values
    }

    fn load_twice(self, values: &[i16; LANES]) -> Ints {
        cast(values.map(|value| [value; 2]))
    }

    fn ints_to_array(self, ints: Ints) -> Ints {
        ints
    }

    fn scale_field(self, pairs: Ints, shift: i32, mask: i16, multipliers: Ints) -> Ints {
        let (pairs, multipliers): ([i16; 2 * LANES], [i16; 2 * LANES]) = (cast(pairs), cast(multipliers));
        let scaled = |at: usize| (i32::from(pairs[at] << shift & mask) * i32::from(multipliers[at]) + (1 << 14)) >> 15;
        cast::<[i16; 2 * LANES], _>(from_fn(|at| scaled(at) as i16))
    }

    fn dot_add(self, sums: Ints, a: Ints, b: Ints) -> Ints {
        let (a, b): (Pairs, Pairs) = (cast(a), cast(b));
        let product = |lane: usize, half: usize| i32::from(a[lane][half]) * i32::from(b[lane][half]);
        from_fn(|lane| sums[lane].wrapping_add(product(lane, 0)).wrapping_add(product(lane, 1)))
    }

    fn sub_ints(self, a: Ints, b: Ints) -> Ints {
        from_fn(|lane| a[lane].wrapping_sub(b[lane]))
    }

    fn odd_lanes_down(self, ints: Ints) -> Ints {
        from_fn(|lane| if lane % 2 == 0 { ints[lane + 1] } else { 0 })
    }

    fn add_pairs(self, a: Ints, b: Ints) -> Ints {
        let (a, b): ([i16; 2 * LANES], [i16; 2 * LANES]) = (cast(a), cast(b));
        cast::<[i16; 2 * LANES], _>(from_fn(|at| a[at].wrapping_add(b[at])))
    }

    fn to_floats(self, ints: Ints) -> Floats {
        ints.map(|int| int as f32)
    }
}
