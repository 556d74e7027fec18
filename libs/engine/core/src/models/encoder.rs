//! The encoder's graph: bidirectional layers, and a classification head on the first token.

use std::sync::Arc;

use gauntlet_checkpoint::{self as checkpoint, AttentionParams};
use gauntlet_text::Passage;

use super::activations::keep_rows;
use super::loader::{LoadedMlp, Loader};
use super::{Classifier, ClassifierOutput};
use crate::Output::{Add, Replace};
use crate::{AttentionMetadata, BLOCK_TOKENS, Backend, Batch, BlockId, Fault, LoadError, NormWeights};

/// An encoder keeps nothing between calls, so its KV cache is one layer of scratch space for the longest input.
pub struct EncoderGraph<B: Backend> {
    backend: Arc<B>,
    embedding: B::Matrix,
    positions: B::Matrix,
    first_position: u32,
    /// The token-type embedding, and the highest id in it.
    segments: Option<(B::Matrix, u32)>,
    embedding_norm: NormWeights<B::Rows>,
    attention: AttentionParams,
    layers: Vec<LoadedEncoderLayer<B>>,
    pooler: B::Matrix,
    head: B::Matrix,
    labels: usize,
    cache: B::Cache,
    blocks: usize,
    buffers: EncoderBuffers<B::Rows>,
}

#[derive(Default)]
struct EncoderBuffers<Rows> {
    /// The input of each layer, to which attention's result is added.
    hidden: Rows,
    /// The sum of the embeddings, and then each MLP's input, to which its result is added.
    sum: Rows,
    qkv: Rows,
    /// The result of attention or of an up projection, before it is projected back.
    mixed: Rows,
}

struct LoadedEncoderLayer<B: Backend> {
    qkv: B::Matrix,
    attention_out: B::Matrix,
    after_attention: NormWeights<B::Rows>,
    mlp: LoadedMlp<B>,
    after_mlp: NormWeights<B::Rows>,
}

impl<B: Backend> EncoderGraph<B> {
    pub fn load(loader: &Loader<'_, B>, network: &checkpoint::Encoder, tokens: usize) -> Result<Self, LoadError> {
        let layer = |layer: &checkpoint::EncoderLayer| {
            let [qkv, attention_out] = loader.attention(&layer.qkv, &layer.attention_out)?;
            Ok(LoadedEncoderLayer {
                qkv,
                attention_out,
                after_attention: loader.norm(&layer.after_attention)?,
                mlp: loader.mlp(&layer.mlp)?,
                after_mlp: loader.norm(&layer.after_mlp)?,
            })
        };
        let segments = |table| loader.matrix(table, None).map(|matrix| (matrix, table.rows as u32 - 1));
        let blocks = tokens.div_ceil(BLOCK_TOKENS);
        Ok(Self {
            backend: loader.backend.clone(),
            embedding: loader.matrix(&network.embedding, None)?,
            positions: loader.matrix(&network.positions, None)?,
            first_position: network.first_position as u32,
            segments: network.segments.as_ref().map(segments).transpose()?,
            embedding_norm: loader.norm(&network.embedding_norm)?,
            attention: AttentionParams::plain(network.heads),
            layers: network.layers.iter().map(layer).collect::<Result<_, LoadError>>()?,
            pooler: loader.matrix(&network.pooler, Some(network.pooler_activation))?,
            head: loader.matrix(&network.head, None)?,
            labels: network.head.rows,
            cache: loader.backend.cache(loader.cache_layout(1, network.heads), blocks).map_err(LoadError::Cache)?,
            blocks,
            buffers: Default::default(),
        })
    }

    /// Batches as many of the leading passages as fit in the cache, and always at least one.
    fn batch(&self, passages: &[Passage]) -> Batch {
        let mut batch = Batch::default();
        for Passage { tokens, .. } in passages {
            let blocks = batch.kv.tables.len()..batch.kv.tables.len() + tokens.len().div_ceil(BLOCK_TOKENS);
            if !batch.outputs.is_empty() && blocks.end > self.blocks {
                break;
            }
            let first_row = batch.push(tokens, 0, &blocks.map(|block| block as BlockId).collect::<Vec<_>>());
            batch.views[first_row..].iter_mut().for_each(|view| view.visible = tokens.len());
            batch.outputs.push(first_row as u32);
        }
        batch.positions.iter_mut().for_each(|position| *position += self.first_position);
        batch
    }
}

impl<B: Backend> Classifier for EncoderGraph<B> {
    fn classify_some(&mut self, passages: &[Passage]) -> Result<Vec<ClassifierOutput>, Fault> {
        let batch = self.batch(passages);
        let (ops, cache, output_views) = (self.backend.as_ref(), &mut self.cache, batch.output_views());
        let EncoderBuffers { sum, hidden, qkv, mixed } = &mut self.buffers;

        ops.embed(&self.embedding, &batch.tokens, 1.0, Replace, sum);
        if let Some((table, last)) = &self.segments {
            let segments = passages[..batch.outputs.len()].iter().flat_map(|passage| &passage.segments);
            ops.embed(table, &segments.map(|segment| *segment.min(last)).collect::<Vec<_>>(), 1.0, Add, sum);
        }
        ops.embed(&self.positions, &batch.positions, 1.0, Add, sum);
        ops.normalize(sum, &self.embedding_norm, Replace, hidden);
        for (index, layer) in self.layers.iter().enumerate() {
            ops.linear(hidden, &layer.qkv, Replace, qkv);
            ops.store(cache, 0, qkv, &batch.kv);

            let mut views = &batch.views;
            if index + 1 == self.layers.len() {
                keep_rows(ops, &batch.outputs, [hidden, qkv], mixed);
                views = &output_views;
            }
            ops.attend(
                cache,
                0,
                qkv,
                AttentionMetadata { attention: self.attention, views, tables: &batch.kv.tables },
                mixed,
            );
            ops.linear(mixed, &layer.attention_out, Add, hidden);
            ops.normalize(hidden, &layer.after_attention, Replace, sum);

            let LoadedMlp { up, down } = &layer.mlp;
            ops.linear(sum, up, Replace, mixed);
            ops.linear(mixed, down, Add, sum);
            ops.normalize(sum, &layer.after_mlp, Replace, hidden);
        }
        ops.linear(hidden, &self.pooler, Replace, mixed);
        ops.linear(mixed, &self.head, Replace, hidden);
        let output = |logits: &[f32]| ClassifierOutput { logits: logits.to_vec(), cached_tokens: 0 };
        Ok(ops.download(hidden)?.chunks(self.labels).map(output).collect())
    }

    fn cache_bytes(&self) -> usize {
        0
    }
}
