//! The encoder's graph: bidirectional layers, whose states go to a classification head or to a trained scorer.

use std::sync::Arc;

use gauntlet_checkpoint::{self as checkpoint, AttentionParams, EncoderPooling, Heads};
use gauntlet_text::Passage;

use super::activations::{Activations, keep_rows};
use super::encoder_pooler::TappedEncoder;
use super::loader::{LoadedMlp, Loader};
use super::rope::{RopeId, RopeTables};
use super::{Classifier, ClassifierOutput};
use crate::Output::{Add, Replace};
use crate::{AttentionMetadata, BLOCK_TOKENS, Backend, Batch, BlockId, Fault, LoadError, NormWeights};

/// An encoder keeps nothing between calls, so its KV cache is one layer of scratch space for the longest input.
pub struct EncoderGraph<B: Backend> {
    backend: Arc<B>,
    embedding: B::Matrix,
    positions: Option<B::Matrix>,
    first_position: usize,
    /// The token-type embedding, and the highest id in it.
    segments: Option<(B::Matrix, u32)>,
    embedding_norm: NormWeights<B::Rows>,
    heads: Heads,
    layers: Vec<LoadedEncoderLayer<B>>,
    norm: OptionalNorm<B>,
    head: Option<LoadedEncoderHead<B>>,
    ropes: RopeTables<B>,
    cache: B::Cache,
    blocks: usize,
    buffers: Activations<B::Rows>,
}

struct LoadedEncoderLayer<B: Backend> {
    before_attention: OptionalNorm<B>,
    qkv: B::Matrix,
    rope: Option<RopeId>,
    reach: Option<usize>,
    attention_out: B::Matrix,
    after_attention: OptionalNorm<B>,
    before_mlp: OptionalNorm<B>,
    mlp: LoadedMlp<B>,
    after_mlp: OptionalNorm<B>,
}

struct LoadedEncoderHead<B: Backend> {
    pooling: EncoderPooling,
    dense: B::Matrix,
    norm: OptionalNorm<B>,
    classifier: B::Matrix,
    labels: usize,
}

struct OptionalNorm<B: Backend>(Option<NormWeights<B::Rows>>);

impl<B: Backend> OptionalNorm<B> {
    fn apply(&self, ops: &B, rows: &mut B::Rows, spare: &mut B::Rows) {
        if let Some(norm) = &self.0 {
            ops.normalize(rows, norm, Replace, spare);
            std::mem::swap(rows, spare);
        }
    }

    fn project(&self, ops: &B, input: &B::Rows, matrix: &B::Matrix, spare: &mut B::Rows, out: &mut B::Rows) {
        match &self.0 {
            Some(norm) => ops.normalized_linear(input, norm, matrix, spare, out),
            None => ops.linear(input, matrix, Replace, out),
        }
    }
}

impl<B: Backend> EncoderGraph<B> {
    pub fn load(loader: &Loader<'_, B>, network: &checkpoint::Encoder, tokens: usize) -> Result<Self, LoadError> {
        let mut ropes = RopeTables::new();
        let optional = |norm: &Option<_>| norm.as_ref().map(|norm| loader.norm(norm)).transpose().map(OptionalNorm);
        let layer = |layer: &checkpoint::EncoderLayer| {
            let [qkv, attention_out] = loader.attention(&layer.qkv, &layer.attention_out)?;
            Ok(LoadedEncoderLayer {
                before_attention: optional(&layer.before_attention)?,
                qkv,
                rope: layer.rope.as_ref().map(|rope| ropes.register(rope)),
                reach: layer.reach,
                attention_out,
                after_attention: optional(&layer.after_attention)?,
                before_mlp: optional(&layer.before_mlp)?,
                mlp: loader.mlp(&layer.mlp)?,
                after_mlp: optional(&layer.after_mlp)?,
            })
        };
        let head = |head: &checkpoint::EncoderHead| {
            Ok::<_, LoadError>(LoadedEncoderHead {
                pooling: head.pooling,
                dense: loader.matrix(&head.dense, Some(head.activation))?,
                norm: optional(&head.norm)?,
                classifier: loader.matrix(&head.classifier, None)?,
                labels: head.classifier.rows,
            })
        };
        let segments = |table| loader.matrix(table, None).map(|matrix| (matrix, table.rows as u32 - 1));
        let blocks = tokens.div_ceil(BLOCK_TOKENS);
        Ok(Self {
            backend: loader.backend.clone(),
            embedding: loader.matrix(&network.embedding, None)?,
            positions: network.positions.as_ref().map(|table| loader.matrix(table, None)).transpose()?,
            first_position: network.first_position,
            segments: network.segments.as_ref().map(segments).transpose()?,
            embedding_norm: loader.norm(&network.embedding_norm)?,
            heads: network.heads,
            layers: network.layers.iter().map(layer).collect::<Result<_, LoadError>>()?,
            norm: optional(&network.norm)?,
            head: network.head.as_deref().map(head).transpose()?,
            ropes,
            cache: loader.backend.cache(loader.cache_layout(1, network.heads), blocks).map_err(LoadError::Cache)?,
            blocks,
            buffers: Activations::default(),
        })
    }

