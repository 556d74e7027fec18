//! Boards on which entries come and go, checked against the textbook's dense formulas and against the truth.

use nalgebra::{DMatrix, DVector};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use super::fit::PRIOR_PRECISION;
use super::*;
use crate::style::Control;
use crate::{Match, Vote, Winner};

struct History {
    /// In log-odds.
    truth: Vec<f64>,
    votes: Vec<Vote>,
    live: Vec<usize>,
}

/// Simulates a board of `seats` live entries, where each newcomer replaces a random one and some votes follow. Mean
/// strength rises by `progress` from the first entry to the last.
fn history(seed: u64, entries: usize, seats: usize, votes_each: usize, progress: f64) -> History {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
    let strength = |entry| random.random_range(-0.7..0.7) + progress * entry as f64 / entries as f64;
    let (truth, mut live, mut votes) = (Vec::from_iter((0..entries).map(strength)), Vec::from_iter(0..seats), vec![]);
    for newcomer in seats..entries {
        live[random.random_range(0..seats)] = newcomer;
        for _ in 0..votes_each {
            let seat = random.random_range(0..seats);
            let [left, right] = [seat, (seat + random.random_range(1..seats)) % seats].map(|seat| live[seat]);
            let winner = match random.random::<f64>() - 1.0 / (1.0 + (truth[right] - truth[left]).exp()) {
                -0.1..0.1 => Winner::Tie,
                ..0.0 => Winner::Left,
                _ => Winner::Right,
            };
            let style = std::array::from_fn(|_| random.random_range(-0.5..0.5));
            votes.push(Vote { left: left as u32, right: right as u32, winner, style, voter: None });
        }
    }
    History { truth, votes, live }
}

/// The parameters and their sandwich covariance.
fn dense(entries: usize, matches: &[Match]) -> (DVector<f64>, DMatrix<f64>) {
    let size = entries + FEATURES.len();
    let (mut parameters, prior) = (DVector::<f64>::zeros(size), DMatrix::identity(size, size) * PRIOR_PRECISION);
    loop {
        let (mut gradient, mut bread, mut filling) = (&parameters * -PRIOR_PRECISION, prior.clone(), prior.clone());
        for played in matches {
            let style = (entries..).zip(played.style.map(f64::from));
            let terms = Vec::from_iter([(played.left, 1.0), (played.right, -1.0)].into_iter().chain(style));
            let expected = 1.0 / (1.0 + (-terms.iter().map(|&(at, it)| it * parameters[at]).sum::<f64>()).exp());
            for (score, count) in [(1.0, played.left_wins), (0.0, played.right_wins), (0.5, played.ties)] {
                for &(row, outer) in &terms {
                    gradient[row] += f64::from(count) * outer * (score - expected);
                    for &(column, inner) in &terms {
                        bread[(row, column)] += f64::from(count) * outer * inner * expected * (1.0 - expected);
                        filling[(row, column)] += f64::from(count) * outer * inner * (score - expected).powi(2);
                    }
                }
            }
        }
        let inverse = bread.cholesky().unwrap().inverse();
        let step = &inverse * gradient;
        if step.amax() < 1e-10 {
            return (parameters, &inverse * filling * &inverse);
        }
        parameters += &step / (2.0 * step.amax()).max(1.0);
    }
}

