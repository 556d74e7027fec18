//! Makes a random model's routing safe from rounding.
//!
//! Where two experts nearly tie, bf16 and f32 may choose differently, and the logits then differ as much as after a bug.
//! So the residual stream gets one dimension for each expert, which only the embedding writes and each router reads.
//! Rounding can scale a token's scores together, but cannot reorder them. Each token and layer has its own order.

use gauntlet_checkpoint::{Dense, FeedForward, Network};
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::SliceRandom;

/// Edits the tensor called `name`. A model with no experts stays as it is.
pub fn route_by_token(network: &Network, name: &str, values: &mut [f32]) {
    let Network::Decoder(decoder) = network else { return };
    let (is, hidden) = (|dense: &Dense| dense.weight() == name, decoder.embedding.columns);
    let mut experts = 0;
    for (index, layer) in decoder.layers.iter().enumerate() {
        let FeedForward::Experts(mixture) = &layer.feed_forward else { continue };
        experts = mixture.experts.len();
        if layer.before_feed_forward.weight() == name {
            values[..experts].fill(1.0);
        } else if is(&mixture.router) {
            values.fill(0.0);
            (0..experts).for_each(|expert| values[expert * hidden + (expert + index) % experts] = 2.0);
        }
    }
    if is(&decoder.embedding) {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(0);
        let mut levels = Vec::from_iter((0..experts).map(|level| 0.4 * level as f32 / experts as f32 - 0.2));
        for row in values.chunks_mut(hidden) {
            levels.shuffle(&mut rng);
            row[..experts].copy_from_slice(&levels);
        }
    }
    if let Some(dense) = network.blocks().into_iter().flat_map(|[_, writers]| writers).find(|dense| is(dense)) {
        values[..experts * dense.columns].fill(0.0);
    }
}
