//! Reads a checkpoint in the Hugging Face layout, and validates it from its config and tensor headers alone.

mod adapter;
mod cache_plan;
mod config;
mod decision;
mod files;
mod foreign;
mod fused_experts;
mod header;
mod layout;
mod listing;
mod location;
mod lora;
mod manifest;
mod matrix;
mod network;
mod overlay;
pub mod quantization;
mod scheme;
mod stored;
mod tensor;
mod tensors;
mod trained_head;
mod unused;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

pub use safetensors::Dtype;

pub use adapter::{Adapter, AdapterWeights, Factors, Projection, StackUpdate};
pub use cache_plan::{CachePlace, CachePlan, KvCacheGroup, StateGroup, WindowedTables};
pub use config::{Architecture, Classes};
pub use decision::*;
pub use files::{
    ADAPTER_CONFIG, ADAPTER_FILES, ADAPTER_WEIGHTS, CONFIG_FILE, WEIGHTS_FIELD, WEIGHTS_FILE, WEIGHTS_INDEX,
    has_whole_weights,
};
pub use foreign::{FOREIGN_FILES, ForeignModel};
pub use fused_experts::FusedTensor;
pub use header::Header;
pub use layout::{ResidualBlock, Stack};
pub use listing::{CHAT_TEMPLATE, GENERATION_CONFIG, Listing, SUPPORT_FILES, has_tokenizer, missing_tokenizer};
use location::{FLOATS, Location};
pub use manifest::*;
pub use matrix::MappedMatrix;
pub use network::*;
pub use scheme::{Format, QUANTIZATION_CONFIG, QUANTIZATION_METHOD, ROUNDED_ON_LOAD};
use stored::Stored;
pub use stored::{Coding, Storage, part};
pub use tensor::Tensor;
use tensors::Tensors;
pub use trained_head::{HEAD_FILE, HEAD_FORMAT_VERSION, HeadConfig, HeadInput, HeadPurpose, TrainedHead};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} is missing")]
    MissingFile(String),
    #[error("{file}: {problem}")]
    Malformed { file: String, problem: String },
    #[error("{file} is truncated: it has {actual} bytes, and its header needs {expected}")]
    Truncated { file: String, actual: u64, expected: u64 },
    #[error("tensor {name} {problem}")]
    Tensor { name: String, problem: String },
    #[error(
        "config.json describes a model with no place for {0}: is its architecture, its number of layers or a bias \
         misstated?"
    )]
    Unused(String),
    #[error("{0}")]
    Unsupported(String),
    #[error("the adapter cannot share its base, since {0}")]
    CannotShare(String),
    #[error(
        "{0} does not match its hash in {MANIFEST_FILE}: the artifact was damaged or changed after it was measured"
    )]
    Altered(String),
    #[error("cannot read {}: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
}

impl Error {
    fn malformed(file: &str, problem: impl ToString) -> Self {
        Self::Malformed { file: file.to_owned(), problem: problem.to_string() }
    }

    fn tensor(name: &str, problem: impl ToString) -> Self {
        Self::Tensor { name: name.to_owned(), problem: problem.to_string() }
    }

    pub fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Io { path: path.to_owned(), cause }
    }
}

