//! Finds the text model in the config of a model that also reads images.

use serde_json::{Value, json};

use super::fields::ConfigFields;
use super::{CLASSIFIER, FILE};
use crate::{Error, QUANTIZATION_CONFIG, WEIGHTS_FIELD};

/// A text model that a multimodal class may hold.
struct TextModel {
    /// How the multimodal class's name begins.
    wrapper: &'static str,
    model_type: &'static str,
    /// How the names of the text model's own classes begin, as a language model and as a classifier.
    prefixes: [&'static str; 2],
}

/// A wrapper's first row is its default.
const TEXT_MODELS: [TextModel; 5] = [
    TextModel { wrapper: "Qwen3_5", model_type: "qwen3_5_text", prefixes: ["Qwen3_5", "Qwen3_5Text"] },
    TextModel { wrapper: "Qwen3_5Moe", model_type: "qwen3_5_moe_text", prefixes: ["Qwen3_5Moe"; 2] },
    TextModel { wrapper: "Gemma3", model_type: "gemma3_text", prefixes: ["Gemma3", "Gemma3Text"] },
    TextModel { wrapper: "Mistral3", model_type: "mistral", prefixes: ["Mistral"; 2] },
    TextModel { wrapper: "Mistral3", model_type: "ministral3", prefixes: ["Ministral3"; 2] },
];
const ENDINGS: [&str; 4] = ["ForConditionalGeneration", "ForCausalLM", "Model", CLASSIFIER];
/// The fields that describe the head or the files, and so count only outside `text_config`.
const OUTER_FIELDS: [&str; 7] =
    ["id2label", "label2id", "num_labels", "problem_type", "auto_map", QUANTIZATION_CONFIG, WEIGHTS_FIELD];
const TIED: &str = "tie_word_embeddings";
const EOS: &str = "eos_token_id";

/// Returns the config that the text model would have if it were saved alone. Any other config is returned as it is.
pub fn of_text_model(config: Value) -> Result<Value, Error> {
    let class = config["architectures"][0].as_str().unwrap_or_default().trim_start_matches("FSDP");
    let wrapper = ENDINGS.iter().find_map(|ending| class.strip_suffix(ending));
    let known = Vec::from_iter(TEXT_MODELS.iter().filter(|model| Some(model.wrapper) == wrapper));
    let Some(usual) = known.first() else { return Ok(config) };
    let Some(fields) = ConfigFields::new(&config).child("text_config")? else {
        return match class.ends_with(ENDINGS[0]) {
            true => Err(Error::malformed(FILE, "text_config is missing")),
            false => Ok(config),
        };
    };
    let kind = fields.get::<String>("model_type")?.unwrap_or_else(|| usual.model_type.into());
    let Some(model) = known.iter().find(|model| model.model_type == kind) else {
        let kinds = Vec::from_iter(known.iter().map(|model| model.model_type));
        return Err(fields.unsupported("model_type", kind, kinds.join(" or ")));
    };

    let mut text = config["text_config"].clone();
    text["model_type"] = kind.into();
    text["architectures"] = match class.ends_with(CLASSIFIER) {
        true => json!([format!("{}{CLASSIFIER}", model.prefixes[1])]),
        false => json!([format!("{}ForCausalLM", model.prefixes[0])]),
    };
    let entries = text.as_object_mut().expect("`child` has checked");
    entries.retain(|field, _| !OUTER_FIELDS.contains(&field.as_str()));
    entries.extend(OUTER_FIELDS.iter().filter_map(|&field| Some((field.to_owned(), config.get(field)?.clone()))));
    // Tying is a safe guess, because a head that the files hold is used whatever the config says.
    text[TIED] = config[TIED].as_bool().or(text[TIED].as_bool()).unwrap_or(true).into();
    if !config[EOS].is_null() {
        text[EOS] = config[EOS].clone();
    }
    Ok(text)
}
