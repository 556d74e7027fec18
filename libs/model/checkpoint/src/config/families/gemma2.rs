//! Gemma 2: Llama with a norm after each part too, soft caps on scores and logits, and a window in alternate layers.

use super::llama_like::{Biases, LlamaLike};
use super::{ConfigFields, Family, Parsed};
use crate::{Activation, Decoder, DecoderLayer, Error, FeedForward, Mixer, NormKind, SelfAttention};

pub const FAMILY: Family = Family::decoder(&["Gemma2"], parse);

fn parse(config: ConfigFields<'_>, labels: Option<usize>) -> Result<Parsed, Error> {
    let model = as_gemma(LlamaLike::read(config, Some(256))?)?;
    let biases = Biases::read(config)?;
    let cap = config.unless_null("attn_logit_softcapping", |field| config.positive(field, Some(50.0)))?;
    let attention = |(index, window)| {
        let mut attention = model.attention(index, biases, window);
        attention.params.cap = cap;
        attention
    };
    let windows = model.windows(|index| Ok(index.is_multiple_of(2)))?;
    assemble(&model, labels, windows.into_iter().enumerate().map(attention))
}

pub fn as_gemma(mut model: LlamaLike<'_>) -> Result<LlamaLike<'_>, Error> {
    model.config.only("use_bidirectional_attention", false)?;
    (model.norm_kind, model.tied_by_default) = (NormKind::RmsFromOne, true);
    Ok(model)
}

/// Builds the decoder around each layer's attention.
pub fn assemble(
    model: &LlamaLike<'_>,
    labels: Option<usize>,
    attentions: impl Iterator<Item = SelfAttention>,
) -> Result<Parsed, Error> {
    let config = model.config;
    let scale = 1.0 / config.positive("query_pre_attn_scalar", Some(256.0))?.sqrt();
    let logit_cap = config.unless_null("final_logit_softcapping", |field| config.positive(field, Some(30.0)))?;
    let activation = config.activation("hidden_activation", Activation::GeluTanh)?;
    let layer = |(index, mut attention): (usize, SelfAttention)| {
        let norm = |name| model.norm(index, name, model.hidden);
        attention.params.scale = scale;
        DecoderLayer {
            before_mixer: norm("input_layernorm"),
            mixer: Mixer::Attention(attention),
            after_mixer: Some(norm("post_attention_layernorm")),
            before_feed_forward: norm("pre_feedforward_layernorm"),
            feed_forward: FeedForward::Mlp(model.mlp(index, activation, false)),
            after_feed_forward: Some(norm("post_feedforward_layernorm")),
        }
    };
    Ok(model.finish(Decoder {
        embedding_scale: (model.hidden as f32).sqrt(),
        head_activation: logit_cap.filter(|_| labels.is_none()).map(Activation::SoftCap),
        ..model.decoder(attentions.enumerate().map(layer).collect(), labels)?
    }))
}
