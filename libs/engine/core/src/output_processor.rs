//! The output processor: it turns a request's logits into tokens, text and events.

use std::ops::Range;
use std::sync::Arc;

use gauntlet_text::Phase;
use rand::RngExt;
use tokio::sync::mpsc;

use crate::candidate_writer::CandidateWriter;
use crate::chat_model::ChatModel;
use crate::scheduler::{Purpose, Request};
use crate::{
    Adapter, Error, Event, GenerateRequest, Sampler, SamplingParams, Ticket, TokenScore, Usage, prompt_lookup, sampler,
};

/// What the engine keeps for a request, besides the scheduler's record.
pub struct RequestState {
    events: mpsc::Sender<Result<Event, Error>>,
    sampling: SamplingParams,
    penalised_prompt: Arc<[u32]>,
    writers: Vec<CandidateWriter>,
    max_tokens: usize,
    logprobs: Option<usize>,
    next_tokens: Vec<u32>,
    failed: bool,
    pub ticket: Ticket,
    _adapter: Option<Adapter>,
}

/// Which candidate of a request a token belongs to, and at which position.
#[derive(Clone, Copy)]
pub struct TokenPosition {
    candidate: usize,
    position: usize,
}

impl RequestState {
    pub fn start(
        request: GenerateRequest,
        model: &ChatModel,
        ticket: Ticket,
        adapter: Option<Adapter>,
    ) -> (Request<Self>, mpsc::Receiver<Result<Event, Error>>) {
        // The channel can hold every event of the request, so a slow reader never blocks the engine.
        let (events, receiver) = mpsc::channel(request.prompt.len() + request.candidates * request.max_tokens + 2);
        let (tenant, adapter_id) = (ticket.tenant(), adapter.as_ref().map(Adapter::id));
        let state = Self {
            events,
            writers: CandidateWriter::for_each(&request, model),
            penalised_prompt: request.sampling.penalised_in(&request.prompt),
            sampling: request.sampling,
            max_tokens: request.max_tokens,
            logprobs: request.logprobs,
            next_tokens: request.next_tokens,
            failed: false,
            ticket,
            _adapter: adapter,
        };
        let scheduled = Request::new(request.prompt, request.candidates, request.score_from, state);
        (scheduled.sharing(request.shared_tokens).of_tenant(tenant, adapter_id), receiver)
    }

    pub fn is_abandoned(&self) -> bool {
        self.failed || self.events.is_closed()
    }

    fn send(&self, event: Result<Event, Error>) {
        // This fails only when the client has left, which the next sweep sees.
        let _ = self.events.try_send(event);
    }
}

impl Request<RequestState> {
    pub fn take_logits(&mut self, purpose: Purpose, logits: &[f32]) {
        if let Some(purpose) = self.resolve(purpose) {
            self.attempt(|request| request.use_logits(purpose, logits));
        }
    }

    /// Guesses a candidate's next tokens, short of its last, which no step needs to read.
    pub fn guess(&self, candidate: usize) -> Vec<u32> {
        let tokens = &self.candidates[candidate].tokens;
        prompt_lookup::guess(&self.prompt, tokens).take(self.state.max_tokens - tokens.len() - 1).collect()
    }

    pub fn fail(&mut self, error: Error) {
        self.attempt(|_| Err(error));
    }

    /// Whether the device can sample this row by itself, because the request needs nothing from it but tokens.
    pub fn needs_only_tokens(&self, purpose: Purpose) -> bool {
        let RequestState { logprobs, next_tokens, max_tokens, penalised_prompt, writers, .. } = &self.state;
        if self.extended_by(purpose).any(|index| writers[index].may_force(self.candidates[index].tokens.len())) {
            return false;
        }
        // A device applies penalties to a row in place, so it cannot penalise a row that several candidates share.
        let shares_a_penalised_row = self.extended_by(purpose).len() > 1 && !penalised_prompt.is_empty();
        !shares_a_penalised_row
            && !matches!(purpose, Purpose::Score(_))
            && logprobs.is_none()
            && next_tokens.is_empty()
            && *max_tokens > 0
    }

    /// The candidates that get a token from a row of logits.
    pub fn extended_by(&self, purpose: Purpose) -> Range<usize> {
        match purpose {
            Purpose::Score(_) | Purpose::AfterGuess { .. } => 0..0,
            Purpose::First => 0..self.candidates.len(),
            Purpose::Next(candidate) => candidate..candidate + 1,
        }
    }

