//! Seeded tournaments between entries of known strength. `--nocapture` shows their figures.

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::retirement::{Policy, is_clearly_behind};
use crate::style::Control;
use crate::*;

const ENTRIES: usize = 20;
const SPREAD: f64 = 200.0;
const POLICY: Policy = Policy { budget: 5000, leaders: 3 };
/// The live service also draws its pairs from ratings that are a little old.
const BATTLES_BETWEEN_FITS: usize = 200;

struct Tournament {
    random: Xoshiro256PlusPlus,
    /// Evenly spread around 1000, in random order.
    truth: [f64; ENTRIES],
    tie_share: f64,
    matches: Vec<Match>,
    records: [Record; ENTRIES],
}

fn chance_of_winning(points_ahead: f64) -> f64 {
    1.0 / (1.0 + 10f64.powf(-points_ahead / 400.0))
}

impl Tournament {
    fn new(seed: u64, tie_share: f64) -> Self {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
        let mut truth = std::array::from_fn(|place| 1000.0 + SPREAD * (place as f64 / (ENTRIES - 1) as f64 - 0.5));
        rand::seq::SliceRandom::shuffle(&mut truth[..], &mut random);
        let matches = (0..ENTRIES * ENTRIES).map(|cell| Match::between(cell / ENTRIES, cell % ENTRIES)).collect();
        Self { random, truth, tie_share, matches, records: Default::default() }
    }

    fn battle(&mut self, [a, b]: [usize; 2]) {
        let (left, right) = (a.min(b), a.max(b));
        let beyond = self.random.random::<f64>() - chance_of_winning(self.truth[left] - self.truth[right]);
        let winner = match beyond {
            _ if beyond.abs() < self.tie_share / 2.0 => Winner::Tie,
            ..0.0 => Winner::Left,
            _ => Winner::Right,
        };
        self.matches[left * ENTRIES + right].count(winner);
        self.records[left].count(winner);
        self.records[right].count(winner.mirrored());
    }

    fn pair_uniformly(&mut self, battles: usize) {
        for _ in 0..battles {
            let first = self.random.random_range(0..ENTRIES);
            let second = (first + self.random.random_range(1..ENTRIES)) % ENTRIES;
            self.battle([first, second]);
        }
    }

    /// Plays `battles` chosen by matchmaking, and returns the entries still live. `policy` is applied after every vote.
    fn pair_by_worth(&mut self, mut battles: usize, policy: Option<Policy>) -> Vec<usize> {
        let mut live = Vec::from_iter(0..ENTRIES);
        loop {
            let ratings = self.ratings();
            let entries: Vec<_> = live.iter().map(|&entry| ratings[entry]).collect();
            let field: Vec<_> = entries.iter().flatten().copied().collect();
            let Some(lottery) = Prospects::new(&entries).lottery().filter(|_| battles > 0) else { return live };
            for _ in 0..BATTLES_BETWEEN_FITS.min(battles) {
                let sides = lottery.draw(&mut self.random).map(|place| live[place]);
                self.battle(sides);
                battles -= 1;
                let verdict = |entry: usize| policy?.verdict(&ratings[entry]?, self.records[entry].into(), &field);
                if let Some(loser) = sides.into_iter().find(|&entry| verdict(entry).is_some()) {
                    live.retain(|&entry| entry != loser);
                    break;
                }
            }
        }
    }

    fn ratings(&self) -> Vec<Option<Rating>> {
        rate(&Poll::of_matches(ENTRIES, &self.matches), None).entries
    }

    fn best(&self) -> usize {
        (0..ENTRIES).max_by(|&a, &b| self.truth[a].total_cmp(&self.truth[b])).unwrap()
    }

    fn has_found_the_best(&self) -> bool {
        let ratings: Vec<_> = self.ratings().iter().map(|entry| entry.unwrap().rating).collect();
        ratings.iter().all(|&rating| rating <= ratings[self.best()])
    }
}

