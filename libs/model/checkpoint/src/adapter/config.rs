//! `adapter_config.json`, as `peft` writes it.

use std::collections::BTreeMap;

use regex::Regex;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::tensors::unwrapped;
use crate::{ADAPTER_CONFIG, Error};

/// With any of these options, the adapter cannot be merged by adding it to the base's weights.
const UNSUPPORTED: [&str; 3] = ["alora_invocation_tokens", "layer_replication", "lora_bias"];
/// `peft` turns each variant of LoRA on with a field named `use_…` or `…_config`. These configs affect only training,
/// so they are accepted.
const TRAINING_ONLY: [&str; 8] = ["astra", "corda", "eva", "loftq", "lora_ga", "megatron", "runtime", "velora"];
/// These initialisations leave the base alone. Others, such as PiSSA and LoftQ, change its weights.
const PLAIN_INITIALISATIONS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

#[derive(Clone, Debug, Deserialize)]
pub(super) struct AdapterConfig {
    pub base_model_name_or_path: Option<String>,
    pub revision: Option<String>,
    pub task_type: Option<String>,
    pub peft_version: Option<String>,
    target_parameters: Option<Vec<String>>,
    r: Option<usize>,
    lora_alpha: Option<f64>,
    rank_pattern: Option<Map<String, Value>>,
    alpha_pattern: Option<Map<String, Value>>,
    use_rslora: Option<bool>,
    pub use_dora: Option<bool>,
    pub ensure_weight_tying: Option<bool>,
    modules_to_save: Option<Vec<String>>,
    trainable_token_indices: Option<TokenIndices>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged)]
enum TokenIndices {
    OfEmbedding(Vec<u32>),
    ByModule(BTreeMap<String, Vec<u32>>),
}

/// The rank and the scale of each module's update.
pub(super) struct LoraScaling {
    ranks: Patterns,
    alphas: Patterns,
    is_rank_stabilised: bool,
}

struct Patterns {
    /// The first pattern that matches a module applies.
    special: Vec<(Regex, f64)>,
    usual: f64,
}

impl AdapterConfig {
    pub fn check_supported(&self) -> Result<(), Error> {
        let refuse = |field: &str, value: &Value| {
            Err(Error::Unsupported(format!(
                "{ADAPTER_CONFIG}: {field} is {value}, and only LoRA, rsLoRA and DoRA on an unchanged base are \
                 supported: merge the adapter with peft, and submit the result"
            )))
        };
        for (field, value) in &self.others {
            let is_variant = field.starts_with("use_")
                || field.strip_suffix("_config").is_some_and(|name| !TRAINING_ONLY.contains(&name));
            let is_unsupported = match (field.as_str(), value) {
                ("peft_type", _) => value != "LORA",
                ("init_lora_weights", Value::String(way)) => !PLAIN_INITIALISATIONS.contains(&&*way.to_lowercase()),
                (_, Value::Null | Value::Bool(false)) => false,
                (_, Value::Array(items)) if items.is_empty() => false,
                _ => is_variant || UNSUPPORTED.contains(&field.as_str()),
            };
            if is_unsupported {
                return refuse(field, value);
            }
        }
        Ok(())
    }

    /// Unsloth once packed the experts' `lora_B` in another order than `peft`, with the same shape. Since it stopped, it
    /// states the order.
    pub fn check_order_of_experts(&self) -> Result<(), Error> {
        let is_unsloths = self.others.get("auto_mapping").is_some_and(|mapping| mapping["unsloth_fixed"] == true);
        let cause = match self.others.get("lora_B_layout").filter(|order| !order.is_null()) {
            Some(order) if order != "rank_major" => format!("lora_B_layout is {order}"),
            None if is_unsloths => "Unsloth wrote it, and it has no lora_B_layout".into(),
            _ => return Ok(()),
        };
        Err(Error::Unsupported(format!(
            "{ADAPTER_CONFIG}: {cause}, so its experts may not be in peft's order, which is rank_major: merge the \
             adapter with the tool that trained it, and submit the result"
        )))
    }

    /// Whether `target_parameters` names this parameter of the model that was trained.
    pub fn targets_parameter(&self, name: &str) -> bool {
        self.target_parameters.iter().flatten().any(|target| format!(".{name}").ends_with(&format!(".{target}")))
    }

    pub fn scaling(&self) -> Result<LoraScaling, Error> {
        Ok(LoraScaling {
            ranks: Patterns::new("rank_pattern", &self.rank_pattern, self.r.unwrap_or(8) as f64)?,
            alphas: Patterns::new("alpha_pattern", &self.alpha_pattern, self.lora_alpha.unwrap_or(8.0))?,
            is_rank_stabilised: self.use_rslora == Some(true),
        })
    }

    /// Whether `tensor` belongs to one of `modules_to_save`, which were trained and saved in full.
    pub fn is_saved_whole(&self, tensor: &str) -> bool {
        self.modules_to_save.iter().flatten().any(|module| tensor.contains(&unwrapped(&format!("{module}."))))
    }

    /// The rows of `module` that `trainable_token_indices` names.
    pub fn trained_tokens(&self, module: &str) -> &[u32] {
        match &self.trainable_token_indices {
            Some(TokenIndices::OfEmbedding(tokens)) => tokens,
            Some(TokenIndices::ByModule(modules)) => {
                let is_named = |name: &str| format!("{module}.").ends_with(&unwrapped(&format!("{name}.")));
                modules.iter().find(|(name, _)| is_named(name)).map_or(&[], |(_, tokens)| tokens)
            }
            None => &[],
        }
    }
}

impl LoraScaling {
    pub fn of(&self, module: &str) -> (usize, f32) {
        let rank = self.ranks.of(module);
        (rank as usize, (self.alphas.of(module) / if self.is_rank_stabilised { rank.sqrt() } else { rank }) as f32)
    }
}

impl Patterns {
    fn new(field: &str, patterns: &Option<Map<String, Value>>, usual: f64) -> Result<Self, Error> {
        let compile = |(pattern, value): (&String, &Value)| {
            let invalid = |problem: String| Error::malformed(ADAPTER_CONFIG, format!("{field}: {pattern}: {problem}"));
            let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$")).map_err(|error| invalid(error.to_string()))?;
            Ok((regex, value.as_f64().ok_or_else(|| invalid(format!("{value} is not a number")))?))
        };
        Ok(Self { special: patterns.iter().flatten().map(compile).collect::<Result<_, Error>>()?, usual })
    }

    fn of(&self, module: &str) -> f64 {
        self.special.iter().find(|(regex, _)| regex.is_match(module)).map_or(self.usual, |(_, value)| *value)
    }
}
