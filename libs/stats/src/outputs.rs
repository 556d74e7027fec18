//! Whether what an engine wrote is what the model writes.

use std::collections::HashSet;

use statrs::distribution::{Binomial, DiscreteCDF};

use crate::mean;
use crate::noise::margin_of_mean;

const GRAM_CHARACTERS: usize = 16;
/// A token is a miss if its log-probability is this far below the best one's. A nearer tie may fall either way.
pub const MISS_GAP: f64 = 0.01;
/// What an entry may miss even if the baseline misses nothing.
const SPARE_MISS_SHARE: f64 = 0.005;
/// A disqualification is final, so chance may cause one only once in a thousand races. This counts both tails.
const RISK: f64 = 0.002;

/// The most that an entry may miss, from each reply's share of misses on the same prompts.
///
/// The baseline misses too, since it rounds differently when it scores a text than when it writes one. An entry's own
/// rounding may add as much again.
pub fn max_miss_share(baseline: &[f64], entry: &[f64]) -> Option<f64> {
    let differences = Vec::from_iter(entry.iter().zip(baseline).map(|(entry, baseline)| entry - baseline));
    Some(2.0 * mean(baseline)? + SPARE_MISS_SHARE + margin_of_mean(&differences, RISK)?)
}

/// The share of n-grams that are new within their own text. `None` if no text is long enough to have one.
pub fn distinct_share<'a>(texts: impl Iterator<Item = &'a str>) -> Option<f64> {
    let (mut distinct, mut all) = (0, 0);
    for letters in texts.map(|text| Vec::from_iter(text.chars())) {
        distinct += letters.windows(GRAM_CHARACTERS).collect::<HashSet<_>>().len();
        all += letters.windows(GRAM_CHARACTERS).len();
    }
    (all > 0).then(|| distinct as f64 / all as f64)
}

/// The 0.001 quantile, which is the log-probability of a text's least likely tokens.
pub fn rare(values: &[f64]) -> Option<f64> {
    crate::latency::quantile(values, 0.001)
}

/// Whether an entry's replies have some flaw more often than chance explains, by a sign test. Each pair says whether the
/// baseline's and the entry's reply to one prompt have it.
pub fn is_flawed_more_often(pairs: impl Iterator<Item = [bool; 2]>) -> bool {
    let differing = Vec::from_iter(pairs.filter(|[baseline, entry]| baseline != entry));
    let only_baseline = differing.iter().filter(|[baseline, _]| *baseline).count();
    Binomial::new(0.5, differing.len() as u64).is_ok_and(|chance| chance.cdf(only_baseline as u64) < RISK / 2.0)
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn a_loop_has_few_distinct_n_grams() {
        assert_eq!(distinct_share(["ab".repeat(20).as_str(), "short"].into_iter()), Some(2.0 / 25.0));
        assert_eq!(rare(&Vec::from_iter((0..=500).map(f64::from))), Some(0.5));
    }

    #[test]
    fn ten_more_flawed_replies_are_no_chance_and_nine_may_be() {
        let test = |only_baseline, only_entry| {
            let pairs = [vec![[true, false]; only_baseline], vec![[false, true]; only_entry], vec![[true; 2]; 3]];
            is_flawed_more_often(pairs.concat().into_iter())
        };
        assert_eq!([test(0, 0), test(0, 9), test(0, 10), test(3, 13), test(13, 0)], [false, false, true, false, false]);
    }

    #[test]
    fn an_entry_may_miss_about_as_often_as_its_baseline_and_no_more() {
        let mut random = StdRng::seed_from_u64(1);
        let mut replies =
            |rate| Vec::from_iter((0..24).map(|_| (0..32).filter(|_| random.random_bool(rate)).count() as f64 / 32.0));
        for (of_baseline, of_entry, expected) in [(0.0, 0.002, 0), (0.03, 0.04, 0), (0.002, 0.1, 500)] {
            let is_caught = |_: &u32| {
                let (baseline, entry) = (replies(of_baseline), replies(of_entry));
                mean(&entry) > max_miss_share(&baseline, &entry)
            };
            assert_eq!((0..500).filter(is_caught).count(), expected, "{of_baseline} {of_entry}");
        }
    }
}
