//! Which entries are significantly better than which. All pairs of a group share one error rate, so a sweep of equal
//! entries stays tied, and each test stays valid however often the board is read.
//!
//! Two entries are separated by their head-to-head battles, as in a verdict, or by the fitted gap between them, which
//! also draws on their common opponents.

use fixedbitset::FixedBitSet;
use foldhash::HashMap;

use super::fit::Gap;
use crate::comparison::RISK;
use crate::{Evidence, Meeting, PairedTest, Record};

/// No shorter run of wins is significant even for a single pair, so entries with fewer voters are not tested, and use
/// none of the error rate.
const LEAST_VOTERS: u32 = 8;
/// The gap, in log-odds, that the test of fitted gaps is most sensitive to.
const USUAL_GAP: f64 = 0.5;
const MAX_LEADERS: usize = 200;
const MAX_VARIANCES: usize = 400_000;

/// How many of the strongest entries have their gap to every other tested. Each costs one more linear solve.
pub fn leaders_among(entries: usize) -> usize {
    MAX_LEADERS.min(MAX_VARIANCES / entries.max(1))
}

#[derive(Debug, Default)]
pub struct SignificantOrder {
    /// For each entry, the entries that it beats significantly, head to head or by the fitted gap.
    behind: HashMap<usize, Behind>,
    /// Simultaneous confidence bounds for all entries. They separate the pairs that have no other test.
    bounds: Vec<Option<[f64; 2]>>,
}

#[derive(Debug)]
enum Behind {
    Leader(FixedBitSet),
    Opponents(Vec<usize>),
}

/// What the fit found.
pub struct Fitted<'a> {
    /// Empty where the ratings are adjusted, and so no longer follow the wins themselves.
    pub meetings: &'a [Meeting],
    pub groups: &'a [Vec<usize>],
    pub results: &'a [(Record, Evidence)],
    pub gaps: &'a [Gap],
    /// The strongest entries, each with the variance of its gap to every entry.
    pub leaders: Vec<(usize, Vec<f64>)>,
}

impl SignificantOrder {
    pub fn new(Fitted { meetings, groups, results, gaps, leaders }: Fitted) -> Self {
        let is_tested = |entry: &usize| results[*entry].1.whole_voters() >= LEAST_VOTERS;
        let tested = Vec::from_iter(groups.iter().map(|group| Vec::from_iter(group.iter().copied().filter(is_tested))));
        let (mut order, mut group_of) =
            (Self { bounds: vec![None; results.len()], ..Self::default() }, HashMap::default());
        for group in &tested {
            let errors = (2.0 * (2.0 * group.len() as f64 / RISK).ln()).sqrt();
            for &entry in group {
                group_of.insert(entry, group);
                order.bounds[entry] =
                    Some([-errors, errors].map(|it| gaps[entry].estimate + it * gaps[entry].variance.sqrt()));
            }
        }

        for (leader, variances) in leaders {
            let Some(group) = group_of.get(&leader) else { continue };
            let mut behind = FixedBitSet::with_capacity(results.len());
            let family = PairedTest::of_all_pairs(group.len(), 0.0).family;
            let is_behind =
                |&other: &usize| is_clear(gaps[leader].estimate - gaps[other].estimate, variances[other], family);
            behind.extend(group.iter().copied().filter(is_behind));
            order.behind.insert(leader, Behind::Leader(behind));
        }

        for played in meetings.iter().filter(|played| is_tested(&played.left) && is_tested(&played.right)) {
            let played =
                if gaps[played.left].estimate > gaps[played.right].estimate { *played } else { played.mirrored() };
            let group = group_of[&played.left];
            let is_ahead = PairedTest::of_all_pairs(group.len(), 0.0).is_ahead(played.evidence);
            // If the fitted gap rests on the same conversations, testing it too would only add a chance of error.
            let is_the_only_test = group.len() == 2 || played.reuse > 0.0;
            match order.behind.get_mut(&played.left) {
                Some(Behind::Leader(behind)) if is_ahead || is_the_only_test => behind.set(played.right, is_ahead),
                Some(Behind::Opponents(behind)) if is_ahead => behind.push(played.right),
                None if is_ahead => _ = order.behind.insert(played.left, Behind::Opponents(vec![played.right])),
                _ => {}
            }
        }
        order
    }

    /// Whether `entry` is significantly better than `other`. Both must be in the same group.
    pub fn is_ahead(&self, entry: usize, other: usize) -> bool {
        match self.behind.get(&entry) {
            Some(Behind::Leader(behind)) => behind.contains(other),
            Some(Behind::Opponents(behind)) if behind.contains(&other) => true,
            _ => self.is_wholly_above(entry, other),
        }
    }

    /// For each member of a group, 1 + the number that are ahead of it.
    pub fn ranks(&self, group: &[usize]) -> Vec<u32> {
        let is_leader = |entry: &usize| matches!(self.behind.get(entry), Some(Behind::Leader(_)));
        let others = group.iter().filter(|entry| !is_leader(entry));
        let mut lowers = Vec::from_iter(others.filter_map(|&entry| Some(self.bounds[entry]?[0])));
        lowers.sort_unstable_by(|a, b| b.total_cmp(a));
        let above =
            |&entry: &usize| self.bounds[entry].map_or(0, |[_, upper]| lowers.partition_point(|&it| it > upper));
        let mut ranks = Vec::from_iter(group.iter().map(|entry| 1 + above(entry) as u32));

        let mut count = |other: usize| group.binary_search(&other).into_iter().for_each(|place| ranks[place] += 1);
        for &entry in group {
            match self.behind.get(&entry) {
                Some(Behind::Leader(behind)) => behind.ones().for_each(&mut count),
                Some(Behind::Opponents(behind)) => {
                    behind.iter().copied().filter(|&other| !self.is_wholly_above(entry, other)).for_each(&mut count)
                }
                None => {}
            }
        }
        ranks
    }

    fn is_wholly_above(&self, entry: usize, other: usize) -> bool {
        self.bounds[entry].zip(self.bounds[other]).is_some_and(|([lower, _], [_, upper])| lower > upper)
    }
}

/// Whether `gap` is significantly positive, by Robbins's normal mixture boundary. A gap that is really zero ever
/// crosses it with a probability of at most `RISK / family`.
fn is_clear(gap: f64, variance: f64, family: usize) -> bool {
    let precision = USUAL_GAP * USUAL_GAP / variance;
    let boundary = (1.0 + 1.0 / precision) * (2.0 * (family as f64 / RISK).ln() + precision.ln_1p());
    gap > 0.0 && gap * gap / variance > boundary
}
