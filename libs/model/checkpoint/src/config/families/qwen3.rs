//! Qwen3: Llama with a norm on each query and key head, and Qwen2's sliding windows.

use super::llama_like::{Biases, LlamaLike};
use super::{ConfigFields, Family, Parsed, qwen2};
use crate::{Error, FeedForward, Mixer};

pub const FAMILY: Family = Family::decoder(&["Qwen3"], parse);

fn parse(config: ConfigFields<'_>, labels: Option<usize>) -> Result<Parsed, Error> {
    let model = LlamaLike::read(config, Some(128))?;
    let (biases, activation, windows) = (Biases::read(config)?, model.activation()?, qwen2::windows(config, &model)?);
    let layer = |(index, window)| {
        let attention = model.normed_attention(index, biases, window);
        model.layer(index, Mixer::Attention(attention), FeedForward::Mlp(model.mlp(index, activation, false)))
    };
    let layers = windows.into_iter().enumerate().map(layer).collect();
    Ok(model.finish(model.decoder(layers, labels)?))
}
