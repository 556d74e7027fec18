//! Makes an artifact from a checkpoint, and measures what it lost.
//!
//! A [`Job`] plans each matrix's format, calibrates those that are int4, writes the files and puts them through the
//! quality gate. Every pass over the model is [`streamed`], so only one layer is in memory at a time.

mod calibrate;
mod compensate;
mod config;
mod decisions;
pub mod export;
mod foreign;
mod gate;
mod hessian;
mod job;
mod logits;
mod mixture;
mod options;
mod plan;
mod progress;
mod recipe;
mod streamed;
mod survey;
mod texts;
mod writer;

use std::path::PathBuf;

use gauntlet_checkpoint::Divergence;
use gauntlet_checkpoint::quantization::Profile;
use gauntlet_engine::LoadError;

pub use foreign::{check_foreign_profile, store_foreign};
pub use job::Job;
pub use options::{MAX_CALIBRATION_BYTES, Options, check_reference};
pub use recipe::{Destination, Made};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Invalid(#[from] gauntlet_requests::Invalid),
    #[error(transparent)]
    Checkpoint(#[from] gauntlet_checkpoint::Error),
    #[error(transparent)]
    Weights(gauntlet_checkpoint::quantization::Error),
    #[error(transparent)]
    Prompt(#[from] gauntlet_text::Error),
    #[error("the {0} computes NaN or infinity on ordinary text")]
    NotFinite(&'static str),
    #[error("{profile} loses too much: mean KL {} is above max_mean_kl {limit} ({found})", found.mean_kl)]
    Rejected { profile: Profile, limit: f64, found: Box<Divergence> },
    #[error("{} already holds something other than this artifact", .0.display())]
    Occupied(PathBuf),
    #[error("cannot write the artifact: {0}")]
    Io(std::io::Error),
    #[error("nobody is waiting for the artifact any more")]
    Abandoned,
}

impl From<std::io::Error> for Error {
    fn from(cause: std::io::Error) -> Self {
        Self::Io(cause)
    }
}

impl From<gauntlet_checkpoint::quantization::Error> for Error {
    fn from(error: gauntlet_checkpoint::quantization::Error) -> Self {
        match error {
            gauntlet_checkpoint::quantization::Error::Checkpoint(error) => Self::Checkpoint(error),
            other => Self::Weights(other),
        }
    }
}

impl From<LoadError> for Error {
    fn from(error: LoadError) -> Self {
        match error {
            LoadError::Weights(error) => error.into(),
            LoadError::Checkpoint(error) => error.into(),
            other => Self::Io(std::io::Error::other(other)),
        }
    }
}

impl Error {
    /// Whether the failure is not the model's fault, so that a retry may succeed.
    pub fn is_transient(&self) -> bool {
        use gauntlet_checkpoint::Error::Io;
        matches!(self, Self::Io(_) | Self::Checkpoint(Io { .. }) | Self::Occupied(_) | Self::Abandoned)
    }
}

/// Called with the current activity, the amount done and the total. Returning an error stops the work.
pub type OnProgress<'a> = &'a (dyn Fn(&str, usize, usize) -> Result<(), Error> + Sync);

#[cfg(test)]
mod tests;
