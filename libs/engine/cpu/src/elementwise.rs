//! Operations that compute one row at a time.

use std::ops::Range;

use gauntlet_checkpoint::Activation;
use gauntlet_engine::{NormWeights, Output};

use crate::Rows;
use crate::simd::{LANES, Simd};

#[inline(always)]
pub fn sum_of_squares<S: Simd>(simd: S, row: &[f32]) -> f32 {
    // There are two independent sums, so that each multiply-add need not wait for the previous one.
    let (mut sums, (pairs, rest)) = ([simd.splat(0.0); 2], row.as_chunks::<{ 2 * LANES }>());
    for pair in pairs {
        for (sum, chunk) in sums.iter_mut().zip(pair.as_chunks().0) {
            *sum = simd.mul_add(simd.load(chunk), simd.load(chunk), *sum);
        }
    }
    for chunk in rest.chunks(LANES) {
        sums[0] = simd.mul_add(simd.read(chunk), simd.read(chunk), sums[0]);
    }
    simd.sum(simd.add(sums[0], sums[1]))
}

#[inline(always)]
pub fn inverse_rms<S: Simd>(simd: S, row: &[f32], epsilon: f32) -> f32 {
    1.0 / (sum_of_squares(simd, row) / row.len() as f32 + epsilon).sqrt()
}

#[inline(always)]
pub fn normalize<S: Simd>(simd: S, input: &[f32], norm: &NormWeights<Rows>, mode: Output, out: &mut [f32]) {
    let each = out.iter_mut().zip(input).zip(norm.weight.values());
    let put = |out: &mut f32, value: f32| *out = if mode == Output::Add { *out + value } else { value };
    let Some(bias) = &norm.bias else {
        let scale = inverse_rms(simd, input, norm.epsilon);
        for ((out, input), weight) in each {
            put(out, input * scale * weight);
        }
        return;
    };
    let (mean, variance) = mean_and_variance(simd, input);
    let scale = 1.0 / (variance + norm.epsilon).sqrt();
    for (((out, input), weight), bias) in each.zip(bias.values()) {
        put(out, (input - mean) * scale * weight + bias);
    }
}

/// Adds the rows in order, so that each is read once from start to end and the sums stay in the first-level cache.
#[inline(always)]
pub fn mean<S: Simd>(simd: S, input: &Rows, rows: Range<usize>, out: &mut [f32]) {
    let share = simd.splat(1.0 / rows.len() as f32);
    out.fill(0.0);
    for row in rows {
        for (sums, values) in out.chunks_mut(LANES).zip(input.row(row).chunks(LANES)) {
            simd.write(simd.mul_add(simd.read(values), share, simd.read(sums)), sums);
        }
    }
}

#[inline(always)]
fn mean_and_variance<S: Simd>(simd: S, row: &[f32]) -> (f32, f32) {
    let ((chunks, rest), mut sums, mut squares) = (row.as_chunks(), simd.splat(0.0), simd.splat(0.0));
    for chunk in chunks {
        sums = simd.add(sums, simd.load(chunk));
    }
    let mean = (simd.sum(sums) + rest.iter().sum::<f32>()) / row.len() as f32;
    for chunk in chunks {
        let centred = simd.sub(simd.load(chunk), simd.splat(mean));
        squares = simd.mul_add(centred, centred, squares);
    }
    let rest: f32 = rest.iter().map(|value| (value - mean) * (value - mean)).sum();
    (mean, (simd.sum(squares) + rest) / row.len() as f32)
}

#[inline(always)]
pub fn normalize_heads<S: Simd>(simd: S, row: &mut [f32], norm: &NormWeights<Rows>) {
    let size = norm.weight.width();
    for (head, weight) in row.chunks_mut(size).zip(norm.weight.values().chunks(size)) {
        let scale = inverse_rms(simd, head, norm.epsilon);
        for (value, weight) in head.iter_mut().zip(weight) {
            *value = *value * scale * weight;
        }
    }
}

