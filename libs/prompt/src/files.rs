//! A checkpoint's tokenizer files. Older ones have only a vocabulary, from which the tokenizer is put together
//! as `transformers` does for that family.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use serde_json::Value;
use tokenizers::models::bpe::BPE;
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::normalizers::BertNormalizer;
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::processors::bert::BertProcessing;
use tokenizers::processors::roberta::RobertaProcessing;
use tokenizers::processors::template::TemplateProcessing;
use tokenizers::{AddedToken, Tokenizer};

use crate::Error;

const WHOLE: &str = "tokenizer.json";
const CONFIG: &str = "tokenizer_config.json";
const ROLES: [&str; 7] = ["bos_token", "eos_token", "unk_token", "pad_token", "cls_token", "sep_token", "mask_token"];

pub struct Files<'a> {
    folder: &'a Path,
    config: Value,
    token_map: Value,
}

impl<'a> Files<'a> {
    pub fn read(folder: &'a Path) -> Result<Self, Error> {
        Ok(Self {
            folder,
            config: read_json(folder, CONFIG)?,
            token_map: read_json(folder, "special_tokens_map.json")?,
        })
    }

    /// The spelling of a token such as `bos_token`.
    pub fn special_token(&self, role: &str) -> Option<&str> {
        let spellings = [&self.config, &self.token_map].map(|file| [&file[role], &file[role]["content"]]);
        spellings.into_iter().flatten().find_map(Value::as_str)
    }

    /// A model that was trained without them saw every token as part of the first text.
    pub fn gives_segments(&self) -> bool {
        self.config["model_input_names"].as_array().is_none_or(|names| names.contains(&"token_type_ids".into()))
    }

    pub fn chat_template(&self) -> Result<Option<String>, Error> {
        let source = match (read_optional(self.folder, "chat_template.jinja")?, &self.config["chat_template"]) {
            (Some(source), _) => Some(source),
            (None, Value::Array(templates)) => {
                let default = templates.iter().find(|template| template["name"] == "default");
                default.and_then(|template| template["template"].as_str()).map(str::to_owned)
            }
            (None, template) => template.as_str().map(str::to_owned),
        };
        Ok(source.filter(|source| !source.trim().is_empty()))
    }

    /// Without the truncation and padding that training may have left in it.
    pub fn tokenizer(&self) -> Result<Tokenizer, Error> {
        let blame = |file| move |error: tokenizers::Error| Error::File { file, problem: error.to_string() };
        if self.folder.join(WHOLE).is_file() {
            let mut tokenizer = Tokenizer::from_file(self.folder.join(WHOLE)).map_err(blame(WHOLE))?;
            tokenizer.with_truncation(None)?.with_padding(None);
            return Ok(tokenizer);
        }
        match read_json(self.folder, "config.json")?["model_type"].as_str() {
            Some("gpt2") => self.gpt2().map_err(blame("vocab.json, merges.txt")),
            Some("roberta") => self.roberta().map_err(blame("vocab.json, merges.txt")),
            _ if self.folder.join("vocab.txt").is_file() => self.word_pieces().map_err(blame("vocab.txt")),
            _ => {
                Err(Error::File { file: WHOLE, problem: "it is missing: save the tokenizer with transformers".into() })
            }
        }
    }

    fn word_pieces(&self) -> tokenizers::Result<Tokenizer> {
        let class = self.config["tokenizer_class"].as_str().unwrap_or("BertTokenizer");
        if !matches!(class.trim_end_matches("Fast"), "BertTokenizer" | "DistilBertTokenizer") {
            return Err(format!("{class} is not supported without a {WHOLE}").into());
        }
        let usual = [
            ("unk_token", "[UNK]"),
            ("sep_token", "[SEP]"),
            ("cls_token", "[CLS]"),
            ("pad_token", "[PAD]"),
            ("mask_token", "[MASK]"),
        ];
        let unknown = self.special_token("unk_token").unwrap_or("[UNK]");
        let text = read_optional(self.folder, "vocab.txt")?.unwrap_or_default();
        let vocabulary = WordPiece::read_bytes(text.as_bytes())?;
        let mut tokenizer = Tokenizer::new(WordPiece::builder().vocab(vocabulary).unk_token(unknown.into()).build()?);
        let flag = |name: &str| self.config[name].as_bool();
        let (chinese, lower) = (flag("tokenize_chinese_chars").unwrap_or(true), flag("do_lower_case").unwrap_or(true));
        tokenizer.with_normalizer(Some(BertNormalizer::new(true, chinese, flag("strip_accents"), lower)))?;
        tokenizer.with_pre_tokenizer(Some(BertPreTokenizer));
        let [unknown, separator, opening] = [0, 1, 2].map(|index| self.known_token(&tokenizer, usual[index]));
        unknown?;
        tokenizer.with_post_processor(Some(BertProcessing::new(separator?, opening?)));
        self.with_added_tokens(tokenizer, &usual)
    }

