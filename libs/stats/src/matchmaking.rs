//! Matchmaking: picks the battles that reveal the most about which entry is best.

use rand::Rng;
use rand::distr::Distribution;
use rand::distr::weighted::WeightedIndex;

use crate::rating::POINTS_PER_UNIT;
use crate::{Rating, Z_95};

/// A cap on the variance of an entry's strength, in log-odds, so that a newcomer is not picked for every battle. It is
/// about the variance after four battles.
const MAX_VARIANCE: f64 = 1.0;
/// The weight of an entry with no chance of being the best, where the leader's is 1. Such an entry still needs a
/// rating.
const LEAST_STAKE: f64 = 0.02;

#[derive(Clone, Copy)]
struct Belief {
    strength: f64,
    variance: f64,
}

/// Estimates how informative a battle would be, for every pair of entries.
pub struct Prospects {
    beliefs: Vec<Belief>,
    stakes: Vec<f64>,
}

impl Prospects {
    /// An entry with no rating, or one that cannot be compared with the others', could be as good as the leader.
    pub fn new(entries: &[Option<Rating>]) -> Self {
        let main_group = entries.iter().flatten().map(|rating| rating.group).min();
        let known = |entry: &Option<Rating>| entry.filter(|rating| Some(rating.group) == main_group).map(belief);
        // The leader is chosen by its lower bound, so that a short run of luck does not make one.
        let assured = |belief: &Belief| belief.strength - Z_95 * belief.variance.sqrt();
        let leader = entries.iter().filter_map(known).max_by(|a, b| assured(a).total_cmp(&assured(b)));
        let unknown = Belief { strength: leader.map_or(0.0, |leader| leader.strength), variance: MAX_VARIANCE };
        let leader = leader.unwrap_or(unknown);

        let beliefs: Vec<_> = entries.iter().map(|entry| known(entry).unwrap_or(unknown)).collect();
        let stake = |belief: &Belief| {
            let behind = (leader.strength - belief.strength).max(0.0);
            (-behind * behind / (2.0 * (leader.variance + belief.variance))).exp().max(LEAST_STAKE)
        };
        Self { stakes: beliefs.iter().map(stake).collect(), beliefs }
    }

    /// How much one battle would shrink the variance of the gap, times the two entries' chances of being the best.
    pub fn worth(&self, first: usize, second: usize) -> f64 {
        let (a, b) = (self.beliefs[first], self.beliefs[second]);
        let information = 0.25 / ((a.strength - b.strength) / 2.0).cosh().powi(2);
        let variance = a.variance + b.variance;
        let shrinkage = variance * variance * information / (1.0 + variance * information);
        shrinkage * (self.stakes[first] + self.stakes[second])
    }

    /// Returns `None` if there are fewer than two entries.
    pub fn lottery(&self) -> Option<Lottery> {
        let pairs: Vec<_> = (0..self.beliefs.len()).flat_map(|a| (0..a).map(move |b| [a, b])).collect();
        let chances = WeightedIndex::new(pairs.iter().map(|&[a, b]| self.worth(a, b))).ok()?;
        Some(Lottery { pairs, chances })
    }
}

fn belief(rating: Rating) -> Belief {
    let deviation = (rating.upper - rating.rating) / Z_95 / POINTS_PER_UNIT;
    // If every battle was a tie, the fitted variance is near zero however few there were, so it needs a floor.
    let least = 1.0 / rating.evidence.voters();
    Belief { strength: rating.rating / POINTS_PER_UNIT, variance: (deviation * deviation).max(least).min(MAX_VARIANCE) }
}

/// Draws pairs in proportion to their worth. Always taking the best pair would let voters guess the models.
pub struct Lottery {
    pairs: Vec<[usize; 2]>,
    chances: WeightedIndex<f64>,
}

impl Lottery {
    /// Draws the left and the right entry. Their order is random.
    pub fn draw(&self, random: &mut impl Rng) -> [usize; 2] {
        let [a, b] = self.pairs[self.chances.sample(random)];
        if random.next_u32().is_multiple_of(2) { [a, b] } else { [b, a] }
    }
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;
    use rand::rngs::Xoshiro256PlusPlus;

    use super::*;
    use crate::Record;

    fn rated(rating: f64, margin: f64) -> Option<Rating> {
        let record = Record { wins: 500, losses: 500, ties: 0 };
        Some(Rating {
            rating,
            lower: rating - margin,
            upper: rating + margin,
            rank: 1,
            group: 1,
            record,
            evidence: record.into(),
        })
    }

    #[test]
    fn new_close_and_leading_entries_are_worth_more() {
        let prospects =
            Prospects::new(&[rated(1200.0, 20.0), rated(1195.0, 20.0), rated(800.0, 20.0), rated(795.0, 20.0), None]);
        let worths = [(0, 4), (0, 1), (0, 2), (2, 3)].map(|(a, b)| prospects.worth(a, b));
        assert!(worths.is_sorted_by(|a, b| a > b) && worths[3] > 0.0, "{worths:?}");
    }

    #[test]
    fn either_entry_is_as_likely_to_be_on_the_left() {
        let lottery = Prospects::new(&[rated(1200.0, 20.0), None]).lottery().unwrap();
        let mut random = Xoshiro256PlusPlus::seed_from_u64(1);
        let first_on_left = (0..10_000).filter(|_| lottery.draw(&mut random) == [0, 1]).count();
        assert!((4850..5150).contains(&first_on_left), "{first_on_left}");
        assert!(Prospects::new(&[None]).lottery().is_none());
    }
}
