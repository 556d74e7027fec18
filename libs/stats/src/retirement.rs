//! Decides when an entry should be retired.
//!
//! The best entry is at least as likely to win as to lose, whoever it meets. So someone who bets a fixed fraction of
//! their wealth on its losing each battle cannot expect to gain, and by Ville's inequality their wealth *ever* grows
//! 200-fold with a probability of at most 1 in 200. That holds however often the test is run, and whatever matchmaking
//! does. The wealth is split among several fractions, since the best one depends on the unknown gap.

use crate::{Evidence, Rating, SETTLED_BATTLES};

/// The highest probability that the best entry is ever wrongly called clearly behind.
const RISK: f64 = 0.005;
const BET_SHARES: [f64; 6] = [0.02, 0.04, 0.08, 0.16, 0.32, 0.64];

pub fn is_clearly_behind(Evidence { wins, losses, .. }: Evidence) -> bool {
    let purse = |share: f64| (losses * share.ln_1p() + wins * (-share).ln_1p()).exp();
    losses > wins && BET_SHARES.map(purse).iter().sum::<f64>() * RISK >= BET_SHARES.len() as f64
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    ClearlyBehind,
    BudgetSpent,
}

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    /// The number of battles after which an entry is retired, unless it is a leader. A voter's battles count as one.
    pub budget: u32,
    /// How many of the best-rated count as leaders.
    pub leaders: usize,
}

impl Policy {
    /// Why an entry should retire, if it should. `evidence` has its results since it last went live, and `live` has the
    /// ratings of all live entries. The top entry of a group never retires.
    pub fn verdict(&self, rating: &Rating, evidence: Evidence, live: &[Rating]) -> Option<Reason> {
        let reason = match evidence {
            _ if is_clearly_behind(evidence) => Reason::ClearlyBehind,
            _ if evidence.whole_voters() >= self.budget => Reason::BudgetSpent,
            _ => return None,
        };
        // A newcomer's short run of luck must not push out a leader.
        let standing = |rating: &Rating| (rating.evidence.whole_voters() >= SETTLED_BATTLES, rating.rating);
        let rivals = live.iter().filter(|other| other.group == rating.group);
        let ahead = rivals.filter(|other| standing(other) > standing(rating)).count();
        let places_kept = if reason == Reason::BudgetSpent { self.leaders.max(1) } else { 1 };
        (ahead >= places_kept).then_some(reason)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Record;

    fn contender(rating: f64, wins: u32, losses: u32) -> Rating {
        let record = Record { wins, losses, ties: 0 };
        Rating { rating, lower: rating, upper: rating, rank: 1, group: 1, record, evidence: record.into() }
    }

    #[test]
    fn the_leaders_outlast_the_budget_and_the_first_outlasts_anything() {
        let field = [
            contender(1500.0, 3, 0),
            contender(1100.0, 10, 90),
            contender(1050.0, 50, 50),
            contender(1040.0, 50, 50),
            contender(1030.0, 45, 54),
            contender(900.0, 5, 45),
        ];
        let verdicts = field.map(|one| Policy { budget: 100, leaders: 2 }.verdict(&one, one.evidence, &field));
        assert_eq!(verdicts, [None, None, None, Some(Reason::BudgetSpent), None, Some(Reason::ClearlyBehind)]);
    }

    #[test]
    fn it_takes_fifteen_straight_losses() {
        let behind = |losses| is_clearly_behind(Record { wins: 0, losses, ties: 1000 }.into());
        assert_eq!([behind(14), behind(15), behind(1_000_000)], [false, true, true]);
    }
}
