//! The flags that make a stress plan.

use std::path::{Path, PathBuf};

use anyhow::ensure;
use gauntlet_proto::v1::{self as api, Budget, Demand, RunKind, StressPlan, TextApi, Workload};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Kind {
    /// A fixed number of clients, each sending its next request when the last has ended (closed loop)
    Sweep,
    /// Requests on a schedule, however slow the server is (open loop)
    Rate,
    /// The highest rate that meets the budget, and what it costs
    Search,
    /// Decide or /v1/systemone requests, with more questions in each at every level
    Questions,
    /// Whether the server serves the model at all
    Probe,
    /// Five requests, one after another
    Check,
    /// Concurrency doubles until mean latency passes the budget
    Profile,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Arrivals {
    Poisson,
    Even,
    Replay,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Api {
    Chat,
    Completions,
}

#[derive(clap::Args)]
pub struct PlanArgs {
    /// The model's name on the server, or a submission's id [default: the only one that it lists]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    #[command(flatten)]
    load: LoadArgs,
    #[command(flatten)]
    budget: BudgetArgs,
    #[command(flatten)]
    workload: WorkloadArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Load")]
struct LoadArgs {
    /// The kind of run [default: rate with --rate or --arrivals, and otherwise sweep]
    #[arg(long)]
    kind: Option<Kind>,
    /// The concurrency levels of a sweep [default: 1,8,32,128,512]. For rate, search and questions, one limit on requests in flight
    #[arg(long, value_delimiter = ',', value_name = "N,...")]
    concurrency: Vec<u32>,
    /// Requests per second, with one level for each value. For a search, the starting rate
    #[arg(long, value_delimiter = ',', value_name = "R,...")]
    rate: Vec<f64>,
    /// How requests are spaced at a rate. A replay follows the workload's timestamps [default: poisson]
    #[arg(long)]
    arrivals: Option<Arrivals>,
    /// Requests per level, over all passes [default: a pass has two for each client, and at least 8]
    #[arg(long, value_name = "N")]
    requests: Option<u32>,
    /// How long each level sends for [default at a rate: 30, or as long as 30 requests take if that is longer]
    #[arg(long, value_name = "SECONDS", conflicts_with = "requests")]
    duration: Option<f64>,
    /// How many times a level of concurrency is measured [default: 3, or as many as --requests fills]
    #[arg(long, value_name = "N")]
    passes: Option<u32>,
    /// Count a request as failed if it takes longer than this [default: 120]
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<f64>,
    /// How many requests of each level to repeat without load, to check that the answers match [default: 4]
    #[arg(long, value_name = "N")]
    rechecks: Option<u32>,
    /// The random seed for arrival times and for each request's own seed
    #[arg(long, default_value = "0")]
    seed: u64,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Budget and capacity")]
struct BudgetArgs {
    /// The most time that a request may take to count as good [default: 3.7]
    #[arg(long, value_name = "SECONDS")]
    latency_budget: Option<f64>,
    /// The most time to the first token for a request to count as good
    #[arg(long, value_name = "SECONDS")]
    ttft_budget: Option<f64>,
    /// The longest gap between tokens for a request to count as good
    #[arg(long, value_name = "SECONDS")]
    gap_budget: Option<f64>,
    /// A level meets the budget if this percentage of its requests are good [default: 95]
    #[arg(long, value_name = "P")]
    percent: Option<f64>,
    /// The requests per second that you need to serve, to estimate the number of replicas
    #[arg(long, value_name = "R")]
    load: Option<f64>,
    /// The server's price per hour, to estimate the cost of a thousand replies
    #[arg(long, value_name = "PRICE")]
    price_per_hour: Option<f64>,
    /// The time between one user's messages, to estimate how many users the server can take
    #[arg(long, value_name = "SECONDS")]
    user_period: Option<f64>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Workload")]
struct WorkloadArgs {
    /// Conversations, prompts or questions: JSON, JSON Lines or CSV, or - for stdin [default: synthetic prompts]
    #[arg(long, value_name = "FILE")]
    workload: Option<PathBuf>,
    /// Skip the file's invalid rows, with a warning
    #[arg(long, requires = "workload")]
    skip_bad_rows: bool,
    /// The length of a synthetic prompt, template included [default: 128; in a profile, 1024]
    #[arg(long, value_name = "N")]
    input_tokens: Option<u32>,
    /// The most tokens in a reply [default: a row's own, or 64]
    #[arg(long, value_name = "N")]
    output_tokens: Option<u32>,
    /// Whether replies ignore end-of-sequence tokens and run to that limit [default: only with synthetic prompts]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    ignore_eos: Option<bool>,
    /// Replay the last N user turns of each conversation, with the server's own replies [default: 1]
    #[arg(long, value_name = "N")]
    turns: Option<u32>,
    /// Ask this many questions, by Decide or /v1/systemone; a level each with --kind questions [default: 1,8,32,128,512]
    #[arg(long, value_delimiter = ',', value_name = "N,...")]
    questions: Vec<u32>,
    /// Begin all synthetic prompts with the same N tokens
    #[arg(long, default_value = "0", value_name = "N")]
    shared_prefix_tokens: u32,
    /// Allow prefix cache hits: send rows unchanged, and the same synthetic prompts in every run
    #[arg(long)]
    allow_cache: bool,
    /// Which API to call [default: completions for single synthetic prompts, if the server has it, and otherwise chat]
    #[arg(long)]
    api: Option<Api>,
    /// Replies to generate for each request: OpenAI's n, or best_of over gRPC
    #[arg(long, value_name = "N")]
    candidates: Option<u32>,
    /// The sampling temperature [default: the server's]
    #[arg(long, value_name = "T")]
    temperature: Option<f64>,
    /// A tokenizer's repo or folder, to make synthetic lengths exact and to count tokens if the server does not
    #[arg(long, value_name = "MODEL")]
    tokenizer: Option<String>,
}

impl PlanArgs {
    pub fn file(&self) -> Option<&Path> {
        self.workload.workload.as_deref()
    }

    pub fn skips_bad_rows(&self) -> bool {
        self.workload.skip_bad_rows
    }

    /// Builds the plan. The caller adds the rows of the workload file.
    pub fn plan(self) -> anyhow::Result<StressPlan> {
        let Self { model, load, budget, workload } = self;
        let replay = load.arrivals == Some(Arrivals::Replay);
        ensure!(!replay || workload.workload.is_some(), "--arrivals replay needs a --workload with timestamps");
        let kind = load.kind.map(|kind| match kind {
            Kind::Sweep => RunKind::Sweep,
            Kind::Rate => RunKind::Rate,
            Kind::Search => RunKind::Search,
            Kind::Questions => RunKind::Questions,
            Kind::Probe => RunKind::Probe,
            Kind::Check => RunKind::Check,
            Kind::Profile => RunKind::Profile,
        });
        let arrivals = load.arrivals.map(|arrivals| match arrivals {
            Arrivals::Poisson => api::Arrivals::Poisson,
            Arrivals::Even => api::Arrivals::Even,
            Arrivals::Replay => api::Arrivals::Replay,
        });
        let text_api = workload.api.map(|api| match api {
            Api::Chat => TextApi::Chat,
            Api::Completions => TextApi::Completions,
        });
        let plan = StressPlan {
            kind: kind.unwrap_or_default().into(),
            concurrency: load.concurrency,
            rates: load.rate,
            arrivals: arrivals.unwrap_or_default().into(),
            requests: load.requests,
            duration_seconds: load.duration,
            passes: load.passes,
            timeout_seconds: load.timeout,
            questions: workload.questions,
            budget: Some(Budget {
                latency_seconds: budget.latency_budget,
                ttft_seconds: budget.ttft_budget,
                gap_seconds: budget.gap_budget,
                percent: budget.percent,
            }),
            demand: Some(Demand {
                load: budget.load,
                price_per_hour: budget.price_per_hour,
                user_period_seconds: budget.user_period,
            }),
            workload: Some(Workload {
                rows: Vec::new(),
                input_tokens: workload.input_tokens,
                output_tokens: workload.output_tokens,
                ignore_eos: workload.ignore_eos,
                turns: workload.turns,
                shared_prefix_tokens: workload.shared_prefix_tokens,
                allow_cache: workload.allow_cache,
                api: text_api.unwrap_or_default().into(),
                candidates: workload.candidates,
                temperature: workload.temperature,
                tokenizer: workload.tokenizer.unwrap_or_default(),
            }),
            seed: load.seed,
            rechecks: load.rechecks,
            model: model.unwrap_or_default(),
        };
        Ok(plan)
    }
}

/// Rewrites a plan's error to begin with the flag's name instead of the field's.
pub fn in_terms_of_flags(message: &str) -> String {
    let Some((field, problem)) = message.split_once(": ").filter(|(field, _)| !field.contains([' ', '['])) else {
        return message.to_owned();
    };
    let flag = match field.trim_start_matches("demand.").trim_end_matches("_seconds") {
        "url" => return format!("URL: {problem}"),
        "rates" => "rate".into(),
        "budget.percent" => "percent".into(),
        other => {
            other.strip_prefix("budget.").map_or_else(|| other.replace('_', "-"), |limit| format!("{limit}-budget"))
        }
    };
    format!("--{flag}: {problem}")
}
