//! A plan's defaults and limits.

use gauntlet_proto::v1::workload_row::Input;
use gauntlet_proto::v1::{Arrivals, RunKind, StressPlan, TextApi, Workload};
use gauntlet_requests::{Invalid, MAX_CANDIDATES, conversations, in_range};
use prost::Message;

use crate::target::{Address, DEFAULT_OUTPUT_TOKENS};
use crate::workload::{MIN_INPUT_TOKENS, WORDS_IN_A_QUESTION};

const MAX_CONCURRENCY: u32 = 10_000;
/// Bounds the tester's memory. It allows 512 prompts of 128k tokens.
const MAX_TOKENS_IN_FLIGHT: usize = 1 << 26;
const BYTES_PER_TOKEN: usize = 4;
pub const MAX_RATE: f64 = 100_000.0;
const DEFAULT_LEVELS: [u32; 5] = [1, 8, 32, 128, 512];
pub const CHECK_REQUESTS: u64 = 5;
pub const PROFILE_MAX_CONCURRENCY: u32 = 64;
pub const MAX_LEVELS: usize = 64;
const MAX_TOKENS: u32 = 1 << 20;
const DAY: f64 = 86_400.0;

/// Like [`resolve`], but first takes the workload's API from the URL, if its path names one. For
/// `/v1/systemone`, a synthetic request has one question by default.
pub fn resolve_for(address: &Address, mut plan: StressPlan) -> Result<StressPlan, Invalid> {
    let workload = plan.workload.get_or_insert_default();
    match (workload.api(), address.api) {
        (TextApi::Unspecified, named) => workload.set_api(named),
        (asked, named) if named == TextApi::Unspecified || named == asked => {}
        (asked, named) => return Err(Invalid(format!("api: is {asked:?}, but the URL's path is that of {named:?}"))),
    }
    let questions = workload.rows.iter().filter_map(|row| match &row.input {
        Some(Input::Decide(decide)) => Some(decide),
        _ => None,
    });
    let for_reward_model = questions.clone().any(|decide| decide.use_reward_model);
    refuse_if(for_reward_model && !address.is_grpc(), "url: use_reward_model is only in Decide, which needs grpc://")?;
    if address.takes_only_questions {
        refuse_if(
            questions.count() < workload.rows.len(),
            "url: it takes only questions, and the workload has other rows",
        )?;
        if workload.rows.is_empty() && plan.questions.is_empty() && plan.kind() != RunKind::Questions {
            plan.questions = vec![1];
        }
    }
    resolve(plan)
}

/// Validates the plan and fills in its defaults. Defaults that depend on the level or the server stay absent.
pub fn resolve(mut plan: StressPlan) -> Result<StressPlan, Invalid> {
    if plan.kind() == RunKind::Unspecified {
        let scheduled = !plan.rates.is_empty() || plan.arrivals() != Arrivals::Unspecified;
        plan.set_kind(if scheduled { RunKind::Rate } else { RunKind::Sweep });
    }
    check_use(&plan)?;
    check_ranges(&plan)?;

    let kind = plan.kind();
    match kind {
        RunKind::Sweep if plan.concurrency.is_empty() => plan.concurrency = DEFAULT_LEVELS.into(),
        RunKind::Questions if plan.questions.is_empty() => plan.questions = DEFAULT_LEVELS.into(),
        RunKind::Rate | RunKind::Search if plan.arrivals() == Arrivals::Unspecified => {
            plan.set_arrivals(Arrivals::Poisson)
        }
        _ => {}
    }
    plan.timeout_seconds.get_or_insert(120.0);
    plan.rechecks.get_or_insert(if matches!(kind, RunKind::Check | RunKind::Profile) { 0 } else { 4 });
    let budget = plan.budget.get_or_insert_default();
    budget.latency_seconds.get_or_insert(gauntlet_requests::DEFAULT_LATENCY_BUDGET_SECONDS);
    budget.percent.get_or_insert(95.0);

    let mut workload = plan.workload.take().unwrap_or_default();
    resolve_workload(&mut workload, &plan)?;
    let most = most_in_flight(&workload, plan.questions.iter().copied().max());
    each("concurrency: with prompts of this length", plan.concurrency.iter().copied(), 1..=most)?;
    Ok(StressPlan { workload: Some(workload), ..plan })
}

pub fn most_in_flight(workload: &Workload, questions: Option<u32>) -> u32 {
    let rows = workload.rows.iter().map(Message::encoded_len).sum::<usize>() / workload.rows.len().max(1);
    let synthetic = workload.input_tokens() as usize * workload.turns() as usize;
    let tokens = rows / BYTES_PER_TOKEN + synthetic + questions.unwrap_or(0) as usize * WORDS_IN_A_QUESTION;
    (MAX_TOKENS_IN_FLIGHT / tokens.max(1)).clamp(1, MAX_CONCURRENCY as usize) as u32
}

