//! Decides which tokens run in each step.
//!
//! Requests are served in order of [`Priority`], up to a budget of tokens, so a long prompt is cut into chunks and never
//! holds up earlier requests' decoding. A prompt is computed once; its candidates then share its blocks, and each
//! copies the last, partly filled one before writing to it:
//!
//! ```text
//! prompt       [ A ][ B ][ C. ]
//! candidate 0  [ A ][ B ][ C'0][ D ]
//! candidate 1  [ A ][ B ][ C 1][ E ]
//! ```
//!
//! A prompt likewise shares the whole blocks that an earlier one began with, and copies the part of the next
//! block that is the same, so no token of a common prefix is computed twice.
//!
//! A recurrent state is shared in the same way: the candidates all start from the prompt's, and a prompt can start from
//! a snapshot of an earlier one's.
//!
//! When blocks run out the last request gives up all of its own and waits, to be recomputed later. A request
//! is only accepted if it fits alone, so the first always finishes.

use std::collections::VecDeque;

use crate::cache::{CacheManager, CacheShape, Lifetime, Prompt, Sequence, states_needed};
use crate::ticket::TenantId;
use crate::{AdapterId, BLOCK_TOKENS, Batch, PLACEHOLDER};

/// A snapshot takes a slot and a copy, so it must save at least this many tokens.
const LEAST_SNAPSHOT_GAIN: usize = 8;
/// A chat's next turn repeats its prompt, except that a template may drop the few tokens that asked for the reply. So
/// a prompt's last snapshot is taken this many tokens before its end.
const REPLY_OPENING_TOKENS: usize = 8;

/// What a row of logits is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Scoring the prompt's token at this position.
    Score(usize),
    /// Every candidate's first token.
    First,
    /// This candidate's next token.
    Next(usize),
    /// The same, but only if the candidate's token at `position` turns out to be the one that was guessed.
    AfterGuess { candidate: usize, position: usize, token: u32 },
}

/// A request's place in the order of service, by fair queueing. A tenant's requests take one round each, oldest first, and
/// a newcomer starts in the next round. So however long one tenant's queue is, another waits behind two of its requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Priority {
    round: u64,
    arrival: u64,
}

#[derive(Clone, Default)]
pub struct Candidate {
    /// The last token may be a [`PLACEHOLDER`].
    pub tokens: Vec<u32>,
    /// Whether the candidate needs no more steps.
    pub finished: bool,
    /// It starts with the prompt.
    sequence: Sequence,
}

pub struct Request<T> {
    pub prompt: Vec<u32>,
    pub candidates: Vec<Candidate>,
    /// Prompt tokens that were found in the cache on first admission.
    pub cached_tokens: Option<usize>,
    pub state: T,
    /// No two requests have the same, so it also identifies the request.
    pub priority: Priority,
    tenant: TenantId,
    adapter: Option<AdapterId>,
    /// The first position whose logits are still wanted.
    next_output: usize,
    shared_tokens: Option<usize>,
    /// The prompt's own sequence, until the candidates take it over.
    sequence: Sequence,
    /// The positions at which a recurrent state is still to be kept, last first.
    snapshots: Vec<usize>,
}

impl<T> Request<T> {
    /// The prompt's tokens are scored from position `score_from` on. Nothing precedes the first, so it has no score.
    pub fn new(prompt: Vec<u32>, candidates: usize, score_from: Option<usize>, state: T) -> Self {
        Self {
            next_output: score_from.unwrap_or(prompt.len()).clamp(1, prompt.len()) - 1,
            prompt,
            candidates: vec![Candidate::default(); candidates],
            cached_tokens: None,
            state,
            priority: Priority::default(),
            tenant: 0,
            adapter: None,
            shared_tokens: None,
            sequence: Sequence::default(),
            snapshots: Vec::new(),
        }
    }

    /// Says that other prompts will begin with this one's first `tokens`, and that the rest is not worth keeping.
    pub fn sharing(self, tokens: Option<usize>) -> Self {
        Self { shared_tokens: tokens, ..self }
    }

    pub fn of_tenant(self, tenant: TenantId, adapter: Option<AdapterId>) -> Self {
        Self { tenant, adapter, ..self }
    }

    pub fn is_done(&self) -> bool {
        let is_whole = |candidate: &Candidate| candidate.tokens.last().is_none_or(|&token| token < PLACEHOLDER);
        self.candidates.iter().all(|candidate| candidate.finished && is_whole(candidate))
    }

