//! Symmetric int8 in groups: weight ≈ value × scale.
//!
//! A scale is bf16, which has the range of f32, so no group is too small or too large for it. It is rounded
//! up before the values are chosen, so its own rounding costs no accuracy and nothing is clipped.

use gauntlet_checkpoint::{Checkpoint, INT8_GROUP, scale_name};
use half::bf16;
use rayon::prelude::*;

use crate::Error;

const LARGEST: f32 = 127.0;

pub struct Int8Matrix {
    pub rows: usize,
    pub columns: usize,
    /// Row-major.
    pub values: Vec<i8>,
    /// Row-major, one for each group.
    pub scales: Vec<bf16>,
}

impl Int8Matrix {
    /// Reads a matrix of the checkpoint, quantizing it unless it is stored as int8.
    pub fn load(checkpoint: &Checkpoint, name: &str) -> Result<Self, Error> {
        let tensor = checkpoint.tensor(name)?;
        let (rows, columns) = tensor.size();
        if !tensor.is_int8() {
            let matrix = Self::quantize(rows, columns, |row, out| tensor.read_row(row, out));
            return matrix.ok_or_else(|| Error::NotFinite(name.to_owned()));
        }
        let values = tensor.bytes().iter().map(|&byte| byte as i8).collect();
        let scales = checkpoint.tensor(&scale_name(name))?.to_vec().into_iter().map(bf16::from_f32).collect();
        Ok(Self { rows, columns, values, scales })
    }

    /// Gives nothing if a weight is NaN or infinite.
    pub fn quantize(rows: usize, columns: usize, read_row: impl Fn(usize, &mut [f32]) + Sync) -> Option<Self> {
        let groups = columns.div_ceil(INT8_GROUP);
        let (mut values, mut scales) = (vec![0; rows * columns], vec![bf16::ZERO; rows * groups]);
        let each_row = values.par_chunks_mut(columns).zip(scales.par_chunks_mut(groups)).enumerate();
        each_row.try_for_each_init(
            || vec![0.0; columns],
            |weights, (row, (values, scales))| {
                read_row(row, weights);
                for ((weights, values), scale) in
                    weights.chunks(INT8_GROUP).zip(values.chunks_mut(INT8_GROUP)).zip(scales)
                {
                    *scale = quantize_group(weights, values)?;
                }
                Some(())
            },
        )?;
        Some(Self { rows, columns, values, scales })
    }

    pub fn groups(&self) -> usize {
        self.columns.div_ceil(INT8_GROUP)
    }

    /// A row's groups, each with its scale.
    #[inline]
    pub fn row(&self, row: usize) -> impl Iterator<Item = (&[i8], f32)> {
        let groups = self.values[row * self.columns..][..self.columns].chunks(INT8_GROUP);
        groups.zip(self.scales[row * self.groups()..].iter().map(|scale| scale.to_f32()))
    }

    pub fn weight(&self, row: usize, column: usize) -> f32 {
        f32::from(self.values[row * self.columns + column])
            * self.scales[row * self.groups() + column / INT8_GROUP].to_f32()
    }
}

fn quantize_group(weights: &[f32], values: &mut [i8]) -> Option<bf16> {
    // Magnitudes order as their bits do, with infinity and NaN on top.
    let largest = f32::from_bits(weights.iter().map(|weight| weight.abs().to_bits()).max()?);
    if !largest.is_finite() {
        return None;
    }
    let exact = (largest / LARGEST).max(f32::MIN_POSITIVE);
    let scale = bf16::from_bits(exact.to_bits().div_ceil(1 << 16) as u16);
    let divisor = scale.to_f32();
    // Adding 1.5 × 2²³ rounds to the nearest integer and leaves it in the low bits, which vectorises.
    const ROUNDER: f32 = 12_582_912.0;
    values.iter_mut().zip(weights).for_each(|(value, weight)| *value = (weight / divisor + ROUNDER).to_bits() as i8);
    Some(scale)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn quantize_row(weights: &[f32]) -> Option<Int8Matrix> {
        Int8Matrix::quantize(1, weights.len(), |_, out| out.copy_from_slice(weights))
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn each_weight_is_within_half_a_step(unit in prop::collection::vec(-1.0f32..1.0, 1..200), exponent in -30..30) {
            let weights: Vec<f32> = unit.iter().map(|weight| weight * 10f32.powi(exponent)).collect();
            let matrix = quantize_row(&weights).unwrap();
            for (column, weight) in weights.iter().enumerate() {
                let group = weights.chunks(INT8_GROUP).nth(column / INT8_GROUP).unwrap();
                let step = group.iter().fold(0.0, |largest: f32, weight| largest.max(weight.abs())) / 127.0;
                prop_assert!((matrix.weight(0, column) - weight).abs() <= 0.505 * step);
            }
        }
    }

    #[test]
    fn zero_and_tiny_groups_get_finite_scales() {
        for weight in [0.0, 1e-44, 1e-30, 1e-8] {
            let matrix = quantize_row(&[weight; 64]).unwrap();
            assert!(matrix.scales[0].is_normal());
            assert!((matrix.weight(0, 0) - weight).abs() <= weight / 100.0 + 1e-38);
        }
    }

    #[test]
    fn nan_and_infinity_are_rejected() {
        for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            assert!(quantize_row(&[1.0, bad, 2.0]).is_none());
        }
    }
}
