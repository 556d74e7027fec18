//! What a checkpoint's small files say: its architecture, and which shard holds each tensor.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use crate::files::is_adapter;
use crate::scheme::{self, Scheme};
use crate::{
    ADAPTER_FILES, Architecture, DECISION_FILES, DecisionHead, Error, HEAD_FILE, MANIFEST_FILE, Manifest, TrainedHead,
    WEIGHTS_FIELD, WEIGHTS_FILE, WEIGHTS_INDEX, config, read_json,
};

pub const GENERATION_CONFIG: &str = "generation_config.json";
pub const CHAT_TEMPLATE: &str = "chat_template.jinja";
const TOKENIZER: &str = "tokenizer.json";
/// Older checkpoints, and Mistral's, may have one of the others in place of the first.
const VOCABULARIES: [&str; 4] = [TOKENIZER, "vocab.txt", "vocab.json", "tekken.json"];

/// The files besides the weights that serving reads and an artifact keeps. All but the first two are the tokenizer's.
pub const SUPPORT_FILES: [&str; 13] = [
    config::FILE,
    GENERATION_CONFIG,
    TOKENIZER,
    "tokenizer_config.json",
    "special_tokens_map.json",
    CHAT_TEMPLATE,
    VOCABULARIES[1],
    VOCABULARIES[2],
    VOCABULARIES[3],
    "merges.txt",
    "added_tokens.json",
    "chat_template.json",
    "processor_config.json",
];
pub(crate) const TOKENIZER_FILES: [&str; 11] = *SUPPORT_FILES.last_chunk().expect("it has two more");

#[derive(Clone, Debug)]
pub struct Listing {
    pub folder: PathBuf,
    pub architecture: Architecture,
    /// The end-of-sequence ids of the config and the generation config together.
    pub eos_tokens: BTreeSet<u32>,
    /// Only an artifact has a manifest.
    pub manifest: Option<Manifest>,
    /// Only a trained scorer has this.
    pub(crate) trained_head: Option<Arc<TrainedHead>>,
    /// Only a decision model has this.
    pub(crate) decision_head: Option<Arc<DecisionHead>>,
    pub(crate) schemes: Vec<Scheme>,
    pub(crate) rounded_on_load: BTreeSet<String>,
    pub(crate) weight_map: Option<BTreeMap<String, String>>,
    /// The file of the weights, or of their index.
    weights_file: String,
    pub(crate) has_adapter: bool,
    /// Choices in how the checkpoint is read that may surprise its owner.
    pub warnings: Vec<String>,
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Listing {
    /// `files` lists every file of the checkpoint. The weights need not have been downloaded to `folder`.
    pub fn read(folder: &Path, files: &BTreeSet<String>) -> Result<Self, Error> {
        if is_adapter(files) {
            return Err(Error::Unsupported("it is an adapter, and a whole model is needed here".into()));
        }
        require(config::FILE, files)?;
        Self::described_by(folder, files, &config::of_text_model(read_json(folder, config::FILE)?)?)
    }

    /// As [`Self::read`], with `config` in place of the folder's own.
    pub(crate) fn described_by(folder: &Path, files: &BTreeSet<String>, config: &Value) -> Result<Self, Error> {
        let architecture = Architecture::parse(config)?;
        let manifest = files.contains(MANIFEST_FILE).then(|| Manifest::read(folder)).transpose()?;
        let mut schemes = scheme::declared(config)?;
        if manifest.as_ref().is_some_and(|manifest| manifest.format_version == 1) {
            schemes.push(Scheme::OF_FORMAT_1);
        }
        let mut warnings = Vec::new();
        if config.get("auto_map").is_some() {
            warnings.push("config.json has an auto_map, which is ignored: no code from a repo is ever run".into());
        }
        // An artifact of an earlier release may have kept the field, which then names its source's file.
        let named = config[WEIGHTS_FIELD].as_str().filter(|_| manifest.is_none());
        let (weights_file, weight_map) = locate_weights(folder, files, named, &mut warnings)?;

        let mut listing = Self {
            folder: folder.to_owned(),
            architecture,
            eos_tokens: all_eos_tokens(folder, config)?,
            manifest,
            trained_head: None,
            decision_head: None,
            schemes,
            rounded_on_load: scheme::rounded_on_load(config)?,
            weight_map,
            weights_file,
            has_adapter: false,
            warnings,
        };
        // Outside an artifact, a file of this name may be another program's.
        let head = files.contains(HEAD_FILE).then(|| TrainedHead::read(folder));
        if let Some(head) = head.filter(|head| head.is_ok() || listing.manifest.is_some()) {
            listing.attach(Arc::new(head?))?;
        }
        listing.attach_decision_head(config)?;
        Ok(listing)
    }

    /// Reads the architecture again after the config has changed.
    pub(crate) fn describe(&mut self, config: &Value) -> Result<(), Error> {
        self.architecture = Architecture::parse(config)?;
        self.eos_tokens.extend(all_eos_tokens(&self.folder, config)?);
        Ok(())
    }

    pub(crate) fn attach(&mut self, head: Arc<TrainedHead>) -> Result<(), Error> {
        head.adapt(&mut self.architecture)?;
        self.trained_head = Some(head);
        Ok(())
    }

    /// The config of the model that is served. For a multimodal checkpoint, that is its text model alone.
    pub fn config(&self) -> Result<Value, Error> {
        config::of_text_model(read_json(&self.folder, config::FILE)?)
    }

    pub fn shards(&self) -> BTreeSet<&str> {
        match &self.weight_map {
            Some(map) => map.values().map(String::as_str).collect(),
            None => BTreeSet::from([self.weights_file.as_str()]),
        }
    }

    /// Every file that decides what the model computes.
    pub fn content_files(&self) -> Vec<&str> {
        let support = SUPPORT_FILES.into_iter().filter(|file| self.folder.join(file).is_file());
        let adapter = ADAPTER_FILES.into_iter().filter(|_| self.has_adapter);
        let decision = DECISION_FILES.into_iter().filter(|_| self.decision_head.is_some());
        let index = self.weight_map.as_ref().map(|_| WEIGHTS_INDEX);
        support.chain(index).chain(self.shards()).chain(adapter).chain(decision).collect()
    }

    /// The file in which `tensor` should be.
    pub(crate) fn place_of(&self, tensor: &str) -> &str {
        self.weight_map.as_ref().and_then(|map| map.get(tensor)).unwrap_or(&self.weights_file)
    }
}

fn require(file: &str, files: &BTreeSet<String>) -> Result<(), Error> {
    if files.contains(file) { Ok(()) } else { Err(explain_missing(file, files)) }
}

pub fn has_tokenizer(files: &BTreeSet<String>) -> bool {
    VOCABULARIES.iter().any(|file| files.contains(*file))
}

/// Explains why `files` contains no usable tokenizer.
pub fn missing_tokenizer(files: &BTreeSet<String>) -> Error {
    explain_missing(TOKENIZER, files)
}

/// Returns the file of the weights or of their index, and for an index the shard of each tensor.
pub(crate) fn locate_weights(
    folder: &Path,
    files: &BTreeSet<String>,
    named: Option<&str>,
    warnings: &mut Vec<String>,
) -> Result<(String, Option<BTreeMap<String, String>>), Error> {
    let file = choose_weights(named, files, warnings)?;
    require(file, files)?;
    let index = (file == WEIGHTS_INDEX).then(|| read_json::<Index>(folder, WEIGHTS_INDEX)).transpose()?;
    // This also keeps an index from naming a file outside the checkpoint.
    index.iter().flat_map(|index| index.weight_map.values()).try_for_each(|shard| require(shard, files))?;
    Ok((file.to_owned(), index.map(|index| index.weight_map)))
}

/// Chooses the weights as `transformers` does: the file that the config names, else the single file, else the index.
fn choose_weights<'a>(
    named: Option<&'a str>,
    files: &BTreeSet<String>,
    warnings: &mut Vec<String>,
) -> Result<&'a str, Error> {
    match named {
        Some(file) if !files.contains(file) => Err(Error::MissingFile(file.to_owned())),
        Some(file) if file == WEIGHTS_INDEX || file.ends_with(".safetensors") => Ok(file),
        Some(file) => Err(Error::Unsupported(format!(
            "config.json: {WEIGHTS_FIELD} is {file}, and only a safetensors file or {WEIGHTS_INDEX} is supported"
        ))),
        None if !files.contains(WEIGHTS_INDEX) => Ok(WEIGHTS_FILE),
        None if !files.contains(WEIGHTS_FILE) => Ok(WEIGHTS_INDEX),
        None => {
            warnings.push(format!(
                "it has both {WEIGHTS_FILE} and {WEIGHTS_INDEX}. As in transformers, the single file is used: delete \
                 whichever is left from an earlier save"
            ));
            Ok(WEIGHTS_FILE)
        }
    }
}

