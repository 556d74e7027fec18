//! One profile of a job: writes its artifact, measures it and publishes it, unless it is there already.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Instant;

use gauntlet_artifacts::{Key, Published, Store, publish};
use gauntlet_checkpoint::quantization::Profile;
use gauntlet_checkpoint::{
    ADAPTER_FILES, ADAPTER_WEIGHTS, AdapterWeights, Checkpoint, MANIFEST_FILE, Manifest, QualityReport, digest,
    hash_files, verify_artifact,
};

use crate::calibrate::calibrate;
use crate::config::{copy_file, note_of_unalike_experts, write_support_files};
use crate::gate::{self, Measured};
use crate::plan::Plan;
use crate::streamed::Runner;
use crate::survey::survey;
use crate::texts::Texts;
use crate::writer::ArtifactWriter;
use crate::{Error, Options};

pub const UNKNOWN: &str =
    "it came quantized, so what it lost is unknown and no limit was checked: name its source as reference_model";
pub const BROUGHT: &str =
    "these figures came with the model, and no text was run here: to check them, name its source as reference_model";

const AS_TRAINED: &str = "its head was trained on this backbone at 8 bits, so there is no loss to measure";

/// The key depends only on content and settings, so the same model gets the same key from any location.
pub fn key(Manifest { quantizer_version, quantization, source_digest, settings, .. }: &Manifest) -> Key {
    let identity = serde_json::json!([quantizer_version, quantization, source_digest, settings]);
    blake3::hash(identity.to_string().as_bytes()).into()
}

fn served_bytes(artifact: &Checkpoint) -> u64 {
    Profile::stored_in(artifact).size_of(artifact)
}

#[derive(Clone)]
pub enum Destination {
    /// The store also keeps an artifact that fails the gate, so that a retry with a looser limit does not repeat the
    /// work.
    Store(Store),
    Folder(PathBuf),
}

pub struct Made {
    pub key: Key,
    pub profile: Profile,
    /// The size of the weights as they are served. For an adapter that shares its base, this includes the base.
    pub size_bytes: u64,
    /// A hash of the files that a replica loads, which for such an adapter are its base's.
    pub digest: String,
    /// For such an adapter, the key and the size of the base's artifact.
    pub base: Option<(Key, u64)>,
    pub reused: bool,
    pub report: QualityReport,
    pub limit: f64,
    /// Why `auto` did not take a smaller profile, and why an adapter was merged.
    pub passed_over: Vec<String>,
    /// The time of each part of the work.
    pub seconds: BTreeMap<&'static str, f64>,
}

#[derive(Default)]
pub struct Clock(Mutex<BTreeMap<&'static str, f64>>);

impl Clock {
    pub fn time<T>(&self, part: &'static str, work: impl FnOnce() -> T) -> T {
        let (start, result) = (Instant::now(), work());
        *self.0.lock().expect("nothing panics with it").entry(part).or_default() += start.elapsed().as_secs_f64();
        result
    }
}

/// What an adapter's artifact is served with, if it is not merged.
pub struct SharedBase<'a> {
    pub made: Made,
    pub artifact: Checkpoint,
    pub adapter: &'a AdapterWeights,
}

pub struct Recipe<'a> {
    pub source: &'a Checkpoint,
    pub reference: Option<&'a Checkpoint>,
    pub base: Option<&'a SharedBase<'a>>,
    pub options: &'a Options,
    /// The source's own report, if it is to be reused instead of measuring again.
    pub brought_report: Option<&'a QualityReport>,
    pub runner: Runner<'a>,
    pub clock: &'a Clock,
    pub texts: &'a Texts,
    pub profile: Profile,
    pub calibrated: bool,
    /// The manifest, without its files and report.
    pub manifest: Manifest,
    pub limit: f64,
}

