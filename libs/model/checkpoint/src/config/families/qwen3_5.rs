//! Qwen3.5, dense and with experts: three Gated DeltaNet layers to each layer of gated attention.
//!
//! Its RoPE has a section for each axis of an image. For text all the axes have the same position, so it is a plain one.

use super::experts::Experts;
use super::llama_like::{Biases, LlamaLike, MLP_MATRICES, module};
use super::{ConfigFields, Family, Parsed, qwen3_moe};
use crate::config::rope;
use crate::{
    Activation, DeltaNet, DeltaNetShape, Dense, Error, FeedForward, Mixer, MixtureOfExperts, Norm, NormKind,
    SharedExpert,
};

pub const FAMILY: Family = Family {
    defaults: r#"{"partial_rotary_factor": 0.25, "max_position_embeddings": 32768, "num_key_value_heads": 4}"#,
    ..Family::decoder(&["Qwen3_5"], dense)
};

pub const WITH_EXPERTS: Family = Family {
    defaults: r#"{"partial_rotary_factor": 0.25, "max_position_embeddings": 32768, "num_key_value_heads": 2,
        "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}"#,
    ..Family::decoder(&["Qwen3_5Moe"], with_experts)
};

const MAX_HEADS: usize = 1024;
const MAX_HEAD_SIZE: usize = 256;
const MAX_TAPS: usize = 8;

fn dense(config: ConfigFields<'_>, labels: Option<usize>) -> Result<Parsed, Error> {
    let model = read(config)?;
    assemble(&model, labels, |index| FeedForward::Mlp(model.mlp(index, Activation::Silu, false)))
}

fn with_experts(config: ConfigFields<'_>, labels: Option<usize>) -> Result<Parsed, Error> {
    let model = read(config)?;
    let experts = Experts::read(&model, qwen3_moe::NAMES, config.size("moe_intermediate_size", None)?, true)?;
    let shared_width = config.size("shared_expert_intermediate_size", Some(512))?;
    assemble(&model, labels, |index| {
        let parent = module(index, "mlp.shared_expert");
        let shared = SharedExpert {
            mlp: model.gated_mlp(&parent, MLP_MATRICES, shared_width, Activation::Silu, false),
            gate: Some(Dense::new(format!("{parent}_gate"), 1, model.hidden).exact()),
        };
        FeedForward::Experts(MixtureOfExperts { shared: Some(shared), ..experts.of_layer(index) })
    })
}

fn read(config: ConfigFields<'_>) -> Result<LlamaLike<'_>, Error> {
    config.only("hidden_act", "silu".to_owned())?;
    config.only("attn_output_gate", true)?;
    let mut model = LlamaLike::with_rope(config, Some(256), rope::partial)?;
    model.norm_kind = NormKind::RmsFromOne;
    Ok(model)
}

fn assemble(
    model: &LlamaLike<'_>,
    labels: Option<usize>,
    feed_forward: impl Fn(usize) -> FeedForward,
) -> Result<Parsed, Error> {
    let (shape, biases) = (delta_net_shape(model.config)?, Biases::read(model.config)?);
    let period = model.config.size("full_attention_interval", Some(4))?;
    let linear = model.layers_of_type("linear_attention", |index| Ok(!(index + 1).is_multiple_of(period)))?;
    let layer = |(index, is_linear)| {
        let mixer = if is_linear { delta_net(model, index, shape) } else { gated_attention(model, index, biases) };
        model.layer(index, mixer, feed_forward(index))
    };
    Ok(model.finish(model.decoder(linear.into_iter().enumerate().map(layer).collect(), labels)?))
}

fn gated_attention(model: &LlamaLike<'_>, layer: usize, biases: Biases) -> Mixer {
    let mut attention = model.normed_attention(layer, biases, None);
    attention.output_gate = true;
    attention.qkv[0].rows *= 2;
    Mixer::Attention(attention)
}

fn delta_net_shape(config: ConfigFields<'_>) -> Result<DeltaNetShape, Error> {
    let size = |field, default, most| config.count(field, Some(default), most);
    let shape = DeltaNetShape {
        key_heads: size("linear_num_key_heads", 16, MAX_HEADS)?,
        value_heads: size("linear_num_value_heads", 32, MAX_HEADS)?,
        key_size: size("linear_key_head_dim", 128, MAX_HEAD_SIZE)?,
        value_size: size("linear_value_head_dim", 128, MAX_HEAD_SIZE)?,
        taps: size("linear_conv_kernel_dim", 4, MAX_TAPS)?,
    };
    config.multiple("linear_num_value_heads", shape.value_heads, shape.key_heads).map(|()| shape)
}

fn delta_net(model: &LlamaLike<'_>, layer: usize, shape: DeltaNetShape) -> Mixer {
    let at = |name: &str| module(layer, &format!("linear_attn.{name}"));
    let projection = |name, rows| Dense::new(at(name), rows, model.hidden);
    Mixer::DeltaNet(DeltaNet {
        shape,
        projections: [projection("in_proj_qkv", shape.channels()), projection("in_proj_z", shape.value_width())],
        // An error in a decay compounds over every later token, and these matrices are tiny.
        rates: ["in_proj_b", "in_proj_a"].map(|name| projection(name, shape.value_heads).exact()),
        convolution: at("conv1d.weight"),
        log_decay: at("A_log"),
        decay_bias: at("dt_bias"),
        norm: Norm { module: at("norm"), size: shape.value_size, kind: NormKind::Rms, epsilon: model.epsilon },
        out: Dense::new(at("out_proj"), model.hidden, shape.value_width()),
    })
}
