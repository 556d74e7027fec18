//! What a replica does, whichever protocol asks.

use std::sync::Arc;

use gauntlet_chat::{Settings, in_range};
use gauntlet_engine::{Engine, Error::NoModel, GenerateRequest, Generation, Sampling};
use gauntlet_prompt::{Conversation, MAX_BYTES_PER_TOKEN, Pair, PairTokenizer, Tokenizer, Turn};
use gauntlet_proto::v1::{ChatSettings, Hardware};
use tokio::task::spawn_blocking;

use crate::error::Error;

pub struct Replica {
    pub engine: Engine,
    pub tokenizer: Option<Arc<Tokenizer>>,
    pub pair_tokenizer: Option<Arc<PairTokenizer>>,
    pub defaults: ChatSettings,
    pub hardware: Hardware,
}

/// A chat whose candidates are being written.
pub struct Chat {
    pub generation: Generation,
    pub candidates: usize,
    pub model_input: String,
    pub turns: Vec<Turn>,
}

impl Replica {
    pub fn tokenizer(&self) -> Result<Arc<Tokenizer>, Error> {
        Ok(self.tokenizer.clone().ok_or(NoModel("chat"))?)
    }

    /// The replica's defaults, under what one request sets.
    pub fn settings(&self, request: ChatSettings) -> Result<Settings, Error> {
        Ok(Settings::resolve(&gauntlet_chat::overlay(&self.defaults, request), self.tokenizer()?.has_chat_template())?)
    }

    pub async fn encode(&self, text: String) -> Result<Vec<u32>, Error> {
        let tokenizer = self.tokenizer()?;
        in_range("prompt: its bytes", text.len(), 0..=self.engine.context() * MAX_BYTES_PER_TOKEN)?;
        Ok(spawn_blocking(move || tokenizer.encode(&text)).await??)
    }

    pub async fn start_chat(
        &self,
        conversation: Conversation,
        settings: Settings,
        seed: Option<u64>,
    ) -> Result<Chat, Error> {
        if settings.best_of > 1 && self.pair_tokenizer.is_none() {
            return Err(Error::invalid(
                "best_of: this replica has no reward model to choose with (see --reward-model)",
            ));
        }
        let (tokenizer, style, budget) = (self.tokenizer()?, settings.style.clone(), settings.max_input_tokens);
        let (input, turns) =
            spawn_blocking(move || (style.render(&tokenizer, &conversation, budget), conversation.turns)).await?;
        let input = input?;
        let generation = self.engine.generate(generate_request(input.tokens, &settings, seed))?;
        Ok(Chat { generation, candidates: settings.best_of, model_input: input.text, turns })
    }

    pub async fn pairs(&self, turns: Vec<Turn>, candidates: Vec<String>) -> Result<Vec<Pair>, Error> {
        let tokenizer = self.pair_tokenizer.clone().ok_or(NoModel("reward"))?;
        Ok(spawn_blocking(move || tokenizer.encode(&turns, &candidates)).await??)
    }

    /// The reward of each candidate of a chat, if there is a reward model.
    pub async fn rewards(&self, turns: Vec<Turn>, candidates: Vec<String>) -> Result<Option<Vec<f32>>, Error> {
        if self.pair_tokenizer.is_none() {
            return Ok(None);
        }
        Ok(Some(self.engine.score_admitted(self.pairs(turns, candidates).await?).await?))
    }
}

pub fn generate_request(prompt: Vec<u32>, settings: &Settings, seed: Option<u64>) -> GenerateRequest {
    GenerateRequest {
        prompt,
        candidates: settings.best_of,
        max_tokens: settings.max_output_tokens,
        sampling: Sampling {
            temperature: settings.temperature as f32,
            top_k: settings.top_k,
            top_p: settings.top_p as f32,
            min_p: settings.min_p as f32,
            presence_penalty: settings.presence_penalty as f32,
            frequency_penalty: settings.frequency_penalty as f32,
        },
        seed: seed.unwrap_or_else(rand::random),
        stopping_words: settings.stopping_words.clone(),
        ..GenerateRequest::default()
    }
}
