//! Checks of single operations, at shapes that leave tiles partly filled.

use std::sync::Arc;

use anyhow::Result;
use gauntlet_checkpoint::{Activation, AttentionParams, Coding, Dense, Dtype, Format, Heads};
use gauntlet_engine::Output::{Add, Replace};
use gauntlet_engine::{AttentionMetadata, Backend, Batch, BlockCopy, CacheLayout, KvTables, Linear, NormWeights};
use serde_json::json;

use super::check::{Check, compare, limit};
use crate::synthetic::{Matrices, Synthetic, random};

pub const FORMATS: [(&str, Option<Format>); 4] =
    [("bf16", None), ("fp8", Some(Format::Fp8)), ("int8", Some(Format::Int8)), ("int4", Some(Format::Int4))];
/// Each case is tokens, outputs and columns, and whether it is a quick check. Together they reach every kernel, and the
/// splitting of long rows.
const PRODUCTS: [([usize; 3], bool); 10] = [
    ([1, 1, 1], false),
    ([3, 37, 131], true),
    ([13, 70, 256], false),
    ([41, 33, 300], false),
    ([131, 50, 77], true),
    ([7, 20, 4500], false),
    ([100, 150, 1100], false),
    ([250, 20, 130], false),
    ([290, 20, 70], false),
    ([520, 20, 70], false),
];
/// Tokens and columns of gated products, whose sums may be bf16. Long rows show whether they are also added up in it.
const GATED_PRODUCTS: [[usize; 2]; 3] = [[3, 9000], [70, 200], [70, 1100]];
const ACTIVATIONS: [Activation; 6] = [
    Activation::Silu,
    Activation::Gelu,
    Activation::GeluTanh,
    Activation::Relu,
    Activation::Tanh,
    Activation::SoftCap(2.0),
];

pub fn checks() -> Vec<Check> {
    let mut all = Vec::new();
    for (name, format) in FORMATS {
        all.push(Check::new(format!("embed {name}"), limit::BF16, move |pair| {
            let layer = TestLinear::new(format, 40, 203, None)?;
            compare!(pair, |ops| embed(ops.as_ref(), &layer.linear))
        }));
        for ([tokens, outputs, columns], is_quick) in PRODUCTS {
            let check = Check::new(format!("linear {name} {tokens}x{columns}x{outputs}"), limit::BF16, move |pair| {
                let layer = TestLinear::new(format, outputs, columns, None)?;
                compare!(pair, |ops| linear(ops.as_ref(), &layer.linear, tokens))
            });
            all.push(check.quick(is_quick).with_fast_path());
        }
        for [tokens, columns] in GATED_PRODUCTS {
            all.push(Check::new(format!("gated {name} {tokens}x{columns}x45"), limit::GATED, move |pair| {
                let layer = TestLinear::new(format, 45, columns, Some(Activation::Silu))?;
                compare!(pair, |ops| linear(ops.as_ref(), &layer.linear, tokens))
            }));
        }
    }
    // The last is wide enough for several blocks to share a row.
    for (activation, outputs) in ACTIVATIONS.map(|it| (it, 45)).into_iter().chain([(Activation::Silu, 4201)]) {
        all.push(Check::new(format!("gated {activation:?} {outputs}"), limit::BF16, move |pair| {
            let layer = TestLinear::new(None, outputs, 19, Some(activation))?;
            compare!(pair, |ops| linear(ops.as_ref(), &layer.linear, 2))
        }));
    }
    for (tokens, width, centred) in [(1, 3, false), (9, 41, true), (3, 4301, false), (3, 4301, true)] {
        let name = format!("{} norm {tokens}x{width}", if centred { "layer" } else { "RMS" });
        let check = Check::new(name, limit::FLOATS, move |pair| {
            compare!(pair, |ops| norm(ops.as_ref(), tokens, width, centred))
        });
        all.push(check);
    }
    all.push(Check::new("gather heads and gate".into(), limit::FLOATS, |pair| {
        compare!(pair, |ops| gates(ops.as_ref()))
    }));
    all.push(Check::new("head norm, RoPE and gather".into(), limit::FLOATS, |pair| {
        compare!(pair, |ops| heads(ops.as_ref()))
    }));
    all.push(Check::new("mean of rows".into(), limit::FLOATS, |pair| compare!(pair, |ops| means(ops.as_ref()))));
    all.extend(attention_checks());
    all
}

