//! Who meets whom before a judge, and on which conversation. A pure function of the battles so far.

use std::collections::HashMap;

use gauntlet_stats::{Prospects, Rating};

/// A past battle on the current conversations, before the current judge.
pub struct Played {
    pub sides: [String; 2],
    pub is_void: bool,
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

/// The fewest battles that bring every entry from its `battles` to the target.
pub fn remaining(battles: &[u32], target: u32) -> u32 {
    let lacking = || battles.iter().map(|&had| target.saturating_sub(had));
    if battles.len() < 2 { 0 } else { lacking().sum::<u32>().div_ceil(2).max(lacking().max().unwrap_or_default()) }
}

#[derive(Default)]
struct Entry {
    id: String,
    battles: u32,
    meetings: HashMap<String, u32>,
    conversations: HashMap<usize, u32>,
}

pub struct Schedule {
    entries: Vec<Entry>,
    prospects: Prospects,
    target: u32,
    conversations: usize,
}

impl Schedule {
    /// `ratings` are those of `ids`.
    pub fn new(
        ids: Vec<String>,
        ratings: &[Option<Rating>],
        past: &[Played],
        target: u32,
        conversations: usize,
    ) -> Self {
        let entries = ids.into_iter().map(|id| Entry { id, ..Entry::default() }).collect();
        let mut schedule = Self { entries, prospects: Prospects::new(ratings), target, conversations };
        past.iter().for_each(|played| schedule.record(played));
        schedule
    }

    fn record(&mut self, played: &Played) {
        for entry in &mut self.entries {
            let Some(side) = played.sides.iter().position(|id| *id == entry.id) else { continue };
            entry.battles += u32::from(!played.is_void);
            *entry.meetings.entry(played.sides[1 - side].clone()).or_default() += 1;
            *entry.conversations.entry(played.conversation).or_default() += 1;
        }
    }
}

/// The entry with the fewest battles meets the opponent that is worth most, on a conversation that neither has had.
/// Opponents that lack battles come first. Worth is shared out over meetings, so that one pair does not get them all.
impl Iterator for Schedule {
    type Item = Pairing;

    fn next(&mut self) -> Option<Pairing> {
        let all = || self.entries.iter().enumerate();
        let (place, entry) = all().filter(|(_, it)| it.battles < self.target).min_by_key(|(_, it)| it.battles)?;
        let meetings = |other: &Entry| entry.meetings.get(&other.id).copied().unwrap_or_default();
        let appeal = |&(theirs, other): &(usize, &Entry)| {
            (other.battles < self.target, self.prospects.worth(place, theirs) / f64::from(1 + meetings(other)))
        };
        let others = all().filter(|&(theirs, _)| theirs != place).map(|other| (appeal(&other), other.1));
        let (_, opponent) =
            others.max_by(|(a, x), (b, y)| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)).then(y.battles.cmp(&x.battles)))?;
        let uses = |conversation: &usize| {
            [entry, opponent].iter().filter_map(|side| side.conversations.get(conversation)).sum::<u32>()
        };
        let all = 0..self.conversations;
        let conversation = all.clone().find(|conversation| uses(conversation) == 0).or_else(|| all.min_by_key(uses))?;

        let mut sides = [entry.id.clone(), opponent.id.clone()];
        sides.sort();
        let pairing = Pairing { sides: sides.clone(), conversation, meeting: meetings(opponent) };
        self.record(&Played { sides, is_void: false, conversation });
        Some(pairing)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use gauntlet_stats::Record;

    use super::*;

    fn ids(names: &str) -> Vec<String> {
        names.chars().map(String::from).collect()
    }

    fn unrated(names: &str, past: &[Played], target: u32, conversations: usize) -> Schedule {
        Schedule::new(ids(names), &vec![None; names.len()], past, target, conversations)
    }

    fn played(pairing: &Pairing) -> Played {
        Played { sides: pairing.sides.clone(), is_void: false, conversation: pairing.conversation }
    }

    #[test]
    fn every_entry_gets_its_battles_each_on_another_conversation() {
        for names in ["ab", "abc", "abcd", "abcde"] {
            let pairings: Vec<_> = unrated(names, &[], 30, 48).collect();
            for id in ids(names) {
                let own: Vec<_> = pairings.iter().filter(|pairing| pairing.sides.contains(&id)).collect();
                assert!((30..=32).contains(&own.len()), "{names}: {}", own.len());
                assert_eq!(own.iter().map(|pairing| pairing.conversation).collect::<BTreeSet<_>>().len(), own.len());
            }
        }
    }

    #[test]
    fn it_carries_on_from_any_point_as_if_it_had_not_stopped() {
        let all: Vec<_> = unrated("abc", &[], 6, 4).collect();
        for done in 0..=all.len() {
            let resumed = unrated("abc", &all[..done].iter().map(played).collect::<Vec<_>>(), 6, 4);
            let battles = Vec::from_iter(resumed.entries.iter().map(|entry| entry.battles));
            assert_eq!(remaining(&battles, 6) as usize, all.len() - done);
            assert_eq!(resumed.collect::<Vec<_>>(), all[done..]);
        }
    }

    #[test]
    fn a_newcomer_meets_the_leader_more_than_one_far_behind() {
        let record = Record { wins: 15, losses: 15, ties: 0 };
        let rated =
            |rating| Some(Rating { rating, lower: rating - 60.0, upper: rating + 60.0, rank: 1, group: 1, record });
        let past: Vec<_> = unrated("ab", &[], 30, 48).map(|pairing| played(&pairing)).collect();
        let pairings = Schedule::new(ids("abc"), &[rated(800.0), rated(1200.0), None], &past, 30, 48);
        let against_leader = pairings.filter(|pairing| pairing.sides == ["b", "c"]).count();
        assert!((20..30).contains(&against_leader), "{against_leader}");
    }

    #[test]
    fn an_entry_alone_has_no_battles() {
        assert_eq!((remaining(&[0], 30), unrated("a", &[], 30, 48).next()), (0, None));
    }
}
