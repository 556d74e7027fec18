//! Times each phase of a chat on this machine, and compares it with the least time that memory and arithmetic allow.

mod cost;
mod roofline;
mod shapes;
use std::time::Instant;

use anyhow::ensure;
use clap::builder::ArgPredicate;
use futures::future::try_join_all;
use gauntlet_checkpoint::Checkpoint;
use gauntlet_checkpoint::quantization::Profile;
use gauntlet_device::Device;
use gauntlet_engine::{Engine, Event, GenerateRequest, SamplingParams};
use gauntlet_proto::v1::Hardware;
use gauntlet_text::{Passage, PassageTokenizer, Segment};
use rand::RngExt;
use serde::Serialize;

use self::cost::{Cost, Costs};
pub use self::roofline::Roofline;
pub use self::shapes::Shape;
pub use crate::synthetic::Synthetic;

const PROMPT: usize = 1024;
const CANDIDATES: usize = 8;
const REPLY: usize = 64;
/// The tokens that a chat grows by in one turn: a reply, and the user's answer to it.
const NEXT_TURN: usize = 96;
const STREAM: usize = 128;
/// The tokens that the reward model reads: the end of a conversation, and one candidate.
const PASSAGE: [usize; 2] = [256, REPLY];
/// Under load, each client sends this many requests, one after another.
const REQUESTS_EACH: usize = 3;

// `synthetic` refers to the arguments `model` and `reward_model`, which the command must also have.
#[derive(clap::Args)]
pub struct BenchOptions {
    /// Report the median of this many rounds, after one round to warm up
    #[arg(long, default_value_t = 3, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Instead of a model, time random weights of this shape and of a reward model, generated on the GPU
    #[arg(long, value_name = "SHAPE", conflicts_with_all = ["model", "reward_model"])]
    pub synthetic: Option<Shape>,
    /// Also time best-of-8 requests, with their rewards, at each of these concurrencies [default with --synthetic: 16,32,48,64,80]
    #[arg(long, value_name = "N,...", value_delimiter = ',', value_parser = clap::value_parser!(u16).range(1..=1024))]
    #[arg(default_values_if("synthetic", ArgPredicate::IsPresent, ["16", "32", "48", "64", "80"]))]
    concurrency: Vec<u16>,
}

impl BenchOptions {
    /// The most requests that the engine will hold at once.
    pub fn most_requests(&self) -> usize {
        self.concurrency.iter().copied().max().unwrap_or(1).into()
    }
}