fn attention_checks() -> Vec<Check> {
    let stale = Check::new("attention with stale blocks".into(), limit::ATTENTION, |pair| {
        compare!(pair, |ops| attend_in_windows(ops.as_ref()))
    });
    let mut all = vec![stale.with_fast_path()];
    let variants = [("causal", None, None), ("windowed", Some(13), Some(2.0))];
    for (queries, keys, size) in [(4, 1, 128), (6, 2, 22), (1, 1, 256), (70, 1, 8)] {
        for (variant, window, cap) in variants {
            let heads = Heads { queries, keys, size };
            let attention = AttentionParams { window, cap, ..AttentionParams::plain(heads) };
            let check =
                Check::new(format!("attention {variant} {queries}/{keys}x{size}"), limit::ATTENTION, move |pair| {
                    compare!(pair, |ops| attend(ops.as_ref(), heads, attention))
                });
            all.push(check.quick(window.is_none() && queries < 8).with_fast_path());
        }
    }
    for (count, size, reach) in [(2, 64, 64), (3, 22, 5)] {
        let heads = Heads { queries: count, keys: count, size };
        let check = Check::new(format!("attention local {count}x{size}"), limit::ATTENTION, move |pair| {
            compare!(pair, |ops| attend_locally(ops.as_ref(), heads, reach))
        });
        all.push(check.with_fast_path());
    }
    all
}

/// An MLP's up projection, with a bias. It is gated if it has an activation.
pub struct TestLinear {
    pub linear: Linear,
    _files: Synthetic,
}

impl TestLinear {
    pub fn new(format: Option<Format>, outputs: usize, columns: usize, activation: Option<Activation>) -> Result<Self> {
        let config = json!({
            "architectures": ["LlamaForCausalLM"], "hidden_size": columns, "intermediate_size": outputs, "mlp_bias": true,
            "vocab_size": 1, "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 2,
        });
        let (files, gated) = (Synthetic::new(&config, Matrices::Random)?, activation.is_some());
        let [gate_and_up, _] = &files.checkpoint.network().blocks()[1];
        let stack: Vec<_> = gate_and_up.iter().take(1 + usize::from(gated)).map(|&dense| dense.clone()).collect();
        let codings = codings(format, &stack);
        let linear = Linear { checkpoint: Arc::new(files.checkpoint.clone()), stack, codings, activation, gated };
        Ok(Self { linear, _files: files })
    }
}

pub fn codings(format: Option<Format>, stack: &[Dense]) -> Option<Vec<Coding>> {
    let group = format?.least_group().min(stack[0].columns);
    Some(vec![Coding { format: format?, group, scales: Dtype::BF16 }; stack.len()])
}

pub fn rows<B: Backend>(ops: &B, values: &[f32], width: usize) -> B::Rows {
    let mut rows = B::Rows::default();
    ops.upload(values, width, &mut rows);
    rows
}

pub fn random_rows<B: Backend>(ops: &B, seed: u64, count: usize, width: usize) -> B::Rows {
    rows(ops, &random(seed, count * width, 2.0), width)
}

fn embed<B: Backend>(ops: &B, table: &Linear) -> Result<Vec<f32>> {
    let (table, mut out) = (ops.matrix(table.clone())?, B::Rows::default());
    ops.embed(&table, &[39, 0, 16], 3.0, Replace, &mut out);
    ops.embed(&table, &[1, 33, 16], 1.0, Add, &mut out);
    Ok(ops.download(&mut out)?.into())
}

/// Returns inputs that are whole sevenths of each row's largest value, and so scale to E4M3 exactly. A product that
/// rounds its inputs to fp8 can then be held to the same limit as any other.
fn exact_in_fp8(tokens: usize, columns: usize) -> Vec<f32> {
    let value = |(index, random): (usize, f32)| {
        let sevenths = if index % columns == index / columns % columns { 7.0 } else { random.round().clamp(-7.0, 7.0) };
        sevenths * (2 + index / columns % 5) as f32 / 16.0
    };
    random(1, tokens * columns, 7.0).into_iter().enumerate().map(value).collect()
}

