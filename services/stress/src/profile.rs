//! Latency against concurrency, in a closed loop, on a replica that serves nobody else.

use std::time::Duration;

use gauntlet_proto::v1::workload_row::Input;
use gauntlet_proto::v1::*;
use gauntlet_requests::Settings;
use gauntlet_spine::streams::Reporter;
use tonic::{Code, Status};

use crate::check::stage_error;
use crate::contention::{self, ContentionMonitor};
use crate::{Run, Stress, Watcher};

/// There are enough conversations that no request of any level repeats another.
const CONVERSATIONS: usize = 256;
/// A model answers at the length of its earlier turns, so short ones would make it look faster than it is.
const MESSAGES_IN_A_BOT_TURN: usize = 6;
/// No tokenizer averages this many bytes a token on English, so a conversation always overflows the input limit.
const BYTES_PER_TOKEN: usize = 8;

impl Stress {
    pub(crate) async fn profile(
        &self,
        deployment_id: &str,
        budget: f64,
        in_place: bool,
        reporter: &Reporter,
    ) -> Result<LatencyProfile, Status> {
        let original = self.replicas.get(deployment_id).await?;
        let settings = original.spec.as_ref().and_then(|spec| spec.chat_settings.clone()).unwrap_or_default();
        let input_tokens = Settings::resolve(&settings, true)?.max_input_tokens;

        let id = if in_place {
            deployment_id.into()
        } else {
            format!("{deployment_id}.profile-{:08x}", rand::random::<u32>())
        };
        // A replica that has been profiled before, as another submission's, may still have those prompts in its cache.
        let first_number = if in_place { CONVERSATIONS * rand::random_range(1..4096) } else { 0 };
        let measure = async {
            match self.measure(&id, plan(input_tokens, first_number, budget, self.deadline()), reporter).await {
                Err(lost) if lost.code() == Code::Unavailable => Err(self.replicas.explain(&id, lost.message()).await),
                result => result,
            }
        };
        if in_place {
            return measure.await;
        }
        reporter.report(Progress::items("starting a replica", 0, 0));
        self.replicas
            .during(&id, DeploymentSpec { pool: String::new(), ..original.spec.unwrap_or_default() }, measure)
            .await
    }

    async fn measure(&self, id: &str, plan: StressPlan, reporter: &Reporter) -> Result<LatencyProfile, Status> {
        let (target, budget) = (self.target(id).await?, plan.budget.unwrap_or_default().latency_seconds());
        let watcher = Watcher { reporter: reporter.clone(), on_level: Box::new(|_| {}) };
        let mut run = Run::new(id.into(), target, plan, watcher).await?;
        let timed = async {
            let monitor = ContentionMonitor { replicas: &self.replicas, deployment: self.replicas.get(id).await? };
            monitor.wait_for_quiet(Duration::from_secs(self.config.quiet_wait.into()), reporter).await;
            Ok(monitor.during(run.execute()).await)
        };
        reporter.report(Progress::items("waiting for its hardware", 0, 0));
        let (executed, contention) = self.replicas.with_hardware(id, timed).await?;
        executed?;

        let mut report = run.into_report();
        if let Some(failures) = report.levels.iter().flat_map(|level| &level.failures).next() {
            return Err(stage_error(failures.kind(), &failures.example));
        }
        report.warnings.extend(contention.is_high().then(|| contention::WARNING.into()));
        let levels: Vec<_> = report.levels.iter().map(summary).collect();
        Ok(LatencyProfile {
            budget_seconds: budget,
            throughput_at_budget: report.capacity.and_then(|capacity| capacity.throughput_at_budget),
            over_budget: levels.first().is_some_and(|alone| alone.mean_seconds > budget),
            peak_throughput: levels.iter().map(|level| level.throughput).fold(0.0, f64::max),
            hardware: report.setup.as_ref().and_then(|setup| setup.server_hardware.clone()),
            under_contention: contention.is_high(),
            other_processor_share: contention.processor_share,
            report: Some(report),
            measured_on: String::new(),
            levels,
        })
    }
}

fn plan(input_tokens: usize, first_number: usize, budget: f64, timeout: Duration) -> StressPlan {
    let conversations = gauntlet_requests::conversations::built_in();
    let measured =
        (first_number..first_number + CONVERSATIONS).map(|number| full_length(&conversations, number, input_tokens));
    let row = |chat| WorkloadRow { input: Some(Input::Chat(chat)), ..WorkloadRow::default() };
    // The first row only warms the replica up, so it is a short one.
    let rows = [conversations[0].clone()].into_iter().chain(measured).map(row).collect();
    StressPlan {
        kind: RunKind::Profile.into(),
        timeout_seconds: Some(timeout.as_secs_f64()),
        budget: Some(Budget { latency_seconds: Some(budget), ..Budget::default() }),
        workload: Some(Workload { rows, allow_cache: true, ..Workload::default() }),
        ..StressPlan::default()
    }
}

fn summary(level: &StressLevel) -> LatencyLevel {
    let (latency, input_tokens) = (level.latency_ms.unwrap_or_default(), level.input_tokens.unwrap_or_default().mean);
    LatencyLevel {
        concurrency: level.concurrency,
        requests: level.requests as u32,
        throughput: level.requests_per_second,
        mean_seconds: latency.mean / 1000.0,
        p50_seconds: latency.p50 / 1000.0,
        p90_seconds: latency.p90 / 1000.0,
        input_tokens,
        cached_tokens: input_tokens * level.cache_hit_rate(),
        output_tokens: level.output_tokens.unwrap_or_default().mean,
    }
}

/// Builds a conversation that is longer than the input limit. The memory and every message begin with the request's
/// number, so no two requests share a prefix, wherever they are truncated and whichever templates are empty.
fn full_length(conversations: &[ChatRequest], number: usize, input_tokens: usize) -> ChatRequest {
    let start = number % CONVERSATIONS;
    let base = &conversations[start % conversations.len()];
    let mut messages =
        conversations.iter().cycle().skip(start).flat_map(|chat| &chat.chat_history).map(|turn| turn.message.as_str());
    let turn = |sender: &str, text: &str| Turn { sender: sender.to_owned(), message: format!("({number}) {text}") };
    let (mut chat_history, mut bytes) = (Vec::new(), 0);
    while bytes < input_tokens * BYTES_PER_TOKEN {
        for (sender, count) in [(&base.user_name, 1), (&base.bot_name, MESSAGES_IN_A_BOT_TURN)] {
            let text = messages.by_ref().take(count).collect::<Vec<_>>().join(" ");
            bytes += text.len();
            chat_history.push(turn(sender, &text));
        }
    }
    chat_history.push(turn(&base.user_name, "Please explain in detail, step by step, what I should do next and why."));

    ChatRequest { memory: format!("({number}) {}", base.memory), chat_history, ..base.clone() }
}
