//! The decoder and the encoder, each written once over a [`Backend`](crate::Backend).

mod activations;
mod adapters;
mod caches;
mod causal_classifier;
mod decision_head;
mod decoder;
mod encoder;
mod encoder_pooler;
mod feed_forward;
pub mod head;
mod loader;
mod mixer;
mod pooler;
mod pooling;
mod recent_outputs;
mod rope;
mod trained_scorer;

use std::sync::Arc;

use gauntlet_checkpoint::quantization::Profile;
use gauntlet_checkpoint::{AdapterWeights, Checkpoint, Network};
use gauntlet_text::Passage;

pub use self::caches::CacheSize;
use self::causal_classifier::CausalClassifier;
pub use self::decision_head::option_logits;
use self::decoder::DecoderGraph;
use self::encoder::EncoderGraph;
use self::encoder_pooler::EncoderPooler;
use self::loader::Loader;
use self::pooler::DecoderPooler;
pub use self::pooler::Pooler;
pub use self::pooling::{Pooled, Pooling};
pub(crate) use self::recent_outputs::RecentOutputs;
use self::trained_scorer::TrainedScorer;
use crate::{AdapterId, BLOCK_TOKENS, Backend, Batch, CacheShape, Fault, LoadError, Sampler, StateRun};

#[derive(Clone, Copy, Debug)]
pub struct DecoderShape {
    /// The number of logits in a row.
    pub vocabulary: usize,
    /// The context length, in tokens.
    pub context: usize,
    pub cache: CacheShape,
    pub cache_bytes: usize,
}

/// A causal model with its KV cache.
pub trait CausalModel: Send {
    fn shape(&self) -> DecoderShape;
    /// Runs the batch, and gives `take` a row of logits for each of its outputs, in order.
    fn forward(&mut self, batch: &Batch, take: &mut dyn FnMut(&[f32])) -> Result<(), Fault>;

    /// Runs the batch, and calls `take` for each tapped layer with its index among the taps and its output rows.
    fn hidden_states(&mut self, _batch: &Batch, _take: &mut dyn FnMut(usize, &[f32])) -> Result<(), Fault> {
        Ok(())
    }

    /// Runs the batch, and gives `take` the rows that the head would read, if the batch has any outputs.
    fn final_states(&mut self, _batch: &Batch, _take: &mut dyn FnMut(&[f32])) -> Result<(), Fault> {
        Ok(())
    }

    /// After this, a batch's rows may name the adapter. `weights` must have been read for this model's network.
    fn load_adapter(&mut self, _id: AdapterId, _weights: &AdapterWeights) -> Result<(), Fault> {
        Ok(())
    }

    fn unload_adapter(&mut self, _id: AdapterId) {}

    /// The most tokens that its device should take in one step.
    fn step_tokens(&self) -> usize {
        crate::config::EngineConfig::default().step_tokens
    }

    /// How many rows a step can have and take hardly longer than with one. Spare ones are used to speculate.
    fn rows_for_the_price_of_one(&self) -> usize {
        1
    }

    /// Does a small piece of work that would otherwise delay a later step. Returns false when none is left.
    fn use_idle_time(&mut self) -> bool {
        false
    }

    /// Returns `Some` if the model's device samples its own tokens.
    fn async_scheduling(&mut self) -> Option<&mut dyn AsyncScheduling> {
        None
    }
}

/// Asynchronous scheduling: when a device samples its own tokens, a step can start before the host has the tokens of
/// the previous one.
pub trait AsyncScheduling {
    /// Starts a step and its sampling, as [`crate::DeviceSampler::start_sampling`] does. Each output of the batch is a
    /// row of logits.
    fn start(&mut self, batch: &Batch, vocabulary: usize, samplers: &[Sampler]) -> Result<(), Fault>;
    fn finish(&mut self) -> Result<Vec<Option<u32>>, Fault>;
}

/// A decision model, as [`crate::Engine::start_deciding`] takes it.
pub struct Decider {
    pub backbone: Box<dyn CausalModel>,
    pub head: Arc<gauntlet_checkpoint::DecisionHead>,
}

/// A classification head's logits for one passage.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ClassifierOutput {
    pub logits: Vec<f32>,
    pub cached_tokens: usize,
}

/// A reward model or classifier.
pub trait Classifier: Send {
    /// Classifies as many of the leading passages as fit in one batch, and always at least one.
    fn classify_some(&mut self, passages: &[Passage]) -> Result<Vec<ClassifierOutput>, Fault>;
    /// The size of the KV cache that the classifier keeps between calls.
    fn cache_bytes(&self) -> usize;
}

pub fn load_decoder<B: Backend + 'static>(
    backend: &Arc<B>,
    checkpoint: &Checkpoint,
    profile: Profile,
    cache: CacheSize,
) -> Result<Box<dyn CausalModel>, LoadError> {
    let architecture = checkpoint.architecture();
    architecture.check_servable()?;
    let (Network::Decoder(network), None) = (&architecture.network, &architecture.classes) else {
        return Err(LoadError::NotAChatModel);
    };
    Ok(Box::new(DecoderGraph::load(&Loader::new(backend, checkpoint, profile)?, network, architecture.context, cache)?))
}

