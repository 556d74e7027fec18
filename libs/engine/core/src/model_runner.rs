//! The model runner: it executes a step that the scheduler planned, and gives each request its results.
//!
//! With a device that samples its own tokens, scheduling is asynchronous. The next step is planned and started with
//! placeholders for the tokens in flight, and only then does the host wait for those tokens. So the device never waits
//! for scheduling or detokenization, and a candidate that turns out to have stopped wastes one row. A step whose logits
//! the host needs runs synchronously.

use crate::models::CausalModel;
use crate::output_processor::{RequestState, TokenPosition};
use crate::scheduler::{Priority, Purpose, Scheduler};
use crate::{Batch, Fault, PLACEHOLDER};

pub struct ModelRunner {
    pub decoder: Box<dyn CausalModel>,
    /// The tokenizer's size. Logits beyond it belong to the embedding's padding, and must not be sampled.
    real_tokens: usize,
    /// For each token in flight, its request's priority and its position in that request.
    in_flight: Vec<(Priority, TokenPosition)>,
}

impl ModelRunner {
    pub fn new(decoder: Box<dyn CausalModel>, real_tokens: usize) -> Self {
        Self { decoder, real_tokens, in_flight: Vec::new() }
    }

    pub fn use_idle_time(&mut self) -> bool {
        self.decoder.use_idle_time()
    }

    /// `batch` and `outputs` are from [`Scheduler::plan`].
    pub fn run(
        &mut self,
        scheduler: &mut Scheduler<RequestState>,
        batch: &mut Batch,
        outputs: &[(usize, Purpose)],
    ) -> Result<(), Fault> {
        let running = scheduler.running();
        let needs_only_tokens = outputs.iter().all(|&(request, purpose)| running[request].needs_only_tokens(purpose));
        let Some(async_scheduling) =
            self.decoder.async_scheduling().filter(|_| needs_only_tokens && !outputs.is_empty())
        else {
            batch.resolve(&self.collect(scheduler)?);
            return self.run_for_logits(scheduler, batch, outputs);
        };

        let (mut samplers, mut in_flight) = (Vec::new(), Vec::new());
        for (row, &(request, purpose)) in outputs.iter().enumerate() {
            let request = &mut running[request];
            for candidate in request.extended_by(purpose) {
                let (sampler, at) = request.extend(candidate, row, PLACEHOLDER + samplers.len() as u32);
                samplers.push(sampler);
                in_flight.push((request.priority, at));
            }
        }
        let started = async_scheduling.start(batch, self.real_tokens, &samplers);
        self.collect(scheduler)?;
        started.map(|()| self.in_flight = in_flight)
    }

    fn run_for_logits(
        &mut self,
        scheduler: &mut Scheduler<RequestState>,
        batch: &Batch,
        outputs: &[(usize, Purpose)],
    ) -> Result<(), Fault> {
        if batch.tokens.is_empty() {
            return Ok(());
        }
        let mut outputs = outputs.iter();
        self.decoder.forward(batch, &mut |logits| {
            let &(request, purpose) = outputs.next().expect("a purpose for each output");
            scheduler.running()[request].take_logits(purpose, &logits[..self.real_tokens]);
        })
    }

    /// Waits for the tokens in flight, and gives each to its request.
    fn collect(&mut self, scheduler: &mut Scheduler<RequestState>) -> Result<Vec<Option<u32>>, Fault> {
        let Some(async_scheduling) = self.decoder.async_scheduling().filter(|_| !self.in_flight.is_empty()) else {
            return Ok(Vec::new());
        };
        let tokens = async_scheduling.finish()?;
        for ((priority, at), &token) in self.in_flight.drain(..).zip(&tokens) {
            if let Some(request) = scheduler.find(priority) {
                request.take_token(at, token);
            }
        }
        Ok(tokens)
    }
}
