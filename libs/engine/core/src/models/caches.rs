//! A decoder's memory on the device: its KV caches and its recurrent states, as its [`CachePlan`] lays them out.

use gauntlet_checkpoint::CachePlan;

use super::loader::Loader;
use crate::{BLOCK_TOKENS, Backend, CacheShape, LoadError, states_needed};

/// These bound the scheduler's own records when a tiny model gets a large cache.
const MAX_BLOCKS: usize = 1 << 17;
const MAX_STATES: usize = 1 << 10;
/// The states' share of the memory, in quarters. One state is as large as the keys and values of a few thousand tokens,
/// and each candidate needs its own.
const STATE_QUARTERS: usize = 3;
/// A model that classifies reads a chat's candidates in one step, and keeps a snapshot of what they share.
const PASSAGES_AT_ONCE: usize = 8;

/// The cache's size, stated as bytes and as what it must hold. The larger one applies.
#[derive(Clone, Copy, Debug, Default)]
pub struct CacheSize {
    pub bytes: usize,
    /// Blocks of tokens, in every layer.
    pub blocks: usize,
    /// Recurrent states, if the model has any.
    pub states: usize,
}

impl CacheSize {
    /// The cache of a decoder that classifies or pools passages of up to `tokens`.
    pub fn for_passages(tokens: usize) -> Self {
        Self { bytes: 0, blocks: tokens.div_ceil(BLOCK_TOKENS), states: PASSAGES_AT_ONCE * states_needed(1) }
    }

    /// The least `bytes` whose two shares hold this much of keys and values, and this much of states.
    pub fn bytes_to_hold(kv_bytes: usize, state_bytes: usize) -> usize {
        match state_bytes {
            0 => kv_bytes,
            _ => 4 * kv_bytes.div_ceil(4 - STATE_QUARTERS).max(state_bytes.div_ceil(STATE_QUARTERS)),
        }
    }

    fn shape(self, plan: &CachePlan, block_bytes: usize, state_bytes: usize) -> CacheShape {
        let mut shape = CacheShape { windowed: plan.windowed, ..CacheShape::default() };
        if let Some(fitting) = (self.bytes / 4 * STATE_QUARTERS).checked_div(state_bytes) {
            shape.states = fitting.min(MAX_STATES).max(self.states).max(states_needed(1));
        }
        let (bytes, tables) = (self.bytes.saturating_sub(shape.states * state_bytes), 1 + shape.windowed_tables());
        // A backbone that is cut before its first attention has blocks of no size, which still track its prefixes.
        shape.blocks = (bytes / block_bytes.max(1)).max(self.blocks * tables).clamp(1, MAX_BLOCKS * tables);
        shape
    }
}

pub struct Caches<B: Backend> {
    /// These have one item for each group of the plan.
    pub kv: Vec<B::Cache>,
    pub states: Vec<B::States>,
    pub shape: CacheShape,
    pub bytes: usize,
}

impl<B: Backend> Caches<B> {
    pub fn allocate(loader: &Loader<'_, B>, plan: &CachePlan, size: CacheSize) -> Result<Self, LoadError> {
        let ops = loader.backend;
        let layouts = plan.kv_groups.iter().map(|group| loader.cache_layout(group.layers, group.heads));
        let block_bytes = layouts.clone().map(|layout| ops.block_bytes(layout)).sum();
        let state_bytes = plan.state_groups.iter().map(|&group| ops.state_bytes(group)).sum();
        let shape = size.shape(plan, block_bytes, state_bytes);
        let least = CacheSize::bytes_to_hold(0, states_needed(1) * state_bytes);
        if size.states == 0 && (1..least).contains(&size.bytes) {
            let [least, given] = [least.div_ceil(1 << 20), size.bytes >> 20];
            let problem = format!("one request's recurrent states need {least} MiB, and --kv-cache-mib leaves {given}");
            return Err(LoadError::Cache(std::io::Error::other(problem)));
        }
        let kv = layouts.map(|layout| ops.cache(layout, shape.blocks));
        let states = plan.state_groups.iter().map(|&group| ops.states(group, shape.states));
        Ok(Self {
            kv: kv.collect::<Result<_, _>>().map_err(LoadError::Cache)?,
            states: states.collect::<Result<_, _>>().map_err(LoadError::Cache)?,
            shape,
            bytes: shape.blocks * block_bytes + shape.states * state_bytes,
        })
    }

    /// As [`Backend::prepare_cache`].
    pub fn prepare(&mut self, ops: &B) -> bool {
        self.kv.iter_mut().any(|cache| ops.prepare_cache(cache))
    }
}
