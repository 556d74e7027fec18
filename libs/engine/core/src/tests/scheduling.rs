use gauntlet_checkpoint::WindowedTables;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::TokenCache;
use crate::scheduler::{Purpose, Request, Scheduler};
use crate::{Batch, CacheShape, states_needed};

#[derive(Clone, Debug)]
struct Scenario {
    prompt: Vec<u32>,
    /// How many tokens each candidate writes.
    lengths: Vec<usize>,
    score_prompt: bool,
    shared_tokens: Option<usize>,
    arrives: usize,
    leaves: Option<usize>,
    tenant: u64,
    adapter: Option<u32>,
    /// How many tokens are guessed in a step. The guess at every fifth position is wrong.
    guesses: usize,
}

impl Scenario {
    fn new(prompt: impl IntoIterator<Item = u32>, lengths: &[usize]) -> Self {
        Self {
            prompt: prompt.into_iter().collect(),
            lengths: lengths.into(),
            score_prompt: false,
            shared_tokens: None,
            arrives: 0,
            leaves: None,
            tenant: 0,
            adapter: None,
            guesses: 0,
        }
    }

    fn blocks(&self, shape: CacheShape, step_tokens: usize) -> usize {
        shape.blocks_needed(self.prompt.len(), self.lengths.len(), *self.lengths.iter().max().unwrap(), step_tokens)
    }
}

#[derive(Default)]
struct Simulated {
    finished: Vec<(usize, usize)>,
    tokens_computed: usize,
    most_blocks: usize,
    most_states: usize,
    /// How many different blocks were written.
    blocks_touched: usize,
    preempted_at: Option<usize>,
    steps: usize,
}

/// Tokens are cached with their adapter's mark, so a row that reads another adapter's sees the wrong ones.
fn mark(adapter: Option<u32>) -> u32 {
    adapter.map_or(0, |id| (id + 1) << 28)
}

fn token_of(plan: usize, candidate: usize, position: usize) -> u32 {
    (100_000 * (position + 1) + 20 * plan + 2 * candidate) as u32
}

fn simulate(plans: &[Scenario], blocks: usize, step_tokens: usize) -> Simulated {
    simulate_in(plans, CacheShape::of_blocks(blocks), step_tokens)
}

/// Runs the plans to their end, and checks at each step that every row sees exactly its own sequence.
/// `finished` lists each completed plan's index with its cached tokens.
fn simulate_in(plans: &[Scenario], shape: CacheShape, step_tokens: usize) -> Simulated {
    let (mut scheduler, mut cache, mut batch) =
        (Scheduler::new(shape, step_tokens), TokenCache::new(shape), Batch::default());
    let (mut outcome, mut scored) = (Simulated::default(), vec![0; plans.len()]);
    for step in 0.. {
        for (index, plan) in plans.iter().enumerate().filter(|(_, plan)| plan.arrives == step) {
            let request = Request::new(plan.prompt.clone(), plan.lengths.len(), plan.score_prompt.then_some(1), index);
            scheduler.add(request.sharing(plan.shared_tokens).of_tenant(plan.tenant, plan.adapter));
        }
        if scheduler.is_idle() && plans.iter().all(|plan| plan.arrives <= step) {
            break;
        }
        let mut purposes = scheduler.plan(&mut batch);
        scheduler.speculate(step_tokens, &mut batch, &mut purposes, |request, number| {
            let (plan, next) = (&plans[request.state], request.candidates[number].tokens.len());
            let guess = |at: usize| token_of(request.state, number, at) + u32::from(at.is_multiple_of(5));
            (next..plan.lengths[number] - 1).take(plan.guesses).map(guess).collect()
        });
        assert!(batch.tokens.len() <= step_tokens && (scheduler.is_idle() || !batch.tokens.is_empty()));
        assert!(step < 100_000, "no progress");
        outcome.steps += 1;
        outcome.tokens_computed += batch.tokens.len();
        outcome.most_blocks = outcome.most_blocks.max(scheduler.blocks_in_use());
        outcome.most_states = outcome.most_states.max(scheduler.states_in_use());
        outcome.blocks_touched =
            batch.kv.tables.iter().fold(outcome.blocks_touched, |most, &id| most.max(id as usize + 1));
        if scheduler.waiting().any(|request| request.cached_tokens.is_some()) {
            outcome.preempted_at.get_or_insert(step);
        }
        for (rows, adapter) in &batch.adapters {
            batch.tokens[rows.clone()].iter_mut().for_each(|token| *token ^= mark(Some(*adapter)));
        }
        for ((index, purpose), mut seen) in purposes.into_iter().zip(cache.run(&batch)) {
            let request = &mut scheduler.running()[index];
            let Some(purpose) = request.resolve(purpose) else { continue };
            seen.iter_mut().for_each(|token| *token ^= mark(plans[request.state].adapter));
            let candidates = match purpose {
                Purpose::Score(position) => {
                    scored[request.state] += 1;
                    assert_eq!((position, seen.as_slice()), (scored[request.state], &request.prompt[..position]));
                    0..0
                }
                Purpose::First => 0..request.candidates.len(),
                Purpose::Next(candidate) => candidate..candidate + 1,
                Purpose::AfterGuess { .. } => unreachable!("it was resolved"),
            };
            for number in candidates {
                let candidate = &mut request.candidates[number];
                assert_eq!(seen, [request.prompt.as_slice(), &candidate.tokens].concat());
                candidate.tokens.push(token_of(request.state, number, candidate.tokens.len()));
                candidate.finished = candidate.tokens.len() == plans[request.state].lengths[number];
            }
        }
        for request in scheduler.sweep(|&index| plans[index].leaves.is_some_and(|leaves| leaves <= step)) {
            if request.candidates.iter().all(|candidate| candidate.finished) {
                assert_eq!(
                    scored[request.state],
                    if plans[request.state].score_prompt { request.prompt.len() - 1 } else { 0 }
                );
                outcome.finished.push((request.state, request.cached_tokens.unwrap()));
            }
        }
    }
    assert_eq!((scheduler.blocks_in_use(), scheduler.states_in_use()), (0, 0));
    outcome
}

