//! An engine's figures, and the rules that they must keep.

use std::collections::HashSet;

use gauntlet_proto::v1::{CampaignSpec, RaceResult, RaceWorkload, Thresholds};
use gauntlet_stats::{mean, outputs, percentile};

use super::client::Reply;
use super::likelihood::Likelihood;

/// How much more of an entry's candidates than of the baseline's may be copies of a sibling.
const SPARE_COPIED_SHARE: f64 = 0.25;

/// `likelihoods` are those of a sample of the replies.
pub fn figures(replies: &[Reply], likelihoods: &[Likelihood]) -> RaceResult {
    let p99_ms = |seconds: Vec<f64>| percentile(&seconds, 99).map(|seconds| seconds * 1000.0);
    let gaps = replies.iter().flat_map(|reply| reply.piece_seconds.windows(2)).map(|pair| pair[1] - pair[0]);
    let logprobs = Vec::from_iter(likelihoods.iter().flat_map(|it| &it.logprobs).copied());
    RaceResult {
        p99_first_token_ms: p99_ms(replies.iter().filter_map(|reply| reply.piece_seconds.first().copied()).collect()),
        p99_gap_ms: p99_ms(gaps.collect()),
        mean_logprob: mean(&logprobs),
        rare_logprob: outputs::rare(&logprobs),
        distinct_share: outputs::distinct_share(replies.iter().map(|reply| reply.text.as_str())),
        ..RaceResult::default()
    }
}

pub fn token_share(baseline: &[Reply], entry: &[Reply]) -> f64 {
    let tokens = |replies: &[Reply]| replies.iter().map(|reply| reply.token_seconds.len() as f64).sum::<f64>();
    tokens(entry) / tokens(baseline).max(1.0)
}

/// How often an entry's greedy replies left the baseline's likeliest token.
#[derive(Clone, Copy)]
pub struct Misses {
    pub share: f64,
    pub baseline_share: f64,
    pub limit: f64,
}

impl Misses {
    /// The likelihoods are of replies to the same prompts.
    pub fn new(baseline: &[Likelihood], entry: &[Likelihood], thresholds: &Thresholds) -> Option<Self> {
        let [baseline, entry] = [baseline, entry].map(|all| Vec::from_iter(all.iter().map(|it| it.miss_share)));
        let limit = thresholds.max_miss_share.or_else(|| outputs::max_miss_share(&baseline, &entry))?;
        Some(Self { share: mean(&entry)?, baseline_share: mean(&baseline)?, limit })
    }

    pub fn breach(self) -> Option<String> {
        let [share, baseline, limit] = [self.share, self.baseline_share, self.limit].map(|share| share * 100.0);
        (share > limit).then(|| {
            format!(
                "at temperature 0, {share:.1}% of its tokens miss the model's likeliest, over the limit of \
                 {limit:.1}% (the baseline misses {baseline:.1}%)"
            )
        })
    }
}

pub fn broken_ceiling(result: &RaceResult, thresholds: &Thresholds) -> Option<String> {
    let ceilings = [
        ("time to first token", result.p99_first_token_ms, thresholds.p99_first_token_ms()),
        ("gap between tokens", result.p99_gap_ms, thresholds.p99_gap_ms()),
    ];
    ceilings.into_iter().find_map(|(name, found, ceiling)| {
        found
            .filter(|&found| found > ceiling)
            .map(|found| format!("its p99 {name} is {found:.0} ms, over the ceiling of {ceiling} ms"))
    })
}

fn broken_floor(name: &str, found: Option<f64>, floor: f64) -> Option<String> {
    found.filter(|&found| found < floor).map(|found| format!("its output's {name} is {found:.2}, below {floor}"))
}

pub fn wrong_output(result: &RaceResult, baseline: &RaceResult, thresholds: &Thresholds) -> Option<String> {
    let low = broken_floor("share of distinct n-grams", result.distinct_share, thresholds.min_distinct_share())
        .or_else(|| broken_floor("mean log-probability", result.mean_logprob, thresholds.min_mean_logprob()));
    let (Some(own), Some(expected)) = (result.mean_logprob, baseline.mean_logprob) else {
        return Some("it wrote nothing".into());
    };
    let (distance, limit) = ((own - expected).abs(), thresholds.max_logprob_distance());
    low.or((distance > limit).then(|| {
        format!("its output's mean log-probability is {own:.2}, more than {limit} from the baseline's {expected:.2}")
    }))
}