#[test]
fn intervals_cover_the_truth_95_times_in_100() {
    const RUNS: u64 = 300;
    for (battles, tie_share, by_worth) in [(500, 0.0, false), (5000, 0.3, false), (2000, 0.3, true)] {
        let covered = (0..RUNS).map(|seed| {
            let mut tournament = Tournament::new(seed, tie_share);
            match by_worth {
                true => drop(tournament.pair_by_worth(battles, None)),
                false => tournament.pair_uniformly(battles),
            }
            let rated = tournament.ratings().into_iter().flatten().zip(tournament.truth);
            // The truth is centred on the same entries as the ratings are.
            let settled = rated.clone().filter(|(rating, _)| !rating.is_provisional());
            let level = crate::mean(&Vec::from_iter(settled.map(|(_, truth)| truth))).unwrap() - 1000.0;
            rated.filter(|(rating, truth)| (rating.lower..rating.upper).contains(&(truth - level))).count()
        });
        let coverage = covered.sum::<usize>() as f64 / (RUNS as f64 * ENTRIES as f64);
        println!("{battles} battles, ties {tie_share}, matchmaking {by_worth}: coverage {coverage:.3}");
        assert!((0.93..=0.97).contains(&coverage), "{coverage}");
    }
}

#[test]
fn matchmaking_with_retirement_finds_the_best_in_half_the_battles_and_keeps_it() {
    const RUNS: u64 = 400;
    const BATTLES: usize = 15_000;
    let (mut found, mut found_uniformly, mut best_retired) = (0, 0, 0);
    for seed in 0..RUNS {
        let (mut ours, mut uniform) = (Tournament::new(seed, 0.0), Tournament::new(seed, 0.0));
        best_retired += u64::from(!ours.pair_by_worth(BATTLES, Some(POLICY)).contains(&ours.best()));
        uniform.pair_uniformly(2 * BATTLES);
        found += u64::from(ours.has_found_the_best());
        found_uniformly += u64::from(uniform.has_found_the_best());
    }
    println!("of {RUNS}: found {found}, uniformly with twice the battles {found_uniformly}, retired {best_retired}");
    assert!(found >= found_uniformly && best_retired * 100 < RUNS);
}

#[test]
fn an_entry_as_good_as_its_rivals_is_rarely_behind_however_often_that_is_checked() {
    const RUNS: usize = 2000;
    let mut random = Xoshiro256PlusPlus::seed_from_u64(1);
    let mut is_ever_behind = || {
        let mut record = Record::default();
        (0..POLICY.budget).any(|_| {
            *(if random.random() { &mut record.wins } else { &mut record.losses }) += 1;
            is_clearly_behind(record.into())
        })
    };
    let behind = (0..RUNS).filter(|_| is_ever_behind()).count();
    println!("{behind} of {RUNS} were ever clearly behind");
    assert!(behind * 100 < RUNS);
}

#[test]
fn equal_entries_share_the_first_rank_however_often_peoples_board_is_read() {
    const RUNS: u64 = 200;
    let is_ever_parted = |&seed: &u64| {
        let mut tournament = Tournament { truth: [1000.0; ENTRIES], ..Tournament::new(seed, 0.2) };
        (0..50).any(|_| {
            tournament.pair_uniformly(100);
            tournament.ratings().iter().flatten().any(|rating| rating.rank > 1)
        })
    };
    let parted = (0..RUNS).filter(is_ever_parted).count();
    println!("{parted} of {RUNS} boards ever parted equal entries");
    assert!(parted as u64 * 20 <= RUNS);
}

#[test]
fn a_control_takes_out_what_length_alone_has_won() {
    let (mut random, mut votes) = (Xoshiro256PlusPlus::seed_from_u64(1), Votes::default());
    for _ in 0..20_000 {
        let [wordy, terse] = [20..200, 10..100].map(|lengths| "w".repeat(random.random_range(lengths)));
        let style = style::contrast(&wordy, &terse);
        // The terse one is better by 50 points, but twice the length is worth 100.
        let wins = random.random_bool(chance_of_winning(300.0 * f64::from(style[0]) - 50.0));
        votes.add(["wordy", "terse"], if wins { Winner::Left } else { Winner::Right }, style, None);
    }
    let [plain, controlled] =
        [Control::None, Control::Length].map(|it| rate(&Poll::of_votes(2, votes.all.clone(), it), Some(1)));
    assert!(plain.entries[0].unwrap().lower > 1000.0);
    let wordy = controlled.entries[0].unwrap();
    assert!((wordy.lower..wordy.upper).contains(&950.0) && wordy.upper < 965.0, "{wordy:?}");
    assert!((controlled.style_points[0] - 100.0).abs() < 5.0, "{:?}", controlled.style_points);
}