#[test]
fn best_of_n_prefills_once_and_shares_the_blocks() {
    let outcome = simulate(&[Scenario::new(0..100, &[5; 8])], 64, 32);
    assert_eq!(outcome.tokens_computed, 100 + 8 * 4);
    assert_eq!(outcome.most_blocks, 6 + 8);
}

#[test]
fn right_guesses_save_steps_and_take_no_blocks() {
    let [plain, guessing] =
        [0, 3].map(|guesses| simulate(&[Scenario { guesses, ..Scenario::new(0..9, &[60]) }], 9, 32));
    assert!(plain.steps == 60 && guessing.steps < 30, "{} steps", guessing.steps);
    assert_eq!(guessing.most_blocks, plain.most_blocks);
}

#[test]
fn two_requests_that_each_fit_only_alone_both_finish() {
    let outcome = simulate(&[Scenario::new(0..10, &[50]), Scenario::new(50..60, &[50])], 4, 64);
    assert!(outcome.preempted_at.is_some());
    assert_eq!(outcome.finished, [(0, 0), (1, 0)]);
}

#[test]
fn a_request_that_is_left_while_preempted_never_runs_again() {
    let mut plans = [Scenario::new(0..10, &[50]), Scenario::new(50..60, &[50])];
    let step = simulate(&plans, 4, 64).preempted_at.unwrap();
    plans[1].leaves = Some(step);
    let outcome = simulate(&plans, 4, 64);
    assert_eq!(outcome.finished, [(0, 0)]);
    assert_eq!(outcome.tokens_computed, (10 + 49) + (10 + step - 1));
}

#[test]
fn a_wholly_cached_prompt_still_computes_its_last_token() {
    let outcome = simulate(&[Scenario::new(0..32, &[1]), Scenario { arrives: 5, ..Scenario::new(0..32, &[1]) }], 8, 64);
    assert_eq!(outcome.finished, [(0, 0), (1, 31)]);
}

#[test]
fn prompts_of_one_batch_that_part_within_a_block_compute_no_token_twice() {
    let plans = [
        Scenario::new(0..27, &[1]),
        Scenario::new((0..21).chain(50..55), &[1]),
        Scenario::new((0..21).chain([50, 9]), &[1]),
    ];
    let outcome = simulate(&plans, 8, 64);
    assert_eq!((outcome.finished, outcome.tokens_computed), (vec![(0, 0), (1, 21), (2, 22)], 27 + 5 + 1));
}

#[test]
fn tenants_share_a_prefix_unless_their_adapters_differ() {
    let plan =
        |at: usize, adapter| Scenario { arrives: 9 * at, tenant: at as u64, adapter, ..Scenario::new(0..40, &[1]) };
    let plans = [plan(0, None), plan(1, Some(0)), plan(2, Some(1)), plan(3, Some(0)), plan(4, None)];
    for (shape, cached) in [(CacheShape::of_blocks(64), 39), (HYBRID, 32)] {
        assert_eq!(simulate_in(&plans, shape, 64).finished, [(0, 0), (1, 0), (2, 0), (3, cached), (4, cached)]);
    }
}

#[test]
fn a_tenant_with_a_long_queue_holds_up_no_other() {
    let mut plans = Vec::from_iter((0..200).map(|at| Scenario::new([at; 4], &[30; 4])));
    plans.push(Scenario { tenant: 1, arrives: 10, ..Scenario::new([999; 4], &[3]) });
    // The step is full with four of the first tenant's requests, none of which has ended when the newcomer has.
    let finished = simulate(&plans, 256, 16).finished;
    assert_eq!(finished[0].0, 200);
    assert!(finished[1..].iter().map(|(index, _)| *index).eq(0..200));
}