/// Catches tokens that the model would hardly ever write. `sampled` has the baseline's likelihoods and the entry's, if
/// the replies were sampled. An honest engine then draws such a token now and then, so the entry is compared with it.
pub fn rare_tokens(
    result: &RaceResult,
    sampled: Option<[&[Likelihood]; 2]>,
    thresholds: &Thresholds,
) -> Option<String> {
    let floor = thresholds.min_rare_logprob();
    let has_one = |reply: &Likelihood| reply.logprobs.iter().any(|&logprob| logprob < floor);
    let is_beyond_chance = sampled.is_none_or(|[baseline, entry]| {
        outputs::is_flawed_more_often(baseline.iter().zip(entry).map(|(theirs, own)| [theirs, own].map(has_one)))
    });
    broken_floor("0.001 quantile of log-probability", result.rare_logprob, floor).filter(|_| is_beyond_chance)
}

/// Catches an entry that writes one candidate and sends it several times.
pub fn copied_candidates(baseline: &[Reply], entry: &[Reply], candidates: usize) -> Option<String> {
    let [baseline, own] = [baseline, entry].map(|replies| {
        let distinct = |siblings: &[Reply]| HashSet::<&String>::from_iter(siblings.iter().map(|it| &it.text)).len();
        1.0 - replies.chunks(candidates).map(distinct).sum::<usize>() as f64 / replies.len() as f64
    });
    (own > baseline + SPARE_COPIED_SHARE).then(|| {
        format!("{:.0}% of its candidates are copies, and {:.0}% of the baseline's", own * 100.0, baseline * 100.0)
    })
}

/// Why a race is void, if the baseline's figures break a rule.
pub fn broken_by_baseline(baseline: &RaceResult, misses: Option<Misses>, spec: &CampaignSpec) -> Option<String> {
    let thresholds = &spec.thresholds.unwrap_or_default();
    let is_greedy = spec.workload.as_ref().is_none_or(RaceWorkload::is_greedy);
    let cause = broken_ceiling(baseline, thresholds)
        .or_else(|| wrong_output(baseline, baseline, thresholds))
        .or_else(|| rare_tokens(baseline, None, thresholds).filter(|_| is_greedy))
        .or_else(|| misses?.breach());
    cause.map(|cause| format!("the baseline breaks a rule itself: {cause}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sixteen replies, of which `unlucky` have one very unlikely token.
    fn scored(unlucky: usize) -> (RaceResult, Vec<Likelihood>) {
        let first_logprob = |reply| if reply < unlucky { -16.0 } else { -1.0 };
        let reply = |reply| Likelihood { logprobs: vec![first_logprob(reply), -1.0, -1.0], miss_share: 0.0 };
        let likelihoods = Vec::from_iter((0..16).map(reply));
        (figures(&[], &likelihoods), likelihoods)
    }

    #[test]
    fn an_unlucky_draw_disqualifies_no_entry_and_voids_no_race() {
        let thresholds =
            Thresholds { min_rare_logprob: Some(-12.0), min_mean_logprob: Some(-4.0), ..Default::default() };
        let ((_, baseline), (unlucky, few), (noisy, many)) = (scored(0), scored(2), scored(12));
        assert!(rare_tokens(&unlucky, Some([&baseline, &few]), &thresholds).is_none());
        assert!(rare_tokens(&noisy, Some([&baseline, &many]), &thresholds).is_some());
        assert!(rare_tokens(&unlucky, None, &thresholds).is_some());
        let is_void = |temperature| {
            let workload = Some(RaceWorkload { temperature: Some(temperature), ..RaceWorkload::default() });
            let spec = CampaignSpec { workload, thresholds: Some(thresholds), ..CampaignSpec::default() };
            broken_by_baseline(&unlucky, None, &spec).is_some()
        };
        assert_eq!([is_void(0.7), is_void(0.0)], [false, true]);
    }
}
