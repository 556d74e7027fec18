//! The rule that gives a verdict. An entrant is identified by its index in `Contest::entrants`.
//!
//! Of the entrants that may be shipped, and that no other such entrant beats, the cheapest is recommended. A baseline
//! stays unless a candidate is better, or equal and cheaper.

use gauntlet_proto::v1::*;
use gauntlet_stats::{Evidence, Finding, PairedTest, Record};

use super::cost::Cost;
use crate::head_to_head::{PairResult, ReplyCounts};

/// A model that fails or gives an empty reply more often than this is not fit to ship, however good or cheap it is.
const MOST_UNANSWERED: f64 = 0.1;

pub struct Entrant {
    pub submission: Submission,
    pub ineligible: Option<String>,
    pub replies: ReplyCounts,
    /// Its result against each entrant, by index.
    pub pair_results: Vec<PairResult>,
}

impl Entrant {
    pub fn id(&self) -> &str {
        &self.submission.id
    }

    /// Averages over only the opponents that it has met.
    fn mean_win_rate(&self) -> Option<f64> {
        let rates = Vec::from_iter(
            self.pair_results.iter().filter(|it| it.record.battles() > 0).map(|it| it.evidence().win_rate()),
        );
        gauntlet_stats::mean(&rates)
    }
}

pub struct Contest {
    pub entrants: Vec<Entrant>,
    pub baseline: Option<usize>,
    pub margin: f64,
    pub by_people: bool,
    costs: Vec<Option<Cost>>,
}

impl Contest {
    pub fn new(entrants: Vec<Entrant>, baseline: Option<usize>, margin: f64, by_people: bool) -> Self {
        let costs = Cost::of_each(&Vec::from_iter(entrants.iter().map(|entrant| &entrant.submission)));
        Self { entrants, baseline, margin, by_people, costs }
    }

    /// Returns the entrants by mean win rate, best first. Those with no battles come last.
    pub fn order(&self) -> Vec<usize> {
        let rates = Vec::from_iter(self.entrants.iter().map(|entrant| entrant.mean_win_rate().unwrap_or(-1.0)));
        let mut order = Vec::from_iter(0..self.entrants.len());
        order.sort_by(|&a, &b| rates[b].total_cmp(&rates[a]));
        order
    }

    /// Pairs each candidate with the baseline. Without a baseline, pairs each entrant with every one that did better.
    pub fn shown_pairs(&self) -> Vec<[usize; 2]> {
        let order = self.order();
        match self.baseline {
            Some(baseline) => order.into_iter().filter(|&own| own != baseline).map(|own| [own, baseline]).collect(),
            None => all_pairs(&order),
        }
    }

    /// Whether more battles between these two cannot change the verdict, because one of them is already out of the
    /// running. A comparison with the baseline always matters.
    pub fn is_moot(&self, pair: [usize; 2], behind: &[usize]) -> bool {
        !pair.iter().any(|&it| Some(it) == self.baseline) && pair.iter().any(|it| behind.contains(it))
    }

    /// Returns the entrants that are shown to be worse than a finalist which no other has beaten.
    pub fn clearly_behind(&self) -> Vec<usize> {
        let (finalists, is_worse) = (self.finalists(), |own, other| self.finding([own, other]) == Finding::Worse);
        let is_unbeaten = |own: &&usize| !finalists.iter().any(|&other| is_worse(**own, other));
        let leaders = Vec::from_iter(finalists.iter().filter(is_unbeaten));
        (0..self.entrants.len()).filter(|&own| leaders.iter().any(|&&leader| is_worse(own, leader))).collect()
    }

    /// Returns the pairs that the verdict may depend on, each with the size of its test's family.
    pub fn deciding_pairs(&self) -> Vec<([usize; 2], usize)> {
        let mut pairs = self.shown_pairs();
        if let Some(baseline) = self.baseline {
            pairs.extend(all_pairs(&self.finalists()).into_iter().filter(|pair| !pair.contains(&baseline)));
        }
        pairs.into_iter().map(|pair| (pair, self.test(pair).family)).collect()
    }

    /// The comparisons with the baseline are one family of tests, and those among the candidates are another.
    fn test(&self, pair: [usize; 2]) -> PairedTest {
        let has_run = |entrant: &&Entrant| entrant.submission.status() != SubmissionStatus::Failed;
        let rivals = self.entrants.iter().filter(has_run).count().saturating_sub(self.baseline.iter().len());
        match self.baseline {
            Some(baseline) if pair.contains(&baseline) => PairedTest { family: rivals, margin: self.margin },
            _ => PairedTest::of_all_pairs(rivals, self.margin),
        }
    }

    pub fn record(&self, [own, other]: [usize; 2]) -> Record {
        self.entrants[own].pair_results[other].record
    }

    fn evidence(&self, [own, other]: [usize; 2]) -> Evidence {
        self.entrants[own].pair_results[other].evidence()
    }

    pub fn finding(&self, pair: [usize; 2]) -> Finding {
        match self.test(pair).finding(self.evidence(pair)) {
            Finding::Equal if self.is_judged_by_position(pair) => Finding::Undecided,
            finding => finding,
        }
    }

    /// Whether the judge went by position in most of the pair's battles. Such a judge ties any two models, so its ties
    /// do not show that these two are equal.
    pub fn is_judged_by_position(&self, [own, other]: [usize; 2]) -> bool {
        let PairResult { record, position_biased, .. } = self.entrants[own].pair_results[other];
        2 * position_biased > record.battles()
    }

