//! The engine's thread.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::Receiver;

use gauntlet_prompt::Passage;
use tokio::sync::oneshot;

use crate::job::Job;
use crate::models::{Classifier, Decoder, Verdict};
use crate::scheduler::{Request, Scheduler};
use crate::watchdog::Pulse;
use crate::{Batch, Error, Ticket};

pub enum Command {
    Generate(Box<Request<Job>>),
    Classify(Classification),
}

pub struct Classification {
    pub passages: Vec<Passage>,
    pub reply: oneshot::Sender<Result<Vec<Verdict>, Error>>,
    pub ticket: Ticket,
}

pub struct Worker {
    pub decoder: Option<Box<dyn Decoder>>,
    pub classifier: Option<Box<dyn Classifier>>,
    /// Logits past this belong to padding, which no text has.
    pub real_tokens: usize,
    pub scheduler: Scheduler<Job>,
    pub pulse: Pulse,
    pub blocks_in_use: Arc<AtomicUsize>,
}

impl Worker {
    /// Returns when every handle to the engine is gone.
    pub fn run(mut self, commands: &Receiver<Command>) {
        let (mut batch, mut classifications) = (Batch::default(), VecDeque::new());
        loop {
            let idle = self.scheduler.is_idle() && classifications.is_empty();
            let Ok(awaited) = idle.then(|| commands.recv()).transpose() else { return };
            for command in awaited.into_iter().chain(commands.try_iter()) {
                match command {
                    Command::Generate(request) => self.scheduler.add(*request),
                    Command::Classify(classification) => classifications.push_back(classification),
                }
            }
            if let Some(classification) = classifications.pop_front() {
                self.classify(classification);
            }
            self.step(&mut batch);
            let over = self.scheduler.sweep(Job::is_abandoned);
            self.blocks_in_use.store(self.scheduler.blocks_in_use(), Ordering::Relaxed);
            over.into_iter().for_each(Request::conclude);
        }
    }

    fn step(&mut self, batch: &mut Batch) {
        let mut purposes = self.scheduler.plan(batch).into_iter();
        let Some(decoder) = self.decoder.as_mut().filter(|_| !batch.tokens.is_empty()) else { return };
        self.blocks_in_use.store(self.scheduler.blocks_in_use(), Ordering::Relaxed);
        let running = self.scheduler.running();
        running.iter().for_each(|request| request.job.ticket.start());
        self.pulse.during(|| {
            decoder.forward(batch, &mut |logits| {
                let (request, purpose) = purposes.next().expect("a purpose for each output");
                running[request].take_logits(purpose, &logits[..self.real_tokens]);
            });
        });
    }

    fn classify(&mut self, Classification { passages, reply, ticket }: Classification) {
        let Some(classifier) = &mut self.classifier else { return };
        ticket.start();
        let mut verdicts = Vec::with_capacity(passages.len());
        while verdicts.len() < passages.len() && !reply.is_closed() {
            verdicts.extend(self.pulse.during(|| classifier.classify_some(&passages[verdicts.len()..])));
        }
        drop(ticket);
        let finite = verdicts.iter().flat_map(|verdict| &verdict.logits).all(|logit| logit.is_finite());
        let _ = reply.send(if finite { Ok(verdicts) } else { Err(Error::NotFinite) });
    }
}
