//! Checks of whole models with random weights.

use std::sync::Arc;

use anyhow::{Context, Result};
use gauntlet_checkpoint::Checkpoint;
use gauntlet_checkpoint::quantization::Profile;
use gauntlet_device::on_device;
use gauntlet_engine::models::{CacheSize, CausalModel, load_classifier, load_decoder};
use gauntlet_engine::{Backend, Batch, BlockCopy, PLACEHOLDER, Sampler, SamplingParams, StateRun};
use gauntlet_text::Passage;
use serde_json::{Value, json};

use super::check::{Check, compare, difference, limit};
use super::steady_routing::route_by_token;
use crate::synthetic::{Matrices, Synthetic};

pub const BATCH_CHECK: &str = "batch of";
const PROFILES: [Profile; 4] = [Profile::None, Profile::Int8, Profile::Int4, Profile::Fp8];
const VOCABULARY: usize = 101;
const CANDIDATES: usize = 3;
const PROMPT: usize = 21;
/// Enough for a graph to be captured, and then used again.
const STEPS: usize = 5;
/// The decoders and then the classifiers, each with the config fields that exercise its special features.
const CLASSES: [(&str, &str); 13] = [
    ("LlamaForCausalLM", r#"{"rope_scaling": {"rope_type": "yarn", "factor": 2.0}, "tie_word_embeddings": true}"#),
    ("MistralForCausalLM", r#"{"head_dim": 128, "sliding_window": 9}"#),
    ("Qwen2ForCausalLM", "{}"),
    ("Qwen3ForCausalLM", r#"{"head_dim": 24}"#),
    ("Gemma2ForCausalLM", r#"{"head_dim": 256, "sliding_window": 9, "attn_logit_softcapping": 5.0}"#),
    ("GPT2LMHeadModel", "{}"),
    ("BertForSequenceClassification", "{}"),
    ("DistilBertForSequenceClassification", "{}"),
    ("RobertaForSequenceClassification", "{}"),
    ("ModernBertForSequenceClassification", r#"{"local_attention": 8, "classifier_pooling": "mean"}"#),
    ("LlamaForSequenceClassification", "{}"),
    ("Gemma2ForSequenceClassification", r#"{"head_dim": 16}"#),
    ("GPT2ForSequenceClassification", "{}"),
];

/// These are made of parts that have checks of their own in each format, so each runs in floats and in one profile.
const LATER_CLASSES: [(&str, Profile, &str); 9] = [
    ("Qwen3_5ForCausalLM", Profile::Int8, HYBRID),
    ("Qwen3_5MoeForCausalLM", Profile::Int4, HYBRID),
    ("Qwen3_5MoeForSequenceClassification", Profile::Int8, HYBRID),
    ("MixtralForCausalLM", Profile::Fp8, "{}"),
    ("Qwen3MoeForCausalLM", Profile::Int8, r#"{"head_dim": 24}"#),
    ("GraniteMoeSharedForCausalLM", Profile::Int4, r#"{"shared_intermediate_size": 40, "attention_multiplier": 0.2}"#),
    (
        "Gemma3ForCausalLM",
        Profile::Int8,
        r#"{"head_dim": 24, "sliding_window": 9, "num_hidden_layers": 3, "sliding_window_pattern": 2}"#,
    ),
    (
        "Ministral3ForCausalLM",
        Profile::Int8,
        r#"{"head_dim": 24, "rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0,
            "llama_4_scaling_beta": 0.3, "original_max_position_embeddings": 8}}"#,
    ),
    ("SmolLM3ForCausalLM", Profile::Int4, r#"{"no_rope_layer_interval": 2}"#),
];
const HYBRID: &str = r#"{"head_dim": 24, "full_attention_interval": 2, "shared_expert_intermediate_size": 40,
    "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 24, "linear_value_head_dim": 20}"#;

pub fn checks() -> Vec<Check> {
    let mut all = Vec::new();
    for profile in PROFILES {
        for (class, own) in CLASSES {
            let is_usual = class == CLASSES[0].0;
            let check = whole_model(class, own, profile).quick(is_usual && profile == Profile::Int8);
            all.push(if is_usual { check.with_fast_path() } else { check });
        }
        for others in [7, 140] {
            let check = Check::new(
                format!("{BATCH_CHECK} {} against alone, {profile}", others + 1),
                limit::MODEL,
                move |pair| {
                    let model = tiny(CLASSES[0].0, r#"{"hidden_size": 128, "intermediate_size": 2048}"#)?;
                    on_device!(&pair.device, |ops| batch_effect(
                        decoder(ops, &model.checkpoint, profile)?.as_mut(),
                        others
                    ))
                },
            );
            all.push(check.in_fp8(profile == Profile::Fp8));
        }
    }
    for (class, profile, own) in LATER_CLASSES {
        all.extend([Profile::None, profile].map(|profile| whole_model(class, own, profile)));
    }
    let async_scheduling = Check::new("decoding a step ahead".into(), 0.0, |pair| {
        let model = tiny(CLASSES[0].0, "{}")?;
        on_device!(&pair.device, |ops| async_decoding(decoder(ops, &model.checkpoint, Profile::Int8)?.as_mut()))
    });
    all.push(async_scheduling.quick(true).with_fast_path().needing_device_sampler());
    all
}

fn whole_model(class: &'static str, own: &'static str, profile: Profile) -> Check {
    let check = Check::new(format!("{class} {profile}"), limit::MODEL, move |pair| {
        let model = tiny(class, own)?;
        compare!(pair, |ops| outputs(ops, &model.checkpoint, profile))
    });
    check.in_fp8(profile == Profile::Fp8)
}

/// The config states each size under every family's name for it, so that it suits any class.
fn tiny(class: &str, own: &str) -> Result<Synthetic> {
    let mut config = json!({
        "architectures": [class], "vocab_size": VOCABULARY, "max_position_embeddings": 128, "num_key_value_heads": 2,
        "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4,
        "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 128, "dim": 64, "hidden_dim": 96, "n_layers": 2, "n_heads": 4,
        "num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40,
        "id2label": {"0": "a", "1": "b", "2": "c", "3": "d", "4": "e"},
    });
    let own: serde_json::Map<String, Value> = serde_json::from_str(own)?;
    own.into_iter().for_each(|(field, value)| config[field] = value);
    Synthetic::edited(&config, Matrices::Random, route_by_token)
}

fn tokens(seed: usize, count: usize) -> Vec<u32> {
    (0..count).map(|at| ((seed + 3) * (at + 5) * 37 % VOCABULARY) as u32).collect()
}

fn decoder<B: Backend + 'static>(ops: &Arc<B>, model: &Checkpoint, profile: Profile) -> Result<Box<dyn CausalModel>> {
    Ok(load_decoder(ops, model, profile, CacheSize { bytes: 0, blocks: 150, states: 150 })?)
}

fn logits(decoder: &mut dyn CausalModel, batch: &Batch) -> Result<Vec<f32>> {
    let mut all = Vec::new();
    let batch = batch.clone().with_windowed_tables(decoder.shape().cache.windowed_tables());
    decoder.forward(&batch, &mut |row| all.extend(row))?;
    Ok(all)
}

/// A batch with the whole prompt, and logits for only its last token.
fn prefill() -> Batch {
    let mut batch = Batch { outputs: vec![PROMPT as u32 - 1], ..Batch::default() };
    batch.push(&tokens(0, PROMPT), 0, &[4, 5]);
    batch.state_runs.push(StateRun { rows: 0..PROMPT, from: None, to: 5 });
    batch
}

/// A decoding step. Each candidate continues the prompt in its own copy of the last block and the state.
fn decode(step: usize, tokens: &[u32]) -> Batch {
    let mut batch = Batch::default();
    for (own, &token) in (0..).zip(tokens) {
        let row = batch.push(&[token], PROMPT + step, &[4, own]);
        batch.state_runs.push(StateRun { rows: row..row + 1, from: Some(if step == 0 { 5 } else { own }), to: own });
        batch.outputs.push(own);
        batch.kv.copies.extend((step == 0).then_some(BlockCopy { from: 5, to: own, tokens: PROMPT % 16 }));
    }
    batch
}

fn outputs<B: Backend + 'static>(ops: &Arc<B>, model: &Checkpoint, profile: Profile) -> Result<Vec<f32>> {
    if model.architecture().classes.is_some() {
        let passage =
            |length| Passage { tokens: tokens(1, length), segments: (0..length).map(|at| u32::from(at > 9)).collect() };
        let outputs = load_classifier(ops, model, profile)?.classify_some(&[3, 37, 20].map(passage))?;
        return Ok(outputs.into_iter().flat_map(|output| output.logits).collect());
    }
    let mut decoder = decoder(ops, model, profile)?;
    let batches = [prefill()].into_iter().chain((0..STEPS).map(|step| decode(step, &tokens(step, CANDIDATES))));
    Ok(batches.map(|batch| logits(decoder.as_mut(), &batch)).collect::<Result<Vec<_>>>()?.concat())
}

/// How far one token's logits move when `others` share its step.
fn batch_effect(decoder: &mut dyn CausalModel, others: u32) -> Result<f64> {
    logits(decoder, &prefill())?;
    let mut batch = decode(0, &[1]);
    let alone = logits(decoder, &batch)?;
    (0..others).for_each(|other| _ = batch.push(&[other % VOCABULARY as u32], 0, &[6 + other]));
    difference(&logits(decoder, &batch)?, &alone)
}

/// Decodes asynchronously, and returns the share of tokens that differ from those that the host samples from the same
/// logits.
fn async_decoding(decoder: &mut dyn CausalModel) -> Result<f64> {
    let sampling = SamplingParams { top_k: 4, ..SamplingParams::default() };
    let samplers = Vec::from_iter((0..CANDIDATES).map(|row| Sampler::new(row, &sampling, 0.2 + 0.3 * row as f64, &[])));
    logits(decoder, &prefill())?;
    let mut expected = tokens(2, CANDIDATES);
    for step in 0..2 * STEPS {
        let rows = logits(decoder, &decode(step, &expected[step * CANDIDATES..]))?;
        expected.extend(samplers.iter().zip(rows.chunks(VOCABULARY)).map(|(sampler, row)| sampler.sample(row)));
    }

    let async_scheduling = decoder.async_scheduling().context("the device has no sampler")?;
    let (pending, mut sampled) = (Vec::from_iter((PLACEHOLDER..).take(CANDIDATES)), Vec::new());
    async_scheduling.start(&decode(0, &expected[..CANDIDATES]), VOCABULARY, &samplers)?;
    for step in 1..2 * STEPS {
        async_scheduling.start(&decode(step, &pending), VOCABULARY, &samplers)?;
        sampled.extend(async_scheduling.finish()?);
    }
    sampled.extend(async_scheduling.finish()?);
    let wrong = sampled.iter().zip(&expected[CANDIDATES..]).filter(|&(sampled, &expected)| *sampled != Some(expected));
    Ok(wrong.count() as f64 / sampled.len() as f64)
}
