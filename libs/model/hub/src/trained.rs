//! Reward models that a platform has trained. Only its quantizer stores their heads, so a name alone cannot be resolved.

const PREFIX: &str = "trained:";

pub const DEFAULT_BACKBONE: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// Whether `model` is in the form of such a model's name.
pub fn is_trained(model: &str) -> bool {
    model.starts_with(PREFIX)
}

/// The name follows from the head's file, so the model behind it never changes.
pub fn trained_name(head: &[u8]) -> String {
    format!("{PREFIX}{:.12}", blake3::hash(head).to_hex().as_str())
}
