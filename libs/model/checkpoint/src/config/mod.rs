//! `config.json`: which family a checkpoint belongs to, and so which network it holds.

mod families;
mod fields;
mod multimodal;
mod rope;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use serde_json::Value;

use self::families::{FAMILIES, Family, Parsed};
use self::fields::ConfigFields;
pub(crate) use self::multimodal::of_text_model;
pub(crate) use crate::files::CONFIG_FILE as FILE;
use crate::{Error, Network};

const CLASSIFIER: &str = "ForSequenceClassification";
const MASKED_LM: &str = "ForMaskedLM";
const MAX_LABELS: usize = 4096;

#[derive(Clone, Debug)]
pub struct Architecture {
    /// The model's class name in `transformers`.
    pub name: String,
    pub network: Network,
    /// The context length, in tokens.
    pub context: usize,
    /// This is `None` for a language model.
    pub classes: Option<Classes>,
}

/// The outputs of a classification head.
#[derive(Clone, Debug, Default)]
pub struct Classes {
    pub labels: Vec<String>,
    /// Whether this is multi-label classification, where each label is a separate yes or no.
    pub independent: bool,
    /// A decoder classifies by the last token that is not this one.
    pub pad_token: Option<u32>,
}

impl Classes {
    /// Whether the outputs reduce to one score: the only logit, or the log-odds of the second label.
    pub fn gives_reward(&self) -> bool {
        self.labels.len() == 1 || (self.labels.len() == 2 && !self.independent)
    }

    fn parse(config: ConfigFields<'_>) -> Result<Self, Error> {
        let names: BTreeMap<usize, String> = config.get("id2label")?.unwrap_or_default();
        let stated = config.get("num_labels")?.unwrap_or(if names.is_empty() { 2 } else { names.len() });
        let count = config.within("the number of labels", stated, MAX_LABELS)?;
        Ok(Self {
            labels: (0..count).map(|id| names.get(&id).cloned().unwrap_or_else(|| format!("LABEL_{id}"))).collect(),
            independent: config.get::<String>("problem_type")?.as_deref() == Some("multi_label_classification"),
            // Some configs say -1 for none.
            pad_token: config.get::<i64>("pad_token_id")?.and_then(|id| id.try_into().ok()),
        })
    }
}

impl Architecture {
    pub fn parse(config: &Value) -> Result<Self, Error> {
        let stated = class_name(config)?;
        let known = prefixes().find_map(|(start, family)| {
            // In a family that also reads images, some classes for text alone say so in their names.
            let end = match stated.strip_prefix(start)? {
                end if end.strip_prefix("Text").unwrap_or(end) == CLASSIFIER => end,
                // A bare `…Model` class has no head, but it is a complete language model if its weights are tied.
                end => family.language_model_suffix.filter(|&usual| [usual, "Model", "TextModel"].contains(&end))?,
            };
            Some((start, format!("{start}{end}"), family))
        });
        let (start, name, family) = known.ok_or_else(|| unsupported(&stated, config))?;
        // `transformers` picks the model by its type and other engines by its class, so the two must agree.
        let is_own = |kind: &str| is_type_of(start, kind) || family.model_type_aliases.contains(&kind);
        if let Some(kind) = config["model_type"].as_str().filter(|kind| !is_own(kind)) {
            return Err(Error::malformed(
                FILE,
                format!("model_type is {kind}, which does not match the architecture {name}"),
            ));
        }
        let config = family.with_defaults(config);
        let config = ConfigFields::new(&config);
        let classes = name.ends_with(CLASSIFIER).then(|| Classes::parse(config)).transpose()?;
        let labels = classes.as_ref().map(|classes| classes.labels.len());
        let Parsed { network, context } = (family.parse)(config, labels)?;
        Ok(Self { name, network, context, classes })
    }

    pub fn is_causal(&self) -> bool {
        matches!(self.network, Network::Decoder(_))
    }

