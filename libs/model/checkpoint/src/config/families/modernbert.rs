//! ModernBERT: a pre-norm encoder with rotary positions, in which most layers see only a token's neighbours.

use super::{ConfigFields, Family, Parsed};
use crate::config::{MASKED_LM, rope};
use crate::{
    Activation, Dense, Encoder, EncoderHead, EncoderLayer, EncoderPooling, Error, Mlp, Network, Norm, NormKind,
};

pub const FAMILY: Family = Family { language_model_suffix: Some(MASKED_LM), ..Family::encoder(&["ModernBert"], parse) };

const FULL: &str = "full_attention";
const SLIDING: &str = "sliding_attention";

fn parse(config: ConfigFields<'_>, labels: Option<usize>) -> Result<Parsed, Error> {
    config.only("is_causal", false)?;
    let (hidden, wide) = (config.size("hidden_size", None)?, config.size("intermediate_size", None)?);
    let heads = config.even_heads("num_attention_heads", "hidden_size")?;
    config.only("head_dim", heads.size)?;
    let activation = config.activation("hidden_activation", Activation::Gelu)?;
    let (attention_bias, mlp_bias) = (config.flag("attention_bias", false)?, config.flag("mlp_bias", false)?);
    let kind = if config.flag("norm_bias", false)? { NormKind::Layer } else { NormKind::LayerWithoutBias };
    let epsilon = config.positive("norm_eps", Some(1e-5))?;
    // `local_attention` counts both sides of a token, and `sliding_window` one.
    let reach =
        config.get("sliding_window")?.map_or_else(|| config.size("local_attention", Some(128)).map(|it| it / 2), Ok)?;

    if config.child("rope_scaling")?.is_some() {
        return Err(config.invalid("rope_scaling", " is not supported: give rope_parameters for each kind of layer"));
    }
    let context = config.size("max_position_embeddings", Some(8192))?;
    let rope_of = |kind, field, theta| rope::of_layer_kind(config, kind, field, theta, heads.size, context);
    let (global, _) = rope_of(FULL, "global_rope_theta", 160_000.0)?;
    // In `transformers` 4, a null here gives the local layers the global RoPE.
    let local = config.unless_null("local_rope_theta", |_| rope_of(SLIDING, "local_rope_theta", 10_000.0))?;
    let local = local.map_or_else(|| global.clone(), |(rope, _)| rope);

    let norm = |module: String| Norm { module, size: hidden, kind, epsilon };
    let layer = |(index, is_local): (usize, bool)| {
        let at = |name| format!("model.layers.{index}.{name}");
        let dense = |name, rows, columns, bias| Dense::new(at(name), rows, columns).biased(bias);
        EncoderLayer {
            // The embedding's norm comes just before the first layer.
            before_attention: (index > 0).then(|| norm(at("attn_norm"))),
            qkv: vec![dense("attn.Wqkv", 3 * hidden, hidden, attention_bias)],
            rope: Some(if is_local { local.clone() } else { global.clone() }),
            reach: is_local.then_some(reach),
            attention_out: dense("attn.Wo", hidden, hidden, attention_bias),
            after_attention: None,
            before_mlp: Some(norm(at("mlp_norm"))),
            mlp: Mlp {
                gate: None,
                up: dense("mlp.Wi", 2 * wide, hidden, mlp_bias),
                activation,
                down: dense("mlp.Wo", hidden, wide, mlp_bias),
            },
            after_mlp: None,
        }
    };
    let head = |labels| {
        Ok::<_, Error>(EncoderHead {
            pooling: pooling(config)?,
            dense: Dense::new("head.dense", hidden, hidden).biased(config.flag("classifier_bias", false)?).exact(),
            activation: config.activation("classifier_activation", Activation::Gelu)?,
            norm: Some(norm("head.norm".into())),
            classifier: Dense::new("classifier", labels, hidden).biased(true).exact(),
        })
    };
    let encoder = Encoder {
        embedding: Dense::new("model.embeddings.tok_embeddings", config.size("vocab_size", None)?, hidden),
        positions: None,
        first_position: 0,
        segments: None,
        embedding_norm: norm("model.embeddings.norm".into()),
        heads,
        layers: local_layers(config)?.into_iter().enumerate().map(layer).collect(),
        norm: Some(norm("model.final_norm".into())),
        head: labels.map(head).transpose()?.map(Box::new),
    };
    Ok(Parsed { network: Network::Encoder(encoder), context })
}

/// Whether each layer's attention is local.
fn local_layers(config: ConfigFields<'_>) -> Result<Vec<bool>, Error> {
    let depth = config.layers("num_hidden_layers")?;
    let Some(kinds) = config.get::<Vec<String>>("layer_types")? else {
        let period = config.size("global_attn_every_n_layers", Some(3))?;
        return Ok((0..depth).map(|index| !index.is_multiple_of(period)).collect());
    };
    if kinds.len() != depth {
        return Err(config.invalid("layer_types", format_args!(" has {} entries for {depth} layers", kinds.len())));
    }
    let is_local = |kind: &String| match kind.as_str() {
        FULL => Ok(false),
        SLIDING => Ok(true),
        other => Err(config.unsupported("layer_types", other, format_args!("{FULL} or {SLIDING}"))),
    };
    kinds.iter().map(is_local).collect()
}

fn pooling(config: ConfigFields<'_>) -> Result<EncoderPooling, Error> {
    match config.get::<String>("classifier_pooling")?.as_deref() {
        None | Some("cls") => Ok(EncoderPooling::FirstToken),
        Some("mean") => Ok(EncoderPooling::Mean),
        Some(other) => Err(config.unsupported("classifier_pooling", other, "cls or mean")),
    }
}
