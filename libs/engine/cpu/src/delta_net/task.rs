//! Gated DeltaNet for one key head and its value heads.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use gauntlet_checkpoint::DeltaNetShape;
use gauntlet_engine::{DeltaNetInputs, DeltaNetWeights, KEY_NORM_EPSILON, LEAST_LOG_DECAY};

use super::HeadLayout;
use super::rule::{Rates, Tokens, advance};
use crate::Rows;
use crate::buffer::AlignedBuffer;
use crate::elementwise::{inverse_rms, sum_of_squares, times_sigmoid};
use crate::pool::Disjoint;
use crate::simd::{LANES, Simd};

/// This many tokens' queries, keys and values stay in the second-level cache, beside the state.
const TOKENS_AT_ONCE: usize = 64;
/// Rows are too far apart for the hardware prefetcher to predict.
const PREFETCH_ROWS: usize = 4;

pub struct HeadTask<'a> {
    pub(super) layout: HeadLayout,
    pub head: usize,
    pub weights: &'a DeltaNetWeights<Rows>,
    pub inputs: &'a DeltaNetInputs<'a, Rows>,
    pub out: &'a Disjoint<'a, f32>,
}

#[derive(Default)]
pub struct Scratch {
    /// The convolution's inputs for one head: its history, and then the new tokens.
    window: AlignedBuffer<f32>,
    queries_and_keys: [AlignedBuffer<f32>; 2],
    values: AlignedBuffer<f32>,
    rates: Vec<Rates>,
}

