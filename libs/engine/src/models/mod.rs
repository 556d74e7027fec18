//! The architectures, each written once over a [`Backend`].

mod bert;
mod llama;

use gauntlet_checkpoint::Checkpoint;
use gauntlet_prompt::Pair;
use gauntlet_quant::{Int8Matrix, Profile};

pub use bert::Bert;
pub use llama::Llama;

use crate::{Backend, Batch, Weights};

#[derive(Clone, Copy, Debug)]
pub struct DecoderShape {
    /// Logits in a row.
    pub vocabulary: usize,
    /// The longest sequence.
    pub context: usize,
    /// Blocks in its KV cache.
    pub blocks: usize,
}

/// The KV cache gets whichever of these is more.
#[derive(Clone, Copy, Debug)]
pub struct CacheSize {
    pub bytes: usize,
    pub blocks: usize,
}

/// A causal model with its KV cache.
pub trait Decoder: Send {
    fn shape(&self) -> DecoderShape;
    /// Runs the batch, and returns a row of logits for each of its outputs.
    fn forward(&mut self, batch: &Batch) -> &[f32];
}

/// A reward model.
pub trait Scorer: Send {
    /// Scores as many of the first pairs as make one batch, and at least one.
    fn score_some(&mut self, pairs: &[Pair]) -> Vec<f32>;
}

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(transparent)]
    Weights(#[from] gauntlet_quant::Error),
    #[error(transparent)]
    Checkpoint(#[from] gauntlet_checkpoint::Error),
    #[error("cannot allocate the KV cache: {0}")]
    Cache(std::io::Error),
}

/// Brings a checkpoint's tensors to a device, quantizing them on the way if the profile asks for it.
pub struct Loader<'a, B> {
    backend: &'a B,
    checkpoint: &'a Checkpoint,
    int8: bool,
}

impl<'a, B: Backend> Loader<'a, B> {
    fn new(backend: &'a B, checkpoint: &'a Checkpoint, profile: Profile) -> Result<Self, LoadError> {
        profile.check(checkpoint)?;
        Ok(Self { backend, checkpoint, int8: profile == Profile::Int8 })
    }

    /// The weights of `modules`, stacked.
    fn matrix(&self, modules: &[&str]) -> Result<B::Matrix, LoadError> {
        if !self.int8 {
            return self.float_matrix(modules);
        }
        let parts = modules.iter().map(|module| Int8Matrix::load(self.checkpoint, &format!("{module}.weight")));
        Ok(self.backend.matrix(Weights::Int8(parts.collect::<Result<_, _>>()?)))
    }

    fn float_matrix(&self, modules: &[&str]) -> Result<B::Matrix, LoadError> {
        let parts = modules.iter().map(|module| self.checkpoint.tensor(&format!("{module}.weight")));
        Ok(self.backend.matrix(Weights::Float(parts.collect::<Result<_, _>>()?)))
    }

    /// The `part` (weight or bias) of each of `modules`, end to end.
    fn vector(&self, modules: &[&str], part: &str) -> Result<B::Rows, LoadError> {
        let (mut values, mut vector) = (Vec::new(), B::Rows::default());
        for module in modules {
            values.extend(self.checkpoint.tensor(&format!("{module}.{part}"))?.to_vec());
        }
        self.backend.upload(&values, values.len(), &mut vector);
        Ok(vector)
    }
}

/// Keeps only `rows` of each buffer. The last layer does this, since other rows lead to no result.
fn keep_rows<B: Backend>(backend: &B, rows: &[u32], buffers: [&mut B::Rows; 2], spare: &mut B::Rows) {
    for buffer in buffers {
        backend.gather(buffer, rows, spare);
        std::mem::swap(buffer, spare);
    }
}
