//! SmolLM3: Llama with no positions in every fourth layer (NoPE).

use super::llama_like::{Biases, LlamaLike};
use super::{ConfigFields, Family, Parsed};
use crate::{Error, FeedForward, Mixer};

pub const FAMILY: Family = Family {
    defaults: r#"{"rope_theta": 2e6, "max_position_embeddings": 32768, "num_key_value_heads": 4, "sliding_window": null,
        "tie_word_embeddings": true}"#,
    ..Family::decoder(&["SmolLM3"], parse)
};

fn parse(config: ConfigFields<'_>, labels: Option<usize>) -> Result<Parsed, Error> {
    let model = LlamaLike::read(config, None)?;
    let (biases, mlp_bias, activation) = (Biases::read(config)?, config.flag("mlp_bias", false)?, model.activation()?);
    // Despite its name, this list has a 1 for each layer that has RoPE.
    let (stated, period) =
        (model.for_each_layer::<u8>("no_rope_layers")?, config.size("no_rope_layer_interval", Some(4))?);
    let has_rope = |index: usize| stated.as_ref().map_or(!(index + 1).is_multiple_of(period), |list| list[index] != 0);
    let layer = |(index, window)| {
        let mut attention = model.attention(index, biases, window);
        attention.rope = attention.rope.filter(|_| has_rope(index));
        model.layer(index, Mixer::Attention(attention), FeedForward::Mlp(model.mlp(index, activation, mlp_bias)))
    };
    let windows = model.windows(|index| Ok(config.flag("use_sliding_window", false)? && !has_rope(index)))?;
    Ok(model.finish(model.decoder(windows.into_iter().enumerate().map(layer).collect(), labels)?))
}
