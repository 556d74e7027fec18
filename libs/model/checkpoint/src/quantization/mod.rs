//! Which format each matrix gets under a profile, and plain rounding to those formats.

mod profile;
mod quantized;
mod rounding;

pub use profile::{Profile, coded_bytes, coding};
pub use quantized::Quantized;
pub use rounding::ROUNDER;
pub use rounding::round_activations;
pub(crate) use rounding::round_group;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("quantization: its head was trained on an int8 backbone, so it takes int8 or none, not {0}")]
    TrainedOnInt8(Profile),
    #[error("{0:?} is not a quantization profile: use int8, int4, fp8, auto or none")]
    UnknownProfile(String),
    #[error("tensor {0} holds NaN or infinity")]
    NotFinite(String),
    #[error("it is already quantized to {stored}, so the profile {wanted} cannot apply")]
    AlreadyQuantized { stored: Profile, wanted: Profile },
    #[error(transparent)]
    Checkpoint(#[from] crate::Error),
}
