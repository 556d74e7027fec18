//! From what was measured to each engine's figures, and whether the race counts.

use gauntlet_proto::v1::{Race, RaceResult, Thresholds};
use gauntlet_stats::race::{self, Run, Score};
use gauntlet_stats::{mean, percentile};

use super::engine::{Lap, Logprobs};
use crate::machine::QUIET_SHARE;

pub struct Runner {
    pub id: String,
    /// Each with the place of the baseline's lap before it.
    pub laps: Vec<(usize, Lap)>,
    pub failure: Option<String>,
}

impl Runner {
    pub fn new(id: String) -> Self {
        Self { id, laps: Vec::new(), failure: None }
    }
}

fn run(lap: &Lap) -> Run<'_> {
    lap.replies.iter().map(|reply| reply.token_seconds.as_slice()).collect()
}

/// `laps` are those of one engine, and `neighbours` the places of the baseline's around each.
fn figures(laps: &[(&Lap, [usize; 2])], baseline: &[Lap], logprobs: &Logprobs) -> RaceResult {
    let against = |(lap, [before, after]): &(&Lap, [usize; 2])| {
        race::speed_ups(&run(&baseline[*before]), &run(lap), &run(&baseline[*after]))
    };
    let score = Score::of(&Vec::from_iter(laps.iter().map(against)));
    let replies = || laps.iter().flat_map(|(lap, _)| &lap.replies);
    let p99_ms = |seconds: Vec<f64>| percentile(&seconds, 99).map(|seconds| seconds * 1000.0);
    let written = laps.iter().flat_map(|(lap, _)| lap.replies.iter().enumerate());
    let logprobs = Vec::from_iter(
        written.filter_map(|(place, reply)| logprobs.get(&(place, reply.text.clone()))).flatten().copied(),
    );
    let tokens = |lap: &Lap| lap.replies.iter().map(|reply| reply.token_seconds.len() as f64).sum::<f64>();
    let mean_tokens = mean(&Vec::from_iter(laps.iter().map(|(lap, _)| tokens(lap))));
    RaceResult {
        score: score.map(|score| score.value),
        lower: score.map(|score| score.lower),
        upper: score.map(|score| score.upper),
        p99_first_token_ms: p99_ms(replies().filter_map(|reply| reply.piece_seconds.first().copied()).collect()),
        p99_gap_ms: p99_ms(
            replies().flat_map(|reply| reply.piece_seconds.windows(2)).map(|pair| pair[1] - pair[0]).collect(),
        ),
        mean_logprob: mean(&logprobs),
        rare_logprob: race::rare(&logprobs),
        distinct_share: race::distinct_share(replies().map(|reply| reply.text.as_str())),
        token_share: mean_tokens.map(|own| own / tokens(&baseline[0]).max(1.0)),
        ..RaceResult::default()
    }
}

fn broken_ceiling(result: &RaceResult, limits: &Thresholds) -> Option<String> {
    let ceilings = [
        ("time to first token", result.p99_first_token_ms, limits.p99_first_token_ms()),
        ("gap between tokens", result.p99_gap_ms, limits.p99_gap_ms()),
    ];
    ceilings.into_iter().find_map(|(name, found, ceiling)| {
        found
            .filter(|&found| found > ceiling)
            .map(|found| format!("its p99 {name} is {found:.0} ms, over the ceiling of {ceiling} ms"))
    })
}

fn wrong_output(result: &RaceResult, baseline: &RaceResult, limits: &Thresholds) -> Option<String> {
    let floors = [
        ("share of distinct n-grams", result.distinct_share, limits.min_distinct_share()),
        ("mean log-probability", result.mean_logprob, limits.min_mean_logprob()),
        ("0.001 quantile of log-probability", result.rare_logprob, limits.min_rare_logprob()),
    ];
    let low = floors.into_iter().find_map(|(name, found, floor)| {
        found.filter(|&found| found < floor).map(|found| format!("its output's {name} is {found:.2}, below {floor}"))
    });
    let (Some(own), Some(expected)) = (result.mean_logprob, baseline.mean_logprob) else {
        return Some("it wrote nothing".into());
    };
    let (distance, limit) = ((own - expected).abs(), limits.max_logprob_distance());
    low.or((distance > limit).then(|| {
        format!("its output's mean log-probability is {own:.2}, more than {limit} from the baseline's {expected:.2}")
    }))
}

pub fn judge(limits: &Thresholds, laps: &[Lap], runners: &[Runner], logprobs: &Logprobs, expects_quiet: bool) -> Race {
    // Each of the baseline's laps stands between its neighbours, as an entry's does. One at an end has only one.
    let last = laps.len() - 1;
    let around =
        |place: usize| [place.abs_diff(1).min(last), if place < last { place + 1 } else { place.saturating_sub(1) }];
    let own = Vec::from_iter(laps.iter().enumerate().map(|(place, lap)| (lap, around(place))));
    let alternate = Vec::from_iter(own.iter().copied().skip(1).step_by(2));
    let drift = figures(&alternate, laps, logprobs);
    let baseline =
        RaceResult { score: drift.score, lower: drift.lower, upper: drift.upper, ..figures(&own, laps, logprobs) };

    let mut void = broken_ceiling(&baseline, limits)
        .or_else(|| wrong_output(&baseline, &baseline, limits))
        .map(|cause| format!("the baseline breaks a rule itself: {cause}"));
    if let Some(drift) = baseline.score.filter(|drift| drift.abs() > limits.max_baseline_drift()) {
        void = Some(format!("the baseline scored {drift:+.3} against itself, beyond {}", limits.max_baseline_drift()));
    }
    let busiest = |laps: &mut dyn Iterator<Item = &Lap>| laps.map(|lap| lap.other_processor_share).fold(0.0, f64::max);
    let mut result_of = |runner: &Runner| {
        if let Some(failure) = &runner.failure {
            return RaceResult { entry_id: runner.id.clone(), disqualified: failure.clone(), ..RaceResult::default() };
        }
        let result = figures(
            &Vec::from_iter(runner.laps.iter().map(|(before, lap)| (lap, [*before, before + 1]))),
            laps,
            logprobs,
        );
        let (wrong, slow) = (wrong_output(&result, &baseline, limits), broken_ceiling(&result, limits));
        if expects_quiet
            && wrong.is_none()
            && slow.is_some()
            && busiest(&mut runner.laps.iter().map(|(_, lap)| lap)) > QUIET_SHARE
        {
            void = Some(format!("{} broke a ceiling while other work shared the machine", runner.id));
        }
        RaceResult { entry_id: runner.id.clone(), disqualified: wrong.or(slow).unwrap_or_default(), ..result }
    };
    let results = runners.iter().map(&mut result_of).collect();
    let other_processor_share =
        busiest(&mut runners.iter().flat_map(|runner| &runner.laps).map(|(_, lap)| lap).chain(laps));
    Race {
        results,
        baseline: Some(baseline),
        void: void.unwrap_or_default(),
        other_processor_share,
        machine: String::new(),
    }
}
