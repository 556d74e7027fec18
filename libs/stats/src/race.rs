//! How much faster one engine is than another, and when enough is known to stop timing them.
//!
//! The unit of evidence is a bout, for which both engines are started afresh. A process can be lucky in where its
//! memory lies, and stay faster than its twin for as long as it lives, so the prompts of one bout are not independent.
//!
//! The test is group-sequential. It looks at Student's interval over the bouts a fixed number of times, and the looks
//! share the risk. So the interval holds whichever look it stops at.

use crate::comparison::RISK;
use crate::mean;
use crate::noise::margin_of_mean;

/// An entry that writes less than this share of the baseline's tokens gains nothing.
pub const LEAST_TOKEN_SHARE: f64 = 0.9;
/// The numbers of bouts after which a duel may end early. They share half of the risk, and the last look has the rest.
const EARLY_LOOKS: [usize; 10] = [3, 4, 6, 9, 13, 19, 28, 42, 63, 94];

/// A gain ends a duel early only after this many turns. An engine could be quick until a rare stall, which no interval
/// allows for before it is seen. These turns meet one that comes once in a hundred, 19 times in 20.
pub const TURNS_FOR_A_GAIN: usize = 300;

/// What a turn cost each engine.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TurnSeconds {
    pub reference: f64,
    pub challenger: f64,
}

impl TurnSeconds {
    /// Each slice is one reply's seconds until each of its tokens. Replies differ in length, so the challenger's time
    /// is what the reference's replies would have taken at its pace.
    pub fn of(reference: &[&[f64]], challenger: &[&[f64]]) -> Self {
        let [expected, written] = [reference, challenger].map(|all| all.iter().map(|it| it.len() as f64).sum::<f64>());
        let (mut theirs, mut own) = (0.0, 0.0);
        for (reference, challenger) in reference.iter().zip(challenger) {
            if let Some(last) = reference.len().min(challenger.len()).checked_sub(1) {
                (theirs, own) = (theirs + reference[last], own + challenger[last]);
            }
        }
        // A reply that stops early speeds up those beside it, so the missing tokens are charged for.
        let charge = if reference.len() > 1 { (expected / written).max(1.0) } else { 1.0 };
        let ratio = if theirs > 0.0 { own / theirs * charge } else { 1.0 };
        let ratio = if written < LEAST_TOKEN_SHARE * expected { ratio.max(1.0) } else { ratio };
        let whole: f64 = reference.iter().filter_map(|reply| reply.last()).sum();
        Self { reference: whole, challenger: whole * ratio }
    }
}

/// The share of the reference's time that the challenger saves, with its interval.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Score {
    pub value: f64,
    pub lower: f64,
    pub upper: f64,
}

/// The test of whether a challenger is faster.
pub struct SpeedTest {
    /// How many entries share the risk, by a Bonferroni correction.
    family: usize,
    /// The challenger wins once its interval lies above this gain.
    to_beat: f64,
    /// The test gives up once the interval lies below this gain.
    least_gain: f64,
    /// The share of the time that the challenger saved in each bout.
    bouts: Vec<f64>,
    turns: usize,
}

impl SpeedTest {
    pub fn new(family: usize, to_beat: f64, least_gain: f64) -> Self {
        Self { family, to_beat, least_gain, bouts: Vec::new(), turns: 0 }
    }

    pub fn bouts(&self) -> usize {
        self.bouts.len()
    }

    pub fn turns(&self) -> usize {
        self.turns
    }

    /// Every turn counts in full, however slow. An engine may be quick in most turns by putting work off to a few.
    pub fn add_bout(&mut self, turns: &[TurnSeconds]) {
        let reference: f64 = turns.iter().map(|turn| turn.reference).sum();
        let challenger: f64 = turns.iter().map(|turn| turn.challenger).sum();
        self.bouts.push(if reference > 0.0 { 1.0 - challenger / reference } else { 0.0 });
        self.turns += turns.len();
    }

    /// Returns the score if the duel should end now.
    pub fn conclusion(&self, is_out_of_time: bool) -> Option<Score> {
        if is_out_of_time && self.bouts() >= EARLY_LOOKS[0] {
            return self.score(RISK / 2.0);
        }
        let score = EARLY_LOOKS.contains(&self.bouts()).then(|| self.score(RISK / 2.0 / EARLY_LOOKS.len() as f64))?;
        score.filter(|score| {
            if score.lower > self.to_beat { self.turns >= TURNS_FOR_A_GAIN } else { score.upper < self.least_gain }
        })
    }