impl HeadTask<'_> {
    #[inline(always)]
    pub fn run<S: Simd>(&self, simd: S, rows: Range<usize>, state: &mut [f32], scratch: &mut Scratch) {
        let HeadLayout { shape, values_per_key, key_stride, value_stride } = self.layout;
        let (DeltaNetShape { key_heads, key_size, value_size, .. }, past) = (shape, shape.taps - 1);
        let (history, matrices) = state.split_at_mut(self.layout.history_floats());
        let (key_history, value_history) = history.split_at_mut(2 * past * key_stride);
        for first in rows.clone().step_by(TOKENS_AT_ONCE) {
            let rows = first..rows.end.min(first + TOKENS_AT_ONCE);
            for (side, factor) in [(key_size as f32).sqrt().recip(), 1.0].into_iter().enumerate() {
                let out = scratch.queries_and_keys[side].take(rows.len() * key_stride);
                let history = &mut key_history[side * past * key_stride..][..past * key_stride];
                let column = (side * key_heads + self.head) * key_size;
                self.convolve(simd, rows.clone(), column..column + key_size, history, &mut scratch.window, out);
                for head in out.chunks_exact_mut(key_stride) {
                    scale_to_length(simd, head, factor);
                }
            }
            let [queries, keys] = scratch.queries_and_keys.each_ref().map(|it| it.get(rows.len() * key_stride));
            for (index, matrix) in matrices.chunks_exact_mut(self.layout.matrix_floats()).enumerate() {
                let (head, values) =
                    (self.head * values_per_key + index, scratch.values.take(rows.len() * value_stride));
                let history = &mut value_history[index * past * value_stride..][..past * value_stride];
                let column = 2 * key_heads * key_size + head * value_size;
                self.convolve(simd, rows.clone(), column..column + value_size, history, &mut scratch.window, values);
                self.rates(rows.clone(), head, &mut scratch.rates);
                let tokens = Tokens { queries, keys, stride: key_stride, rates: &scratch.rates };
                advance(simd, cast_slice_mut(matrix), key_size, &tokens, cast_slice_mut(values));
                self.write(simd, rows.clone(), head, values);
            }
        }
    }

    /// Convolves and activates one head's columns, and moves its history on. `out` has a padded head for each row.
    #[inline(always)]
    fn convolve<S: Simd>(
        &self,
        simd: S,
        rows: Range<usize>,
        columns: Range<usize>,
        history: &mut [f32],
        window: &mut AlignedBuffer<f32>,
        out: &mut [f32],
    ) {
        let (stride, projected, taps) = (out.len() / rows.len(), self.inputs.projected, &self.weights.convolution);
        let window = window.take(history.len() + out.len());
        window[..history.len()].copy_from_slice(history);
        for (row, padded) in rows.zip(window[history.len()..].chunks_exact_mut(stride)) {
            let inputs = &projected.row(row)[columns.clone()];
            for at in (0..stride).step_by(LANES) {
                simd.prefetch(inputs.as_ptr().wrapping_add(PREFETCH_ROWS * projected.width() + at).cast());
                simd.write(simd.read(inputs.get(at..).unwrap_or_default()), &mut padded[at..]);
            }
        }
        history.copy_from_slice(&window[out.len()..]);

        out.fill(0.0);
        for tap in 0..taps.count() {
            let weights = &taps.row(tap)[columns.clone()];
            for (out, inputs) in out.chunks_exact_mut(stride).zip(window[tap * stride..].chunks_exact(stride)) {
                let vectors = out.as_chunks_mut().0.iter_mut().zip(inputs.as_chunks().0);
                for ((sum, input), weights) in vectors.zip(weights.chunks(LANES)) {
                    *sum = simd.to_array(simd.mul_add(simd.load(input), simd.read(weights), simd.load(sum)));
                }
            }
        }
        for sum in out.as_chunks_mut().0 {
            *sum = simd.to_array(times_sigmoid(simd, simd.load(sum), simd.load(sum)));
        }
    }

    fn rates(&self, rows: Range<usize>, head: usize, out: &mut Vec<Rates>) {
        let [factor, bias] = [0, 1].map(|row| self.weights.decay.row(row)[head]);
        out.clear();
        out.extend(rows.map(|row| {
            let row = self.inputs.rates.row(row);
            let (strength, step) = (row[head], row[self.layout.shape.value_heads + head] + bias);
            let log_decay = factor * (step.max(0.0) + (-step.abs()).exp().ln_1p());
            Rates { decay: log_decay.clamp(LEAST_LOG_DECAY, 0.0).exp(), strength: 1.0 / (1.0 + (-strength).exp()) }
        }));
    }

    /// Normalises and gates one value head's outputs.
    #[inline(always)]
    fn write<S: Simd>(&self, simd: S, rows: Range<usize>, head: usize, outputs: &[f32]) {
        let (shape, norm, projected) = (self.layout.shape, &self.weights.norm, self.inputs.projected);
        let (column, size, width) = (head * shape.value_size, shape.value_size, shape.value_width());
        for (row, output) in rows.zip(outputs.chunks_exact(self.layout.value_stride)) {
            let (output, gates) = (&output[..size], &projected.row(row)[shape.channels() + column..][..size]);
            let (scale, start) = (simd.splat(inverse_rms(simd, output, norm.epsilon)), row * width + column);
            // SAFETY: no other task has both this row and this head.
            #[allow(unsafe_code)]
            let out = unsafe { self.out.part(start..start + size) };
            for at in (0..size).step_by(LANES) {
                simd.prefetch(gates.as_ptr().wrapping_add(PREFETCH_ROWS * projected.width() + at).cast());
                simd.prefetch(self.out.address(start + PREFETCH_ROWS * width + at));
                let (gate, weight) = (simd.read(&gates[at..]), simd.read(&norm.weight.values()[at..]));
                let normed = simd.mul(simd.mul(simd.read(&output[at..]), scale), weight);
                simd.write(times_sigmoid(simd, simd.mul(normed, gate), gate), &mut out[at..]);
            }
        }
    }
}

#[inline(always)]
fn scale_to_length<S: Simd>(simd: S, head: &mut [f32], length: f32) {
    let scale = simd.splat(length / (sum_of_squares(simd, head) + KEY_NORM_EPSILON).sqrt());
    for vector in head.as_chunks_mut().0 {
        *vector = simd.to_array(simd.mul(simd.load(vector), scale));
    }
}
