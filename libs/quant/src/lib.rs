//! Quantizes weights, and writes a checkpoint as an artifact.

mod artifact;
mod int8;

use std::fmt;
use std::str::FromStr;

pub use artifact::Recipe;
pub use int8::Int8Matrix;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0:?} is not a quantization profile: use int8 or none")]
    UnknownProfile(String),
    #[error("tensor {0} holds NaN or infinity")]
    NotFinite(String),
    #[error("it is already quantized to int8, so the profile none cannot apply")]
    AlreadyQuantized,
    #[error(transparent)]
    Checkpoint(#[from] gauntlet_checkpoint::Error),
    #[error("cannot write the artifact: {0}")]
    Write(std::io::Error),
}

impl From<std::io::Error> for Error {
    fn from(cause: std::io::Error) -> Self {
        Self::Write(cause)
    }
}

impl Error {
    /// Whether this says nothing of the model, so that another try may succeed.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Write(_) | Self::Checkpoint(gauntlet_checkpoint::Error::Io { .. }))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Profile {
    /// The weights as they were trained.
    None,
    #[default]
    Int8,
}

impl Profile {
    /// The bytes of a checkpoint's weights under this profile.
    pub fn size_of(self, checkpoint: &gauntlet_checkpoint::Checkpoint) -> u64 {
        match self {
            Self::None => checkpoint.size_bytes(),
            Self::Int8 => checkpoint.int8_size_bytes(),
        }
    }

    pub fn check(self, checkpoint: &gauntlet_checkpoint::Checkpoint) -> Result<(), Error> {
        if self == Self::None && checkpoint.is_quantized() { Err(Error::AlreadyQuantized) } else { Ok(()) }
    }
}

impl FromStr for Profile {
    type Err = Error;

    /// The empty string, which is how a request leaves the field out, is the default.
    fn from_str(name: &str) -> Result<Self, Error> {
        match name.to_ascii_lowercase().as_str() {
            "" => Ok(Self::default()),
            "int8" => Ok(Self::Int8),
            "none" => Ok(Self::None),
            _ => Err(Error::UnknownProfile(name.to_owned())),
        }
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::None => "none",
            Self::Int8 => "int8",
        })
    }
}