pub fn load_decider<B: Backend + 'static>(
    backend: &Arc<B>,
    checkpoint: &Checkpoint,
    profile: Profile,
    cache: CacheSize,
) -> Result<Decider, LoadError> {
    let (Network::Decoder(network), Some(head)) = (checkpoint.network(), checkpoint.decision_head()) else {
        return Err(LoadError::NotADecisionModel);
    };
    let (loader, context) = (Loader::new(backend, checkpoint, profile)?, checkpoint.architecture().context);
    Ok(Decider { backbone: Box::new(DecoderGraph::load(&loader, network, context, cache)?), head: head.clone() })
}

pub fn load_classifier<B: Backend + 'static>(
    backend: &Arc<B>,
    checkpoint: &Checkpoint,
    profile: Profile,
) -> Result<Box<dyn Classifier>, LoadError> {
    checkpoint.check_is_no_decision_model()?;
    if let Some(head) = checkpoint.trained_head() {
        let pooler = load_pooler(backend, checkpoint, profile, &head.config.layers)?;
        return Ok(Box::new(TrainedScorer { head: head::ScorerHead::read(head, pooler.width())?, pooler }));
    }
    let (loader, architecture) = (Loader::new(backend, checkpoint, profile)?, checkpoint.architecture());
    let classes = architecture.classes.as_ref().ok_or(LoadError::NotAClassifier)?;
    let tokens = architecture.context.min(Passage::MAX_TOKENS);
    Ok(match &architecture.network {
        Network::Encoder(network) => Box::new(EncoderGraph::load(&loader, network, tokens)?),
        Network::Decoder(network) => {
            let cache = CacheSize::for_passages(tokens);
            let decoder = DecoderGraph::load(&loader, network, tokens, cache)?;
            Box::new(CausalClassifier::new(Box::new(decoder), classes.pad_token))
        }
    })
}

/// Loads a backbone up to the last of `layers`, which count from 1.
pub fn load_pooler<B: Backend + 'static>(
    backend: &Arc<B>,
    checkpoint: &Checkpoint,
    profile: Profile,
    layers: &[usize],
) -> Result<Pooler, LoadError> {
    let mut architecture = checkpoint.architecture().clone();
    architecture.cut_to(layers)?;
    let (loader, tokens) = (Loader::new(backend, checkpoint, profile)?, architecture.context.min(Passage::MAX_TOKENS));
    let width = architecture.network.embedding().columns;
    let network = match &architecture.network {
        Network::Decoder(network) => network,
        Network::Encoder(network) => {
            let encoder = Box::new(EncoderGraph::load(&loader, network, tokens)?);
            return Ok(Pooler::Encoder(EncoderPooler { encoder, layers: layers.into(), width }));
        }
    };
    let cache = CacheSize::for_passages(tokens);
    let decoder = DecoderGraph::load(&loader, network, tokens, cache)?;
    Ok(Pooler::Decoder(Box::new(DecoderPooler::new(Box::new(decoder.tapping(layers)), layers.len(), width))))
}

/// Runs all the passages as one batch, so that each matrix is used exactly once. Nothing is returned: this is for a
/// back end that observes the operations, as calibration does. A language model's head is applied to every token.
pub fn run_once<B: Backend>(backend: &Arc<B>, checkpoint: &Checkpoint, passages: &[Passage]) -> Result<(), LoadError> {
    let (loader, architecture) =
        (Loader::new(backend, checkpoint, Profile::stored_in(checkpoint))?, checkpoint.architecture());
    let blocks_of = |passage: &Passage| passage.tokens.len().div_ceil(BLOCK_TOKENS);
    let blocks = passages.iter().map(blocks_of).sum();
    match &architecture.network {
        Network::Encoder(network) => {
            drop(EncoderGraph::load(&loader, network, blocks * BLOCK_TOKENS)?.classify_some(passages)?)
        }
        Network::Decoder(network) => {
            let mut batch = Batch::default();
            for passage in passages {
                let table: Vec<_> = (batch.kv.tables.len() as u32..).take(blocks_of(passage)).collect();
                let (first, end) = (batch.push(&passage.tokens, 0, &table) as u32, batch.tokens.len() as u32);
                let (rows, to) = (first as usize..end as usize, batch.state_runs.len() as u32);
                batch.state_runs.push(StateRun { rows, from: None, to });
                if architecture.is_decision_model() {
                    // Its head also reads the marked tokens before the last.
                    let marked = (first..end - 1).zip(&passage.segments).filter(|(_, segment)| **segment == 1);
                    batch.outputs.extend(marked.map(|(row, _)| row));
                }
                batch.outputs.extend(if architecture.classes.is_some() { end - 1..end } else { first..end });
            }
            let cache = CacheSize { bytes: 0, blocks, states: passages.len() };
            let mut decoder = DecoderGraph::load(&loader, network, architecture.context, cache)?;
            // No later step reads the cache, so each layer may overwrite the blocks of those before it.
            batch.windowed_kv = vec![batch.kv.clone(); decoder.shape().cache.windowed_tables()];
            decoder.forward(&batch, &mut |_| {})?;
        }
    }
    Ok(())
}
