//! Whole runs on simulated time, against a server whose timing is exact.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use gauntlet_proto::v1::workload_row::Input;
use gauntlet_proto::v1::*;
use gauntlet_spine::streams::Reporter;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};

use crate::compare::compare;
use crate::target::{Failure, Reply, Request, Target};
use crate::{Run, Watcher, WorkloadFile};

struct Model {
    service_ms: u64,
    slots: Semaphore,
    /// Decides whether a request fails, from the request and its number, which counts from 1.
    fault: fn(u32, &Request) -> Option<FailureKind>,
    /// Whether its answers depend on what else it is doing.
    unstable: bool,
    in_flight: AtomicU32,
    seen: Mutex<Vec<Request>>,
}

fn model(service_ms: u64, slots: usize) -> Model {
    let (slots, fault) = (Semaphore::new(slots), |_, _: &_| None);
    Model { service_ms, slots, fault, unstable: false, in_flight: AtomicU32::new(0), seen: Mutex::default() }
}

#[tonic::async_trait]
impl Target for Model {
    async fn exchange(&self, request: &Request) -> Result<Reply, Failure> {
        self.seen.lock().unwrap().push(request.clone());
        let number = self.seen.lock().unwrap().len() as u32;
        match (self.fault)(number, request) {
            Some(FailureKind::Timeout) => std::future::pending().await,
            Some(kind) => return Err(Failure::new(kind, "planted")),
            None => {}
        }
        let (_slot, mut reply) = (self.slots.acquire().await.unwrap(), Reply::default());
        self.in_flight.fetch_add(1, Ordering::Relaxed);
        sleep(Duration::from_millis(self.service_ms / 2)).await;
        let is_disturbed = self.unstable && self.in_flight.load(Ordering::Relaxed) > 1;
        reply.add(0, if is_disturbed { "b" } else { "a" }, Instant::now())?;
        sleep(Duration::from_millis(self.service_ms / 2)).await;
        reply.add(0, &request.seed.to_string(), Instant::now())?;
        self.in_flight.fetch_sub(1, Ordering::Relaxed);
        if let Input::Decide(decide) = &request.input {
            let (label, probability) =
                if self.unstable && decide.questions.len() > 1 { ("no", 0.25) } else { ("yes", 0.75) };
            let options = vec![OptionProbability { label: "yes".into(), probability }];
            reply = Reply::default();
            reply.decisions =
                vec![Decision { label: label.into(), options, expected_score: None }; decide.questions.len()];
        }
        (reply.end, reply.server_stats.output_tokens) = (Instant::now(), request.max_tokens);
        Ok(reply)
    }

    async fn replica(&self) -> Option<Replica> {
        None
    }

    fn transport(&self, _: &Input) -> String {
        "simulated".into()
    }
}

async fn prepare(model: Arc<Model>, plan: StressPlan) -> Result<Run, tonic::Status> {
    Run::new("model".into(), model, plan, Watcher { reporter: Reporter::channel().0, on_level: Box::new(|_| {}) }).await
}

async fn run(model: impl Into<Arc<Model>>, plan: serde_json::Value) -> StressReport {
    let mut run = prepare(model.into(), gauntlet_proto::json::from_own_value(plan).unwrap()).await.unwrap();
    run.execute().await.unwrap();
    run.into_report()
}

macro_rules! plan {
    ($($fields:tt)*) => { serde_json::json!({$($fields)*}) };
}

#[track_caller]
fn assert_near(value: f64, expected: f64) {
    assert!((value - expected).abs() <= expected * 1e-3, "{value} is not {expected}");
}

#[tokio::test(start_paused = true)]
async fn waiting_for_the_concurrency_limit_counts_as_latency() {
    let report = run(model(500, 99), plan!("rates": [10], "requests": 8, "concurrency": [1], "arrivals": "even")).await;
    let (level, latency) = (&report.levels[0], report.levels[0].latency_ms.unwrap());
    assert_near(latency.mean, 1900.0);
    assert_near(latency.max, 3300.0);
    assert!(level.saturated && !level.generator.unwrap().bottleneck);
}

