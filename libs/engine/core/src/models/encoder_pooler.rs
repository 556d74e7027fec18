//! Pools an encoder's hidden states for a trained head, in the same ways as a decoder's.

use gauntlet_text::Passage;

use super::{Pooled, Pooling};
use crate::Fault;

pub(super) trait TappedEncoder: Send {
    /// Runs as many of the leading passages as fit in one batch, and returns their number. `take` gets the index of
    /// each of `layers`, which count from 1, with its output for every token.
    fn hidden_states(
        &mut self,
        passages: &[Passage],
        layers: &[usize],
        take: &mut dyn FnMut(usize, &[f32]),
    ) -> Result<usize, Fault>;
}

pub struct EncoderPooler {
    pub(super) encoder: Box<dyn TappedEncoder>,
    pub(super) layers: Vec<usize>,
    pub(super) width: usize,
}

impl EncoderPooler {
    pub(super) fn pool(&mut self, passages: &[Passage]) -> Result<Vec<Pooled>, Fault> {
        let (mut all, mut done) = (vec![Pooled::zero(self.layers.len(), self.width); passages.len()], 0);
        while done < passages.len() {
            let (waiting, sums) = (&passages[done..], &mut all[done..]);
            done += self.encoder.hidden_states(waiting, &self.layers, &mut |layer, rows| {
                let mut rows = rows.chunks(self.width);
                for (Passage { segments, .. }, sums) in waiting.iter().zip(&mut *sums) {
                    for ((count, &segment), row) in (1..).zip(segments).zip(&mut rows) {
                        let last = (count == segments.len()).then_some(Pooling::LastToken);
                        sums.add(layer, [Pooling::of(segment), last], row);
                    }
                }
            })?;
        }
        all.iter_mut().zip(passages).for_each(|(pooled, passage)| pooled.average(passage, self.width));
        Ok(all)
    }
}
