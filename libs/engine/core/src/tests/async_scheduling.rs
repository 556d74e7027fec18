//! Asynchronous scheduling, on a fake device that samples its own tokens.

use std::collections::VecDeque;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};

use futures::executor::block_on;
use gauntlet_testkit::{TinyModel, VOCABULARY};
use gauntlet_text::Tokenizer;
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

use super::TokenCache;
use crate::models::{AsyncScheduling, CausalModel, DecoderShape};
use crate::*;

/// Only ids below this are ever sampled. The others appear only when they are forced.
const LIKELY_TOKENS: usize = 12;
const STOP: u32 = 11;

/// A fake device whose logits depend on every token that a row attends to.
struct FakeDevice {
    is_async: bool,
    cache: TokenCache,
    blocks: usize,
    sampled: Vec<u32>,
    in_flight: VecDeque<Vec<Option<u32>>>,
    /// Each step waits for an outcome from the test. Once the sender is dropped, every step succeeds.
    outcomes: mpsc::Receiver<Result<(), Fault>>,
    overlaps: Arc<AtomicUsize>,
}

impl FakeDevice {
    fn logits(&mut self, batch: &Batch) -> Result<Vec<Vec<f32>>, Fault> {
        self.outcomes.recv().unwrap_or(Ok(()))?;
        let logit =
            |seen: &[u32], token| (BuildHasherDefault::<DefaultHasher>::new().hash_one((seen, token)) % 4) as f32;
        let row =
            |seen| (0..VOCABULARY).map(move |token| if token < LIKELY_TOKENS { logit(seen, token) } else { -1e4 });
        Ok(self.cache.run(batch).iter().map(|seen| row(seen).collect()).collect())
    }

    fn resolved(&self, ids: &[u32]) -> Vec<u32> {
        ids.iter().map(|&id| id.checked_sub(PLACEHOLDER).map_or(id, |sampler| self.sampled[sampler as usize])).collect()
    }
}

impl CausalModel for FakeDevice {
    fn shape(&self) -> DecoderShape {
        DecoderShape { vocabulary: VOCABULARY, context: 200, cache: CacheShape::of_blocks(self.blocks), cache_bytes: 0 }
    }

    fn forward(&mut self, batch: &Batch, take: &mut dyn FnMut(&[f32])) -> Result<(), Fault> {
        assert!(self.in_flight.is_empty());
        self.logits(batch).map(|rows| rows.iter().for_each(|row| take(row)))
    }

    fn async_scheduling(&mut self) -> Option<&mut dyn AsyncScheduling> {
        self.is_async.then_some(self)
    }
}

impl AsyncScheduling for FakeDevice {
    fn start(&mut self, batch: &Batch, _: usize, samplers: &[Sampler]) -> Result<(), Fault> {
        let logits = self.logits(&Batch { tokens: self.resolved(&batch.tokens), ..batch.clone() })?;
        let is_shared = |sampler: &Sampler| samplers.iter().filter(|other| other.row == sampler.row).count() > 1;
        assert!(
            samplers
                .iter()
                .all(|sampler| !is_shared(sampler) || (sampler.history.is_empty() && sampler.prompt_tokens.is_empty()))
        );
        let token = |sampler: &Sampler| {
            Sampler { history: self.resolved(&sampler.history), ..sampler.clone() }.sample(&logits[sampler.row])
        };
        self.sampled = samplers.iter().map(token).collect();
        self.overlaps.fetch_add(self.in_flight.len(), Ordering::Relaxed);
        self.in_flight.push_back(self.sampled.iter().copied().map(Some).collect());
        Ok(())
    }

    fn finish(&mut self) -> Result<Vec<Option<u32>>, Fault> {
        Ok(self.in_flight.pop_front().unwrap())
    }
}

struct Harness {
    tokenizer: Arc<Tokenizer>,
    overlaps: Arc<AtomicUsize>,
}

impl Harness {
    fn new() -> Self {
        Self { tokenizer: Arc::new(Tokenizer::load(TinyModel::llama(1).path()).unwrap()), overlaps: Arc::default() }
    }

    fn engine(&self, is_async: bool, blocks: usize, step_tokens: usize) -> (Engine, mpsc::Sender<Result<(), Fault>>) {
        let ((sender, outcomes), cache, overlaps) =
            (mpsc::channel(), TokenCache::new(CacheShape::of_blocks(blocks)), self.overlaps.clone());
        let device = FakeDevice { is_async, cache, blocks, sampled: vec![], in_flight: [].into(), outcomes, overlaps };
        let generator =
            Generator { decoder: Box::new(device), tokenizer: self.tokenizer.clone(), eos_tokens: [STOP].into() };
        (Engine::start(Some(generator), None, EngineConfig { step_tokens, ..EngineConfig::default() }).unwrap(), sender)
    }
}

