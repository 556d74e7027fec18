//! Detokenizes one candidate, and enforces its stopping words and the limits on its thoughts and its answer.

use std::collections::BTreeSet;
use std::sync::Arc;

use gauntlet_text::{Phase, TextStream};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{Rng, SeedableRng};

use crate::chat_model::ChatModel;
use crate::{Error, Event, FinishReason, GenerateRequest, Reasoning, TokenScore};

/// What ends each of a request's candidates.
pub struct Endings {
    pub stop_tokens: BTreeSet<u32>,
    pub stopping_words: Arc<[String]>,
    pub max_tokens: usize,
}

pub struct CandidateWriter {
    pub rng: Xoshiro256PlusPlus,
    pub stream: TextStream,
    pub endings: Arc<Endings>,
    candidate: usize,
    reasoning: Reasoning,
    /// The tokens that end a thought which has run past its budget, and how many of them have been written.
    closing: Arc<[u32]>,
    forced: usize,
    /// How many tokens came before the answer. It is 0 if there were no thoughts.
    pub reasoning_tokens: usize,
}

impl CandidateWriter {
    /// Returns one for each candidate. A candidate's random numbers depend only on the request's seed and its index.
    pub fn for_each(request: &GenerateRequest, model: &ChatModel) -> Vec<Self> {
        let (mut stopping_words, mut stop_tokens) = (request.stopping_words.clone(), BTreeSet::new());
        if !request.ignore_eos {
            stopping_words.extend_from_slice(&request.end_of_turn);
            stop_tokens.extend(&model.eos_tokens);
        }
        stop_tokens.extend(stopping_words.iter().filter_map(|word| model.tokenizer.special_token(word)));
        let endings = Endings { stop_tokens, stopping_words: stopping_words.into(), max_tokens: request.max_tokens };
        let (endings, mut seeds) = (Arc::new(endings), Xoshiro256PlusPlus::seed_from_u64(request.seed));
        let writer = |candidate| {
            let stream = TextStream::new(model.tokenizer.clone(), &request.prompt, endings.stopping_words.clone());
            let (stream, reasoning) = match request.reasoning {
                Some(reasoning) => (stream.with_thoughts(reasoning.is_open), reasoning),
                None => (stream, Reasoning { is_open: false, budget: usize::MAX, answer_tokens: usize::MAX }),
            };
            Self {
                rng: Xoshiro256PlusPlus::seed_from_u64(seeds.next_u64()),
                stream,
                endings: endings.clone(),
                candidate,
                reasoning,
                closing: model.closing_of_thought.clone(),
                forced: 0,
                reasoning_tokens: 0,
            }
        };
        (0..request.candidates).map(writer).collect()
    }

    /// Whether the token at `position` might be forced. That is not certain until the previous token is back from the
    /// device.
    pub fn may_force(&self, position: usize) -> bool {
        position >= self.reasoning.budget && self.stream.phase() != Phase::Answer
    }

    /// Whether the token at `position` is forced. All earlier tokens must have been written.
    pub fn forces(&self, position: usize) -> bool {
        let is_over_budget = position >= self.reasoning.budget && self.stream.phase() == Phase::Thought;
        self.forced < self.closing.len() && (is_over_budget || self.forced > 0)
    }

    /// Takes the forced token at `position`, if there is one.
    pub fn force(&mut self, position: usize) -> Option<u32> {
        self.forces(position).then(|| {
            self.forced += 1;
            self.closing[self.forced - 1]
        })
    }

    /// Takes the token at `position`, and returns its event.
    pub fn write(&mut self, position: usize, token: u32, score: Option<TokenScore>) -> Result<Event, Error> {
        let (length, is_stop_token) = (position + 1, self.endings.stop_tokens.contains(&token));
        let mut text = match is_stop_token {
            true => String::new(),
            false => self.stream.push(token).map_err(|error| Error::Decoding(error.to_string()))?,
        };
        if self.is_thinking() {
            self.reasoning_tokens = length;
        }
        let is_last = is_stop_token || self.stream.stopped() || self.room_after(length) == 0;
        if is_last {
            text += &self.stream.flush();
        }
        let reason = if is_stop_token || self.stream.stopped() { FinishReason::Stop } else { FinishReason::Length };
        let (thoughts, finish) = (self.stream.take_thoughts(), is_last.then_some(reason));
        Ok(Event::Token { candidate: self.candidate, token, text, thoughts, score, finish })
    }

    pub fn is_thinking(&self) -> bool {
        matches!(self.stream.phase(), Phase::Thought | Phase::Gap)
    }

    /// How many more tokens the candidate may have after its first `length`, if none of them is a thought.
    pub fn room_after(&self, length: usize) -> usize {
        let in_answer = self.reasoning.answer_tokens.saturating_sub(length - self.reasoning_tokens);
        in_answer.min(self.endings.max_tokens - length)
    }
}
