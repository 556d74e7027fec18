//! Every kernel, on every instruction set that this processor has, against plain loops in f64.
//!
//! These are not unit tests, because those would compile all the kernels a second time.

mod attention;
mod delta_net;
mod lora;

use std::collections::BTreeMap;
use std::num::NonZeroUsize;

use gauntlet_checkpoint::quantization::Quantized;
use gauntlet_checkpoint::{Activation, Checkpoint, Coding, Dtype, Format};
use gauntlet_cpu::*;
use gauntlet_engine::{Backend, LinearWeights, NormWeights, Output, WeightParts};
use gauntlet_testkit::TinyModel;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

pub fn random(seed: u64, count: usize, size: f32) -> Vec<f32> {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
    (0..count).map(|_| rng.random_range(-size..size)).collect()
}

pub fn rows(values: &[f32], width: usize) -> Rows {
    let mut rows = Rows::default();
    Cpu::new(Kernels::Portable, NonZeroUsize::MIN).unwrap().upload(values, width, &mut rows);
    rows
}

/// Runs `operation` on each instruction set and thread count. All must agree to the bit, and with `expected`.
pub fn check(expected: impl IntoIterator<Item = f64>, tolerance: f64, operation: impl Fn(&Cpu, &mut Rows)) {
    let mut results = BTreeMap::new();
    for kernels in Kernels::available() {
        for threads in [1, 3] {
            let mut out = Rows::default();
            operation(&Cpu::new(kernels, NonZeroUsize::new(threads).unwrap()).unwrap(), &mut out);
            results.insert(format!("{kernels} on {threads}"), out.values().to_vec());
        }
    }
    let expected: Vec<f64> = expected.into_iter().collect();
    for (path, result) in &results {
        assert_eq!(result.len(), expected.len());
        for (index, (&actual, expected)) in result.iter().zip(&expected).enumerate() {
            let error = (f64::from(actual) - expected).abs() / expected.abs().max(1.0);
            assert!(error <= tolerance, "{path}, at {index}: {actual} is not {expected}");
        }
        assert!(result == &results["portable on 1"], "{path} differs from the portable kernels");
    }
}

fn product(input: &[f32], columns: usize, outputs: usize, weight: impl Fn(usize, usize) -> f32) -> Vec<f64> {
    let dot = |row: &[f32], output| {
        (0..columns).map(|column| f64::from(row[column]) * f64::from(weight(output, column))).sum()
    };
    input.chunks(columns).flat_map(|row| (0..outputs).map(|output| dot(row, output)).collect::<Vec<f64>>()).collect()
}

const FORMATS: [Format; 3] = [Format::Int8, Format::Int4, Format::Fp8];

/// A row's last group may be short. Every other group's scale is negative, as calibration leaves them.
fn quantized(format: Format, weights: &[f32], columns: usize) -> Quantized {
    let coding = Coding { format, group: format.least_group().min(columns), scales: Dtype::BF16 };
    let read = |row: usize, out: &mut [f32]| out.copy_from_slice(&weights[row * columns..][..columns]);
    let mut matrix = Quantized::round(coding, weights.len() / columns, columns, read).unwrap();
    if format == Format::Int4 {
        matrix.scales.iter_mut().step_by(2).for_each(|scale| *scale = -*scale);
        matrix.codes.iter_mut().filter(|code| **code == -7).for_each(|code| *code = -8);
    }
    matrix
}

fn int8(weights: &[f32], columns: usize) -> Quantized {
    quantized(Format::Int8, weights, columns)
}

