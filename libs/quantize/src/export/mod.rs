//! Turns a downloaded artifact into a model that other engines serve as the submission did.

mod generation;

use std::fs;
use std::path::Path;

use gauntlet_checkpoint::quantization::Profile;
use gauntlet_checkpoint::{
    AdapterWeights, Checkpoint, Dense, FORMAT_VERSION, ForeignModel, MANIFEST_FILE, Manifest, Storage, verify_artifact,
};
use gauntlet_cpu::Cpu;
use gauntlet_proto::v1::{ChatSettings, QuantizationSettings};

use crate::plan::embedding_and_head;
use crate::{Destination, Error, Job, Options};

/// The gate has passed the artifact already, and writing it again changes no weight.
const NO_LIMIT: f64 = 100.0;

/// Moves a chat model's artifact to `folder`, which must be new, and gives it the submission's settings. Returns a
/// warning for each way in which other engines would still differ.
pub fn model(artifact: &Path, folder: &Path, settings: &ChatSettings) -> Result<Vec<String>, Error> {
    let manifest = verify_artifact(artifact)?;
    if manifest.settings.is_foreign || !rewrite(artifact, &manifest, folder, settings)? {
        fs::rename(artifact, folder)?;
    }
    let mut manifest = Manifest::read(folder)?;
    let warnings;
    (warnings, manifest.files) = if manifest.settings.is_foreign {
        let model = ForeignModel::open(folder)?;
        (generation::write(folder, &model.eos_tokens, settings)?, model.hashes()?)
    } else {
        let listing = Checkpoint::open(folder)?.listing().clone();
        let warnings = generation::write(folder, &listing.eos_tokens, settings)?;
        (warnings, gauntlet_checkpoint::hash_files(folder, &listing.content_files())?)
    };
    fs::write(folder.join(MANIFEST_FILE), format!("{:#}\n", serde_json::json!(manifest)))?;
    Ok(warnings)
}

/// Writes a shared adapter's artifact to `folder`, as plain LoRA for the model in `base`. It is told that its base is at
/// `base_name`. Returns its rank.
pub fn adapter(artifact: &Path, folder: &Path, base: &Path, base_name: &str) -> Result<usize, Error> {
    verify_artifact(artifact)?;
    let weights = AdapterWeights::read(artifact, Checkpoint::open(base)?.network())?;
    weights.save_plain(folder, base_name)?;
    Ok(weights.highest_rank())
}

/// Writes the artifact again if other engines cannot read it as it is, and returns whether it did. That is so for an earlier
/// format version, and for a quantized embedding or quantized experts of Granite, which become the floats they stand for.
fn rewrite(artifact: &Path, manifest: &Manifest, folder: &Path, settings: &ChatSettings) -> Result<bool, Error> {
    let mut source = Checkpoint::open(artifact)?;
    let fused = Vec::from_iter(source.fused_tensors().into_iter().flat_map(|tensor| tensor.parts));
    let experts = source.network().matrices().filter(|dense| fused.contains(&dense.weight()));
    let is_coded = |dense: &&Dense| !matches!(source.storage(dense), Storage::Float(_));
    let coded = Vec::from_iter(embedding_and_head(&source).chain(experts).filter(is_coded).cloned());
    if coded.is_empty() && manifest.format_version == FORMAT_VERSION {
        return Ok(false);
    }
    coded.iter().for_each(|dense| source.decode(dense));
    let limit = QuantizationSettings { max_mean_kl: Some(NO_LIMIT), ..QuantizationSettings::default() };
    let options = Options::resolve(&Profile::stored_in(&source).to_string(), &limit, settings.clone())?;
    let source_revision = manifest.source_revision.clone();
    let job = Job { source, source_revision, base_revision: None, reference: None, options };
    job.run(&Cpu::whole_machine()?, &Destination::Folder(folder.to_owned()), &|_, _, _| Ok(()))?;
    Ok(true)
}
