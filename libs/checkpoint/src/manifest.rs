//! What marks a checkpoint as an artifact, and how an artifact stores int8 weights.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Error, read_json};

pub const MANIFEST_FILE: &str = "gauntlet.json";
pub const FORMAT_VERSION: u64 = 1;
/// Consecutive weights of a row that share one scale. A row's last group may be shorter.
pub const INT8_GROUP: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    pub format_version: u64,
    pub quantizer_version: u32,
    pub quantization: String,
    /// BLAKE3 of the source's files.
    pub source_digest: String,
}

impl Manifest {
    pub fn read(folder: &Path) -> Result<Self, Error> {
        let manifest: Value = read_json(folder, MANIFEST_FILE)?;
        match manifest["format_version"].as_u64() {
            Some(version) if version > FORMAT_VERSION => Err(Error::Unsupported(format!(
                "the artifact has format version {version}, and this release reads up to {FORMAT_VERSION}"
            ))),
            _ => serde_json::from_value(manifest).map_err(|error| Error::malformed(MANIFEST_FILE, error)),
        }
    }
}

pub fn scale_name(weight: &str) -> String {
    format!("{weight}_scale")
}

pub fn scale_shape(weight: &[usize]) -> Vec<usize> {
    vec![weight[0], weight[1].div_ceil(INT8_GROUP)]
}
