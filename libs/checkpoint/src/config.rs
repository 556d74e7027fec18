//! `config.json`: which architecture a checkpoint has, and its sizes.

use serde::Deserialize;
use serde_json::Value;

use crate::Error;

pub(crate) const FILE: &str = "config.json";
const LLAMA: &str = "LlamaForCausalLM";
const BERT: &str = "BertForSequenceClassification";
const MAX_LAYERS: usize = 1024;
const MAX_SIZE: usize = 1 << 24;

#[derive(Clone, Debug)]
pub enum Architecture {
    Llama(LlamaConfig),
    Bert(BertConfig),
}

#[derive(Clone, Debug)]
pub struct LlamaConfig {
    pub vocabulary: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub context: usize,
    pub norm_epsilon: f32,
    pub rope_theta: f32,
    pub tied_embeddings: bool,
}

/// A cross-encoder with one output.
#[derive(Clone, Debug)]
pub struct BertConfig {
    pub vocabulary: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub layers: usize,
    pub heads: usize,
    pub context: usize,
    pub token_types: usize,
    pub norm_epsilon: f32,
}

/// The fields that both architectures read. Defaults are those of `transformers`.
#[derive(Deserialize)]
struct Fields {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    max_position_embeddings: Option<usize>,
    hidden_act: Option<String>,
    rms_norm_eps: Option<f32>,
    layer_norm_eps: Option<f32>,
    rope_theta: Option<f32>,
    rope_scaling: Option<Rope>,
    rope_parameters: Option<Rope>,
    tie_word_embeddings: Option<bool>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    type_vocab_size: Option<usize>,
    position_embedding_type: Option<String>,
    id2label: Option<serde_json::Map<String, Value>>,
}

#[derive(Deserialize)]
struct Rope {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Option<f32>,
}

impl Architecture {
    pub(crate) fn parse(config: &Value) -> Result<Self, Error> {
        let name = match (config["architectures"][0].as_str(), config["model_type"].as_str()) {
            (Some(name), _) => name,
            (None, Some("llama")) => LLAMA,
            (None, Some(other)) => other,
            (None, None) => return Err(Error::malformed(FILE, "it has neither architectures nor model_type")),
        };
        if name != LLAMA && name != BERT {
            return Err(Error::Unsupported(format!(
                "the architecture {name} is not supported: a chat model must be {LLAMA}, and a reward model {BERT}"
            )));
        }
        if !config["quantization_config"].is_null() {
            let method = &config["quantization_config"]["quant_method"];
            return Err(Error::Unsupported(format!("it is already quantized ({method}): submit the float weights")));
        }
        let fields: Fields = serde_path_to_error::deserialize(config).map_err(|error| Error::malformed(FILE, error))?;
        if name == LLAMA { fields.llama().map(Self::Llama) } else { fields.bert().map(Self::Bert) }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Llama(_) => LLAMA,
            Self::Bert(_) => BERT,
        }
    }

    /// The most tokens that the model reads at once.
    pub fn context(&self) -> usize {
        match self {
            Self::Llama(config) => config.context,
            Self::Bert(config) => config.context,
        }
    }

    pub fn vocabulary(&self) -> usize {
        match self {
            Self::Llama(config) => config.vocabulary,
            Self::Bert(config) => config.vocabulary,
        }
    }
}

impl Fields {
    fn llama(self) -> Result<LlamaConfig, Error> {
        only("hidden_act", self.hidden_act.as_deref(), "silu")?;
        only("attention_bias", self.attention_bias, false)?;
        only("mlp_bias", self.mlp_bias, false)?;
        let ropes = || self.rope_parameters.iter().chain(&self.rope_scaling);
        for rope in ropes() {
            only("rope_type", rope.rope_type.as_deref().or(rope.r#type.as_deref()), "default")?;
        }
        let heads = size("num_attention_heads", self.num_attention_heads, MAX_SIZE)?;
        let hidden = size("hidden_size", self.hidden_size, MAX_SIZE)?;
        let config = LlamaConfig {
            vocabulary: size("vocab_size", self.vocab_size, MAX_SIZE)?,
            hidden,
            intermediate: size("intermediate_size", self.intermediate_size, MAX_SIZE)?,
            layers: size("num_hidden_layers", self.num_hidden_layers, MAX_LAYERS)?,
            heads,
            kv_heads: size("num_key_value_heads", self.num_key_value_heads.unwrap_or(heads), MAX_SIZE)?,
            head_dim: size("head_dim", self.head_dim.unwrap_or(hidden / heads), MAX_SIZE)?,
            context: size("max_position_embeddings", self.max_position_embeddings.unwrap_or(2048), MAX_SIZE)?,
            norm_epsilon: positive("rms_norm_eps", self.rms_norm_eps.unwrap_or(1e-6))?,
            rope_theta: positive(
                "rope_theta",
                ropes().find_map(|rope| rope.rope_theta).or(self.rope_theta).unwrap_or(1e4),
            )?,
            tied_embeddings: self.tie_word_embeddings.unwrap_or(false),
        };
        multiple("num_attention_heads", heads, config.kv_heads)?;
        multiple("head_dim", config.head_dim, 2)?;
        Ok(config)
    }

    fn bert(self) -> Result<BertConfig, Error> {
        only("hidden_act", self.hidden_act.as_deref(), "gelu")?;
        only("position_embedding_type", self.position_embedding_type.as_deref(), "absolute")?;
        only("the number of labels", Some(self.id2label.map_or(2, |labels| labels.len())), 1)?;
        let config = BertConfig {
            vocabulary: size("vocab_size", self.vocab_size, MAX_SIZE)?,
            hidden: size("hidden_size", self.hidden_size, MAX_SIZE)?,
            intermediate: size("intermediate_size", self.intermediate_size, MAX_SIZE)?,
            layers: size("num_hidden_layers", self.num_hidden_layers, MAX_LAYERS)?,
            heads: size("num_attention_heads", self.num_attention_heads, MAX_SIZE)?,
            context: size("max_position_embeddings", self.max_position_embeddings.unwrap_or(512), MAX_SIZE)?,
            token_types: size("type_vocab_size", self.type_vocab_size.unwrap_or(2), MAX_SIZE)?,
            norm_epsilon: positive("layer_norm_eps", self.layer_norm_eps.unwrap_or(1e-12))?,
        };
        multiple("hidden_size", config.hidden, config.heads)?;
        Ok(config)
    }
}

fn only<T: PartialEq + std::fmt::Display>(field: &str, value: Option<T>, supported: T) -> Result<(), Error> {
    match value {
        Some(value) if value != supported => {
            Err(Error::Unsupported(format!("{FILE}: {field} is {value}, and only {supported} is supported")))
        }
        _ => Ok(()),
    }
}

fn size(field: &str, value: usize, max: usize) -> Result<usize, Error> {
    let valid = (1..=max).contains(&value);
    valid
        .then_some(value)
        .ok_or_else(|| Error::malformed(FILE, format!("{field} must be from 1 to {max}, not {value}")))
}

fn positive(field: &str, value: f32) -> Result<f32, Error> {
    let valid = value > 0.0 && value.is_finite();
    valid.then_some(value).ok_or_else(|| Error::malformed(FILE, format!("{field} must be above 0, not {value}")))
}

fn multiple(field: &str, value: usize, of: usize) -> Result<(), Error> {
    let valid = value.is_multiple_of(of);
    valid
        .then_some(())
        .ok_or_else(|| Error::malformed(FILE, format!("{field} must be a multiple of {of}, not {value}")))
}
