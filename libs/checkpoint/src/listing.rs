//! What a checkpoint's small files say: its architecture, and which shard holds each tensor.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use crate::scheme::{self, Scheme};
use crate::{Architecture, Error, HEAD_FILE, MANIFEST_FILE, Manifest, TrainedHead, config, read_json};

pub const WEIGHTS_FILE: &str = "model.safetensors";
pub const WEIGHTS_INDEX: &str = "model.safetensors.index.json";
const GENERATION_CONFIG: &str = "generation_config.json";
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
const TOKENIZER: &str = "tokenizer.json";
/// Older checkpoints have one of these in place of a `tokenizer.json`.
const VOCABULARIES: [&str; 2] = ["vocab.txt", "vocab.json"];

/// The files beside the weights that serving reads, and that an artifact keeps.
pub const SUPPORT_FILES: [&str; 10] = [
    config::FILE,
    GENERATION_CONFIG,
    TOKENIZER,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    VOCABULARIES[0],
    VOCABULARIES[1],
    "merges.txt",
    "added_tokens.json",
];

#[derive(Clone, Debug)]
pub struct Listing {
    pub folder: PathBuf,
    pub architecture: Architecture,
    /// The end-of-sequence ids of the config and the generation config together.
    pub eos_tokens: BTreeSet<u32>,
    /// Present in an artifact.
    pub manifest: Option<Manifest>,
    /// Present in a trained scorer.
    pub(crate) trained_head: Option<Arc<TrainedHead>>,
    pub(crate) schemes: Vec<Scheme>,
    weight_map: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Listing {
    /// `files` names every file of the checkpoint. Only the small ones need be in `folder`.
    pub fn read(folder: &Path, files: &BTreeSet<String>) -> Result<Self, Error> {
        let require = |file: &str| if files.contains(file) { Ok(()) } else { Err(explain_missing(file, files)) };
        if files.contains(ADAPTER_CONFIG) {
            check_is_no_adapter(folder, files)?;
        }
        require(config::FILE)?;
        let config: Value = read_json(folder, config::FILE)?;
        let architecture = Architecture::parse(&config)?;
        let mut eos_tokens = eos_tokens(&config, config::FILE)?;
        if files.contains(GENERATION_CONFIG) {
            eos_tokens.extend(self::eos_tokens(&read_json(folder, GENERATION_CONFIG)?, GENERATION_CONFIG)?);
        }
        let manifest = files.contains(MANIFEST_FILE).then(|| Manifest::read(folder)).transpose()?;
        let mut schemes = scheme::declared(&config)?;
        if manifest.as_ref().is_some_and(|manifest| manifest.format_version == 1) {
            schemes.push(Scheme::OF_FORMAT_1);
        }
        let index = files.contains(WEIGHTS_INDEX).then(|| read_json::<Index>(folder, WEIGHTS_INDEX)).transpose()?;
        let weight_map = index.map(|index| index.weight_map);

        let mut listing = Self {
            folder: folder.to_owned(),
            architecture,
            eos_tokens,
            manifest,
            trained_head: None,
            schemes,
            weight_map,
        };
        // Outside an artifact, a file of this name may be another program's.
        let head = files.contains(HEAD_FILE).then(|| TrainedHead::read(folder));
        if let Some(head) = head.filter(|head| head.is_ok() || listing.manifest.is_some()) {
            listing.attach(Arc::new(head?))?;
        }
        // This also keeps an index from naming a file outside the checkpoint.
        listing.shards().into_iter().try_for_each(require)?;
        if !VOCABULARIES.iter().any(|file| files.contains(*file)) {
            require(TOKENIZER)?;
        }
        Ok(listing)
    }

    pub(crate) fn attach(&mut self, head: Arc<TrainedHead>) -> Result<(), Error> {
        head.adapt(&mut self.architecture)?;
        self.trained_head = Some(head);
        Ok(())
    }

    pub fn config(&self) -> Result<Value, Error> {
        read_json(&self.folder, config::FILE)
    }

    pub fn shards(&self) -> BTreeSet<&str> {
        match &self.weight_map {
            Some(map) => map.values().map(String::as_str).collect(),
            None => BTreeSet::from([WEIGHTS_FILE]),
        }
    }

    /// Every file that decides what the model computes.
    pub fn content_files(&self) -> Vec<&str> {
        let support = SUPPORT_FILES.into_iter().filter(|file| self.folder.join(file).is_file());
        support.chain(self.weight_map.as_ref().map(|_| WEIGHTS_INDEX)).chain(self.shards()).collect()
    }

    /// Where there is an index it alone decides, whatever other files hold a tensor of this name.
    pub(crate) fn shard_of(&self, tensor: &str) -> Option<&str> {
        self.weight_map.as_ref().map_or(Some(WEIGHTS_FILE), |map| map.get(tensor).map(String::as_str))
    }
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

/// A merged model may have been saved with its adapter's config, but not with its weights.
fn check_is_no_adapter(folder: &Path, files: &BTreeSet<String>) -> Result<(), Error> {
    let whole = files.contains(WEIGHTS_FILE) || files.contains(WEIGHTS_INDEX);
    if whole && !files.iter().any(|file| file.starts_with("adapter_model.")) {
        return Ok(());
    }
    let adapter: Value = read_json(folder, ADAPTER_CONFIG).unwrap_or_default();
    let base = adapter["base_model_name_or_path"].as_str().map(|base| format!(" {base:?}")).unwrap_or_default();
    let what =
        if whole { "it holds an adapter beside the whole weights" } else { "it is an adapter, not a whole model" };
    Err(Error::Unsupported(format!("{what}: merge it into its base model{base}, and submit only the result")))
}

fn explain_missing(file: &str, files: &BTreeSet<String>) -> Error {
    let has = |ending: &str| files.iter().any(|name| name.ends_with(ending));
    let cause = match file {
        TOKENIZER if has(".model") => {
            "its tokenizer is only a SentencePiece model: save it with transformers, which writes a tokenizer.json"
        }
        config::FILE | WEIGHTS_FILE if has(".gguf") => "its weights are GGUF: submit the safetensors checkpoint",
        WEIGHTS_FILE if has(".safetensors") => return Error::MissingFile(format!("{WEIGHTS_FILE} or {WEIGHTS_INDEX}")),
        WEIGHTS_FILE if [".bin", ".pt", ".pth", ".ckpt", ".pkl"].into_iter().any(has) => {
            "its weights are pickle files, which can run code when read: save them as safetensors"
        }
        _ => return Error::MissingFile(file.to_owned()),
    };
    Error::Unsupported(cause.to_owned())
}
