//! Who meets whom, and on which conversation. A pure function of the battles so far.

use std::collections::HashMap;

/// An entry that has failed this many battles is given no more.
const MAX_FAILURES: u32 = 5;

/// A past battle on the current conversations, before the current judge.
pub struct Played {
    pub sides: [String; 2],
    pub failed: [bool; 2],
    pub conversation: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pairing {
    /// In the order of their ids.
    pub sides: [String; 2],
    pub conversation: usize,
    /// How often these two have met before.
    pub meeting: u32,
}

#[derive(Default)]
struct Record {
    battles: u32,
    failures: u32,
    meetings: HashMap<String, u32>,
    conversations: HashMap<usize, u32>,
}

pub struct Matchmaker {
    entries: Vec<(String, Record)>,
    target: u32,
    conversations: usize,
}

impl Matchmaker {
    pub fn new(live: Vec<String>, history: &[Played], target: u32, conversations: usize) -> Self {
        let mut matchmaker =
            Self { entries: live.into_iter().map(|id| (id, Record::default())).collect(), target, conversations };
        history.iter().for_each(|played| matchmaker.record(played));
        matchmaker.entries.retain(|(_, record)| record.failures < MAX_FAILURES);
        matchmaker
    }

    /// The fewest battles that bring every entry to the target.
    pub fn remaining(&self) -> u32 {
        let lacking = || self.entries.iter().map(|(_, record)| self.target.saturating_sub(record.battles));
        if self.entries.len() < 2 {
            0
        } else {
            lacking().sum::<u32>().div_ceil(2).max(lacking().max().unwrap_or_default())
        }
    }

    fn record(&mut self, played: &Played) {
        for (id, record) in &mut self.entries {
            let Some(side) = played.sides.iter().position(|other| other == id) else { continue };
            record.battles += u32::from(played.failed == [false; 2]);
            record.failures += u32::from(played.failed[side]);
            *record.meetings.entry(played.sides[1 - side].clone()).or_default() += 1;
            *record.conversations.entry(played.conversation).or_default() += 1;
        }
    }
}

/// The entry with the fewest battles meets the one that it has met least, on a conversation that neither has had.
impl Iterator for Matchmaker {
    type Item = Pairing;

    fn next(&mut self) -> Option<Pairing> {
        let (id, record) = self
            .entries
            .iter()
            .filter(|(_, record)| record.battles < self.target)
            .min_by_key(|(_, record)| record.battles)?;
        let meetings = |other: &String| record.meetings.get(other).copied().unwrap_or_default();
        let others = self.entries.iter().filter(|(other, _)| other != id);
        let (opponent, theirs) = others.min_by_key(|(other, theirs)| (meetings(other), theirs.battles))?;
        let uses = |conversation: &usize| {
            [record, theirs].iter().filter_map(|side| side.conversations.get(conversation)).sum::<u32>()
        };
        let all = 0..self.conversations;
        let conversation = all.clone().find(|conversation| uses(conversation) == 0).or_else(|| all.min_by_key(uses))?;

        let mut sides = [id.clone(), opponent.clone()];
        sides.sort();
        let pairing = Pairing { sides: sides.clone(), conversation, meeting: meetings(opponent) };
        self.record(&Played { sides, failed: [false; 2], conversation });
        Some(pairing)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn ids(names: &str) -> Vec<String> {
        names.chars().map(String::from).collect()
    }

    fn played(pairing: &Pairing) -> Played {
        Played { sides: pairing.sides.clone(), failed: [false; 2], conversation: pairing.conversation }
    }

    #[test]
    fn every_entry_gets_its_battles_each_on_another_conversation() {
        for names in ["ab", "abc", "abcd", "abcde"] {
            let pairings: Vec<_> = Matchmaker::new(ids(names), &[], 30, 48).collect();
            for id in ids(names) {
                let own: Vec<_> = pairings.iter().filter(|pairing| pairing.sides.contains(&id)).collect();
                assert!((30..=32).contains(&own.len()), "{names}: {}", own.len());
                assert_eq!(own.iter().map(|pairing| pairing.conversation).collect::<BTreeSet<_>>().len(), own.len());
            }
        }
    }

    #[test]
    fn it_carries_on_from_any_point_as_if_it_had_not_stopped() {
        let all: Vec<_> = Matchmaker::new(ids("abc"), &[], 6, 4).collect();
        for done in 0..=all.len() {
            let resumed = Matchmaker::new(ids("abc"), &all[..done].iter().map(played).collect::<Vec<_>>(), 6, 4);
            assert_eq!(resumed.remaining() as usize, all.len() - done);
            assert_eq!(resumed.collect::<Vec<_>>(), all[done..]);
        }
    }

    #[test]
    fn an_entry_alone_or_beside_one_that_keeps_failing_has_no_battles() {
        assert_eq!(Matchmaker::new(ids("a"), &[], 30, 48).remaining(), 0);
        let voids =
            (0..5).map(|conversation| Played { sides: ["a".into(), "b".into()], failed: [false, true], conversation });
        let mut matchmaker = Matchmaker::new(ids("ab"), &voids.collect::<Vec<_>>(), 30, 48);
        assert_eq!((matchmaker.remaining(), matchmaker.next()), (0, None));
    }
}
