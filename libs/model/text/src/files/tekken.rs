//! Mistral's `tekken.json`: byte strings in order of rank, as in tiktoken, with the special tokens' ids before them.

use std::collections::HashMap;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{AddedToken, PreTokenizerWrapper, Result, SplitDelimiterBehavior, Tokenizer};

use super::read_optional;

pub const FILE: &str = "tekken.json";
/// How every published Tekken tokenizer splits a text into words.
pub const WORDS: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|",
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);
/// Files up to version 7 may leave their special tokens out, and then have these.
const EARLY_SPECIAL_TOKENS: &str = "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] \
    [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] \
    [/SYSTEM_PROMPT] [TOOL_CONTENT]";
/// Published files have 1,000 special tokens, and none longer than 100 bytes. These limits bound the work of loading.
const MAX_SPECIAL_TOKENS: usize = 1 << 16;
const MAX_TOKEN_BYTES: usize = 1024;

#[derive(Deserialize)]
pub struct Tekken {
    config: Settings,
    vocab: Vec<RankedBytes>,
    special_tokens: Option<Vec<RankedSpecial>>,
}

#[derive(Deserialize)]
pub struct Settings {
    pub pattern: String,
    /// The number of ids, special ones included. The file may list more tokens, which no model has.
    default_vocab_size: usize,
    default_num_special_tokens: usize,
    version: String,
}

#[derive(Deserialize)]
struct RankedBytes {
    rank: usize,
    /// In Base64.
    token_bytes: String,
}

#[derive(Deserialize)]
struct RankedSpecial {
    rank: usize,
    token_str: String,
}

impl Settings {
    pub fn read(folder: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct OnlySettings {
            config: Settings,
        }
        parse(folder).map(|OnlySettings { config }| config)
    }

    /// The chat format that the version stands for, as a template. It is `None` for a version that we do not know.
    pub fn chat_template(&self) -> Option<String> {
        let has_system_tokens = match self.version.as_str() {
            "v3" => false,
            "v7" | "v11" | "v13" => true,
            _ => return None,
        };
        Some(format!("{{%- set has_system_tokens = {has_system_tokens} %}}\n{}", include_str!("tekken.jinja")))
    }
}

impl Tekken {
    pub fn read(folder: &Path) -> Result<Self> {
        parse(folder)
    }

    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let (special, ordinary) = (self.special_tokens()?, self.ordinary_tokens()?);
        let mut vocabulary = Vocab::default();
        for (id, token) in (0..).zip(special.iter().chain(&ordinary)) {
            if vocabulary.insert(token.clone(), id).is_some() {
                return Err(format!("it lists the token {token} twice").into());
            }
        }
        // As in tiktoken, a word that is itself a token is never split.
        let model = BPE::builder().vocab_and_merges(vocabulary, merges(&ordinary)).ignore_merges(true).build()?;
        let mut tokenizer = Tokenizer::new(model);
        tokenizer.with_pre_tokenizer(Some(pre_tokenizer(&self.config.pattern)?));
        tokenizer.with_decoder(Some(ByteLevel::default()));
        tokenizer.add_special_tokens(special.into_iter().map(|token| AddedToken::from(token, true)))?;
        Ok(tokenizer)
    }

    /// The special tokens in the order of their ids, with placeholders for the ids that are only reserved.
    fn special_tokens(&self) -> Result<Vec<String>> {
        let Settings { default_num_special_tokens: count, version, .. } = &self.config;
        let mut tokens = match &self.special_tokens {
            Some(listed) => {
                check_ranks("special_tokens", listed.iter().map(|token| token.rank))?;
                Vec::from_iter(listed.iter().map(|token| token.token_str.clone()))
            }
            None if ["v3", "v7"].contains(&version.as_str()) => {
                EARLY_SPECIAL_TOKENS.split(' ').map(str::to_owned).collect()
            }
            None => return Err(format!("special_tokens is missing, which version {version} needs").into()),
        };
        if !(tokens.len()..=MAX_SPECIAL_TOKENS).contains(count) {
            let least = tokens.len();
            let problem = format!("must be from {least} to {MAX_SPECIAL_TOKENS}, not {count}");
            return Err(format!("config.default_num_special_tokens {problem}").into());
        }
        tokens.extend((tokens.len()..*count).map(|id| format!("<SPECIAL_{id}>")));
        Ok(tokens)
    }

    /// The other tokens in the order of their ids, each spelled with one letter for a byte.
    fn ordinary_tokens(&self) -> Result<Vec<String>> {
        let Settings { default_vocab_size: size, default_num_special_tokens: special, .. } = self.config;
        let Some(used) = self.vocab.get(..size.saturating_sub(special)).filter(|used| used.len() >= 256) else {
            let (least, most) = (special + 256, special + self.vocab.len());
            return Err(format!("config.default_vocab_size must be from {least} to {most}, not {size}").into());
        };
        check_ranks("vocab", used.iter().map(|token| token.rank))?;
        let letters = byte_letters();
        let spell = |RankedBytes { rank, token_bytes }: &RankedBytes| {
            let invalid = |problem: String| format!("vocab: the token_bytes of rank {rank} {problem}");
            let bytes = STANDARD.decode(token_bytes).map_err(|error| invalid(format!("are not Base64: {error}")))?;
            if u8::try_from(*rank).is_ok_and(|byte| bytes != [byte]) {
                return Err(invalid(format!("must be the byte {rank}")).into());
            }
            if !(1..=MAX_TOKEN_BYTES).contains(&bytes.len()) {
                return Err(invalid(format!("must be 1 to {MAX_TOKEN_BYTES} bytes, not {}", bytes.len())).into());
            }
            Ok(bytes.into_iter().map(|byte| letters[usize::from(byte)]).collect())
        };
        used.iter().map(spell).collect()
    }
}