impl Recipe<'_> {
    pub fn make(&self, destination: &Destination) -> Result<Made, Error> {
        let key = key(&self.manifest);
        let folder = match destination {
            Destination::Store(store) => {
                store.restore(&key)?;
                if store.touch(&key)? && self.find_in(&store.path(&key)).is_err_and(|error| !error.is_transient()) {
                    store.remove(&key)?;
                }
                store.path(&key)
            }
            Destination::Folder(folder) => folder.clone(),
        };
        let published = publish(&folder, |staging| {
            let report = self.fill(staging)?;
            if let Destination::Folder(_) = destination { self.judge(&report) } else { Ok(()) }
        })?;
        if let Destination::Store(store) = destination {
            store.share(&key)?;
        }
        let manifest = match published {
            Published::Existed if matches!(destination, Destination::Folder(_)) => {
                self.find_in(&folder).map_err(|_| Error::Occupied(folder.clone()))?
            }
            _ => Manifest::read(&folder)?,
        };
        let (report, base) = (manifest.report.unwrap_or_default(), self.base.map(|base| &base.made));
        self.judge(&report)?;
        let size_bytes = match base {
            Some(base) => base.size_bytes + fs::metadata(folder.join(ADAPTER_WEIGHTS))?.len(),
            None => served_bytes(&Checkpoint::open(&folder)?),
        };
        Ok(Made {
            key,
            profile: self.profile,
            size_bytes,
            digest: base.map_or_else(|| digest(&manifest.files), |base| base.digest.clone()),
            base: base.map(|base| (base.key.clone(), base.size_bytes)),
            reused: published == Published::Existed,
            report,
            limit: self.limit,
            passed_over: Vec::new(),
            seconds: self.clock.0.lock().expect("nothing panics with it").clone(),
        })
    }

    /// Returns the manifest if `folder` holds an undamaged copy of this recipe's artifact.
    fn find_in(&self, folder: &Path) -> Result<Manifest, Error> {
        let found = Some(verify_artifact(folder)?).filter(|it| key(it) == key(&self.manifest) && it.report.is_some());
        Ok(found.ok_or_else(|| gauntlet_checkpoint::Error::Altered(MANIFEST_FILE.into()))?)
    }

    fn judge(&self, report: &QualityReport) -> Result<(), Error> {
        match report.divergence.as_ref().filter(|found| found.mean_kl > self.limit) {
            Some(found) => {
                Err(Error::Rejected { profile: self.profile, limit: self.limit, found: Box::new(found.clone()) })
            }
            None => Ok(()),
        }
    }

    fn fill(&self, folder: &Path) -> Result<QualityReport, Error> {
        let (report, files) = if let Some(base) = self.base {
            ADAPTER_FILES.iter().try_for_each(|file| copy_file(self.source.folder(), file, folder))?;
            (self.clock.time("gate", || self.report(&base.artifact, Vec::new()))?, hash_files(folder, &ADAPTER_FILES)?)
        } else {
            let (notes, artifact) = (self.write(folder)?, Checkpoint::open(folder)?);
            (self.clock.time("gate", || self.report(&artifact, notes))?, self.clock.time("hash", || artifact.hashes())?)
        };
        let manifest = Manifest { files, report: Some(report.clone()), ..self.manifest.clone() };
        fs::write(folder.join(MANIFEST_FILE), format!("{:#}\n", serde_json::json!(manifest)))?;
        Ok(report)
    }

    /// Returns notes for the report.
    fn write(&self, folder: &Path) -> Result<Vec<String>, Error> {
        let (source, options, text) = (self.source, self.options, &self.texts.calibration.passages);
        let mut plan = Plan::new(source, self.profile, options);
        if self.calibrated && plan.can_widen(source, options.layer_bits) {
            let harm = self.clock.time("calibrate", || survey(self.runner, source, &plan, text))?;
            plan.widen(source, options.layer_bits, &harm);
        }
        let (writer, mut left) =
            (self.clock.time("write", || ArtifactWriter::create(folder, source, &plan))?, plan.codings.clone());
        left.retain(|module, _| !plan.rounded_on_load.contains(module));
        if self.calibrated {
            let calibrated = self.clock.time("calibrate", || calibrate(self.runner, source, &plan, text, &writer))?;
            left.retain(|module, _| !calibrated.written.contains(module));
            plan.notes.extend(calibrated.notes);
        }
        self.clock.time("write", || {
            let matrices = source.network().matrices().filter_map(|dense| Some((dense, *left.get(&dense.module)?)));
            for (done, (dense, coding)) in matrices.enumerate() {
                (self.runner.progress)("quantizing", done, left.len())?;
                writer.convert(source, dense, coding)?;
            }
            write_support_files(folder, source, &plan)
        })?;
        plan.notes.extend(note_of_unalike_experts(source, &plan));
        Ok(plan.notes)
    }

    fn report(&self, artifact: &Checkpoint, mut notes: Vec<String>) -> Result<QualityReport, Error> {
        let Self { source, reference, options, texts: Texts { calibration, gate }, .. } = *self;
        let unquantized = reference.or(Some(source).filter(|source| source.format().is_none()));
        if let Some(mut report) = self.brought_report.cloned() {
            notes.push(BROUGHT.into());
            notes.retain(|note| !report.notes.contains(note));
            report.notes.extend(notes);
            return Ok(report);
        }
        let bits_per_weight = gate::rounded(8.0 * served_bytes(artifact) as f64 / artifact.parameters() as f64);
        if source.trained_head().is_some() {
            return Ok(QualityReport { bits_per_weight, notes: vec![AS_TRAINED.into()], ..QualityReport::default() });
        }
        if unquantized.is_none() {
            notes.push(UNKNOWN.into());
        }
        let used = [("gate", gate), ("calibration", calibration)].into_iter().take(1 + usize::from(self.calibrated));
        for (name, text) in used.filter(|_| !options.conversations.is_empty()) {
            notes.push(format!(
                "{} of the {} {name} tokens are from the given conversations",
                text.own_tokens,
                text.tokens()
            ));
        }
        let Measured { divergence, perplexity, notes: of_gate } =
            gate::measure(self.runner, artifact, self.base.map(|base| base.adapter), unquantized, gate)?;
        notes.extend(of_gate);
        Ok(QualityReport {
            divergence,
            perplexity,
            bits_per_weight,
            tokens: gate.tokens(),
            calibration_tokens: if self.calibrated { calibration.tokens() } else { 0 },
            notes,
        })
    }
}
