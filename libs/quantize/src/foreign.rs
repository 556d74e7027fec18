//! Stores a model that only another engine reads. Its files are copied, since we can neither quantize nor measure it.

use std::fs;

use gauntlet_artifacts::{Published, Store, publish};
use gauntlet_checkpoint::quantization::Profile;
use gauntlet_checkpoint::{
    ArtifactSettings, FORMAT_VERSION, ForeignModel, MANIFEST_FILE, Manifest, QualityReport, digest, verify_artifact,
};
use gauntlet_requests::Invalid;

use crate::config::copy_file;
use crate::recipe::{Made, key};
use crate::{Error, OnProgress, gate};

const NOTE: &str = "our own engine cannot read it, so its files are kept as they came, and nothing was measured";

/// Refuses a profile that would change the weights.
pub fn check_foreign_profile(model: &ForeignModel, profile: Option<Profile>) -> Result<(), Invalid> {
    match profile {
        None | Some(Profile::None) => Ok(()),
        Some(profile) => Err(Invalid(format!(
            "quantization: our own engine cannot read this {}, so it cannot be made {profile}: leave the profile out",
            model.name
        ))),
    }
}

pub fn store_foreign(
    model: &ForeignModel,
    source_revision: Option<String>,
    store: &Store,
    progress: OnProgress<'_>,
) -> Result<Made, Error> {
    progress("hashing", 0, 0)?;
    let files = model.hashes()?;
    let bits_per_weight = gate::rounded(8.0 * model.size_bytes as f64 / model.parameters.max(1) as f64);
    let report = QualityReport { bits_per_weight, notes: vec![NOTE.into()], ..QualityReport::default() };
    let manifest = Manifest {
        format_version: FORMAT_VERSION,
        // No version of the quantizer changes these bytes.
        quantizer_version: 0,
        quantization: Profile::None.to_string(),
        source_digest: digest(&files),
        source_revision,
        settings: ArtifactSettings { is_foreign: true, ..ArtifactSettings::default() },
        files,
        report: Some(report.clone()),
    };
    let key = key(&manifest);
    store.restore(&key)?;
    if store.touch(&key)? && verify_artifact(&store.path(&key)).is_err_and(|error| !Error::from(error).is_transient()) {
        store.remove(&key)?;
    }
    let published = publish(&store.path(&key), |staging| {
        for (done, file) in manifest.files.keys().enumerate() {
            progress("copying", done, manifest.files.len())?;
            copy_file(&model.folder, file, staging)?;
        }
        Ok::<_, Error>(fs::write(staging.join(MANIFEST_FILE), format!("{:#}\n", serde_json::json!(manifest)))?)
    })?;
    store.share(&key)?;
    Ok(Made {
        key,
        profile: Profile::None,
        size_bytes: model.size_bytes,
        digest: manifest.source_digest,
        base: None,
        reused: published == Published::Existed,
        report,
        limit: 0.0,
        passed_over: Vec::new(),
        seconds: Default::default(),
    })
}
