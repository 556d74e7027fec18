//! What it costs to serve a submission, as its latency profile measured it.

use gauntlet_proto::v1::Submission;
use gauntlet_requests::engine::EngineKind;
use gauntlet_stats::percentile;

/// Smaller gains than these are noise: two profiles of one model can differ by nearly as much.
const LEAST_GAIN_IN_THROUGHPUT: f64 = 1.25;
const LEAST_GAIN_IN_LATENCY: f64 = 1.1;
const LEAST_GAIN_IN_SECONDS: f64 = 0.01;

pub fn peak_throughput(submission: &Submission) -> Option<f64> {
    Some(submission.latency_profile.as_ref()?.peak_throughput)
}

pub fn gpus(submission: &Submission) -> u32 {
    submission.spec.as_ref().and_then(|spec| spec.gpus).unwrap_or(1)
}

fn seconds_alone(submission: &Submission) -> Option<f64> {
    Some(submission.latency_profile.as_ref()?.levels.first()?.p50_seconds)
}

/// Returns the settings that decide how much a local model computes for a request.
fn work(submission: &Submission) -> Option<impl PartialEq> {
    let (spec, artifact) = (submission.spec.as_ref()?, submission.artifact.as_ref()?);
    let limits = spec.generation_params.as_ref().map(|it| [it.best_of, it.max_input_tokens, it.max_output_tokens]);
    let thinking = spec.generation_params.as_ref().map(|it| (&it.chat_template_kwargs, it.thinking_token_budget));
    // These do not depend on the artifact's format version, and leave out an adapter, which is free once it is merged.
    let size = (submission.model_info.as_ref()?.parameters, artifact.report.as_ref().map(|it| it.bits_per_weight));
    let engine = (EngineKind::of(spec), gpus(submission));
    Some((size, &artifact.quantization, &spec.reward_model, limits, thinking, engine))
}

/// The figures by which two entrants' costs are compared. A replica on several GPUs is charged for each.
#[derive(Clone, Copy)]
pub struct Cost {
    pub throughput: f64,
    seconds_alone: f64,
}

impl Cost {
    /// Submissions that do the same work all get the medians of their profiles. Otherwise noise would decide which of
    /// them a third is cheaper than, and so which of them is recommended.
    pub fn of_each(submissions: &[&Submission]) -> Vec<Option<Self>> {
        let works = Vec::from_iter(submissions.iter().map(|it| work(it)));
        let cost = |own: usize| {
            let is_alike = |&other: &usize| other == own || works[own].is_some() && works[own] == works[other];
            let median = |figure: fn(&Submission) -> Option<f64>| {
                figure(submissions[own])?;
                let alike = (0..submissions.len()).filter(is_alike).filter_map(|other| figure(submissions[other]));
                percentile(&Vec::from_iter(alike), 50)
            };
            let gpus = f64::from(gpus(submissions[own]));
            Some(Self { throughput: median(peak_throughput)? / gpus, seconds_alone: median(seconds_alone)? * gpus })
        };
        (0..submissions.len()).map(cost).collect()
    }

    /// Whether this is lower by more than noise.
    pub fn is_below(self, other: Self) -> bool {
        let own = self.seconds_alone;
        self.throughput >= LEAST_GAIN_IN_THROUGHPUT * other.throughput
            && other.seconds_alone >= (LEAST_GAIN_IN_LATENCY * own).max(own + LEAST_GAIN_IN_SECONDS)
    }
}

/// Describes the cost in one sentence, for the verdict's reason.
pub fn describe(submission: &Submission) -> String {
    let id = &submission.id;
    let Some((throughput, seconds)) = peak_throughput(submission).zip(seconds_alone(submission)) else {
        return format!("What {id} costs to serve has not been measured.");
    };
    let figures = format!("up to {throughput:.2} full-length requests a second, and one alone in {seconds:.2} s");
    let Some(artifact) = &submission.artifact else { return format!("The endpoint of {id} serves {figures}.") };
    let machine = submission.hardware.as_ref().map(|hardware| match hardware.gpu_count {
        0 if hardware.threads == 1 => format!(" on one thread of {}", hardware.device),
        0 => format!(" on {} threads of {}", hardware.threads, hardware.device),
        count => format!(" on {count} × {}", hardware.gpu_name),
    });
    let megabytes = artifact.size_bytes.div_ceil(1_000_000);
    format!("One replica of {id}{} holds {megabytes} MB of weights, and serves {figures}.", machine.unwrap_or_default())
}
