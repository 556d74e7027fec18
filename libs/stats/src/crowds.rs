//! Seeded crowds of voters with tastes of their own, and judges that predict them. `--nocapture` shows their figures.

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::rating::POINTS_PER_UNIT;
use crate::retirement::Policy;
use crate::style::Control;
use crate::*;

struct Crowd {
    random: Xoshiro256PlusPlus,
    /// In log-odds.
    strengths: Vec<f64>,
}

impl Crowd {
    /// The entries are `points` apart, and the first is the weakest.
    fn new(seed: u64, entries: usize, points: f64) -> Self {
        let strength = |entry| (entry as f64 - (entries - 1) as f64 / 2.0) * points / POINTS_PER_UNIT;
        Self { random: Xoshiro256PlusPlus::seed_from_u64(seed), strengths: (0..entries).map(strength).collect() }
    }

    fn vote(&mut self, strengths: &[f64], voter: Option<Voter>) -> Vote {
        let left = self.random.random_range(0..strengths.len());
        let right = (left + self.random.random_range(1..strengths.len())) % strengths.len();
        let wins = self.random.random_bool(1.0 / (1.0 + (strengths[right] - strengths[left]).exp()));
        let winner = if wins { Winner::Left } else { Winner::Right };
        Vote { left: left as u32, right: right as u32, winner, style: Default::default(), voter }
    }

    /// One voter's votes. They like each entry up to `taste` more or less than others do.
    fn voter(&mut self, number: usize, votes: usize, taste: f64) -> Vec<Vote> {
        let own = Vec::from_iter(self.strengths.iter().map(|it| it + self.random.random_range(-taste..=taste)));
        (0..votes).map(|_| self.vote(&own, Voter::named(&number.to_string()))).collect()
    }

    fn voters(&mut self, count: usize, votes: usize, taste: f64) -> Vec<Vote> {
        (0..count).flat_map(|number| self.voter(number, votes, taste)).collect()
    }

    fn ratings(&self, votes: Vec<Vote>) -> Vec<Rating> {
        ratings(&Poll::of_votes(self.strengths.len(), votes, Control::None))
    }

    /// The share of the intervals that hold the truth, and their mean half-width.
    fn coverage(&self, ratings: &[Rating]) -> [f64; 2] {
        let covers = |(it, truth): (&Rating, &f64)| (it.lower..it.upper).contains(&(1000.0 + truth * POINTS_PER_UNIT));
        let covered = ratings.iter().zip(&self.strengths).filter(|&pair| covers(pair)).count();
        [covered as f64, ratings.iter().map(|it| it.upper - it.rating).sum()].map(|sum| sum / ratings.len() as f64)
    }
}

fn ratings(poll: &Poll) -> Vec<Rating> {
    rate(poll, None).entries.into_iter().flatten().collect()
}

fn means(runs: u64, figures: impl Fn(u64) -> [f64; 2]) -> [f64; 2] {
    (0..runs).map(figures).fold([0.0; 2], |sums, run| [0, 1].map(|it| sums[it] + run[it] / runs as f64))
}