    /// Returns what a row is for, now that the earlier rows of its step have given their tokens. A row that followed a
    /// wrong guess is for nothing, and the next step overwrites its keys.
    pub fn resolve(&mut self, purpose: Purpose) -> Option<Purpose> {
        let Purpose::AfterGuess { candidate, position, token } = purpose else { return Some(purpose) };
        let Candidate { tokens, finished, sequence } = &mut self.candidates[candidate];
        (!*finished && tokens.get(position..) == Some(&[token])).then(|| {
            sequence.computed += 1;
            Purpose::Next(candidate)
        })
    }

    fn live(&self) -> impl Iterator<Item = &Candidate> + Clone {
        self.candidates.iter().filter(|candidate| !candidate.finished)
    }

    /// The most states that it holds in one step.
    fn states_needed(&self) -> usize {
        states_needed(self.live().count().max(1))
    }

    fn is_prefilling(&self) -> bool {
        !self.sequence.is_empty() && self.sequence.computed < self.prompt.len()
    }

    fn admit(&mut self, cache: &mut CacheManager, step_tokens: usize, spare_blocks: usize, batch: &mut Batch) -> bool {
        let prompt = Prompt { tokens: &self.prompt, adapter: self.adapter };
        let Some(resumed) = cache.admit(prompt, self.next_output, step_tokens, spare_blocks, batch) else {
            return false;
        };
        self.sequence = resumed.sequence;
        self.cached_tokens.get_or_insert(self.sequence.computed);
        if cache.has_states() {
            self.plan_snapshots(resumed.seen_before);
        }
        true
    }

    /// Where this prompt parts from an earlier one, a third is likely to part as well.
    fn plan_snapshots(&mut self, seen_before: usize) {
        let last = self.shared_tokens.unwrap_or(self.prompt.len().saturating_sub(REPLY_OPENING_TOKENS));
        let last = last.min(self.prompt.len());
        self.snapshots = vec![last];
        if seen_before + LEAST_SNAPSHOT_GAIN <= last {
            self.snapshots.push(seen_before);
        }
        self.snapshots.retain(|&position| position >= self.sequence.computed + LEAST_SNAPSHOT_GAIN);
    }

    fn prefill(&mut self, cache: &mut CacheManager, budget: usize, batch: &mut Batch, mut output: impl FnMut(Purpose)) {
        let (start, first_row) = (self.sequence.computed, batch.tokens.len());
        let (limit, mut spare_states) = (self.prompt.len().min(start + budget), self.states_needed() - 1);
        while self.sequence.computed < limit {
            // A state that is left behind stays held for the whole step, so the rest may have to wait for the next.
            let Some(left) = spare_states.checked_sub(cache.must_copy_state(&self.sequence).into()) else { break };
            spare_states = left;
            let snapshot = self.snapshots.pop_if(|position| *position <= limit);
            let tokens = &self.prompt[self.sequence.computed..snapshot.unwrap_or(limit)];
            cache.extend(&mut self.sequence, tokens, batch);
            snapshot.into_iter().for_each(|position| cache.snapshot(&self.sequence, &self.prompt[..position]));
        }

        let end = self.sequence.computed;
        for position in self.next_output.max(start)..end {
            batch.outputs.push((first_row + position - start) as u32);
            output(if position + 1 < self.prompt.len() { Purpose::Score(position + 1) } else { Purpose::First });
        }
        self.next_output = self.next_output.max(end);
        // A step stores all keys before attention, so later requests in this same batch can already use these blocks.
        let filled = if self.is_prefilling() { end / BLOCK_TOKENS } else { usize::MAX };
        for (at, tokens) in self.prompt.chunks(BLOCK_TOKENS).enumerate().take(filled).skip(start / BLOCK_TOKENS) {
            let is_own = self.shared_tokens.is_some_and(|shared| start.max(at * BLOCK_TOKENS) >= shared);
            cache.remember(&mut self.sequence, at, tokens, if is_own { Lifetime::Short } else { Lifetime::Long });
        }
    }

    fn fork(&mut self, cache: &mut CacheManager) {
        for candidate in self.candidates.iter_mut().filter(|candidate| !candidate.finished) {
            candidate.sequence = cache.fork(&self.sequence);
        }
        cache.release(&mut self.sequence);
    }

    /// The most blocks that the request takes in a step with room for `budget` more tokens.
    fn blocks_for_step(&self, cache: &CacheManager, budget: usize) -> usize {
        if self.is_prefilling() {
            return self.sequence.blocks_to_reach(self.prompt.len().min(self.sequence.computed + budget));
        }
        let grown = self.live().map(|Candidate { tokens, sequence, .. }| {
            sequence.blocks_to_reach((self.prompt.len() + tokens.len()).min(sequence.computed + budget))
        });
        let forks = self.live().map(|candidate| &candidate.sequence).filter(|fork| fork.computed == self.prompt.len());
        grown.sum::<usize>() + cache.copies_needed(forks)
    }