fn linear<B: Backend>(ops: &B, linear: &Linear, tokens: usize) -> Result<Vec<f32>> {
    let (matrix, [outputs, columns]) = (ops.matrix(linear.clone())?, [linear.stack[0].rows, linear.stack[0].columns]);
    let (input, mut out) =
        (rows(ops, &exact_in_fp8(tokens, columns), columns), rows(ops, &random(2, tokens * outputs, 0.5), outputs));
    ops.linear(&input, &matrix, Add, &mut out);
    Ok(ops.download(&mut out)?.into())
}

fn norm<B: Backend>(ops: &B, tokens: usize, width: usize, centred: bool) -> Result<Vec<f32>> {
    let bias = centred.then(|| random_rows(ops, 2, 1, width));
    let norm = NormWeights { weight: random_rows(ops, 1, 1, width), bias, epsilon: 0.5 };
    let off_centre = Vec::from_iter(random(3, tokens * width, 2.0).iter().map(|value| value + 1.0));
    let (input, mut out) = (rows(ops, &off_centre, width), random_rows(ops, 4, tokens, width));
    ops.normalize(&input, &norm, if centred { Add } else { Replace }, &mut out);
    Ok(ops.download(&mut out)?.into())
}

/// Picks heads, normalises and rotates the first two, and gates the rows by each value and then as a whole.
fn gates<B: Backend>(ops: &B) -> Result<Vec<f32>> {
    let norm = NormWeights { weight: random_rows(ops, 1, 2, 38), bias: None, epsilon: 0.5 };
    let [input, angles, gates] = [4 * 38, 10, 201].map(|width| random_rows(ops, width as u64, 3, width));
    let mut out = B::Rows::default();
    ops.gather_heads(&input, &[2, 0, 3, 0, 1], 38, &mut out);
    ops.normalize_heads(&mut out, &norm);
    ops.rope(&mut out, &angles, 0..2, 38);
    ops.gate(&mut out, &gates, 11..201);
    ops.gate(&mut out, &gates, 3..4);
    Ok(ops.download(&mut out)?.into())
}

/// Normalises and rotates five of seven heads of size 38, and then the start of three. The other two must stay unchanged.
fn heads<B: Backend>(ops: &B) -> Result<Vec<f32>> {
    let norm = NormWeights { weight: random_rows(ops, 1, 5, 38), bias: None, epsilon: 0.5 };
    let (angles, mut qkv, mut out) = (random_rows(ops, 2, 3, 38), random_rows(ops, 3, 3, 7 * 38), B::Rows::default());
    ops.normalize_heads(&mut qkv, &norm);
    ops.rope(&mut qkv, &angles, 0..5, 38);
    ops.rope(&mut qkv, &random_rows(ops, 4, 3, 10), 1..4, 38);
    ops.gather(&qkv, &[2, 0, 1, 2, 2], &mut out);
    Ok(ops.download(&mut out)?.into())
}

fn means<B: Backend>(ops: &B) -> Result<Vec<f32>> {
    let mut out = B::Rows::default();
    ops.mean_rows(&random_rows(ops, 1, 45, 203), &[0, 1, 38, 45], &mut out);
    Ok(ops.download(&mut out)?.into())
}

/// Attends to both sides of each token, in one passage that is longer than the window and one that is shorter.
fn attend_locally<B: Backend>(ops: &B, heads: Heads, reach: usize) -> Result<Vec<f32>> {
    let mut batch = Batch::default();
    for (length, blocks) in [(211, 1..15), (4, 0..1)] {
        let first = batch.push(&vec![0; length], 0, &Vec::from_iter(blocks));
        batch.views[first..].iter_mut().for_each(|view| view.visible = length);
    }
    let mut cache = ops.cache(CacheLayout { layers: 1, heads, narrow: false }, 15)?;
    let (qkv, mut out) = (random_rows(ops, 1, batch.tokens.len(), 3 * heads.keys * heads.size), B::Rows::default());
    ops.store(&mut cache, 0, &qkv, &batch.kv);
    let (attention, views) = (AttentionParams::plain(heads), batch.local_views(0, reach));
    ops.attend(&cache, 0, &qkv, AttentionMetadata { attention, views: &views, tables: &batch.kv.tables }, &mut out);
    Ok(ops.download(&mut out)?.into())
}

