//! A board's votes in memory: 16 bytes for each pair's total of those with no voter, and 8 for each of the others. A
//! fit without style control needs nothing more.

use foldhash::HashMap;

use crate::names::Names;
use crate::poll::Ballot;
use crate::vote_log::{LoggedVote, VoteLog};
use crate::{Evidence, Match, Poll, Record, Vote, Voter, Winner};

/// Lists of opponents grow by this much, and not by doubling. Most stop growing when their entry retires, so the extra
/// capacity would stay empty.
const GROWTH: usize = 8;

/// The votes that an entry had before some time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Earlier {
    pub without_voter: Record,
    pub with_voter: usize,
}

#[derive(Clone, Debug, Default)]
pub struct Tally {
    names: Names,
    records: Vec<Record>,
    /// For each entry, how many of its battles reused a reply from an earlier battle.
    reused: Vec<u32>,
    /// For each entry, its record against each opponent with a lower number, in the order of their numbers.
    pairs: Vec<Vec<(u32, Record)>>,
    /// The votes that have a voter, in order. They are not in `pairs`.
    kept: VoteLog,
    votes: usize,
}

impl Tally {
    /// Numbers two entries, if they are new, and counts no vote.
    pub fn enter(&mut self, sides: [&str; 2]) -> [u32; 2] {
        let numbers = sides.map(|name| self.names.enter(name));
        self.records.resize(self.names().len(), Record::default());
        self.reused.resize(self.names().len(), 0);
        self.pairs.resize(self.names().len(), Vec::new());
        numbers
    }

    /// Counts one vote, and returns the numbers of the two entries.
    pub fn add(&mut self, sides: [&str; 2], winner: Winner, voter: Option<Voter>) -> [u32; 2] {
        let numbers = self.enter(sides);
        self.records[numbers[0] as usize].count(winner);
        self.records[numbers[1] as usize].count(winner.mirrored());
        self.votes += 1;
        match (voter, numbers) {
            (Some(voter), entries) => self.kept.push(LoggedVote { entries, winner, voter }),
            (None, [left, right]) if left > right => self.pair(left, right).count(winner),
            (None, [left, right]) => self.pair(right, left).count(winner.mirrored()),
        }
        numbers
    }

    fn pair(&mut self, later: u32, opponent: u32) -> &mut Record {
        let opponents = &mut self.pairs[later as usize];
        let place = opponents.binary_search_by_key(&opponent, |&(number, _)| number).unwrap_or_else(|place| {
            if opponents.len() == opponents.capacity() {
                opponents.reserve_exact(GROWTH);
            }
            opponents.insert(place, (opponent, Record::default()));
            place
        });
        &mut opponents[place].1
    }

    /// Records which sides of the vote just added reused a reply from an earlier battle.
    pub fn note_reuse(&mut self, entries: [u32; 2], is_reused: [bool; 2]) {
        entries.into_iter().zip(is_reused).for_each(|(entry, it)| self.reused[entry as usize] += u32::from(it));
    }

    /// As [`Match::reuse`], for the battles between two entries.
    pub fn reuse(&self, entries: [usize; 2]) -> f32 {
        entries.map(|entry| self.battles_per_reply(entry) - 1.0).iter().sum::<f32>() / 2.0
    }

    pub fn battles_per_reply(&self, entry: usize) -> f32 {
        let battles = self.records[entry].battles();
        battles as f32 / (battles - self.reused[entry]).max(1) as f32
    }

    pub fn votes(&self) -> usize {
        self.votes
    }

    pub fn votes_with_a_voter(&self) -> usize {
        self.kept.len()
    }

    /// The entries' names, in the order of their first vote.
    pub fn names(&self) -> &[String] {
        self.names.all()
    }

    pub fn entry(&self, name: &str) -> Option<usize> {
        self.names.number(name)
    }

