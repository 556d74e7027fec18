//! One run: which levels it measures, and in what order.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use gauntlet_hub::Source;
use gauntlet_proto::v1::*;
use gauntlet_spine::streams::Reporter;
use gauntlet_text::Tokenizer;
use tokio::time::{Instant, sleep};
use tonic::Status;

use crate::load::{Load, arrivals};
use crate::plan::{self, MAX_RATE, PROFILE_MAX_CONCURRENCY};
use crate::target::{Address, Failure, Reply, Target};
use crate::workload::{Feed, MIN_INPUT_TOKENS, RequestGenerator};
use crate::{REPORT_FORMAT, conclusions, machine, probe};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);
/// A search ends when a rate that meets the budget and one that does not are this close.
const SEARCH_PRECISION: f64 = 1.05;
const SEARCH_MOST_HALVINGS: usize = 4;

/// Receives a run's progress, and each level as it finishes.
pub struct Watcher {
    pub reporter: Reporter,
    pub on_level: Box<dyn Fn(&StressLevel) + Send + Sync>,
}

/// One stress run. Its report holds every finished level, even if the future of `execute` is dropped.
pub struct Run {
    plan: StressPlan,
    requests: RequestGenerator,
    target: Arc<dyn Target>,
    watcher: Watcher,
    setup: StressSetup,
    report: StressReport,
    /// Counts the levels, warm-ups and single requests so far. Each uses its number to get distinct prompts.
    series: u64,
}

impl Run {
    /// A run against the server at `address`.
    pub async fn at(
        address: &Address,
        plan: StressPlan,
        api_key: Option<&str>,
        watcher: Watcher,
    ) -> Result<Self, Status> {
        let mut plan = plan::resolve_for(address, plan)?;
        let target = address.connect(&mut plan.model, api_key).await?;
        Self::of_resolved(address.to_string(), target, plan, watcher).await
    }

    pub(crate) async fn new(
        name: String,
        target: Arc<dyn Target>,
        plan: StressPlan,
        watcher: Watcher,
    ) -> Result<Self, Status> {
        Self::of_resolved(name, target, plan::resolve(plan)?, watcher).await
    }

    async fn of_resolved(
        name: String,
        target: Arc<dyn Target>,
        mut plan: StressPlan,
        watcher: Watcher,
    ) -> Result<Self, Status> {
        let workload = plan.workload.take().unwrap_or_default();
        let tokenizer = match workload.tokenizer.as_str() {
            "" => None,
            model => Some(tokenizer(model).await.map_err(|why| Status::invalid_argument(format!("tokenizer: {why}")))?),
        };
        let setup = StressSetup {
            target: name,
            workload_rows: workload.rows.len() as u32,
            tester_version: env!("CARGO_PKG_VERSION").into(),
            tester_hardware: machine::describe(),
            start_time: Some(SystemTime::now().into()),
            ..StressSetup::default()
        };
        let requests = RequestGenerator::new(workload, &plan, tokenizer);
        let report = StressReport { format_version: REPORT_FORMAT, interrupted: true, ..StressReport::default() };
        Ok(Self { plan, requests, target, watcher, setup, report, series: 0 })
    }

    /// Fails only if the server cannot be reached at the start. Any other failure is a result.
    pub async fn execute(&mut self) -> Result<(), Status> {
        match (self.plan.kind(), self.send_first_request().await) {
            (RunKind::Probe, first) => {
                let others = if first.is_ok() { self.target.other_models().await } else { None };
                self.report.probe = Some(probe::from_reply(&self.plan.model, others, first));
            }
            (_, Err(Failure { kind: FailureKind::Unreachable, message })) => {
                return Err(Status::unavailable(format!("cannot reach {}: {message}", self.setup.target)));
            }
            (RunKind::Sweep | RunKind::Unspecified, first) => self.sweep(first.is_ok()).await,
            (RunKind::Rate, _) => self.rates().await,
            (RunKind::Search, _) => self.search().await,
            (RunKind::Questions, _) => self.questions().await,
            (RunKind::Check, _) => drop(self.closed_loop(1).await),
            (RunKind::Profile, _) => self.profile().await,
        }
        self.report.interrupted = false;
        Ok(())
    }