/// Attends over a long prompt in scattered blocks, sequences that branch from it, and an encoder's passage. The cache
/// is first filled with NaN, so that reading a stale slot shows.
fn attend<B: Backend>(ops: &B, heads: Heads, attention: AttentionParams) -> Result<Vec<f32>> {
    const BLOCKS: u32 = 18;
    let prompt = |own: &[u32]| Vec::from_iter([5, 2, 7, 8, 9, 10, 11, 12, 13].iter().chain(own).copied());
    let (mut earlier, mut batch) = (Batch::default(), Batch::default());
    earlier.push(&[0; 130], 0, &prompt(&[]));
    batch.push(&[0; 19], 130, &prompt(&[14]));
    // The second copy reads what the first one wrote.
    batch.kv.copies = vec![BlockCopy { from: 14, to: 15, tokens: 5 }, BlockCopy { from: 15, to: 16, tokens: 3 }];
    batch.push(&[0], 149, &prompt(&[15]));
    batch.push(&[0], 147, &prompt(&[16]));
    batch.push(&[0; 18], 144, &prompt(&[3, 0]));
    let passage = batch.push(&[0; 19], 0, &[6, 4]);
    batch.views[passage..].iter_mut().for_each(|view| view.visible = 19);

    let width = (heads.queries + 2 * heads.keys) * heads.size;
    let mut cache = ops.cache(CacheLayout { layers: 2, heads, narrow: false }, BLOCKS as usize)?;
    let every_slot = KvTables { slots: (0..16 * BLOCKS).collect(), ..KvTables::default() };
    ops.store(&mut cache, 1, &rows(ops, &vec![f32::NAN; every_slot.slots.len() * width], width), &every_slot);
    ops.store(&mut cache, 1, &random_rows(ops, 1, earlier.tokens.len(), width), &earlier.kv);
    let (qkv, mut out) = (random_rows(ops, 2, batch.tokens.len(), width), B::Rows::default());
    ops.store(&mut cache, 1, &qkv, &batch.kv);
    ops.attend(
        &cache,
        1,
        &qkv,
        AttentionMetadata { attention, views: &batch.views, tables: &batch.kv.tables },
        &mut out,
    );
    Ok(ops.download(&mut out)?.into())
}

/// One step attends through a windowed table, a full one, and both again, with columns after the values. The entries
/// from before the long sequence's window name a block of NaN, and the block that the short sequence has partly filled.
fn attend_in_windows<B: Backend>(ops: &B) -> Result<Vec<f32>> {
    const BLOCKS: u32 = 11;
    let heads = Heads { queries: 4, keys: 2, size: 22 };
    let (width, mut all) = ((2 * heads.queries + 2 * heads.keys) * heads.size, Vec::new());
    let mut cache = ops.cache(CacheLayout { layers: 1, heads, narrow: false }, BLOCKS as usize)?;
    let every_slot = KvTables { slots: (0..16 * BLOCKS).collect(), ..KvTables::default() };
    ops.store(&mut cache, 0, &rows(ops, &vec![f32::NAN; every_slot.slots.len() * width], width), &every_slot);

    let (qkv, mut batches) = (random_rows(ops, 1, 8, width), Vec::new());
    for (window, start, short, long) in [(Some(13), 48, [0], [0, 1, 1, 2, 3]), (None, 0, [4], [5, 6, 7, 8, 9])] {
        let (mut earlier, mut batch) = (Batch::default(), Batch::default());
        earlier.push(&vec![0; 66 - start], start, &long);
        ops.store(&mut cache, 0, &random_rows(ops, 2, earlier.tokens.len(), width), &earlier.kv);
        batch.push(&[0; 5], 0, &short);
        batch.push(&[0; 3], 66, &long);
        batches.push((AttentionParams { window, ..AttentionParams::plain(heads) }, batch));
    }
    let mut outs: [B::Rows; 4] = Default::default();
    for (out, (attention, Batch { views, kv, .. })) in outs.iter_mut().zip(batches.iter().cycle()) {
        ops.store(&mut cache, 0, &qkv, kv);
        ops.attend(&cache, 0, &qkv, AttentionMetadata { attention: *attention, views, tables: &kv.tables }, out);
    }
    for out in &mut outs {
        all.extend(ops.download(out)?);
    }
    Ok(all)
}
