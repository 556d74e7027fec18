//! Voters, and results in which each counts once however often they vote.

use crate::Record;

/// A hash of a voter's name. It is short because a board keeps one for every vote. Among a million voters, fewer
/// than one pair is expected to share a hash, and such a pair only counts as one voter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Voter([u8; 5]);

impl Voter {
    /// A vote whose voter has no name stands alone.
    pub fn named(name: &str) -> Option<Self> {
        (!name.is_empty()).then(|| Self(blake3::hash(name.as_bytes()).as_bytes().as_chunks().0[0]))
    }
}

/// Wins, losses and ties, in voters.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Evidence {
    pub wins: f64,
    pub losses: f64,
    pub ties: f64,
}

impl Evidence {
    /// One voter's results, as one observation of their mean score. Their wins and losses cancel into ties, which keeps
    /// that mean. A bet's log wealth is concave in the score, so a test on these counts never overstates the evidence.
    pub fn of_voter(record: &Record) -> Self {
        let lead = 2.0 * record.win_rate() - 1.0;
        match record.battles() {
            0 => Self::default(),
            _ => Self { wins: lead.max(0.0), losses: (-lead).max(0.0), ties: 1.0 - lead.abs() },
        }
    }

    pub fn voters(&self) -> f64 {
        self.wins + self.losses + self.ties
    }

    /// The number of voters, without the rounding errors of their fractions.
    pub fn whole_voters(&self) -> u32 {
        self.voters().round() as u32
    }

    /// The share of wins, with a tie as half a win. It is 0.5 if nobody has voted.
    pub fn win_rate(&self) -> f64 {
        if self.voters() > 0.0 { (self.wins + self.ties / 2.0) / self.voters() } else { 0.5 }
    }

    pub fn mirrored(&self) -> Self {
        Self { wins: self.losses, losses: self.wins, ties: self.ties }
    }

    pub fn scaled(&self, factor: f64) -> Self {
        Self { wins: self.wins * factor, losses: self.losses * factor, ties: self.ties * factor }
    }
}

impl std::ops::AddAssign for Evidence {
    fn add_assign(&mut self, other: Self) {
        *self = Self { wins: self.wins + other.wins, losses: self.losses + other.losses, ties: self.ties + other.ties };
    }
}

/// Takes each battle as a voter of its own.
impl From<Record> for Evidence {
    fn from(Record { wins, losses, ties }: Record) -> Self {
        Self { wins: wins.into(), losses: losses.into(), ties: ties.into() }
    }
}