    fn byte_pairs(&self, usual: &[(&str, &str)]) -> tokenizers::Result<Tokenizer> {
        let [vocabulary, merges] = ["vocab.json", "merges.txt"].map(|file| self.folder.join(file));
        let mut tokenizer =
            Tokenizer::new(BPE::from_file(&vocabulary.to_string_lossy(), &merges.to_string_lossy()).build()?);
        let bytes = ByteLevel::default().add_prefix_space(self.config["add_prefix_space"] == true);
        tokenizer.with_pre_tokenizer(Some(bytes)).with_decoder(Some(bytes));
        self.with_added_tokens(tokenizer, usual)
    }

    fn gpt2(&self) -> tokenizers::Result<Tokenizer> {
        let usual = [("bos_token", "<|endoftext|>"), ("eos_token", "<|endoftext|>")];
        let mut tokenizer = self.byte_pairs(&usual)?;
        if self.config["add_bos_token"] == true {
            let (spelling, id) = self.known_token(&tokenizer, usual[0])?;
            let mut opening = TemplateProcessing::builder();
            opening.try_single(vec![spelling.as_str(), "$A"])?.special_tokens(vec![(spelling.as_str(), id)]);
            tokenizer.with_post_processor(Some(opening.build()?));
        }
        Ok(tokenizer)
    }

    fn roberta(&self) -> tokenizers::Result<Tokenizer> {
        let usual = [("sep_token", "</s>"), ("cls_token", "<s>"), ("pad_token", "<pad>"), ("mask_token", "<mask>")];
        let mut tokenizer = self.byte_pairs(&usual)?;
        let framing =
            RobertaProcessing::new(self.known_token(&tokenizer, usual[0])?, self.known_token(&tokenizer, usual[1])?);
        tokenizer.with_post_processor(Some(framing));
        Ok(tokenizer)
    }

    fn known_token(&self, tokenizer: &Tokenizer, (role, usual): (&str, &str)) -> tokenizers::Result<(String, u32)> {
        let spelling = self.special_token(role).unwrap_or(usual);
        Ok((spelling.into(), tokenizer.token_to_id(spelling).ok_or_else(|| format!("it has no {spelling}"))?))
    }

    /// Adds what a fine-tune added, in the order of its ids, and marks the special tokens.
    fn with_added_tokens(&self, mut tokenizer: Tokenizer, usual: &[(&str, &str)]) -> tokenizers::Result<Tokenizer> {
        let mut added = BTreeMap::new();
        let plain: Option<BTreeMap<String, u32>> =
            serde_json::from_value(read_json(self.folder, "added_tokens.json")?)?;
        let extra = |content: &str| {
            let lists = [&self.config, &self.token_map].map(|file| file["additional_special_tokens"].as_array());
            lists.into_iter().flatten().flatten().any(|token| token == content || token["content"] == content)
        };
        added
            .extend(plain.into_iter().flatten().map(|(content, id)| (id, AddedToken::from(&content, extra(&content)))));
        let described: Option<BTreeMap<u32, AddedToken>> =
            serde_json::from_value(self.config["added_tokens_decoder"].clone())?;
        added.extend(described.into_iter().flatten());
        tokenizer.add_tokens(added.into_values())?;

        let spelling =
            |role| self.special_token(role).or(usual.iter().find(|usual| usual.0 == role).map(|usual| usual.1));
        let unmarked = |spelling: &&str| {
            tokenizer.token_to_id(spelling).is_some() && !tokenizer.get_added_vocabulary().is_special_token(spelling)
        };
        let special: Vec<_> = ROLES.into_iter().filter_map(spelling).filter(unmarked).collect();
        tokenizer.add_special_tokens(special.into_iter().map(|spelling| AddedToken::from(spelling, true)))?;
        Ok(tokenizer)
    }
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
