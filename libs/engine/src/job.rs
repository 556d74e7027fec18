//! Turns a request's logits into tokens, text and events.

use std::collections::BTreeSet;
use std::sync::Arc;

use gauntlet_prompt::{TextStream, Tokenizer};
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;
use tokio::sync::mpsc;

use crate::sampler::{self, Sampler};
use crate::scheduler::{Purpose, Request};
use crate::{Error, Event, Finish, GenerateRequest, Ticket, Usage};

pub struct Job {
    events: mpsc::Sender<Result<Event, Error>>,
    writers: Vec<(Sampler, TextStream)>,
    stop_tokens: BTreeSet<u32>,
    max_tokens: usize,
    logprobs: Option<usize>,
    next_tokens: Vec<u32>,
    failed: bool,
    pub ticket: Ticket,
}

impl Job {
    pub fn start(
        request: GenerateRequest,
        tokenizer: &Arc<Tokenizer>,
        eos_tokens: &BTreeSet<u32>,
        ticket: Ticket,
    ) -> (Request<Self>, mpsc::Receiver<Result<Event, Error>>) {
        // Room for all that the request can say, so that a slow reader never blocks the engine.
        let (events, receiver) = mpsc::channel(request.prompt.len() + request.candidates * request.max_tokens + 2);
        let mut stop_tokens = if request.ignore_eos { BTreeSet::new() } else { eos_tokens.clone() };
        stop_tokens.extend(request.stopping_words.iter().filter_map(|word| tokenizer.special_token(word)));
        let stopping_words: Arc<[String]> = request.stopping_words.into();
        let mut seeds = Xoshiro256PlusPlus::seed_from_u64(request.seed);
        let writers = (0..request.candidates).map(|_| {
            let sampler = Sampler::new(
                request.sampling.clone(),
                Xoshiro256PlusPlus::seed_from_u64(rand::Rng::next_u64(&mut seeds)),
            );
            (sampler, TextStream::new(tokenizer.clone(), &request.prompt, stopping_words.clone()))
        });
        let job = Self {
            events,
            writers: writers.collect(),
            stop_tokens,
            max_tokens: request.max_tokens,
            logprobs: request.logprobs,
            next_tokens: request.next_tokens,
            failed: false,
            ticket,
        };
        (Request::new(request.prompt, request.candidates, request.score_from, job), receiver)
    }

    pub fn is_abandoned(&self) -> bool {
        self.failed || self.events.is_closed()
    }

    fn send(&self, event: Result<Event, Error>) {
        // This fails only when the client has left, which the next sweep sees.
        let _ = self.events.try_send(event);
    }
}

impl Request<Job> {
    pub fn take_logits(&mut self, purpose: Purpose, logits: &[f32]) {
        if !self.job.failed
            && let Err(error) = self.use_logits(purpose, logits)
        {
            self.job.failed = true;
            self.job.send(Err(error));
        }
    }

    /// Gives up the ticket first, so that a client that has its answer finds the place free.
    pub fn conclude(self) {
        let Job { events, failed, ticket, .. } = self.job;
        drop(ticket);
        let usage = Usage {
            prompt_tokens: self.prompt.len(),
            cached_tokens: self.cached_tokens.unwrap_or_default(),
            output_tokens: self.candidates.iter().map(|candidate| candidate.tokens.len()).sum(),
        };
        if !failed {
            let _ = events.try_send(Ok(Event::Done(usage)));
        }
    }

    fn use_logits(&mut self, purpose: Purpose, logits: &[f32]) -> Result<(), Error> {
        if !sampler::all_finite(logits) {
            return Err(Error::NotFinite);
        }
        if purpose == Purpose::First && !self.job.next_tokens.is_empty() {
            let logprob = sampler::log_softmax(logits);
            let scores = self.job.next_tokens.iter().map(|&token| logprob(logits[token as usize]));
            self.job.send(Ok(Event::NextTokens(scores.collect())));
        }
        match purpose {
            Purpose::Score(position) => {
                let score = sampler::score(logits, self.prompt[position], self.job.logprobs.unwrap_or_default());
                self.job.send(Ok(Event::PromptScore(score)));
            }
            Purpose::First if self.job.max_tokens == 0 => {
                self.candidates.iter_mut().for_each(|candidate| candidate.finished = true)
            }
            Purpose::First => (0..self.candidates.len()).try_for_each(|candidate| self.extend(candidate, logits))?,
            Purpose::Next(candidate) => self.extend(candidate, logits)?,
        }
        Ok(())
    }

    fn extend(&mut self, index: usize, logits: &[f32]) -> Result<(), Error> {
        let (job, candidate) = (&mut self.job, &mut self.candidates[index]);
        let (sampler, stream) = &mut job.writers[index];
        let token = sampler.sample(logits);
        candidate.tokens.push(token);

        let is_stop_token = job.stop_tokens.contains(&token);
        let mut text = if is_stop_token {
            String::new()
        } else {
            stream.push(token).map_err(|error| Error::Decoding(error.to_string()))?
        };
        let finish = if is_stop_token || stream.stopped() {
            Some(Finish::Stop)
        } else {
            (candidate.tokens.len() == job.max_tokens).then_some(Finish::Length)
        };
        if finish.is_some() {
            candidate.finished = true;
            text += &stream.flush();
        }
        let score = job.logprobs.map(|alternatives| sampler::score(logits, token, alternatives));
        job.send(Ok(Event::Token { candidate: index, token, text, score, finish }));
        Ok(())
    }
}
