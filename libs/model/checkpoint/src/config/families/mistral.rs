//! Mistral: Llama with a sliding window and no biases. Ministral has the window in only some layers.

use super::llama_like::{Biases, LlamaLike};
use super::{ConfigFields, Family, Parsed};
use crate::{Error, FeedForward, Mixer};

/// `transformers` accepts either `model_type` for either class.
pub const FAMILY: Family =
    Family { model_type_aliases: &["mistral", "ministral"], ..Family::decoder(&["Mistral", "Ministral"], parse) };

fn parse(config: ConfigFields<'_>, labels: Option<usize>) -> Result<Parsed, Error> {
    assemble(&LlamaLike::read(config, None)?, labels)
}

pub fn assemble(model: &LlamaLike<'_>, labels: Option<usize>) -> Result<Parsed, Error> {
    let (activation, windows) = (model.activation()?, model.windows(|_| Ok(true))?);
    let layer = |(index, window)| {
        let attention = model.attention(index, Biases::default(), window);
        model.layer(index, Mixer::Attention(attention), FeedForward::Mlp(model.mlp(index, activation, false)))
    };
    let layers = windows.into_iter().enumerate().map(layer).collect();
    Ok(model.finish(model.decoder(layers, labels)?))
}
