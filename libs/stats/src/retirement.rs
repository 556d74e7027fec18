//! When an entry has had its chance.
//!
//! The best entry is at least as likely to win as to lose, whoever it meets. So someone who bets a fixed share of
//! their purse on its losing each battle cannot expect to gain, and by Ville's inequality their purse *ever* grows
//! 200-fold with a probability of at most 1 in 200. That holds however often it is looked at, and whatever
//! matchmaking does. The purse is split among several shares, since the right one depends on the unknown gap.

use crate::{Rating, Record, SETTLED_BATTLES};

/// The most that the best entry risks being called clearly behind, over its whole life.
const RISK: f64 = 0.005;
const BET_SHARES: [f64; 6] = [0.02, 0.04, 0.08, 0.16, 0.32, 0.64];

pub fn is_clearly_behind(record: &Record) -> bool {
    let purse =
        |share: f64| (f64::from(record.losses) * share.ln_1p() + f64::from(record.wins) * (-share).ln_1p()).exp();
    record.losses > record.wins && BET_SHARES.map(purse).iter().sum::<f64>() * RISK >= BET_SHARES.len() as f64
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    ClearlyBehind,
    BudgetSpent,
}

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    /// The battles after which only a leader stays.
    pub budget: u32,
    /// How many of the best-rated count as leaders.
    pub leaders: usize,
}

impl Policy {
    /// Why an entry should retire, given its `record` since it last went live, and the ratings of all that are
    /// `live`. The first of its group never does.
    pub fn verdict(&self, rating: &Rating, record: &Record, live: &[Rating]) -> Option<Reason> {
        let reason = match record {
            record if is_clearly_behind(record) => Reason::ClearlyBehind,
            record if record.battles() >= self.budget => Reason::BudgetSpent,
            _ => return None,
        };
        // A newcomer's short run of luck must not push out a leader.
        let standing = |rating: &Rating| (rating.record.battles() >= SETTLED_BATTLES, rating.rating);
        let rivals = live.iter().filter(|other| other.group == rating.group);
        let ahead = rivals.filter(|other| standing(other) > standing(rating)).count();
        let places_kept = if reason == Reason::BudgetSpent { self.leaders.max(1) } else { 1 };
        (ahead >= places_kept).then_some(reason)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn contender(rating: f64, wins: u32, losses: u32) -> Rating {
        let record = Record { wins, losses, ties: 0 };
        Rating { rating, lower: rating, upper: rating, rank: 1, group: 1, record }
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
        let verdicts = field.map(|one| Policy { budget: 100, leaders: 2 }.verdict(&one, &one.record, &field));
        assert_eq!(verdicts, [None, None, None, Some(Reason::BudgetSpent), None, Some(Reason::ClearlyBehind)]);
    }

    #[test]
    fn it_takes_fifteen_straight_losses() {
        let behind = |losses| is_clearly_behind(&Record { wins: 0, losses, ties: 1000 });
        assert_eq!([behind(14), behind(15), behind(1_000_000)], [false, true, true]);
    }
}
