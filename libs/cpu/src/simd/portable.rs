//! Plain arrays, for any processor.

use std::array::from_fn;

use half::{bf16, f16};

use super::{LANES, Simd};

#[derive(Clone, Copy, Debug)]
pub struct Portable;

type Floats = [f32; LANES];

impl Simd for Portable {
    type Floats = Floats;
    type Ints = [i32; LANES];
    type Pairs = [[i8; 2]; LANES];
    const ROWS: usize = 2;
    const PANELS: usize = 1;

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

    fn to_array(self, vector: Floats) -> Floats {
        vector
    }

    fn to_f16(self, vector: Floats) -> [f16; LANES] {
        vector.map(f16::from_f32)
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

    fn zero_ints(self) -> Self::Ints {
        [0; LANES]
    }

    fn widen(self, pairs: &[[i8; 2]; LANES]) -> Self::Pairs {
        *pairs
    }

    fn dot_add(self, sums: Self::Ints, pairs: Self::Pairs, pair: &[i16; 2]) -> Self::Ints {
        let product = |lane: usize, half: usize| i32::from(pairs[lane][half]) * i32::from(pair[half]);
        from_fn(|lane| sums[lane] + product(lane, 0) + product(lane, 1))
    }

    fn to_floats(self, ints: Self::Ints) -> Floats {
        ints.map(|int| int as f32)
    }

    fn prefetch(self, _: *const u8) {}
}
