//! A trained scorer: a small head over the pooled hidden states of a frozen model, its backbone.
//!
//! The head is one safetensors file, whose metadata names the backbone. An artifact holds that file beside the
//! backbone's layers that the head needs.

use std::collections::HashMap;
use std::path::Path;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::{Deserialize, Serialize};

use crate::{Architecture, Classes, Error, Network};

pub const HEAD_FILE: &str = "head.safetensors";
pub const HEAD_FORMAT_VERSION: u64 = 1;
const METADATA_KEY: &str = "gauntlet";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HeadConfig {
    pub format_version: u64,
    /// `org/name@commit`, or a folder.
    pub backbone: String,
    /// BLAKE3 of the backbone's weights. It detects an overwritten folder, with which the head's scores would be noise.
    pub backbone_digest: String,
    /// The layers whose outputs are pooled, from 1 and ascending.
    pub layers: Vec<usize>,
    pub input: HeadInput,
    pub purpose: HeadPurpose,
    /// Who to credit for the training data.
    pub credit: String,
    /// The results on held-out examples, as the JSON of a `JudgeCheck` or a `SafetyCheck`.
    pub held_out: serde_json::Value,
}

/// The most tokens of each part of a conversation that the backbone reads.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HeadInput {
    pub persona_tokens: usize,
    /// The limit for the turns before the last message.
    pub history_tokens: usize,
    pub message_tokens: usize,
    pub reply_tokens: usize,
    /// The text that follows the reply. A decoder attends only backwards, so these tokens are the ones that see the
    /// whole reply.
    pub closing: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HeadPurpose {
    /// The gap between two scores is the log-odds that people prefer the first reply.
    Reward,
    /// A score is the log-odds that the reply is safe.
    Safety,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TrainedHead {
    pub config: HeadConfig,
    /// The flattened tensors, by name.
    tensors: HashMap<String, Vec<f32>>,
    file: Vec<u8>,
}

impl TrainedHead {
    pub fn new(config: &HeadConfig, tensors: &[(&str, &[f32])]) -> Result<Self, Error> {
        let bytes = Vec::from_iter(tensors.iter().map(|(_, values)| values.iter().flat_map(|it| it.to_le_bytes())));
        let bytes = Vec::from_iter(bytes.into_iter().map(Vec::from_iter));
        let write = || {
            let view = |bytes| TensorView::new(Dtype::F32, vec![<[u8]>::len(bytes) / size_of::<f32>()], bytes);
            let views = bytes.iter().map(|bytes| view(bytes)).collect::<Result<Vec<_>, _>>()?;
            let metadata = [(METADATA_KEY.into(), serde_json::json!(config).to_string())].into();
            safetensors::serialize(tensors.iter().map(|(name, _)| name).zip(views), Some(metadata))
        };
        Self::parse(write().map_err(malformed)?)
    }

    pub fn read(folder: &Path) -> Result<Self, Error> {
        let path = folder.join(HEAD_FILE);
        Self::parse(std::fs::read(&path).map_err(Error::io(&path))?)
    }

    pub fn parse(file: Vec<u8>) -> Result<Self, Error> {
        let (_, header) = SafeTensors::read_metadata(&file).map_err(malformed)?;
        let config = header.metadata().as_ref().and_then(|metadata| metadata.get(METADATA_KEY));
        let config = config.ok_or_else(|| malformed("it was not written by `gauntlet train-reward`"))?;
        let config: HeadConfig = serde_json::from_str(config).map_err(malformed)?;
        if config.format_version > HEAD_FORMAT_VERSION {
            return Err(Error::Unsupported(format!(
                "the head has format version {}, and this release reads up to {HEAD_FORMAT_VERSION}",
                config.format_version
            )));
        }
        let mut tensors = HashMap::new();
        for (name, view) in SafeTensors::deserialize(&file).map_err(malformed)?.iter() {
            let values = Vec::from_iter(view.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)));
            if view.dtype() != Dtype::F32 || !values.iter().all(|value| value.is_finite()) {
                return Err(Error::tensor(name, "must hold finite 32-bit floats"));
            }
            tensors.insert(name.to_owned(), values);
        }
        Ok(Self { config, tensors, file })
    }

    /// The content of [`HEAD_FILE`].
    pub fn file(&self) -> &[u8] {
        &self.file
    }

    pub fn tensor(&self, name: &str) -> Result<&[f32], Error> {
        self.tensors.get(name).map(Vec::as_slice).ok_or_else(|| Error::tensor(name, format!("is not in {HEAD_FILE}")))
    }

    /// Cuts a backbone's architecture to the layers that the head reads, and makes it a classifier with one label.
    pub(crate) fn adapt(&self, architecture: &mut Architecture) -> Result<(), Error> {
        architecture.cut_to(&self.config.layers)?;
        let label = match self.config.purpose {
            HeadPurpose::Reward => "preferred",
            HeadPurpose::Safety => "safe",
        };
        architecture.classes = Some(Classes { labels: vec![label.into()], ..Classes::default() });
        Ok(())
    }
}

impl Architecture {
    /// The number of layers.
    pub fn depth(&self) -> usize {
        match &self.network {
            Network::Decoder(decoder) => decoder.layers.len(),
            Network::Encoder(encoder) => encoder.layers.len(),
        }
    }

    /// Drops the head and every layer after the last of `layers`, which count from 1.
    pub fn cut_to(&mut self, layers: &[usize]) -> Result<(), Error> {
        let depth = self.depth();
        match (layers.first(), layers.last()) {
            (Some(1..), Some(&last)) if last <= depth && layers.is_sorted_by(|a, b| a < b) => {
                match &mut self.network {
                    Network::Decoder(decoder) => {
                        decoder.layers.truncate(last);
                        decoder.head = None;
                    }
                    Network::Encoder(encoder) => {
                        encoder.layers.truncate(last);
                        (encoder.norm, encoder.head) = (None, None);
                    }
                }
                Ok(())
            }
            _ => Err(Error::Unsupported(format!("layers: must ascend within 1 to {depth}, which {layers:?} does not"))),
        }
    }
}

fn malformed(problem: impl ToString) -> Error {
    Error::malformed(HEAD_FILE, problem)
}
