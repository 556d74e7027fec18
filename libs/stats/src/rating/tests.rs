use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::fit::PRIOR_PRECISION;
use super::*;
use crate::Match;

fn played(left: usize, right: usize, left_wins: u32, right_wins: u32, ties: u32) -> Match {
    Match { left_wins, right_wins, ties, ..Match::between(left, right) }
}

fn rated(entries: usize, matches: &[Match], anchor: Option<usize>) -> Vec<Rating> {
    rate(&Poll::of_matches(entries, matches), anchor).entries.into_iter().flatten().collect()
}

fn duel(left_wins: u32, right_wins: u32, ties: u32) -> Vec<Rating> {
    rated(2, &[played(0, 1, left_wins, right_wins, ties)], None)
}

#[test]
fn two_entries_match_the_closed_form() {
    // The gap is the log-odds, and its standard error is 1 / sqrt(n p (1-p)). Each entry takes half.
    let ratings = duel(750, 250, 0);
    assert!((ratings[0].rating - (1000.0 + 200.0 * 3f64.log10())).abs() < 0.01);
    let margin = Z_95 * POINTS_PER_UNIT / (1000.0f64 * 0.75 * 0.25).sqrt() / 2.0;
    assert!((ratings[0].upper - ratings[0].rating - margin).abs() < 0.01);
    assert_eq!((ratings[0].rank, ratings[1].rank), (1, 2));
    assert!(!ratings[0].is_provisional());

    let anchored = rated(2, &[played(0, 1, 750, 250, 0)], Some(1));
    assert_eq!([anchored[1].lower, anchored[1].rating, anchored[1].upper], [1000.0; 3]);
    assert!((anchored[0].rating - (1000.0 + 400.0 * 3f64.log10())).abs() < 0.02);
    assert!((anchored[0].upper - anchored[0].rating - 2.0 * margin).abs() < 0.02);
}

#[test]
fn a_tie_is_half_a_win() {
    assert!((duel(10, 0, 20)[0].rating - duel(20, 10, 0)[0].rating).abs() < 1e-6);
}

#[test]
fn an_unbeaten_or_winless_entry_is_finite_wide_and_provisional() {
    for rating in duel(3, 0, 0) {
        assert!(rating.rating.is_finite() && rating.upper - rating.lower > 500.0, "{rating:?}");
        assert!(rating.rank == 1 && rating.is_provisional());
    }
    let long = duel(1_000_000, 0, 0);
    assert!(long[0].upper.is_finite() && long[0].is_provisional() && long[1].rank == 2);
    assert!(duel(0, 0, 100)[0].is_provisional());
}

#[test]
fn nine_to_none_parts_two_entries_and_two_to_none_does_not() {
    let ranks = |wins| Vec::from_iter(duel(wins, 0, 0).iter().map(|rating| rating.rank));
    assert_eq!([ranks(9), ranks(2)], [[1, 2], [1, 1]]);
}

#[test]
fn entries_that_never_met_are_parted_through_a_common_opponent() {
    let ratings = rate(&Poll::of_matches(3, &[played(0, 1, 570, 430, 0), played(1, 2, 570, 430, 0)]), None);
    assert_eq!(Vec::from_iter(ratings.entries.iter().flatten().map(|rating| rating.rank)), [1, 2, 3]);
    assert!(!ratings.are_level(0, 2));
}

#[test]
fn entries_that_never_met_are_in_groups_that_do_not_move_each_other() {
    let both = rate(&Poll::of_matches(5, &[played(0, 1, 7, 3, 0), played(2, 3, 900, 100, 0)]), Some(3)).entries;
    for (alone, beside) in duel(7, 3, 0).iter().zip(both.iter().flatten()) {
        assert!((alone.rating - beside.rating).abs() < 1e-6 && (alone.upper - beside.upper).abs() < 1e-6);
    }
    let places: Vec<_> = both.iter().map(|entry| entry.map(|rating| (rating.group, rating.rank))).collect();
    assert_eq!(places, [Some((1, 1)), Some((1, 1)), Some((2, 1)), Some((2, 2)), None]);
}

#[test]
fn a_newcomers_first_votes_move_nobody_else() {
    for ((wins, losses), newcomer) in [((48, 12), (1, 0)), ((48, 12), (1, 1)), ((20, 4), (0, 1))] {
        let with_it =
            rate(&Poll::of_matches(3, &[played(0, 1, wins, losses, 0), played(2, 0, newcomer.0, newcomer.1, 0)]), None)
                .entries;
        for (before, after) in duel(wins, losses, 0).iter().zip(with_it.iter().flatten()) {
            assert!(
                (before.rating - after.rating).abs() < 1.0 && (before.upper - after.upper).abs() < 1.0,
                "{after:?}"
            );
            assert_eq!(before.rank, after.rank);
        }
    }
}

#[test]
fn no_entries_and_no_matches_give_no_ratings() {
    assert_eq!(rate(&Poll::of_matches(0, &[]), None).entries, []);
    assert_eq!(rate(&Poll::of_matches(1, &[played(0, 0, 4, 0, 0)]), Some(0)).entries, [None]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..ProptestConfig::default() })]

    #[test]
    fn the_fit_explains_every_entrys_score(results in prop::collection::vec((0..5usize, 1..5usize, 1..500u32, 0..5u32, 0..5u32), 1..10)) {
        let matches: Vec<_> =
            results.iter().map(|&(left, offset, wins, losses, ties)| played(left, (left + offset) % 5, wins, losses, ties)).collect();
        let ratings = rate(&Poll::of_matches(5, &matches), None).entries;
        let mut surplus = [0.0; 5];
        for played in &matches {
            let gap = ratings[played.right].unwrap().rating - ratings[played.left].unwrap().rating;
            let extra = f64::from(played.battles()) * (played.record().win_rate() - 1.0 / (1.0 + 10f64.powf(gap / 400.0)));
            surplus[played.left] += extra;
            surplus[played.right] -= extra;
        }
        for (rating, surplus) in ratings.iter().zip(surplus).filter_map(|(rating, surplus)| Some(((*rating)?, surplus))) {
            // The prior pulls towards the mean of the whole group.
            let group = ratings.iter().flatten().filter(|other| other.group == rating.group);
            let level = crate::mean(&Vec::from_iter(group.map(|other| other.rating))).unwrap();
            prop_assert!((surplus - PRIOR_PRECISION * (rating.rating - level) / POINTS_PER_UNIT).abs() < 1e-5);
            prop_assert!(rating.lower < rating.rating && rating.rating < rating.upper);
        }
    }
}
