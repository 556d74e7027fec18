//! From a source and its options to an artifact that has passed the gate.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Instant;

use gauntlet_artifacts::{Key, Published, Store, publish};
use gauntlet_checkpoint::{
    Checkpoint, FORMAT_VERSION, Hashes, MANIFEST_FILE, Manifest, Report, Settings, WEIGHTS_FILE,
};
use gauntlet_cpu::Cpu;
use gauntlet_quant::Profile;

use crate::calibrate::calibrate;
use crate::config::write_support_files;
use crate::gate::{self, Measured};
use crate::plan::Plan;
use crate::streamed::Runner;
use crate::survey::survey;
use crate::texts::Texts;
use crate::writer::Writer;
use crate::{Error, OnProgress, Options, check_reference};

/// Raise this whenever the same source and settings would give other bytes.
const QUANTIZER_VERSION: u32 = 3;
/// What `auto` tries, smallest first.
const BY_SIZE: [Profile; 3] = [Profile::Int4, Profile::Fp8, Profile::Int8];

const UNKNOWN: &str =
    "it came quantized, so what it lost is unknown and no limit was checked: name its source as reference_model";
const BROUGHT: &str =
    "these figures came with the model, and no text was run here: to check them, name its source as reference_model";

#[derive(Clone)]
pub enum Destination {
    /// It also keeps an artifact that fails the gate, so that a looser limit does not repeat the work.
    Store(Store),
    Folder(PathBuf),
}

pub struct Job {
    pub source: Checkpoint,
    /// `org/name@commit`, for a source on the hub.
    pub source_revision: Option<String>,
    /// The unquantized model that an already quantized source is measured against.
    pub reference: Option<Checkpoint>,
    pub options: Options,
}

pub struct Made {
    pub key: Key,
    pub profile: Profile,
    pub size_bytes: u64,
    pub reused: bool,
    pub report: Report,
    pub limit: f64,
    /// Why `auto` did not take a smaller profile.
    pub passed_over: Vec<String>,
    /// The time of each part of the work.
    pub seconds: BTreeMap<&'static str, f64>,
}

impl Job {
    pub fn run(&self, cpu: &Cpu, destination: &Destination, progress: OnProgress<'_>) -> Result<Made, Error> {
        let profile = Profile::resolve(self.options.profile, &self.source)?;
        self.reference.iter().try_for_each(|reference| check_reference(&self.source, reference))?;
        let (clock, limit) = (Clock::default(), self.options.limit(self.options.profile.unwrap_or(profile)));
        progress("hashing", 0, 0)?;
        let source_digest = clock.time("hash", || self.source.hashes().map(digest))?;
        let reference_digest =
            clock.time("hash", || self.reference.as_ref().map(|model| model.hashes().map(digest)).transpose())?;
        let texts = clock.time("gate", || Texts::read(&self.source, &self.options))?;

        let mut failures = Vec::new();
        for profile in if profile == Profile::Auto { BY_SIZE.to_vec() } else { vec![profile] } {
            let calibrated = profile == Profile::Int4 && self.source.format().is_none();
            let manifest = Manifest {
                format_version: FORMAT_VERSION,
                quantizer_version: QUANTIZER_VERSION,
                quantization: profile.to_string(),
                source_digest: source_digest.clone(),
                source_revision: self.source_revision.clone(),
                settings: Settings {
                    group_size: calibrated.then_some(self.options.group_size),
                    layer_bits: calibrated.then_some(self.options.layer_bits),
                    text_digest: texts.digest(calibrated),
                    reference_digest: reference_digest.clone(),
                    brought_report_digest: self
                        .brought_report()
                        .map(|report| blake3::hash(serde_json::json!(report).to_string().as_bytes()).to_string()),
                },
                files: Hashes::new(),
                report: None,
            };
            let recipe = Recipe {
                job: self,
                runner: Runner { cpu, progress },
                clock: &clock,
                texts: &texts,
                profile,
                calibrated,
                manifest,
                limit,
            };
            match recipe.make(destination) {
                Ok(made) => {
                    let rejections = failures.iter().filter(|failure| matches!(failure, Error::Rejected { .. }));
                    return Ok(Made { passed_over: rejections.map(Error::to_string).collect(), ..made });
                }
                Err(failure @ (Error::Rejected { .. } | Error::Occupied(_))) => failures.push(failure),
                Err(other) => return Err(other),
            }
        }
        Err(failures.pop().expect("a profile was tried"))
    }

    /// What one of our own artifacts says that it lost, if there is no source to measure it against.
    fn brought_report(&self) -> Option<&Report> {
        let report = self.source.listing().manifest.as_ref()?.report.as_ref()?;
        (self.source.format().is_some() && self.reference.is_none() && report.divergence.is_some()).then_some(report)
    }
}

fn digest(hashes: Hashes) -> String {
    let lines: Vec<_> = hashes.iter().map(|(file, hash)| format!("{hash} {file}\n")).collect();
    blake3::hash(lines.concat().as_bytes()).to_string()
}