fn refuse_if(wrong: bool, message: impl Into<String>) -> Result<(), Invalid> {
    if wrong { Err(Invalid(message.into())) } else { Ok(()) }
}

fn check_use(plan: &StressPlan) -> Result<(), Invalid> {
    use RunKind::{Check, Profile, Questions, Rate, Search, Sweep};
    let kind = plan.kind();
    let demand = plan.demand.unwrap_or_default();
    let uses: [(&str, bool, &[RunKind]); 9] = [
        ("concurrency", !plan.concurrency.is_empty(), &[Sweep, Rate, Search, Questions]),
        ("rates", !plan.rates.is_empty(), &[Rate, Search]),
        ("arrivals", plan.arrivals() != Arrivals::Unspecified, &[Rate, Search]),
        ("demand.load", demand.load.is_some(), &[Rate, Search]),
        ("demand.price_per_hour", demand.price_per_hour.is_some(), &[Rate, Search]),
        ("demand.user_period_seconds", demand.user_period_seconds.is_some(), &[Rate, Search]),
        ("passes", plan.passes.is_some(), &[Sweep, Questions, Profile]),
        ("requests", plan.requests.is_some(), &[Sweep, Rate, Search, Questions, Profile, Check]),
        ("duration_seconds", plan.duration_seconds.is_some(), &[Sweep, Rate, Search, Questions, Profile]),
    ];
    for (field, given, kinds) in uses {
        refuse_if(given && !kinds.contains(&kind), format!("{field}: a run of the kind {kind} does not use it"))?;
    }
    for (field, count, has_levels) in [
        ("concurrency", plan.concurrency.len(), kind == Sweep),
        ("rates", plan.rates.len(), kind == Rate),
        ("questions", plan.questions.len(), kind == Questions),
    ] {
        refuse_if(count > 1 && !has_levels, format!("{field}: a run of the kind {kind} takes one, not {count}"))?;
        in_range(&format!("{field}: number of levels"), count, 0..=MAX_LEVELS)?;
    }
    refuse_if(
        kind == Rate && plan.rates.is_empty() && plan.arrivals() != Arrivals::Replay,
        "rates: give at least one, or replay a workload's timestamps",
    )?;
    refuse_if(
        plan.requests.is_some() && plan.duration_seconds.is_some(),
        "requests: cannot be given together with duration_seconds",
    )
}

fn each<T>(field: &str, values: impl IntoIterator<Item = T>, range: std::ops::RangeInclusive<T>) -> Result<(), Invalid>
where
    T: Copy + PartialOrd + std::fmt::Display,
{
    values.into_iter().try_for_each(|value| in_range(field, value, range.clone()).map(drop))
}

fn check_ranges(plan: &StressPlan) -> Result<(), Invalid> {
    let (budget, demand) = (plan.budget.unwrap_or_default(), plan.demand.unwrap_or_default());
    each("concurrency", plan.concurrency.iter().copied(), 1..=MAX_CONCURRENCY)?;
    each("rates", plan.rates.iter().copied(), 0.001..=MAX_RATE)?;
    each("questions", plan.questions.iter().copied(), 1..=2048)?;
    each("requests", plan.requests, 1..=1_000_000_000)?;
    each("passes", plan.passes, 1..=plan.requests.unwrap_or(100).min(100))?;
    each("rechecks", plan.rechecks, 0..=1000)?;
    each("duration_seconds", plan.duration_seconds, 0.001..=7.0 * DAY)?;
    each("timeout_seconds", plan.timeout_seconds, 0.001..=DAY)?;
    each("budget.latency_seconds", budget.latency_seconds, 0.001..=3600.0)?;
    each("budget.ttft_seconds", budget.ttft_seconds, 0.001..=3600.0)?;
    each("budget.gap_seconds", budget.gap_seconds, 0.001..=3600.0)?;
    each("budget.percent", budget.percent, 50.0..=100.0)?;
    each("demand.load", demand.load, 0.001..=1e9)?;
    each("demand.price_per_hour", demand.price_per_hour, 0.0..=1e9)?;
    each("demand.user_period_seconds", demand.user_period_seconds, 0.001..=DAY)
}

