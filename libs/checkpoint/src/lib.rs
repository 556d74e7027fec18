//! Reads a checkpoint in the Hugging Face layout, and validates it from its config and tensor headers alone.

mod config;
mod header;
mod layout;
mod listing;
mod manifest;
mod network;
mod tensor;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

pub use safetensors::Dtype;

pub use config::{Architecture, Classes};
pub use header::Header;
pub use layout::TensorSpec;
pub use listing::{ADAPTER_CONFIG, Listing, SUPPORT_FILES, WEIGHTS_FILE, WEIGHTS_INDEX};
pub use manifest::{FORMAT_VERSION, INT8_GROUP, MANIFEST_FILE, Manifest, scale_name, scale_shape};
pub use network::*;
pub use tensor::Tensor;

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

/// A checkpoint that has every tensor its architecture needs, each with the right shape and type.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    listing: Listing,
    tensors: BTreeMap<String, Location>,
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
        if let Some(head) = untied_head(&listing, headers)
            && let Network::Decoder(decoder) = &mut listing.architecture.network
        {
            decoder.head = Some(head);
        }
        let locate = |name: &str| {
            let place = || listing.shard_of(name).unwrap_or(WEIGHTS_INDEX);
            find(&listing, headers, name).ok_or_else(|| Error::tensor(name, format!("is missing from {}", place())))
        };
        let mut tensors = BTreeMap::new();
        for spec in listing.architecture.network.tensors() {
            let mut weight = locate(&spec.name)?;
            // A group's weights share one scale, so an artifact stores quantized ones row by row.
            weight.transposed = spec.transposed && weight.dtype != Dtype::I8;
            expect_shape(&spec.name, &weight, &spec.shape)?;
            match weight.dtype {
                Dtype::F32 | Dtype::F16 | Dtype::BF16 => {}
                Dtype::I8 if spec.quantizable && listing.manifest.is_some() => {
                    let name = scale_name(&spec.name);
                    let scales = locate(&name)?;
                    expect_shape(&name, &scales, &scale_shape(&spec.shape))?;
                    if scales.dtype != Dtype::BF16 {
                        return Err(Error::tensor(&name, format!("has type {}, not BF16", scales.dtype)));
                    }
                    tensors.insert(name, scales);
                }
                other => return Err(Error::tensor(&spec.name, format!("has type {other}, not BF16, F16 or F32"))),
            }
            tensors.insert(spec.name, weight);
        }
        Ok(Self { listing, tensors })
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

    pub fn parameters(&self) -> u64 {
        self.architecture().network.tensors().iter().map(|spec| spec.shape.iter().product::<usize>() as u64).sum()
    }

    /// The bytes of the tensors that the architecture reads.
    pub fn size_bytes(&self) -> u64 {
        self.tensors.values().map(|location| location.bytes as u64).sum()
    }

    /// What [`Self::size_bytes`] would be with every quantizable matrix in int8.
    pub fn int8_size_bytes(&self) -> u64 {
        let size = |spec: &TensorSpec| match spec.quantizable {
            true => spec.shape.iter().product::<usize>() + 2 * scale_shape(&spec.shape).iter().product::<usize>(),
            false => self.tensors[&spec.name].bytes,
        };
        self.architecture().network.tensors().iter().map(size).sum::<usize>() as u64
    }

    pub fn is_quantized(&self) -> bool {
        self.tensors.values().any(|location| location.dtype == Dtype::I8)
    }

    /// Maps one tensor, so that only the tensors in hand count towards the process's memory.
    pub fn tensor(&self, name: &str) -> Result<Tensor, Error> {
        let location = self.tensors.get(name).ok_or_else(|| Error::tensor(name, "is not part of this architecture"))?;
        Tensor::map(self.folder(), location)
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
    let stored = [find(listing, headers, &head.weight())?, find(listing, headers, &embedding.weight())?];
    match stored.map(|location| Tensor::map(&listing.folder, &location)) {
        [Ok(head), Ok(embedding)] if listing.manifest.is_none() && head.bytes() == embedding.bytes() => None,
        _ => Some(head),
    }
}

fn expect_shape(name: &str, location: &Location, shape: &[usize]) -> Result<(), Error> {
    let mut shape = shape.to_vec();
    if location.transposed {
        shape.reverse();
    }
    if location.shape == shape {
        return Ok(());
    }
    Err(Error::tensor(name, format!("has shape {:?}, and config.json implies {shape:?}", location.shape)))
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
