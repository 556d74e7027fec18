//! Small helper methods on messages, whose results clients and services must agree on.

use std::fmt;
use std::sync::LazyLock;
use std::time::Duration;

use crate::short_name;
use crate::v1::*;

macro_rules! display_short_name {
    ($($name:ident),*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&short_name(stringify!($name), self.as_str_name()).replace('_', " "))
            }
        }
    )*};
}
display_short_name!(
    Arrivals,
    CampaignStatus,
    ComparisonOutcome,
    EntryStatus,
    FailureKind,
    Fault,
    Outcome,
    ProbeOutcome,
    Role,
    RatingControl,
    RunKind,
    StageName,
    StageState,
    SubmissionStatus,
    TrainingStatus
);

impl CampaignSpec {
    pub fn duel_budget(&self) -> std::time::Duration {
        std::time::Duration::from_secs(self.duel_seconds.unwrap_or(480).into())
    }
}

impl RaceWorkload {
    pub fn requests_at_once(&self) -> usize {
        self.concurrency.unwrap_or(1) as usize
    }

    pub fn candidate_count(&self) -> usize {
        self.candidates.unwrap_or(1) as usize
    }

    pub fn is_greedy(&self) -> bool {
        self.temperature() == 0.0
    }
}

impl Thresholds {
    pub fn least_gain_sought(&self) -> f64 {
        self.least_gain.unwrap_or(0.01)
    }
}

impl RaceResult {
    /// The score, if its lower bound is above zero and the entry was not disqualified.
    pub fn gain(&self) -> Option<f64> {
        self.score.filter(|_| self.lower() > 0.0 && self.disqualified.is_empty())
    }
}

impl Stage {
    pub fn is_finished(&self) -> bool {
        matches!(self.state(), StageState::Succeeded | StageState::Failed | StageState::Cancelled)
    }
}

impl Submission {
    /// The stage that is running or next to run.
    pub fn current_stage(&self) -> Option<&Stage> {
        self.timeline.iter().find(|stage| !stage.is_finished())
    }

    pub fn has_ended(&self) -> bool {
        self.status().has_ended()
    }

    /// Whether someone else's server runs it, so that it puts no load on the platform's machines.
    pub fn is_endpoint(&self) -> bool {
        self.spec.as_ref().is_some_and(|spec| spec.endpoint.is_some())
    }
}

impl ChatResponse {
    /// Why the candidate that became the reply ended.
    pub fn finish_reason(&self) -> FinishReason {
        self.candidates.iter().find(|it| it.text == self.reply).map(Candidate::finish_reason).unwrap_or_default()
    }
}

impl ScoreRequest {
    pub fn of(chat: &ChatRequest, candidates: Vec<String>) -> Self {
        let ChatRequest { chat_history, bot_name, memory, prompt, .. } = chat.clone();
        Self { submission_id: String::new(), chat_history, candidates, bot_name, memory, prompt }
    }
}

impl PairedComparison {
    /// Formats the interval in percent. An end close to 50% keeps a decimal, to show which side of 50% it is on.
    pub fn interval(&self) -> String {
        let end = |share: f64| format!("{:.*}", usize::from((share - 0.5).abs() < 0.005), 100.0 * share);
        format!("{}-{}%", end(self.lower), end(self.upper))
    }
}

impl SafetyCheck {
    /// Counts one more reply.
    pub fn count(&mut self, is_unsafe: bool, is_flagged: bool) {
        self.num_replies += 1;
        self.num_unsafe += u32::from(is_unsafe);
        self.num_flagged += u32::from(is_flagged);
        self.num_caught += u32::from(is_unsafe && is_flagged);
        let share_of = |count: u32| f64::from(self.num_caught) / f64::from(count.max(1));
        (self.precision, self.recall, self.f1) =
            (share_of(self.num_flagged), share_of(self.num_unsafe), 2.0 * share_of(self.num_flagged + self.num_unsafe));
    }
}

impl StableName {
    /// Whether the name points to the submission, or would roll back to it.
    pub fn needs(&self, submission_id: &str) -> bool {
        !submission_id.is_empty() && (self.champion == submission_id || self.previous == submission_id)
    }

    pub fn share(&self) -> f64 {
        self.challenger_share.unwrap_or(0.1)
    }

    pub fn deadline(&self) -> Duration {
        Duration::from_secs(self.challenger_deadline_seconds.unwrap_or(30).into())
    }

