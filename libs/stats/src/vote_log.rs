//! Votes with their voters, in order, at 8 bytes each. Few entries are live at once, so a page of votes names each of
//! its entries by one byte.

use crate::{Voter, Winner};

const PAGE_VOTES: usize = 4096;
const PAGE_ENTRIES: usize = u8::MAX as usize + 1;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LoggedVote<Entry = u32> {
    pub entries: [Entry; 2],
    pub winner: Winner,
    pub voter: Voter,
}

#[derive(Clone, Debug, Default)]
struct Page {
    entries: Vec<u32>,
    votes: Vec<LoggedVote<u8>>,
}

impl Page {
    fn has_room(&self) -> bool {
        self.votes.len() < PAGE_VOTES && self.entries.len() + 2 <= PAGE_ENTRIES
    }

    fn place(&mut self, entry: u32) -> u8 {
        self.entries.iter().position(|&it| it == entry).unwrap_or_else(|| {
            self.entries.push(entry);
            self.entries.len() - 1
        }) as u8
    }

    fn votes(&self) -> impl Iterator<Item = LoggedVote> + Clone {
        self.votes.iter().map(|&LoggedVote { entries, winner, voter }| LoggedVote {
            entries: entries.map(|place| self.entries[usize::from(place)]),
            winner,
            voter,
        })
    }
}

#[derive(Clone, Debug, Default)]
pub struct VoteLog(Vec<Page>);

impl VoteLog {
    pub fn push(&mut self, LoggedVote { entries, winner, voter }: LoggedVote) {
        let mut page = self.0.pop_if(|page| page.has_room()).unwrap_or_default();
        let entries = entries.map(|entry| page.place(entry));
        page.votes.push(LoggedVote { entries, winner, voter });
        self.0.push(page);
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|page| page.votes.len()).sum()
    }

    pub fn iter(&self) -> impl Iterator<Item = LoggedVote> {
        self.0.iter().flat_map(Page::votes)
    }

    /// The votes on one entry, each as if that entry were on the left.
    pub fn on(&self, entry: u32) -> impl Iterator<Item = (Voter, Winner)> + Clone {
        let votes = self.0.iter().filter(move |page| page.entries.contains(&entry)).flat_map(Page::votes);
        votes.filter_map(move |vote| match vote.entries.map(|it| it == entry) {
            [true, _] => Some((vote.voter, vote.winner)),
            [_, true] => Some((vote.voter, vote.winner.mirrored())),
            _ => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::Xoshiro256PlusPlus;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn it_returns_every_vote_however_many_entries_are_live() {
        assert_eq!(size_of::<LoggedVote<u8>>(), 8);
        let mut random = Xoshiro256PlusPlus::seed_from_u64(1);
        for live in [2, 255, 256, 257, 100_000] {
            let votes = Vec::from_iter((0..3 * PAGE_VOTES).map(|number| {
                let left = random.random_range(0..live);
                LoggedVote {
                    entries: [left, (left + random.random_range(1..live)) % live],
                    winner: [Winner::Left, Winner::Right, Winner::Tie][number % 3],
                    voter: Voter::named(&number.to_string()).unwrap(),
                }
            }));
            let mut log = VoteLog::default();
            votes.iter().for_each(|&vote| log.push(vote));
            assert_eq!((log.len(), &Vec::from_iter(log.iter())), (votes.len(), &votes));
            let entry = votes[0].entries[1];
            assert_eq!(log.on(entry).next(), Some((votes[0].voter, Winner::Right)));
            assert_eq!(log.on(entry).count(), votes.iter().filter(|vote| vote.entries.contains(&entry)).count());
        }
    }
}
