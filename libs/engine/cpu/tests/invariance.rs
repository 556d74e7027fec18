//! A seeded request gives the same bits however it is run.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, mpsc};

use futures::executor::block_on;
use gauntlet_checkpoint::quantization::Profile;
use gauntlet_checkpoint::{AdapterWeights, Checkpoint};
use gauntlet_cpu::{Cpu, Kernels};
use gauntlet_engine::models::{CacheSize, CausalModel, DecoderShape, load_decoder};
use gauntlet_engine::*;
use gauntlet_testkit::{TinyModel, recorded_model};
use gauntlet_text::Tokenizer;
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

#[derive(Clone, Debug)]
struct Conditions {
    kernels: Kernels,
    threads: usize,
    step_tokens: usize,
    spare_blocks: usize,
    speculates: bool,
}

/// Holds the first step back until every request is in, and counts the steps and the tokens that are computed.
struct Watched {
    model: Box<dyn CausalModel>,
    gate: mpsc::Receiver<()>,
    counts: Arc<[AtomicUsize; 2]>,
    speculates: bool,
}

struct Work {
    steps: usize,
    /// The tokens found in the cache.
    cached: usize,
    /// The tokens computed again after a preemption, or after a wrong guess.
    wasted: usize,
}

impl CausalModel for Watched {
    fn shape(&self) -> DecoderShape {
        self.model.shape()
    }

    fn forward(&mut self, batch: &Batch, take: &mut dyn FnMut(&[f32])) -> Result<(), Fault> {
        self.gate.recv().unwrap_err();
        self.counts[0].fetch_add(1, Ordering::Relaxed);
        self.counts[1].fetch_add(batch.tokens.len(), Ordering::Relaxed);
        self.model.forward(batch, take)
    }

    fn rows_for_the_price_of_one(&self) -> usize {
        if self.speculates { self.model.rows_for_the_price_of_one() } else { 1 }
    }

    fn load_adapter(&mut self, id: AdapterId, weights: &AdapterWeights) -> Result<(), Fault> {
        self.model.load_adapter(id, weights)
    }
}

/// A request, and the rank of its tenant's adapter. A rank of 0 is the base.
type Job = (GenerateRequest, usize);

/// For each candidate, its tokens and their scores. The scores of the prompt come last.
type Answer = Vec<Vec<(u32, Option<TokenScore>)>>;

fn run(model: &str, profile: Profile, conditions: &Conditions, jobs: &[Job]) -> (Vec<Answer>, Work) {
    let requests = Vec::from_iter(jobs.iter().map(|(request, _)| request));
    let (folder, (release, gate), counts) =
        (recorded_model(model), mpsc::channel(), Arc::<[AtomicUsize; 2]>::default());
    let cpu = Arc::new(Cpu::new(conditions.kernels, NonZeroUsize::new(conditions.threads).unwrap()).unwrap());
    let needs =
        requests.iter().map(|request| blocks_needed(request.prompt.len(), request.candidates, request.max_tokens));
    let states = states_needed(requests.iter().map(|it| it.candidates).max().unwrap()) + conditions.spare_blocks;
    let cache = CacheSize { bytes: 0, blocks: needs.max().unwrap() + conditions.spare_blocks, states };
    let checkpoint = Checkpoint::open(&folder).unwrap();
    let model = load_decoder(&cpu, &checkpoint, profile, cache).unwrap();
    let generator = Generator {
        decoder: Box::new(Watched { model, gate, counts: counts.clone(), speculates: conditions.speculates }),
        tokenizer: Arc::new(Tokenizer::load(&folder).unwrap()),
        eos_tokens: [].into(),
    };
    let engine = Engine::start(
        Some(generator),
        None,
        EngineConfig { step_tokens: conditions.step_tokens, ..EngineConfig::default() },
    )
    .unwrap();
    let tenant = |rank: usize| {
        let files = (rank > 0).then(|| TinyModel::lora(&folder, rank as u64, rank));
        let weights = files.map(|files| AdapterWeights::read(files.path(), checkpoint.network()).unwrap());
        (rank, engine.for_tenant(weights.map(|weights| block_on(engine.load_adapter(weights)).unwrap())))
    };
    let tenants = BTreeMap::from_iter(BTreeSet::from_iter(jobs.iter().map(|job| job.1)).into_iter().map(tenant));
    let start =
        |(request, rank): &Job| tenants[rank].generate(&tenants[rank].admit().unwrap(), request.clone()).unwrap();
    let generations: Vec<_> = jobs.iter().map(start).collect();
    drop(release);

    let (mut cached, mut needed) = (0, 0);
    let finish = |(mut generation, request): (Generation, &GenerateRequest)| {
        let mut answer = vec![Vec::new(); request.candidates + 1];
        loop {
            match block_on(generation.next()).unwrap() {
                Event::Token { candidate, token, score, .. } => answer[candidate].push((token, score)),
                Event::PromptScore(score) => answer[request.candidates].push((0, Some(score))),
                Event::NextTokens(_) => unreachable!("none were asked for"),
                Event::Done(usage) => {
                    cached += usage.cached_tokens;
                    needed += usage.prompt_tokens - usage.cached_tokens + usage.output_tokens - request.candidates;
                    return answer;
                }
            }
        }
    };
    let answers = generations.into_iter().zip(requests).map(finish).collect();
    let [steps, tokens] = counts.each_ref().map(|count| count.load(Ordering::Relaxed));
    (answers, Work { steps, cached, wasted: tokens - needed })
}

