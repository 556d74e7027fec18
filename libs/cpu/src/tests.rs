//! Every kernel, on every instruction set that this processor has, against plain loops in f64.

use std::collections::BTreeMap;

use gauntlet_checkpoint::Checkpoint;
use gauntlet_engine::{BLOCK_TOKENS, Batch};
use gauntlet_quant::Int8Matrix;
use gauntlet_testkit::TinyModel;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use super::*;

fn random(seed: u64, count: usize, size: f32) -> Vec<f32> {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
    (0..count).map(|_| rng.random_range(-size..size)).collect()
}

fn rows(values: &[f32], width: usize) -> Rows {
    let mut rows = Rows::default();
    rows.reshape(values.len() / width, width).copy_from_slice(values);
    rows
}

/// Runs `operation` on each instruction set and thread count. All must agree to the bit, and with `expected`.
fn check(expected: impl IntoIterator<Item = f64>, tolerance: f64, operation: impl Fn(&Cpu, &mut Rows)) {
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

fn int8(weights: &[f32], columns: usize) -> Int8Matrix {
    Int8Matrix::quantize(weights.len() / columns, columns, |row, out| {
        out.copy_from_slice(&weights[row * columns..][..columns])
    })
    .unwrap()
}

#[test]
fn int8_products_match_at_every_tile_height_and_odd_shape() {
    let shapes = (1..=13).map(|count| (count, 37, 131)).chain([(1, 1, 1), (8, 64, 128), (150, 20, 1300)]);
    for (count, outputs, columns) in shapes {
        let (input, weights) = (random(1, count * columns, 1.0), random(2, outputs * columns, 1.0));
        let reference = int8(&weights, columns);
        check(product(&input, columns, outputs, |row, column| reference.weight(row, column)), 1e-3, |cpu, out| {
            let matrix = cpu.matrix(Weights::Int8(vec![int8(&weights, columns)]));
            cpu.linear(&rows(&input, columns), &matrix, None, Output::Replace, out);
        });
    }
}

#[test]
fn int8_sums_neither_saturate_nor_overflow() {
    check([-7e4 * 127.0 * 256.0, 0.0], 1e-6, |cpu, out| {
        let input = [[7e4; 256], [0.0; 256]];
        let matrix = cpu.matrix(Weights::Int8(vec![int8(&[-127.0; 256], 256)]));
        cpu.linear(&rows(input.as_flattened(), 256), &matrix, None, Output::Replace, out);
    });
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
                let matrix = cpu.matrix(Weights::Float(names.map(|name| checkpoint.tensor(name).unwrap()).into()));
                cpu.upload(&residual, 104, out);
                cpu.linear(&rows(&input, 40), &matrix, Some(&rows(&bias, 104)), Output::Add, out);
            },
        );
    }
}

#[test]
fn embedding_reads_the_rows_of_a_packed_matrix() {
    let weights = random(1, 20 * 67, 1.0);
    let reference = int8(&weights, 67);
    let expected = [19, 0, 16].into_iter().flat_map(|row| (0..67).map(move |column| (row, column)));
    check(expected.map(|(row, column)| reference.weight(row, column).into()), 0.0, |cpu, out| {
        cpu.embed(&cpu.matrix(Weights::Int8(vec![int8(&weights, 67)])), &[19, 0, 16], Output::Replace, out);
    });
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
    check(expected(false), 1e-6, |cpu, out| cpu.rms_norm(&rows(&input, 41), &rows(&weight, 41), 0.5, out));
    check(expected(true), 1e-6, |cpu, out| {
        cpu.upload(&input, 41, out);
        cpu.layer_norm(out, &rows(&weight, 41), &rows(&bias, 41), 0.5);
    });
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
    check(wide().map(|x| x * normal_cdf(x)), 2e-6, |cpu, out| cpu.activate(Activation::Gelu, &rows(&input, 51), out));
    check(wide().map(f64::tanh), 1e-6, |cpu, out| cpu.activate(Activation::Tanh, &rows(&input, 51), out));
    let gated = wide().skip(51).zip(wide()).map(|(up, gate)| gate / (1.0 + (-gate).exp()) * up);
    check(gated, 1e-6, |cpu, out| cpu.activate(Activation::SwiGlu, &rows(&input, 102), out));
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
        cpu.rope(out, &rows(&angles, 36), 2);
    });
}