/// Activates the first `vectors` of each row.
#[inline(always)]
pub fn activate<S: Simd, const N: usize>(
    simd: S,
    activation: Activation,
    rows: &mut [[[f32; LANES]; N]],
    vectors: usize,
) {
    /// 2√(2/π), since (1 + tanh(y)) / 2 is the sigmoid of 2y.
    const SLOPE: f32 = std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2;
    // Each activation gets its own loop, so that its constants stay in registers.
    macro_rules! each {
        (|$x:ident| $value:expr) => {
            for row in rows {
                for vector in &mut row[..vectors] {
                    let $x = simd.load(vector);
                    *vector = simd.to_array($value);
                }
            }
        };
    }
    match activation {
        Activation::Silu => each!(|x| times_sigmoid(simd, x, x)),
        Activation::Gelu => each!(|x| gelu(simd, x)),
        Activation::GeluTanh => {
            each!(|x| times_sigmoid(simd, x, simd.mul(x, simd.polynomial(simd.mul(x, x), &[0.044_715 * SLOPE, SLOPE]))))
        }
        Activation::Relu => each!(|x| simd.max(simd.splat(0.0), x)),
        Activation::Tanh => each!(|x| soft_cap(simd, x, 1.0)),
        Activation::SoftCap(cap) => each!(|x| soft_cap(simd, x, cap)),
    }
}

/// Multiplies by the sigmoid of `gates`, which has one number for each value, or one for all of them.
#[inline(always)]
pub fn gate<S: Simd>(simd: S, row: &mut [f32], gates: &[f32]) {
    for (index, values) in row.chunks_mut(LANES).enumerate() {
        let gate = if let [only] = gates { simd.splat(*only) } else { simd.read(&gates[index * LANES..]) };
        simd.write(times_sigmoid(simd, simd.read(values), gate), values);
    }
}

#[inline(always)]
pub fn times_sigmoid<S: Simd>(simd: S, x: S::Floats, of: S::Floats) -> S::Floats {
    simd.div(x, simd.add(simd.splat(1.0), simd.exp(simd.sub(simd.splat(0.0), of))))
}

/// cap × tanh(x / cap)
#[inline(always)]
pub fn soft_cap<S: Simd>(simd: S, x: S::Floats, cap: f32) -> S::Floats {
    let (power, one) = (simd.exp(simd.mul(x, simd.splat(2.0 / cap))), simd.splat(1.0));
    simd.mul(simd.div(simd.sub(power, one), simd.add(power, one)), simd.splat(cap))
}

/// max(x, 0) − |x|/2 × erfc(|x|/√2), with erfc from Abramowitz and Stegun's 7.1.26 (error below 1.5e-7).
#[inline(always)]
fn gelu<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    let (zero, one) = (simd.splat(0.0), simd.splat(1.0));
    let size = simd.max(simd.sub(zero, x), x);
    let t = simd.div(one, simd.mul_add(size, simd.splat(0.327_591_1 * std::f32::consts::FRAC_1_SQRT_2), one));
    let series = simd.polynomial(t, &[1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6, 0.0]);
    let minus_half_size = simd.mul(size, simd.splat(-0.5));
    let erfc = simd.mul(series, simd.exp(simd.mul(minus_half_size, size)));
    simd.mul_add(minus_half_size, erfc, simd.max(zero, x))
}

/// Element i of a head is rotated with element i + half of its rotated part, as in Hugging Face checkpoints.
#[inline(always)]
pub fn rope<S: Simd>(simd: S, row: &mut [f32], heads: Range<usize>, head_size: usize, angles: &[f32]) {
    let ((cosines, sines), width) = (angles.split_at(angles.len() / 2), row.len());
    for head in row[heads.start * head_size..heads.end * head_size].chunks_exact_mut(head_size) {
        let head = &mut head[..angles.len()];
        for at in (0..head.len()).step_by(LANES) {
            simd.prefetch(head.as_ptr().wrapping_add(width + at).cast());
        }
        let (first, second) = head.split_at_mut(cosines.len());
        for at in (0..cosines.len()).step_by(LANES) {
            let (a, b) = (simd.read(&first[at..]), simd.read(&second[at..]));
            let (cos, sin) = (simd.read(&cosines[at..]), simd.read(&sines[at..]));
            simd.write(simd.sub(simd.mul(a, cos), simd.mul(b, sin)), &mut first[at..]);
            simd.write(simd.add(simd.mul(b, cos), simd.mul(a, sin)), &mut second[at..]);
        }
    }
}
