use std::sync::Arc;

use gauntlet_checkpoint::{Checkpoint, LlamaConfig};
use gauntlet_quant::Profile;

use super::{CacheSize, Decoder, DecoderShape, LoadError, Loader, keep_rows};
use crate::Output::{Add, Replace};
use crate::{Activation, Backend, Batch, CacheLayout};

/// Bounds the scheduler's own records when a tiny model gets a large cache.
const MAX_BLOCKS: usize = 1 << 17;

pub struct Llama<B: Backend> {
    backend: Arc<B>,
    config: LlamaConfig,
    embedding: B::Matrix,
    layers: Vec<Layer<B>>,
    norm: B::Rows,
    /// Absent when the embedding is the head too.
    head: Option<B::Matrix>,
    frequencies: Vec<f32>,
    cache: B::Cache,
    blocks: usize,
    buffers: [B::Rows; 7],
}

struct Layer<B: Backend> {
    attention_norm: B::Rows,
    qkv: B::Matrix,
    attention_out: B::Matrix,
    mlp_norm: B::Rows,
    gate_up: B::Matrix,
    down: B::Matrix,
}

impl<B: Backend> Llama<B> {
    pub fn load(
        backend: Arc<B>,
        checkpoint: &Checkpoint,
        config: &LlamaConfig,
        profile: Profile,
        cache: CacheSize,
    ) -> Result<Self, LoadError> {
        let loader = Loader::new(backend.as_ref(), checkpoint, profile)?;
        let layer = |index| {
            let at = |module| format!("model.layers.{index}.{module}");
            Ok(Layer {
                attention_norm: loader.vector(&[&at("input_layernorm")], "weight")?,
                qkv: loader.matrix(&[&at("self_attn.q_proj"), &at("self_attn.k_proj"), &at("self_attn.v_proj")])?,
                attention_out: loader.matrix(&[&at("self_attn.o_proj")])?,
                mlp_norm: loader.vector(&[&at("post_attention_layernorm")], "weight")?,
                gate_up: loader.matrix(&[&at("mlp.gate_proj"), &at("mlp.up_proj")])?,
                down: loader.matrix(&[&at("mlp.down_proj")])?,
            })
        };
        let LlamaConfig { layers, heads, kv_heads, head_dim, rope_theta, .. } = *config;
        let layout = CacheLayout { layers, heads, kv_heads, head_dim, narrow: loader.int8 };
        let blocks = (cache.bytes / backend.block_bytes(layout)).max(cache.blocks).clamp(1, MAX_BLOCKS);
        Ok(Self {
            config: config.clone(),
            embedding: loader.matrix(&["model.embed_tokens"])?,
            layers: (0..layers).map(layer).collect::<Result<_, LoadError>>()?,
            norm: loader.vector(&["model.norm"], "weight")?,
            head: (!config.tied_embeddings).then(|| loader.matrix(&["lm_head"])).transpose()?,
            frequencies: (0..head_dim / 2)
                .map(|pair| 1.0 / rope_theta.powf((2 * pair) as f32 / head_dim as f32))
                .collect(),
            cache: backend.cache(layout, blocks).map_err(LoadError::Cache)?,
            blocks,
            buffers: Default::default(),
            backend,
        })
    }

    fn angles(&self, positions: &[u32]) -> Vec<f32> {
        let row = |&position: &u32| {
            let angles = self.frequencies.iter().map(move |frequency| position as f32 * frequency);
            angles.clone().map(f32::cos).chain(angles.map(f32::sin))
        };
        positions.iter().flat_map(row).collect()
    }
}

impl<B: Backend> Decoder for Llama<B> {
    fn shape(&self) -> DecoderShape {
        DecoderShape { vocabulary: self.config.vocabulary, context: self.config.context, blocks: self.blocks }
    }

    fn forward(&mut self, batch: &Batch) -> &[f32] {
        let (angle_values, output_views) = (self.angles(&batch.positions), batch.output_views());
        let (ops, config, cache) = (self.backend.as_ref(), &self.config, &mut self.cache);
        let [hidden, angles, normed, qkv, mixed, gate_up, logits] = &mut self.buffers;

        batch.copies.iter().for_each(|&(from, to)| ops.copy_block(cache, from, to));
        ops.upload(&angle_values, config.head_dim, angles);
        ops.embed(&self.embedding, &batch.tokens, Replace, hidden);
        for (index, layer) in self.layers.iter().enumerate() {
            ops.rms_norm(hidden, &layer.attention_norm, config.norm_epsilon, normed);
            ops.linear(normed, &layer.qkv, None, Replace, qkv);
            ops.rope(qkv, angles, config.heads + config.kv_heads);
            ops.store(cache, index, qkv, &batch.slots);

            let mut views = &batch.views;
            if index + 1 == config.layers {
                if batch.outputs.is_empty() {
                    return &[];
                }
                keep_rows(ops, &batch.outputs, [hidden, qkv], mixed);
                views = &output_views;
            }
            ops.attend(cache, index, qkv, views, &batch.tables, mixed);
            ops.linear(mixed, &layer.attention_out, None, Add, hidden);

            ops.rms_norm(hidden, &layer.mlp_norm, config.norm_epsilon, normed);
            ops.linear(normed, &layer.gate_up, None, Replace, gate_up);
            ops.activate(Activation::SwiGlu, gate_up, mixed);
            ops.linear(mixed, &layer.down, None, Add, hidden);
        }
        ops.rms_norm(hidden, &self.norm, config.norm_epsilon, normed);
        ops.linear(normed, self.head.as_ref().unwrap_or(&self.embedding), None, Replace, logits);
        ops.download(logits)
    }
}