fn resolve_workload(workload: &mut Workload, plan: &StressPlan) -> Result<(), Invalid> {
    let synthetic = workload.rows.is_empty();
    if synthetic {
        let usual = match plan.kind() {
            RunKind::Profile => 1024,
            RunKind::Probe => 16,
            _ => 128,
        };
        let input_tokens = *workload.input_tokens.get_or_insert(usual);
        in_range("input_tokens", input_tokens, MIN_INPUT_TOKENS..=MAX_TOKENS)?;
        in_range("shared_prefix_tokens", workload.shared_prefix_tokens, 0..=input_tokens - MIN_INPUT_TOKENS)?;
        workload.output_tokens.get_or_insert(DEFAULT_OUTPUT_TOKENS);
    } else {
        refuse_if(workload.input_tokens.is_some(), "input_tokens: applies only to synthetic prompts")?;
        refuse_if(workload.shared_prefix_tokens > 0, "shared_prefix_tokens: applies only to synthetic prompts")?;
    }
    // A server that refuses `ignore_eos` may still serve the model.
    workload.ignore_eos.get_or_insert(synthetic && plan.kind() != RunKind::Probe);
    in_range("turns", *workload.turns.get_or_insert(1), 1..=100)?;
    each("output_tokens", workload.output_tokens, 1..=MAX_TOKENS)?;
    each("candidates", workload.candidates, 1..=MAX_CANDIDATES as u32)?;
    each("temperature", workload.temperature, 0.0..=100.0)?;

    let replay = plan.arrivals() == Arrivals::Replay;
    for (index, row) in workload.rows.iter_mut().enumerate() {
        let check = |row: &mut _| {
            check_row(row)?;
            refuse_if(replay && row.timestamp_seconds.is_none(), "timestamp: a replay needs one in every row")?;
            let is_decide = matches!(row.input, Some(Input::Decide(_)));
            refuse_if(!plan.questions.is_empty() && !is_decide, "questions: applies only to Decide requests")
        };
        check(row).map_err(|Invalid(problem)| Invalid(format!("rows[{index}]: {problem}")))?;
    }
    if replay {
        workload.rows.sort_by(|a, b| a.timestamp_seconds().total_cmp(&b.timestamp_seconds()));
        let ends = workload.rows.first().zip(workload.rows.last());
        let span = ends.map_or(0.0, |(first, last)| last.timestamp_seconds() - first.timestamp_seconds());
        refuse_if(span < 1e-6, "arrivals: a replay needs a workload whose rows have different timestamps")?;
        refuse_if(workload.turns() > 1, "turns: a replay sends each row once, at its timestamp")?;
    }
    let has_chats = workload.rows.iter().any(|row| matches!(row.input, Some(Input::Chat(_))));
    refuse_if(
        workload.api() == TextApi::Completions && (has_chats || workload.turns() > 1),
        "api: conversations need chat, not completions",
    )
}

/// Validates a row. In a chat, it also drops the turns after the user's last, and fills in the bot's name.
pub fn check_row(row: &mut gauntlet_proto::v1::WorkloadRow) -> Result<(), Invalid> {
    each("max_tokens", row.max_tokens, 1..=MAX_TOKENS)?;
    each("timestamp", row.timestamp_seconds, 0.0..=1e11)?;
    match &mut row.input {
        None => Err(Invalid("needs a chat, a prompt or a decide".into())),
        Some(Input::Prompt(prompt)) => refuse_if(prompt.trim().is_empty(), "prompt: it is empty"),
        Some(Input::Decide(decide)) => refuse_if(decide.questions.is_empty(), "questions: there are none"),
        Some(Input::Chat(chat)) => {
            chat.bot_name = conversations::from_request(chat.clone())?.bot_name;
            let last = chat.chat_history.iter().rposition(|turn| turn.sender != chat.bot_name);
            chat.chat_history.truncate(last.map_or(0, |last| last + 1));
            refuse_if(last.is_none(), "the conversation has no turn of the user's")
        }
    }
}

/// Returns the number of requests in each pass. If the plan gives a total, it is split into multiples of `clients`
/// where possible.
pub fn passes(plan: &StressPlan, clients: u32) -> Vec<u64> {
    let clients = u64::from(clients);
    let (usual_passes, usual_least) = match plan.kind() {
        RunKind::Check => (1, CHECK_REQUESTS),
        RunKind::Profile => (1, 4),
        RunKind::Questions => (3, 3),
        _ => (3, 8),
    };
    let (passes, requests) = (plan.passes.map(u64::from), plan.requests.map(u64::from));
    let Some(requests) = requests else {
        return vec![usual_least.max(2 * clients); passes.unwrap_or(usual_passes) as usize];
    };
    let passes = passes.unwrap_or((requests / clients).clamp(1, usual_passes));
    let wave = if requests >= passes * clients { clients } else { 1 };
    let sent_after = |pass| if pass == passes { requests } else { requests / wave * pass / passes * wave };
    (0..passes).map(|pass| sent_after(pass + 1) - sent_after(pass)).collect()
}
