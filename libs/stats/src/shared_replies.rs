//! Seeded trials in which every entry answers each conversation once, and all pairs meet on those replies, as they
//! do before a judge. `--nocapture` shows their figures.

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::*;

const BATCH: usize = 8;

/// A simulation of equally strong entries, whose scores on each conversation are independent.
struct Trial {
    random: Xoshiro256PlusPlus,
    entries: usize,
    matches: Vec<Match>,
}

impl Trial {
    fn new(seed: u64, entries: usize) -> Self {
        let pairs = (0..entries).flat_map(|right| (0..right).map(move |left| Match::between(left, right)));
        let matches = pairs.map(|played| Match { reuse: entries as f32 - 2.0, ..played }).collect();
        Self { random: Xoshiro256PlusPlus::seed_from_u64(seed), entries, matches }
    }

    fn judge_a_batch(&mut self) {
        for _ in 0..BATCH {
            // Scores are coarse, so that some battles are ties.
            let scores = Vec::from_iter((0..self.entries).map(|_| self.random.random_range(0..20)));
            self.matches.iter_mut().for_each(|it| it.count(scores[it.left].cmp(&scores[it.right]).into()));
        }
    }
}

#[test]
fn equal_entries_are_rarely_told_apart_however_many_there_are_and_whenever_judging_stops() {
    for (entries, conversations, runs) in [(2, 4000, 1000), (3, 400, 500), (12, 200, 200)] {
        let test = PairedTest::of_all_pairs(entries, 0.05);
        let is_ever_parted = |&seed: &u64| {
            let mut trial = Trial::new(seed, entries);
            (0..conversations / BATCH).any(|_| {
                trial.judge_a_batch();
                let is_parted = |it: &Match| matches!(test.finding(it.record()), Finding::Better | Finding::Worse);
                let is_ranked = rate(&Poll::of_matches(entries, &trial.matches), None)
                    .entries
                    .iter()
                    .flatten()
                    .any(|it| it.rank > 1);
                assert_eq!(is_ranked, trial.matches.iter().any(is_parted), "the board disagrees with the verdict");
                is_ranked
            })
        };
        let parted = (0..runs).filter(is_ever_parted).count();
        println!("{entries} entries, up to {conversations} conversations: told apart in {parted} of {runs}");
        assert!(parted as u64 * 20 <= runs);
    }
}

#[test]
fn intervals_cover_the_truth_although_battles_share_replies() {
    const RUNS: u64 = 300;
    const ENTRIES: usize = 10;
    let covered = (0..RUNS).map(|seed| {
        let mut trial = Trial::new(seed, ENTRIES);
        (0..12).for_each(|_| trial.judge_a_batch());
        rate(&Poll::of_matches(ENTRIES, &trial.matches), None)
            .entries
            .iter()
            .flatten()
            .filter(|it| (it.lower..it.upper).contains(&1000.0))
            .count()
    });
    let coverage = covered.sum::<usize>() as f64 / (RUNS as f64 * ENTRIES as f64);
    println!("coverage {coverage:.3}");
    assert!((0.93..=0.97).contains(&coverage), "{coverage}");
}
