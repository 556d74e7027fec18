//! The votes that ratings are fitted to, arranged by voter.

use foldhash::HashMap;

use crate::style::Control;
use crate::{Evidence, Match, Record, Vote};

/// A vote that is kept whole, because it has a voter or a correction.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ballot {
    /// The lower-numbered entry is on the left.
    pub vote: Vote,
    /// What a judge's predictions add to the left side's score.
    pub correction: f32,
    /// The standard error of the part of `correction` that all of the pair's ballots share.
    pub shared_error: f32,
}

impl Ballot {
    pub fn of(vote: Vote) -> Self {
        Self { vote: vote.in_order(), correction: 0.0, shared_error: 0.0 }
    }

    pub fn pair(&self) -> [usize; 2] {
        [self.vote.left as usize, self.vote.right as usize]
    }

    pub fn score(&self) -> f64 {
        self.vote.winner.score() + f64::from(self.correction)
    }
}

/// All the battles between two entries, as the left one saw them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Meeting {
    pub left: usize,
    pub right: usize,
    pub record: Record,
    pub evidence: Evidence,
    /// As [`Match::reuse`].
    pub reuse: f32,
}

impl Meeting {
    pub fn mirrored(&self) -> Self {
        let Self { left, right, record, evidence, reuse } = *self;
        Self { left: right, right: left, record: record.mirrored(), evidence: evidence.mirrored(), reuse }
    }
}

pub struct Poll {
    pub entries: usize,
    /// Votes that each stand alone.
    pub(crate) matches: Vec<Match>,
    /// Sorted by voter, and then by pair.
    pub(crate) ballots: Vec<Ballot>,
}

impl Poll {
    pub(crate) fn new(entries: usize, mut matches: Vec<Match>, mut ballots: Vec<Ballot>) -> Self {
        matches.retain(|played| played.battles() > 0 && played.left != played.right);
        ballots.retain(|ballot| ballot.vote.left != ballot.vote.right);
        ballots.sort_unstable_by_key(|ballot| (ballot.vote.voter, ballot.vote.left, ballot.vote.right));
        Self { entries, matches, ballots }
    }

    pub fn of_matches(entries: usize, matches: &[Match]) -> Self {
        Self::new(entries, matches.to_vec(), Vec::new())
    }

    /// Keeps only the style features that `control` adjusts for. With any, each vote is a match of its own.
    pub fn of_votes(entries: usize, votes: impl IntoIterator<Item = Vote>, control: Control) -> Self {
        let (mut matches, mut ballots, mut sums) = (Vec::new(), Vec::new(), HashMap::<_, Record>::default());
        for vote in votes {
            let vote = Vote { style: control.keep(vote.style), ..vote }.in_order();
            let pair = [vote.left as usize, vote.right as usize];
            match (vote.voter, control) {
                (Some(_), _) => ballots.push(Ballot::of(vote)),
                (None, Control::None) => sums.entry(pair).or_default().count(vote.winner),
                (None, _) => {
                    matches.push(Match { style: vote.style, ..Match::of(pair, Record::from_iter([vote.winner])) })
                }
            }
        }
        let mut sums = Vec::from_iter(sums);
        sums.sort_unstable_by_key(|&(pair, _)| pair);
        matches.extend(sums.into_iter().map(|(pair, record)| Match::of(pair, record)));
        Self::new(entries, matches, ballots)
    }

    /// Sets each match's [`Match::reuse`] from its two entries.
    pub fn with_reuse(mut self, reuse: impl Fn([usize; 2]) -> f32) -> Self {
        self.matches.iter_mut().for_each(|played| played.reuse = reuse([played.left, played.right]));
        self
    }

    /// Each voter's ballots. One that has no voter comes alone.
    pub(crate) fn voters(&self) -> impl Iterator<Item = &[Ballot]> {
        self.ballots.chunk_by(|a, b| a.vote.voter.is_some() && a.vote.voter == b.vote.voter)
    }

