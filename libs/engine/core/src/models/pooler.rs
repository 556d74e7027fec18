//! Pools a backbone's hidden states over each segment of a transcript, for a trained head to read.
//!
//! In a decoder, the scheduler's prefix cache computes a shared context once. Cached tokens produce no hidden states,
//! so a passage with the same context as the previous one copies that passage's pooled message. In an encoder the
//! context's states depend on the reply, so each passage is computed whole.

use gauntlet_text::{Passage, Segment};

use super::CausalModel;
use super::encoder_pooler::EncoderPooler;
use super::pooling::{Pooled, Pooling};
use crate::scheduler::{Purpose, Request, Scheduler};
use crate::{Batch, EngineConfig, Fault};

pub enum Pooler {
    Decoder(Box<DecoderPooler>),
    Encoder(EncoderPooler),
}

impl Pooler {
    /// The size of one hidden state.
    pub fn width(&self) -> usize {
        match self {
            Self::Decoder(pooler) => pooler.width,
            Self::Encoder(pooler) => pooler.width,
        }
    }

    pub(super) fn cache_bytes(&self) -> usize {
        match self {
            Self::Decoder(pooler) => pooler.cache_bytes(),
            Self::Encoder(_) => 0,
        }
    }

    pub fn pool(&mut self, passages: &[Passage]) -> Result<Vec<Pooled>, Fault> {
        match self {
            Self::Decoder(pooler) => pooler.pool(passages),
            Self::Encoder(pooler) => pooler.pool(passages),
        }
    }
}

pub struct DecoderPooler {
    decoder: Box<dyn CausalModel>,
    /// Each request's state is the index of its passage.
    scheduler: Scheduler<usize>,
    layers: usize,
    width: usize,
}

impl DecoderPooler {
    pub(super) fn new(decoder: Box<dyn CausalModel>, layers: usize, width: usize) -> Self {
        Self {
            scheduler: Scheduler::new(decoder.shape().cache, EngineConfig::default().step_tokens),
            decoder,
            layers,
            width,
        }
    }

    fn cache_bytes(&self) -> usize {
        self.decoder.shape().cache_bytes
    }

    fn pool(&mut self, passages: &[Passage]) -> Result<Vec<Pooled>, Fault> {
        let follows = |index: usize| index > 0 && context(&passages[index - 1]) == context(&passages[index]);
        for (index, passage) in passages.iter().enumerate() {
            let pooled = passage.segments.iter().position(|&segment| Pooling::of(segment).is_some());
            let first = if follows(index) { context(passage).0.len() } else { pooled.unwrap_or(usize::MAX) };
            let request = Request::new(passage.tokens.clone(), 1, first.checked_add(1), index);
            self.scheduler.add(request.sharing(Some(context(passage).0.len())));
        }
        let (width, mut all) = (self.width, vec![Pooled::zero(self.layers, self.width); passages.len()]);
        self.sum_states(passages, &mut all).inspect_err(|_| {
            self.scheduler = Scheduler::new(self.decoder.shape().cache, EngineConfig::default().step_tokens);
        })?;

        for (index, passage) in passages.iter().enumerate() {
            all[index].average(passage, width);
            if follows(index) {
                let (earlier, own) = all.split_at_mut(index);
                let layers = earlier[index - 1].states.chunks(Pooling::COUNT * width);
                for (theirs, own) in layers.zip(own[0].states.chunks_mut(Pooling::COUNT * width)) {
                    own[..width].copy_from_slice(&theirs[..width]);
                }
            }
        }
        Ok(all)
    }

    fn sum_states(&mut self, passages: &[Passage], all: &mut [Pooled]) -> Result<(), Fault> {
        let (mut batch, width) = (Batch::default(), self.width);
        while !self.scheduler.is_idle() {
            // Each output row gets its passage's index and the poolings that it adds to.
            let mut targets = Vec::new();
            for (request, purpose) in self.scheduler.plan(&mut batch) {
                let request = &mut self.scheduler.running()[request];
                let (position, is_last) = match purpose {
                    Purpose::Score(next) => (next - 1, false),
                    _ => (request.prompt.len() - 1, true),
                };
                request.candidates[0].finished = is_last;
                all[request.state].cached_tokens = request.cached_tokens.unwrap_or_default();
                let pool = passages[request.state].segments.get(position).and_then(|&segment| Pooling::of(segment));
                targets.push((request.state, [pool, is_last.then_some(Pooling::LastToken)]));
            }
            self.decoder.hidden_states(&batch, &mut |layer, rows| {
                for (row, (passage, pools)) in rows.chunks(width).zip(&targets) {
                    all[*passage].add(layer, *pools, row);
                }
            })?;
            self.scheduler.sweep(|_| false);
        }
        Ok(())
    }
}

/// The tokens before the reply, and their segments.
fn context(Passage { tokens, segments }: &Passage) -> (&[u32], &[u32]) {
    let length = segments.iter().take_while(|&&segment| segment < Segment::Reply as u32).count();
    (&tokens[..length], &segments[..length])
}