#[test]
fn quantized_products_match_at_every_tile_height_and_odd_shape() {
    let shapes = (1..=33).map(|count| (count, 37, 131)).chain([(1, 1, 1), (8, 64, 128), (150, 70, 1300)]);
    for ((count, outputs, columns), format) in shapes.flat_map(|shape| FORMATS.map(|format| (shape, format))) {
        let (input, weights) = (random(1, count * columns, 1.0), random(2, outputs * columns, 1.0));
        let reference = quantized(format, &weights, columns);
        // Rounding to 16 bits grows with the lengths of the input and of the weights.
        let tolerance = 1e-4 + 2e-5 * columns as f64;
        check(product(&input, columns, outputs, |row, column| reference.weight(row, column)), tolerance, |cpu, out| {
            let matrix = cpu.pack(WeightParts::Quantized(vec![quantized(format, &weights, columns)]).into());
            cpu.linear(&rows(&input, columns), &matrix, Output::Replace, out);
        });
    }
}

#[test]
fn a_strided_product_adds_to_its_part_of_the_output_alone() {
    for size @ [count, terms, columns] in [[1, 1, 1], [13, 300, 41], [7, 16, 150]] {
        let (left, right) = (random(1, terms * count, 1.0), random(2, terms * (columns + 3), 1.0));
        let before = random(3, count * (columns + 2), 1.0);
        let expected = before.iter().enumerate().map(|(at, &old)| {
            let (row, column) = (at / (columns + 2), at % (columns + 2));
            let term = |term: usize| f64::from(left[term * count + row] * right[term * (columns + 3) + column]);
            f64::from(old) - if column < columns { 2.0 * (0..terms).map(term).sum::<f64>() } else { 0.0 }
        });
        check(expected, 2e-5, |cpu, out| {
            let left = Strided { values: &left, strides: [1, count] };
            let product = Gemm { factor: -2.0, left, right: (&right, columns + 3), size };
            let mut sums = before.clone();
            cpu.kernels().add_product(&product, (&mut sums, columns + 2));
            cpu.upload(&sums, columns + 2, out);
        });
    }
}

#[test]
fn int8_sums_neither_saturate_nor_overflow() {
    check([-7e4 * 127.0 * 256.0, 0.0], 5e-4, |cpu, out| {
        let input = [[7e4; 256], [0.0; 256]];
        let matrix = cpu.pack(WeightParts::Quantized(vec![int8(&[-127.0; 256], 256)]).into());
        cpu.linear(&rows(input.as_flattened(), 256), &matrix, Output::Replace, out);
    });
}

#[test]
fn an_input_along_the_weights_is_the_largest_sum_and_still_fits() {
    for (columns, format) in
        [1, 2, 64, 577, 30_000].into_iter().flat_map(|columns| FORMATS.map(|format| (columns, format)))
    {
        // The values have long tails, as real activations do.
        let weights: Vec<_> = random(1, columns, 1.0).iter().map(|weight| weight.powi(9)).collect();
        let reference = quantized(format, &weights, columns);
        let input: Vec<_> = (0..columns).map(|column| 1e6 * reference.weight(0, column)).collect();
        check(product(&input, columns, 1, |_, column| reference.weight(0, column)), 1e-3, |cpu, out| {
            let matrix = cpu.pack(WeightParts::Quantized(vec![quantized(format, &weights, columns)]).into());
            cpu.linear(&rows(&input, columns), &matrix, Output::Replace, out);
        });
    }
}

#[test]
fn a_lone_weight_and_a_lone_input_are_the_largest_and_still_add_up() {
    for format in FORMATS {
        // Winograd's form adds the first weight to the third input.
        let (weights, input) = ([1.0, 0.0, 1e-2, 0.0], [1e-2, 0.0, 1.0, 0.0].repeat(3));
        let reference = quantized(format, &weights, 4);
        check(product(&input, 4, 1, |_, column| reference.weight(0, column)), 1e-4, |cpu, out| {
            let matrix = cpu.pack(WeightParts::Quantized(vec![quantized(format, &weights, 4)]).into());
            cpu.linear(&rows(&input, 4), &matrix, Output::Replace, out);
        });
    }
}

