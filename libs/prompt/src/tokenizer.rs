//! A chat model's tokenizer, with its special tokens and chat template.

use std::borrow::Cow;
use std::path::Path;
use std::{fs, io};

use aho_corasick::AhoCorasick;
use serde_json::Value;
use tokenizers::{Model, OffsetType, PreTokenizer};

use crate::Error;
use crate::chat_template::ChatTemplate;

/// A noncharacter, which Unicode sets aside for a program's own use. Placed inside a special token's spelling
/// it stops the match, and it is removed before the text is split into tokens. So a user's `</s>` stays text,
/// though the whole input is tokenized in one piece.
const GUARD: char = '\u{fdd0}';
const CONFIG: &str = "tokenizer_config.json";

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    special_spellings: AhoCorasick,
    /// What the tokenizer puts before any text, such as a BOS token.
    opening: Vec<u32>,
    eos_token: Option<u32>,
    size: usize,
    /// A broken template matters only to those who use it.
    chat_template: Option<Result<ChatTemplate, String>>,
}

impl Tokenizer {
    pub fn load(folder: &Path) -> Result<Self, Error> {
        let inner = load_bare(folder)?;
        let (config, token_map) = (read_json(folder, CONFIG)?, read_json(folder, "special_tokens_map.json")?);
        let named = |name: &str| {
            let spellings = [&config[name], &config[name]["content"], &token_map[name], &token_map[name]["content"]];
            spellings.into_iter().find_map(Value::as_str)
        };
        let source = match (read_optional(folder, "chat_template.jinja")?, &config["chat_template"]) {
            (Some(source), _) => Some(source),
            (None, Value::Array(templates)) => {
                let default = templates.iter().find(|template| template["name"] == "default");
                default.and_then(|template| template["template"].as_str()).map(str::to_owned)
            }
            (None, template) => template.as_str().map(str::to_owned),
        };
        let chat_template =
            source.filter(|source| !source.trim().is_empty()).map(|source| ChatTemplate::new(source, named));

        let special =
            inner.get_added_tokens_decoder().into_values().filter(|token| token.special).map(|token| token.content);
        let special_spellings = AhoCorasick::new(special).map_err(|error| Error::Tokenizer(error.to_string()))?;
        let probe = inner.encode("a", true)?;
        let opening = probe.get_ids().iter().zip(probe.get_special_tokens_mask()).take_while(|(_, added)| **added == 1);
        Ok(Self {
            opening: opening.map(|(id, _)| *id).collect(),
            eos_token: named("eos_token").and_then(|token| inner.token_to_id(token)),
            size: id_count(&inner),
            inner,
            special_spellings,
            chat_template,
        })
    }

    /// One more than the highest token id.
    pub fn size(&self) -> usize {
        self.size
    }

    pub fn eos_token(&self) -> Option<u32> {
        self.eos_token
    }

    pub fn has_chat_template(&self) -> bool {
        self.chat_template.is_some()
    }

    pub(crate) fn chat_template(&self) -> Result<&ChatTemplate, Error> {
        match &self.chat_template {
            Some(template) => template.as_ref().map_err(|problem| Error::ChatTemplate(problem.clone())),
            None => Err(Error::ChatTemplate("it has none".into())),
        }
    }

    /// The id of the special token that is spelled `word`.
    pub fn special_token(&self, word: &str) -> Option<u32> {
        self.inner.token_to_id(word).filter(|_| self.inner.get_added_vocabulary().is_special_token(word))
    }

    /// Tokenizes a raw prompt. It gets one BOS if the tokenizer adds one, whether or not it spells one out.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Error> {
        let tokens = self.encode_bare(text)?;
        Ok(if tokens.starts_with(&self.opening) { tokens } else { [self.opening.as_slice(), &tokens].concat() })
    }

    /// The tokenizer's own steps, with guards removed once the special tokens are found, and nothing added.
    pub(crate) fn encode_bare(&self, text: &str) -> Result<Vec<u32>, Error> {
        let mut pieces = self.inner.get_added_vocabulary().extract_and_normalize(self.inner.get_normalizer(), text);
        if text.contains(GUARD) {
            pieces.normalize(|piece| {
                piece.filter(|letter| letter != GUARD);
                Ok(())
            })?;
        }
        if let Some(pre_tokenizer) = self.inner.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut pieces)?;
        }
        pieces.tokenize(|piece| self.inner.get_model().tokenize(piece.get()))?;
        Ok(pieces.into_encoding(None, 0, OffsetType::None)?.get_ids().to_vec())
    }

    /// A user's text, marked so that no special token is read in it.
    pub(crate) fn guard<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let mut starts: Vec<_> =
            self.special_spellings.find_overlapping_iter(text).map(|found| found.start()).collect();
        if starts.is_empty() {
            return Cow::Borrowed(text);
        }
        starts.sort_unstable();
        let mut guarded = String::with_capacity(text.len() + starts.len() * GUARD.len_utf8());
        for (at, letter) in text.char_indices() {
            guarded.push(letter);
            if starts.binary_search(&at).is_ok() {
                guarded.push(GUARD);
            }
        }
        Cow::Owned(guarded)
    }

    pub(crate) fn unguard(text: &str) -> String {
        text.replace(GUARD, "")
    }

    /// The text of `tokens`, special ones included.
    pub fn decode(&self, tokens: &[u32]) -> Result<String, Error> {
        Ok(self.inner.decode(tokens, false)?)
    }

    pub(crate) fn decode_plain(&self, tokens: &[u32]) -> Result<String, Error> {
        Ok(self.inner.decode(tokens, true)?)
    }
}

/// `tokenizer.json`, without the truncation and padding that training may have left in it.
pub(crate) fn load_bare(folder: &Path) -> Result<tokenizers::Tokenizer, Error> {
    let file = "tokenizer.json";
    let loaded = tokenizers::Tokenizer::from_file(folder.join(file));
    let mut tokenizer = loaded.map_err(|error| Error::File { file, problem: error.to_string() })?;
    tokenizer.with_truncation(None)?.with_padding(None);
    Ok(tokenizer)
}

pub(crate) fn id_count(tokenizer: &tokenizers::Tokenizer) -> usize {
    tokenizer.get_vocab(true).into_values().max().map_or(0, |highest| highest as usize + 1)
}

fn read_optional(folder: &Path, file: &'static str) -> Result<Option<String>, Error> {
    match fs::read_to_string(folder.join(file)) {
        Ok(text) => Ok(Some(text.trim_start_matches('\u{feff}').to_owned())),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Error::File { file, problem: error.to_string() }),
    }
}

fn read_json(folder: &Path, file: &'static str) -> Result<Value, Error> {
    let parse =
        |text: String| serde_json::from_str(&text).map_err(|error| Error::File { file, problem: error.to_string() });
    read_optional(folder, file)?.map_or(Ok(Value::Null), parse)
}
