//! The terms of the fit's likelihood. Each sums the weighted scores of battles that have the same log-odds.

use foldhash::HashMap;

use crate::Poll;
use crate::style::Contrast;

/// A few voters that happen to agree would otherwise give an interval of no width. This is the squared residual of four
/// more, each of whom cast one vote.
const DOUBT: f64 = 1.0;

#[derive(Clone, Copy, Default)]
pub struct Term {
    pub left: usize,
    pub right: usize,
    pub style: Contrast,
    pub weight: f64,
    /// The weighted sums of the left side's scores, and of their squares.
    score: f64,
    squares: f64,
    /// The weighted sum of the ballots' shared errors.
    shared_error: f32,
    /// As [`Match::reuse`](crate::Match::reuse).
    reuse: f32,
}

impl Term {
    /// Corrections can take a mean score out of range, where no strength would explain it.
    pub fn score(&self) -> f64 {
        self.score.clamp(0.0, self.weight)
    }

    fn squared_residuals(&self, expected: f64) -> f64 {
        (self.squares - 2.0 * expected * self.score + expected * expected * self.weight).max(0.0)
    }

    /// The variance of its score. `voter_effects` are those of [`voter_effects`].
    pub fn variance(&self, expected: f64, voter_effects: &[f64]) -> f64 {
        // Between equally strong entries, two battles with one reply in common have a correlation of 1/3.
        let reuse_effect = 1.0 + f64::from(self.reuse) / 3.0;
        let voter_effect = voter_effects[self.left].max(voter_effects[self.right]);
        self.squared_residuals(expected) * reuse_effect * voter_effect + f64::from(self.shared_error).powi(2)
    }
}

pub fn of(poll: &Poll) -> Vec<Term> {
    let mut terms = Vec::from_iter(poll.matches.iter().map(|played| {
        let [wins, ties] = [played.left_wins, played.ties].map(f64::from);
        Term {
            left: played.left,
            right: played.right,
            style: played.style,
            weight: played.battles().into(),
            score: wins + ties / 2.0,
            squares: wins + ties / 4.0,
            shared_error: 0.0,
            reuse: played.reuse,
        }
    }));
    let mut places = HashMap::default();
    poll.weigh(|ballots| {
        for &(ballot, weight) in ballots {
            let ([left, right], style, next) = (ballot.pair(), ballot.vote.style, terms.len());
            let place = if style == Contrast::default() { *places.entry([left, right]).or_insert(next) } else { next };
            if place == next {
                terms.push(Term { left, right, style, ..Term::default() });
            }
            let term = &mut terms[place];
            term.weight += weight;
            term.score += weight * ballot.score();
            term.squares += weight * ballot.score().powi(2);
            term.shared_error += weight as f32 * ballot.shared_error;
        }
    });
    terms
}

/// For each entry, its score's variance with each voter as one cluster, as a share of its weighted squared residuals.
/// That is 1 where each voter's votes all agree, and less the more they vary.
pub fn voter_effects(poll: &Poll, terms: &[Term], expected: impl Fn(&Term) -> f64) -> Vec<f64> {
    if poll.ballots.is_empty() {
        return vec![1.0; poll.entries];
    }
    let (mut whole, mut spared, mut own) =
        (vec![DOUBT; poll.entries], vec![0.0; poll.entries], vec![0.0; poll.entries]);
    for term in terms {
        let squares = term.squared_residuals(expected(term));
        [term.left, term.right].into_iter().for_each(|entry| whole[entry] += squares);
    }
    poll.weigh(|ballots| {
        for &(ballot, weight) in ballots {
            let [left, right] = ballot.pair();
            let residual =
                ballot.score() - expected(&Term { left, right, style: ballot.vote.style, ..Term::default() });
            for (entry, sign) in [(left, 1.0), (right, -1.0)] {
                own[entry] += sign * weight * residual;
                spared[entry] += weight * residual * residual;
            }
        }
        for entry in ballots.iter().flat_map(|(ballot, _)| ballot.pair()) {
            spared[entry] -= std::mem::take::<f64>(&mut own[entry]).powi(2);
        }
    });
    whole.into_iter().zip(spared).map(|(whole, spared)| 1.0 - spared / whole).collect()
}