    /// Returns a meeting for each pair that has met, in order, with the lower-numbered entry on the left.
    pub fn meetings(&self) -> Vec<Meeting> {
        let mut by_pair = HashMap::<_, (Record, Evidence)>::default();
        for ballots in self.voters().flat_map(by_pairs) {
            let (own, (record, evidence)) = (record_of(ballots), by_pair.entry(ballots[0].pair()).or_default());
            *record += own;
            *evidence += Evidence::of_voter(&own);
        }
        let alone = self.matches.iter().map(|played| {
            let (&Match { left, right, reuse, .. }, record) = (played, played.record());
            let meeting = Meeting { left, right, record, evidence: record.into(), reuse };
            if left < right { meeting } else { meeting.mirrored() }
        });
        let by_voter = |([left, right], (record, evidence)): ([usize; 2], _)| Meeting {
            left,
            right,
            record,
            evidence,
            reuse: 0.0,
        };
        let mut meetings = Vec::from_iter(alone.chain(by_pair.into_iter().map(by_voter)));
        meetings.sort_by_key(|meeting| (meeting.left, meeting.right));
        meetings.dedup_by(|later, first| {
            let is_same = (later.left, later.right) == (first.left, first.right);
            if is_same {
                first.record += later.record;
                first.evidence += later.evidence;
            }
            is_same
        });
        meetings
    }

    /// Returns each entry's results against all others, in battles and in voters.
    pub(crate) fn results(&self) -> Vec<(Record, Evidence)> {
        let mut results = vec![(Record::default(), Evidence::default()); self.entries];
        for played in self.matches.iter().flat_map(|played| [*played, played.mirrored()]) {
            results[played.left].0 += played.record();
            results[played.left].1 += played.record().into();
        }
        let mut own = vec![Record::default(); self.entries];
        for ballots in self.voters() {
            for ballot in ballots {
                let [left, right] = ballot.pair();
                own[left].count(ballot.vote.winner);
                own[right].count(ballot.vote.winner.mirrored());
            }
            for entry in ballots.iter().flat_map(Ballot::pair) {
                let record = std::mem::take(&mut own[entry]);
                results[entry].0 += record;
                results[entry].1 += Evidence::of_voter(&record);
            }
        }
        results
    }

    /// Visits each voter's ballots with their weights. A voter's votes on one pair share one weight, which is 1 over the
    /// most opponents that the voter has seen either entry meet. So their weights on any entry add up to at most 1.
    pub(crate) fn weigh(&self, mut visit: impl FnMut(&[(&Ballot, f64)])) {
        let (mut opponents, mut weighed) = (vec![0_u32; self.entries], Vec::new());
        for ballots in self.voters() {
            by_pairs(ballots).flat_map(|own| own[0].pair()).for_each(|entry| opponents[entry] += 1);
            for own in by_pairs(ballots) {
                let [left, right] = own[0].pair().map(|entry| opponents[entry]);
                let weight = 1.0 / (f64::from(left.max(right)) * own.len() as f64);
                weighed.extend(own.iter().map(|ballot| (ballot, weight)));
            }
            visit(&weighed);
            weighed.drain(..).flat_map(|(ballot, _)| ballot.pair()).for_each(|entry| opponents[entry] = 0);
        }
    }
}

fn by_pairs(ballots: &[Ballot]) -> impl Iterator<Item = &[Ballot]> {
    ballots.chunk_by(|a, b| a.pair() == b.pair())
}

fn record_of(ballots: &[Ballot]) -> Record {
    ballots.iter().map(|ballot| ballot.vote.winner).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Voter, Votes, Winner};

    #[test]
    fn a_pair_is_summed_whichever_side_each_was_on_and_a_voter_counts_once() {
        let mut votes = Votes::default();
        for (sides, winner, voter) in [
            (["a", "b"], Winner::Left, ""),
            (["b", "a"], Winner::Tie, ""),
            (["b", "a"], Winner::Right, "ann"),
            (["a", "b"], Winner::Left, "ann"),
            (["a", "b"], Winner::Left, "ann"),
            (["b", "a"], Winner::Left, "ann"),
        ] {
            votes.add(sides, winner, Default::default(), Voter::named(voter));
        }
        let poll = Poll::of_votes(2, votes.all, Control::None);
        let (record, evidence) =
            (Record { wins: 4, losses: 1, ties: 1 }, Evidence { wins: 1.5, losses: 0.0, ties: 1.5 });
        assert_eq!(poll.meetings(), [Meeting { left: 0, right: 1, record, evidence, reuse: 0.0 }]);
        assert_eq!(poll.results(), [(record, evidence), (record.mirrored(), evidence.mirrored())]);
    }
}