#[test]
fn nan_and_infinity_reach_the_output_of_their_row_alone() {
    for kernels in Kernels::available() {
        let (cpu, mut out) = (Cpu::new(kernels, NonZeroUsize::MIN).unwrap(), Rows::default());
        let matrix = cpu.pack(WeightParts::Quantized(vec![int8(&[1.0, 0.0], 2)]).into());
        cpu.linear(&rows(&[1.0, f32::NAN, 1.0, f32::INFINITY, 1e-30, 1e-30], 2), &matrix, Output::Replace, &mut out);
        assert_eq!(Vec::from_iter(out.values().iter().map(|value| value.is_finite())), [false, false, true]);
    }
}

#[test]
fn stacked_float_products_add_their_bias_and_the_residual() {
    let model = TinyModel::llama(1);
    let names = ["model.layers.0.mlp.gate_proj.weight", "model.layers.0.self_attn.k_proj.weight"];
    let (checkpoint, weights) =
        (Checkpoint::open(model.path()).unwrap(), names.map(|name| model.tensors()[name].values.clone()).concat());
    for count in 1..=13 {
        let (input, bias, residual) = (random(1, count * 40, 1.0), random(2, 104, 1.0), random(3, count * 104, 1.0));
        let plain = product(&input, 40, 104, |row, column| weights[row * 40 + column]);
        check(
            plain.iter().enumerate().map(|(at, sum)| sum + f64::from(bias[at % 104] + residual[at])),
            1e-5,
            |cpu, out| {
                let dense = |name| checkpoint.network().matrices().find(|dense| dense.weight() == name).unwrap();
                let parts = WeightParts::Float(names.map(|name| checkpoint.matrix(dense(name)).unwrap()).into());
                let matrix = cpu.pack(LinearWeights { bias: Some(bias.clone()), ..parts.into() });
                cpu.upload(&residual, 104, out);
                cpu.linear(&rows(&input, 40), &matrix, Output::Add, out);
            },
        );
    }
}

#[test]
fn embedding_reads_the_rows_of_a_packed_matrix() {
    let weights = random(1, 20 * 67, 1.0);
    for format in FORMATS {
        let reference = quantized(format, &weights, 67);
        let expected = [19, 0, 16].into_iter().flat_map(|row| (0..67).map(move |column| (row, column)));
        check(expected.map(|(row, column)| reference.weight(row, column).into()), 1e-4, |cpu, out| {
            let table = cpu.pack(WeightParts::Quantized(vec![quantized(format, &weights, 67)]).into());
            cpu.embed(&table, &[19, 0, 16], 1.0, Output::Replace, out);
        });
    }
}

#[test]
fn norms_match() {
    let (input, weight, bias) = (random(1, 3 * 41, 5.0), random(2, 41, 1.0), random(3, 41, 1.0));
    let expected = |centred: bool| {
        let normalise = |row: &[f32]| {
            let mean = if centred { row.iter().map(|&x| f64::from(x)).sum::<f64>() / 41.0 } else { 0.0 };
            let spread = (row.iter().map(|&x| (f64::from(x) - mean).powi(2)).sum::<f64>() / 41.0 + 0.5).sqrt();
            let shift = |at: usize| if centred { f64::from(bias[at]) } else { 0.0 };
            (0..41)
                .map(|at| (f64::from(row[at]) - mean) / spread * f64::from(weight[at]) + shift(at))
                .collect::<Vec<_>>()
        };
        input.chunks(41).flat_map(normalise).collect::<Vec<_>>()
    };
    for centred in [false, true] {
        let norm = NormWeights { weight: rows(&weight, 41), bias: centred.then(|| rows(&bias, 41)), epsilon: 0.5 };
        check(expected(centred), 1e-6, |cpu, out| cpu.normalize(&rows(&input, 41), &norm, Output::Replace, out));
    }
    let first_two_heads = expected(false).into_iter().take(82).chain(input[82..].iter().map(|&x| x.into()));
    check(first_two_heads, 1e-6, |cpu, out| {
        cpu.upload(&input, 3 * 41, out);
        cpu.normalize_heads(out, &NormWeights { weight: rows(&weight.repeat(2), 41), bias: None, epsilon: 0.5 });
    });
}

