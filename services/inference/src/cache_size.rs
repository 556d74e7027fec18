//! How much memory the KV cache gets, and whether the models fit a GPU at all.

use anyhow::{anyhow, ensure};
use gauntlet_cuda::{Cuda, Footprint};
use gauntlet_engine::models::CacheSize;
use gauntlet_engine::{blocks_for_any_prompt, states_needed};
use gauntlet_requests::Settings;

const BYTES_ON_A_CPU: usize = 512 << 20;

#[derive(Clone, clap::Args)]
pub struct CacheArgs {
    /// The most memory, in MiB, for the KV caches [default on a CPU: 512, or more if one full-length chat needs it]
    #[arg(long, env = "GAUNTLET_KV_CACHE_MIB", value_name = "MIB", value_parser = clap::value_parser!(u32).range(1..))]
    pub kv_cache_mib: Option<u32>,
    /// The share of the GPU memory left free by the models that the KV caches take, unless --kv-cache-mib is given
    #[arg(long, env = "GAUNTLET_KV_CACHE_PERCENT", default_value_t = 90, value_name = "PERCENT", value_parser = clap::value_parser!(u8).range(1..=100))]
    pub kv_cache_percent: u8,
}

fn blocks_of(chat: &Settings) -> usize {
    blocks_for_any_prompt(chat.max_input_tokens, chat.best_of, chat.reserved_output_tokens())
}

/// The one more is for a snapshot that the chat's next turn starts from.
fn states_of(chat: &Settings) -> usize {
    states_needed(chat.best_of) + 1
}

/// The GPU memory that the cache needs for one full-length chat.
pub fn bytes_of(chat: &Settings, footprint: &Footprint) -> usize {
    CacheSize::bytes_to_hold(blocks_of(chat) * footprint.block_bytes, states_of(chat) * footprint.state_bytes)
}

impl CacheArgs {
    /// Returns the default bytes for all the KV caches on a GPU. It fails before anything is loaded if the models do
    /// not fit.
    pub fn on_gpu(&self, cuda: &Cuda, footprint: Footprint, chat: &Settings) -> anyhow::Result<usize> {
        let least_cache = footprint.classifier_cache + bytes_of(chat, &footprint);
        let (cache, free) = (self.kv_cache_mib.map_or(least_cache, |mib| (mib as usize) << 20), cuda.free_bytes()?);
        let [needed, weights, working, cache, available] =
            [footprint.fixed() + cache, footprint.weights, footprint.working, cache, free]
                .map(|bytes| bytes.div_ceil(1 << 20));
        ensure!(
            needed <= available,
            "it needs {needed} MiB of GPU memory, and the {} has {available} MiB free \
             (weights take {weights}, working space {working} and the KV cache {cache})",
            cuda.gpu().name,
        );
        Ok(free.saturating_sub(footprint.fixed()) / 100 * usize::from(self.kv_cache_percent))
    }

    /// Returns the chat model's cache size, given the bytes that the reward model's cache has `taken`.
    pub fn for_chat(&self, on_gpu: Option<usize>, chat: &Settings, taken: usize) -> anyhow::Result<CacheSize> {
        let Some(mib) = self.kv_cache_mib else {
            return Ok(CacheSize {
                bytes: on_gpu.unwrap_or(BYTES_ON_A_CPU).saturating_sub(taken),
                blocks: blocks_of(chat),
                states: states_of(chat),
            });
        };
        let bytes = ((mib as usize) << 20).checked_sub(taken);
        let too_small =
            || anyhow!("--kv-cache-mib: the reward model alone needs {}, not {mib}", taken.div_ceil(1 << 20));
        Ok(CacheSize { bytes: bytes.ok_or_else(too_small)?, ..CacheSize::default() })
    }
}
