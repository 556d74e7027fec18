use std::sync::Arc;

use gauntlet_checkpoint::{BertConfig, Checkpoint};
use gauntlet_prompt::Pair;
use gauntlet_quant::Profile;

use super::{LoadError, Loader, Scorer, keep_rows};
use crate::Output::{Add, Replace};
use crate::{Activation, BLOCK_TOKENS, Backend, Batch, BlockId, CacheLayout, Output};

/// A cross-encoder. Its cache is one layer of scratch space, as long as its longest input.
pub struct Bert<B: Backend> {
    backend: Arc<B>,
    config: BertConfig,
    words: B::Matrix,
    positions: B::Matrix,
    segments: B::Matrix,
    embedding_norm: Norm<B>,
    layers: Vec<Layer<B>>,
    pooler: Dense<B>,
    classifier: Dense<B>,
    cache: B::Cache,
    buffers: [B::Rows; 4],
}

struct Layer<B: Backend> {
    qkv: Dense<B>,
    attention_out: Dense<B>,
    attention_norm: Norm<B>,
    up: Dense<B>,
    down: Dense<B>,
    mlp_norm: Norm<B>,
}

struct Dense<B: Backend> {
    matrix: B::Matrix,
    bias: B::Rows,
}

impl<B: Backend> Dense<B> {
    fn apply(&self, ops: &B, input: &B::Rows, mode: Output, out: &mut B::Rows) {
        ops.linear(input, &self.matrix, Some(&self.bias), mode, out);
    }
}

struct Norm<B: Backend> {
    weight: B::Rows,
    bias: B::Rows,
}

impl<B: Backend> Bert<B> {
    pub fn load(
        backend: Arc<B>,
        checkpoint: &Checkpoint,
        config: &BertConfig,
        profile: Profile,
    ) -> Result<Self, LoadError> {
        let loader = Loader::new(backend.as_ref(), checkpoint, profile)?;
        let biased =
            |matrix, modules: &[&str]| Ok::<_, LoadError>(Dense { matrix, bias: loader.vector(modules, "bias")? });
        let dense = |modules: &[&str]| biased(loader.matrix(modules)?, modules);
        let float_dense = |module| biased(loader.float_matrix(&[module])?, &[module]);
        let norm = |module: &str| {
            Ok::<_, LoadError>(Norm {
                weight: loader.vector(&[module], "weight")?,
                bias: loader.vector(&[module], "bias")?,
            })
        };
        let layer = |index| {
            let at = |module| format!("bert.encoder.layer.{index}.{module}");
            Ok(Layer {
                qkv: dense(&[&at("attention.self.query"), &at("attention.self.key"), &at("attention.self.value")])?,
                attention_out: dense(&[&at("attention.output.dense")])?,
                attention_norm: norm(&at("attention.output.LayerNorm"))?,
                up: dense(&[&at("intermediate.dense")])?,
                down: dense(&[&at("output.dense")])?,
                mlp_norm: norm(&at("output.LayerNorm"))?,
            })
        };
        let BertConfig { heads, hidden, context, .. } = *config;
        let layout = CacheLayout { layers: 1, heads, kv_heads: heads, head_dim: hidden / heads, narrow: false };
        Ok(Self {
            config: config.clone(),
            words: loader.matrix(&["bert.embeddings.word_embeddings"])?,
            positions: loader.float_matrix(&["bert.embeddings.position_embeddings"])?,
            segments: loader.float_matrix(&["bert.embeddings.token_type_embeddings"])?,
            embedding_norm: norm("bert.embeddings.LayerNorm")?,
            layers: (0..config.layers).map(layer).collect::<Result<_, LoadError>>()?,
            pooler: float_dense("bert.pooler.dense")?,
            classifier: float_dense("classifier")?,
            cache: backend.cache(layout, context.div_ceil(BLOCK_TOKENS)).map_err(LoadError::Cache)?,
            buffers: Default::default(),
            backend,
        })
    }

    /// As many of the first pairs as the cache holds, with each token's segment.
    fn batch(&self, pairs: &[Pair]) -> (Batch, Vec<u32>) {
        let (mut batch, mut segments) = (Batch::default(), Vec::new());
        let last_segment = self.config.token_types as u32 - 1;
        for pair in pairs {
            let blocks = batch.tables.len()..batch.tables.len() + pair.tokens.len().div_ceil(BLOCK_TOKENS);
            if !batch.outputs.is_empty() && blocks.end > self.config.context.div_ceil(BLOCK_TOKENS) {
                break;
            }
            let first_row = batch.push(&pair.tokens, 0, &blocks.map(|block| block as BlockId).collect::<Vec<_>>());
            batch.views[first_row..].iter_mut().for_each(|view| view.visible = pair.tokens.len());
            batch.outputs.push(first_row as u32);
            segments.extend(pair.segments.iter().map(|&segment| segment.min(last_segment)));
        }
        (batch, segments)
    }
}

impl<B: Backend> Scorer for Bert<B> {
    fn score_some(&mut self, pairs: &[Pair]) -> Vec<f32> {
        let (batch, segments) = self.batch(pairs);
        let output_views = batch.output_views();
        let (ops, cache) = (self.backend.as_ref(), &mut self.cache);
        let [hidden, qkv, mixed, wide] = &mut self.buffers;
        let normalise =
            |rows: &mut _, norm: &Norm<B>| ops.layer_norm(rows, &norm.weight, &norm.bias, self.config.norm_epsilon);

        ops.embed(&self.words, &batch.tokens, Replace, hidden);
        ops.embed(&self.segments, &segments, Add, hidden);
        ops.embed(&self.positions, &batch.positions, Add, hidden);
        normalise(hidden, &self.embedding_norm);
        for (index, layer) in self.layers.iter().enumerate() {
            layer.qkv.apply(ops, hidden, Replace, qkv);
            ops.store(cache, 0, qkv, &batch.slots);

            let mut views = &batch.views;
            if index + 1 == self.layers.len() {
                keep_rows(ops, &batch.outputs, [hidden, qkv], mixed);
                views = &output_views;
            }
            ops.attend(cache, 0, qkv, views, &batch.tables, mixed);
            layer.attention_out.apply(ops, mixed, Add, hidden);
            normalise(hidden, &layer.attention_norm);

            layer.up.apply(ops, hidden, Replace, wide);
            ops.activate(Activation::Gelu, wide, mixed);
            layer.down.apply(ops, mixed, Add, hidden);
            normalise(hidden, &layer.mlp_norm);
        }
        self.pooler.apply(ops, hidden, Replace, wide);
        ops.activate(Activation::Tanh, wide, mixed);
        self.classifier.apply(ops, mixed, Replace, wide);
        ops.download(wide).to_vec()
    }
}
