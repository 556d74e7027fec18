//! The GPU memory that a replica needs, worked out from its checkpoints' headers.

use gauntlet_checkpoint::quantization::Profile;
use gauntlet_checkpoint::{Checkpoint, Heads};
use gauntlet_engine::BLOCK_TOKENS;
use gauntlet_text::Passage;

use crate::cache::{block_bytes, padded_size};
use crate::layout::MatrixLayout;

/// The most tokens in a step on a GPU: enough to saturate the tensor cores, and to prefill a typical prompt in one
/// step.
pub const STEP_TOKENS: usize = 2048;

#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    pub weights: usize,
    /// Activations and scratch space, for the largest step.
    pub working: usize,
    /// The KV cache that a classifier takes.
    pub classifier_cache: usize,
    /// The bytes of one block of the chat model's KV cache.
    pub block_bytes: usize,
}

impl Footprint {
    pub fn of<'a>(models: impl IntoIterator<Item = (&'a Checkpoint, Profile)>) -> Self {
        let mut footprint = Self::default();
        models.into_iter().for_each(|(checkpoint, profile)| footprint.add(checkpoint, profile));
        footprint
    }

    /// Everything except the KV caches.
    pub fn fixed(&self) -> usize {
        self.weights + self.working
    }

    fn add(&mut self, checkpoint: &Checkpoint, profile: Profile) {
        let (architecture, network) = (checkpoint.architecture(), checkpoint.network());
        let (mut widest_input, mut most_sums, mut most_expanded) = (0, 0, 0);
        for (stack, in_block) in network.stacks() {
            let layout = MatrixLayout::of(&stack, profile.codings(checkpoint, &stack, in_block).as_deref(), false);
            self.weights += layout.bytes();
            if in_block || stack[0].module == network.head().module {
                (widest_input, most_sums) = (layout.columns().max(widest_input), layout.rows().max(most_sums));
                most_expanded = most_expanded.max(layout.format.map_or(0, |_| 2 * layout.rows() * layout.columns()));
            }
        }
        self.weights += 2 * checkpoint.vector_bytes() as usize;

        // Four activation buffers swap roles, so each may grow to the widest row. The other terms are the rounded
        // inputs, the sums, the logits, and two partial results of attention.
        let plan = network.cache_plan();
        let tables = 1 + plan.windowed.map_or(0, |windowed| windowed.count);
        let groups = plan.kv_groups;
        let most = |of: fn(Heads) -> usize| groups.iter().map(|group| of(group.heads)).max().unwrap_or_default();
        let widest = widest_input.max(most(|heads| (heads.queries + 2 * heads.keys) * heads.size));
        let partials = 2 * most(|heads| heads.queries * padded_size(heads));
        let floats = 4 * widest + widest_input / 2 + most_sums + network.head().rows + partials;
        let block: usize = groups.iter().map(|group| tables * block_bytes(group.layers, group.heads)).sum();
        let mut tokens = STEP_TOKENS;
        if architecture.classes.is_some() {
            tokens = architecture.context.min(Passage::MAX_TOKENS);
            self.classifier_cache += tokens.div_ceil(BLOCK_TOKENS) * block;
        } else {
            self.block_bytes = block;
        }
        self.working += tokens * floats * size_of::<f32>() + most_expanded;
    }
}