#[test]
fn tenants_that_keep_coming_do_not_hold_up_one_that_is_waiting() {
    let mut plans = Vec::from_iter((0..4).map(|at| Scenario::new([at; 2], &[4])));
    let newcomer = |at: u32| Scenario { tenant: at.into(), arrives: at as usize, ..Scenario::new([at; 2], &[2]) };
    plans.extend((1..300).map(newcomer));
    let finished = simulate(&plans, 256, 2).finished;
    assert!(finished.iter().position(|(index, _)| *index == 3).unwrap() < 150);
}

const HYBRID: CacheShape = CacheShape { blocks: 4096, windowed: None, states: 16 };

#[test]
fn a_hybrid_prefills_best_of_n_once_and_each_candidate_takes_one_state() {
    let outcome = simulate_in(&[Scenario::new(0..100, &[5; 8])], HYBRID, 32);
    assert_eq!((outcome.tokens_computed, outcome.most_states), (100 + 8 * 4, 9));
}

#[test]
fn a_chats_next_turn_starts_from_a_snapshot_although_the_prompts_last_tokens_changed() {
    let next = Scenario { arrives: 20, ..Scenario::new((0..95).chain(500..540), &[2]) };
    assert_eq!(simulate_in(&[Scenario::new(0..100, &[3; 2]), next], HYBRID, 64).finished, [(0, 0), (1, 92)]);
}

#[test]
fn where_two_prompts_parted_a_third_finds_a_snapshot() {
    let plan = |at: u32| Scenario { arrives: 9 * at as usize, ..Scenario::new((0..37).chain([100 + at; 30]), &[1]) };
    assert_eq!(simulate_in(&[0, 1, 2].map(plan), HYBRID, 64).finished, [(0, 0), (1, 0), (2, 37)]);
}

#[test]
fn many_questions_compute_their_state_once_and_touch_no_more_memory_than_a_few() {
    let question =
        |at: u32| Scenario { shared_tokens: Some(203), ..Scenario::new((0..203).chain([1000 + at; 40]), &[1]) };
    for shape in [HYBRID, CacheShape::of_blocks(4096)] {
        let [few, many] = [32, 512].map(|count| simulate_in(&Vec::from_iter((0..count).map(question)), shape, 256));
        assert_eq!((few.tokens_computed, many.tokens_computed), (203 + 32 * 40, 203 + 512 * 40));
        assert!(many.blocks_touched <= few.blocks_touched + 8, "{} blocks", many.blocks_touched);
    }
}

#[test]
fn windowed_tables_hold_only_the_window_and_still_serve_a_prefix() {
    let shape = CacheShape { blocks: 150, windowed: Some(WindowedTables { count: 5, window: 32 }), states: 0 };
    let next = Scenario { arrives: 60, ..Scenario::new((0..1000).chain([7; 9]), &[2]) };
    let outcome = simulate_in(&[Scenario::new(0..1000, &[4; 2]), next], shape, 32);
    // Whole tables would take 6 × 64 blocks.
    assert!(outcome.most_blocks <= 64 + 5 * 6, "{} blocks", outcome.most_blocks);
    assert_eq!(outcome.finished, [(0, 0), (1, 1000)]);
}

fn any_plan() -> impl Strategy<Value = Scenario> {
    // Long runs of two tokens make prompts that often share a prefix, and part in the middle of a block.
    let prompt = prop::collection::vec((0..2u32, prop::sample::select(vec![1, 8, 16, 16])), 1..6);
    let lengths = prop::collection::vec(1..40usize, 1..5);
    let [leaves, shared] = [0..80usize, 0..80].map(|range| prop::option::weighted(0.3, range));
    let owner = (0..3u64, prop::option::weighted(0.4, 0..2u32));
    (prompt, lengths, prop::bool::weighted(0.2), shared, 0..40usize, leaves, owner, 0..4usize).prop_map(
        |(runs, lengths, score_prompt, shared_tokens, arrives, leaves, (tenant, adapter), guesses)| Scenario {
            prompt: runs.into_iter().flat_map(|(token, length)| vec![token; length]).collect(),
            lengths,
            score_prompt,
            shared_tokens,
            arrives,
            leaves,
            tenant,
            adapter,
            guesses,
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 1200, ..ProptestConfig::default() })]

    #[test]
    fn every_request_sees_its_own_tokens_and_finishes_under_any_pressure(
        plans in prop::collection::vec(any_plan(), 1..8),
        spare_blocks in 0..6usize,
        step_tokens in 1..50usize,
        windowed in prop::option::of((1..4usize, 1..40usize)),
        spare_states in prop::option::of(0..8usize),
    ) {
        let windowed = windowed.map(|(count, window)| WindowedTables { count, window });
        let least_states = states_needed(plans.iter().map(|plan| plan.lengths.len()).max().unwrap());
        let mut shape = CacheShape { blocks: 0, windowed, states: spare_states.map_or(0, |spare| least_states + spare) };
        shape.blocks = plans.iter().map(|plan| plan.blocks(shape, step_tokens)).max().unwrap() + spare_blocks;
        let outcome = simulate_in(&plans, shape, step_tokens);
        for (index, plan) in plans.iter().enumerate() {
            prop_assert!(plan.leaves.is_some() || outcome.finished.iter().any(|(done, _)| *done == index));
        }
    }
}
