//! The formulas behind every figure that Gauntlet reports.

mod histogram;
mod latency;
mod noise;
mod rating;

pub use histogram::Histogram;
pub use latency::{mean, percentile, throughput_at_budget};
pub use noise::{Trend, margin_of_difference};
pub use rating::{Match, Rating, rate};

/// A share of trials.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Proportion {
    pub share: f64,
    pub standard_error: f64,
}

impl Proportion {
    /// Absent, not zero, when there was no trial.
    pub fn of(successes: f64, trials: u32) -> Option<Self> {
        let share = successes / f64::from(trials);
        (trials > 0).then(|| Self { share, standard_error: (share * (1.0 - share) / f64::from(trials)).sqrt() })
    }
}

#[cfg(test)]
mod reference_figures;