/// A running engine to time, with what it was loaded from.
pub struct Subject<'a> {
    pub engine: &'a Engine,
    pub device: &'a Device,
    /// Measure this before the models load, while the device is idle and has room.
    pub roofline: Roofline,
    pub load_seconds: f64,
    pub chat: (&'a Checkpoint, Profile),
    /// The size of the chat model's tokenizer.
    pub vocabulary: u32,
    pub reward: Option<((&'a Checkpoint, Profile), &'a PassageTokenizer)>,
}

#[derive(Serialize)]
pub struct BenchReport {
    #[serde(skip)]
    pub hardware: Hardware,
    #[serde(flatten)]
    pub roofline: Roofline,
    pub load_seconds: f64,
    pub phases: Vec<Phase>,
    pub levels: Vec<Level>,
}

#[derive(Serialize)]
pub struct Level {
    pub concurrency: u16,
    pub requests_per_second: f64,
    pub mean_seconds: f64,
}

#[derive(Serialize)]
pub struct Phase {
    pub name: &'static str,
    pub workload: String,
    pub tokens: usize,
    pub seconds: f64,
    /// The least possible time: to read the weights and the KV cache, or to do the multiply-adds, whichever is longer.
    pub limit_seconds: f64,
    /// `memory`, `arithmetic` or `both`.
    pub limited_by: &'static str,
}

/// `on_round` is called with the number of rounds done and the total.
pub async fn bench(
    subject: &Subject<'_>,
    options: &BenchOptions,
    on_round: impl Fn(usize, usize),
) -> anyhow::Result<BenchReport> {
    let &Subject { engine, device, mut roofline, load_seconds, .. } = subject;
    let &BenchOptions { rounds, ref concurrency, .. } = options;
    let (on_gpu, context) = (matches!(device, Device::Cuda(_)), engine.context());
    ensure!(context >= 2 * STREAM, "bench needs a context of {} tokens, and the model has {context}", 2 * STREAM);
    let prompt = PROMPT.min(context - NEXT_TURN - 1);
    let mut times = Vec::new();
    let (rounds, mut levels) = (usize::from(rounds) + 1, Vec::new());
    for round in 0..rounds {
        on_round(round, rounds + concurrency.len());
        times.push(self::round(subject, prompt).await?);
        roofline.raise(device);
    }
    for &clients in concurrency {
        on_round(rounds + levels.len(), rounds + concurrency.len());
        levels.push(level(subject, prompt, clients).await?);
    }

    let chat = Costs::new(subject.chat, on_gpu);
    let (prefill, candidates) = (chat.prefill(0, prompt), chat.decode(prompt, CANDIDATES, REPLY - 1));
    let mut phases = vec![
        ("prefill", format!("{prompt} tokens"), prompt, prefill),
        ("candidates", format!("{CANDIDATES} x {REPLY} tokens after it"), CANDIDATES * (REPLY - 1), candidates),
        ("next turn", format!("{NEXT_TURN} tokens after {prompt} cached"), NEXT_TURN, chat.prefill(prompt, NEXT_TURN)),
        ("one stream", format!("{STREAM} tokens after {STREAM}"), STREAM - 1, chat.decode(STREAM, 1, STREAM - 1)),
    ];
    if let Some((reward @ (checkpoint, _), _)) = subject.reward {
        let [context, reply] = passage_lengths(checkpoint.architecture().context);
        let cost = Costs::new(reward, on_gpu).classify(context, reply, CANDIDATES);
        phases.push((
            "reward",
            format!("{CANDIDATES} x {} tokens", context + reply),
            CANDIDATES * (context + reply),
            cost,
        ));
    }
    let phase = |(index, (name, workload, tokens, cost)): (usize, (_, _, _, Cost))| {
        let seconds: Vec<f64> = times[1..].iter().map(|round: &Vec<f64>| round[index]).collect();
        let (limit_seconds, limited_by) = cost.least_time(roofline);
        let seconds = gauntlet_stats::percentile(&seconds, 50).unwrap_or_default();
        Phase { name, workload, tokens, seconds, limit_seconds, limited_by }
    };
    let mut phases: Vec<_> = phases.into_iter().enumerate().map(phase).collect();
    let both = Vec::from_iter(times[1..].iter().map(|round| round[0] + round[1]));
    phases.push(Phase {
        name: "best-of-8",
        workload: "prefill and candidates".into(),
        tokens: phases[0].tokens + phases[1].tokens,
        seconds: gauntlet_stats::percentile(&both, 50).unwrap_or_default(),
        limit_seconds: phases[0].limit_seconds + phases[1].limit_seconds,
        limited_by: if phases[0].limited_by == phases[1].limited_by { phases[0].limited_by } else { "both" },
    });
    Ok(BenchReport { hardware: device.hardware(), roofline, load_seconds, phases, levels })
}

fn passage_lengths(context: usize) -> [usize; 2] {
    PASSAGE.map(|tokens| tokens.min(context * tokens / PASSAGE.iter().sum::<usize>()))
}

fn random_tokens(count: usize, vocabulary: u32) -> Vec<u32> {
    (0..count).map(|_| rand::rng().random_range(0..vocabulary)).collect()
}

/// Returns the seconds that each phase took. The tokens are random, so that the prefix cache does not help.
async fn round(subject: &Subject<'_>, prompt: usize) -> anyhow::Result<Vec<f64>> {
    let &Subject { engine, vocabulary, .. } = subject;
    let conversation = random_tokens(prompt + NEXT_TURN, vocabulary);
    let [prefill, candidates] = generate(engine, conversation[..prompt].to_vec(), CANDIDATES, REPLY).await?;
    let [next_turn, _] = generate(engine, conversation, 1, 1).await?;
    let [_, stream] = generate(engine, random_tokens(STREAM, vocabulary), 1, STREAM).await?;
    let mut seconds = vec![prefill, candidates, next_turn, stream];
    seconds.extend(score(subject).await?);
    Ok(seconds)
}

/// Has the reward model score a chat's candidates, and returns the seconds that it took, if there is one.
async fn score(&Subject { engine, reward, .. }: &Subject<'_>) -> anyhow::Result<Option<f64>> {
    let Some((_, tokenizer)) = reward else { return Ok(None) };
    let ([context, reply], vocabulary) = (passage_lengths(tokenizer.max_tokens()), tokenizer.size() as u32);
    let shared = random_tokens(context, vocabulary);
    let passage = |_| Passage {
        tokens: [shared.clone(), random_tokens(reply, vocabulary)].concat(),
        segments: match tokenizer.is_trained() {
            true => [vec![Segment::Message as u32; context], vec![Segment::Reply as u32; reply]].concat(),
            false => vec![0; context + reply],
        },
    };
    let ticket = engine.admit()?;
    engine.classify(&ticket, (0..CANDIDATES).map(passage).collect()).await?;
    Ok(Some(ticket.close().compute.as_secs_f64()))
}

async fn level(subject: &Subject<'_>, prompt: usize, concurrency: u16) -> anyhow::Result<Level> {
    let client = async |_| {
        let start = Instant::now();
        for _ in 0..REQUESTS_EACH {
            generate(subject.engine, random_tokens(prompt, subject.vocabulary), CANDIDATES, REPLY).await?;
            score(subject).await?;
        }
        anyhow::Ok(start.elapsed().as_secs_f64())
    };
    let (start, requests) = (Instant::now(), f64::from(concurrency) * REQUESTS_EACH as f64);
    let mean_seconds = try_join_all((0..concurrency).map(client)).await?.iter().sum::<f64>() / requests;
    Ok(Level { concurrency, requests_per_second: requests / start.elapsed().as_secs_f64(), mean_seconds })
}

/// The seconds to the first token, and from there to the last.
async fn generate(engine: &Engine, prompt: Vec<u32>, candidates: usize, max_tokens: usize) -> anyhow::Result<[f64; 2]> {
    // At this temperature guesses at the next token are rarely right, so every token takes a step, as the limit assumes.
    let sampling = SamplingParams { top_k: 40, temperature: 100.0, ..SamplingParams::default() };
    let request =
        GenerateRequest { prompt, candidates, max_tokens, sampling, ignore_eos: true, ..GenerateRequest::default() };
    let start = Instant::now();
    let mut generation = engine.generate(&engine.admit()?, request)?;
    generation.next().await?;
    let first = start.elapsed();
    while !matches!(generation.next().await?, Event::Done(_)) {}
    Ok([first, start.elapsed() - first].map(|time| time.as_secs_f64()))
}
