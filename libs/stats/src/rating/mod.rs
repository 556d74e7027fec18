//! Bradley-Terry ratings, with 95% intervals.

mod dual;
mod envelope;
mod fit;
mod groups;
#[cfg(test)]
mod long_history;
mod order;
mod terms;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use self::fit::Fit;
use self::order::{Fitted, SignificantOrder};
use crate::style::{Contrast, FEATURES};
use crate::{Evidence, Poll, Record, SETTLED_BATTLES, Z_95};

const CENTRE: f64 = 1000.0;
pub(crate) const POINTS_PER_UNIT: f64 = 400.0 / std::f64::consts::LN_10;
/// The contrast of a reply that has twice as much of a feature as its rival.
const TWICE_AS_MUCH: f64 = 1.0 / 3.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rating {
    pub rating: f64,
    pub lower: f64,
    pub upper: f64,
    /// 1 + the number of entries in its group that are significantly better. It is never a better rank than that of an
    /// entry with a higher rating.
    pub rank: u32,
    /// The entry's group, numbered from 1 for the largest. No battle connects two groups, so their ratings cannot be
    /// compared.
    pub group: u32,
    pub record: Record,
    pub evidence: Evidence,
}

impl Rating {
    pub fn is_provisional(&self) -> bool {
        is_provisional(&(self.record, self.evidence))
    }
}

/// Whether the voters are too few to give a reliable rating, or all battles had the same result.
fn is_provisional((record, evidence): &(Record, Evidence)) -> bool {
    evidence.whole_voters() < SETTLED_BATTLES || [record.wins, record.losses, record.ties].contains(&record.battles())
}

/// Ties leave no residuals, so a few of them alone would give a narrow interval. This floor is what that many wins and
/// losses would give, and from four voters on it fades.
fn least_variance(evidence: &Evidence) -> f64 {
    let voters = evidence.voters().max(1.0);
    (1.0 / voters).min(4.0 / (voters * voters))
}

#[derive(Clone, Debug, Default)]
pub struct Ratings {
    /// Each entry's rating, or `None` if it has had no battle.
    pub entries: Vec<Option<Rating>>,
    /// For each feature of style, the points that a reply gains by having twice as much of it as its rival.
    pub style_points: [f64; FEATURES.len()],
    /// A vote with no voter counts as one.
    pub voters: usize,
    order: Arc<SignificantOrder>,
}

impl Ratings {
    /// Whether two entries are in the same group, and neither is significantly better.
    pub fn are_level(&self, first: usize, second: usize) -> bool {
        let group = |entry: usize| Some(self.entries.get(entry)?.as_ref()?.group);
        group(first).is_some_and(|own| Some(own) == group(second))
            && !self.order.is_ahead(first, second)
            && !self.order.is_ahead(second, first)
    }
}

/// Picks the entries whose mean rating is set to 1000. Provisional entries are left out where possible, since a
/// newcomer's uncertainty would widen every other entry's interval.
fn centre_of(group: &[usize], results: &[(Record, Evidence)]) -> Vec<usize> {
    type Tier = fn(&(Record, Evidence)) -> bool;
    let tiers: [Tier; 2] =
        [|it| !is_provisional(it), |(record, _)| ![record.wins, record.losses].contains(&record.battles())];
    let members = |is_in: Tier| Vec::from_iter(group.iter().copied().filter(|&entry| is_in(&results[entry])));
    tiers.into_iter().map(members).find(|members| members.len() > 1).unwrap_or_else(|| group.to_vec())
}

/// Fits ratings, with each group centred on 1000. If there is an `anchor`, it is rated exactly 1000, and the intervals
/// in its group are those of the gaps to it.
pub fn rate(poll: &Poll, anchor: Option<usize>) -> Ratings {
    let [ratings] = rate_around(poll, [anchor.as_slice()]);
    ratings
}

/// Fits once, and returns the ratings relative to each of `references`. A group is centred on those of its members that
/// are in the reference, if it has any.
pub fn rate_around<const N: usize>(poll: &Poll, references: [&[usize]; N]) -> [Ratings; N] {
    let (entries, terms, results) = (poll.entries, terms::of(poll), poll.results());
    let (fit, groups) = (Fit::new(poll, &terms), groups::connected(entries, &terms));

    let levels = references.map(|reference| {
        let level = |group: &Vec<usize>| {
            let named = Vec::from_iter(reference.iter().copied().filter(|entry| group.binary_search(entry).is_ok()));
            centre_of(if named.is_empty() { group } else { &named }, &results)
        };
        Vec::from_iter(groups.iter().map(level))
    });
    let style_points = std::array::from_fn(|feature| fit.style_weight(feature) * TWICE_AS_MUCH * POINTS_PER_UNIT);
    let mut leaders = Vec::from_iter(0..entries);
    leaders.sort_by(|&a, &b| fit.strength(b).total_cmp(&fit.strength(a)));
    leaders.truncate(order::leaders_among(entries));
    let (all_gaps, variances) = fit.gaps(&groups, &levels, &leaders);
    let leaders = leaders.into_iter().zip(variances).collect();
    let is_adjusted = terms.iter().any(|term| term.style != Contrast::default())
        || poll.ballots.iter().any(|ballot| ballot.shared_error > 0.0);
    let meetings = if is_adjusted { Vec::new() } else { poll.meetings() };
    let order = SignificantOrder::new(Fitted {
        meetings: &meetings,
        groups: &groups,
        results: &results,
        gaps: &all_gaps[0],
        leaders,
    });
    let ranks = |group: &Vec<usize>| {
        let (mut ranks, mut places) = (order.ranks(group), Vec::from_iter(0..group.len()));
        places.sort_by(|&a, &b| fit.strength(group[b]).total_cmp(&fit.strength(group[a])));
        // Ranks must follow the ratings. Otherwise an entry with too few battles to be significantly worse than any
        // other would have rank 1 at the bottom of the board.
        places.windows(2).for_each(|pair| ranks[pair[1]] = ranks[pair[1]].max(ranks[pair[0]]));
        ranks
    };
    let (ranks, order) = (Vec::from_iter(groups.iter().map(ranks)), Arc::new(order));
    let voters = poll.voters().count() + poll.matches.iter().map(|played| played.battles() as usize).sum::<usize>();
    all_gaps.map(|gaps| {
        let mut rated = vec![None; entries];
        for ((members, ranks), group) in groups.iter().zip(&ranks).zip(1..) {
            for (&entry, &rank) in members.iter().zip(ranks) {
                let (record, evidence) = results[entry];
                let is_anchor = gaps[entry].variance < f64::EPSILON.sqrt();
                let has_floor = !is_anchor && record.ties == record.battles();
                let variance = gaps[entry].variance.max(if has_floor { least_variance(&evidence) } else { 0.0 });
                let bound = |errors: f64| gaps[entry].estimate + errors * variance.sqrt();
                let [lower, rating, upper] = [-Z_95, 0.0, Z_95].map(|errors| CENTRE + bound(errors) * POINTS_PER_UNIT);
                rated[entry] = Some(Rating { rating, lower, upper, rank, group, record, evidence });
            }
        }
        Ratings { entries: rated, style_points, voters, order: order.clone() }
    })
}
