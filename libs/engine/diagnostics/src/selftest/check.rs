//! A check compares a device's result with the reference, and gives an outcome.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::{fmt, io};

use anyhow::{anyhow, ensure};
use gauntlet_cpu::Cpu;
use gauntlet_cuda::FastPath;
use gauntlet_device::{Device, on_device};
use gauntlet_engine::{Backend, Fault, LoadError};
use serde::{Deserialize, Serialize};

/// Limits on [`difference`]. Each is about twice what rounding gives on the emulator.
pub mod limit {
    pub const FLOATS: f64 = 1e-4;
    /// For operands rounded to bf16, which moves each by up to 0.4%.
    pub const BF16: f64 = 0.02;
    /// For two such sums, multiplied together.
    pub const GATED: f64 = 0.03;
    /// For two products in a row, and the gate between them.
    pub const EXPERTS: f64 = 0.04;
    pub const ATTENTION: f64 = 0.05;
    pub const MODEL: f64 = 0.1;
    /// For inputs rounded to E4M3, which moves each by up to 6%.
    pub const FP8_FACTOR: f64 = 8.0;
}

pub struct Backends {
    pub reference: Arc<Cpu>,
    pub device: Device,
}

/// Evaluates `$body` on the reference and on the device, and returns the difference between the results.
macro_rules! compare {
    ($pair:expr, |$backend:ident| $body:expr) => {{
        let $backend = &$pair.reference;
        let expected: anyhow::Result<Vec<f32>> = $body;
        $crate::selftest::check::difference(&gauntlet_device::on_device!(&$pair.device, |$backend| $body)?, &expected?)
    }};
}
pub(super) use compare;

/// The largest error, where each is |actual − expected| / (|expected| + the root mean square of all expected values).
pub fn difference(actual: &[f32], expected: &[f32]) -> anyhow::Result<f64> {
    ensure!(actual.len() == expected.len(), "it gave {} values, not {}", actual.len(), expected.len());
    let usual = (expected.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>() / expected.len() as f64).sqrt();
    ensure!(usual > 0.0, "there is nothing to compare with");
    actual.iter().zip(expected).enumerate().try_fold(0.0, |worst, (index, (&actual, &expected))| {
        ensure!(actual.is_finite(), "value {index} is {actual}, not {expected}");
        Ok(f64::max(worst, f64::from(actual - expected).abs() / (f64::from(expected).abs() + usual)))
    })
}

type Measure = dyn Fn(&Backends) -> anyhow::Result<f64>;

pub struct Check {
    pub name: String,
    /// Whether a replica runs this check when it starts on a GPU.
    pub is_quick: bool,
    /// Whether a fast path affects this check, so that it is repeated with fast paths turned off.
    pub has_fast_path: bool,
    limit: f64,
    has_fp8_weights: bool,
    needs_device_sampler: bool,
    measure: Box<Measure>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Outcome {
    pub name: String,
    pub passed: bool,
    /// This is `None` if the check ended in an error.
    pub difference: Option<f64>,
    pub limit: f64,
    pub error: Option<String>,
    #[serde(skip)]
    pub(super) ran_out_of_memory: bool,
}

impl Check {
    pub fn new(name: String, limit: f64, measure: impl Fn(&Backends) -> anyhow::Result<f64> + 'static) -> Self {
        Self {
            name,
            is_quick: false,
            has_fast_path: false,
            limit,
            has_fp8_weights: false,
            needs_device_sampler: false,
            measure: Box::new(measure),
        }
    }

    pub fn quick(self, is_quick: bool) -> Self {
        Self { is_quick, ..self }
    }

    pub fn with_fast_path(self) -> Self {
        Self { has_fast_path: true, ..self }
    }

    pub fn in_fp8(self, has_fp8_weights: bool) -> Self {
        Self { has_fp8_weights, ..self }
    }

    /// Restricts the check to devices that sample their own tokens.
    pub fn needing_device_sampler(self) -> Self {
        Self { needs_device_sampler: true, ..self }
    }

    pub fn applies_to(&self, device: &Device) -> bool {
        !self.needs_device_sampler || on_device!(device, |ops| ops.device_sampler().is_some())
    }

    pub fn failed(&self, error: String) -> Outcome {
        Outcome {
            name: self.name.clone(),
            passed: false,
            difference: None,
            limit: self.limit,
            error: Some(error),
            ran_out_of_memory: false,
        }
    }

    pub fn run(&self, pair: &Backends) -> Outcome {
        let rounds_inputs = matches!(&pair.device, Device::Cuda(cuda) if cuda.paths().contains(&FastPath::CublasFp8));
        let limit = self.limit * if self.has_fp8_weights && rounds_inputs { limit::FP8_FACTOR } else { 1.0 };
        match catch_unwind(AssertUnwindSafe(|| (self.measure)(pair))).unwrap_or(Err(anyhow!("it panicked"))) {
            Ok(found) => Outcome {
                name: self.name.clone(),
                passed: found <= limit,
                difference: Some(found),
                limit,
                error: None,
                ran_out_of_memory: false,
            },
            Err(error) => Outcome { ran_out_of_memory: is_out_of_memory(&error), ..self.failed(format!("{error:#}")) },
        }
    }
}

/// A fault arrives bare from an operation, inside a [`LoadError`] from loading, and inside an I/O error from a cache.
fn is_out_of_memory(error: &anyhow::Error) -> bool {
    let fault = match error.downcast_ref() {
        Some(LoadError::Device(fault)) => Some(fault),
        Some(LoadError::Cache(cause)) => fault_in(cause),
        _ => error.downcast_ref().and_then(fault_in).or_else(|| error.downcast_ref()),
    };
    fault == Some(&Fault::OutOfMemory)
}

fn fault_in(error: &io::Error) -> Option<&Fault> {
    error.get_ref()?.downcast_ref()
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, limit, .. } = self;
        match self.difference {
            Some(difference) => write!(f, "{name}: differs by {difference:.2e}, and the limit is {limit:.0e}"),
            None => write!(f, "{name}: {}", self.error.as_deref().unwrap_or_default()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn running_out_of_memory_is_recognised_by_its_type_however_it_is_wrapped() {
        let wrapped = |fault: Fault| {
            let in_io = || io::Error::other(fault.clone());
            [
                anyhow!(fault.clone()),
                anyhow!(in_io()),
                anyhow!(LoadError::Cache(in_io())),
                anyhow!(LoadError::Device(fault)),
            ]
        };
        assert!(wrapped(Fault::OutOfMemory).iter().all(is_out_of_memory));
        assert!(!wrapped(Fault::Lost(Fault::OutOfMemory.to_string())).iter().any(is_out_of_memory));
    }
}
