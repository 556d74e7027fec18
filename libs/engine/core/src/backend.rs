//! The operations that a device provides.
//!
//! Each output row must depend on its own inputs alone, never on the other rows of the batch. On the CPU that holds
//! to the bit, which gives a seeded request the same tokens under any load.
//!
//! A device may defer an operation until a result is asked for, and reports any [`Fault`] then.

use std::io;
use std::ops::Range;

use gauntlet_checkpoint::{AdapterWeights, Heads, StateGroup};

use crate::{
    AttentionMetadata, DeltaNetInputs, DeltaNetWeights, ExpertLinears, Fault, KvTables, Linear, LoadError, NormWeights,
    Sampler,
};

/// Whether an operation overwrites its output, or adds to it as a residual connection does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Output {
    Replace,
    Add,
}

#[derive(Clone, Copy, Debug)]
pub struct CacheLayout {
    pub layers: usize,
    pub heads: Heads,
    /// Whether keys and values may be stored in 16 bits. They may when the model is quantized.
    pub narrow: bool,
}

/// The adapters that change one product of a batch.
pub struct LoraUpdates<'a, Adapter> {
    /// The product's index in [`AdapterWeights::sites`].
    pub site: usize,
    /// Ranges of rows in rising order, each with its adapter. Other rows get the base's result.
    pub runs: &'a [(Range<usize>, &'a Adapter)],
}

/// A device that samples tokens itself, so that the host need not wait for logits.
///
/// Until sampling is next started, the id [`crate::PLACEHOLDER`] + i stands for the token of sampler i, in a batch or
/// in a sampler's history.
pub trait DeviceSampler<Rows> {
    /// Starts to sample one token for each sampler. Only the first `vocabulary` logits of a row are used, and the
    /// device may overwrite them.
    fn start_sampling(&self, logits: &mut Rows, vocabulary: usize, samplers: &[Sampler]) -> Result<(), Fault>;
    /// Waits for the oldest sampling that is in flight. A sampler whose logits were not finite gives `None`.
    fn finish_sampling(&self) -> Result<Vec<Option<u32>>, Fault>;
}

pub trait Backend: Send + Sync {
    type Matrix: Send;
    /// Activations, one row for each token. Each operation resizes its output, and reuses its memory.
    type Rows: Default + Send;
    /// Keys and values, in blocks of [`crate::BLOCK_TOKENS`].
    type Cache: Send;
    /// Recurrent states, in slots.
    type States: Send;
    /// The weights of one layer's experts.
    type Experts: Send;
    /// The low-rank factors of one adapter, for all layers.
    type Adapter: Send;

