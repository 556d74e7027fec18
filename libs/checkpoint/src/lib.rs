//! Reads a checkpoint in the Hugging Face layout, and validates it from its config and tensor headers alone.

mod config;
mod header;
mod layout;
mod listing;
mod manifest;
mod matrix;
mod network;
mod scheme;
mod stored;
mod tensor;
mod trained_head;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

pub use safetensors::Dtype;

pub use config::{Architecture, Classes, FILE as CONFIG_FILE};
pub use header::Header;
pub use layout::{Block, Stack};
pub use listing::{ADAPTER_CONFIG, Listing, SUPPORT_FILES, WEIGHTS_FILE, WEIGHTS_INDEX};
pub use manifest::*;
pub use matrix::Matrix;
pub use network::*;
pub use scheme::{Format, QUANTIZATION_CONFIG, QUANTIZATION_METHOD};
pub use stored::{Coding, Storage, part};
use stored::{FLOATS, Stored};
pub use tensor::Tensor;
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
    #[error("{0}")]
    Unsupported(String),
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

/// Where a tensor lies.
#[derive(Clone, Debug)]
struct Location {
    file: String,
    dtype: Dtype,
    shape: Vec<usize>,
    /// Whether the shape above is columns, then rows.
    transposed: bool,
    offset: u64,
    bytes: usize,
}

impl Location {
    fn expect(&self, name: &str, shape: &[usize], dtypes: &[Dtype]) -> Result<(), Error> {
        let mut shape = shape.to_vec();
        if self.transposed {
            shape.reverse();
        }
        if self.shape != shape {
            return Err(Error::tensor(name, format!("has shape {:?}, and config.json implies {shape:?}", self.shape)));
        }
        if !dtypes.contains(&self.dtype) {
            let dtypes: Vec<_> = dtypes.iter().map(Dtype::to_string).collect();
            return Err(Error::tensor(name, format!("has type {}, not {}", self.dtype, dtypes.join(" or "))));
        }
        Ok(())
    }
}

