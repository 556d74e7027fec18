//! A checkpoint's tokenizer files, and the tokenizer that `transformers` 5 puts together from them.

mod added_tokens;
mod class;
mod tekken;

use std::path::Path;
use std::{fs, io};

use serde_json::{Map, Value, json};
use tokenizers::Tokenizer;

use self::class::{Class, MISTRAL_TYPES};
use crate::Error;

const WHOLE: &str = "tokenizer.json";
const CONFIG: &str = "tokenizer_config.json";
/// Where a model that also reads images keeps its chat template, in the order in which `transformers` looks.
const PROCESSOR_FILES: [&str; 2] = ["processor_config.json", "chat_template.json"];
const ADDED_TOKENS_DECODER: &str = "added_tokens_decoder";
const FIX_PATTERN: &str = "fix_mistral_regex";
const EXTRA_TOKENS: &str = "extra_special_tokens";
/// The name that `transformers` 4 gave the same list.
const ADDITIONAL_TOKENS: &str = "additional_special_tokens";
/// The standard special tokens. Those that the vocabulary lacks get their ids in this order.
const ROLES: [&str; 7] = ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

pub struct Files<'a> {
    folder: &'a Path,
    /// The merged settings: the class's defaults, overridden by `tokenizer_config.json`, and in older checkpoints by
    /// `special_tokens_map.json`.
    config: Value,
    class: Class,
    /// The number of rows in the model's embedding, if the folder's `config.json` gives it.
    vocabulary: Option<usize>,
    /// Whether `tokenizer.json` may be a conversion of a Tekken tokenizer, with the wrong pattern for words.
    may_correct_pattern: bool,
}

pub struct Assembled {
    pub tokenizer: Tokenizer,
    /// Added tokens that the model has no embedding for. They are left out, so they are read as ordinary text.
    pub unembedded: Vec<String>,
    pub warning: Option<String>,
}

impl<'a> Files<'a> {
    pub fn read(folder: &'a Path) -> Result<Self, Error> {
        let (model, mut config) = (read_object(folder, "config.json")?, read_object(folder, CONFIG)?);
        let declared = [&config, &model].into_iter().find_map(|file| file.get("tokenizer_class")?.as_str());
        let model_type = model.get("model_type").and_then(Value::as_str);
        let class = match Class::of(model_type, declared) {
            _ if !folder.join(WHOLE).is_file() && folder.join(tekken::FILE).is_file() => Class::Tekken,
            // Some repos declare `LlamaTokenizer` for a byte-level tokenizer, which that class's steps would break.
            Class::Llama if read_optional(folder, WHOLE)?.is_some_and(|it| it.contains("\"ByteLevel\"")) => {
                Class::AsSaved
            }
            class => class,
        };
        let has_extra_tokens = config.get(EXTRA_TOKENS).is_some_and(|it| *it != json!({}));
        if !has_extra_tokens && let Some(tokens) = config.remove(ADDITIONAL_TOKENS) {
            config.insert(EXTRA_TOKENS.into(), tokens);
        }
        // `added_tokens_decoder` supersedes `special_tokens_map.json` and `added_tokens.json`.
        if !config.contains_key(ADDED_TOKENS_DECODER) {
            config.extend(read_object(folder, "special_tokens_map.json")?);
        }
        for &(role, spelling) in class.default_tokens() {
            config.entry(role).or_insert(spelling.into());
        }
        let vocabulary = model.get("text_config").and_then(|text| text.get("vocab_size")).or(model.get("vocab_size"));
        let vocabulary = vocabulary.and_then(Value::as_u64).map(|size| size as usize);
        let may_correct_pattern = class == Class::AsSaved && model_type.is_some_and(|it| MISTRAL_TYPES.contains(&it));
        Ok(Self { folder, config: config.into(), class, vocabulary, may_correct_pattern })
    }

    /// Keeps the steps that `tokenizer.json` has, whatever its class would put in their place.
    pub fn with_saved_steps(self) -> Self {
        if self.folder.join(WHOLE).is_file() {
            Self { class: Class::AsSaved, may_correct_pattern: false, ..self }
        } else {
            self
        }
    }

    /// The spelling of a token such as `bos_token`.
    pub fn special_token(&self, role: &str) -> Option<&str> {
        spelling(&self.config[role])
    }

    /// Lists the tokens that have a name such as `bos_token`. A chat template sees these names as variables.
    pub fn named_tokens(&self) -> impl Iterator<Item = (&str, &Value)> {
        let fields = self.config.as_object().into_iter().flatten();
        let others = fields.filter(|(name, _)| name.ends_with("_token") && !ROLES.contains(&name.as_str()));
        let extra = self.config[EXTRA_TOKENS].as_object().into_iter().flatten();
        let usual = ROLES.into_iter().map(|role| (role, &self.config[role]));
        usual
            .chain(others.chain(extra).map(|(name, token)| (name.as_str(), token)))
            .filter(|it| spelling(it.1).is_some())
    }

