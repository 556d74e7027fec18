//! Single votes between named entries.

use crate::names::Names;
use crate::style::Contrast;
use crate::{Voter, Winner};

/// One result between two entries, which are numbered from 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Vote {
    pub left: u32,
    pub right: u32,
    pub winner: Winner,
    pub style: Contrast,
    pub voter: Option<Voter>,
}

impl Vote {
    /// The same vote, with the lower-numbered entry on the left.
    pub(crate) fn in_order(self) -> Self {
        let Self { left, right, winner, style, voter } = self;
        match left <= right {
            true => self,
            false => Self { left: right, right: left, winner: winner.mirrored(), style: style.map(|it| -it), voter },
        }
    }
}

/// Votes in their order, with the entries' names in the order of their first vote.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Votes {
    pub all: Vec<Vote>,
    names: Names,
}

impl Votes {
    pub fn add(&mut self, sides: [&str; 2], winner: Winner, style: Contrast, voter: Option<Voter>) {
        let [left, right] = sides.map(|name| self.names.enter(name));
        self.all.push(Vote { left, right, winner, style, voter });
    }

    pub fn names(&self) -> &[String] {
        self.names.all()
    }

    pub fn entry(&self, name: &str) -> Option<usize> {
        self.names.number(name)
    }
}
