//! Mixtral: Mistral with a mixture of experts in every layer.

use super::experts::{ExpertNames, Experts};
use super::llama_like::{Biases, LlamaLike};
use super::{ConfigFields, Family, Parsed};
use crate::{Error, FeedForward, Mixer};

pub const FAMILY: Family = Family {
    defaults: r#"{"rope_theta": 1e6, "rms_norm_eps": 1e-5, "max_position_embeddings": 131072, "sliding_window": null,
        "num_key_value_heads": 8, "num_experts": 8, "num_experts_per_tok": 2}"#,
    ..Family::decoder(&["Mixtral"], parse)
};

const NAMES: ExpertNames = ExpertNames { block: "block_sparse_moe", router: "gate", matrices: ["w1", "w3", "w2"] };

fn parse(config: ConfigFields<'_>, labels: Option<usize>) -> Result<Parsed, Error> {
    let model = LlamaLike::read(config, None)?;
    let experts = Experts::read(&model, NAMES, model.intermediate, true)?;
    let layer = |(index, window)| {
        let attention = model.attention(index, Biases::default(), window);
        model.layer(index, Mixer::Attention(attention), FeedForward::Experts(experts.of_layer(index)))
    };
    let layers = model.windows(|_| Ok(true))?.into_iter().enumerate().map(layer).collect();
    Ok(model.finish(model.decoder(layers, labels)?))
}
