//! A decoder with a classification head. It has a scheduler of its own, whose prefix cache computes the context
//! that candidates share just once.

use gauntlet_text::Passage;

use super::{CausalModel, Classifier, ClassifierOutput};
use crate::scheduler::{Request, Scheduler};
use crate::{Batch, Fault};

/// The most passages in one call. The watchdog times a call as one step.
const AT_ONCE: usize = 8;

pub struct CausalClassifier {
    decoder: Box<dyn CausalModel>,
    /// Each request's state is the index of its passage.
    scheduler: Scheduler<usize>,
    pad_token: Option<u32>,
}

impl CausalClassifier {
    pub fn new(decoder: Box<dyn CausalModel>, pad_token: Option<u32>) -> Self {
        Self { scheduler: scheduler_for(decoder.as_ref()), decoder, pad_token }
    }
}

fn scheduler_for(decoder: &dyn CausalModel) -> Scheduler<usize> {
    Scheduler::new(decoder.shape().cache, decoder.step_tokens())
}

impl Classifier for CausalClassifier {
    fn classify_some(&mut self, passages: &[Passage]) -> Result<Vec<ClassifierOutput>, Fault> {
        let (mut outputs, mut batch) =
            (vec![ClassifierOutput::default(); passages.len().min(AT_ONCE)], Batch::default());
        let common = |pair: &[Passage]| pair[0].tokens.iter().zip(&pair[1].tokens).take_while(|(a, b)| a == b).count();
        let shared = passages.windows(2).take(AT_ONCE).map(common).min();
        for (index, Passage { tokens, .. }) in passages.iter().take(AT_ONCE).enumerate() {
            let last = tokens.iter().rposition(|&token| Some(token) != self.pad_token).unwrap_or(0);
            self.scheduler.add(Request::new(tokens[..=last].to_vec(), 1, None, index).sharing(shared));
        }
        while !self.scheduler.is_idle() {
            let mut planned = self.scheduler.plan(&mut batch).into_iter();
            let step = self.decoder.forward(&batch, &mut |logits| {
                let request = &mut self.scheduler.running()[planned.next().expect("a purpose for each output").0];
                request.candidates[0].finished = true;
                outputs[request.state] = ClassifierOutput {
                    logits: logits.to_vec(),
                    cached_tokens: request.cached_tokens.unwrap_or_default(),
                };
            });
            step.inspect_err(|_| self.scheduler = scheduler_for(self.decoder.as_ref()))?;
            self.scheduler.sweep(|_| false);
        }
        Ok(outputs)
    }

    fn cache_bytes(&self) -> usize {
        self.decoder.shape().cache_bytes
    }
}