    fn matrix(&self, linear: Linear) -> Result<Self::Matrix, LoadError>;
    fn upload(&self, values: &[f32], width: usize, out: &mut Self::Rows);
    fn download<'a>(&self, rows: &'a mut Self::Rows) -> Result<&'a [f32], Fault>;
    fn gather(&self, input: &Self::Rows, rows: &[u32], out: &mut Self::Rows);
    /// Cuts each row into heads of `size`, and keeps those that `heads` lists, in that order.
    fn gather_heads(&self, input: &Self::Rows, heads: &[u32], size: usize, out: &mut Self::Rows);
    /// Row i of `out` becomes the mean of the rows `bounds[i]..bounds[i + 1]`, of which there is at least one.
    fn mean_rows(&self, input: &Self::Rows, bounds: &[u32], out: &mut Self::Rows);

    /// Looks up rows of `table`, and multiplies them by `scale`.
    fn embed(&self, table: &Self::Matrix, ids: &[u32], scale: f32, mode: Output, out: &mut Self::Rows);
    fn linear(&self, input: &Self::Rows, matrix: &Self::Matrix, mode: Output, out: &mut Self::Rows);
    /// As [`Self::linear`], but leaves `input` undefined, so a device need never write it to memory.
    fn consuming_linear(&self, input: &mut Self::Rows, matrix: &Self::Matrix, mode: Output, out: &mut Self::Rows) {
        self.linear(input, matrix, mode, out);
    }
    fn normalize(&self, input: &Self::Rows, norm: &NormWeights<Self::Rows>, mode: Output, out: &mut Self::Rows);
    /// A norm followed by a linear layer, which a device may fuse into one pass. `spare` is scratch space.
    fn normalized_linear(
        &self,
        input: &Self::Rows,
        norm: &NormWeights<Self::Rows>,
        matrix: &Self::Matrix,
        spare: &mut Self::Rows,
        out: &mut Self::Rows,
    ) {
        self.normalize(input, norm, Output::Replace, spare);
        self.linear(spare, matrix, Output::Replace, out);
    }
    /// If `narrow`, the factors are rounded as by [`gauntlet_checkpoint::StackUpdate::in_int8`].
    fn adapter(&self, weights: &AdapterWeights, narrow: bool) -> Result<Self::Adapter, Fault>;
    /// As [`Self::linear`], with each row's low-rank update added before the bias and the activation.
    fn adapted_linear(
        &self,
        input: &Self::Rows,
        matrix: &Self::Matrix,
        updates: LoraUpdates<'_, Self::Adapter>,
        mode: Output,
        out: &mut Self::Rows,
    );
    /// Applies an RMS norm to each of the leading heads in a row (QK norm). `norm.weight` has one row for each such
    /// head.
    fn normalize_heads(&self, rows: &mut Self::Rows, norm: &NormWeights<Self::Rows>);
    /// Rotates these heads of each row. A row of `angles` has the cosines and then the sines. If it is narrower than
    /// `head_size`, only that much of each head turns.
    fn rope(&self, rows: &mut Self::Rows, angles: &Self::Rows, heads: Range<usize>, head_size: usize);
    /// Multiplies each row by the sigmoid of these columns of `gates`: one for each value, or one for the whole row.
    fn gate(&self, rows: &mut Self::Rows, gates: &Self::Rows, columns: Range<usize>);

    fn experts(&self, linears: ExpertLinears) -> Result<Self::Experts, LoadError>;
    /// Routes each row by its `scores` as [`crate::Assignments::route`] does, and adds its experts' weighted results to
    /// `out`.
    fn mix_experts(&self, input: &Self::Rows, scores: &Self::Rows, experts: &Self::Experts, out: &mut Self::Rows);

    fn block_bytes(&self, layout: CacheLayout) -> usize;
    fn cache(&self, layout: CacheLayout, blocks: usize) -> io::Result<Self::Cache>;
    /// Does a small piece of work, such as taking page faults, that makes unused blocks faster to write later. Returns
    /// false when none is left.
    fn prepare_cache(&self, _cache: &mut Self::Cache) -> bool {
        false
    }
    /// Stores the keys and values of `qkv` in `kv`'s slots, then makes its copies in order. A row of `qkv`
    /// holds every query head, then the keys, then the values. Any further columns are ignored.
    fn store(&self, cache: &mut Self::Cache, layer: usize, qkv: &Self::Rows, kv: &KvTables);
    /// Paged attention: each row's queries attend to the cached positions that its view covers.
    fn attend(
        &self,
        cache: &Self::Cache,
        layer: usize,
        qkv: &Self::Rows,
        metadata: AttentionMetadata<'_>,
        out: &mut Self::Rows,
    );

    /// The bytes of one slot.
    fn state_bytes(&self, group: StateGroup) -> usize;
    fn states(&self, group: StateGroup, slots: usize) -> io::Result<Self::States>;
    /// Gated DeltaNet, from its projections to its gated output. The `delta_net` module has the arithmetic.
    fn delta_net(
        &self,
        states: &mut Self::States,
        layer: usize,
        weights: &DeltaNetWeights<Self::Rows>,
        inputs: DeltaNetInputs<'_, Self::Rows>,
        out: &mut Self::Rows,
    );

    /// Starts any deferred operations.
    fn flush(&self) -> Result<(), Fault> {
        Ok(())
    }

    /// The most tokens that the device should take in one step.
    fn step_tokens(&self) -> usize {
        crate::config::EngineConfig::default().step_tokens
    }

    fn device_sampler(&self) -> Option<&dyn DeviceSampler<Self::Rows>> {
        None
    }
}