#[test]
fn one_voter_with_ten_thousand_votes_changes_no_rank_and_retires_nobody() {
    const RUNS: u64 = 100;
    let policy = Policy { budget: 5000, leaders: 1 };
    // The honest voters find the entries equal, or clearly apart.
    for (entries, points) in [(2, 0.0), (4, 0.0), (20, 0.0), (2, 150.0), (4, 150.0)] {
        let (mut changed, mut unclustered, mut most_moved) = (0, 0, 0.0_f64);
        for seed in 0..RUNS {
            let mut crowd = Crowd::new(seed, entries, points);
            let honest = crowd.voters(200, 20, 0.5);
            let reversed = Vec::from_iter((0..entries).map(|entry| -100.0 * entry as f64));
            let attack = (0..10_000).map(|_| crowd.vote(&reversed, Voter::named("attacker")));
            let all = Vec::from_iter(attack.chain(honest.clone()));
            let nameless = crowd.ratings(all.iter().map(|&vote| Vote { voter: None, ..vote }).collect());
            let (before, after) = (crowd.ratings(honest), crowd.ratings(all));
            let fate = |board: &[Rating]| {
                Vec::from_iter(board.iter().map(|it| (it.rank, policy.verdict(it, it.evidence, board))))
            };
            changed += u64::from(fate(&before) != fate(&after));
            unclustered += u64::from(fate(&before) != fate(&nameless));
            most_moved = before.iter().zip(&after).map(|(a, b)| (a.rating - b.rating).abs()).fold(most_moved, f64::max);
        }
        println!(
            "{entries} entries {points} apart: changed {changed} ({unclustered} with no voters), moved at most {most_moved:.1}"
        );
        assert_eq!((changed, unclustered), (0, RUNS));
    }
}

#[test]
fn one_voter_alone_settles_nothing_however_many_entries_there_are() {
    for entries in [2, 3, 40] {
        let mut crowd = Crowd::new(1, entries, 2000.0);
        let poll = Poll::of_votes(entries, crowd.voter(1, 10_000, 0.0), Control::None);
        let (board, policy) = (ratings(&poll), Policy { budget: 2, leaders: 1 });
        assert!(
            board
                .iter()
                .all(|it| it.rank == 1 && it.is_provisional() && policy.verdict(it, it.evidence, &board).is_none())
        );
        assert!(
            poll.meetings()
                .iter()
                .all(|it| PairedTest { family: 1, margin: 0.25 }.finding(it.evidence) == Finding::Undecided)
        );
    }
}

#[test]
fn intervals_cover_the_truth_although_each_voter_has_a_taste() {
    for (entries, voters, votes, taste) in [(2, 200, 20, 2.0), (8, 200, 20, 2.0), (8, 200, 20, 0.0), (4, 10, 100, 2.0)]
    {
        let figures = |has_voters: bool| {
            means(300, |seed| {
                let mut crowd = Crowd::new(seed, entries, 0.0);
                let all = crowd.voters(voters, votes, taste).into_iter();
                crowd.coverage(
                    &crowd.ratings(all.map(|it| Vote { voter: it.voter.filter(|_| has_voters), ..it }).collect()),
                )
            })
        };
        let ([coverage, margin], unclustered) = (figures(true), figures(false));
        println!(
            "{entries} entries, {voters} x {votes} votes, taste {taste}: {coverage:.3}, ± {margin:.1}; with no voters {unclustered:.3?}"
        );
        assert!((0.93..0.995).contains(&coverage) && (taste == 0.0 || unclustered[0] < 0.9));
    }
}

#[test]
fn a_challenger_that_is_no_better_is_promoted_in_under_one_run_in_a_hundred() {
    const RUNS: u64 = 1000;
    for (points, bounds) in [(-10.0, 0..RUNS / 100), (0.0, 0..RUNS / 100), (100.0, RUNS * 99 / 100..RUNS + 1)] {
        // Voters come back, so earlier observations change, and the test is run after every vote.
        let is_promoted = |&seed: &u64| {
            let mut crowd = Crowd::new(seed, 2, points);
            let (mut votes, mut records) = (crowd.voters(400, 5, 1.0), std::collections::HashMap::<_, Record>::new());
            rand::seq::SliceRandom::shuffle(&mut votes[..], &mut crowd.random);
            let mut evidence = Evidence::default();
            votes.into_iter().map(Vote::in_order).any(|vote| {
                let record = records.entry(vote.voter).or_default();
                evidence += Evidence::of_voter(record).scaled(-1.0);
                record.count(vote.winner.mirrored());
                evidence += Evidence::of_voter(record);
                PairedTest::for_promotion(1).is_ahead(evidence)
            })
        };
        let promoted = (0..RUNS).filter(is_promoted).count() as u64;
        println!("a challenger {points} points ahead: promoted in {promoted} of {RUNS}");
        assert!(bounds.contains(&promoted));
    }
}