/// Prompts are built from a few stock runs of tokens, so that they often share a prefix and diverge within a block.
fn any_request() -> impl Strategy<Value = GenerateRequest> {
    let runs = prop::collection::vec(prop::sample::select(vec![10..17, 20..45, 20..36, 5..75]), 1..4);
    (runs, 1..6usize, 1..40usize, any::<u64>(), prop::option::weighted(0.2, 1..20usize)).prop_map(
        |(runs, candidates, max_tokens, seed, score_from)| GenerateRequest {
            prompt: runs.into_iter().flatten().collect(),
            candidates,
            max_tokens,
            seed,
            score_from,
            logprobs: Some(3),
            ..GenerateRequest::default()
        },
    )
}

#[test]
fn alone_or_in_any_batch_with_any_chunks_threads_and_kernels_preempted_or_cached() {
    holds_for(&["llama-3", "mistral", "qwen3", "gemma2", "gpt2"], &[0], 20);
}

#[test]
fn so_do_experts_and_windowed_tables() {
    holds_for(&["mixtral", "qwen3-moe", "granite-moe-shared", "gemma3"], &[0], 10);
}

#[test]
fn so_do_recurrent_states() {
    holds_for(&["qwen3.5", "qwen3.5-moe"], &[0], 5);
}

#[test]
fn so_do_batches_that_mix_adapters_and_their_base() {
    holds_for(&["llama-3", "gemma2", "qwen3.5", "qwen3.5-moe"], &[0, 3, 16], 5);
}

#[test]
fn speculation_saves_steps_and_changes_no_bit() {
    for (model, rank) in [("llama-3", 0), ("llama-3", 3), ("gemma3", 0), ("gpt2", 0)] {
        // Random weights repeat themselves only if they are rewarded for it.
        let sampling = SamplingParams { frequency_penalty: -0.5, ..SamplingParams::default() };
        let request =
            GenerateRequest { prompt: (5..30).collect(), candidates: 1, max_tokens: 90, ..Default::default() };
        let jobs = [(GenerateRequest { sampling, logprobs: Some(3), ..request }, rank)];
        let [plain, guessed] = [false, true].map(|speculates| run(model, Profile::Int8, &alone(speculates), &jobs));
        assert_eq!(plain.0, guessed.0, "{model}");
        assert!(guessed.1.steps < plain.1.steps && guessed.1.wasted > 0, "{model}");
    }
}

fn alone(speculates: bool) -> Conditions {
    Conditions { kernels: Kernels::available()[0], threads: 1, step_tokens: 256, spare_blocks: 0, speculates }
}

/// At least `least_preempted` of the cases must have had a preemption.
fn holds_for(models: &[&'static str], ranks: &[usize], least_preempted: usize) {
    // Compute threads spin while they wait, so these tests are several times slower side by side than in turn.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    let conditions = (prop::sample::select(Kernels::available()), 1..5usize, 1..200usize, 0..12usize).prop_map(
        |(kernels, threads, step_tokens, spare_blocks)| Conditions {
            kernels,
            threads,
            step_tokens,
            spare_blocks,
            speculates: false,
        },
    );
    let models = prop::sample::select(models.to_vec());
    let profiles = prop::sample::select(vec![Profile::Int8, Profile::Int4, Profile::Fp8, Profile::None]);
    let (from_cache, preempted) = (Cell::new(0), Cell::new(0));

    let config =
        ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, failure_persistence: None, ..Default::default() };
    let cases = (
        models,
        profiles,
        conditions,
        prop::collection::vec((any_request(), prop::sample::select(ranks.to_vec())), 2..7),
    );
    let outcome = TestRunner::new(config).run(&cases, |(model, profile, conditions, requests)| {
        let (answers, Work { cached, wasted, .. }) = run(model, profile, &conditions, &requests);
        from_cache.update(|cases| cases + usize::from(cached > 0));
        preempted.update(|cases| cases + usize::from(wasted > 0));
        for (request, answer) in requests.into_iter().zip(answers) {
            prop_assert_eq!(&run(model, profile, &alone(true), &[request]).0[0], &answer);
        }
        Ok(())
    });
    outcome.unwrap();
    // Adapters never share a prefix, so fewer cases hit the cache. The count also varies with when requests arrive.
    let least_cached = if ranks.len() > 1 { 10 } else { 20 };
    assert!(from_cache.get() >= least_cached && preempted.get() >= least_preempted, "{from_cache:?} and {preempted:?}");
}
