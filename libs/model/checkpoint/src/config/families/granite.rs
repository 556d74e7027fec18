//! Granite, dense and with experts: Llama with factors on its embedding, scores, residual updates and logits.

use super::experts::{ExpertNames, Experts};
use super::llama_like::{Biases, LlamaLike, MLP_MATRICES, module};
use super::{ConfigFields, Family, Parsed};
use crate::{Decoder, Dense, Error, FeedForward, Mixer, MixtureOfExperts, Mlp, SharedExpert};

pub const FAMILY: Family = Family::decoder(&["Granite"], dense);
pub const WITH_EXPERTS: Family = Family {
    defaults: r#"{"num_experts": 8, "num_experts_per_tok": 2}"#,
    ..Family::decoder(&["GraniteMoe"], |config, labels| with_experts(config, labels, 0))
};
pub const WITH_SHARED_EXPERT: Family = Family {
    class_prefixes: &["GraniteMoeShared"],
    parse: |config, labels| with_experts(config, labels, config.get(SHARED_WIDTH)?.unwrap_or(0)),
    ..WITH_EXPERTS
};

const NAMES: ExpertNames = ExpertNames { block: "block_sparse_moe", router: "router.layer", matrices: MLP_MATRICES };
const SHARED_WIDTH: &str = "shared_intermediate_size";

fn dense(config: ConfigFields<'_>, labels: Option<usize>) -> Result<Parsed, Error> {
    let model = read(config)?;
    let (activation, bias) = (model.activation()?, config.flag("mlp_bias", false)?);
    assemble(&model, labels, |index| FeedForward::Mlp(model.mlp(index, activation, bias)))
}

fn with_experts(config: ConfigFields<'_>, labels: Option<usize>, shared_width: usize) -> Result<Parsed, Error> {
    let model = read(config)?;
    let (experts, activation) = (Experts::read(&model, NAMES, model.intermediate, true)?, model.activation()?);
    let shared_width = (shared_width > 0).then(|| config.size(SHARED_WIDTH, None)).transpose()?;
    assemble(&model, labels, |index| {
        let shared = shared_width.map(|width| {
            let up = Dense::new(module(index, "shared_mlp.input_linear"), 2 * width, model.hidden);
            let down = Dense::new(module(index, "shared_mlp.output_linear"), model.hidden, width);
            SharedExpert { mlp: Mlp { gate: None, up, activation, down }, gate: None }
        });
        FeedForward::Experts(MixtureOfExperts { shared, ..experts.of_layer(index) })
    })
}

/// Only RMS norms read the residual stream, and they ignore its scale. So instead of multiplying every update by
/// `residual_multiplier`, the embedding is divided by it, and the norms' epsilon by its square.
fn read(config: ConfigFields<'_>) -> Result<LlamaLike<'_>, Error> {
    let mut model = LlamaLike::read(config, None)?;
    model.epsilon /= factor(config, "residual_multiplier")?.powi(2);
    Ok(model)
}

fn assemble(
    model: &LlamaLike<'_>,
    labels: Option<usize>,
    feed_forward: impl Fn(usize) -> FeedForward,
) -> Result<Parsed, Error> {
    let config = model.config;
    let (biases, scale) = (Biases::read(config)?, factor(config, "attention_multiplier")?);
    let layer = |index| {
        let mut attention = model.attention(index, biases, None);
        attention.params.scale = scale;
        model.layer(index, Mixer::Attention(attention), feed_forward(index))
    };
    Ok(model.finish(Decoder {
        embedding_scale: factor(config, "embedding_multiplier")? / factor(config, "residual_multiplier")?,
        logit_scale: if labels.is_some() { 1.0 } else { 1.0 / factor(config, "logits_scaling")? },
        ..model.decoder((0..model.depth()?).map(layer).collect(), labels)?
    }))
}

fn factor(config: ConfigFields<'_>, field: &str) -> Result<f32, Error> {
    config.positive(field, Some(1.0))
}
