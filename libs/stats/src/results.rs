//! The results of battles, and their sums.

use crate::style::Contrast;

/// With fewer voters than this, a rating's interval is itself a rough estimate.
pub const SETTLED_BATTLES: u32 = 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Winner {
    Left,
    Right,
    Tie,
}

impl Winner {
    /// What the left side gets.
    pub fn score(self) -> f64 {
        match self {
            Self::Left => 1.0,
            Self::Right => 0.0,
            Self::Tie => 0.5,
        }
    }

    pub fn mirrored(self) -> Self {
        match self {
            Self::Left => Self::Right,
            Self::Right => Self::Left,
            Self::Tie => Self::Tie,
        }
    }
}

/// The results of some battles, as one side saw them.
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

    /// The share of wins, with a tie as half a win. It is 0.5 if there were no battles.
    pub fn win_rate(&self) -> f64 {
        match self.battles() {
            0 => 0.5,
            battles => (f64::from(self.wins) + f64::from(self.ties) / 2.0) / f64::from(battles),
        }
    }

    /// The same battles, as the opponent saw them.
    pub fn mirrored(&self) -> Self {
        Self { wins: self.losses, losses: self.wins, ties: self.ties }
    }

    /// Counts a battle in which this side was on the left.
    pub fn count(&mut self, winner: Winner) {
        self.wins += u32::from(winner == Winner::Left);
        self.losses += u32::from(winner == Winner::Right);
        self.ties += u32::from(winner == Winner::Tie);
    }

    /// The results that were added after the record was `earlier`.
    pub fn since(&self, earlier: &Self) -> Self {
        Self {
            wins: self.wins.saturating_sub(earlier.wins),
            losses: self.losses.saturating_sub(earlier.losses),
            ties: self.ties.saturating_sub(earlier.ties),
        }
    }
}

impl std::ops::AddAssign for Record {
    fn add_assign(&mut self, other: Self) {
        *self = Self { wins: self.wins + other.wins, losses: self.losses + other.losses, ties: self.ties + other.ties };
    }
}

impl FromIterator<Winner> for Record {
    fn from_iter<I: IntoIterator<Item = Winner>>(winners: I) -> Self {
        let mut record = Self::default();
        winners.into_iter().for_each(|winner| record.count(winner));
        record
    }
}

/// The summed results of battles between two entries that all have the same style contrast.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Match {
    pub left: usize,
    pub right: usize,
    pub left_wins: u32,
    pub right_wins: u32,
    pub ties: u32,
    pub style: Contrast,
    /// How many other battles each of its replies was also used in, on average.
    pub reuse: f32,
}

impl Match {
    pub fn between(left: usize, right: usize) -> Self {
        Self { left, right, ..Self::default() }
    }

    /// `record` is the left side's.
    pub fn of([left, right]: [usize; 2], Record { wins, losses, ties }: Record) -> Self {
        Self { left_wins: wins, right_wins: losses, ties, ..Self::between(left, right) }
    }

    pub fn count(&mut self, winner: Winner) {
        self.left_wins += u32::from(winner == Winner::Left);
        self.right_wins += u32::from(winner == Winner::Right);
        self.ties += u32::from(winner == Winner::Tie);
    }

    pub fn battles(&self) -> u32 {
        self.left_wins + self.right_wins + self.ties
    }

    /// The left side's results.
    pub fn record(&self) -> Record {
        Record { wins: self.left_wins, losses: self.right_wins, ties: self.ties }
    }

    /// The same battles, as the right side saw them.
    pub fn mirrored(&self) -> Self {
        let Self { left, right, left_wins, right_wins, ties, style, reuse } = *self;
        Self {
            left: right,
            right: left,
            left_wins: right_wins,
            right_wins: left_wins,
            ties,
            style: style.map(|it| -it),
            reuse,
        }
    }
}
