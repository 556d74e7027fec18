//! The names of a checkpoint's files, and what a list of them says about its kind.

use std::collections::BTreeSet;

pub const CONFIG_FILE: &str = "config.json";
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
pub const ADAPTER_FILES: [&str; 2] = [ADAPTER_CONFIG, ADAPTER_WEIGHTS];
pub const WEIGHTS_FILE: &str = "model.safetensors";
pub const WEIGHTS_INDEX: &str = "model.safetensors.index.json";
/// The field of `config.json` that names the weights' file, where that is not the usual one.
pub const WEIGHTS_FIELD: &str = "transformers_weights";

pub fn has_whole_weights(files: &BTreeSet<String>) -> bool {
    files.contains(WEIGHTS_FILE) || files.contains(WEIGHTS_INDEX)
}

/// Whether these files are an adapter's. A merged model may keep its adapter's config, but not its weights.
pub(crate) fn is_adapter(files: &BTreeSet<String>) -> bool {
    let has_weights = files.iter().any(|file| file.starts_with("adapter_model."));
    has_weights || (files.contains(ADAPTER_CONFIG) && !has_whole_weights(files))
}
