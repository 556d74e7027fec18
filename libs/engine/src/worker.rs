//! The engine's thread.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::Receiver;

use gauntlet_prompt::Pair;
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use crate::job::Job;
use crate::models::{Decoder, Scorer};
use crate::scheduler::{Request, Scheduler};
use crate::watchdog::Pulse;
use crate::{Batch, Error};

pub enum Command {
    Generate(Request<Job>),
    Score(Scoring),
}

pub struct Scoring {
    pub pairs: Vec<Pair>,
    pub reply: oneshot::Sender<Result<Vec<f32>, Error>>,
    pub place_in_queue: OwnedSemaphorePermit,
}

pub struct Worker {
    pub decoder: Option<Box<dyn Decoder>>,
    pub scorer: Option<Box<dyn Scorer>>,
    /// Logits past this belong to padding, which no text has.
    pub real_tokens: usize,
    pub scheduler: Scheduler<Job>,
    pub pulse: Pulse,
    pub blocks_in_use: Arc<AtomicUsize>,
}

impl Worker {
    /// Returns when every handle to the engine is gone.
    pub fn run(mut self, commands: &Receiver<Command>) {
        let (mut batch, mut scorings) = (Batch::default(), VecDeque::new());
        loop {
            let idle = self.scheduler.is_idle() && scorings.is_empty();
            let Ok(awaited) = idle.then(|| commands.recv()).transpose() else { return };
            for command in awaited.into_iter().chain(commands.try_iter()) {
                match command {
                    Command::Generate(request) => self.scheduler.add(request),
                    Command::Score(scoring) => scorings.push_back(scoring),
                }
            }
            if let Some(scoring) = scorings.pop_front() {
                self.score(scoring);
            }
            self.step(&mut batch);
            let over = self.scheduler.sweep(Job::is_abandoned);
            self.blocks_in_use.store(self.scheduler.blocks_in_use(), Ordering::Relaxed);
            over.into_iter().for_each(Request::conclude);
        }
    }

    fn step(&mut self, batch: &mut Batch) {
        let purposes = self.scheduler.plan(batch);
        let Some(decoder) = self.decoder.as_mut().filter(|_| !batch.tokens.is_empty()) else { return };
        self.blocks_in_use.store(self.scheduler.blocks_in_use(), Ordering::Relaxed);
        self.pulse.during(|| {
            let vocabulary = decoder.shape().vocabulary;
            for ((request, purpose), logits) in purposes.into_iter().zip(decoder.forward(batch).chunks(vocabulary)) {
                self.scheduler.running(request).take_logits(purpose, &logits[..self.real_tokens]);
            }
        });
    }

    fn score(&mut self, Scoring { pairs, reply, place_in_queue }: Scoring) {
        let Some(scorer) = &mut self.scorer else { return };
        let mut scores = Vec::with_capacity(pairs.len());
        while scores.len() < pairs.len() && !reply.is_closed() {
            scores.extend(self.pulse.during(|| scorer.score_some(&pairs[scores.len()..])));
        }
        drop(place_in_queue);
        let _ =
            reply.send(if scores.iter().all(|score| score.is_finite()) { Ok(scores) } else { Err(Error::NotFinite) });
    }
}
