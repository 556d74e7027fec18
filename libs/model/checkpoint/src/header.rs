//! The header of a safetensors file: a length in 8 bytes, then that much JSON.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use safetensors::tensor::Metadata;

use crate::{Error, Location};

/// The safetensors format allows no larger header.
const MAX_JSON_BYTES: u64 = 100_000_000;

pub struct Header {
    file: String,
    data_start: u64,
    metadata: Metadata,
}

impl Header {
    pub const PREFIX_BYTES: u64 = 8;

    /// Returns the offset at which the header ends, given the file's first bytes and its size.
    pub fn end(file: &str, prefix: &[u8], file_bytes: u64) -> Result<u64, Error> {
        let truncated = |expected| Error::Truncated { file: file.to_owned(), actual: file_bytes, expected };
        let length = u64::from_le_bytes(*prefix.first_chunk().ok_or_else(|| truncated(Self::PREFIX_BYTES))?);
        if prefix.starts_with(b"version ") {
            return Err(Error::malformed(file, "it is a Git LFS pointer, not the weights: run `git lfs pull`"));
        }
        if !(2..=MAX_JSON_BYTES).contains(&length) {
            return Err(Error::malformed(file, "it is not a safetensors file"));
        }
        let end = Self::PREFIX_BYTES + length;
        if end > file_bytes { Err(truncated(end)) } else { Ok(end) }
    }

    /// Parses the header's JSON, and checks that a file of `file_bytes` holds all that it describes.
    pub fn parse(file: &str, json: &[u8], file_bytes: u64) -> Result<Self, Error> {
        let metadata: Metadata =
            serde_json::from_slice(json).map_err(|error| Error::malformed(file, format!("bad header: {error}")))?;
        let data_start = Self::PREFIX_BYTES + json.len() as u64;
        let expected = data_start.saturating_add(metadata.data_len() as u64);
        if expected > file_bytes {
            return Err(Error::Truncated { file: file.to_owned(), actual: file_bytes, expected });
        }
        Ok(Self { file: file.to_owned(), data_start, metadata })
    }

    pub fn read(folder: &Path, file: &str) -> Result<Self, Error> {
        let path = folder.join(file);
        let reader = File::open(&path).map_err(Error::io(&path))?;
        let file_bytes = reader.metadata().map_err(Error::io(&path))?.len();
        let next = |count| {
            let mut bytes = Vec::new();
            (&reader).take(count).read_to_end(&mut bytes).map(|_| bytes).map_err(Error::io(&path))
        };
        let end = Self::end(file, &next(Self::PREFIX_BYTES)?, file_bytes)?;
        Self::parse(file, &next(end - Self::PREFIX_BYTES)?, file_bytes)
    }

    /// The same header, for a folder in which its file has this name.
    pub fn of_file(self, file: &str) -> Self {
        Self { file: file.to_owned(), ..self }
    }

    pub(crate) fn locations(&self) -> impl Iterator<Item = Location> {
        self.metadata.tensors().into_iter().map(|(name, info)| Location {
            name,
            file: self.file.clone(),
            dtype: info.dtype,
            shape: info.shape.clone(),
            transposed: false,
            offset: self.data_start + info.data_offsets.0 as u64,
            bytes: info.data_offsets.1 - info.data_offsets.0,
        })
    }
}