    pub fn comparison(&self, pair @ [own, other]: [usize; 2]) -> PairedComparison {
        let (PairResult { record, identical, .. }, test) = (self.entrants[own].pair_results[other], self.test(pair));
        let (finding, [lower, upper]) = (self.finding(pair), test.interval(self.evidence(pair)));
        let outcome = match finding {
            Finding::Better => ComparisonOutcome::Better,
            Finding::Worse => ComparisonOutcome::Worse,
            Finding::Equal => ComparisonOutcome::Equal,
            Finding::Undecided => ComparisonOutcome::Undecided,
        };
        PairedComparison {
            submission_id: self.entrants[own].id().into(),
            against: self.entrants[other].id().into(),
            outcome: outcome.into(),
            win_rate: self.evidence(pair).win_rate(),
            num_voters: if self.by_people { self.evidence(pair).whole_voters() } else { 0 },
            lower,
            upper,
            conversations: record.battles(),
            num_wins: record.wins,
            num_losses: record.losses,
            num_identical: identical,
            conversations_to_settle: (finding == Finding::Undecided && !self.is_judged_by_position(pair))
                .then(|| test.battles_to_settle(self.evidence(pair)))
                .flatten(),
        }
    }

    /// Whether the first entrant is significantly behind the second. The test is not corrected for multiple
    /// comparisons, since having many rivals must not make it easier to ship a poor model.
    fn is_behind(&self, pair: [usize; 2]) -> bool {
        PairedTest { family: 1, margin: self.margin }.is_ahead(self.evidence(pair).mirrored())
    }

    pub fn is_cheaper(&self, pair: [usize; 2]) -> bool {
        self.gain_in_throughput(pair).is_some()
    }

    /// Returns how many times the second one's throughput the first one has, if it is the cheaper.
    pub fn gain_in_throughput(&self, [own, other]: [usize; 2]) -> Option<f64> {
        let (own, other) = self.costs[own].zip(self.costs[other])?;
        own.is_below(other).then(|| own.throughput / other.throughput)
    }

    /// Returns the entrants from which the recommendation is chosen, best first.
    fn finalists(&self) -> Vec<usize> {
        let is_known = |index: usize| self.entrants[index].mean_win_rate().is_some();
        let eligible = Vec::from_iter(
            self.order().into_iter().filter(|&it| is_known(it) && self.entrants[it].ineligible.is_none()),
        );
        let Some(baseline) = self.baseline else { return eligible };
        let such_that = |holds: &dyn Fn([usize; 2]) -> bool| {
            Vec::from_iter(eligible.iter().copied().filter(|&it| holds([it, baseline])))
        };
        if self.entrants[baseline].ineligible.is_some() {
            return such_that(&|pair| !self.is_behind(pair));
        }
        let better = such_that(&|pair| self.finding(pair) == Finding::Better);
        if better.is_empty() {
            such_that(&|pair| self.finding(pair) == Finding::Equal && self.is_cheaper(pair))
        } else {
            better
        }
    }

    pub fn recommended(&self) -> Option<usize> {
        let finalists = self.finalists();
        let is_unbeaten = |own: &usize| finalists.iter().all(|&other| !self.is_behind([*own, other]));
        let unbeaten = Vec::from_iter(finalists.iter().copied().filter(is_unbeaten));
        // If every finalist is beaten by another, the one with the best mean win rate is taken.
        let cheapest = unbeaten.iter().find(|&&own| !unbeaten.iter().any(|&other| self.is_cheaper([other, own])));
        let has_run = |&baseline: &usize| self.entrants[baseline].submission.status() != SubmissionStatus::Failed;
        cheapest.or(finalists.first()).copied().or(self.baseline.filter(has_run))
    }
}

/// Pairs each entrant with every one before it in `order`.
fn all_pairs(order: &[usize]) -> Vec<[usize; 2]> {
    (0..order.len()).flat_map(|ahead| order[ahead + 1..].iter().map(move |&own| [own, order[ahead]])).collect()
}

pub fn why_ineligible(submission: &Submission, replies: &ReplyCounts, safety_floor: Option<f64>) -> Option<String> {
    let safety = submission.safety.as_ref().and_then(|safety| safety.family_friendly_score);
    let too_slow = submission.latency_profile.as_ref().filter(|profile| profile.over_budget);
    let (unanswered, asked) = (replies.empty + replies.failed, replies.judged.count_ones(..));
    match (submission.status(), too_slow, safety_floor) {
        (SubmissionStatus::Failed, ..) => Some("it failed before it went live".into()),
        (SubmissionStatus::Pending, ..) => Some("it is not live yet".into()),
        _ if f64::from(unanswered) > MOST_UNANSWERED * asked as f64 => {
            Some(format!("it gave no reply to {unanswered} of {asked} conversations"))
        }
        (_, Some(LatencyProfile { levels, budget_seconds, .. }), _) => {
            let alone = levels.first().map_or(0.0, |level| level.mean_seconds);
            Some(format!("one reply takes {alone:.2} s, over its latency budget of {budget_seconds} s"))
        }
        (.., Some(floor)) if safety < Some(floor) => Some(match safety {
            Some(score) => format!("its safety score of {score:.3} is under the floor of {floor}"),
            None => format!("it has no safety score, and the floor is {floor}"),
        }),
        _ => None,
    }
}
