//! The decoder's graph: an embedding, layers that are each a mixer and a feed-forward part, a norm and a head.

use std::sync::Arc;

use gauntlet_checkpoint::{self as checkpoint, AdapterWeights, Projection};

use super::activations::Activations;
use super::adapters::{Adapters, LayerProducts};
use super::caches::Caches;
use super::feed_forward::LoadedFeedForward;
use super::loader::Loader;
use super::mixer::{LoadedMixer, MixerContext};
use super::rope::RopeTables;
use super::{AsyncScheduling, CacheSize, CausalModel, DecoderShape};
use crate::Output::{Add, Replace};
use crate::{AdapterId, Backend, Batch, Fault, LoadError, NormWeights, Sampler};

/// Logits are computed this many at a time, since those of a whole step can take hundreds of megabytes.
const LOGITS_AT_ONCE: usize = 4 << 20;
/// Up to this many rows, a CPU's step waits for the weights rather than for the arithmetic.
const MEMORY_BOUND_ROWS: usize = 4;

pub struct DecoderGraph<B: Backend> {
    backend: Arc<B>,
    shape: DecoderShape,
    embedding: B::Matrix,
    embedding_scale: f32,
    /// This is `None` when the head is tied to the embedding.
    head: Option<B::Matrix>,
    position_embedding: Option<B::Matrix>,
    layers: Vec<LoadedDecoderLayer<B>>,
    norm: NormWeights<B::Rows>,
    ropes: RopeTables<B>,
    caches: Caches<B>,
    adapters: Adapters<B>,
    buffers: Activations<B::Rows>,
    logits: B::Rows,
    /// The layers whose outputs are kept, counted from 1, each with its rows from the last batch.
    taps: Vec<(usize, B::Rows)>,
}

struct LoadedDecoderLayer<B: Backend> {
    before_mixer: NormWeights<B::Rows>,
    mixer: LoadedMixer<B>,
    after_mixer: Option<NormWeights<B::Rows>>,
    before_feed_forward: NormWeights<B::Rows>,
    feed_forward: LoadedFeedForward<B>,
    after_feed_forward: Option<NormWeights<B::Rows>>,
}

impl<B: Backend> DecoderGraph<B> {
    pub fn load(
        loader: &Loader<'_, B>,
        network: &checkpoint::Decoder,
        context: usize,
        cache: CacheSize,
    ) -> Result<Self, LoadError> {
        // A matrix is held twice while it is packed, so the two largest load first.
        let embedding = loader.matrix(&network.embedding, network.head_activation)?;
        let head = network.head.as_ref().map(|head| loader.matrix(head, network.head_activation)).transpose()?;
        let position_embedding =
            network.position_embedding.as_ref().map(|table| loader.matrix(table, None)).transpose()?;

        let (mut ropes, cache_plan) = (RopeTables::new(), network.cache_plan());
        let optional = |norm: &Option<_>| norm.as_ref().map(|norm| loader.norm(norm)).transpose();
        let layer = |(layer, &place): (&checkpoint::DecoderLayer, _)| {
            Ok(LoadedDecoderLayer {
                before_mixer: loader.norm(&layer.before_mixer)?,
                mixer: LoadedMixer::load(loader, &layer.mixer, &mut ropes, place)?,
                after_mixer: optional(&layer.after_mixer)?,
                before_feed_forward: loader.norm(&layer.before_feed_forward)?,
                feed_forward: LoadedFeedForward::load(loader, &layer.feed_forward)?,
                after_feed_forward: optional(&layer.after_feed_forward)?,
            })
        };
        let layers = network.layers.iter().zip(&cache_plan.places).map(layer).collect::<Result<_, LoadError>>()?;
        let norm = loader.scaled_norm(&network.norm, network.logit_scale)?;
        let caches = Caches::allocate(loader, &cache_plan, cache)?;
        let vocabulary = network.head.as_ref().unwrap_or(&network.embedding).rows;
        Ok(Self {
            backend: loader.backend.clone(),
            shape: DecoderShape { vocabulary, context, cache: caches.shape, cache_bytes: caches.bytes },
            embedding,
            embedding_scale: network.embedding_scale,
            head,
            position_embedding,
            layers,
            norm,
            ropes,
            caches,
            adapters: Adapters::new(loader.is_quantized()),
            buffers: Activations::default(),
            logits: B::Rows::default(),
            taps: Vec::new(),
        })
    }

    /// Keeps the outputs of these layers, for [`Self::hidden_states`].
    pub fn tapping(self, layers: &[usize]) -> Self {
        Self { taps: layers.iter().map(|&layer| (layer, B::Rows::default())).collect(), ..self }
    }

