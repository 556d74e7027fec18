//! From flags to a running engine.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::thread;

use anyhow::{Context, anyhow, ensure};
use gauntlet_chat::{Settings, in_range};
use gauntlet_cpu::{Cpu, Kernels};
use gauntlet_engine::models::{CacheSize, Classifier, load_classifier, load_decoder};
use gauntlet_engine::{BLOCK_TOKENS, Engine, Generator, Limits, blocks_needed};
use gauntlet_prompt::{PassageTokenizer, Tokenizer};
use gauntlet_proto::v1::{ChatSettings, Hardware};
use gauntlet_quant::Profile;

use crate::model::Model;
use crate::replica::{Head, Replica};

#[derive(Clone, clap::Args)]
pub struct ModelArgs {
    /// A Hugging Face repo, a folder, or the output of `quantize`. A classifier alone serves Score and Decide
    pub model: String,
    /// Quantize while loading: int8, fp8, none, or with calibration int4 or auto [default: as the model is stored]
    #[arg(long)]
    pub profile: Option<Profile>,
    /// The reward model that picks the best of N in a chat. Without one, a chat has one candidate
    #[arg(long, value_name = "MODEL")]
    pub reward_model: Option<String>,
    /// Threads to compute on [default: one for each core]
    #[arg(long, env = "GAUNTLET_THREADS", value_name = "N")]
    pub threads: Option<NonZeroUsize>,
    /// What to compute on
    #[arg(long, default_value = "auto", value_parser = ["auto", "cpu"])]
    pub device: String,
    /// The instruction set: auto, avx512-zen, avx512-vnni, avx512, avx2 or portable
    #[arg(long, env = "GAUNTLET_KERNELS", default_value = "auto")]
    pub kernels: Kernels,
    /// The most memory that the KV caches may take [default: 512, or what one full-length chat needs]
    #[arg(long, env = "GAUNTLET_KV_CACHE_MIB", value_name = "MIB", value_parser = clap::value_parser!(u32).range(1..))]
    pub kv_cache_mib: Option<u32>,
}

const DEFAULT_KV_CACHE_BYTES: usize = 512 << 20;
const MAX_THREADS: usize = 1024;

impl ModelArgs {
    pub(crate) fn threads(&self) -> anyhow::Result<NonZeroUsize> {
        let threads = self.threads.map_or_else(thread::available_parallelism, Ok)?;
        in_range("--threads", threads.get(), 1..=MAX_THREADS)?;
        Ok(threads)
    }

    pub(crate) async fn load(
        &self,
        models: Arc<Vec<Model>>,
        defaults: Option<ChatSettings>,
        requests: usize,
    ) -> anyhow::Result<Replica> {
        let args = self.clone();
        tokio::task::spawn_blocking(move || args.start(&models, defaults, requests)).await?
    }

    fn start(&self, models: &[Model], defaults: Option<ChatSettings>, requests: usize) -> anyhow::Result<Replica> {
        let (chat, reward) = match models {
            [only] if only.checkpoint.architecture().classes.is_some() => (None, Some(only)),
            _ => (models.first(), models.get(1)),
        };
        let (threads, reward_name) = (self.threads()?, self.reward_model.as_ref().unwrap_or(&self.model));
        let cpu = Arc::new(Cpu::new(self.kernels, threads)?);
        let reward =
            reward.map(|reward| self.classifier(&cpu, reward, chat.is_some()).with_context(|| reward_name.clone()));
        let (classifier, head) = reward.transpose()?.unzip();

        let reward_cache = classifier.as_ref().map_or(0, |classifier| classifier.cache_bytes());
        let cache = self.cache_size(&Settings::resolve(&defaults.clone().unwrap_or_default(), true)?, reward_cache)?;
        let generator =
            chat.map(|chat| self.generator(&cpu, chat, cache).with_context(|| self.model.clone())).transpose()?;
        let chat_cache = generator.as_ref().map_or(0, |generator| generator.decoder.shape().cache_bytes);
        Ok(Replica {
            model: self.model.clone(),
            tokenizer: generator.as_ref().map(|generator| generator.tokenizer.clone()),
            head: head.map(Arc::new),
            defaults,
            hardware: Hardware {
                device: Cpu::name(),
                kernels: self.kernels.to_string(),
                threads: threads.get() as u32,
            },
            weight_bytes: models.iter().map(Model::weight_bytes).sum(),
            cache_bytes: (chat_cache + reward_cache) as u64,
            engine: Engine::start(generator, classifier, Limits { requests, ..Limits::default() })?,
        })
    }

    /// What is left for the chat model, once the reward model has `taken` its part.
    fn cache_size(&self, chat: &Settings, taken: usize) -> anyhow::Result<CacheSize> {
        let Some(mib) = self.kv_cache_mib else {
            // A prompt that ends just short of a block leaves each candidate the most to copy.
            let blocks =
                blocks_needed(chat.max_input_tokens | (BLOCK_TOKENS - 1), chat.best_of, chat.max_output_tokens);
            return Ok(CacheSize { bytes: DEFAULT_KV_CACHE_BYTES.saturating_sub(taken), blocks });
        };
        let bytes = ((mib as usize) << 20).checked_sub(taken);
        let too_small =
            || anyhow!("--kv-cache-mib: the reward model alone needs {}, not {mib}", taken.div_ceil(1 << 20));
        Ok(CacheSize { bytes: bytes.ok_or_else(too_small)?, blocks: 0 })
    }

    fn generator(
        &self,
        cpu: &Arc<Cpu>,
        Model { checkpoint, profile, .. }: &Model,
        cache: CacheSize,
    ) -> anyhow::Result<Generator> {
        let (decoder, tokenizer) =
            together(|| load_decoder(cpu, checkpoint, *profile, cache), || Tokenizer::load(checkpoint.folder()))?;
        Ok(Generator {
            decoder: decoder?,
            tokenizer: Arc::new(tokenizer?),
            eos_tokens: checkpoint.listing().eos_tokens.clone(),
        })
    }

    fn classifier(
        &self,
        cpu: &Arc<Cpu>,
        Model { checkpoint, profile, .. }: &Model,
        as_reward: bool,
    ) -> anyhow::Result<(Box<dyn Classifier>, Head)> {
        let architecture = checkpoint.architecture();
        if as_reward {
            architecture.check_gives_reward()?;
        }
        let (classifier, tokenizer) = together(
            || load_classifier(cpu, checkpoint, *profile),
            || PassageTokenizer::load(checkpoint.folder(), architecture.context, architecture.is_causal()),
        )?;
        let (classifier, tokenizer) = (classifier?, tokenizer?);
        ensure!(tokenizer.size() <= architecture.vocabulary(), "its tokenizer has more tokens than its vocab_size");
        Ok((classifier, Head { tokenizer, classes: architecture.classes.clone().unwrap_or_default() }))
    }
}

/// Parsing a tokenizer takes one thread about as long as packing a small model's weights takes all of them.
fn together<W, T: Send>(weights: impl FnOnce() -> W, tokenizer: impl FnOnce() -> T + Send) -> anyhow::Result<(W, T)> {
    thread::scope(|scope| {
        let parsing = scope.spawn(tokenizer);
        Ok((weights(), parsing.join().map_err(|_| anyhow!("its tokenizer cannot be read"))?))
    })
}
