//! From flags to a running engine.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use gauntlet_chat::Settings;
use gauntlet_checkpoint::{Architecture, Checkpoint};
use gauntlet_cpu::{Cpu, Kernels};
use gauntlet_engine::models::{Bert, CacheSize, Llama, Scorer};
use gauntlet_engine::{BLOCK_TOKENS, Engine, Generator, Limits, blocks_needed};
use gauntlet_prompt::{PairTokenizer, Tokenizer};
use gauntlet_proto::v1::{ChatSettings, Hardware};
use gauntlet_quant::Profile;
use gauntlet_source::{OnDownload, Source};

use crate::replica::Replica;

#[derive(Clone, clap::Args)]
pub struct ReplicaArgs {
    /// A Hugging Face repo, a folder, or the output of `quantize`. A cross-encoder serves Score alone
    pub model: String,
    /// Quantize while loading: int8 or none [default: as the model is stored]
    #[arg(long)]
    pub profile: Option<Profile>,
    /// The cross-encoder that picks the best of N in a chat. Without one, a chat has one candidate
    #[arg(long, value_name = "MODEL")]
    pub reward_model: Option<String>,
    /// A JSON, YAML or TOML file with the generation_params and formatter of chat requests
    #[arg(long, value_name = "FILE")]
    pub settings: Option<PathBuf>,
    /// Threads to compute on [default: one for each core]
    #[arg(long, env = "GAUNTLET_THREADS", value_name = "N")]
    pub threads: Option<NonZeroUsize>,
    /// What to compute on
    #[arg(long, default_value = "auto", value_parser = ["auto", "cpu"])]
    pub device: String,
    /// The instruction set: auto, avx512, avx2 or portable
    #[arg(long, env = "GAUNTLET_KERNELS", default_value = "auto")]
    pub kernels: Kernels,
    /// The most memory that the KV cache may take [default: 512, or what one full-length chat needs]
    #[arg(long, env = "GAUNTLET_KV_CACHE_MIB", value_name = "MIB", value_parser = clap::value_parser!(u32).range(1..))]
    pub kv_cache_mib: Option<u32>,
    /// Requests queued or running. One more is refused at once
    #[arg(long, env = "GAUNTLET_MAX_REQUESTS", default_value = "512", value_name = "N")]
    pub max_requests: NonZeroUsize,
}

const DEFAULT_KV_CACHE_BYTES: usize = 512 << 20;
const MAX_THREADS: usize = 1024;
const MAX_REQUESTS: usize = 65_536;

impl ReplicaArgs {
    pub(crate) async fn load(&self, on_download: OnDownload) -> anyhow::Result<Replica> {
        let defaults = self.settings.as_deref().map(gauntlet_chat::files::read).transpose()?.unwrap_or_default();
        Settings::resolve(&defaults, true)?;
        let mut checkpoints = Vec::new();
        for model in std::iter::once(&self.model).chain(&self.reward_model) {
            let fetched = async { Source::parse(model)?.fetch(None, on_download.clone()).await };
            checkpoints.push((model.clone(), fetched.await.with_context(|| model.clone())?));
        }
        let args = self.clone();
        tokio::task::spawn_blocking(move || args.start(&checkpoints, defaults)).await?
    }

    fn start(&self, checkpoints: &[(String, Checkpoint)], mut defaults: ChatSettings) -> anyhow::Result<Replica> {
        let threads = self.threads.map_or_else(std::thread::available_parallelism, Ok)?;
        gauntlet_chat::in_range("--threads", threads.get(), 1..=MAX_THREADS)?;
        let requests = gauntlet_chat::in_range("--max-requests", self.max_requests.get(), 1..=MAX_REQUESTS)?;
        let cpu = Arc::new(Cpu::new(self.kernels, threads)?);
        let (mut models, cache) = (Models::default(), self.cache_size(&Settings::resolve(&defaults, true)?));
        for (name, checkpoint) in checkpoints {
            self.add(&mut models, &cpu, checkpoint, cache).with_context(|| name.clone())?;
        }
        let (scorer, pair_tokenizer) = models.reward.unzip();
        if scorer.is_none() {
            defaults.generation_params.get_or_insert_default().best_of.get_or_insert(1);
        }
        Ok(Replica {
            tokenizer: models.chat.as_ref().map(|generator| generator.tokenizer.clone()),
            pair_tokenizer,
            defaults,
            hardware: Hardware {
                device: Cpu::name(),
                kernels: self.kernels.to_string(),
                threads: threads.get() as u32,
            },
            engine: Engine::start(models.chat, scorer, Limits { requests, ..Limits::default() })?,
        })
    }

    fn cache_size(&self, chat: &Settings) -> CacheSize {
        // A prompt that ends just short of a block leaves each candidate the most to copy.
        let full_chat = blocks_needed(chat.max_input_tokens | (BLOCK_TOKENS - 1), chat.best_of, chat.max_output_tokens);
        match self.kv_cache_mib {
            Some(mib) => CacheSize { bytes: (mib as usize) << 20, blocks: 0 },
            None => CacheSize { bytes: DEFAULT_KV_CACHE_BYTES, blocks: full_chat },
        }
    }

    fn add(
        &self,
        models: &mut Models,
        cpu: &Arc<Cpu>,
        checkpoint: &Checkpoint,
        cache: CacheSize,
    ) -> anyhow::Result<()> {
        let profile = self.profile.unwrap_or(if checkpoint.is_quantized() { Profile::Int8 } else { Profile::None });
        match checkpoint.architecture() {
            Architecture::Llama(config) if models.chat.is_none() && models.reward.is_none() => {
                let tokenizer = Arc::new(Tokenizer::load(checkpoint.folder())?);
                let decoder = Box::new(Llama::load(cpu.clone(), checkpoint, config, profile, cache)?);
                models.chat =
                    Some(Generator { decoder, tokenizer, eos_tokens: checkpoint.listing().eos_tokens.clone() });
            }
            Architecture::Bert(config) if models.reward.is_none() => {
                let tokenizer = PairTokenizer::load(checkpoint.folder(), config.context)?;
                ensure!(
                    tokenizer.size() <= config.vocabulary,
                    "tokenizer.json has more tokens than the model's vocab_size"
                );
                models.reward =
                    Some((Box::new(Bert::load(cpu.clone(), checkpoint, config, profile)?), Arc::new(tokenizer)));
            }
            _ => bail!("--reward-model must be a cross-encoder, beside a chat model"),
        }
        Ok(())
    }
}

#[derive(Default)]
struct Models {
    chat: Option<Generator>,
    reward: Option<(Box<dyn Scorer>, Arc<PairTokenizer>)>,
}