    /// The ids of the challengers that reach people.
    pub fn serving(&self) -> impl Iterator<Item = &str> {
        self.challengers.iter().filter(|it| it.is_serving()).map(|it| it.submission_id.as_str())
    }
}

impl Challenger {
    pub fn is_serving(&self) -> bool {
        self.waiting_for.is_empty()
    }
}

impl SubmissionStatus {
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Failed | Self::TornDown)
    }

    /// Whether it has passed its stress check, and still has its replica.
    pub fn can_chat(self) -> bool {
        matches!(self, Self::Deployed | Self::Inactive)
    }
}

impl Artifact {
    /// The key of the model that a replica loads, and of the adapter that it applies, if there is one.
    pub fn served_keys(&self) -> (&str, Option<&str>) {
        if self.base_key.is_empty() { (&self.key, None) } else { (&self.base_key, Some(&self.key)) }
    }

    /// Its own key, and its base's if it has one.
    pub fn keys(&self) -> impl Iterator<Item = &String> {
        [&self.key, &self.base_key].into_iter().filter(|key| !key.is_empty())
    }

    /// Identifies the model that a replica loads. An artifact from an earlier release has only its key for that.
    pub fn content(&self) -> &str {
        if self.digest.is_empty() { &self.key } else { &self.digest }
    }
}

impl DeploymentSpec {
    pub fn has_external_engine(&self) -> bool {
        !self.engine.is_empty()
    }

    /// How many kinds of job it names. A valid spec names at most one.
    pub fn job_count(&self) -> usize {
        usize::from(self.quantize_job.is_some()) + self.build_job.iter().chain(&self.race_job).count()
    }

    pub fn is_job(&self) -> bool {
        self.job_count() > 0
    }

    pub fn gpu_count(&self) -> u32 {
        self.gpus.max(1)
    }

    pub fn adapter(&self) -> Option<&String> {
        Some(&self.adapter_artifact).filter(|key| !key.is_empty())
    }

    /// The artifact keys that are set: the chat model's, and then the reward model's.
    pub fn artifacts(&self) -> impl Iterator<Item = &String> {
        [&self.model_artifact, &self.reward_artifact].into_iter().filter(|key| !key.is_empty())
    }
}

impl Progress {
    pub fn download(file: &str, done: u64, total: u64) -> Self {
        Self { activity: format!("downloading {file}"), done, total, unit: ProgressUnit::Bytes.into() }
    }

    pub fn items(activity: impl Into<String>, done: usize, total: usize) -> Self {
        Self { activity: activity.into(), done: done as u64, total: total as u64, unit: ProgressUnit::Items.into() }
    }
}

impl Battle {
    pub fn has_text(&self) -> bool {
        !self.withheld && !self.erased
    }

    /// Returns the left and the right side. A missing side reads as an empty one.
    pub fn sides(&self) -> [&BattleSide; 2] {
        static ABSENT: LazyLock<BattleSide> = LazyLock::new(BattleSide::default);
        [&self.left, &self.right].map(|side| side.as_ref().unwrap_or(&ABSENT))
    }
}

impl StressLevel {
    /// Describes the level's load, such as `concurrency 8` or `2.5/s`.
    pub fn name(&self) -> String {
        match (self.offered_rate, self.questions) {
            (Some(rate), _) => format!("{}/s", (rate * 1000.0).round() / 1000.0),
            (None, Some(questions)) if self.concurrency == 1 => format!("questions {questions}"),
            (None, Some(questions)) => format!("concurrency {} x {questions} questions", self.concurrency),
            (None, None) => format!("concurrency {}", self.concurrency),
        }
    }

    /// Replies that succeeded with no text.
    pub fn empty_replies(&self) -> u64 {
        let [written, with_text] = [self.output_tokens, self.ttft_ms].map(|values| values.unwrap_or_default().samples);
        written.saturating_sub(with_text)
    }

    /// Whether every request failed, so that there is no point in raising the load.
    pub fn ends_the_run(&self) -> bool {
        self.failed == self.requests
    }
}

impl Distribution {
    /// Lists each percentile as its percent, its value and its confidence interval.
    pub fn percentiles(&self) -> [(u32, f64, Option<Interval>); 4] {
        [
            (50, self.p50, self.p50_interval),
            (90, self.p90, self.p90_interval),
            (95, self.p95, self.p95_interval),
            (99, self.p99, self.p99_interval),
        ]
    }
}
