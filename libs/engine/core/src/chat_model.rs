//! What the engine knows of its chat model outside the engine's thread, and the checks of a request against it.

use std::collections::BTreeSet;
use std::sync::Arc;

use gauntlet_text::Tokenizer;

use crate::external::ExternalModel;
use crate::models::DecoderShape;
use crate::{BLOCK_TOKENS, GenerateRequest, states_needed};

pub(crate) struct ChatModel {
    pub shape: DecoderShape,
    pub step_tokens: usize,
    pub tokenizer: Arc<Tokenizer>,
    pub eos_tokens: BTreeSet<u32>,
    pub closing_of_thought: Arc<[u32]>,
    /// If another engine runs the model, the cache is that engine's business, and `shape` has an empty one.
    pub external: Option<Arc<dyn ExternalModel>>,
}

impl ChatModel {
    pub fn new(
        shape: DecoderShape,
        step_tokens: usize,
        tokenizer: Arc<Tokenizer>,
        mut eos_tokens: BTreeSet<u32>,
    ) -> Self {
        eos_tokens.extend(tokenizer.eos_token());
        // A model that cannot read the closing tag cannot have been trained to write it either.
        let is_embedded = |tokens: &Vec<u32>| tokens.iter().all(|&token| (token as usize) < shape.vocabulary);
        let closing_of_thought = tokenizer.closing_of_thought().ok().filter(is_embedded).unwrap_or_default().into();
        Self { shape, step_tokens, tokenizer, eos_tokens, closing_of_thought, external: None }
    }

    /// Whether the KV cache can hold one request of this size.
    pub fn fits(&self, prompt: usize, candidates: usize, max_tokens: usize) -> bool {
        let cache = self.shape.cache;
        self.external.is_some() || cache.blocks_needed(prompt, candidates, max_tokens, self.step_tokens) <= cache.blocks
    }

    pub fn real_tokens(&self) -> usize {
        self.shape.vocabulary.min(self.tokenizer.size())
    }

    /// The most tokens that each of `candidates` can write after a prompt, within the context and the KV cache.
    pub fn room_after(&self, prompt: usize, candidates: usize) -> usize {
        // This is a binary search, since a longer output never needs fewer blocks.
        let (mut fitting, mut too_many) = (0, self.shape.context.saturating_sub(prompt) + 1);
        while too_many - fitting > 1 {
            let middle = fitting.midpoint(too_many);
            *(if self.fits(prompt, candidates, middle) { &mut fitting } else { &mut too_many }) = middle;
        }
        fitting
    }

    pub fn check(&self, request: &GenerateRequest) -> Result<(), String> {
        let (prompt, output, DecoderShape { context, cache, .. }) =
            (request.prompt.len(), request.max_tokens, self.shape);
        if prompt == 0 {
            return Err("prompt: it has no tokens".into());
        }
        if request.candidates == 0 {
            return Err("candidates: must be at least 1".into());
        }
        if let Some(token) =
            request.prompt.iter().chain(&request.next_tokens).find(|&&token| token as usize >= self.real_tokens())
        {
            return Err(format!("prompt: {token} is not a token id: ids run from 0 to {}", self.real_tokens() - 1));
        }
        if prompt.saturating_add(output) > context {
            return Err(format!(
                "prompt: its {prompt} tokens and {output} of output exceed the model's context of {context}"
            ));
        }
        if request.response_format.is_some() && self.external.is_none() {
            return Err("response_format: our own engine writes only plain text: use --engine vllm".into());
        }
        if !self.fits(prompt, request.candidates, output) {
            let needed = cache.blocks_needed(prompt, request.candidates, output, self.step_tokens);
            let tables = 1 + cache.windowed_tables();
            return Err(format!(
                "prompt: with its output it needs {} tokens of KV cache, and the replica has {} (see GAUNTLET_KV_CACHE_MIB)",
                needed.div_ceil(tables) * BLOCK_TOKENS,
                cache.blocks / tables * BLOCK_TOKENS
            ));
        }
        let missing = states_needed(request.candidates).saturating_sub(cache.states);
        if cache.states > 0 && missing > 0 {
            return Err(format!(
                "best_of: the replica has recurrent states for {} candidates, not {}: ask for fewer (also in n), or give it \
                 about {} MiB more in GAUNTLET_KV_CACHE_MIB",
                cache.states - states_needed(0),
                request.candidates,
                (missing * self.shape.cache_bytes / cache.states).div_ceil(1 << 20)
            ));
        }
        Ok(())
    }
}