    fn decode(&mut self, cache: &mut CacheManager, budget: usize, batch: &mut Batch, mut output: impl FnMut(Purpose)) {
        let (prompt, last_row) = (self.prompt.len(), batch.tokens.len() + budget);
        for (index, candidate) in self.candidates.iter_mut().enumerate().filter(|(_, candidate)| !candidate.finished) {
            // More than one token is pending only after a preemption.
            let pending = &candidate.tokens[candidate.sequence.computed - prompt..];
            let count = pending.len().min(last_row - batch.tokens.len());
            if count == 0 {
                return;
            }
            if candidate.sequence.computed == prompt {
                cache.copy_on_write(&mut candidate.sequence, batch);
            }
            let first_row = cache.extend(&mut candidate.sequence, &pending[..count], batch);
            if count == pending.len() {
                batch.outputs.push((first_row + count - 1) as u32);
                output(Purpose::Next(index));
            }
        }
    }

    fn sequences(&mut self) -> impl Iterator<Item = &mut Sequence> {
        [&mut self.sequence].into_iter().chain(self.candidates.iter_mut().map(|candidate| &mut candidate.sequence))
    }

    fn release(&mut self, cache: &mut CacheManager) {
        self.sequences().for_each(|sequence| cache.release(sequence));
    }
}

pub struct Scheduler<T> {
    cache: CacheManager,
    step_tokens: usize,
    arrivals: u64,
    /// Both of these are in order of priority.
    waiting: VecDeque<Request<T>>,
    running: Vec<Request<T>>,
}

impl<T> Scheduler<T> {
    pub fn new(cache: CacheShape, step_tokens: usize) -> Self {
        Self {
            cache: CacheManager::new(cache),
            step_tokens,
            arrivals: 0,
            waiting: VecDeque::new(),
            running: Vec::new(),
        }
    }

    /// The caller must have checked with [`CacheShape::blocks_needed`] and [`states_needed`] that the request fits.
    pub fn add(&mut self, request: Request<T>) {
        self.arrivals += 1;
        let round = |other: Option<&Request<T>>| other.map(|other| other.priority.round);
        let is_own = |other: &&Request<T>| other.tenant == request.tenant;
        let own_last = round(self.waiting.iter().rfind(is_own)).max(round(self.running.iter().rfind(is_own)));
        let current = round(self.waiting.front()).into_iter().chain(round(self.running.first())).min();
        let priority = Priority { round: own_last.or(current).unwrap_or(0) + 1, arrival: self.arrivals };
        self.enqueue(Request { priority, ..request });
    }

    fn enqueue(&mut self, request: Request<T>) {
        self.waiting.insert(self.waiting.partition_point(|other| other.priority < request.priority), request);
    }

    /// Returns `None` once the request has been swept.
    pub fn find(&mut self, priority: Priority) -> Option<&mut Request<T>> {
        if let Ok(index) = self.running.binary_search_by_key(&priority, |request| request.priority) {
            return self.running.get_mut(index);
        }
        let index = self.waiting.binary_search_by_key(&priority, |request| request.priority).ok()?;
        self.waiting.get_mut(index)
    }

