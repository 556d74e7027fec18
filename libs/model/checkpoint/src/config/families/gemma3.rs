//! Gemma 3: Gemma 2 with norms on its heads in place of the caps, and five local layers to each global one. The two
//! kinds of layer have different RoPEs.

use super::llama_like::{Biases, LlamaLike};
use super::{ConfigFields, Family, Parsed, gemma2};
use crate::config::rope;
use crate::{Error, SelfAttention};

/// The published multimodal configs state only the fields that differ from these.
pub const FAMILY: Family = Family {
    defaults: r#"{"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 131072,
        "sliding_window": 4096, "final_logit_softcapping": null}"#,
    ..Family::decoder(&["Gemma3"], parse)
};

fn parse(config: ConfigFields<'_>, labels: Option<usize>) -> Result<Parsed, Error> {
    // `transformers` reads this field and then ignores it, whereas other engines apply it.
    if let Some(cap) = config.get::<f32>("attn_logit_softcapping")? {
        return Err(config.unsupported("attn_logit_softcapping", cap, "null"));
    }
    let global =
        |config, size, context| rope::of_layer_kind(config, "full_attention", "rope_theta", 1e6, size, context);
    let model = gemma2::as_gemma(LlamaLike::with_rope(config, Some(256), global)?)?;
    let context = config.size("max_position_embeddings", None)?;
    let (local, _) =
        rope::of_layer_kind(config, "sliding_attention", "rope_local_base_freq", 1e4, model.heads.size, context)?;

    // The window also tells which RoPE a layer has, so it must not be null.
    config.size("sliding_window", None)?;
    let (biases, period) = (Biases::read(config)?, config.size("sliding_window_pattern", Some(6))?);
    let attention = |(index, window): (usize, Option<usize>)| SelfAttention {
        rope: Some(if window.is_some() { &local } else { &model.rope }.clone()),
        ..model.normed_attention(index, biases, window)
    };
    let windows = model.windows(|index| Ok(!(index + 1).is_multiple_of(period)))?;
    gemma2::assemble(&model, labels, windows.into_iter().enumerate().map(attention))
}
