//! The GPU memory that a replica needs, worked out from its checkpoints' headers.

use gauntlet_checkpoint::quantization::Profile;
use gauntlet_checkpoint::{Checkpoint, Dense, FeedForward, Heads, Mixer, MixtureOfExperts, Network};
use gauntlet_engine::models::CacheSize;
use gauntlet_text::Passage;

use crate::cache::{block_bytes, padded_size};
use crate::layout::MatrixLayout;
use crate::{delta_net, experts};

/// The most tokens in a step on a GPU: enough to saturate the tensor cores, and to prefill a typical prompt in one
/// step.
pub const STEP_TOKENS: usize = 2048;

#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    pub weights: usize,
    /// Activations and scratch space, for the largest step.
    pub working: usize,
    /// The KV cache and the recurrent states that a classifier or a decision model takes.
    pub classifier_cache: usize,
    /// The bytes of one block of the chat model's KV cache.
    pub block_bytes: usize,
    /// The bytes of one of the chat model's recurrent states.
    pub state_bytes: usize,
}

impl Footprint {
    pub fn of<'a>(models: impl IntoIterator<Item = (&'a Checkpoint, Profile)>) -> Self {
        let mut footprint = Self::default();
        models.into_iter().for_each(|(checkpoint, profile)| footprint.add(checkpoint, profile));
        footprint
    }

    /// Everything except the KV caches and the states.
    pub fn fixed(&self) -> usize {
        self.weights + self.working
    }

    fn add(&mut self, checkpoint: &Checkpoint, profile: Profile) {
        let (architecture, network) = (checkpoint.architecture(), checkpoint.network());
        let layers = if let Network::Decoder(decoder) = network { decoder.layers.as_slice() } else { &[] };
        let mixtures = Vec::from_iter(layers.iter().filter_map(|layer| match &layer.feed_forward {
            FeedForward::Experts(mixture) => Some(mixture),
            FeedForward::Mlp(_) => None,
        }));
        let mut for_experts = 0;
        for mixture in &mixtures {
            let ([up, down], count) = (expert_layouts(checkpoint, profile, mixture), mixture.experts.len());
            self.weights += count * (up.bytes() + down.bytes());
            let scores = count * size_of::<f32>();
            for_experts = for_experts.max(scores + experts::scratch_bytes(mixture.routing.top_k, up, down));
        }

        let is_routed = |stack: &[&Dense]| {
            let mut firsts = mixtures.iter().flat_map(|mixture| [&mixture.experts[0].up, &mixture.experts[0].down]);
            firsts.any(|first| stack.iter().take(2).any(|dense| dense.module == first.module))
        };
        let (mut widest_input, mut most_sums, mut most_expanded) = (0, 0, 0);
        for (stack, in_block) in network.stacks().filter(|(stack, _)| !is_routed(stack)) {
            let layout = MatrixLayout::of(&stack, profile.codings(checkpoint, &stack, in_block).as_deref(), false);
            self.weights += layout.bytes();
            if in_block || stack[0].module == network.head().module {
                (widest_input, most_sums) = (layout.columns().max(widest_input), layout.rows().max(most_sums));
                most_expanded = most_expanded.max(layout.format.map_or(0, |_| 2 * layout.rows() * layout.columns()));
            }
        }
        self.weights += 2 * checkpoint.vector_bytes() as usize;

        // Four activation buffers swap roles, so each may grow to the widest row. The other terms are the rounded
        // inputs, the sums, the logits, two partial results of attention, and a recurrent layer's scratch space.
        let plan = network.cache_plan();
        let tables = 1 + plan.windowed.map_or(0, |windowed| windowed.count);
        let (groups, states) = (plan.kv_groups, plan.state_groups);
        let most = |of: fn(Heads) -> usize| groups.iter().map(|group| of(group.heads)).max().unwrap_or_default();
        let widest = widest_input.max(most(|heads| (heads.queries + 2 * heads.keys) * heads.size));
        let widest = layers.iter().map(|layer| projected_width(&layer.mixer)).fold(widest, usize::max);
        let partials = 2 * most(|heads| heads.queries * padded_size(heads));
        let recurrent = states.iter().map(|it| delta_net::convolved_width(it.shape) + 2 * it.shape.value_heads);
        let floats =
            4 * widest + widest_input / 2 + most_sums + network.head().rows + partials + recurrent.fold(0, usize::max);
        let block: usize = groups.iter().map(|group| tables * block_bytes(group.layers, group.heads)).sum();
        let state: usize = states.into_iter().map(delta_net::slot_bytes).sum();
        let mut tokens = STEP_TOKENS;
        if architecture.classes.is_some() {
            tokens = architecture.context.min(Passage::MAX_TOKENS);
            let longest = if architecture.is_decision_model() { architecture.context } else { tokens };
            let cache = CacheSize::for_passages(longest);
            self.classifier_cache += cache.blocks * block + cache.states * state;
        } else {
            (self.block_bytes, self.state_bytes) = (block, state);
        }
        self.working += tokens * (floats * size_of::<f32>() + for_experts) + most_expanded;
    }
}

/// The layouts of one expert's two products. Their format is chosen for all the experts together.
fn expert_layouts(checkpoint: &Checkpoint, profile: Profile, mixture: &MixtureOfExperts) -> [MatrixLayout; 2] {
    let ups = Vec::from_iter(mixture.experts.iter().flat_map(|mlp| mlp.gate.iter().chain([&mlp.up])));
    let downs = Vec::from_iter(mixture.experts.iter().map(|mlp| &mlp.down));
    [(ups, mixture.experts[0].is_gated()), (downs, false)].map(|(all, gated)| {
        let own = &all[..all.len() / mixture.experts.len()];
        MatrixLayout::of(own, profile.codings(checkpoint, &all, true).as_deref(), gated)
    })
}

fn projected_width(mixer: &Mixer) -> usize {
    let projections = match mixer {
        Mixer::Attention(attention) => attention.qkv.as_slice(),
        Mixer::DeltaNet(net) => &net.projections,
    };
    projections.iter().map(|dense| dense.rows).sum()
}