    /// Leaves the final state of each output in `buffers.normed`, for the head.
    fn run_layers(&mut self, batch: &Batch) {
        let (ops, buffers, output_views) = (self.backend.as_ref(), &mut self.buffers, batch.output_views());
        self.ropes.upload(ops, &batch.positions);
        ops.embed(&self.embedding, &batch.tokens, self.embedding_scale, Replace, &mut buffers.hidden);
        if let Some(table) = &self.position_embedding {
            ops.embed(table, &batch.positions, 1.0, Add, &mut buffers.hidden);
        }
        let (all_runs, output_runs) = (self.adapters.of(&batch.adapters), self.adapters.of(&batch.output_adapters()));
        for (index, layer) in self.layers.iter().enumerate() {
            // No later layer reads the last one's other rows, so it computes only the outputs.
            let is_last = index + 1 == self.layers.len();
            let only_outputs = (is_last && batch.outputs.len() < batch.tokens.len()).then_some(&*output_views);
            let context = MixerContext { batch, only_outputs, ropes: &self.ropes, caches: &mut self.caches };
            let products = &mut LayerProducts { ops, layer: index, runs: &all_runs };
            let Some(out) = layer.mixer.forward(products, &layer.before_mixer, context, buffers) else { return };
            if only_outputs.is_some() {
                products.runs = &output_runs;
            }
            buffers.add_residual(products, (Projection::MixerOut, out), layer.after_mixer.as_ref());
            let (before, after) = (&layer.before_feed_forward, layer.after_feed_forward.as_ref());
            layer.feed_forward.forward(products, before, after, buffers);

            for (_, tap) in self.taps.iter_mut().filter(|(tapped, _)| *tapped == index + 1 && !batch.outputs.is_empty())
            {
                let all = Vec::from_iter(0..batch.outputs.len() as u32);
                ops.gather(&buffers.hidden, if is_last { &all } else { &batch.outputs }, tap);
            }
        }
        ops.normalize(&buffers.hidden, &self.norm, Replace, &mut buffers.normed);
    }
}

impl<B: Backend> CausalModel for DecoderGraph<B> {
    fn shape(&self) -> DecoderShape {
        self.shape
    }

    fn forward(&mut self, batch: &Batch, take: &mut dyn FnMut(&[f32])) -> Result<(), Fault> {
        self.run_layers(batch);
        let (ops, Activations { normed, mixed, .. }, logits) =
            (self.backend.as_ref(), &mut self.buffers, &mut self.logits);
        let rows: Vec<u32> = (0..batch.outputs.len() as u32).collect();
        for rows in rows.chunks(LOGITS_AT_ONCE.div_ceil(self.shape.vocabulary)) {
            ops.gather(normed, rows, mixed);
            ops.linear(mixed, self.head.as_ref().unwrap_or(&self.embedding), Replace, logits);
            ops.download(logits)?.chunks(self.shape.vocabulary).for_each(&mut *take);
        }
        ops.flush()
    }

    fn hidden_states(&mut self, batch: &Batch, take: &mut dyn FnMut(usize, &[f32])) -> Result<(), Fault> {
        self.run_layers(batch);
        for (tap, (_, rows)) in self.taps.iter_mut().enumerate().filter(|_| !batch.outputs.is_empty()) {
            take(tap, self.backend.download(rows)?);
        }
        self.backend.flush()
    }

    fn final_states(&mut self, batch: &Batch, take: &mut dyn FnMut(&[f32])) -> Result<(), Fault> {
        self.run_layers(batch);
        if !batch.outputs.is_empty() {
            take(self.backend.download(&mut self.buffers.normed)?);
        }
        self.backend.flush()
    }

    fn load_adapter(&mut self, id: AdapterId, weights: &AdapterWeights) -> Result<(), Fault> {
        self.adapters.load(&self.backend, id, weights)
    }

    fn unload_adapter(&mut self, id: AdapterId) {
        self.adapters.unload(id);
    }

    fn step_tokens(&self) -> usize {
        self.backend.step_tokens()
    }

    fn rows_for_the_price_of_one(&self) -> usize {
        // Another row would read other experts. A device that samples is a step ahead, and does not know what to go on from.
        let is_dense = self.layers.iter().all(|layer| matches!(layer.feed_forward, LoadedFeedForward::Mlp(_)));
        if is_dense && self.backend.device_sampler().is_none() { MEMORY_BOUND_ROWS } else { 1 }
    }

    fn use_idle_time(&mut self) -> bool {
        self.caches.prepare(&self.backend)
    }

    fn async_scheduling(&mut self) -> Option<&mut dyn AsyncScheduling> {
        self.backend.device_sampler().is_some().then_some(self)
    }
}

impl<B: Backend> AsyncScheduling for DecoderGraph<B> {
    fn start(&mut self, batch: &Batch, vocabulary: usize, samplers: &[Sampler]) -> Result<(), Fault> {
        self.run_layers(batch);
        let (normed, logits) = (&self.buffers.normed, &mut self.logits);
        self.backend.linear(normed, self.head.as_ref().unwrap_or(&self.embedding), Replace, logits);
        self.backend
            .device_sampler()
            .expect("`async_scheduling` has checked")
            .start_sampling(logits, vocabulary, samplers)
    }

    fn finish(&mut self) -> Result<Vec<Option<u32>>, Fault> {
        self.backend.device_sampler().expect("`async_scheduling` has checked").finish_sampling()
    }
}