    pub fn record(&self, name: &str) -> Record {
        self.entry(name).map(|entry| self.records[entry]).unwrap_or_default()
    }

    /// An entry's results since `earlier`, in battles and in voters.
    pub fn since(&self, entry: usize, earlier: Earlier) -> (Record, Evidence) {
        let own = self.kept.on(entry as u32);
        let with_voter = Record::from_iter(own.clone().map(|(_, winner)| winner));
        let mut record = self.records[entry].since(&with_voter).since(&earlier.without_voter);
        let (mut evidence, mut by_voter) = (Evidence::from(record), HashMap::<_, Record>::default());
        own.skip(earlier.with_voter).for_each(|(voter, winner)| by_voter.entry(voter).or_default().count(winner));
        for votes in by_voter.into_values() {
            record += votes;
            evidence += Evidence::of_voter(&votes);
        }
        (record, evidence)
    }

    /// Copies the votes of the pairs that are wanted. The copy is quick, and the returned function does the rest, so
    /// that it can run with no lock held.
    pub fn copy<F: Fn([usize; 2]) -> bool>(&self, is_wanted: F) -> impl FnOnce() -> Poll + Send + use<F> {
        let pairs = self.pairs.iter().enumerate().flat_map(|(entry, opponents)| {
            opponents.iter().map(move |&(opponent, record)| ([entry, opponent as usize], record))
        });
        let as_match = |(pair, record)| Match { reuse: self.reuse(pair), ..Match::of(pair, record) };
        let matches = pairs.filter(|&(pair, _)| is_wanted(pair)).map(as_match).collect();
        let kept = Vec::from_iter(self.kept.iter().filter(|vote| is_wanted(vote.entries.map(|it| it as usize))));
        let ballot = |LoggedVote { entries: [left, right], winner, voter }| {
            Ballot::of(Vote { left, right, winner, style: Default::default(), voter: Some(voter) })
        };
        let entries = self.names().len();
        move || Poll::new(entries, matches, kept.into_iter().map(ballot).collect())
    }

    pub fn poll(&self) -> Poll {
        self.copy(|_| true)()
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::Xoshiro256PlusPlus;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::Votes;
    use crate::style::Control;

    #[test]
    fn it_holds_the_sums_of_the_votes_and_of_those_since_any_point() {
        let (mut random, mut votes, mut tally) =
            (Xoshiro256PlusPlus::seed_from_u64(1), Votes::default(), Tally::default());
        for _ in 0..1000 {
            let first = random.random_range(0..30);
            let [left, right] = [first, (first + random.random_range(1..30)) % 30].map(|it| it.to_string());
            let winner = [Winner::Left, Winner::Right, Winner::Tie][random.random_range(0..3)];
            let voter = Voter::named(["", "ann", "bob"][random.random_range(0..3)]);
            votes.add([&left, &right], winner, Default::default(), voter);
            tally.add([&left, &right], winner, voter);
        }
        let of = |votes: &[Vote]| Poll::of_votes(30, votes.to_vec(), Control::None);
        assert_eq!((tally.poll().meetings(), tally.names()), (of(&votes.all).meetings(), votes.names()));
        assert_eq!(
            (tally.record(&votes.names()[7]), tally.record("nobody")),
            (of(&votes.all).results()[7].0, Record::default())
        );

        let (before, after) = votes.all.split_at(600);
        let (with_voter, without): (Vec<_>, Vec<_>) = before.iter().partition(|vote| vote.voter.is_some());
        let earlier = Earlier {
            without_voter: of(&without).results()[7].0,
            with_voter: of(&with_voter).results()[7].0.battles() as usize,
        };
        let ((record, evidence), expected) = (tally.since(7, earlier), of(after).results()[7]);
        assert_eq!((record, evidence.whole_voters()), (expected.0, expected.1.whole_voters()));
        assert!((evidence.win_rate() - expected.1.win_rate()).abs() < 1e-12);
    }
}
