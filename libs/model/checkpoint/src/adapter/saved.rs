//! An adapter's tensors, sorted by what they are for.
//!
//! `peft` strips the adapter's name and its own wrappers from tensor names when it saves. Trainers that write the file
//! themselves leave some in, so `lm_head.weight` and `lm_head.modules_to_save.default.weight` mean the same tensor.

use std::collections::BTreeMap;

use super::config::AdapterConfig;
use crate::Location;
use crate::tensors::{Tensors, name_in_training};

const DEFAULT_ADAPTER: &str = "default";
const TRAINED_COPY: &str = "modules_to_save";
pub(super) const BASE_LAYER: &str = "base_layer";
const WRAPPED_LAYERS: [&str; 2] = [BASE_LAYER, "original_module"];
const TOKEN_WRAPPER: &str = "token_adapter";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum AdapterPart {
    A,
    B,
    EmbeddingA,
    EmbeddingB,
    Magnitude,
    TokenRows,
}

const PARTS: [(&str, AdapterPart); 6] = [
    ("lora_A", AdapterPart::A),
    ("lora_B", AdapterPart::B),
    ("lora_embedding_A", AdapterPart::EmbeddingA),
    ("lora_embedding_B", AdapterPart::EmbeddingB),
    ("lora_magnitude_vector", AdapterPart::Magnitude),
    ("trainable_tokens_delta", AdapterPart::TokenRows),
];

#[derive(Default)]
pub(super) struct Saved {
    /// The base's own tensors as training left them, such as a resized embedding. Tied weights share these.
    pub base: Tensors,
    /// Modules that were trained in full as separate copies. A tied weight does not follow these.
    pub copies: Tensors,
    /// The LoRA tensors of each module.
    pub updates: BTreeMap<String, BTreeMap<AdapterPart, Location>>,
    /// The names of duplicates: tensors that play the same part in a module as another does.
    pub repeated: Vec<String>,
}

/// The module that a LoRA tensor belongs to, by the name that the config's patterns were matched against.
pub(super) fn module_in_training(tensor: &Location) -> String {
    let name = name_in_training(&tensor.name);
    let words = name.split('.').take_while(|word| PARTS.iter().all(|part| part.0 != *word));
    Vec::from_iter(words.filter(|word| *word != BASE_LAYER)).join(".")
}

impl Saved {
    pub fn sort(tensors: Tensors, config: &AdapterConfig) -> Self {
        let mut saved = Self::default();
        for (name, location) in tensors.0 {
            let words: Vec<_> =
                name.split('.').filter(|word| ![DEFAULT_ADAPTER, TOKEN_WRAPPER].contains(word)).collect();
            let part_at = |(at, word): (usize, &&str)| Some((at, PARTS.iter().find(|part| part.0 == *word)?.1));
            if let Some((at, part)) = words.iter().enumerate().find_map(part_at) {
                let earlier = saved.updates.entry(words[..at].join(".")).or_default().insert(part, location);
                saved.repeated.extend(earlier.map(|earlier| earlier.name));
                continue;
            }
            let is_wrapped = words.iter().any(|word| WRAPPED_LAYERS.contains(word));
            let is_copy = words.contains(&TRAINED_COPY) || (!is_wrapped && config.is_saved_whole(&name));
            let plain = words.iter().filter(|word| **word != TRAINED_COPY && !WRAPPED_LAYERS.contains(word));
            let group = if is_copy { &mut saved.copies } else { &mut saved.base };
            // The names come in order, so `….modules_to_save.weight` precedes `….weight`, which may be the original.
            group.0.entry(Vec::from_iter(plain.copied()).join(".")).or_insert(location);
        }
        saved
    }
}