    /// Resets the cache after a failed step, since the prefix cache now lists blocks that were never computed. Returns
    /// the requests that were running.
    pub fn start_over(&mut self) -> Vec<Request<T>> {
        self.cache = CacheManager::new(self.cache.shape);
        std::mem::take(&mut self.running)
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    pub fn blocks_in_use(&self) -> usize {
        self.cache.blocks_in_use()
    }

    #[cfg(test)]
    pub fn states_in_use(&self) -> usize {
        self.cache.states_in_use()
    }

    #[cfg(test)]
    pub fn waiting(&self) -> impl Iterator<Item = &Request<T>> {
        self.waiting.iter()
    }

    /// Fills `batch`. For each of its outputs, returns the running request's index and the row's purpose.
    pub fn plan(&mut self, batch: &mut Batch) -> Vec<(usize, Purpose)> {
        batch.reset(self.cache.shape.windowed_tables());
        let mut purposes = Vec::new();
        let (mut index, mut may_admit) = (0, true);
        while batch.tokens.len() < self.step_tokens {
            // A request that does not fit yet is passed by none, or small ones could keep it waiting for ever.
            if may_admit && self.waits_ahead_of(index) {
                may_admit = self.admit_at(index, batch);
            }
            if index == self.running.len() {
                break;
            }
            let (budget, output) = (self.step_tokens - batch.tokens.len(), |purpose| purposes.push((index, purpose)));
            if !self.make_room_for(index, budget) {
                break;
            }
            match &mut self.running[index] {
                request if request.is_prefilling() => request.prefill(&mut self.cache, budget, batch, output),
                request => request.decode(&mut self.cache, budget, batch, output),
            }
            index += 1;
        }
        purposes
    }

    /// Fills a planned step up to `rows` with guesses at its candidates' next tokens. They go only where a block has room
    /// already, so they displace nothing. A recurrent state cannot take a token back, so a hybrid gets none.
    pub fn speculate(
        &mut self,
        rows: usize,
        batch: &mut Batch,
        purposes: &mut Vec<(usize, Purpose)>,
        guess: impl Fn(&Request<T>, usize) -> Vec<u32>,
    ) {
        let rows = if self.cache.has_states() { 0 } else { rows.min(self.step_tokens) };
        let planned = purposes.len();
        for output in 0..planned {
            let (index, Purpose::Next(candidate)) = purposes[output] else { continue };
            let share @ 1.. = rows.saturating_sub(batch.tokens.len()).div_ceil(planned - output) else { return };
            let mut guessed = guess(&self.running[index], candidate);
            let Candidate { tokens, sequence, .. } = &mut self.running[index].candidates[candidate];
            guessed.truncate(share.min(sequence.computed.next_multiple_of(BLOCK_TOKENS) - sequence.computed));
            if !guessed.is_empty() {
                let first_row = self.cache.extend(sequence, &guessed, batch);
                sequence.computed -= guessed.len();
                batch.outputs.extend(first_row as u32..batch.tokens.len() as u32);
                let after = |(position, token)| (index, Purpose::AfterGuess { candidate, position, token });
                purposes.extend((tokens.len()..).zip(guessed).map(after));
            }
        }
    }

    pub fn running(&mut self) -> &mut [Request<T>] {
        &mut self.running
    }

    /// Frees what no later step needs, and removes and returns the requests that are done or `abandoned`.
    pub fn sweep(&mut self, abandoned: impl Fn(&T) -> bool) -> Vec<Request<T>> {
        self.cache.end_step();
        for request in &mut self.running {
            request.sequences().for_each(|sequence| self.cache.slide_window(sequence));
            for candidate in request.candidates.iter_mut().filter(|candidate| candidate.finished) {
                self.cache.release(&mut candidate.sequence);
            }
        }
        let is_over = |request: &mut Request<T>| abandoned(&request.state) || request.is_done();
        let mut waiting = Vec::from(std::mem::take(&mut self.waiting));
        let mut over: Vec<_> = self.running.extract_if(.., is_over).chain(waiting.extract_if(.., is_over)).collect();
        self.waiting = waiting.into();
        over.iter_mut().for_each(|request| request.release(&mut self.cache));
        over
    }

    fn waits_ahead_of(&self, index: usize) -> bool {
        let is_ahead = |first: &Request<T>| self.running.get(index).is_none_or(|other| first.priority < other.priority);
        self.waiting.front().is_some_and(is_ahead)
    }

    /// States are set aside on admission, so no request is ever preempted for one. Blocks are not, but one is left in
    /// each table for each running candidate.
    fn admit_at(&mut self, index: usize, batch: &mut Batch) -> bool {
        let shape = self.cache.shape;
        let spare_blocks = self.running.iter().flat_map(Request::live).count() * (1 + shape.windowed_tables());
        let taken_states: usize = self.running.iter().map(Request::states_needed).sum();
        let admitted = self.waiting.pop_front_if(|request| {
            (!self.cache.has_states() || taken_states + request.states_needed() <= shape.states)
                && request.admit(&mut self.cache, self.step_tokens, spare_blocks, batch)
        });
        admitted.map(|request| self.running.insert(index, request)).is_some()
    }

    /// Preempts the last requests until the one at `index` can run. Returns false if it was preempted itself.
    fn make_room_for(&mut self, index: usize, budget: usize) -> bool {
        let request = &mut self.running[index];
        if !request.is_prefilling() && !request.sequence.is_empty() {
            request.fork(&mut self.cache);
        }
        while (self.running.get(index))
            .is_some_and(|request| request.blocks_for_step(&self.cache, budget) > self.cache.available_blocks())
        {
            let mut last = self.running.pop().expect("the request at index is running");
            last.release(&mut self.cache);
            self.enqueue(last);
        }
        index < self.running.len()
    }
}