/// A checkpoint that has every tensor its architecture needs, each with the right shape and type.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    listing: Listing,
    /// The matrices, by module name.
    matrices: BTreeMap<String, Stored>,
    vectors: BTreeMap<String, Location>,
    tensors: Tensors,
    /// Temporary folders of links to the checkpoint's files, which must live as long as it does.
    overlays: Vec<Arc<tempfile::TempDir>>,
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self, Error> {
        let listing = Listing::read(folder, &file_names(folder)?)?;
        let headers =
            listing.shards().iter().map(|shard| Header::read(folder, shard)).collect::<Result<Vec<_>, _>>()?;
        Self::assemble(listing, &headers)
    }

    /// Validates from one header for each shard. The shards need not be in the folder yet.
    pub fn assemble(listing: Listing, headers: &[Header]) -> Result<Self, Error> {
        let tensors = Tensors::of(headers, listing.weight_map.as_ref())?;
        let mut checkpoint =
            Self { listing, matrices: BTreeMap::new(), vectors: BTreeMap::new(), tensors, overlays: Vec::new() };
        if checkpoint.listing.trained_head.is_none() && checkpoint.listing.decision_head.is_none() {
            checkpoint.resolve_tied_head();
        }
        checkpoint.locate_all()?;
        // An artifact holds only what the quantizer read, and a trained scorer reads only part of its backbone.
        if checkpoint.listing.manifest.is_none() && checkpoint.listing.trained_head.is_none() {
            let warnings = unused::check(checkpoint.unused_tensors(), checkpoint.architecture().classes.is_some())?;
            checkpoint.listing.warnings.extend(warnings);
        }
        let warning = checkpoint.warn_of_partly_float_stacks();
        checkpoint.listing.warnings.extend(warning);
        Ok(checkpoint)
    }

    /// A stack has one format, so a matrix that another tool left in floats cannot stay so beside quantized ones.
    fn warn_of_partly_float_stacks(&self) -> Option<String> {
        let is_float = |dense: &&Dense| matches!(self.storage(dense), Storage::Float(_));
        let stacks = self.network().blocks().into_iter().flatten().filter(|stack| !stack.iter().all(is_float));
        let floats = Vec::from_iter(stacks.flatten().filter(is_float).map(|dense| dense.module.as_str()));
        (!floats.is_empty()).then(|| {
            format!(
                "these are rounded to int8, with the quantized matrices that they are multiplied together with: {}",
                unused::list(&floats)
            )
        })
    }

    /// Decides whether the head is really tied, as `transformers` does. Tied weights may be stored under either
    /// module's name, and a stored head that differs from the embedding is used even if the config ties them. An
    /// artifact never stores a head that is only a copy.
    fn resolve_tied_head(&mut self) {
        let Network::Decoder(Decoder { head: None, embedding, .. }) = self.network() else { return };
        let (head, table) = (embedding.untied_head(), embedding.weight());
        let find = |name: &str| self.tensors.find(name);
        let is_own = match (find(&head.weight()), find(&table)) {
            (Some(only), None) if FLOATS.contains(&only.dtype) => {
                return drop(self.tensors.0.insert(table, only.clone()));
            }
            (Some(head), Some(table)) => self.listing.manifest.is_some() || !self.are_equal((head, table)),
            _ => find(&format!("{}.{}", head.module, part::PACKED)).is_some(),
        };
        if let (true, Network::Decoder(decoder)) = (is_own, &mut self.listing.architecture.network) {
            decoder.head = Some(head);
        }
    }

    /// Tensors that have not been downloaded cannot be compared, so they count as different unless they share a
    /// location.
    fn are_equal(&self, (first, second): (&Location, &Location)) -> bool {
        let [ours, theirs] = [first, second].map(|location| Tensor::map(self.folder(), location).ok());
        (&first.file, first.offset) == (&second.file, second.offset)
            || ours.zip(theirs).is_some_and(|(ours, theirs)| ours.bytes() == theirs.bytes())
    }

    fn locate_all(&mut self) -> Result<(), Error> {
        let Self { listing, tensors, matrices, vectors, .. } = self;
        let is_unmerged = tensors.0.keys().any(|name| name.contains(".lora_A."));
        let locate = |name: &str| {
            let missing = || {
                let advice = if is_unmerged {
                    ", which holds LoRA's tensors: save the adapter with save_pretrained"
                } else {
                    ""
                };
                Error::tensor(name, format!("is missing from {}{advice}", listing.place_of(name)))
            };
            tensors.find(name).cloned().ok_or_else(missing)
        };
        matrices.clear();
        for dense in listing.architecture.network.matrices() {
            matrices.insert(dense.module.clone(), Stored::locate(dense, &listing.schemes, locate)?);
        }
        for (name, shape) in listing.architecture.network.vectors() {
            let location = locate(&name)?;
            location.expect(&name, &shape, &FLOATS)?;
            vectors.insert(name, location);
        }
        Ok(())
    }

    fn unused_tensors(&self) -> impl Iterator<Item = &str> {
        let parts = self.matrices.values().flat_map(|stored| stored.parts.values());
        let read = BTreeSet::from_iter(parts.chain(self.vectors.values()).map(|location| &location.name));
        let unread = self.tensors.0.iter().filter(move |(_, location)| !read.contains(&location.name));
        // A masked language model is only ever used without its head, so leaving that out needs no warning.
        let is_expected = |name: &str| self.architecture().is_bare_encoder() && unused::is_masked_lm_head(name);
        unread.map(|(name, _)| name.as_str()).filter(move |name| !is_expected(name))
    }

    /// Turns this backbone into the scorer that `head` describes.
    pub fn with_head(mut self, head: TrainedHead) -> Result<Self, Error> {
        self.check_is_no_decision_model()?;
        self.listing.attach(Arc::new(head))?;
        let network = &self.listing.architecture.network;
        let (modules, vectors) = (BTreeSet::from_iter(network.matrices().map(|it| &it.module)), network.vectors());
        self.matrices.retain(|module, _| modules.contains(module));
        self.vectors.retain(|name, _| vectors.iter().any(|(kept, _)| kept == name));
        // The backbone may be an artifact, whose manifest does not describe the scorer.
        if self.listing.manifest.take().is_some_and(|manifest| manifest.format_version == 1) {
            return Err(Error::Unsupported(
                "its backbone is an artifact of format version 1: quantize it again".into(),
            ));
        }
        Ok(self)
    }

    /// Whether an adapter is merged into the weights as they are read.
    pub fn has_adapter(&self) -> bool {
        self.listing.has_adapter
    }

    pub fn trained_head(&self) -> Option<&TrainedHead> {
        self.listing.trained_head.as_deref()
    }

    /// BLAKE3 of the weights' files.
    pub fn weights_digest(&self) -> Result<String, Error> {
        let adapter = self.listing.has_adapter.then_some(ADAPTER_WEIGHTS);
        let hashes = hash_files(self.folder(), &Vec::from_iter(self.listing.shards().into_iter().chain(adapter)))?;
        Ok(blake3::hash(String::from_iter(hashes.into_values()).as_bytes()).to_string())
    }

    pub fn listing(&self) -> &Listing {
        &self.listing
    }

    pub fn folder(&self) -> &Path {
        &self.listing.folder
    }

    pub fn architecture(&self) -> &Architecture {
        &self.listing.architecture
    }

    pub fn network(&self) -> &Network {
        &self.listing.architecture.network
    }

    pub fn parameters(&self) -> u64 {
        let matrices = self.network().matrices().map(|dense| dense.rows * dense.columns);
        matrices.chain(self.vectors.values().map(|vector| vector.shape.iter().product())).sum::<usize>() as u64
    }

    /// The bytes of the tensors that the architecture reads.
    pub fn size_bytes(&self) -> u64 {
        let parts = self.matrices.values().flat_map(|stored| stored.parts.values());
        parts.map(|location| location.bytes as u64).sum::<u64>() + self.vector_bytes()
    }

    pub fn fused_tensors(&self) -> Vec<FusedTensor> {
        FusedTensor::all(&self.architecture().name, self.matrices.keys().map(String::as_str))
    }

    pub fn vector_bytes(&self) -> u64 {
        self.vectors.values().map(|location| location.bytes as u64).sum()
    }

    /// The narrowest quantized format among the matrices, or `None` if they are all floats.
    pub fn format(&self) -> Option<Format> {
        self.matrices.values().filter_map(|stored| Some(stored.scheme?.format)).min()
    }

    /// `dense` must belong to this checkpoint's network.
    pub fn storage(&self, dense: &Dense) -> Storage {
        self.matrices[&dense.module].storage()
    }

    /// Whether a quantized checkpoint stores this matrix in floats, to be rounded to int8 as it loads.
    pub fn is_rounded_on_load(&self, dense: &Dense) -> bool {
        self.listing.rounded_on_load.contains(&dense.module)
    }

    /// Has a matrix read as the floats that its codes stand for, by whatever writes a copy of this checkpoint.
    pub fn decode(&mut self, dense: &Dense) {
        self.matrices.entry(dense.module.clone()).and_modify(|stored| stored.is_decoded = true);
    }

    /// Maps some rows of one matrix. Mapping on demand keeps the other weights out of the process's memory.
    pub fn rows(&self, dense: &Dense, rows: impl IntoIterator<Item = u32>) -> Result<MappedMatrix, Error> {
        MappedMatrix::map(self.folder(), &self.matrices[&dense.module], rows.into_iter().collect())
    }

    pub fn matrix(&self, dense: &Dense) -> Result<MappedMatrix, Error> {
        self.rows(dense, 0..dense.rows as u32)
    }

    /// Maps a vector, or a matrix as it is stored. A matrix that an adapter changes, or that is decoded, is made
    /// in memory instead, as f32.
    pub fn tensor(&self, name: &str) -> Result<Tensor, Error> {
        match self.computed(name) {
            Some(stored) => {
                let matrix = self.matrix(&stored.dense)?;
                Tensor::of_rows(stored.weight(), [matrix.rows(), matrix.columns()], |row, out| {
                    matrix.read_row(row, out)
                })
            }
            None => Tensor::map(self.folder(), self.location(name)?),
        }
    }

    /// The type and the stored shape of [`Self::tensor`], without reading it.
    pub fn tensor_layout(&self, name: &str) -> Result<(Dtype, Vec<usize>), Error> {
        Ok(match self.computed(name) {
            Some(Stored { is_decoded: true, dense, .. }) => (Dtype::F32, vec![dense.rows, dense.columns]),
            Some(stored) => (Dtype::F32, stored.weight().shape.clone()),
            None => self.location(name).map(|location| (location.dtype, location.shape.clone()))?,
        })
    }

    fn computed(&self, name: &str) -> Option<&Stored> {
        self.matrices.get(name.strip_suffix(".weight")?).filter(|stored| stored.is_computed())
    }

    fn location(&self, name: &str) -> Result<&Location, Error> {
        let of_matrix = || name.rsplit_once('.').and_then(|(module, part)| self.matrices.get(module)?.parts.get(part));
        self.vectors.get(name).or_else(of_matrix).ok_or_else(|| Error::tensor(name, "is not part of this architecture"))
    }

    /// Hashes every file that affects what the model computes. For an artifact, the hashes must match its manifest.
    pub fn hashes(&self) -> Result<Hashes, Error> {
        let mut hashes = hash_files(self.folder(), &self.listing.content_files())?;
        hashes.extend(self.trained_head().map(|head| (HEAD_FILE.into(), blake3::hash(head.file()).to_string())));
        self.listing.manifest.iter().try_for_each(|manifest| manifest.verify(&hashes))?;
        Ok(hashes)
    }

    /// Checks an artifact's files against its manifest. Other checkpoints have none, and always pass.
    pub fn verify(&self) -> Result<(), Error> {
        self.listing.manifest.as_ref().map_or(Ok(()), |_| self.hashes().map(drop))
    }
}