    pub fn into_report(self) -> StressReport {
        let Self { plan, requests, target, setup, mut report, .. } = self;
        let workload = Some(Workload { api: requests.api.into(), ..requests.without_rows() });
        let (transport, workload_sha256) =
            (target.transport(&requests.session(0, 0).request.input), requests.sha256(&plan));
        let plan = StressPlan { workload, ..plan };
        report.capacity = conclusions::capacity(&plan, &report.levels);
        report.warnings = conclusions::warnings(&plan, &report, requests.exact_input_tokens());
        report.warnings.extend(target.warnings());
        report.setup = Some(StressSetup { transport, workload_sha256, plan: Some(plan), ..setup });
        report
    }

    fn timeout(&self) -> Duration {
        Duration::from_secs_f64(self.plan.timeout_seconds())
    }

    async fn send_one(&mut self, requests: &RequestGenerator) -> Result<Reply, Failure> {
        self.series += 1;
        self.target.send(&requests.session(self.series, 0).request, Instant::now(), self.timeout()).await
    }

    /// Sends one unmeasured request, to find the server's route and how many tokens it adds to a prompt.
    async fn send_first_request(&mut self) -> Result<Reply, Failure> {
        self.watcher.reporter.report(Progress::items("the first request", 0, 0));
        // The synthetic prompt is made as short as possible, since a full-length one plus the template might not fit.
        let mut first = self.requests.clone();
        if self.plan.kind() != RunKind::Probe {
            (first.overhead, first.questions) = (u32::MAX, first.questions.map(|_| 1));
        }
        let mut result = self.send_one(&first).await;
        let may_choose = first.workload.api() == TextApi::Unspecified && first.api == TextApi::Completions;
        if may_choose && !first.has_decide() && result.as_ref().is_err_and(Failure::is_missing_route) {
            (first.api, self.requests.api) = (TextApi::Chat, TextApi::Chat);
            result = self.send_one(&first).await;
        }
        if let Ok(Reply { server_stats, .. }) = &result {
            self.target.adapt().await;
            self.setup.server_version = server_stats.version.clone().unwrap_or_default();
            if let Some(counted) = server_stats.input_tokens.filter(|_| first.questions.is_none()) {
                self.requests.overhead = counted.saturating_sub(first.workload.shared_prefix_tokens + MIN_INPUT_TOKENS);
            }
            if let Some(replica) = self.target.replica().await {
                (self.setup.model_revision, self.setup.server_hardware) = (replica.model_revision, replica.hardware);
                self.setup.server_version = format!("gauntlet {}", replica.version);
            }
        }
        result
    }

    async fn sweep(&mut self, warm_up: bool) {
        for clients in self.plan.concurrency.clone() {
            if warm_up {
                let load = self.load();
                let wave = load.closed_loop(clients, clients.into(), None);
                self.with_progress(&format!("warming up {clients}"), &load, clients.into(), wave).await;
            }
            if self.closed_loop(clients).await.ends_the_run() {
                break;
            }
        }
    }

    async fn profile(&mut self) {
        let budget_ms = self.plan.budget.unwrap_or_default().latency_seconds() * 1000.0;
        for power in 0..=PROFILE_MAX_CONCURRENCY.ilog2() {
            let level = self.closed_loop(1 << power).await;
            if level.failed > 0 || level.latency_ms.is_none_or(|latency| latency.mean > budget_ms) {
                break;
            }
        }
    }

    async fn questions(&mut self) {
        for questions in self.plan.questions.clone() {
            self.requests.questions = Some(questions);
            if self.closed_loop(self.plan.concurrency.first().copied().unwrap_or(1)).await.ends_the_run() {
                break;
            }
        }
    }

    async fn rates(&mut self) {
        let given = self.plan.rates.clone();
        for rate in if given.is_empty() { vec![arrivals::recorded_rate(&self.requests.workload)] } else { given } {
            if self.open_loop(rate).await.ends_the_run() {
                break;
            }
        }
    }

