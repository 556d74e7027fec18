//! Checks the tensors that the architecture does not read. Most of them mean that `config.json` does not match the
//! weights.

use crate::{Error, HEAD_MODULE};

const MAX_NAMED: usize = 6;

/// These are safe to ignore: buffers derived from the config, and quantization tensors that only other engines use.
const DERIVED: [&str; 12] = [
    "rotary_emb.inv_freq",
    "rotary_emb.cos_cached",
    "rotary_emb.sin_cached",
    "attn.masked_bias",
    ".attn.bias",
    "position_ids",
    ".weight_shape",
    ".weight_zero_point",
    ".input_scale",
    ".input_zero_point",
    ".k_scale",
    ".v_scale",
];

/// Heads that only training reads: a value head, a draft head, and those that encoders were pretrained with.
const OTHER_HEADS: [&str; 10] = [
    "v_head.",
    "mtp.",
    "cls.",
    "decoder.weight",
    "decoder.bias",
    "vocab_transform.",
    "vocab_layer_norm.",
    "vocab_projector.",
    "roberta.pooler.",
    "pooler.",
];

/// The modules of a multimodal model that only images go through.
const VISION: [&str; 3] = ["visual.", "vision_tower.", "multi_modal_projector."];

/// Refuses any unused tensor that could change what the model computes. Returns a warning for each kind that is left
/// out.
pub(crate) fn check<'a>(names: impl Iterator<Item = &'a str>, is_classifier: bool) -> Result<Vec<String>, Error> {
    // A language model's own head is unused only where it is a copy of the embedding.
    let is_own_head = |name: &str| name.strip_prefix(HEAD_MODULE).is_some_and(|part| is_classifier || part != ".bias");
    let names = names.filter(|name| !DERIVED.iter().any(|ending| name.ends_with(ending)));
    let (vision, names): (Vec<_>, Vec<_>) = names.partition(|name| is_vision(name));
    let (heads, others): (Vec<_>, Vec<_>) = (names.into_iter())
        .filter(|name| is_classifier || !is_own_head(name))
        .partition(|name| is_own_head(name) || OTHER_HEADS.iter().any(|start| name.starts_with(start)));
    if !others.is_empty() {
        return Err(Error::Unused(list(&others)));
    }
    let warnings = [
        (!vision.is_empty()).then(|| "its vision tower is left out: only its text model is served and judged".into()),
        (!heads.is_empty()).then(|| format!("a head that only training reads is left out: {}", list(&heads))),
    ];
    Ok(warnings.into_iter().flatten().collect())
}

pub(crate) fn is_vision(name: &str) -> bool {
    VISION.iter().any(|start| name.strip_prefix("model.").unwrap_or(name).starts_with(start))
}

pub(crate) fn is_masked_lm_head(name: &str) -> bool {
    name.starts_with("head.") || name.starts_with("decoder.")
}

pub(crate) fn list(names: &[&str]) -> String {
    let rest = names.len().saturating_sub(MAX_NAMED);
    names[..names.len() - rest].join(", ") + &if rest > 0 { format!(" and {rest} more") } else { String::new() }
}
