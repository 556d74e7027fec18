//! Runs a decision model. Each question is a request that only prefills, so questions of all clients share the steps,
//! and the prefix cache computes a state once.

use std::collections::VecDeque;

use gauntlet_checkpoint::QuestionType;
use gauntlet_text::DecisionInput;
use tokio::sync::oneshot;

use crate::models::{ClassifierOutput, Decider, option_logits};
use crate::scheduler::{Purpose, Request, Scheduler};
use crate::{Batch, Error, Fault, Ticket};

/// What the engine keeps for a question, besides the scheduler's record.
pub struct QuestionState {
    kind: QuestionType,
    /// The positions whose hidden states the head still needs.
    wanted: VecDeque<usize>,
    states: Vec<f32>,
    outcome: Option<Result<Vec<f32>, Error>>,
    reply: oneshot::Sender<Result<ClassifierOutput, Error>>,
    ticket: Ticket,
}

/// Receives the logits of a question's options.
type Answer = oneshot::Receiver<Result<ClassifierOutput, Error>>;

impl QuestionState {
    pub fn start(opening: &[u32], question: &DecisionInput, ticket: Ticket) -> (Request<Self>, Answer) {
        let (reply, output) = oneshot::channel();
        let wanted = VecDeque::from_iter(question.read_at.iter().map(|at| opening.len() + at));
        // The scheduler counts by the token that a state predicts, which is the next one.
        let first_output = wanted.front().map(|position| position + 1);
        let state = Self { kind: question.kind, wanted, states: Vec::new(), outcome: None, reply, ticket };
        let request = Request::new([opening, &question.tokens].concat(), 1, first_output, state);
        (request.sharing(Some(opening.len())), output)
    }
}

/// The part of a decision model that lives on the engine's thread.
pub struct DecisionRunner {
    model: Decider,
    pub scheduler: Scheduler<QuestionState>,
}

impl DecisionRunner {
    pub fn new(model: Decider, step_tokens: usize) -> Self {
        Self { scheduler: Scheduler::new(model.backbone.shape().cache, step_tokens), model }
    }

    /// Runs one step, and returns the questions that ended in it.
    pub fn step(&mut self, batch: &mut Batch) -> Result<Vec<Request<QuestionState>>, Fault> {
        let owners = self.plan(batch);
        let (Decider { backbone, head }, running) = (&mut self.model, self.scheduler.running());
        if batch.tokens.is_empty() {
            return Ok(self.scheduler.sweep(|question| question.reply.is_closed()));
        }
        let step = backbone.final_states(batch, &mut |rows| {
            owners.iter().zip(rows.chunks(head.width)).for_each(|(&owner, row)| running[owner].state.states.extend(row))
        });
        match step {
            Ok(()) => {}
            Err(Fault::OutOfMemory) => return Ok(self.scheduler.start_over()),
            Err(lost) => return Err(lost),
        }
        for request in running.iter_mut().filter(|request| request.state.wanted.is_empty()) {
            let logits = option_logits(head, request.state.kind, &request.state.states);
            let is_finite = logits.iter().all(|logit| logit.is_finite());
            request.state.outcome = Some(if is_finite { Ok(logits) } else { Err(Error::NotFinite) });
            request.candidates[0].finished = true;
        }
        Ok(self.scheduler.sweep(|question| question.reply.is_closed()))
    }

    /// Fills `batch`, and returns the index of the running request that each of its outputs belongs to.
    fn plan(&mut self, batch: &mut Batch) -> Vec<usize> {
        let (purposes, mut owners) = (self.scheduler.plan(batch), Vec::new());
        let running = self.scheduler.running();
        running.iter().for_each(|request| request.state.ticket.start());
        // The scheduler plans a row for every token from the first option's end on, and the head reads only a few.
        for (row, (owner, purpose)) in std::mem::take(&mut batch.outputs).into_iter().zip(purposes) {
            let request = &mut running[owner];
            let position = if let Purpose::Score(next) = purpose { next - 1 } else { request.prompt.len() - 1 };
            if request.state.wanted.pop_front_if(|wanted| *wanted == position).is_some() {
                batch.outputs.push(row);
                owners.push(owner);
            }
        }
        owners
    }
}

impl Request<QuestionState> {
    /// Ends the question. The ticket is dropped first, so a client that has its answer finds the queue slot free.
    pub(crate) fn answer(self) {
        let (QuestionState { outcome, reply, ticket, .. }, cached_tokens) = (self.state, self.cached_tokens);
        drop(ticket);
        // A question that somebody still waits for ends with no outcome only if its step ran out of memory.
        let outcome = outcome.unwrap_or(Err(Error::OutOfMemory));
        _ = reply.send(outcome.map(|logits| ClassifierOutput { logits, cached_tokens: cached_tokens.unwrap_or(0) }));
    }
}