    /// Whether the model takes `token_type_ids`. One that was trained without them saw every token as segment 0.
    pub fn gives_segments(&self) -> bool {
        self.config["model_input_names"].as_array().is_none_or(|names| names.contains(&"token_type_ids".into()))
    }

    pub fn chat_template(&self) -> Result<Option<String>, Error> {
        let mut source = read_optional(self.folder, "chat_template.jinja")?.or(default_template(&self.config));
        for file in PROCESSOR_FILES {
            if source.is_none() {
                source = default_template(&read_object(self.folder, file)?.into());
            }
        }
        Ok(source.filter(|source| !source.trim().is_empty()))
    }

    /// The chat format that a lone `tekken.json` stands for. Mistral publishes such models with no template.
    pub fn implied_chat_template(&self) -> Result<Option<String>, Error> {
        let settings = (self.class == Class::Tekken).then(|| tekken::Settings::read(self.folder));
        Ok(settings.transpose().map_err(blame(tekken::FILE))?.and_then(|settings| settings.chat_template()))
    }

    /// Builds the tokenizer, and turns off any truncation and padding that training left in it.
    pub fn assemble(&self) -> Result<Assembled, Error> {
        let is_whole = self.folder.join(WHOLE).is_file();
        let file = if is_whole { WHOLE } else { self.class.vocabulary_files() };
        let mut tokenizer =
            if is_whole { Tokenizer::from_file(self.folder.join(WHOLE)) } else { self.class.read_vocabulary(self) }
                .map_err(blame(file))?;
        tokenizer.with_truncation(None)?.with_padding(None);
        let is_rebuilt = self.class.set_steps(&mut tokenizer, self).map_err(blame(file))?;
        let warning = self.correct_pattern(&mut tokenizer).map_err(blame(tekken::FILE))?;
        let unembedded = added_tokens::add_all(&mut tokenizer, self, is_rebuilt)?;
        self.class.set_framing(&mut tokenizer, self, is_whole).map_err(blame(file))?;
        // A BPE model keeps its cache in each thread that used it, and never frees it, so every submission would leak
        // one. Without it, 1,000 tokens take about 0.4 ms longer.
        let mut model = tokenizer.get_model().clone();
        model.resize_cache(0);
        tokenizer.with_model(model);
        Ok(Assembled { tokenizer, unembedded, warning })
    }

    /// Some of Mistral's `tokenizer.json` files split words by another pattern than the model was trained with. It is
    /// corrected where `transformers` corrects it. Otherwise a fine-tune may have learned it, so this only warns.
    fn correct_pattern(&self, tokenizer: &mut Tokenizer) -> tokenizers::Result<Option<String>> {
        if !self.may_correct_pattern || tekken::pattern_of(tokenizer).is_none_or(|saved| saved == tekken::WORDS) {
            return Ok(None);
        }
        let pattern = if self.folder.join(tekken::FILE).is_file() {
            tekken::Settings::read(self.folder)?.pattern
        } else if self.config[FIX_PATTERN] == true {
            tekken::WORDS.into()
        } else {
            return Ok(self.config[FIX_PATTERN].is_null().then(|| {
                format!(
                    "{WHOLE} does not split words as Mistral's Tekken does, and is used as it is: set {FIX_PATTERN} \
                     in {CONFIG} to true if the model was trained with Tekken's pattern, or else to false"
                )
            }));
        };
        tokenizer.with_pre_tokenizer(Some(tekken::pre_tokenizer(&pattern)?));
        Ok(None)
    }
}

fn blame(file: &'static str) -> impl Fn(tokenizers::Error) -> Error {
    move |error| Error::File { file, problem: error.to_string() }
}

/// A config has one template, or several by name.
fn default_template(config: &Value) -> Option<String> {
    let template = match &config["chat_template"] {
        Value::Array(templates) => &templates.iter().find(|template| template["name"] == "default")?["template"],
        Value::Object(templates) => templates.get("default")?,
        template => template,
    };
    template.as_str().map(str::to_owned)
}

/// A token is written as a string, or as an object with its options.
pub fn spelling(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

fn read_optional(folder: &Path, file: &'static str) -> Result<Option<String>, Error> {
    match fs::read_to_string(folder.join(file)) {
        Ok(text) => Ok(Some(text.trim_start_matches('\u{feff}').to_owned())),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Error::File { file, problem: error.to_string() }),
    }
}

/// A file that is absent reads as an empty object.
fn read_object(folder: &Path, file: &'static str) -> Result<Map<String, Value>, Error> {
    // Python writes an unlimited `model_max_length` as `Infinity`, which is not valid JSON.
    let parse = |text: String| {
        let text = text.replace(r#""model_max_length": Infinity"#, r#""model_max_length": null"#);
        serde_json::from_str(&text).map_err(|error| Error::File { file, problem: error.to_string() })
    };
    read_optional(folder, file)?.map_or(Ok(Map::new()), parse)
}
