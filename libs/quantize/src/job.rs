//! From a source and its options to an artifact that has passed the gate.

use gauntlet_artifacts::Store;
use gauntlet_checkpoint::quantization::Profile;
use gauntlet_checkpoint::{
    AdapterWeights, ArtifactSettings, Checkpoint, FORMAT_VERSION, Hashes, Manifest, QualityReport, digest,
};
use gauntlet_cpu::Cpu;

use crate::recipe::{Clock, Destination, Made, Recipe, SharedBase};
use crate::streamed::Runner;
use crate::texts::Texts;
use crate::{Error, OnProgress, Options, check_reference};

/// Raise this whenever the same source and settings would give other bytes.
const QUANTIZER_VERSION: u32 = 6;
/// What `auto` tries, smallest first.
const BY_SIZE: [Profile; 3] = [Profile::Int4, Profile::Fp8, Profile::Int8];

pub struct Job {
    pub source: Checkpoint,
    /// `org/name@commit`, for a source on the hub.
    pub source_revision: Option<String>,
    /// The same for an adapter's base.
    pub base_revision: Option<String>,
    /// The unquantized model that an already quantized source is measured against.
    pub reference: Option<Checkpoint>,
    pub options: Options,
}

impl Job {
    pub fn run(&self, cpu: &Cpu, destination: &Destination, progress: OnProgress<'_>) -> Result<Made, Error> {
        self.source.architecture().check_servable()?;
        let profile = Profile::resolve(self.options.profile, &self.source)?;
        self.reference.iter().try_for_each(|reference| check_reference(&self.source, reference))?;
        let (clock, limit) =
            (Clock::default(), self.options.limit(self.options.profile.unwrap_or(profile), self.source.network()));
        progress("hashing", 0, 0)?;
        let source_digest = clock.time("hash", || self.source.hashes().map(|files| digest(&files)))?;
        let reference_files = clock.time("hash", || self.reference.as_ref().map(Checkpoint::hashes).transpose())?;
        let texts = clock.time("gate", || Texts::read(&self.source, &self.options))?;

        let (mut failures, mut why_merged) = (Vec::new(), None);
        let parts = match self.options.shares_base.then(|| self.source.split_adapter()).flatten() {
            Some(Err(gauntlet_checkpoint::Error::CannotShare(cause))) => {
                why_merged = Some(format!("the adapter was merged, and has a replica of its own, since {cause}"));
                None
            }
            parts => parts.transpose()?,
        };
        for profile in if profile == Profile::Auto { BY_SIZE.to_vec() } else { vec![profile] } {
            let calibrated = profile == Profile::Int4 && self.source.format().is_none();
            let manifest = Manifest {
                format_version: FORMAT_VERSION,
                quantizer_version: QUANTIZER_VERSION,
                quantization: profile.to_string(),
                source_digest: source_digest.clone(),
                source_revision: self.source_revision.clone(),
                settings: ArtifactSettings {
                    group_size: calibrated.then_some(self.options.group_size),
                    layer_bits: calibrated.then_some(self.options.layer_bits),
                    text_digest: texts.digest(calibrated),
                    reference_digest: reference_files.as_ref().map(digest),
                    base_artifact: None,
                    is_foreign: false,
                    brought_report_digest: self
                        .brought_report()
                        .map(|report| blake3::hash(serde_json::json!(report).to_string().as_bytes()).to_string()),
                },
                files: Hashes::new(),
                report: None,
            };
            let recipe = Recipe {
                source: &self.source,
                reference: self.reference.as_ref(),
                base: None,
                options: &self.options,
                brought_report: self.brought_report(),
                runner: Runner { cpu, progress },
                clock: &clock,
                texts: &texts,
                profile,
                calibrated,
                manifest,
                limit,
            };
            let made = match (&parts, destination) {
                (Some(parts), Destination::Store(store)) => self.beside_base(recipe, parts, store),
                _ => recipe.make(destination),
            };
            match made {
                Ok(made) => {
                    let rejections = failures.iter().filter(|failure| matches!(failure, Error::Rejected { .. }));
                    return Ok(Made {
                        passed_over: rejections.map(Error::to_string).chain(why_merged).collect(),
                        ..made
                    });
                }
                Err(failure @ (Error::Rejected { .. } | Error::Occupied(_))) => failures.push(failure),
                Err(other) => return Err(other),
            }
        }
        Err(failures.pop().expect("a profile was tried"))
    }

    /// Makes the base's artifact, and then the adapter's. Only the two together are held to the gate's limit.
    fn beside_base(
        &self,
        merged: Recipe<'_>,
        (base, adapter): &(Checkpoint, AdapterWeights),
        store: &Store,
    ) -> Result<Made, Error> {
        let (destination, mut manifest) = (Destination::Store(store.clone()), merged.manifest.clone());
        let of_base = Manifest {
            source_digest: digest(&merged.clock.time("hash", || base.hashes())?),
            source_revision: self.base_revision.clone(),
            ..manifest.clone()
        };
        let made = Recipe { source: base, manifest: of_base, limit: f64::INFINITY, ..merged }.make(&destination)?;
        manifest.settings.base_artifact = Some(made.key.to_string());
        let base = SharedBase { artifact: Checkpoint::open(&store.path(&made.key))?, made, adapter };
        Recipe { base: Some(&base), manifest, ..merged }.make(&destination)
    }

    /// Returns the report that came with one of our own artifacts, if there is no reference model to measure it
    /// against.
    fn brought_report(&self) -> Option<&QualityReport> {
        let report = self.source.listing().manifest.as_ref()?.report.as_ref()?;
        (self.source.format().is_some() && self.reference.is_none() && report.divergence.is_some()).then_some(report)
    }
}
