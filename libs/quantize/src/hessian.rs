//! Estimates from a layer's inputs how much each error in its weights costs.
//!
//! A row's error e costs eᵀHe, where H sums xxᵀ over the inputs. With H = UᵀU and U upper triangular, that is
//! Σⱼ Uⱼⱼ² (eⱼ + Σᵢ eᵢ Uⱼᵢ / Uⱼⱼ)² over i > j. So going from the last column to the first, each weight can be aimed
//! to cancel the errors made before it. This is GPTQ's result, with one factorisation and no inverse.

use gauntlet_cpu::{Gemm, Kernels, Strided};
use rayon::prelude::*;

/// Each of these is tried in turn, added to the diagonal as a share of its mean, until the matrix can be factored.
const DAMPINGS: [f32; 3] = [0.01, 0.1, 1.0];
const TOKENS_AT_ONCE: usize = 2048;
/// How many rows of H one task takes, and one step of the factorisation.
const BAND: usize = 96;

pub struct Factor {
    /// A permutation of the columns that keeps groups together. The largest inputs come last, so that their weights are
    /// quantized first, while most other weights can still compensate for them.
    pub order: Vec<usize>,
    /// Row-major Uⱼᵢ / Uⱼⱼ. Only the entries above the diagonal are meaningful.
    pub feedback: Vec<f32>,
    /// Uⱼⱼ².
    pub costs: Vec<f32>,
}

/// The upper triangle of H.
pub struct Hessian {
    sums: Vec<f32>,
    size: usize,
}

impl Hessian {
    /// Each input is scaled to length 1 first, or the few tokens with huge activations would drown out the rest.
    pub fn of_inputs(kernels: Kernels, inputs: &[f32], size: usize) -> Self {
        let (mut sums, mut scaled) = (vec![0.0; size * size], Vec::new());
        for chunk in inputs.chunks(TOKENS_AT_ONCE * size) {
            scaled.resize(chunk.len(), 0.0);
            scaled.par_chunks_mut(size).zip(chunk.par_chunks(size)).for_each(|(out, input)| {
                let length = input.iter().map(|value| value * value).sum::<f32>().sqrt().max(f32::MIN_POSITIVE);
                out.iter_mut().zip(input).for_each(|(out, value)| *out = value / length);
            });
            add_upper_products(kernels, 1.0, &scaled, &mut sums, size, 0);
        }
        Self { sums, size }
    }

    /// Shrinks an expert's H towards a prior that counts for as many tokens as H has columns.
    ///
    /// With fewer tokens than that, H calls most directions free, and compensation would push its errors into them. The
    /// prior is that all directions cost the same. If the expert reads the layer's inputs, half of it is the `layer`'s H.
    pub fn shrunk(mut self, layer: Option<&Self>) -> Self {
        let mut uniform = 1.0;
        if let Some(layer) = layer {
            uniform /= 2.0;
            let share = uniform / layer.mean_diagonal().max(f32::MIN_POSITIVE);
            self.sums.iter_mut().zip(&layer.sums).for_each(|(sum, prior)| *sum += share * prior);
        }
        self.sums.iter_mut().step_by(self.size + 1).for_each(|sum| *sum += uniform);
        self
    }

    fn diagonal(&self) -> impl Iterator<Item = f32> {
        self.sums.iter().copied().step_by(self.size + 1)
    }

    fn mean_diagonal(&self) -> f32 {
        self.diagonal().sum::<f32>() / self.size as f32
    }
}

impl Factor {
    /// Returns `None` if H is zero or not finite.
    pub fn of(kernels: Kernels, hessian: &Hessian, group: usize) -> Option<Self> {
        let (order, mean) = (order(&Vec::from_iter(hessian.diagonal()), group), hessian.mean_diagonal());
        let (size, hessian) = (hessian.size, &hessian.sums);
        let mut feedback = vec![0.0; size * size];
        DAMPINGS.into_iter().find(|damping| {
            feedback.par_chunks_mut(size).enumerate().for_each(|(place, row)| {
                for (other, value) in row.iter_mut().enumerate().skip(place) {
                    *value = hessian[order[place].min(order[other]) * size + order[place].max(order[other])] / mean;
                }
                row[place] += damping;
            });
            cholesky(kernels, &mut feedback, size)
        })?;
        let normalise = |(place, row): (usize, &mut [f32])| {
            let pivot = row[place];
            row.iter_mut().for_each(|value| *value /= pivot);
            pivot * pivot
        };
        let costs = feedback.chunks_mut(size).enumerate().map(normalise).collect();
        Some(Self { order, feedback, costs })
    }
}

/// Adds factor × termsᵀ × terms to the upper triangle of a square matrix. `rows` holds that matrix from row `first` on.
fn add_upper_products(kernels: Kernels, factor: f32, terms: &[f32], rows: &mut [f32], size: usize, first: usize) {
    rows.par_chunks_mut(BAND * size).with_max_len(1).enumerate().for_each(|(band, rows)| {
        let start = first + band * BAND;
        let left = Strided { values: &terms[start..], strides: [1, size] };
        let shape = [rows.len() / size, terms.len() / size, size - start];
        kernels.add_product(
            &Gemm { factor, left, right: (&terms[start..], size), size: shape },
            (&mut rows[start..], size),
        );
    });
}

fn order(diagonal: &[f32], group: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..diagonal.len()).collect();
    let mut groups: Vec<_> = order.chunks_mut(group).collect();
    groups.iter_mut().for_each(|columns| columns.sort_by(|&a, &b| diagonal[a].total_cmp(&diagonal[b])));
    groups.sort_by(|a, b| diagonal[a[group - 1]].total_cmp(&diagonal[b[group - 1]]));
    groups.iter().flat_map(|columns| columns.iter().copied()).collect()
}

/// Replaces the upper triangle with U. Fails if the matrix is not positive definite.
fn cholesky(kernels: Kernels, matrix: &mut [f32], size: usize) -> bool {
    for first in (0..size).step_by(BAND) {
        let height = BAND.min(size - first);
        let (band, below) = matrix[first * size..].split_at_mut(height * size);
        for index in 0..height {
            let ((row, later), place) = (band[index * size..].split_at_mut(size), first + index);
            let pivot = row[place].sqrt();
            if !pivot.is_normal() {
                return false;
            }
            row[place..].iter_mut().for_each(|value| *value /= pivot);
            for (other, later) in (place + 1..).zip(later.chunks_mut(size)) {
                later[other..].iter_mut().zip(&row[other..]).for_each(|(value, own)| *value -= row[other] * own);
            }
        }
        add_upper_products(kernels, -1.0, band, below, size, first + height);
    }
    true
}
