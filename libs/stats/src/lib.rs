//! The formulas behind every figure that Gauntlet reports.

mod agreement;
mod comparison;
mod histogram;
mod latency;
mod matchmaking;
mod names;
mod noise;
pub mod outputs;
mod pareto;
mod poll;
mod prediction;
pub mod race;
mod rating;
mod results;
pub mod retirement;
pub mod style;
mod tally;
mod vote_log;
mod voters;
mod votes;

pub use agreement::{Agreement, Judged, lead_by_voter};
pub use comparison::{Finding, PairedTest};
pub use histogram::Histogram;
pub use latency::{LoadPoint, mean, percentile, throughput_at_budget};
pub use matchmaking::{Lottery, Prospects};
pub use noise::{Trend, margin_of_difference};
pub use pareto::unbeaten;
pub use poll::{Meeting, Poll};
pub use prediction::Prediction;
pub use rating::{Rating, Ratings, rate, rate_around};
pub use results::{Match, Record, SETTLED_BATTLES, Winner};
pub use tally::{Earlier, Tally};
pub use voters::{Evidence, Voter};
pub use votes::{Vote, Votes};

pub const Z_95: f64 = 1.959_963_984_540_054;

/// The fraction of trials that succeeded, with its standard error.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Proportion {
    pub share: f64,
    pub standard_error: f64,
}

impl Proportion {
    /// Returns `None`, and not zero, when there were no trials.
    pub fn of(successes: f64, trials: u32) -> Option<Self> {
        let share = successes / f64::from(trials);
        (trials > 0).then(|| Self { share, standard_error: (share * (1.0 - share) / f64::from(trials)).sqrt() })
    }
}

/// Wilson's 95% interval for a proportion. Unlike one from the standard error, it does not collapse at 0 or 1.
pub fn wilson(share: f64, trials: f64) -> [f64; 2] {
    let weight = Z_95 * Z_95 / trials;
    let spread = (weight * share * (1.0 - share) + weight * weight / 4.0).sqrt();
    [-spread, spread].map(|side| ((share + weight / 2.0 + side) / (1.0 + weight)).clamp(0.0, 1.0))
}

#[cfg(test)]
mod crowds;
#[cfg(test)]
mod reference_figures;
#[cfg(test)]
mod shared_replies;
#[cfg(test)]
mod simulations;