/// A checkpoint that has every tensor its architecture needs, each with the right shape and type.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    listing: Listing,
    /// By module.
    matrices: BTreeMap<String, Stored>,
    vectors: BTreeMap<String, Location>,
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self, Error> {
        let listing = Listing::read(folder, &file_names(folder)?)?;
        let headers =
            listing.shards().iter().map(|shard| Header::read(folder, shard)).collect::<Result<Vec<_>, _>>()?;
        Self::assemble(listing, &headers)
    }

    /// Validates from one header for each shard. The shards need not be in the folder yet.
    pub fn assemble(mut listing: Listing, headers: &[Header]) -> Result<Self, Error> {
        if listing.trained_head.is_none()
            && let Some(head) = untied_head(&listing, headers)
            && let Network::Decoder(decoder) = &mut listing.architecture.network
        {
            decoder.head = Some(head);
        }
        let locate = |name: &str| {
            let place = || listing.shard_of(name).unwrap_or(WEIGHTS_INDEX);
            find(&listing, headers, name).ok_or_else(|| Error::tensor(name, format!("is missing from {}", place())))
        };
        let (network, mut matrices, mut vectors) = (&listing.architecture.network, BTreeMap::new(), BTreeMap::new());
        for dense in network.matrices() {
            matrices.insert(dense.module.clone(), Stored::locate(dense, &listing.schemes, locate)?);
        }
        for (name, size) in network.vectors() {
            let location = locate(&name)?;
            location.expect(&name, &[size], &FLOATS)?;
            vectors.insert(name, location);
        }
        Ok(Self { listing, matrices, vectors })
    }

    /// The scorer that `head` makes of this backbone.
    pub fn with_head(mut self, head: TrainedHead) -> Result<Self, Error> {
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

    pub fn trained_head(&self) -> Option<&TrainedHead> {
        self.listing.trained_head.as_deref()
    }

    /// BLAKE3 of the weights' files.
    pub fn weights_digest(&self) -> Result<String, Error> {
        let hashes = hash_files(self.folder(), &Vec::from_iter(self.listing.shards()))?;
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
        matrices.chain(self.vectors.values().map(|vector| vector.shape[0])).sum::<usize>() as u64
    }

    /// The bytes of the tensors that the architecture reads.
    pub fn size_bytes(&self) -> u64 {
        let parts = self.matrices.values().flat_map(|stored| stored.parts.values());
        parts.map(|location| location.bytes as u64).sum::<u64>() + self.vector_bytes()
    }

    pub fn vector_bytes(&self) -> u64 {
        self.vectors.values().map(|location| location.bytes as u64).sum()
    }

    /// The narrowest format among its matrices, unless all are floats.
    pub fn format(&self) -> Option<Format> {
        self.matrices.values().filter_map(|stored| Some(stored.scheme?.format)).min()
    }

    /// `dense` is of this checkpoint's network.
    pub fn storage(&self, dense: &Dense) -> Storage {
        self.matrices[&dense.module].storage()
    }

    /// Maps some rows of one matrix, so that only the weights in hand count towards the process's memory.
    pub fn rows(&self, dense: &Dense, rows: impl IntoIterator<Item = u32>) -> Result<Matrix, Error> {
        Matrix::map(self.folder(), &self.matrices[&dense.module], rows.into_iter().collect())
    }

    pub fn matrix(&self, dense: &Dense) -> Result<Matrix, Error> {
        self.rows(dense, 0..dense.rows as u32)
    }

    /// Maps a vector, or a matrix as it is stored.
    pub fn tensor(&self, name: &str) -> Result<Tensor, Error> {
        let of_matrix = || name.rsplit_once('.').and_then(|(module, part)| self.matrices.get(module)?.parts.get(part));
        let location = self.vectors.get(name).or_else(of_matrix);
        Tensor::map(self.folder(), location.ok_or_else(|| Error::tensor(name, "is not part of this architecture"))?)
    }

    /// Reads every file that decides what the model computes. Those of an artifact must be as its manifest says.
    pub fn hashes(&self) -> Result<Hashes, Error> {
        let mut hashes = hash_files(self.folder(), &self.listing.content_files())?;
        hashes.extend(self.trained_head().map(|head| (HEAD_FILE.into(), blake3::hash(head.file()).to_string())));
        self.listing.manifest.iter().try_for_each(|manifest| manifest.verify(&hashes))?;
        Ok(hashes)
    }

    /// Checks an artifact's files. Any other checkpoint has nothing to be checked against.
    pub fn verify(&self) -> Result<(), Error> {
        self.listing.manifest.as_ref().map_or(Ok(()), |_| self.hashes().map(drop))
    }
}

fn find(listing: &Listing, headers: &[Header], name: &str) -> Option<Location> {
    layout::spellings(name).find_map(|name| {
        let shard = listing.shard_of(&name)?;
        headers.iter().find(|header| header.file() == shard)?.locate(&name)
    })
}

/// A head that is stored although the config ties it to the embedding. As in `transformers` it counts, unless the
/// files show it to be a copy. An artifact holds no such copy.
fn untied_head(listing: &Listing, headers: &[Header]) -> Option<Dense> {
    let Network::Decoder(Decoder { head: None, embedding, .. }) = &listing.architecture.network else { return None };
    let head = config::own_head(embedding);
    if find(listing, headers, &format!("{}.{}", head.module, part::PACKED)).is_some() {
        return Some(head);
    }
    let stored = [find(listing, headers, &head.weight())?, find(listing, headers, &embedding.weight())?];
    match stored.map(|location| Tensor::map(&listing.folder, &location)) {
        [Ok(head), Ok(embedding)] if listing.manifest.is_none() && head.bytes() == embedding.bytes() => None,
        _ => Some(head),
    }
}

/// The files directly in `folder`. A link that leads nowhere is no file.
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