pub(crate) fn all_eos_tokens(folder: &Path, config: &Value) -> Result<BTreeSet<u32>, Error> {
    let mut tokens = eos_tokens(config, config::FILE)?;
    if folder.join(GENERATION_CONFIG).is_file() {
        tokens.extend(eos_tokens(&read_json(folder, GENERATION_CONFIG)?, GENERATION_CONFIG)?);
    }
    Ok(tokens)
}

fn eos_tokens(config: &Value, file: &str) -> Result<BTreeSet<u32>, Error> {
    let ids = match &config["eos_token_id"] {
        Value::Null => &[],
        Value::Array(ids) => ids.as_slice(),
        id => std::slice::from_ref(id),
    };
    let invalid = |id| Error::malformed(file, format!("eos_token_id: {id} is not a token id"));
    ids.iter().map(|id| u32::deserialize(id).map_err(|_| invalid(id))).collect()
}

fn explain_missing(file: &str, files: &BTreeSet<String>) -> Error {
    let has = |ending: &str| files.iter().any(|name| name.ends_with(ending));
    let cause = match file {
        TOKENIZER if has(".model") => {
            "its tokenizer is only a SentencePiece model: save it with transformers, which writes a tokenizer.json"
        }
        TOKENIZER => "it has no tokenizer.json, and none lies in the folder above it: name one with --tokenizer",
        config::FILE | WEIGHTS_FILE if has(".gguf") => "its weights are GGUF: submit the safetensors checkpoint",
        WEIGHTS_FILE if has(".safetensors") => return Error::MissingFile(format!("{WEIGHTS_FILE} or {WEIGHTS_INDEX}")),
        WEIGHTS_FILE if [".bin", ".pt", ".pth", ".ckpt", ".pkl"].into_iter().any(has) => {
            "its weights are pickle files, which can run code when read: save them as safetensors"
        }
        _ => return Error::MissingFile(file.to_owned()),
    };
    Error::Unsupported(cause.to_owned())
}
