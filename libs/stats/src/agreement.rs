//! How often a judge agrees with people's votes, compared with two baselines: chance, and "the longer reply wins".

use std::cmp::Ordering;

use statrs::distribution::{ContinuousCDF, StudentsT};

use crate::{Proportion, Winner, Z_95, style};

/// A mean over votes, with its standard error clustered by pair, since votes on one pair are not independent.
#[derive(Clone, Copy, Default)]
struct ClusteredMean {
    sum: f64,
    votes: f64,
    sum_squared: f64,
    sum_times_votes: f64,
    votes_squared: f64,
}

impl ClusteredMean {
    fn add(&mut self, sum: f64, votes: f64) {
        self.sum += sum;
        self.votes += votes;
        self.sum_squared += sum * sum;
        self.sum_times_votes += sum * votes;
        self.votes_squared += votes * votes;
    }

    fn mean(&self) -> Proportion {
        let (votes, share) = (self.votes.max(1.0), self.sum / self.votes.max(1.0));
        let squares = self.sum_squared - 2.0 * share * self.sum_times_votes + share * share * self.votes_squared;
        Proportion { share, standard_error: squares.max(0.0).sqrt() / votes }
    }

    fn is_clearly_above(&self, level: f64) -> bool {
        self.mean().share - Z_95 * self.mean().standard_error > level
    }
}

/// One vote for one of two replies, with what a judge made of them.
#[derive(Clone, Copy)]
pub struct Judged {
    pub person: Winner,
    pub judge: Winner,
    pub longer: Winner,
}

impl Judged {
    fn agreeing(&self, winner: Winner) -> f64 {
        1.0 - (winner.score() - self.person.score()).abs()
    }

    fn picks_longer(&self) -> f64 {
        if [self.judge, self.longer].contains(&Winner::Tie) { 0.5 } else { f64::from(self.judge == self.longer) }
    }
}

/// How much more often the first of two judges agrees with a voter, with the ends of its 95% interval. Each judge has a list
/// of the same voters' votes. It takes two voters.
pub fn lead_by_voter([first, second]: [&[Vec<Judged>]; 2]) -> Option<[f64; 3]> {
    let mut lead = ClusteredMean::default();
    for (first, second) in first.iter().zip(second) {
        let [first, second] = [first, second].map(|votes| mean_of(votes, |it| it.agreeing(it.judge)));
        lead.add(first - second, 1.0);
    }
    let (Proportion { share, standard_error }, freedom) = (lead.mean(), lead.votes - 1.0);
    let margin =
        StudentsT::new(0.0, 1.0, freedom).ok()?.inverse_cdf(0.975) * standard_error * (1.0 + 1.0 / freedom).sqrt();
    Some([share - margin, share, share + margin])
}

fn mean_of(votes: &[Judged], figure: impl Fn(&Judged) -> f64) -> f64 {
    votes.iter().map(figure).sum::<f64>() / votes.len() as f64
}

/// A judge's agreement with the votes that are not ties. When the judge calls a tie it scores a half, so that it gains
/// nothing by never deciding.
#[derive(Clone, Copy, Default)]
pub struct Agreement {
    /// The number of independent samples: pairs, or voters.
    pub pairs: u32,
    agreed: ClusteredMean,
    lead_over_longer: ClusteredMean,
    picks_longer: ClusteredMean,
}

impl Agreement {
    pub const CHANCE: f64 = 0.5;
    /// With fewer pairs than this, the standard error is too unreliable to validate a judge.
    pub const LEAST_PAIRS: u32 = 30;

    /// Adds one pair with the judge's `verdict`. `replies` and `votes` are each `[left, right]`.
    pub fn add(&mut self, verdict: Winner, replies: [&str; 2], votes: [u32; 2]) {
        let [left, right] = votes.map(f64::from);
        let agreeing = |winner| match winner {
            Winner::Left => left,
            Winner::Right => right,
            Winner::Tie => (left + right) / 2.0,
        };
        let longer = Winner::from(style::length(replies[0]).cmp(&style::length(replies[1])));
        self.pairs += 1;
        self.agreed.add(agreeing(verdict), left + right);
        self.lead_over_longer.add(agreeing(verdict) - agreeing(longer), left + right);
        let share = Judged { person: Winner::Left, judge: verdict, longer }.picks_longer();
        self.picks_longer.add(share * (left + right), left + right);
    }

    /// Each item is one voter's votes, which together count as one.
    pub fn of_voters<'a>(voters: impl Iterator<Item = &'a Vec<Judged>>) -> Self {
        let mut agreement = Self::default();
        voters.for_each(|votes| agreement.add_voter(votes));
        agreement
    }

    fn add_voter(&mut self, votes: &[Judged]) {
        self.pairs += 1;
        self.agreed.add(mean_of(votes, |it| it.agreeing(it.judge)), 1.0);
        self.lead_over_longer.add(mean_of(votes, |it| it.agreeing(it.judge) - it.agreeing(it.longer)), 1.0);
        self.picks_longer.add(mean_of(votes, Judged::picks_longer), 1.0);
    }

    pub fn votes(&self) -> u64 {
        self.agreed.votes as u64
    }

    pub fn of_judge(&self) -> Proportion {
        self.agreed.mean()
    }

    pub fn of_longer_wins(&self) -> f64 {
        self.agreed.mean().share - self.lead_over_longer.mean().share
    }

    /// How often the judge picks the longer reply. [`Self::of_longer_wins`] is how often people do.
    pub fn picks_longer(&self) -> f64 {
        self.picks_longer.mean().share
    }

    /// Whether the judge clearly beats both "longer wins" and chance. Both are needed: where people prefer short
    /// replies, even a coin beats "longer wins".
    pub fn is_validated(&self) -> bool {
        self.beats_chance() && self.lead_over_longer.is_clearly_above(0.0)
    }

    pub fn beats_chance(&self) -> bool {
        self.pairs >= Self::LEAST_PAIRS && self.agreed.is_clearly_above(Self::CHANCE)
    }
}

/// Converts the result of `left.cmp(right)`: the greater side wins.
impl From<Ordering> for Winner {
    fn from(order: Ordering) -> Self {
        match order {
            Ordering::Greater => Self::Left,
            Ordering::Less => Self::Right,
            Ordering::Equal => Self::Tie,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// People prefer the left reply 3 to 1, and it is the longer in `longer` of 100 pairs.
    fn check(longer: u32, verdict: impl Fn(u32) -> Winner) -> Agreement {
        let mut agreement = Agreement::default();
        (0..100).for_each(|pair| agreement.add(verdict(pair), [if pair < longer { "xxx" } else { "x" }, "xx"], [3, 1]));
        agreement
    }

    #[test]
    fn a_judge_must_beat_both_length_and_chance() {
        let good = check(50, |_| Winner::Left);
        assert_eq!((good.of_judge().share, good.of_longer_wins(), good.is_validated()), (0.75, 0.5, true));
        assert!(!check(100, |_| Winner::Left).is_validated());
        let undecided = check(0, |_| Winner::Tie);
        assert_eq!(
            (undecided.of_judge().share, undecided.of_longer_wins(), undecided.is_validated()),
            (0.5, 0.25, false)
        );
    }

    #[test]
    fn the_standard_error_counts_pairs_and_not_votes() {
        let coin = check(0, |pair| if pair % 2 == 0 { Winner::Left } else { Winner::Right });
        assert!((coin.of_judge().standard_error - 0.25 / 10.0).abs() < 1e-12);
    }
}
