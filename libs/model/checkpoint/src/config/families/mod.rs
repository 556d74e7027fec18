//! The model families. Each file reads one family's `config.json` into a network, with the defaults of `transformers`.
//!
//! [`llama_like`], [`bert_like`] and [`experts`] hold what several families share.

mod bert;
mod bert_like;
mod distilbert;
mod experts;
mod gemma2;
mod gemma3;
mod gpt2;
mod granite;
mod llama;
mod llama_like;
mod ministral3;
mod mistral;
mod mixtral;
mod modernbert;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;
mod roberta;
mod smollm3;

use serde_json::{Map, Value};

use super::fields::ConfigFields;
use crate::{Dense, Error, Network};

/// Every supported family, in the order in which an error lists them.
pub const FAMILIES: &[Family] = &[
    llama::FAMILY,
    smollm3::FAMILY,
    mistral::FAMILY,
    ministral3::FAMILY,
    mixtral::FAMILY,
    qwen2::FAMILY,
    qwen3::FAMILY,
    qwen3_moe::FAMILY,
    qwen3_5::FAMILY,
    qwen3_5::WITH_EXPERTS,
    gemma2::FAMILY,
    gemma3::FAMILY,
    granite::FAMILY,
    granite::WITH_EXPERTS,
    granite::WITH_SHARED_EXPERT,
    gpt2::FAMILY,
    bert::FAMILY,
    distilbert::FAMILY,
    roberta::FAMILY,
    modernbert::FAMILY,
];

pub struct Family {
    /// How its class names in `transformers` begin. `model_type` must spell the class's prefix.
    pub class_prefixes: &'static [&'static str],
    /// Values of `model_type` that are accepted with any of its classes.
    pub model_type_aliases: &'static [&'static str],
    /// How the name of its language model's class ends, or `None` if it only classifies.
    pub language_model_suffix: Option<&'static str>,
    /// A JSON object of the values that absent fields have, where they differ from those of its relatives.
    pub defaults: &'static str,
    pub parse: Parse,
}

/// Reads a config, given the number of labels if the model is a classifier.
type Parse = fn(ConfigFields<'_>, Option<usize>) -> Result<Parsed, Error>;

pub struct Parsed {
    pub network: Network,
    /// The context length, in tokens.
    pub context: usize,
}

impl Family {
    const fn decoder(class_prefixes: &'static [&'static str], parse: Parse) -> Self {
        Self {
            class_prefixes,
            model_type_aliases: &[],
            language_model_suffix: Some("ForCausalLM"),
            defaults: "{}",
            parse,
        }
    }

    const fn encoder(class_prefixes: &'static [&'static str], parse: Parse) -> Self {
        Self { class_prefixes, model_type_aliases: &[], language_model_suffix: None, defaults: "{}", parse }
    }

    pub fn with_defaults(&self, config: &Value) -> Value {
        let mut fields: Map<_, _> = serde_json::from_str(self.defaults).expect("the defaults are a JSON object");
        fields.extend(config.as_object().cloned().unwrap_or_default());
        fields.into()
    }
}

/// Returns a decoder's output layer, or `None` if a language model's head is tied to its embedding.
fn decoder_head(embedding: &Dense, labels: Option<usize>, tied: bool) -> Option<Dense> {
    match labels {
        Some(labels) => Some(Dense::new("score", labels, embedding.columns).exact()),
        None => (!tied).then(|| embedding.untied_head()),
    }
}