/// The same content has the same key, wherever it came from.
fn key(Manifest { quantizer_version, quantization, source_digest, settings, .. }: &Manifest) -> Key {
    let identity = serde_json::json!([quantizer_version, quantization, source_digest, settings]);
    blake3::hash(identity.to_string().as_bytes()).to_string().parse().expect("a BLAKE3 hash is a key")
}

#[derive(Default)]
struct Clock(Mutex<BTreeMap<&'static str, f64>>);

impl Clock {
    fn time<T>(&self, part: &'static str, work: impl FnOnce() -> T) -> T {
        let (start, result) = (Instant::now(), work());
        *self.0.lock().expect("nothing panics with it").entry(part).or_default() += start.elapsed().as_secs_f64();
        result
    }
}

/// One profile of a job.
struct Recipe<'a> {
    job: &'a Job,
    runner: Runner<'a>,
    clock: &'a Clock,
    texts: &'a Texts,
    profile: Profile,
    calibrated: bool,
    /// With no files or report yet.
    manifest: Manifest,
    limit: f64,
}

impl Recipe<'_> {
    fn make(&self, destination: &Destination) -> Result<Made, Error> {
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
        let report = match published {
            Published::Existed if matches!(destination, Destination::Folder(_)) => {
                self.find_in(&folder).map_err(|_| Error::Occupied(folder.clone()))?
            }
            _ => Manifest::read(&folder)?.report.unwrap_or_default(),
        };
        self.judge(&report)?;
        Ok(Made {
            key,
            profile: self.profile,
            size_bytes: fs::metadata(folder.join(WEIGHTS_FILE))?.len(),
            reused: published == Published::Existed,
            report,
            limit: self.limit,
            passed_over: Vec::new(),
            seconds: self.clock.0.lock().expect("nothing panics with it").clone(),
        })
    }

    /// The report, if `folder` holds this recipe's artifact, undamaged.
    fn find_in(&self, folder: &Path) -> Result<Report, Error> {
        let artifact = Checkpoint::open(folder)?;
        artifact.verify()?;
        let manifest = artifact.listing().manifest.clone().filter(|found| key(found) == key(&self.manifest));
        Ok(manifest
            .and_then(|manifest| manifest.report)
            .ok_or_else(|| gauntlet_checkpoint::Error::Altered(MANIFEST_FILE.into()))?)
    }

    fn judge(&self, report: &Report) -> Result<(), Error> {
        match report.divergence.as_ref().filter(|found| found.mean_kl > self.limit) {
            Some(found) => {
                Err(Error::Rejected { profile: self.profile, limit: self.limit, found: Box::new(found.clone()) })
            }
            None => Ok(()),
        }
    }

    fn fill(&self, folder: &Path) -> Result<Report, Error> {
        let notes = self.write(folder)?;
        let artifact = Checkpoint::open(folder)?;
        let report = self.clock.time("gate", || self.report(&artifact, notes))?;
        let files = self.clock.time("hash", || artifact.hashes())?;
        let manifest = Manifest { files, report: Some(report.clone()), ..self.manifest.clone() };
        fs::write(folder.join(MANIFEST_FILE), format!("{:#}\n", serde_json::json!(manifest)))?;
        Ok(report)
    }

    /// Returns notes for the report.
    fn write(&self, folder: &Path) -> Result<Vec<String>, Error> {
        let (Job { source, options, .. }, text) = (self.job, &self.texts.calibration.passages);
        let mut plan = Plan::new(source, self.profile, options);
        if self.calibrated && plan.can_widen(source, options.layer_bits) {
            let harm = self.clock.time("calibrate", || survey(self.runner, source, &plan, text))?;
            plan.widen(source, options.layer_bits, &harm);
        }
        let (writer, mut left) =
            (self.clock.time("write", || Writer::create(folder, source, &plan))?, plan.codings.clone());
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
        Ok(plan.notes)
    }

    fn report(&self, artifact: &Checkpoint, mut notes: Vec<String>) -> Result<Report, Error> {
        let (Job { source, reference, options, .. }, Texts { calibration, gate }) = (self.job, self.texts);
        let unquantized = reference.as_ref().or(Some(source).filter(|source| source.format().is_none()));
        if let Some(mut report) = self.job.brought_report().cloned() {
            if !report.notes.iter().any(|note| note == BROUGHT) {
                report.notes.push(BROUGHT.into());
            }
            return Ok(report);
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
        let Measured { divergence, perplexity } = gate::measure(self.runner, artifact, unquantized, &gate.passages)?;
        Ok(Report {
            divergence,
            perplexity,
            bits_per_weight: gate::rounded(8.0 * artifact.size_bytes() as f64 / artifact.parameters() as f64),
            tokens: gate.tokens(),
            calibration_tokens: if self.calibrated { calibration.tokens() } else { 0 },
            notes,
        })
    }
}
