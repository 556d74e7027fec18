//! A checkpoint's tensors by name, with the wrappers that trainers add stripped from the names.

use std::collections::BTreeMap;

use crate::{Error, Header, Location, fused_experts};

/// `torch.compile`, FSDP and activation checkpointing put these anywhere in a name.
const WRAPPERS: [&str; 3] = ["_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"];
/// Data parallelism, PEFT and TRL put these at the start of a name.
const PREFIXES: [&str; 3] = ["module.", "base_model.model.", "pretrained_model."];
/// A model that was saved without its head lacks these prefixes.
const BASE_MODELS: [&str; 5] = ["model.", "transformer.", "bert.", "distilbert.", "roberta."];
/// Where a multimodal checkpoint keeps its text model, and what a checkpoint of that model alone has there.
const TEXT_MODELS: [(&str, &str); 4] = [
    ("model.language_model.", "model."),
    ("language_model.model.", "model."),
    ("language_model.lm_head.", "lm_head."),
    ("language_model.", "model."),
];
/// The names of Mixtral's files, and those that `transformers` gives the same modules in memory.
const MIXTRAL: [(&str, &str); 4] =
    [(".block_sparse_moe.", ".mlp."), (".w1", ".gate_proj"), (".w3", ".up_proj"), (".w2", ".down_proj")];

#[derive(Clone, Debug, Default)]
pub(crate) struct Tensors(pub BTreeMap<String, Location>);

impl Tensors {
    /// If the index lists a tensor, only the shard that it names counts, even if others have a tensor of that name.
    pub fn of(headers: &[Header], index: Option<&BTreeMap<String, String>>) -> Result<Self, Error> {
        let mut tensors = BTreeMap::new();
        for location in headers.iter().flat_map(Header::locations) {
            if index.and_then(|index| index.get(&location.name)).is_some_and(|shard| *shard != location.file) {
                continue;
            }
            let (name, key) = (location.name.clone(), unwrapped(&location.name));
            for (key, location) in fused_experts::split(&key, &location).unwrap_or_else(|| vec![(key, location)]) {
                if let Some(other) = tensors.insert(key, location) {
                    let problem = format!("is stored twice, under this name and as {}", other.name);
                    return Err(Error::tensor(&name, problem));
                }
            }
        }
        Ok(Self(tensors))
    }

    pub fn find(&self, name: &str) -> Option<&Location> {
        spellings(name).find_map(|name| self.0.get(&name))
    }
}

/// The name that a tensor or a module has in a checkpoint of the text model alone.
pub(crate) fn unwrapped(name: &str) -> String {
    let name = name_in_training(name);
    let of_text_model = TEXT_MODELS.iter().find_map(|(from, to)| Some(format!("{to}{}", name.strip_prefix(from)?)));
    of_text_model.unwrap_or(name)
}

/// The name that a tensor had in the model that was trained, which may be a multimodal one.
pub(crate) fn name_in_training(name: &str) -> String {
    let name = Vec::from_iter(name.split('.').filter(|part| !WRAPPERS.contains(part))).join(".");
    let mut rest = name.as_str();
    while let Some(inner) = PREFIXES.iter().find_map(|prefix| rest.strip_prefix(prefix)) {
        rest = inner;
    }
    rest.to_owned()
}

/// The names that a tensor or a module may have in a file, the usual one first. Early BERT checkpoints spell a norm's
/// parameters as TensorFlow did.
pub(crate) fn spellings(name: &str) -> impl Iterator<Item = String> {
    let bare = BASE_MODELS.iter().find_map(|prefix| name.strip_prefix(prefix));
    [Some(name), bare].into_iter().flatten().flat_map(|name| {
        let renamed = |from, to: &str| name.strip_suffix(from).map(|start| format!("{start}{to}"));
        let older = [renamed("LayerNorm.weight", "LayerNorm.gamma"), renamed("LayerNorm.bias", "LayerNorm.beta")];
        [name.to_owned()].into_iter().chain(older.into_iter().flatten()).chain(name_in_memory(name))
    })
}

/// `transformers` renames the modules of some mixtures of experts as it loads them, and trainers may save those names.
fn name_in_memory(name: &str) -> Option<String> {
    if name.contains(".router.layer") {
        return Some(name.replace(".router.layer", ".router"));
    }
    name.contains(MIXTRAL[0].0).then(|| MIXTRAL.iter().fold(name.to_owned(), |name, (from, to)| name.replace(from, to)))
}