    /// Whether this is a masked language model, which neither chats nor classifies until a head is trained on it.
    pub fn is_bare_encoder(&self) -> bool {
        !self.is_causal() && self.classes.is_none()
    }

    pub fn check_servable(&self) -> Result<(), Error> {
        if self.is_bare_encoder() {
            return Err(Error::Unsupported(format!(
                "{} neither chats nor classifies: give it as the --base of train-reward, or of an adapter for \
                 sequence classification",
                self.name
            )));
        }
        Ok(())
    }

    pub fn check_gives_reward(&self) -> Result<(), Error> {
        self.check_servable()?;
        match &self.classes {
            Some(classes) if classes.gives_reward() => Ok(()),
            Some(_) if self.is_decision_model() => {
                Err(Error::Unsupported("it is a decision model, not a reward model".into()))
            }
            Some(classes) => Err(Error::Unsupported(format!(
                "it is a classifier with {} labels, and a reward model needs one, or two that exclude each other",
                classes.labels.len()
            ))),
            None => Err(Error::Unsupported("it is a chat model, not a reward model".into())),
        }
    }

    pub fn vocabulary(&self) -> usize {
        self.network.embedding().rows
    }

    /// The name of the sequence classification class in the same family.
    pub(crate) fn classifier_name(&self) -> String {
        let start = FAMILIES.iter().find_map(|family| self.name.strip_suffix(family.language_model_suffix?));
        start.map_or_else(|| self.name.clone(), |start| format!("{start}{CLASSIFIER}"))
    }
}

/// Returns the class name. If `architectures` is absent, a decoder's `model_type` implies its language model class.
fn class_name(config: &Value) -> Result<String, Error> {
    // A trainer may have written its wrapper's class, and the first conversions of Llama had another spelling.
    match (
        config["architectures"][0].as_str().filter(|name| !name.starts_with("PeftModel")),
        config["model_type"].as_str(),
    ) {
        (Some(name), _) => Ok(name.trim_start_matches("FSDP").replace("LLaMA", "Llama")),
        (None, Some(kind)) => {
            let known = prefixes().find(|(start, _)| is_type_of(start, kind));
            Ok(known.and_then(language_model_class).unwrap_or_else(|| kind.to_owned()))
        }
        (None, None) => Err(Error::malformed(FILE, "it has neither architectures nor model_type")),
    }
}

/// Whether `model_type` spells a class's prefix, as `qwen3_moe` spells `Qwen3Moe` and `gemma3_text` spells `Gemma3`.
fn is_type_of(prefix: &str, model_type: &str) -> bool {
    let letters = |name: &str| name.replace(['-', '_'], "");
    letters(model_type.strip_suffix("_text").unwrap_or(model_type)).eq_ignore_ascii_case(&letters(prefix))
}

fn unsupported(name: &str, config: &Value) -> Error {
    if let Some(code) = config["auto_map"].as_object().and_then(|classes| classes.values().next_back()) {
        return Error::Unsupported(format!(
            "{name} needs remote code ({FILE} has an auto_map to {code}), and a repo's code is never run"
        ));
    }
    let chat: Vec<_> =
        prefixes().filter_map(language_model_class).filter(|class| !class.ends_with(MASKED_LM)).collect();
    Error::Unsupported(format!(
        "the architecture {name} is not supported: a chat model must be one of {}, or the ForConditionalGeneration \
         class of Qwen3_5, Qwen3_5Moe, Gemma3 or Mistral3, and a reward model or classifier the {CLASSIFIER} class of one of {}",
        chat.join(", "),
        Vec::from_iter(prefixes().map(|(start, _)| start)).join(", ")
    ))
}

/// Every class prefix, with its family.
fn prefixes() -> impl Iterator<Item = (&'static str, &'static Family)> {
    FAMILIES.iter().flat_map(|family| family.class_prefixes.iter().map(move |&prefix| (prefix, family)))
}

fn language_model_class((prefix, family): (&str, &Family)) -> Option<String> {
    Some(format!("{prefix}{}", family.language_model_suffix?))
}
