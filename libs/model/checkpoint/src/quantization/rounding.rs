//! Rounds a group of weights to the nearest codes.
//!
//! A scale is bf16, which has the range of f32, so no group is too small or too large for it. It is rounded
//! up before the codes are chosen, so its own rounding costs no accuracy and nothing is clipped.

use crate::Format;

/// Adding 1.5 × 2²³ rounds to the nearest integer and leaves it in the low bits, which vectorises.
pub const ROUNDER: f32 = 12_582_912.0;

/// Returns the group's scale, or `None` if a weight is NaN or infinite.
pub fn round_group(format: Format, weights: &[f32], codes: &mut [i8]) -> Option<f32> {
    // Non-negative floats sort in the order of their bits, with infinity and NaN last, so an integer maximum finds
    // both.
    let largest = f32::from_bits(weights.iter().fold(0, |top, weight| top.max(weight.abs().to_bits() as i32)) as u32);
    if !largest.is_finite() {
        return None;
    }
    let largest_code = match format {
        Format::Int4 => 7.0,
        Format::Int8 => 127.0,
        Format::Fp8 => 448.0,
    };
    let scale = f32::from_bits((largest / largest_code).max(f32::MIN_POSITIVE).to_bits().next_multiple_of(1 << 16));
    let pairs = codes.iter_mut().zip(weights);
    match format {
        Format::Fp8 => pairs.for_each(|(code, weight)| *code = nearest_e4m3(weight / scale)),
        _ => pairs.for_each(|(code, weight)| *code = (weight / scale + ROUNDER).to_bits() as i8),
    }
    Some(scale)
}

/// Rounds a row of activations to E4M3, with its largest as 448. A row that is not finite stays so.
pub fn round_activations(row: &mut [f32]) {
    let scale = row.iter().fold(1e-20f32, |largest, value| largest.max(value.abs())) / 448.0;
    for value in row.iter_mut().filter(|value| value.is_finite()) {
        *value = Format::Fp8.decode(nearest_e4m3((*value / scale).clamp(-448.0, 448.0))) * scale;
    }
}

/// `value` is within ±448. Ties go to the even code.
#[inline]
fn nearest_e4m3(value: f32) -> i8 {
    const SMALLEST_NORMAL: f32 = 1.0 / 64.0;
    // The last bit of this number is worth 2⁻⁹, the step between subnormal codes, so adding it rounds to that step.
    const SUBNORMAL_ROUNDER: f32 = 16_384.0;
    let bits = value.abs().to_bits() as i32;
    let normal = ((bits + 0x7_ffff + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3);
    let subnormal = (value.abs() + SUBNORMAL_ROUNDER).to_bits() as i32 & 0xf;
    let magnitude = if value.abs() < SMALLEST_NORMAL { subnormal } else { normal };
    (magnitude | (value.to_bits() >> 24 & 0x80) as i32) as i8
}

#[cfg(test)]
mod tests {
    use half::bf16;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const FORMATS: [Format; 3] = [Format::Int4, Format::Int8, Format::Fp8];

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_code_is_nearer_to_a_weight_than_its_own(
            format in prop::sample::select(&FORMATS[..]),
            unit in prop::collection::vec(-1.0f32..1.0, 1..200),
            exponent in -30..30,
        ) {
            let weights: Vec<f32> = unit.iter().map(|weight| weight.powi(5) * 10f32.powi(exponent)).collect();
            let mut codes = vec![0; weights.len()];
            let scale = round_group(format, &weights, &mut codes).unwrap();
            let all = if format == Format::Int4 { -8..=7 } else { -128..=127 };
            for (weight, code) in weights.iter().zip(&codes) {
                let distance = |code| (format.decode(code) - weight / scale).abs();
                prop_assert!(all.contains(code) && distance(*code) <= all.clone().map(distance).fold(f32::MAX, f32::min));
            }
            let top = codes.iter().map(|&code| format.decode(code).abs()).fold(0.0, f32::max);
            prop_assert!(scale == f32::MIN_POSITIVE || [7.0, 126.0, 127.0, 448.0].contains(&top), "{top}");
        }
    }

    #[test]
    fn e4m3_has_its_published_values() {
        let values = [0x01, 0x07, 0x08, 0x38, 0x7e, 0xc4u8 as i8].map(|code| Format::Fp8.decode(code));
        assert_eq!(values, [1.0 / 512.0, 7.0 / 512.0, 1.0 / 64.0, 1.0, 448.0, -3.0]);
        assert!(Format::Fp8.decode(0x7f).is_nan());
    }

    #[test]
    fn zero_and_tiny_groups_get_scales_that_survive_being_stored() {
        for (format, weight) in FORMATS.into_iter().flat_map(|format| [0.0, 1e-44, 1e-30, 1e-8].map(|at| (format, at)))
        {
            let mut codes = [0; 64];
            let stored = bf16::from_f32(round_group(format, &[weight; 64], &mut codes).unwrap());
            assert!(stored.is_normal());
            assert!((format.decode(codes[0]) * stored.to_f32() - weight).abs() <= weight / 100.0 + 1e-38);
        }
    }

    #[test]
    fn nan_and_infinity_are_rejected() {
        for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            assert!(FORMATS.iter().all(|&format| round_group(format, &[1.0, bad, 2.0], &mut [0; 3]).is_none()));
        }
    }
}
