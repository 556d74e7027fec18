//! The engine's thread.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, RecvError};
use std::time::Duration;

use gauntlet_checkpoint::AdapterWeights;
use gauntlet_text::Passage;
use tokio::sync::oneshot;

use crate::decision_runner::{DecisionRunner, QuestionState};
use crate::model_runner::ModelRunner;
use crate::models::{Classifier, ClassifierOutput, RecentOutputs};
use crate::output_processor::RequestState;
use crate::scheduler::{Request, Scheduler};
use crate::watchdog::Heartbeat;
use crate::{AdapterId, Batch, Error, Fault, Ticket};

/// Idle-time work starts only after this delay, so that it does not hold up a reply or the reward pass that follows.
const IDLE_AFTER: Duration = Duration::from_millis(2);

pub enum Command {
    Generate(Box<Request<RequestState>>),
    Classify(Classification),
    Decide(Box<Request<QuestionState>>),
    LoadAdapter { id: AdapterId, weights: AdapterWeights, reply: oneshot::Sender<Result<(), Error>> },
    UnloadAdapter(AdapterId),
}

pub struct Classification {
    pub passages: Vec<Passage>,
    pub reply: oneshot::Sender<Result<Vec<ClassifierOutput>, Error>>,
    pub ticket: Ticket,
}

pub struct Worker {
    pub runner: Option<ModelRunner>,
    pub classifier: Option<Box<dyn Classifier>>,
    pub recent_outputs: RecentOutputs,
    pub decider: Option<DecisionRunner>,
    pub scheduler: Scheduler<RequestState>,
    pub heartbeat: Heartbeat,
    pub blocks_in_use: Arc<AtomicUsize>,
}

impl Worker {
    /// Returns when every handle to the engine has been dropped, or the device is lost.
    pub fn run(mut self, commands: &Receiver<Command>) -> Result<(), Fault> {
        let (mut batch, mut classifications) = (Batch::default(), VecDeque::new());
        loop {
            let is_deciding = self.decider.as_ref().is_some_and(|decider| !decider.scheduler.is_idle());
            let idle = self.scheduler.is_idle() && classifications.is_empty() && !is_deciding;
            let Ok(first) = idle.then(|| self.wait_for(commands)).transpose() else { return Ok(()) };
            for command in first.into_iter().chain(commands.try_iter()) {
                match command {
                    Command::Generate(request) => self.scheduler.add(*request),
                    Command::Classify(classification) => classifications.push_back(classification),
                    Command::Decide(question) => {
                        self.decider.as_mut().expect("only a decision model is asked").scheduler.add(*question)
                    }
                    Command::LoadAdapter { id, weights, reply } => _ = reply.send(self.load_adapter(id, &weights)?),
                    Command::UnloadAdapter(id) => self.runner.iter_mut().for_each(|it| it.decoder.unload_adapter(id)),
                }
            }
            if let Some(classification) = classifications.pop_front() {
                // Tenants take turns, so this one's other passages go to the back.
                let tenant = classification.ticket.tenant();
                classifications.make_contiguous().sort_by_key(|other: &Classification| other.ticket.tenant() == tenant);
                self.classify(classification)?;
            }
            if let Some(decider) = &mut self.decider {
                let over = self.heartbeat.during(|| decider.step(&mut batch))?;
                self.blocks_in_use.store(decider.scheduler.blocks_in_use(), Ordering::Relaxed);
                over.into_iter().for_each(Request::answer);
                continue;
            }
            let over = self.step(&mut batch)?;
            self.blocks_in_use.store(self.scheduler.blocks_in_use(), Ordering::Relaxed);
            over.into_iter().for_each(Request::conclude);
        }
    }

    fn wait_for(&mut self, commands: &Receiver<Command>) -> Result<Command, RecvError> {
        loop {
            match commands.recv_timeout(IDLE_AFTER) {
                Ok(command) => return Ok(command),
                Err(_) if self.runner.as_mut().is_some_and(ModelRunner::use_idle_time) => {}
                Err(_) => return commands.recv(),
            }
        }
    }

    /// The outer error stops the engine.
    fn load_adapter(&mut self, id: AdapterId, weights: &AdapterWeights) -> Result<Result<(), Error>, Fault> {
        let Some(runner) = &mut self.runner else { return Ok(Err(Error::NoModel("chat"))) };
        match self.heartbeat.during(|| runner.decoder.load_adapter(id, weights)) {
            Err(Fault::OutOfMemory) => Ok(Err(Error::OutOfMemory)),
            loaded => loaded.map(Ok),
        }
    }

    /// Runs one step, and returns the requests that ended in it.
    fn step(&mut self, batch: &mut Batch) -> Result<Vec<Request<RequestState>>, Fault> {
        let Some(runner) = &mut self.runner else { return Ok(Vec::new()) };
        let mut outputs = self.scheduler.plan(batch);
        self.scheduler.speculate(runner.decoder.rows_for_the_price_of_one(), batch, &mut outputs, Request::guess);
        self.blocks_in_use.store(self.scheduler.blocks_in_use(), Ordering::Relaxed);
        self.scheduler.running().iter().for_each(|request| request.state.ticket.start());
        match self.heartbeat.during(|| runner.run(&mut self.scheduler, batch, &outputs)) {
            Ok(()) => Ok(self.scheduler.sweep(RequestState::is_abandoned)),
            Err(Fault::OutOfMemory) => {
                let mut over = self.scheduler.start_over();
                tracing::warn!(requests = over.len(), "a step ran out of memory");
                over.iter_mut().filter(|request| !request.is_done()).for_each(|it| it.fail(Error::OutOfMemory));
                Ok(over)
            }
            Err(lost) => Err(lost),
        }
    }

    fn classify(&mut self, Classification { passages, reply, ticket }: Classification) -> Result<(), Fault> {
        let Some(classifier) = &mut self.classifier else { return Ok(()) };
        ticket.start();
        let outcome = self.recent_outputs.get_or_compute(passages, |passages| {
            let mut outputs = Vec::with_capacity(passages.len());
            while outputs.len() < passages.len() && !reply.is_closed() {
                outputs.extend(self.heartbeat.during(|| classifier.classify_some(&passages[outputs.len()..]))?);
            }
            Ok(outputs)
        });
        drop(ticket);
        let _ = reply.send(match outcome {
            Ok(outputs) if outputs.iter().flat_map(|it| &it.logits).all(|logit| logit.is_finite()) => Ok(outputs),
            Ok(_) => Err(Error::NotFinite),
            Err(Fault::OutOfMemory) => Err(Error::OutOfMemory),
            Err(lost) => return Err(lost),
        });
        Ok(())
    }
}
