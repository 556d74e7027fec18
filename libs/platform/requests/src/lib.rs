//! Validates chat settings and conversations, and converts them from their API form into checked types.

pub mod blinding;
pub mod context;
pub mod conversations;
pub mod endpoint;
pub mod engine;
pub mod json;
pub mod openai;
mod problems;
pub mod sampled;
mod settings;
pub mod system_one;
mod text_fields;

pub use problems::{Problems, both};
pub use settings::{DEFAULT_THINKING_TOKENS, ENABLE_THINKING, MAX_CANDIDATES, Settings, fit_default_input, overlay};
pub use text_fields::{max_bytes, one_line};

pub const DEFAULT_LATENCY_BUDGET_SECONDS: f64 = 3.7;

/// Bad input. The message begins with the field or the place in a file. See [`Problems`] for several at once.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

impl From<Invalid> for tonic::Status {
    fn from(Invalid(message): Invalid) -> Self {
        Self::invalid_argument(message)
    }
}

/// Checks that `value` lies in `range`, which NaN never does.
pub fn in_range<T>(field: &str, value: T, range: std::ops::RangeInclusive<T>) -> Result<T, Invalid>
where
    T: PartialOrd + std::fmt::Display,
{
    if range.contains(&value) {
        return Ok(value);
    }
    Err(Invalid(format!("{field}: must be from {} to {}, not {value}", range.start(), range.end())))
}

pub fn latency_budget(field: &str, seconds: Option<f64>) -> Result<f64, Invalid> {
    in_range(field, seconds.unwrap_or(DEFAULT_LATENCY_BUDGET_SECONDS), 0.001..=600.0)
}