#[test]
fn ratings_and_intervals_are_those_of_the_dense_formulas() {
    const ENTRIES: usize = 150;
    let History { mut votes, live, .. } = history(1, ENTRIES, 8, 20, 2.0);
    // One entry comes back long after it retired, and two others meet only each other.
    votes.push(Vote { left: 3, right: live[0] as u32, ..votes[0] });
    let apart = Vec::from_iter(votes[..40].iter().map(|&vote| Vote { left: 150, right: 151, ..vote }));
    votes.extend(apart);
    for control in [Control::None, Control::Length, Control::Style] {
        let poll = Poll::of_votes(ENTRIES + 2, votes.clone(), control);
        let (parameters, covariance) = dense(ENTRIES + 2, &poll.matches);
        let references = [&[][..], &live[..1], &live];
        for (ratings, reference) in rate_around(&poll, references).iter().zip(references) {
            let rated = || ratings.entries.iter().enumerate().filter_map(|(entry, it)| Some((entry, (*it)?)));
            let results = poll.results();
            assert!(rated().count() > 140 && rated().any(|(_, rating)| rating.group == 2));
            for (entry, rating) in rated() {
                let group = Vec::from_iter(rated().filter(|(_, it)| it.group == rating.group).map(|(entry, _)| entry));
                let named = Vec::from_iter(group.iter().copied().filter(|member| reference.contains(member)));
                let level = centre_of(if named.is_empty() { &group } else { &named }, &results);
                let mut weights = DVector::<f64>::zeros(parameters.len());
                weights[entry] = 1.0;
                level.iter().for_each(|&member| weights[member] -= 1.0 / level.len() as f64);
                let margin = Z_95 * weights.dot(&(&covariance * &weights)).sqrt() * POINTS_PER_UNIT;
                assert!((rating.rating - CENTRE - weights.dot(&parameters) * POINTS_PER_UNIT).abs() < 1e-6);
                assert!((rating.upper - rating.rating - margin).abs() < 1e-6, "{rating:?} {margin}");
                let above = || rated().filter(|(_, it)| it.group == rating.group && it.rating > rating.rating + 1e-6);
                let shown_better = above().filter(|&(other, _)| !ratings.are_level(entry, other)).count();
                let least = above().map(|(_, it)| it.rank).fold(1 + shown_better as u32, u32::max);
                assert_eq!(rating.rank, least);
            }
        }
    }
}

/// Returns how often the intervals contain the truth, and their mean half-width. It counts the settled entries among
/// `reference`, or among all entries if that is empty.
fn coverage(truth: &[f64], ratings: &Ratings, reference: &[usize]) -> [f64; 2] {
    let settled = |&(entry, _): &(usize, &Option<Rating>)| reference.is_empty() || reference.contains(&entry);
    let rated =
        ratings.entries.iter().enumerate().filter(settled).filter_map(|(entry, it)| Some((truth[entry], (*it)?)));
    let rated = Vec::from_iter(rated.filter(|(_, rating)| !rating.is_provisional()));
    let mean = |of: &dyn Fn(f64, Rating) -> f64| rated.iter().map(|&(a, b)| of(a, b)).sum::<f64>() / rated.len() as f64;
    let level = mean(&|truth, _| truth);
    let covers = |truth: f64, it: Rating| (it.lower..it.upper).contains(&(CENTRE + (truth - level) * POINTS_PER_UNIT));
    [mean(&|truth, rating| f64::from(covers(truth, rating))), mean(&|_, rating| rating.upper - rating.rating)]
}

#[test]
fn intervals_cover_the_truth_after_ten_thousand_entries_and_a_million_votes() {
    const RUNS: u64 = 20;
    let mut means = [[0.0; 2]; 2];
    for seed in 0..RUNS {
        let History { truth, votes, live } = history(seed, 10_000, 40, 100, 1000.0 / POINTS_PER_UNIT);
        let references = [&[][..], &live];
        let all = rate_around(&Poll::of_votes(truth.len(), votes, Control::None), references);
        for ((ratings, reference), mean) in all.iter().zip(references).zip(&mut means) {
            let figures = coverage(&truth, ratings, reference);
            *mean = std::array::from_fn(|figure| mean[figure] + figures[figure] / RUNS as f64);
        }
    }
    println!("coverage and margin of all {:.3?}, and among the live {:.3?}", means[0], means[1]);
    assert!(means.iter().all(|[coverage, _]| (0.92..=0.98).contains(coverage)), "{means:?}");
}
