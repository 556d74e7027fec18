//! What `--device` means.

use std::str::FromStr;

use crate::driver::Compiler;
use crate::{Error, Gpu};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceChoice {
    Auto,
    Cpu,
    /// Any GPU, or the one with this index.
    Cuda(Option<usize>),
}

impl DeviceChoice {
    /// Returns the GPUs that may be used. An empty list means the CPU.
    pub fn gpus(self) -> Result<Vec<Gpu>, Error> {
        match self {
            Self::Cpu => Ok(Vec::new()),
            Self::Cuda(index) => usable(index),
            Self::Auto => match usable(None) {
                Err(cause @ (Error::NoDriver | Error::NoGpu(_))) => {
                    tracing::info!("--device auto takes the CPU, since {cause}");
                    Ok(Vec::new())
                }
                // Whoever has a GPU expects it to be used, and would take the CPU's figures for its.
                found => found.map_err(|cause| Error::Unusable(cause.into())),
            },
        }
    }
}

fn usable(index: Option<usize>) -> Result<Vec<Gpu>, Error> {
    let mut gpus = Gpu::all()?;
    if let Some(index) = index {
        gpus = vec![gpus.get(index).ok_or(Error::NoSuchGpu { index, count: gpus.len() })?.clone()];
    }
    if !gpus.iter().any(Gpu::is_supported) {
        return Err(Error::OldGpu(gpus.remove(0)));
    }
    gpus.retain(Gpu::is_supported);
    Compiler::for_driver(gpus[0].driver).map(|_| gpus)
}

impl FromStr for DeviceChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, &'static str> {
        match text.trim().to_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(None)),
            other => match other.strip_prefix("cuda:").and_then(|index| index.parse().ok()) {
                Some(index) => Ok(Self::Cuda(Some(index))),
                None => Err("a device is auto, cpu, cuda, or cuda:N for GPU number N"),
            },
        }
    }
}