    fn score(&self, risk: f64) -> Option<Score> {
        let (value, margin) = (mean(&self.bouts)?, margin_of_mean(&self.bouts, risk / self.family as f64)?);
        Some(Score { value, lower: value - margin, upper: (value + margin).min(1.0) })
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn every(seconds: f64, tokens: u32) -> Vec<f64> {
        (1..=tokens).map(|token| f64::from(token) * seconds).collect()
    }

    #[test]
    fn a_reply_is_timed_to_the_shorter_ones_end_and_gains_nothing_by_stopping() {
        for (entry, ratio) in [
            (every(0.5, 10), 2.0),
            (every(0.5, 9), 2.0),
            (every(0.5, 30), 2.0),
            (every(0.5, 8), 1.0),
            (every(2.0, 8), 0.5),
            (vec![], 1.0),
        ] {
            let expected = TurnSeconds { reference: 10.0, challenger: 10.0 / ratio };
            assert_eq!(TurnSeconds::of(&[&every(1.0, 10)], &[&entry]), expected);
        }
        assert_eq!(TurnSeconds::of(&[&[]], &[&[1.0]]), TurnSeconds { reference: 0.0, challenger: 0.0 });
    }

    #[test]
    fn dropping_one_reply_of_many_does_not_pay() {
        let (whole, relieved) = (every(1.0, 10), every(0.95, 10));
        let mut entry = vec![relieved.as_slice(); 19];
        entry.push(&[]);
        assert!((TurnSeconds::of(&[whole.as_slice(); 20], &entry).challenger - 200.0).abs() < 1e-9);
    }

    #[test]
    fn an_engine_that_is_quick_but_for_a_stall_now_and_then_is_scored_by_its_total_time() {
        for turns_between_stalls in [2, 5, 12, 30] {
            let (mut test, stall) = (SpeedTest::new(1, 0.0, 0.01), 0.6 * f64::from(turns_between_stalls));
            let seconds = |turn| 0.6 + if turn % turns_between_stalls == 0 { stall } else { 0.0 };
            let turns = Vec::from_iter((0..60).map(|turn| TurnSeconds { reference: 1.0, challenger: seconds(turn) }));
            turns.chunks(12).for_each(|bout| test.add_bout(bout));
            assert!((test.conclusion(true).unwrap().value + 0.2).abs() < 1e-9, "{turns_between_stalls}");
        }
    }

    #[test]
    fn an_engine_that_is_slower_for_its_rare_stalls_seldom_wins() {
        let mut random = StdRng::seed_from_u64(3);
        let mut wins = || {
            let mut test = SpeedTest::new(1, 0.0, 0.01);
            loop {
                // It saves a quarter of each turn, and its stalls cost 0.4 of a turn on average.
                let stall = |_| if random.random_bool(0.025) { 16.0 } else { 0.0 };
                let turn = |stall| TurnSeconds { reference: 1.0, challenger: 0.75 + stall };
                test.add_bout(&Vec::from_iter((0..12).map(stall).map(turn)));
                if let Some(score) = test.conclusion(test.bouts() == 100) {
                    return score.lower > 0.0;
                }
            }
        };
        assert!((0..1000).filter(|_| wins()).count() <= 25);
    }

    /// The chance that other work interrupts a turn, and the share of a turn that this adds.
    type Interruptions = (f64, f64);
    const QUIET: Interruptions = (0.02, 0.3);
    const BUSY: Interruptions = (0.1, 1.0);

    /// A bout has 8 turns. Each start is lucky by 1% and each turn by 2%.
    fn duel(random: &mut StdRng, (chance, delay): Interruptions, gain: f64, most_bouts: usize) -> (Score, usize) {
        let mut test = SpeedTest::new(1, 0.0, 0.01);
        let normal = |random: &mut StdRng| (0..3).map(|_| random.random_range(-1.0..1.0)).sum::<f64>();
        loop {
            let luck = [1.0, 1.0 - gain].map(|seconds| seconds * (1.0 + 0.01 * normal(random)));
            let turn = |_| {
                let [reference, challenger] = luck.map(|seconds| {
                    seconds * (1.0 + 0.02 * normal(random)) + if random.random_bool(chance) { delay } else { 0.0 }
                });
                TurnSeconds { reference, challenger }
            };
            test.add_bout(&Vec::from_iter((0..8).map(turn)));
            if let Some(score) = test.conclusion(test.bouts() == most_bouts) {
                return (score, test.bouts());
            }
        }
    }

    #[test]
    fn the_interval_holds_wherever_a_duel_stops_and_a_quiet_machine_finds_a_gain_of_3_percent() {
        let mut random = StdRng::seed_from_u64(1);
        for (machine, gain, most_bouts, found_in) in [
            (QUIET, 0.0, 3, 0..=25),
            (QUIET, 0.0, 100, 0..=25),
            (QUIET, 0.03, 20, 900..=1000),
            (BUSY, 0.0, 100, 0..=25),
            (BUSY, 0.03, 20, 0..=200),
        ] {
            let scores = Vec::from_iter((0..1000).map(|_| duel(&mut random, machine, gain, most_bouts).0));
            let found = scores.iter().filter(|score| score.lower > 0.0).count();
            let covered = scores.iter().filter(|score| (score.lower..=score.upper).contains(&gain)).count();
            println!("{machine:?}, a gain of {gain} within {most_bouts} bouts: found in {found}, covered in {covered}");
            assert!(found_in.contains(&found) && covered >= 950);
        }
    }

    #[test]
    fn a_plain_loss_ends_the_duel_at_once_and_a_plain_gain_at_the_first_look_with_enough_turns() {
        let mut random = StdRng::seed_from_u64(2);
        assert!(duel(&mut random, QUIET, -0.3, 100).1 <= 6);
        assert_eq!(duel(&mut random, QUIET, 0.3, 100).1, 42);
    }
}