    /// Appends `placeholder` to a candidate. Returns the sampler for the real token, and that token's position.
    pub fn extend(&mut self, index: usize, row: usize, placeholder: u32) -> (Sampler, TokenPosition) {
        let (state, candidate) = (&mut self.state, &mut self.candidates[index]);
        let writer = &mut state.writers[index];
        let sampler = Sampler::new(row, &state.sampling, writer.rng.random(), &candidate.tokens);
        let sampler = Sampler { prompt_tokens: state.penalised_prompt.clone(), ..sampler };
        let at = TokenPosition { candidate: index, position: candidate.tokens.len() };
        candidate.tokens.push(placeholder);
        // Before the answer begins, a token in flight may still be a thought, which would move the answer's limit.
        let is_full = writer.stream.phase() == Phase::Answer && writer.room_after(candidate.tokens.len()) == 0;
        candidate.finished = is_full || candidate.tokens.len() == state.max_tokens;
        (sampler, at)
    }

    pub fn take_token(&mut self, at: TokenPosition, token: Option<u32>) {
        // A token past the end is dropped: the candidate stopped earlier, while this one was already in flight.
        if at.position < self.candidates[at.candidate].tokens.len() {
            self.attempt(|request| request.write(at, token.ok_or(Error::NotFinite)?, None));
        }
    }

    /// Ends the request. The ticket is dropped first, so a client that has its answer finds the queue slot free.
    pub fn conclude(self) {
        let RequestState { events, failed, ticket, writers, .. } = self.state;
        drop(ticket);
        let usage = Usage {
            prompt_tokens: self.prompt.len(),
            cached_tokens: self.cached_tokens.unwrap_or_default(),
            output_tokens: self.candidates.iter().map(|candidate| candidate.tokens.len()).sum(),
            reasoning_tokens: writers.iter().map(|writer| writer.reasoning_tokens).sum(),
        };
        if !failed {
            let _ = events.try_send(Ok(Event::Done(usage)));
        }
    }

    fn attempt(&mut self, work: impl FnOnce(&mut Self) -> Result<(), Error>) {
        if !self.state.failed
            && let Err(error) = work(self)
        {
            self.state.failed = true;
            self.state.send(Err(error));
        }
    }

    fn use_logits(&mut self, purpose: Purpose, logits: &[f32]) -> Result<(), Error> {
        if !sampler::all_finite(logits) {
            return Err(Error::NotFinite);
        }
        if purpose == Purpose::First && !self.state.next_tokens.is_empty() {
            let logprob = sampler::log_softmax(logits);
            let scores = self.state.next_tokens.iter().map(|&token| logprob(logits[token as usize]));
            self.state.send(Ok(Event::NextTokens(scores.collect())));
        }
        match purpose {
            Purpose::Score(position) => {
                let score = sampler::score(logits, self.prompt[position], self.state.logprobs.unwrap_or_default());
                self.state.send(Ok(Event::PromptScore(score)));
            }
            Purpose::First if self.state.max_tokens == 0 => {
                self.candidates.iter_mut().for_each(|candidate| candidate.finished = true)
            }
            // The candidate stopped after this step was planned, as in `take_token`.
            Purpose::Next(candidate) if self.candidates[candidate].finished => {}
            _ => self.extended_by(purpose).try_for_each(|candidate| {
                let (sampler, at) = self.extend(candidate, 0, 0);
                let token = self.state.writers[candidate].force(at.position).unwrap_or_else(|| sampler.sample(logits));
                self.write(at, token, self.state.logprobs.map(|others| sampler::score(logits, token, others)))
            })?,
        }
        Ok(())
    }

    fn write(&mut self, at: TokenPosition, token: u32, score: Option<TokenScore>) -> Result<(), Error> {
        let (state, candidate) = (&mut self.state, &mut self.candidates[at.candidate]);
        candidate.tokens[at.position] = token;
        let event = state.writers[at.candidate].write(at.position, token, score)?;
        if event.ends_candidate() {
            candidate.finished = true;
            candidate.tokens.truncate(at.position + 1);
        }
        state.send(Ok(event));
        Ok(())
    }
}