#[tokio::test(start_paused = true)]
async fn a_server_of_ten_a_second_is_reported_at_eight_and_saturated_at_twenty() {
    for arrivals in ["even", "poisson"] {
        let plan = plan!("rates": [5, 8, 20], "duration_seconds": 20, "arrivals": arrivals,
            "demand": {"load": 100, "price_per_hour": 2.88, "user_period_seconds": 30});
        let report = run(model(100, 1), plan).await;
        assert!(report.levels.iter().map(|level| level.saturated).eq([false, false, true]), "{arrivals}");
        assert_near(report.levels[1].sent_rate(), 8.0);
        assert!((report.levels[2].requests_per_second - 10.0).abs() < 0.1 && report.levels[2].goodput < 2.5);
        let capacity = report.capacity.unwrap();
        assert_eq!((capacity.highest_rate, capacity.replicas, capacity.users), (Some(8.0), Some(13), Some(240)));
        assert_near(capacity.cost_per_thousand(), 0.1);
        assert_near(capacity.cost_per_thousand_at_load(), 0.104);
    }
}

#[tokio::test(start_paused = true)]
async fn errors_count_against_the_budget_and_stay_out_of_the_percentiles() {
    let fault = |number: u32, _: &_| number.is_multiple_of(10).then_some(FailureKind::ServerError);
    let report = run(Model { fault, ..model(100, 1) }, plan!("rates": [5], "requests": 100, "arrivals": "even")).await;
    let level = &report.levels[0];
    assert_eq!((level.failed, level.latency_ms.unwrap().samples, level.meets_budget), (10, 90, false));
    assert_near(level.latency_ms.unwrap().min, 100.0);
    assert_near(level.goodput, 4.5);
    assert_eq!(report.capacity.unwrap().highest_rate, None);
}

#[tokio::test(start_paused = true)]
async fn a_search_closes_in_on_the_limit_from_either_side() {
    for start in [vec![], vec![70]] {
        let plan = plan!("kind": "search", "rates": start, "requests": 60, "arrivals": "even",
            "budget": {"latency_seconds": 0.15});
        let capacity = run(model(100, 1), plan).await.capacity.unwrap();
        let (met, missed) = (capacity.highest_rate(), capacity.lowest_failing_rate());
        assert!(met < 10.1 && missed > 10.0 && missed / met <= 1.05, "{capacity:?}");
    }
    for limit in ["latency_seconds", "ttft_seconds", "gap_seconds"] {
        let report = run(model(100, 1), plan!("kind": "search", "budget": {limit: 0.04})).await;
        assert_eq!((report.capacity.unwrap().highest_rate, report.levels.len()), (None, 5));
    }
}

#[tokio::test(start_paused = true)]
async fn a_sweep_has_three_passes_after_a_warm_up_at_each_level() {
    let server = Arc::new(model(100, 32));
    let report = run(server.clone(), plan!("rechecks": 0)).await;
    for (level, clients) in report.levels.iter().zip([1, 8, 32, 128, 512]) {
        assert_eq!((level.peak_concurrency, level.passes.len()), (clients, 3));
        assert_near(level.requests_per_second, f64::from(clients.min(32)) * 10.0);
    }
    let measured: u64 = report.levels.iter().map(|level| level.requests).sum();
    assert_eq!((measured, server.seen.lock().unwrap().len()), (4104, 4104 + 681 + 1));
    assert_near(report.levels[1].mean_concurrency, 8.0);
    assert_eq!(report.warnings, [""; 0]);
}

