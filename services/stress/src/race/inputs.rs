//! What every engine in a race is given: the model's files, and the prompts that the seed draws.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, ensure};
use gauntlet_hub::Source;
use gauntlet_proto::v1::{CampaignSpec, RaceWorkload};
use gauntlet_text::Tokenizer;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

pub struct Prompt {
    pub text: Arc<str>,
    pub seed: u32,
}

/// The requests that an engine is sent at once.
pub struct Turn {
    pub prompts: Vec<Prompt>,
    pub max_tokens: usize,
    pub temperature: f64,
    pub candidates: usize,
}

pub struct RaceInputs {
    pub spec: CampaignSpec,
    pub workload: RaceWorkload,
    pub model: PathBuf,
    pub tokenizer: Tokenizer,
    passages: Vec<Vec<u32>>,
    random: Mutex<StdRng>,
}

impl RaceInputs {
    pub async fn prepare(spec: CampaignSpec, seed: u32) -> anyhow::Result<Self> {
        let model = match Source::parse(&spec.model).context("model")? {
            Source::Folder(folder) => folder,
            hub => hub
                .fetch(None, std::sync::Arc::new(|_, _, _| {}))
                .await
                .context("model")?
                .checkpoint
                .folder()
                .to_owned(),
        };
        let prepare = move || {
            let tokenizer = Tokenizer::load(&model).context("model")?;
            let (workload, random) = (spec.workload.clone().unwrap_or_default(), StdRng::seed_from_u64(seed.into()));
            let passages = passages(&workload, &tokenizer)?;
            Ok(Self { spec, workload, model, tokenizer, passages, random: random.into() })
        };
        tokio::task::spawn_blocking(prepare).await?
    }

    pub fn at_random<T>(&self, choose: impl FnOnce(&mut StdRng) -> T) -> T {
        choose(&mut self.random.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Draws new turns of the workload. A prompt is random passages cut to length, so there are too many for an
    /// engine to precompute.
    pub fn draw(&self, turns: usize) -> anyhow::Result<Vec<Turn>> {
        let length = self.workload.input_tokens() as usize;
        let prompt = |random: &mut StdRng| {
            let mut tokens = Vec::new();
            while tokens.len() < length {
                tokens.extend(self.passages.choose(random).into_iter().flatten());
            }
            let text = self.tokenizer.decode(&tokens[..length])?.into();
            anyhow::Ok(Prompt { text, seed: random.random::<u32>() >> 1 })
        };
        let turn = |_| {
            let prompts = (0..self.workload.requests_at_once()).map(|_| self.at_random(prompt));
            Ok(Turn {
                prompts: prompts.collect::<Result<_, _>>()?,
                max_tokens: self.workload.output_tokens() as usize,
                temperature: self.workload.temperature(),
                candidates: self.workload.candidate_count(),
            })
        };
        (0..turns).map(turn).collect()
    }
}

/// Tokenizes `text` without anything that the tokenizer adds at the start of an input.
pub fn tokens_of(tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>, gauntlet_text::Error> {
    tokenizer.encode_after("\n", text)
}

fn passages(workload: &RaceWorkload, tokenizer: &Tokenizer) -> anyhow::Result<Vec<Vec<u32>>> {
    let mut passages = workload.passages.clone();
    if passages.is_empty() {
        let conversations = gauntlet_requests::conversations::for_calibration();
        passages.extend(conversations.into_iter().flat_map(|it| it.turns).map(|turn| turn.message));
    }
    let mut passages =
        passages.iter().map(|text| tokens_of(tokenizer, &format!("{text}\n\n"))).collect::<Result<Vec<_>, _>>()?;
    passages.retain(|tokens| !tokens.is_empty());
    ensure!(!passages.is_empty(), "workload.passages: they have no tokens");
    Ok(passages)
}