    /// Doubles or halves the rate until the limit lies between two, and then bisects.
    async fn search(&mut self) {
        let mut rate = match self.plan.rates.first() {
            Some(&given) => given,
            None => {
                let start = Instant::now();
                _ = self.send_one(&self.requests.clone()).await;
                (0.5 / start.elapsed().as_secs_f64()).min(MAX_RATE)
            }
        };
        let (mut met, mut missed) = (None, None);
        loop {
            rate = three_digits(rate);
            let level = self.open_loop(rate).await;
            let is_hopeless = level.ends_the_run() || self.report.levels.len() > SEARCH_MOST_HALVINGS;
            *(if self.report.levels.last().is_some_and(|it| it.meets_budget) { &mut met } else { &mut missed }) =
                Some(rate);
            rate = match (met, missed) {
                (Some(met), Some(missed)) if missed / met > SEARCH_PRECISION => f64::sqrt(met * missed),
                (Some(_), None) if rate < MAX_RATE => (rate * 2.0).min(MAX_RATE),
                (None, _) if !is_hopeless => rate / 2.0,
                _ => return,
            };
        }
    }

    fn load(&mut self) -> Arc<Load> {
        self.series += 1;
        // A profile's levels are small, so each continues where the last stopped. Other levels all begin at the first
        // row, so that they are comparable.
        let sent = self.report.levels.iter().map(|level| level.requests).sum::<u64>() + 1;
        let first = if self.plan.kind() == RunKind::Profile { sent } else { 0 };
        Load::new(self.target.clone(), Feed::new(self.requests.clone(), self.series, first), &self.plan)
    }

    async fn closed_loop(&mut self, clients: u32) -> &StressLevel {
        let (load, passes) = (self.load(), plan::passes(&self.plan, clients));
        let duration = self.plan.duration_seconds.map(|seconds| Duration::from_secs_f64(seconds / passes.len() as f64));
        let all = async {
            for &requests in &passes {
                if !load.tally().stopped_early {
                    load.closed_loop(clients, if duration.is_some() { u64::MAX } else { requests }, duration).await;
                }
            }
        };
        let level = StressLevel { concurrency: clients, questions: self.requests.questions, ..StressLevel::default() };
        self.with_progress(&level.name(), &load, if duration.is_some() { 0 } else { passes.iter().sum() }, all).await;
        self.finish(&load, level).await
    }

    async fn open_loop(&mut self, rate: f64) -> &StressLevel {
        let (load, limit) = (self.load(), self.plan.concurrency.first().copied());
        let schedule = arrivals::schedule(&self.plan, &self.requests.workload, rate);
        let (requests, bad_percent) = (schedule.requests, 100.0 - self.plan.budget.unwrap_or_default().percent());
        let is_search = self.plan.kind() == RunKind::Search;
        let most_bad = if is_search { (requests as f64 * bad_percent / 100.0) as u64 } else { u64::MAX };
        let (concurrency, questions) = (limit.unwrap_or(0), self.requests.questions);
        let level = StressLevel { concurrency, offered_rate: Some(rate), questions, ..StressLevel::default() };
        self.with_progress(&level.name(), &load, requests, load.open_loop(schedule, limit, most_bad)).await;
        self.finish(&load, level).await
    }

    async fn with_progress(&self, activity: &str, load: &Load, total: u64, work: impl Future<Output = ()>) {
        let show = async {
            loop {
                let done = load.tally().requests;
                self.watcher.reporter.report(Progress::items(activity, done as usize, total as usize));
                sleep(PROGRESS_INTERVAL).await;
            }
        };
        tokio::select! {
            () = work => {}
            () = show => {}
        }
    }

    /// The level joins the report before its rechecks, so that an interruption loses only those.
    async fn finish(&mut self, load: &Load, planned: StressLevel) -> &StressLevel {
        let level = load.tally().level(planned.concurrency, planned.offered_rate);
        let (mut sample, timeout) = (std::mem::take(&mut load.tally().sample), self.timeout());
        if self.plan.kind() == RunKind::Questions {
            sample = sample.into_single_questions();
        }
        let level = self.report.levels.push_mut(StressLevel { questions: planned.questions, ..level });
        self.watcher.reporter.report(Progress::items(format!("{}, again alone", level.name()), 0, 0));
        level.peak_memory_bytes = self.target.replica().await.and_then(|replica| replica.peak_memory_bytes);
        level.consistency = sample.ask_alone(&*self.target, timeout).await;
        (self.watcher.on_level)(level);
        level
    }
}

fn three_digits(rate: f64) -> f64 {
    format!("{rate:.2e}").parse().unwrap_or(rate)
}

async fn tokenizer(model: &str) -> anyhow::Result<Tokenizer> {
    let folder = Source::parse(model)?.support_files().await?;
    Ok(tokio::task::spawn_blocking(move || Tokenizer::load(&folder)).await??)
}
