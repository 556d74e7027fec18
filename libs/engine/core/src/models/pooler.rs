//! Pools a backbone's hidden states over each segment of a transcript, for a trained head to read.
//!
//! In a decoder, the scheduler's prefix cache computes a shared context once. Cached tokens produce no hidden states,
//! so a passage whose context came recently copies the message that was pooled then. In an encoder the
//! context's states depend on the reply, so each passage is computed whole.

use std::collections::{HashMap, HashSet};

use gauntlet_text::{Passage, Segment};
use hashlink::LruCache;

use super::CausalModel;
use super::encoder_pooler::EncoderPooler;
use super::pooling::{Pooled, Pooling};
use super::recent_outputs::digest;
use crate::scheduler::{Purpose, Request, Scheduler};
use crate::{Batch, Fault};

/// A judge reads each entry's reply to a batch of conversations, and then goes on to the next batch.
const RECENT_CONTEXTS: usize = 128;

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
    /// The pooled messages of recent contexts.
    recent: LruCache<blake3::Hash, Vec<f32>>,
    layers: usize,
    width: usize,
}

impl DecoderPooler {
    pub(super) fn new(decoder: Box<dyn CausalModel>, layers: usize, width: usize) -> Self {
        Self {
            scheduler: Scheduler::new(decoder.shape().cache, decoder.step_tokens()),
            decoder,
            recent: LruCache::new(RECENT_CONTEXTS),
            layers,
            width,
        }
    }

    fn cache_bytes(&self) -> usize {
        self.decoder.shape().cache_bytes
    }

    fn pool(&mut self, passages: &[Passage]) -> Result<Vec<Pooled>, Fault> {
        let keys = Vec::from_iter(passages.iter().map(context).map(|(tokens, segments)| digest(tokens, segments)));
        let mut earlier =
            HashMap::<_, _>::from_iter(keys.iter().filter_map(|it| Some((*it, self.recent.get(it)?.clone()))));
        let mut seen = HashSet::new();
        for (index, (passage, key)) in passages.iter().zip(&keys).enumerate() {
            let is_new = !earlier.contains_key(key) && seen.insert(key);
            let pooled = passage.segments.iter().position(|&segment| Pooling::of(segment).is_some());
            let first = if is_new { pooled.unwrap_or(usize::MAX) } else { context(passage).0.len() };
            let request = Request::new(passage.tokens.clone(), 1, first.checked_add(1), index);
            self.scheduler.add(request.sharing(Some(context(passage).0.len())));
        }
        let (width, mut all) = (self.width, vec![Pooled::zero(self.layers, self.width); passages.len()]);
        self.sum_states(passages, &mut all).inspect_err(|_| {
            self.scheduler = Scheduler::new(self.decoder.shape().cache, self.decoder.step_tokens());
        })?;

        for ((pooled, passage), key) in all.iter_mut().zip(passages).zip(keys) {
            pooled.average(passage, width);
            match earlier.get(&key) {
                Some(means) => pooled.messages(width).zip(means).for_each(|(own, mean)| *own = *mean),
                None => {
                    let means = Vec::from_iter(pooled.messages(width).map(|mean| *mean));
                    self.recent.insert(key, means.clone());
                    earlier.insert(key, means);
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
