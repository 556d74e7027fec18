//! Ministral 3: Mistral whose queries grow beyond the context that it was first trained on.

use super::llama_like::LlamaLike;
use super::{ConfigFields, Family, Parsed, mistral};
use crate::config::rope;
use crate::{Error, QueryGrowth};

pub const FAMILY: Family = Family {
    defaults: r#"{"rms_norm_eps": 1e-5, "max_position_embeddings": 262144, "num_key_value_heads": 8,
        "sliding_window": null}"#,
    ..Family::decoder(&["Ministral3"], parse)
};

fn parse(config: ConfigFields<'_>, labels: Option<usize>) -> Result<Parsed, Error> {
    let mut model = LlamaLike::read(config, Some(128))?;
    let fields = rope::fields_of(config)?.ok_or_else(|| config.invalid("rope_parameters", " is missing"))?;
    let rate =
        fields.get("llama_4_scaling_beta")?.ok_or_else(|| fields.invalid("llama_4_scaling_beta", " is missing"))?;
    model.rope.query_growth = Some(QueryGrowth { rate, period: fields.size(rope::TRAINED_CONTEXT, None)? });
    mistral::assemble(&model, labels)
}