    /// Batches as many of the leading passages as fit in the cache, and always at least one. The outputs are their
    /// first tokens.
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
        batch.positions.iter_mut().for_each(|position| *position += self.first_position as u32);
        batch
    }

    fn embed(&mut self, batch: &Batch, token_types: impl Iterator<Item = u32>) {
        let (ops, Activations { hidden, normed: sum, .. }) = (self.backend.as_ref(), &mut self.buffers);
        self.ropes.upload(ops, &batch.positions);
        ops.embed(&self.embedding, &batch.tokens, 1.0, Replace, sum);
        if let Some((table, last)) = &self.segments {
            ops.embed(table, &Vec::from_iter(token_types.map(|kind| kind.min(*last))), 1.0, Add, sum);
        }
        if let Some(table) = &self.positions {
            ops.embed(table, &batch.positions, 1.0, Add, sum);
        }
        ops.normalize(sum, &self.embedding_norm, Replace, hidden);
    }

    /// With `only_outputs`, every other row is dropped once its key and value are stored.
    fn run_layer(&mut self, index: usize, batch: &Batch, only_outputs: bool) {
        let (ops, layer) = (self.backend.as_ref(), &self.layers[index]);
        let Activations { hidden, normed, qkv, mixed, .. } = &mut self.buffers;
        layer.before_attention.project(ops, hidden, &layer.qkv, normed, qkv);
        if let Some(rope) = layer.rope {
            self.ropes.rotate(ops, rope, qkv, self.heads);
        }
        ops.store(&mut self.cache, 0, qkv, &batch.kv);

        let mut views =
            layer.reach.map_or_else(|| batch.views.clone(), |it| batch.local_views(self.first_position, it));
        if only_outputs {
            keep_rows(ops, &batch.outputs, [hidden, qkv], mixed);
            views = batch.outputs.iter().map(|&row| views[row as usize]).collect();
        }
        let attention = AttentionParams::plain(self.heads);
        ops.attend(
            &self.cache,
            0,
            qkv,
            AttentionMetadata { attention, views: &views, tables: &batch.kv.tables },
            mixed,
        );
        ops.linear(mixed, &layer.attention_out, Add, hidden);
        layer.after_attention.apply(ops, hidden, normed);

        layer.before_mlp.project(ops, hidden, &layer.mlp.up, normed, mixed);
        ops.linear(mixed, &layer.mlp.down, Add, hidden);
        layer.after_mlp.apply(ops, hidden, normed);
    }
}

impl<B: Backend> Classifier for EncoderGraph<B> {
    fn classify_some(&mut self, passages: &[Passage]) -> Result<Vec<ClassifierOutput>, Fault> {
        let (batch, depth) = (self.batch(passages), self.layers.len());
        let reads_first_token = self.head.as_ref().is_some_and(|head| head.pooling == EncoderPooling::FirstToken);
        self.embed(&batch, passages[..batch.outputs.len()].iter().flat_map(|passage| &passage.segments).copied());
        (0..depth).for_each(|index| self.run_layer(index, &batch, reads_first_token && index + 1 == depth));

        let (ops, Activations { hidden, normed, mixed, .. }) = (self.backend.as_ref(), &mut self.buffers);
        let head = self.head.as_ref().expect("an encoder with classes has a head");
        self.norm.apply(ops, hidden, normed);
        if head.pooling == EncoderPooling::Mean {
            ops.mean_rows(hidden, &[&batch.outputs[..], &[batch.tokens.len() as u32]].concat(), normed);
            std::mem::swap(hidden, normed);
        }
        ops.linear(hidden, &head.dense, Replace, mixed);
        head.norm.project(ops, mixed, &head.classifier, normed, hidden);
        let output = |logits: &[f32]| ClassifierOutput { logits: logits.to_vec(), cached_tokens: 0 };
        Ok(ops.download(hidden)?.chunks(head.labels).map(output).collect())
    }

    fn cache_bytes(&self) -> usize {
        0
    }
}

impl<B: Backend> TappedEncoder for EncoderGraph<B> {
    fn hidden_states(
        &mut self,
        passages: &[Passage],
        layers: &[usize],
        take: &mut dyn FnMut(usize, &[f32]),
    ) -> Result<usize, Fault> {
        let batch = self.batch(passages);
        // A transcript is one text, and its segments are not token types.
        self.embed(&batch, batch.tokens.iter().map(|_| 0));
        for index in 0..self.layers.len() {
            self.run_layer(index, &batch, false);
            if let Some(tap) = layers.iter().position(|&layer| layer == index + 1) {
                take(tap, self.backend.download(&mut self.buffers.hidden)?);
            }
        }
        Ok(batch.outputs.len())
    }
}
