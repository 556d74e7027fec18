//! A chat model that our own engine cannot read, and that another engine may. Only its files and a few facts are known.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::listing::{all_eos_tokens, locate_weights};
use crate::{
    CONFIG_FILE, Error, Hashes, Header, SUPPORT_FILES, WEIGHTS_INDEX, file_names, has_tokenizer, hash_files,
    missing_tokenizer, read_json,
};

/// Other engines read these too: a SentencePiece model, and the settings of a model that also reads images.
pub const FOREIGN_FILES: [&str; 3] = ["tokenizer.model", "preprocessor_config.json", "video_preprocessor_config.json"];
const CHAT_CLASS_ENDINGS: [&str; 3] = ["ForCausalLM", "ForConditionalGeneration", "LMHeadModel"];
/// Families differ in what they call their context length.
const CONTEXT_FIELDS: [&str; 6] =
    ["max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length", "model_max_length"];
/// vLLM assumes this for a config that states none, such as that of a state-space model.
const UNSTATED_CONTEXT: usize = 2048;

#[derive(Clone, Debug)]
pub struct ForeignModel {
    pub folder: PathBuf,
    /// The model's class name in `transformers`.
    pub name: String,
    pub context: usize,
    pub vocabulary: usize,
    pub eos_tokens: BTreeSet<u32>,
    pub shards: Vec<String>,
    /// This and `size_bytes` are 0 until [`Self::with_sizes`]. A packed word of quantized weights counts as one.
    pub parameters: u64,
    pub size_bytes: u64,
    has_index: bool,
}

impl ForeignModel {
    pub fn open(folder: &Path) -> Result<Self, Error> {
        let model = Self::describe(folder, &file_names(folder)?)?;
        let headers = model.shards.iter().map(|shard| Header::read(folder, shard)).collect::<Result<Vec<_>, _>>()?;
        Ok(model.with_sizes(&headers))
    }

    /// Reads the small files. The weights need not have been downloaded to `folder`.
    pub fn describe(folder: &Path, files: &BTreeSet<String>) -> Result<Self, Error> {
        let config: Value = read_json(folder, CONFIG_FILE)?;
        let name = config["architectures"][0].as_str().unwrap_or_default();
        if !CHAT_CLASS_ENDINGS.iter().any(|ending| name.ends_with(ending)) {
            return Err(Error::Unsupported(format!("{CONFIG_FILE} names no chat model in its architectures")));
        }
        let (weights_file, weight_map) = locate_weights(folder, files, None, &mut Vec::new())?;
        if !has_tokenizer(files) {
            return Err(missing_tokenizer(files));
        }
        let text = config.get("text_config").unwrap_or(&config);
        let number = |field: &str| text[field].as_u64().and_then(|it| it.try_into().ok());
        let mut eos_tokens = all_eos_tokens(folder, &config)?;
        eos_tokens.extend(all_eos_tokens(folder, text)?);
        Ok(Self {
            folder: folder.to_owned(),
            name: name.to_owned(),
            context: CONTEXT_FIELDS.into_iter().find_map(number).unwrap_or(UNSTATED_CONTEXT),
            vocabulary: number("vocab_size").unwrap_or(usize::MAX),
            eos_tokens,
            has_index: weight_map.is_some(),
            shards: weight_map.map_or(vec![weights_file], |map| Vec::from_iter(BTreeSet::from_iter(map.into_values()))),
            parameters: 0,
            size_bytes: 0,
        })
    }

    /// Takes one header for each shard.
    pub fn with_sizes(mut self, headers: &[Header]) -> Self {
        for tensor in headers.iter().flat_map(Header::locations) {
            self.parameters += tensor.shape.iter().product::<usize>() as u64;
            self.size_bytes += tensor.bytes as u64;
        }
        self
    }

    /// Every file that decides what the model computes. None of them is code.
    pub fn content_files(&self) -> Vec<&str> {
        let small = SUPPORT_FILES.into_iter().chain(FOREIGN_FILES).filter(|file| self.folder.join(file).is_file());
        small.chain(self.has_index.then_some(WEIGHTS_INDEX)).chain(self.shards.iter().map(String::as_str)).collect()
    }

    pub fn hashes(&self) -> Result<Hashes, Error> {
        hash_files(&self.folder, &self.content_files())
    }
}
