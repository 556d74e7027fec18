//! The means of a passage's hidden states that a trained head reads.

use gauntlet_text::{Passage, Segment};

/// The ways in which a layer's states are pooled. Each token's state is first scaled to a mean square of 1.
#[derive(Clone, Copy, Debug)]
pub enum Pooling {
    /// The mean over the last message.
    Message,
    /// The mean over the reply.
    Reply,
    /// The mean over the question that follows the reply.
    Closing,
    LastToken,
}

impl Pooling {
    pub const COUNT: usize = 4;

    pub(super) fn of(segment: u32) -> Option<Self> {
        [(Segment::Message, Self::Message), (Segment::Reply, Self::Reply), (Segment::Closing, Self::Closing)]
            .into_iter()
            .find_map(|(known, pool)| (known as u32 == segment).then_some(pool))
    }
}

#[derive(Clone)]
pub struct Pooled {
    /// For each layer, one vector for each [`Pooling`] in order. A mean over no tokens is zero.
    pub states: Vec<f32>,
    pub cached_tokens: usize,
}

impl Pooled {
    pub(super) fn zero(layers: usize, width: usize) -> Self {
        Self { states: vec![0.0; layers * Pooling::COUNT * width], cached_tokens: 0 }
    }

    /// Adds one token's state in one of the tapped layers to the sums of `pools`.
    pub(super) fn add(&mut self, layer: usize, pools: [Option<Pooling>; 2], state: &[f32]) {
        let mean_square = state.iter().map(|value| value * value).sum::<f32>() / state.len() as f32;
        let scale = mean_square.max(f32::MIN_POSITIVE).sqrt().recip();
        for pool in pools.into_iter().flatten() {
            let sums = &mut self.states[(layer * Pooling::COUNT + pool as usize) * state.len()..];
            sums.iter_mut().zip(state).for_each(|(sum, value)| *sum += value * scale);
        }
    }

    /// Returns the mean over the message, for each layer.
    pub(super) fn messages(&mut self, width: usize) -> impl Iterator<Item = &mut f32> {
        self.states.chunks_mut(Pooling::COUNT * width).flat_map(move |layer| &mut layer[..width])
    }

    /// Turns the sums into means.
    pub(super) fn average(&mut self, passage: &Passage, width: usize) {
        let mut tokens = [0, 0, 0, 1];
        passage.segments.iter().filter_map(|&it| Pooling::of(it)).for_each(|pool| tokens[pool as usize] += 1);
        for (sums, count) in self.states.chunks_mut(width).zip(tokens.into_iter().cycle()) {
            sums.iter_mut().for_each(|sum| *sum /= count.max(1) as f32);
        }
    }
}
