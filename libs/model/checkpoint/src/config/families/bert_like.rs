//! The encoder of BERT and its relatives, which differ in little but their names.

use super::{ConfigFields, Parsed};
use crate::{
    Activation, Dense, Encoder, EncoderHead, EncoderLayer, EncoderPooling, Error, Mlp, Network, Norm, NormKind,
};

/// What sets one such family apart.
pub struct BertLike {
    /// The config's fields for the hidden size, the MLP's size, the layers, the heads and the activation.
    pub fields: [&'static str; 5],
    pub base: &'static str,
    pub layers: &'static str,
    pub qkv: [&'static str; 3],
    /// The modules of attention's output, its norm, the MLP's two matrices, and the MLP's norm.
    pub modules: [&'static str; 5],
    pub pooler: &'static str,
    pub pooler_activation: Activation,
    pub head: &'static str,
    pub has_token_types: bool,
    /// Whether positions are counted from just after the padding token's id, instead of from 0.
    pub positions_follow_padding: bool,
}

pub fn parse(family: &BertLike, config: ConfigFields<'_>, labels: Option<usize>) -> Result<Parsed, Error> {
    config.only("position_embedding_type", "absolute".to_owned())?;
    config.only("is_decoder", false)?;
    let [hidden_field, wide_field, layers_field, heads_field, activation_field] = family.fields;
    let (hidden, wide) = (config.size(hidden_field, None)?, config.size(wide_field, None)?);
    let activation = config.activation(activation_field, Activation::Gelu)?;
    let epsilon = config.positive("layer_norm_eps", Some(1e-12))?;
    let positions = config.size("max_position_embeddings", Some(512))?;
    let first_position =
        if family.positions_follow_padding { config.get::<u32>("pad_token_id")?.unwrap_or(1) as usize + 1 } else { 0 };
    if first_position >= positions {
        return Err(config.invalid("pad_token_id", " leaves no position below max_position_embeddings"));
    }

    let norm = |module| Norm { module, size: hidden, kind: NormKind::Layer, epsilon };
    let table = |name, rows| Dense::new(format!("{}.embeddings.{name}_embeddings", family.base), rows, hidden);
    let layer = |index| {
        let at = |name| format!("{}.{}.{index}.{name}", family.base, family.layers);
        let dense = |name, rows, columns| Dense::new(at(name), rows, columns).biased(true);
        let [attention_out, after_attention, up, down, after_mlp] = family.modules;
        EncoderLayer {
            before_attention: None,
            qkv: family.qkv.map(|name| dense(name, hidden, hidden)).into(),
            rope: None,
            reach: None,
            attention_out: dense(attention_out, hidden, hidden),
            after_attention: Some(norm(at(after_attention))),
            before_mlp: None,
            mlp: Mlp { gate: None, up: dense(up, wide, hidden), activation, down: dense(down, hidden, wide) },
            after_mlp: Some(norm(at(after_mlp))),
        }
    };
    let segments = config.size("type_vocab_size", Some(2))?;
    let encoder = Encoder {
        embedding: table("word", config.size("vocab_size", None)?),
        positions: Some(table("position", positions).exact()),
        first_position,
        segments: family.has_token_types.then(|| table("token_type", segments).exact()),
        embedding_norm: norm(format!("{}.embeddings.LayerNorm", family.base)),
        heads: config.even_heads(heads_field, hidden_field)?,
        layers: (0..config.layers(layers_field)?).map(layer).collect(),
        norm: None,
        head: Some(Box::new(EncoderHead {
            pooling: EncoderPooling::FirstToken,
            dense: Dense::new(family.pooler, hidden, hidden).biased(true).exact(),
            activation: family.pooler_activation,
            norm: None,
            classifier: Dense::new(family.head, labels.unwrap_or(1), hidden).biased(true).exact(),
        })),
    };
    Ok(Parsed { network: Network::Encoder(encoder), context: positions - first_position })
}
