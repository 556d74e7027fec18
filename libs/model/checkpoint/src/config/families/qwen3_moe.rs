//! Qwen3-MoE: Qwen3 with a mixture of experts in some or all of its layers.

use super::experts::{ExpertNames, Experts};
use super::llama_like::{Biases, LlamaLike, MLP_MATRICES};
use super::{ConfigFields, Family, Parsed};
use crate::{Error, FeedForward, Mixer};

pub const FAMILY: Family = Family {
    defaults: r#"{"max_position_embeddings": 32768, "num_key_value_heads": 4, "num_experts": 128,
        "num_experts_per_tok": 8}"#,
    ..Family::decoder(&["Qwen3Moe"], parse)
};

pub const NAMES: ExpertNames = ExpertNames { block: "mlp", router: "gate", matrices: MLP_MATRICES };

fn parse(config: ConfigFields<'_>, labels: Option<usize>) -> Result<Parsed, Error> {
    let model = LlamaLike::read(config, None)?;
    let (biases, activation) = (Biases::read(config)?, model.activation()?);
    let width = config.size("moe_intermediate_size", Some(768))?;
    let experts = Experts::read(&model, NAMES, width, config.flag("norm_topk_prob", false)?)?;
    let period = config.size("decoder_sparse_step", Some(1))?;
    let dense_layers: Vec<usize> = config.get("mlp_only_layers")?.unwrap_or_default();
    let layer = |(index, window): (usize, _)| {
        let feed_forward = match (index + 1).is_multiple_of(period) && !dense_layers.contains(&index) {
            true => FeedForward::Experts(experts.of_layer(index)),
            false => FeedForward::Mlp(model.mlp(index, activation, false)),
        };
        model.layer(index, Mixer::Attention(model.normed_attention(index, biases, window)), feed_forward)
    };
    let layers = model.windows(|_| config.flag("use_sliding_window", false))?.into_iter().enumerate().map(layer);
    Ok(model.finish(model.decoder(layers.collect(), labels)?))
}
