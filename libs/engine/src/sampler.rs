//! From logits to a token: penalties, temperature, then top-k, min-p and top-p.

use std::collections::BTreeMap;

use rand::RngExt;
use rand::rngs::Xoshiro256PlusPlus;

use crate::{Sampling, TokenScore};

/// Logits are tested against a threshold this many at a time, which vectorises.
const SCAN: usize = 32;

pub struct Sampler {
    sampling: Sampling,
    rng: Xoshiro256PlusPlus,
    /// How often each token was generated. The prompt is not penalised.
    counts: BTreeMap<u32, u32>,
}

impl Sampler {
    pub fn new(sampling: Sampling, rng: Xoshiro256PlusPlus) -> Self {
        Self { sampling, rng, counts: BTreeMap::new() }
    }

    /// `logits` must be finite.
    pub fn sample(&mut self, logits: &[f32]) -> u32 {
        let Sampling { presence_penalty, frequency_penalty, .. } = self.sampling;
        if presence_penalty == 0.0 && frequency_penalty == 0.0 {
            return self.draw(logits);
        }
        let mut penalised = logits.to_vec();
        for (&token, &count) in &self.counts {
            penalised[token as usize] -= presence_penalty + frequency_penalty * count as f32;
        }
        let token = self.draw(&penalised);
        *self.counts.entry(token).or_default() += 1;
        token
    }

    fn draw(&mut self, logits: &[f32]) -> u32 {
        let Sampling { temperature, top_k, top_p, min_p, .. } = self.sampling;
        if temperature == 0.0 {
            return highest(logits, 1)[0].0;
        }
        let best = highest(logits, top_k.max(1));
        let peak = best[0].1;
        let mut choices = if top_k == 0 { (0..).zip(logits.iter().copied()).collect() } else { best };
        choices.iter_mut().for_each(|(_, logit)| *logit = ((*logit - peak) / temperature).exp());
        choices.retain(|(_, weight)| *weight >= min_p && *weight > 0.0);
        let total = |choices: &[(u32, f32)]| choices.iter().map(|(_, weight)| f64::from(*weight)).sum::<f64>();
        if top_p < 1.0 {
            // All the weights below this floor together are less than what top-p leaves out, so none need be sorted.
            let all = total(&choices);
            let floor = all * f64::from(1.0 - top_p) / choices.len() as f64;
            choices.retain(|(_, weight)| f64::from(*weight) >= floor);
            choices.sort_unstable_by(likeliest_first);
            choices.truncate(reach(&choices, all * f64::from(top_p)) + 1);
        }
        choices[reach(&choices, total(&choices) * self.rng.random::<f64>())].0
    }
}

/// The index at which the running sum of weights reaches `mass`.
fn reach(choices: &[(u32, f32)], mass: f64) -> usize {
    let mut sum = 0.0;
    let reached = choices.iter().position(|(_, weight)| {
        sum += f64::from(*weight);
        sum >= mass
    });
    reached.unwrap_or(choices.len() - 1)
}

fn likeliest_first(a: &(u32, f32), b: &(u32, f32)) -> std::cmp::Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

/// The `count` highest logits, highest first. Only those above a rising threshold are ever sorted.
fn highest(logits: &[f32], count: usize) -> Vec<(u32, f32)> {
    let count = count.min(logits.len());
    if count == 0 {
        return Vec::new();
    }
    let (mut best, mut threshold) = (Vec::with_capacity(2 * count + SCAN), f32::NEG_INFINITY);
    for (start, chunk) in (0..).step_by(SCAN).zip(logits.chunks(SCAN)) {
        if chunk.iter().fold(false, |any, logit| any | (*logit > threshold)) {
            best.extend((start..).zip(chunk.iter().copied()).filter(|(_, logit)| *logit > threshold));
            if best.len() >= 2 * count {
                threshold = best.select_nth_unstable_by(count - 1, likeliest_first).1.1;
                best.truncate(count);
            }
        }
    }
    best.sort_unstable_by(likeliest_first);
    best.truncate(count);
    best
}

pub fn all_finite(logits: &[f32]) -> bool {
    logits.iter().fold(true, |all, logit| all & logit.is_finite())
}

/// Turns any of `logits` into its log-probability.
pub fn log_softmax(logits: &[f32]) -> impl Fn(f32) -> f32 {
    let peak = highest(logits, 1)[0].1;
    let log_sum = logits.iter().map(|logit| f64::from((logit - peak).exp())).sum::<f64>().ln() as f32;
    move |logit| logit - peak - log_sum
}

pub fn score(logits: &[f32], token: u32, alternatives: usize) -> TokenScore {
    let (logprob, mut top) = (log_softmax(logits), highest(logits, alternatives));
    top.iter_mut().for_each(|(_, logit)| *logit = logprob(*logit));
    TokenScore { logprob: logprob(logits[token as usize]), top }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use rand::SeedableRng;

    use super::*;

    const PROBABILITIES: [f32; 4] = [0.15, 0.5, 0.05, 0.3];

    fn sampler(sampling: Sampling) -> Sampler {
        Sampler::new(sampling, Xoshiro256PlusPlus::seed_from_u64(1))
    }

    fn assert_shares(sampling: Sampling, expected: [f32; 4]) {
        let (mut sampler, mut shares) = (sampler(sampling), [0.0; 4]);
        (0..20_000).for_each(|_| shares[sampler.sample(&PROBABILITIES.map(f32::ln)) as usize] += 1.0 / 20_000.0);
        for (share, expected) in shares.into_iter().zip(expected) {
            assert!(if expected == 0.0 { share == 0.0 } else { (share - expected).abs() < 0.015 }, "{shares:?}");
        }
    }

    #[test]
    fn each_parameter_reshapes_the_distribution() {
        let plain = Sampling::default;
        assert_shares(plain(), PROBABILITIES);
        assert_shares(Sampling { temperature: 0.0, ..plain() }, [0.0, 1.0, 0.0, 0.0]);
        assert_shares(Sampling { temperature: 1e-40, ..plain() }, [0.0, 1.0, 0.0, 0.0]);
        assert_shares(Sampling { temperature: 0.5, ..plain() }, PROBABILITIES.map(|p| p * p / 0.365));
        assert_shares(Sampling { top_k: 2, ..plain() }, [0.0, 0.625, 0.0, 0.375]);
        assert_shares(Sampling { top_k: 99, ..plain() }, PROBABILITIES);
        assert_shares(Sampling { top_p: 0.7, ..plain() }, [0.0, 0.625, 0.0, 0.375]);
        assert_shares(Sampling { min_p: 0.2, ..plain() }, [0.158, 0.526, 0.0, 0.316]);
    }

    #[test]
    fn presence_is_penalised_once_and_frequency_each_time() {
        let run = |presence_penalty, frequency_penalty| {
            let mut sampler =
                sampler(Sampling { temperature: 0.0, presence_penalty, frequency_penalty, ..Sampling::default() });
            [(); 5].map(|()| sampler.sample(&[2.5, 0.0, 1.0]))
        };
        assert_eq!(run(2.0, 0.0), [0, 2, 0, 0, 0]);
        assert_eq!(run(0.0, 1.0), [0, 0, 2, 0, 1]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_highest_are_those_of_a_full_sort(logits in prop::collection::vec(1..50u8, 1..400), count in 0..70usize) {
            let logits: Vec<f32> = logits.into_iter().map(f32::from).collect();
            let mut sorted: Vec<_> = (0..).zip(logits.iter().copied()).collect();
            sorted.sort_by(likeliest_first);
            sorted.truncate(count);
            prop_assert_eq!(highest(&logits, count), sorted);
        }
    }
}