/// Coverage and margin with `votes` votes, and ten times as many battles that only the judge decides.
fn combined(votes: usize, judge: impl Fn(&Vote, &mut Crowd) -> Winner) -> [f64; 2] {
    means(1000, |seed| {
        let mut crowd = Crowd::new(seed, 4, 40.0);
        let all = crowd.voters(11 * votes, 1, 0.0);
        let all = Vec::from_iter(all.into_iter().map(|vote| (vote, judge(&vote, &mut crowd))));
        let (voted, unvoted) = all.split_at(votes);
        let prediction = Prediction {
            agreement: voted.iter().filter(|(vote, judged)| vote.winner == *judged).count() as f64 / votes as f64,
            unvoted: unvoted.iter().map(|&(vote, winner)| Vote { winner, ..vote }).collect(),
        };
        crowd.coverage(&ratings(&prediction.poll(4, voted.iter().map(|&(vote, it)| (vote, Some(it))).collect())))
    })
}

#[test]
fn with_a_good_judge_three_quarters_of_the_votes_give_a_narrower_interval() {
    let [_, alone] = means(1000, |seed| {
        let mut crowd = Crowd::new(seed, 4, 40.0);
        let votes = crowd.voters(400, 1, 0.0);
        crowd.coverage(&crowd.ratings(votes))
    });
    let judge = |vote: &Vote, crowd: &mut Crowd| {
        if crowd.random.random_bool(0.8) { vote.winner } else { vote.winner.mirrored() }
    };
    let [coverage, margin] = combined(300, judge);
    println!("400 votes alone: ± {alone:.1}. 300 with the judge: ± {margin:.1}, coverage {coverage:.3}");
    assert!(margin < alone && (0.93..=0.97).contains(&coverage));
}

#[test]
fn the_judge_still_narrows_the_interval_when_most_votes_are_ties() {
    let [alone, helped] = means(200, |seed| {
        let mut crowd = Crowd::new(seed, 2, 40.0);
        let all = crowd.voters(3300, 1, 0.0);
        let (voted, unvoted) = all.split_at(300);
        let tie = |&vote: &Vote| {
            let winner = if crowd.random.random_bool(0.6) { Winner::Tie } else { vote.winner };
            (Vote { winner, ..vote }, Some(vote.winner))
        };
        let votes = Vec::from_iter(voted.iter().map(tie));
        let alone = crowd.ratings(votes.iter().map(|&(vote, _)| vote).collect());
        let helped = ratings(&Prediction { agreement: 1.0, unvoted: unvoted.into() }.poll(2, votes));
        [alone, helped].map(|ratings| crowd.coverage(&ratings)[1])
    });
    assert!(helped < 0.85 * alone, "{helped} {alone}");
}

#[test]
fn one_tie_gives_no_narrow_interval() {
    let tie = Vote { left: 0, right: 1, winner: Winner::Tie, style: Default::default(), voter: Voter::named("a") };
    assert!(Crowd::new(0, 2, 0.0).ratings(vec![tie]).iter().all(|it| it.upper - it.rating > 300.0));
}

#[test]
fn a_judge_that_favours_the_weakest_entry_does_not_bias_the_combined_board() {
    for bias in [0.5, 1.0] {
        let [coverage, margin] = combined(300, |vote, crowd| match [vote.left, vote.right] {
            [0, _] if crowd.random.random_bool(bias) => Winner::Left,
            [_, 0] if crowd.random.random_bool(bias) => Winner::Right,
            _ if crowd.random.random_bool(0.8) => vote.winner,
            _ => vote.winner.mirrored(),
        });
        println!("it gives the weakest {bias} of its battles outright: coverage {coverage:.3}, ± {margin:.1}");
        assert!((0.93..=0.97).contains(&coverage));
    }
}