#[test]
fn a_norm_within_a_product_gives_the_bits_of_one_before_it() {
    for (count, format, centred) in [(1, Format::Int8, false), (150, Format::Int4, true), (7, Format::Fp8, false)] {
        let (input, cpu) = (rows(&random(1, count * 70, 5.0), 70), Cpu::whole_machine().unwrap());
        let [weight, bias] = [2, 3].map(|seed| rows(&random(seed, 70, 1.0), 70));
        let norm = NormWeights { weight, bias: centred.then_some(bias), epsilon: 0.5 };
        let pack =
            |cpu: &Cpu| cpu.pack(WeightParts::Quantized(vec![quantized(format, &random(4, 20 * 70, 1.0), 70)]).into());
        let (mut normalized, mut apart) = (Rows::default(), Rows::default());
        cpu.normalize(&input, &norm, Output::Replace, &mut normalized);
        cpu.linear(&normalized, &pack(&cpu), Output::Replace, &mut apart);
        check(apart.values().iter().map(|&value| value.into()), 0.0, |cpu, out| {
            cpu.normalized_linear(&input, &norm, &pack(cpu), &mut Rows::default(), out);
        });
    }
}

#[test]
fn activations_match() {
    let input = [random(1, 96, 6.0), vec![0.0, 100.0, -100.0, 7e4, -7e4, 1e-20]].concat();
    let wide = || input.iter().map(|&x| f64::from(x));
    let normal_cdf = |x: f64| {
        let (x, steps) = (x.clamp(-9.0, 9.0), 20_000.0);
        let area: f64 =
            (0..steps as usize).map(|step| (-((step as f64 + 0.5) * x / steps).powi(2) / 2.0).exp() * x / steps).sum();
        (0.5 + area / std::f64::consts::TAU.sqrt()).clamp(0.0, 1.0)
    };
    // With no weights, the bias is what is activated.
    let activated = |activation, gated| {
        let bias = input.clone();
        move |cpu: &Cpu, out: &mut Rows| {
            let parts = WeightParts::Quantized(vec![int8(&[0.0; 102], 1)]);
            let matrix =
                cpu.pack(LinearWeights { parts, bias: Some(bias.clone()), activation: Some(activation), gated });
            cpu.linear(&rows(&[1.0], 1), &matrix, Output::Replace, out);
        }
    };
    let gelu_tanh =
        |x: f64| x / 2.0 * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044_715 * x.powi(3))).tanh());
    check(wide().map(|x| x * normal_cdf(x)), 2e-6, activated(Activation::Gelu, false));
    check(wide().map(gelu_tanh), 1e-6, activated(Activation::GeluTanh, false));
    check(wide().map(|x| x.max(0.0)), 0.0, activated(Activation::Relu, false));
    check(wide().map(f64::tanh), 1e-6, activated(Activation::Tanh, false));
    check(wide().map(|x| 30.0 * (x / 30.0).tanh()), 3e-6, activated(Activation::SoftCap(30.0), false));
    let gated = wide().skip(51).zip(wide()).map(|(up, gate)| gate / (1.0 + (-gate).exp()) * up);
    check(gated, 1e-6, activated(Activation::Silu, true));
}

#[test]
fn rope_turns_only_the_heads_that_it_is_given() {
    let (input, turns) = (random(1, 3 * 36, 1.0), random(2, 18, 3.0));
    let angles: Vec<f32> = turns.iter().map(|turn| turn.cos()).chain(turns.iter().map(|turn| turn.sin())).collect();
    let expected = (0..3 * 36).map(|at| match (at / 36, at % 36) {
        (2, _) => input[at],
        (_, within @ ..18) => input[at] * angles[within] - input[at + 18] * angles[within + 18],
        (_, within) => input[at] * angles[within - 18] + input[at - 18] * angles[within],
    });
    check(expected.map(f64::from), 1e-6, |cpu, out| {
        cpu.upload(&input, 3 * 36, out);
        cpu.rope(out, &rows(&angles, 36), 0..2, 36);
    });
}