#[test]
fn given_requests_are_shared_out_in_whole_waves() {
    let passes = |requests, passes, clients| {
        crate::plan::passes(&StressPlan { requests: Some(requests), passes, ..StressPlan::default() }, clients)
    };
    assert_eq!(passes(16, None, 8), [8, 8]);
    assert_eq!(passes(100, None, 8), [32, 32, 36]);
    assert_eq!(passes(5, None, 8), [5]);
    assert_eq!(passes(5, Some(3), 8), [1, 2, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_run_against_a_hung_server_ends_on_time() {
    let hung = || Model { fault: |_, _| Some(FailureKind::Timeout), ..model(100, 1) };
    for (plan, seconds) in [
        (plan!("timeout_seconds": 10, "concurrency": [8, 32], "requests": 1000), 30),
        (plan!("timeout_seconds": 10, "concurrency": [1], "rates": [5, 9], "duration_seconds": 4), 24),
    ] {
        let (start, report) = (Instant::now(), run(hung(), plan).await);
        assert!(start.elapsed() <= Duration::from_secs(seconds), "{:?}", start.elapsed());
        let [level] = &report.levels[..] else { panic!("{report:?}") };
        assert_eq!((level.failures[0].kind(), level.failures[0].count), (FailureKind::Timeout, level.requests));
    }
}

#[tokio::test(start_paused = true)]
async fn a_run_that_is_dropped_keeps_its_finished_levels() {
    let plan = StressPlan { concurrency: vec![1, 512], ..StressPlan::default() };
    let mut run = prepare(model(100, 1).into(), plan).await.unwrap();
    timeout(Duration::from_secs(60), run.execute()).await.unwrap_err();
    let report = run.into_report();
    assert!(report.interrupted && report.levels.len() == 1 && report.levels[0].requests == 24);
}

#[tokio::test(start_paused = true)]
async fn answers_that_change_under_load_are_counted() {
    let report = run(Model { unstable: true, ..model(100, 99) }, plan!("concurrency": [1, 8])).await;
    assert!(report.levels.iter().map(|level| level.consistency.unwrap().changed_outputs).eq([0, 4]));
    assert!(report.warnings[0].starts_with("concurrency 8: some seeded requests"), "{:?}", report.warnings);
}

#[tokio::test(start_paused = true)]
async fn running_out_of_memory_is_the_result_of_a_run_of_questions() {
    let fault = |_, request: &Request| {
        matches!(&request.input, Input::Decide(it) if it.questions.len() > 100).then_some(FailureKind::OutOfMemory)
    };
    let report = run(Model { fault, unstable: true, ..model(100, 1) }, plan!("kind": "questions", "rechecks": 1)).await;
    assert_eq!((report.levels.len(), report.capacity.unwrap().most_questions), (4, Some(32)));
    assert_eq!(report.levels[3].failures[0].kind(), FailureKind::OutOfMemory);
    assert_near(report.levels[2].decisions_per_second(), 320.0);
    let found = report.levels[2].consistency.unwrap();
    assert_eq!((found.decisions, found.label_flips, found.max_probability_difference), (8, 8, Some(0.5)));
}

#[tokio::test(start_paused = true)]
async fn a_conversation_goes_on_with_the_servers_own_replies() {
    let turns = [("User", "1"), ("Bot", "x"), ("User", "2"), ("Bot", "y"), ("User", "3"), ("User", "4"), ("Bot", "z")];
    let history = turns.map(|(sender, message)| plan!("sender": sender, "message": message));
    let workload = plan!("turns": 2, "allow_cache": true, "rows": [{"chat": {"chat_history": history}}]);
    let server = Arc::new(model(100, 1));
    run(server.clone(), plan!("kind": "check", "requests": 3, "workload": workload)).await;
    let seen = server.seen.lock().unwrap();
    let said = |request: &Request| match &request.input {
        Input::Chat(chat) => chat.chat_history.iter().map(|turn| turn.message.as_str()).collect::<Vec<_>>().join(" "),
        other => panic!("{other:?}"),
    };
    assert_eq!(Vec::from_iter(seen[1..].iter().map(said)), ["1 x 2", &format!("1 x 2 a{} 3 4", seen[1].seed), "1 x 2"]);
}

#[tokio::test(start_paused = true)]
async fn only_a_change_beyond_noise_is_a_regression() {
    let sweep = async |model| run(model, plan!("concurrency": [1, 8])).await;
    let (base, slow) = (sweep(model(100, 99)).await, sweep(model(120, 99)).await);
    let regressed = |before, after| compare(before, after, 0.05).unwrap().regression;
    let close = sweep(model(104, 99)).await;
    assert!(regressed(&base, &slow) && !regressed(&slow, &base) && !regressed(&base, &close));

    let mut noisy = slow.clone();
    for (pass, factor) in noisy.levels.iter_mut().flat_map(|level| level.passes.iter_mut().zip([0.8, 1.0, 1.25])) {
        (pass.requests_per_second, pass.mean_latency_ms) = (pass.requests_per_second * factor, Some(120.0 / factor));
    }
    assert!(!regressed(&base, &noisy));

    let fault = |number: u32, _: &_| number.is_multiple_of(3).then_some(FailureKind::Dropped);
    let failing = compare(&base, &sweep(Model { fault, ..model(100, 99) }).await, 10.0).unwrap();
    let mut worse = failing.differences.iter().filter(|difference| difference.verdict() == Verdict::Worse);
    assert!(failing.regression && worse.all(|difference| difference.figure == "failed %"));

    let shorter = StressReport { levels: base.levels[..1].into(), ..base.clone() };
    assert!(regressed(&base, &shorter));
}

#[tokio::test]
async fn a_plan_that_cannot_be_carried_out_names_its_field() {
    for (plan, field, detail) in [
        (plan!("concurrency": [0]), "concurrency", "1 to 10000, not 0"),
        (plan!("workload": {"input_tokens": 1_000_000}), "concurrency", "1 to 67"),
        (plan!("rates": ["NaN"]), "rates", "NaN"),
        (plan!("kind": "sweep", "rates": [1]), "rates", "sweep"),
        (plan!("rates": [1], "concurrency": [1, 2]), "concurrency", "one, not 2"),
        (plan!("arrivals": "replay"), "arrivals", "timestamps"),
        (plan!("requests": 2, "passes": 3), "passes", "1 to 2, not 3"),
        (plan!("workload": {"shared_prefix_tokens": 128}), "shared_prefix_tokens", "0 to 124, not 128"),
        (plan!("workload": {"rows": [{}]}), "rows[0]", "chat"),
        (plan!("workload": {"tokenizer": "./absent"}), "tokenizer", "folder"),
    ] {
        let result = prepare(model(0, 1).into(), gauntlet_proto::json::from_own_value(plan).unwrap()).await;
        let message = result.err().expect(field).message().to_owned();
        assert!(message.starts_with(&format!("{field}: ")) && message.contains(detail), "{message}");
    }
}

async fn profile(service_ms: u64, slots: usize) -> StressReport {
    run(model(service_ms, slots), plan!("kind": "profile")).await
}

fn figure<'a>(comparison: &'a Comparison, name: &str) -> &'a Difference {
    comparison.differences.iter().find(|difference| difference.figure == name).unwrap()
}

#[tokio::test(start_paused = true)]
async fn profiles_of_four_requests_are_better_worse_or_the_same() {
    let (slow, fast, close) = (profile(5218, 1).await, profile(214, 1).await, profile(218, 1).await);
    for (before, after, conclusion, verdict) in [
        (&fast, &slow, Conclusion::Worse, Verdict::Worse),
        (&slow, &fast, Conclusion::Better, Verdict::Better),
        (&fast, &close, Conclusion::Same, Verdict::WithinNoise),
    ] {
        let comparison = compare(before, after, 0.05).unwrap();
        assert_eq!((comparison.conclusion(), comparison.regression), (conclusion, verdict == Verdict::Worse));
        for name in ["requests/s at the budget", "requests/s", "latency p50 ms"] {
            assert_eq!(figure(&comparison, name).verdict(), verdict, "{name}");
        }
        assert_eq!(figure(&comparison, "latency p99 ms").verdict(), Verdict::TooFewRequests);
    }
    let at_budget = figure(&compare(&fast, &slow, 0.05).unwrap(), "requests/s at the budget").clone();
    assert_near(at_budget.before(), 1000.0 / 214.0);
    assert_eq!(at_budget.after, Some(0.0));
}

#[tokio::test(start_paused = true)]
async fn a_server_that_batches_no_more_is_worse_at_the_budget_though_as_fast_alone() {
    let (batching, mut single) = (profile(500, 64).await, profile(500, 1).await);
    // It serves two a second at any concurrency, and Little's law alone would give it more.
    assert_near(single.capacity.unwrap().throughput_at_budget(), 2.0);
    single.warnings.push(crate::contention::WARNING.into());
    let comparison = compare(&batching, &single, 0.05).unwrap();
    assert_eq!(figure(&comparison, "latency p50 ms").verdict(), Verdict::WithinNoise);
    assert_eq!(figure(&comparison, "requests/s at the budget").verdict(), Verdict::Worse);
    assert!(matches!(&comparison.warnings[..], [only] if only.contains("hardware") && only.contains("second")));
}

#[tokio::test(start_paused = true)]
async fn a_change_that_noise_could_explain_is_not_called_the_same() {
    let pair =
        async |service_ms| run(model(service_ms, 1), plan!("concurrency": [1], "requests": 2, "passes": 1)).await;
    let (fast, slow) = (pair(200).await, pair(5000).await);
    // One slow request among four makes the ranges overlap.
    let (mut scattered, steady) = (profile(4000, 1).await, profile(8000, 1).await);
    scattered.levels[0].latency_ms.as_mut().unwrap().max = 9000.0;
    scattered.levels[0].ttft_ms.as_mut().unwrap().max = 9000.0;
    scattered.levels[0].token_gap_ms = None;
    // Fewer bad replies do not make a run better while it may be twice as slow.
    let mut cut_short = scattered.clone();
    cut_short.levels[0].wrong_lengths = cut_short.levels[0].requests;
    for (before, after) in [(&fast, &slow), (&fast, &fast), (&scattered, &steady), (&cut_short, &steady)] {
        let comparison = compare(before, after, 0.05).unwrap();
        assert_eq!(
            (comparison.conclusion(), comparison.regression),
            (Conclusion::TooFewRequests, false),
            "{comparison:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_file_keeps_only_the_rows_that_its_run_sends_and_is_reported_whole() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, (0..400).fold("prompt,time".into(), |text, it| format!("{text}\n{it},{}", 400 - it)))
        .unwrap();
    for (mut fields, kept) in [
        (plan!("concurrency": [1, 8]), 48),
        (plan!("concurrency": [32], "requests": 5), 32),
        (plan!("rates": [2, 5], "duration_seconds": 4), 20),
        (plan!("kind": "check"), 5),
        (plan!("kind": "profile"), 257),
        (plan!("concurrency": [1], "duration_seconds": 1), 400),
        (plan!("arrivals": "replay", "requests": 3), 400),
    ] {
        fields["workload"] = plan!("allow_cache": true);
        let is_replay = fields["arrivals"] == "replay";
        let mut cut: StressPlan = gauntlet_proto::json::from_own_value(fields).unwrap();
        let mut whole = cut.clone();
        whole.workload.as_mut().unwrap().rows = Vec::from_iter((0..400).map(|number| WorkloadRow {
            input: Some(Input::Prompt(number.to_string())),
            timestamp_seconds: is_replay.then_some(f64::from(400 - number)),
            max_tokens: None,
        }));
        let read = WorkloadFile::read(file.path(), false, &"http://127.0.0.1:1".parse().unwrap(), &mut cut).unwrap();
        assert_eq!(cut.workload.as_ref().unwrap().rows.len(), kept, "{:?}", cut.kind());

        let send = async |plan| {
            let server = Arc::new(model(100, 64));
            let mut run = prepare(server.clone(), plan).await.unwrap();
            run.execute().await.unwrap();
            (run.into_report(), Vec::from_iter(server.seen.lock().unwrap().iter().map(|it| it.input.clone())))
        };
        let ((mut report, sent), (expected, expected_sent)) = (send(cut).await, send(whole).await);
        read.describe(&mut report);
        assert!(sent == expected_sent && report.warnings == expected.warnings);
        let [setup, expected] = [report, expected].map(|report| report.setup.unwrap());
        assert_eq!((setup.workload_sha256, setup.workload_rows), (expected.workload_sha256, 400));
    }
}
