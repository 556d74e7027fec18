//! GPT-2: learned positions, layer norms, and matrices that are stored transposed.

use super::{ConfigFields, Family, Parsed, decoder_head};
use crate::{
    Activation, AttentionParams, Decoder, DecoderLayer, Dense, Error, FeedForward, Mixer, Mlp, Network, Norm, NormKind,
    SelfAttention,
};

pub const FAMILY: Family = Family { language_model_suffix: Some("LMHeadModel"), ..Family::decoder(&["GPT2"], parse) };

fn parse(config: ConfigFields<'_>, labels: Option<usize>) -> Result<Parsed, Error> {
    config.only("add_cross_attention", false)?;
    let (hidden, heads) = (config.size("n_embd", None)?, config.even_heads("n_head", "n_embd")?);
    let (wide, context) = (config.size("n_inner", Some(4 * hidden))?, config.size("n_positions", Some(1024))?);
    let activation = config.activation("activation_function", Activation::GeluTanh)?;
    let epsilon = config.positive("layer_norm_epsilon", Some(1e-5))?;
    let scale = if config.flag("scale_attn_weights", true)? { AttentionParams::plain(heads).scale } else { 1.0 };
    let scale_by_depth = config.flag("scale_attn_by_inverse_layer_idx", false)?;

    let norm = |module| Norm { module, size: hidden, kind: NormKind::Layer, epsilon };
    let layer = |index: usize| {
        let at = |name| format!("transformer.h.{index}.{name}");
        let dense =
            |name, rows, columns| Dense { transposed: true, ..Dense::new(at(name), rows, columns).biased(true) };
        let scale = if scale_by_depth { scale / (index + 1) as f32 } else { scale };
        DecoderLayer {
            before_mixer: norm(at("ln_1")),
            mixer: Mixer::Attention(SelfAttention {
                heads,
                qkv: vec![dense("attn.c_attn", 3 * hidden, hidden)],
                output_gate: false,
                head_norms: None,
                rope: None,
                params: AttentionParams { scale, ..AttentionParams::plain(heads) },
                out: dense("attn.c_proj", hidden, hidden),
            }),
            after_mixer: None,
            before_feed_forward: norm(at("ln_2")),
            feed_forward: FeedForward::Mlp(Mlp {
                gate: None,
                up: dense("mlp.c_fc", wide, hidden),
                activation,
                down: dense("mlp.c_proj", hidden, wide),
            }),
            after_feed_forward: None,
        }
    };
    let embedding = Dense::new("transformer.wte", config.size("vocab_size", None)?, hidden);
    let head = decoder_head(&embedding, labels, config.flag("tie_word_embeddings", true)?);
    // A tied embedding stays in floats. As the head it meets a few huge activations, so in int8 it alone would lose
    // 40 times as much as all the layers.
    let embedding = if head.is_none() { embedding.exact() } else { embedding };
    let decoder = Decoder {
        embedding_scale: 1.0,
        position_embedding: Some(Dense::new("transformer.wpe", context, hidden).exact()),
        layers: (0..config.layers("n_layer")?).map(layer).collect(),
        norm: norm("transformer.ln_f".into()),
        head,
        logit_scale: 1.0,
        head_activation: None,
        embedding,
    };
    Ok(Parsed { network: Network::Decoder(decoder), context })
}
