//! Bradley-Terry ratings, with 95% intervals.

mod dual;
mod envelope;
mod fit;
mod groups;
#[cfg(test)]
mod long_history;
#[cfg(test)]
mod tests;

use std::borrow::Cow;

use self::fit::Fit;
use crate::style::FEATURES;
use crate::{Match, Z_95};

const CENTRE: f64 = 1000.0;
pub(crate) const POINTS_PER_UNIT: f64 = 400.0 / std::f64::consts::LN_10;
/// With fewer battles than this, the interval is itself a rough estimate.
pub const SETTLED_BATTLES: u32 = 30;
/// The contrast of a reply that has twice as much of a feature as its rival.
const TWICE_AS_MUCH: f64 = 1.0 / 3.0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Record {
    pub wins: u32,
    pub losses: u32,
    pub ties: u32,
}

impl Record {
    pub fn battles(&self) -> u32 {
        self.wins + self.losses + self.ties
    }

    /// Whether its battles are too few, or all ended alike, so that they cannot place it.
    pub fn is_provisional(&self) -> bool {
        self.battles() < SETTLED_BATTLES || [self.wins, self.losses, self.ties].contains(&self.battles())
    }

    /// What it has gained since it was `earlier`.
    pub fn since(&self, earlier: &Self) -> Self {
        Self {
            wins: self.wins.saturating_sub(earlier.wins),
            losses: self.losses.saturating_sub(earlier.losses),
            ties: self.ties.saturating_sub(earlier.ties),
        }
    }

    /// Adds the left side's results.
    pub fn add(&mut self, played: &Match) {
        self.wins += played.left_wins;
        self.losses += played.right_wins;
        self.ties += played.ties;
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rating {
    pub rating: f64,
    pub lower: f64,
    pub upper: f64,
    /// 1 + the number of entries in its group whose lower bound is above this one's upper bound.
    pub rank: u32,
    /// From 1, for the largest. No battle connects two groups, so their ratings cannot be compared.
    pub group: u32,
    pub record: Record,
}

#[derive(Clone, Debug, Default)]
pub struct Ratings {
    /// Absent for an entry with no battle.
    pub entries: Vec<Option<Rating>>,
    /// For each feature of style, the points that a reply gains by having twice as much of it as its rival.
    pub style_points: [f64; FEATURES.len()],
}

/// The entries whose mean is 1000. A newcomer among them would lend its wide interval to every other entry.
fn centre_of(group: &[usize], records: &[Record]) -> Vec<usize> {
    let tiers: [fn(&Record) -> bool; 2] =
        [|record| !record.is_provisional(), |record| ![record.wins, record.losses].contains(&record.battles())];
    let members =
        |is_in: fn(&Record) -> bool| Vec::from_iter(group.iter().copied().filter(|&entry| is_in(&records[entry])));
    tiers.into_iter().map(members).find(|members| members.len() > 1).unwrap_or_else(|| group.to_vec())
}

/// Each group is centred on 1000, except that an `anchor` is itself 1000, and its group's intervals are then those
/// of the gaps to it.
pub fn rate(entries: usize, matches: &[Match], anchor: Option<usize>) -> Ratings {
    let [ratings] = rate_around(entries, matches, [anchor.as_slice()]);
    ratings
}

/// One fit, seen from several `references`. A group is centred on its members among the reference, if it has any.
pub fn rate_around<const N: usize>(entries: usize, matches: &[Match], references: [&[usize]; N]) -> [Ratings; N] {
    let counts = |played: &Match| played.battles() > 0 && played.left != played.right;
    let mut matches = Cow::from(matches);
    if !matches.iter().all(counts) {
        matches.to_mut().retain(counts);
    }
    let (fit, groups) = (Fit::new(entries, &matches), groups::connected(entries, &matches));
    let mut records = vec![Record::default(); entries];
    for played in matches.iter().flat_map(|played| [*played, played.mirrored()]) {
        records[played.left].add(&played);
    }

    let levels = references.map(|reference| {
        let level = |group: &Vec<usize>| {
            let named = Vec::from_iter(reference.iter().copied().filter(|entry| group.binary_search(entry).is_ok()));
            centre_of(if named.is_empty() { group } else { &named }, &records)
        };
        Vec::from_iter(groups.iter().map(level))
    });
    let style_points = std::array::from_fn(|feature| fit.style_weight(feature) * TWICE_AS_MUCH * POINTS_PER_UNIT);
    fit.gaps(&groups, &levels).map(|gaps| {
        let bound = |entry: usize, errors: f64| {
            CENTRE + (gaps[entry].estimate + errors * gaps[entry].variance.sqrt()) * POINTS_PER_UNIT
        };
        let mut rated = vec![None; entries];
        for (members, group) in groups.iter().zip(1..) {
            let mut lowers = Vec::from_iter(members.iter().map(|&entry| bound(entry, -Z_95)));
            lowers.sort_unstable_by(|a, b| b.total_cmp(a));
            for &entry in members {
                let [lower, rating, upper] = [-Z_95, 0.0, Z_95].map(|errors| bound(entry, errors));
                let rank = 1 + lowers.partition_point(|&other| other > upper) as u32;
                rated[entry] = Some(Rating { rating, lower, upper, rank, group, record: records[entry] });
            }
        }
        Ratings { entries: rated, style_points }
    })
}