fn start(engine: &Engine, request: &GenerateRequest) -> Generation {
    engine.generate(&engine.admit().unwrap(), request.clone()).unwrap()
}

/// Each candidate's events, and the tokens that the request was charged.
fn answer(mut generation: Generation) -> Result<([Vec<Event>; 4], usize), Error> {
    let mut events = <[Vec<Event>; 4]>::default();
    loop {
        match block_on(generation.next())? {
            Event::Done(usage) => return Ok((events, usage.output_tokens)),
            event @ Event::Token { candidate, .. } => events[candidate].push(event),
            other => panic!("{other:?} was not asked for"),
        }
    }
}

fn any_request() -> impl Strategy<Value = GenerateRequest> {
    let flags = (prop::bool::weighted(0.3), prop::bool::weighted(0.15), any::<bool>());
    (1..40u32, 1..=4usize, 1..30usize, any::<u64>(), flags).prop_map(
        |(length, candidates, max_tokens, seed, (penalised, scored, ignore_eos))| GenerateRequest {
            prompt: (0..length).map(|at| at % 7).collect(),
            candidates,
            max_tokens,
            seed,
            ignore_eos,
            sampling: SamplingParams {
                frequency_penalty: f32::from(penalised),
                repetition_penalty: if seed % 4 == 0 { 1.5 } else { 1.0 },
                ..SamplingParams::default()
            },
            logprobs: scored.then_some(1),
            reasoning: (seed % 5 == 0).then_some(Reasoning {
                is_open: seed % 3 > 0,
                budget: length as usize % 6,
                answer_tokens: 3,
            }),
            ..GenerateRequest::default()
        },
    )
}

#[test]
fn async_scheduling_changes_no_answer_whoever_stops_is_preempted_or_wants_logits() {
    let (harness, cases) = (Harness::new(), (prop::collection::vec(any_request(), 1..6), 0..4usize, 1..60usize));
    let config =
        ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 300, failure_persistence: None, ..Default::default() };
    let outcome = TestRunner::new(config).run(&cases, |(requests, spare_blocks, step_tokens)| {
        let needs = requests.iter().map(|it| blocks_needed(it.prompt.len(), it.candidates, it.max_tokens));
        let blocks = needs.max().unwrap() + spare_blocks;
        let [waiting, async_scheduling] = [false, true].map(|is_async| {
            let (engine, hold) = harness.engine(is_async, blocks, step_tokens);
            let generations: Vec<_> = requests.iter().map(|request| start(&engine, request)).collect();
            drop(hold);
            (generations.into_iter().map(answer).collect::<Vec<_>>(), engine.load().blocks_in_use)
        });
        prop_assert_eq!((&async_scheduling, async_scheduling.1), (&waiting, 0));
        Ok(())
    });
    outcome.unwrap();
    assert!(harness.overlaps.load(Ordering::Relaxed) > 3000);
}

#[test]
fn a_step_that_runs_out_of_memory_fails_its_request_and_leaves_nothing_false_in_the_cache() {
    let harness = Harness::new();
    let prompt = (0..40).map(|at| at % 7).collect();
    let request = GenerateRequest { prompt, candidates: 2, max_tokens: 4, ignore_eos: true, ..Default::default() };
    let (unharmed, _) = harness.engine(false, 8, 32);
    let expected = answer(start(&unharmed, &request));
    for (is_async, good_steps) in (0..5).flat_map(|steps| [(false, steps), (true, steps)]) {
        let (engine, outcomes) = harness.engine(is_async, 8, 32);
        (0..good_steps).map(|_| Ok(())).chain([Err(Fault::OutOfMemory)]).for_each(|it| outcomes.send(it).unwrap());
        drop(outcomes);
        assert_eq!(answer(start(&engine, &request)), Err(Error::OutOfMemory), "{is_async} {good_steps}");
        assert_eq!(answer(start(&engine, &request)), expected);
    }
}

#[test]
fn a_lost_device_stops_the_engine() {
    let (engine, outcomes) = Harness::new().engine(true, 8, 32);
    outcomes.send(Err(Fault::Lost("it fell off the bus".into()))).unwrap();
    let request = GenerateRequest { prompt: vec![1], candidates: 1, max_tokens: 4, ..Default::default() };
    assert_eq!(answer(start(&engine, &request)), Err(Error::Stopped));
    block_on(engine.stopped().cancelled());
    assert_eq!(engine.admit().err(), Some(Error::Stopped));
}