fn plain_attention(layout: CacheLayout, qkv: &Rows, batch: &Batch) -> Vec<f64> {
    let CacheLayout { heads, kv_heads, head_dim, .. } = layout;
    let head = |row: usize, head: usize| qkv.row(row)[head * head_dim..][..head_dim].iter().map(|&x| f64::from(x));
    let mut out = Vec::new();
    for (row, view) in batch.views.iter().enumerate() {
        let slot = |at: usize| {
            view.blocks(&batch.tables)[at / BLOCK_TOKENS] * BLOCK_TOKENS as u32 + (at % BLOCK_TOKENS) as u32
        };
        let seen: Vec<_> =
            (0..view.visible).map(|at| batch.slots.iter().position(|&other| other == slot(at)).unwrap()).collect();
        for query in 0..heads {
            let kv = query / (heads / kv_heads);
            let dot = |other| head(row, query).zip(head(other, heads + kv)).map(|(q, k)| q * k).sum::<f64>();
            let weights: Vec<_> = seen.iter().map(|&other| (dot(other) / (head_dim as f64).sqrt()).exp()).collect();
            let mut mixed = vec![0.0; head_dim];
            for (&other, weight) in seen.iter().zip(&weights) {
                mixed
                    .iter_mut()
                    .zip(head(other, heads + kv_heads + kv))
                    .for_each(|(sum, value)| *sum += weight * value);
            }
            out.extend(mixed.iter().map(|sum| sum / weights.iter().sum::<f64>()));
        }
    }
    out
}

#[test]
fn attention_matches_over_shared_and_scattered_blocks_that_held_nan() {
    let mut batch = Batch::default();
    batch.push(&[0; 37], 0, &[5, 2, 7]);
    batch.push(&[0; 3], 32, &[5, 2, 1]);
    batch.push(&[0; 18], 32, &[5, 2, 3, 0]);
    let encoder = batch.push(&[0; 19], 0, &[6, 4]);
    batch.views[encoder..].iter_mut().for_each(|view| view.visible = 19);

    for (heads, kv_heads, head_dim, narrow) in [(9, 3, 64, true), (2, 2, 12, false), (14, 1, 40, false)] {
        let (layout, width) =
            (CacheLayout { layers: 2, heads, kv_heads, head_dim, narrow }, (heads + 2 * kv_heads) * head_dim);
        let qkv = rows(&random(1, batch.tokens.len() * width, 2.0), width);
        check(plain_attention(layout, &qkv, &batch), if narrow { 3e-3 } else { 1e-5 }, |cpu, out| {
            let mut cache = cpu.cache(layout, 8).unwrap();
            cpu.store(&mut cache, 1, &rows(&vec![f32::NAN; 128 * width], width), &(0..128).collect::<Vec<_>>());
            cpu.store(&mut cache, 1, &qkv, &batch.slots);
            cpu.attend(&cache, 1, &qkv, &batch.views, &batch.tables, out);
        });
    }
}

#[test]
fn a_copied_block_attends_alike_and_a_narrow_cache_saturates() {
    let layout = CacheLayout { layers: 2, heads: 1, kv_heads: 1, head_dim: 2, narrow: true };
    check([65504.0, 3.0], 1e-6, |cpu, out| {
        let (mut cache, qkv) = (cpu.cache(layout, 2).unwrap(), rows(&[1.0, 1.0, 7e4, 1.0, 7e4, 3.0], 6));
        cpu.store(&mut cache, 1, &qkv, &[0]);
        cpu.copy_block(&mut cache, 0, 1);
        cpu.attend(&cache, 1, &qkv, &[View { table: 0, visible: 1 }], &[1], out);
    });
}
