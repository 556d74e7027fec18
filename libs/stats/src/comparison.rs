//! Whether one entry beats another on the same conversations. The test is anytime-valid: judging may stop at any point.
//!
//! It is a test by betting. To test that the win rate is at most m, a bettor stakes a fixed fraction of their wealth on
//! each battle, at the odds that m implies. If that is true they cannot expect to gain, so by Ville's inequality their
//! wealth *ever* grows k-fold with a probability of at most 1/k. The win rates that have not been rejected form a
//! confidence sequence. The wealth is split among many stake sizes, since the best one depends on the unknown gap.

use crate::Evidence;

/// The family-wise error rate: the highest probability that any comparison of a family is ever wrong.
pub const RISK: f64 = 0.05;
const STAKES: usize = 24;
/// The bisection steps that find each end of the interval. Each step halves the error.
const BISECTIONS: usize = 24;
/// Past this, no estimate of the battles still needed is given.
const MOST_BATTLES: u32 = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finding {
    Better,
    Worse,
    Equal,
    Undecided,
}

#[derive(Clone, Copy, Debug)]
pub struct PairedTest {
    /// How many comparisons share `RISK`, by a Bonferroni correction.
    pub family: usize,
    /// A win rate this close to a half counts as equal.
    pub margin: f64,
}

impl PairedTest {
    /// A test of every pair among some entries.
    pub fn of_all_pairs(entries: usize, margin: f64) -> Self {
        Self { family: entries * entries.saturating_sub(1) / 2, margin }
    }

    /// The test by which one of `challengers` replaces a champion. With this family, the chance that any of them is ever
    /// wrongly found ahead is at most 0.5%.
    pub fn for_promotion(challengers: usize) -> Self {
        Self { family: 5 * challengers, margin: 0.0 }
    }

    pub fn finding(&self, results: impl Into<Evidence>) -> Finding {
        let results = results.into();
        let sides = [results, results.mirrored()];
        match sides.map(|side| self.is_ahead(side)) {
            [true, _] => Finding::Better,
            [_, true] => Finding::Worse,
            _ if sides.iter().all(|side| self.exceeds(side, 0.5 - self.margin)) => Finding::Equal,
            _ => Finding::Undecided,
        }
    }

    pub fn is_ahead(&self, results: impl Into<Evidence>) -> bool {
        let results = results.into();
        // No stake's log wealth can exceed lead² / decided, so this cheap check spares most pairs the logarithms.
        let (lead, decided) = (results.wins - results.losses, results.wins + results.losses);
        lead > 0.0 && lead * lead / decided >= self.log_threshold() && self.exceeds(&results, 0.5)
    }

    /// The lowest and the highest win rate that the results leave possible.
    pub fn interval(&self, results: impl Into<Evidence>) -> [f64; 2] {
        let lowest = |results: &Evidence| {
            let (mut refuted, mut possible) = (0.0, results.win_rate());
            for _ in 0..BISECTIONS {
                let middle = f64::midpoint(refuted, possible);
                *(if middle > 0.0 && self.exceeds(results, middle) { &mut refuted } else { &mut possible }) = middle;
            }
            refuted
        };
        let results = results.into();
        [lowest(&results), 1.0 - lowest(&results.mirrored())]
    }

    /// Estimates how many more battles would decide the comparison, if they had the same mix of results as so far.
    pub fn battles_to_settle(&self, results: Evidence) -> Option<u32> {
        let battles = results.whole_voters();
        let grown = |total: u32| results.scaled(f64::from(total) / f64::from(battles));
        let totals = std::iter::successors(Some(battles + 1), |total| Some(total + total.div_ceil(16)));
        let mut totals = totals.take_while(|&total| battles > 0 && total <= MOST_BATTLES);
        totals.find(|&total| self.finding(grown(total)) != Finding::Undecided).map(|total| total - battles)
    }

    /// Whether the results reject the hypothesis that the win rate is at most `rate`.
    fn exceeds(&self, results: &Evidence, rate: f64) -> bool {
        let purse = |place: usize| {
            // The grid is denser at small stakes, which are the ones that detect small gaps.
            let stake = ((place as f64 + 0.5) / STAKES as f64).powf(1.5);
            let counts = [(results.wins, 1.0), (results.ties, 0.5), (results.losses, 0.0)];
            let growth = counts.map(|(count, score)| count * (stake * (score / rate - 1.0)).ln_1p());
            (growth.iter().sum::<f64>() - self.log_threshold()).exp()
        };
        (0..STAKES).map(purse).sum::<f64>() >= STAKES as f64
    }

    /// Half of each comparison's risk goes to each end of its interval.
    fn log_threshold(&self) -> f64 {
        (2.0 * self.family.max(1) as f64 / RISK).ln()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::Record;

    const ONE: PairedTest = PairedTest { family: 1, margin: 0.05 };

    fn record(wins: u32, losses: u32, ties: u32) -> Record {
        Record { wins, losses, ties }
    }

    #[test]
    fn nine_to_none_parts_two_models_and_two_to_none_does_not() {
        let findings = [(9, 0), (0, 9), (2, 0), (0, 0)].map(|(wins, losses)| ONE.finding(record(wins, losses, 0)));
        assert_eq!(findings, [Finding::Better, Finding::Worse, Finding::Undecided, Finding::Undecided]);
        assert_eq!((ONE.interval(record(0, 0, 0)), ONE.battles_to_settle(Evidence::default())), ([0.0, 1.0], None));
    }

    #[test]
    fn identical_replies_are_soon_equal_and_a_larger_family_asks_for_more() {
        assert_eq!([20, 64].map(|ties| ONE.finding(record(0, 0, ties))), [Finding::Undecided, Finding::Equal]);
        assert_eq!(PairedTest::of_all_pairs(10, 0.05).finding(record(9, 0, 0)), Finding::Undecided);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_finding_is_what_the_interval_shows(wins in 0..900u32, losses in 0..900u32, ties in 0..900u32, family in 1..50usize) {
            let (test, record) = (PairedTest { family, ..ONE }, record(wins, losses, ties));
            let [lower, upper] = test.interval(record);
            prop_assert!(lower <= record.win_rate() && record.win_rate() <= upper);
            let shown = match (lower, upper) {
                (0.5.., _) => Finding::Better,
                (_, ..=0.5) => Finding::Worse,
                (0.45.., ..=0.55) => Finding::Equal,
                _ => Finding::Undecided,
            };
            prop_assert_eq!(test.finding(record), shown);
        }

        #[test]
        fn turning_a_win_into_a_loss_never_raises_the_interval(wins in 1..200u32, losses in 0..200u32, ties in 0..50u32) {
            let [honest, failing] = [record(wins, losses, ties), record(wins - 1, losses + 1, ties)].map(|it| ONE.interval(it));
            prop_assert!(failing[0] <= honest[0] && failing[1] <= honest[1]);
        }
    }
}
