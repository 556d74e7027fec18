//! Prediction-powered inference: people's votes, made less noisy by a judge that has also decided battles on which
//! nobody voted.
//!
//! A vote's score y becomes y − λ (f − m), where f is the judge's score for that battle, and m its mean on the pair's
//! battles with no vote. Both kinds of battle come from the same traffic, so f − m has a mean of zero however biased the
//! judge is. Where the judge agrees with people, it cancels much of the luck of which battles got a vote.

use foldhash::HashMap;

use crate::poll::Ballot;
use crate::style::Control;
use crate::{Poll, Vote, Winner};

/// With fewer voters on a pair, its corrected mean would too often leave the range from 0 to 1.
const LEAST_VOTERS: f64 = 5.0;

/// What a judge made of people's battles.
pub struct Prediction {
    /// The share of people's votes that the judge agrees with.
    pub agreement: f64,
    /// The battles on which nobody voted. Each has the judge's winner, and the voter to whom it was shown.
    pub unvoted: Vec<Vote>,
}

impl Prediction {
    /// Each of `votes` comes with the judge's winner of that battle, if it has decided it.
    pub fn poll(self, entries: usize, votes: Vec<(Vote, Option<Winner>)>) -> Poll {
        let by_pair = |votes: Vec<Vote>| -> HashMap<_, _> {
            let meetings = Poll::of_votes(entries, votes, Control::None).meetings();
            meetings.into_iter().map(|meeting| ([meeting.left, meeting.right], meeting.evidence)).collect()
        };
        let judged = by_pair(votes.iter().filter(|(_, judged)| judged.is_some()).map(|&(vote, _)| vote).collect());
        // The agreement is on votes that chose a side. A tie does not follow the judge at all.
        let decided = votes.iter().filter(|(_, judged)| judged.is_some_and(|judged| judged.score() != 0.5));
        let chosen = Vec::from_iter(decided.map(|(vote, _)| f64::from(u8::from(vote.winner.score() != 0.5))));
        let slope = (2.0 * self.agreement - 1.0).max(0.0) * crate::mean(&chosen).unwrap_or(0.0);
        let unvoted = by_pair(self.unvoted);
        let ballot = |(vote, predicted): (Vote, Option<Winner>)| {
            let plain = Ballot::of(Vote { style: Default::default(), ..vote });
            let (voted, unvoted) =
                (judged.get(&plain.pair()).map_or(0.0, |it| it.voters()), unvoted.get(&plain.pair()));
            let Some((predicted, unvoted)) = predicted.zip(unvoted).filter(|_| voted >= LEAST_VOTERS) else {
                return plain;
            };
            // This λ gives the least variance, since m is itself an estimate.
            let reliance = slope * unvoted.voters() / (unvoted.voters() + voted);
            let own = Vote { winner: predicted, ..vote }.in_order().winner.score();
            Ballot {
                correction: (reliance * (unvoted.win_rate() - own)) as f32,
                shared_error: (reliance * 0.5 / unvoted.voters().sqrt()) as f32,
                ..plain
            }
        };
        Poll::new(entries, Vec::new(), votes.into_iter().map(ballot).collect())
    }
}
