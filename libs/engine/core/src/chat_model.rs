//! What the engine knows of its chat model outside the engine's thread, and the checks of a request against it.

use std::collections::BTreeSet;
use std::sync::Arc;

use gauntlet_text::Tokenizer;

use crate::models::DecoderShape;
use crate::{BLOCK_TOKENS, GenerateRequest, states_needed};

pub(crate) struct ChatModel {
    pub shape: DecoderShape,
    pub step_tokens: usize,
    pub tokenizer: Arc<Tokenizer>,
    pub eos_tokens: BTreeSet<u32>,
    pub closing_of_thought: Arc<[u32]>,
}

impl ChatModel {
    pub fn real_tokens(&self) -> usize {
        self.shape.vocabulary.min(self.tokenizer.size())
    }

    /// The most tokens that each of `candidates` can write after a prompt, within the context and the KV cache.
    pub fn room_after(&self, prompt: usize, candidates: usize) -> usize {
        let DecoderShape { context, cache, .. } = self.shape;
        // This is a binary search, since a longer output never needs fewer blocks.
        let (mut fitting, mut too_many) = (0, context.saturating_sub(prompt) + 1);
        while too_many - fitting > 1 {
            let middle = fitting.midpoint(too_many);
            let fits = cache.blocks_needed(prompt, candidates, middle, self.step_tokens) <= cache.blocks;
            *(if fits { &mut fitting } else { &mut too_many }) = middle;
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
        let needed = cache.blocks_needed(prompt, request.candidates, output, self.step_tokens);
        if needed > cache.blocks {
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