/// Checks the files of an artifact, which may be a whole model or an adapter, and returns its manifest.
pub fn verify_artifact(folder: &Path) -> Result<Manifest, Error> {
    let present = file_names(folder)?;
    let require = |file: &str| if present.contains(file) { Ok(()) } else { Err(Error::MissingFile(file.into())) };
    let manifest = require(MANIFEST_FILE).and_then(|()| Manifest::read(folder))?;
    match manifest.settings.base_artifact {
        Some(_) => {
            ADAPTER_FILES.into_iter().try_for_each(require)?;
            manifest.verify(&hash_files(folder, &ADAPTER_FILES)?)?
        }
        None if manifest.settings.is_foreign => manifest.verify(&ForeignModel::open(folder)?.hashes()?)?,
        None => Checkpoint::open(folder)?.verify()?,
    }
    Ok(manifest)
}

/// Lists the files directly in `folder`, leaving out broken links.
pub fn file_names(folder: &Path) -> Result<BTreeSet<String>, Error> {
    let entries = fs::read_dir(folder).and_then(Iterator::collect::<io::Result<Vec<_>>>).map_err(Error::io(folder))?;
    let files = entries.iter().filter(|entry| entry.path().is_file());
    Ok(files.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect())
}

fn read_json<T: serde::de::DeserializeOwned>(folder: &Path, file: &str) -> Result<T, Error> {
    let path = folder.join(file);
    let text = fs::read_to_string(&path).map_err(|cause| match cause.kind() {
        io::ErrorKind::InvalidData => Error::malformed(file, "is not UTF-8 text"),
        _ => Error::io(&path)(cause),
    })?;
    let mut json = serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}'));
    serde_path_to_error::deserialize(&mut json).map_err(|error| Error::malformed(file, error))
}

#[cfg(test)]
mod tests;
