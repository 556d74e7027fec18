//! Operations within one row.

use gauntlet_engine::Activation;

use crate::simd::{LANES, Simd};

#[inline(always)]
fn mean_square<S: Simd>(simd: S, row: &[f32]) -> f32 {
    let mut sums = simd.splat(0.0);
    for chunk in row.chunks(LANES) {
        let values = simd.read(chunk);
        sums = simd.mul_add(values, values, sums);
    }
    simd.sum(sums) / row.len() as f32
}

#[inline(always)]
pub fn rms_norm<S: Simd>(simd: S, input: &[f32], weight: &[f32], epsilon: f32, out: &mut [f32]) {
    let scale = 1.0 / (mean_square(simd, input) + epsilon).sqrt();
    for ((out, input), weight) in out.iter_mut().zip(input).zip(weight) {
        *out = input * scale * weight;
    }
}

#[inline(always)]
pub fn layer_norm<S: Simd>(simd: S, row: &mut [f32], weight: &[f32], bias: &[f32], epsilon: f32) {
    let mut sums = simd.splat(0.0);
    for chunk in row.chunks(LANES) {
        sums = simd.add(sums, simd.read(chunk));
    }
    let mean = simd.sum(sums) / row.len() as f32;
    for value in row.iter_mut() {
        *value -= mean;
    }
    let scale = 1.0 / (mean_square(simd, row) + epsilon).sqrt();
    for ((value, weight), bias) in row.iter_mut().zip(weight).zip(bias) {
        *value = *value * scale * weight + bias;
    }
}

#[inline(always)]
pub fn activate<S: Simd>(simd: S, activation: Activation, input: &[f32], out: &mut [f32]) {
    let (zero, one, width) = (simd.splat(0.0), simd.splat(1.0), out.len());
    for (index, out) in out.chunks_mut(LANES).enumerate() {
        let x = simd.read(&input[index * LANES..width]);
        let y = match activation {
            Activation::Gelu => gelu(simd, x),
            Activation::Tanh => simd.sub(one, simd.div(simd.splat(2.0), simd.add(simd.exp(simd.add(x, x)), one))),
            Activation::SwiGlu => {
                let up = simd.read(&input[width + index * LANES..]);
                simd.div(simd.mul(x, up), simd.add(one, simd.exp(simd.sub(zero, x))))
            }
        };
        simd.write(y, out);
    }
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

/// Element i of a head turns with element i + half, as in Hugging Face checkpoints.
#[inline(always)]
pub fn rope<S: Simd>(simd: S, heads: &mut [f32], angles: &[f32]) {
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    for head in heads.chunks_mut(angles.len()) {
        let (first, second) = head.split_at_mut(cosines.len());
        for at in (0..cosines.len()).step_by(LANES) {
            let (a, b) = (simd.read(&first[at..]), simd.read(&second[at..]));
            let (cos, sin) = (simd.read(&cosines[at..]), simd.read(&sines[at..]));
            simd.write(simd.sub(simd.mul(a, cos), simd.mul(b, sin)), &mut first[at..]);
            simd.write(simd.add(simd.mul(b, cos), simd.mul(a, sin)), &mut second[at..]);
        }
    }
}
