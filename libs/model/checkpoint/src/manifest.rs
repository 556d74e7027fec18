//! An artifact's manifest: where it came from, which files it has, and how much quality quantization cost.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Error, read_json};

pub const MANIFEST_FILE: &str = "gauntlet.json";
pub const FORMAT_VERSION: u64 = 3;

/// Each file's BLAKE3 hash, by its name.
pub type Hashes = BTreeMap<String, String>;

/// Format version 1 has only the first four fields.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub format_version: u64,
    pub quantizer_version: u32,
    pub quantization: String,
    /// BLAKE3 of the source's files.
    pub source_digest: String,
    /// `org/name@commit`, for a source on the hub.
    #[serde(default)]
    pub source_revision: Option<String>,
    #[serde(default)]
    pub settings: ArtifactSettings,
    #[serde(default)]
    pub files: Hashes,
    #[serde(default)]
    pub report: Option<QualityReport>,
}

/// The settings that determine an artifact's bytes, besides its source and its profile.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ArtifactSettings {
    pub group_size: Option<usize>,
    pub layer_bits: Option<f64>,
    /// BLAKE3 of the tokens used for calibration and for the gate.
    pub text_digest: String,
    /// BLAKE3 of the reference model's files, if the artifact was measured against a model other than its source.
    pub reference_digest: Option<String>,
    /// BLAKE3 of the source's own report, if that report was reused instead of measuring again.
    pub brought_report_digest: Option<String>,
    /// For an adapter that is served beside its base, the key of the base's artifact. Other artifacts leave the field
    /// out, since it would change their keys.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base_artifact: Option<String>,
    /// Whether the files are a copy of a model that only another engine reads.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_foreign: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct QualityReport {
    /// Absent when there are no unquantized weights to compare with.
    pub divergence: Option<Divergence>,
    /// Absent for a classifier.
    pub perplexity: Option<f64>,
    pub bits_per_weight: f64,
    pub tokens: usize,
    pub calibration_tokens: usize,
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Divergence {
    pub mean_kl: f64,
    pub p99_kl: f64,
    pub top1_agreement: f64,
    /// The change as a fraction of the source's perplexity.
    pub perplexity_change: Option<f64>,
    pub worst_layers: Vec<LayerError>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LayerError {
    pub name: String,
    /// The norm of the error in the layer's outputs, as a fraction of the outputs' norm.
    pub error: f64,
}

/// Prints every figure except the mean KL, which callers print themselves.
impl std::fmt::Display for Divergence {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "p99 KL {}, top-1 agreement {:.1}%", self.p99_kl, 100.0 * self.top1_agreement)?;
        self.perplexity_change.iter().try_for_each(|change| write!(f, ", perplexity {:+.1}%", 100.0 * change))?;
        let worst = self.worst_layers.first();
        worst.iter().try_for_each(|layer| {
            write!(f, ", worst layer {} with an error of {:.1}%", layer.name, 100.0 * layer.error)
        })
    }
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

    pub(crate) fn verify(&self, found: &Hashes) -> Result<(), Error> {
        let mut files = self.files.keys().chain(found.keys());
        match files.find(|file| self.format_version > 1 && self.files.get(*file) != found.get(*file)) {
            Some(file) => Err(Error::Altered(file.clone())),
            None => Ok(()),
        }
    }
}

/// One BLAKE3 hash of all the files.
pub fn digest(hashes: &Hashes) -> String {
    let lines: Vec<_> = hashes.iter().map(|(file, hash)| format!("{hash} {file}\n")).collect();
    blake3::hash(lines.concat().as_bytes()).to_string()
}

pub fn hash_files(folder: &Path, files: &[&str]) -> Result<Hashes, Error> {
    let hash = |file: &&str| {
        let (path, mut hasher) = (folder.join(file), blake3::Hasher::new());
        hasher.update_mmap_rayon(&path).map_err(Error::io(&path))?;
        Ok(((*file).to_owned(), hasher.finalize().to_string()))
    };
    files.iter().map(hash).collect()
}