pub fn pre_tokenizer(pattern: &str) -> Result<PreTokenizerWrapper> {
    let words = Split::new(SplitPattern::Regex(pattern.into()), SplitDelimiterBehavior::Isolated, false);
    let words = words.map_err(|error| format!("config.pattern: {error}"))?;
    let bytes = ByteLevel::default().add_prefix_space(false).use_regex(false);
    Ok(Sequence::new(vec![words.into(), bytes.into()]).into())
}

/// The regular expression of a tokenizer whose steps are those of [`pre_tokenizer`].
pub fn pattern_of(tokenizer: &Tokenizer) -> Option<&str> {
    let PreTokenizerWrapper::Sequence(steps) = tokenizer.get_pre_tokenizer()? else { return None };
    match steps.as_ref() {
        [
            PreTokenizerWrapper::Split(Split { pattern: SplitPattern::Regex(pattern), .. }),
            PreTokenizerWrapper::ByteLevel(_),
        ] => Some(pattern),
        _ => None,
    }
}

fn parse<T: DeserializeOwned>(folder: &Path) -> Result<T> {
    Ok(serde_json::from_str(&read_optional(folder, FILE)?.ok_or("it is missing")?)?)
}

fn check_ranks(field: &str, ranks: impl Iterator<Item = usize>) -> Result<()> {
    match ranks.enumerate().find(|(place, rank)| place != rank) {
        Some((place, rank)) => {
            Err(format!("{field}: entry {place} has the rank {rank}, and ranks must count up").into())
        }
        None => Ok(()),
    }
}

/// tiktoken joins whichever neighbours make the token of the lowest rank. So every way to cut a token into two others
/// is a merge, and the merges come in the order of the tokens that they make.
fn merges(tokens: &[String]) -> Merges {
    let ranks: HashMap<&str, usize> = tokens.iter().map(String::as_str).zip(0..).collect();
    let mut merges = Merges::new();
    for token in tokens {
        let halves = token.char_indices().skip(1).map(|(at, _)| token.split_at(at));
        let mut cuts = Vec::from_iter(halves.filter_map(|(left, right)| Some((*ranks.get(left)?, *ranks.get(right)?))));
        cuts.sort_unstable();
        merges.extend(cuts.into_iter().map(|(left, right)| (tokens[left].clone(), tokens[right].clone())));
    }
    merges
}

/// The letter for each byte in a byte-level vocabulary. A printable byte is itself, and the others count up from U+0100.
fn byte_letters() -> Vec<char> {
    let mut spare = '\u{100}'..;
    let letter = |byte: u8| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae.. => Some(char::from(byte)),
        _ => spare.next(),
    };
    (0..=u8::MAX).filter_map(letter).collect()
}
