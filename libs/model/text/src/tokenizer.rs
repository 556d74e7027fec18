//! A chat model's tokenizer, with its special tokens and chat template.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::path::Path;

use aho_corasick::AhoCorasick;
use tokenizers::{Decoder, Model, OffsetType, PreTokenizer};

use crate::Error;
use crate::chat_template::ChatTemplate;
use crate::files::{Assembled, Files, spelling};

/// A Unicode noncharacter, which is reserved for a program's internal use. Inserted into a special token's spelling, it
/// prevents the match, and it is removed before the text is split into tokens. So a user's `</s>` stays plain text,
/// even though the whole input is tokenized in one piece.
const GUARD: char = '\u{fdd0}';
/// Enough of a text's end to decide how what follows it is tokenized.
const TAIL_BYTES: usize = 64;
const IMPLIED_TEMPLATE: &str =
    "the model has no chat template, so Mistral's chat format for the version of its tekken.json stands in for one";

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    special_spellings: AhoCorasick,
    /// What the tokenizer puts before any text, such as a BOS token.
    opening: Vec<u32>,
    /// What the tokenizer puts after any text. Only a classifier's input gets these tokens.
    closing: Vec<u32>,
    /// An ordinary token and its text, which `decode_continuation` puts in front of other tokens.
    anchor: (Vec<u32>, String),
    eos_token: Option<u32>,
    size: usize,
    special_ids: HashSet<u32>,
    /// The byte behind each token such as `<0x0A>`. It is empty unless the decoder has byte fallback.
    fallback_bytes: HashMap<u32, u8>,
    is_byte_level: bool,
    unembedded: Vec<String>,
    chat_template: Option<ChatTemplate>,
    warnings: Vec<String>,
}

impl Tokenizer {
    /// A `config.json` in the folder decides the tokenizer's class, and which of its tokens the model can read.
    pub fn load(folder: &Path) -> Result<Self, Error> {
        Self::new(&Files::read(folder)?)
    }

    /// Loads `tokenizer.json` exactly as saved. A trained head must get the tokens that it was trained on, however a
    /// release of `transformers` would rebuild its backbone's tokenizer.
    pub fn load_as_saved(folder: &Path) -> Result<Self, Error> {
        Self::new(&Files::read(folder)?.with_saved_steps())
    }

    fn new(files: &Files<'_>) -> Result<Self, Error> {
        let Assembled { tokenizer: inner, unembedded, warning } = files.assemble()?;
        let (mut source, mut warnings) = (files.chat_template()?, Vec::from_iter(warning));
        if source.is_none() {
            source = files.implied_chat_template()?;
            warnings.extend(source.as_ref().map(|_| IMPLIED_TEMPLATE.into()));
        }
        let named = || files.named_tokens().filter_map(|(name, token)| Some((name, spelling(token)?)));
        let chat_template = source.map(|source| ChatTemplate::new(&source, named()));

        let added = inner.get_added_vocabulary().get_added_tokens_decoder();
        let reserved = added.values().filter(|token| token.special || is_turn_marker(&token.content));
        let special_spellings = AhoCorasick::new(reserved.map(|token| &token.content).chain(&unembedded))
            .map_err(|error| Error::Tokenizer(error.to_string()))?;
        let decodes_to = |token: &str, text: &str| {
            inner.get_decoder().is_some_and(|decoder| decoder.decode(vec![token.into()]).is_ok_and(|it| it == text))
        };
        let bytes = (0..=u8::MAX).filter_map(|byte| Some((inner.token_to_id(&format!("<0x{byte:02X}>"))?, byte)));
        let probe = inner.encode("a", true)?;
        let (ids, framing) = (probe.get_ids(), probe.get_special_tokens_mask());
        let start = framing.iter().position(|&added| added == 0).unwrap_or(ids.len());
        let end = framing.iter().rposition(|&added| added == 0).map_or(ids.len(), |last| last + 1);
        Ok(Self {
            opening: ids[..start].to_vec(),
            closing: ids[end..].to_vec(),
            anchor: (ids[start..end].to_vec(), inner.decode(&ids[start..end], false)?),
            eos_token: files.special_token("eos_token").and_then(|token| inner.token_to_id(token)),
            size: ids.iter().map(|&id| id as usize + 1).fold(id_count(&inner), usize::max),
            special_ids: added.iter().filter(|(_, token)| token.special).map(|(&id, _)| id).collect(),
            fallback_bytes: if decodes_to("<0x41>", "A") { bytes.collect() } else { HashMap::new() },
            is_byte_level: decodes_to("Ã©", "é"),
            inner,
            special_spellings,
            unembedded,
            chat_template,
            warnings,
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
        self.chat_template.as_ref().ok_or_else(|| Error::ChatTemplate("it has none".into()))
    }

    /// The markers with which the chat template ends the bot's turn. They come from the template because a fine-tune's
    /// configs often name only its base's EOS.
    pub fn end_of_turn(&self) -> Result<Vec<String>, Error> {
        let added = self.inner.get_added_vocabulary().get_vocab().keys().filter(|token| !token.trim().is_empty());
        self.chat_template()?.end_of_turn(|text| {
            added.clone().filter(|token| text.starts_with(*token)).max_by_key(|it| it.len()).cloned()
        })
    }

    /// Describes each rewrite that is applied to conversations to suit the chat template.
    pub fn template_rewrites(&self) -> Result<Vec<String>, Error> {
        let rewrites = self.chat_template()?.rewrites()?;
        Ok(rewrites.into_iter().map(|rewrite| format!("the model's chat template {rewrite}")).collect())
    }

    /// Added tokens that the model has no embedding for, as when a trainer adds `[PAD]` and does not resize.
    pub fn unembedded(&self) -> &[String] {
        &self.unembedded
    }

    /// Choices in how the tokenizer's files are read that may surprise the model's owner.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The id of the special token that is spelled `word`.
    pub fn special_token(&self, word: &str) -> Option<u32> {
        self.inner.token_to_id(word).filter(|_| self.inner.get_added_vocabulary().is_special_token(word))
    }

    /// Tokenizes a raw prompt. If the tokenizer adds a BOS, none is added to a text that already begins with one.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Error> {
        let tokens = self.encode_bare(text)?;
        Ok(if tokens.starts_with(&self.opening) { tokens } else { [self.opening.as_slice(), &tokens].concat() })
    }

    /// Tokenizes `text` as it would be after `before`. Special tokens in `text` are treated as plain text.
    pub fn encode_after(&self, before: &str, text: &str) -> Result<Vec<u32>, Error> {
        let (tail, text) =
            (&before[before.ceil_char_boundary(before.len().saturating_sub(TAIL_BYTES))..], self.guard(text));
        match self.encode_bare(&format!("{tail}{text}"))?.strip_prefix(self.encode_bare(tail)?.as_slice()) {
            Some(own) => Ok(own.to_vec()),
            // A token would span the boundary, but the tokens of `before` can no longer change.
            None => self.encode_bare(&text),
        }
    }

    /// Tokenizes a user's text as a raw prompt. Special tokens in it are treated as plain text.
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>, Error> {
        self.encode(&self.guard(text))
    }

    pub(crate) fn opening(&self) -> &[u32] {
        &self.opening
    }

    pub(crate) fn closing(&self) -> &[u32] {
        &self.closing
    }

    pub(crate) fn frame(&self, tokens: &[u32]) -> Vec<u32> {
        [&self.opening, tokens, &self.closing].concat()
    }

    /// Tokenizes without adding BOS or EOS. Guards are removed after the special tokens have been matched.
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

    /// Inserts a [`GUARD`] into each special token in a user's text, so that it is tokenized as plain text.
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

    /// One token's text, as it reads in the middle of a reply.
    pub fn spell(&self, token: u32) -> Result<String, Error> {
        self.decode_continuation(&[token], true)
    }

    /// Decodes `tokens`. Some decoders drop a leading space, so tokens that follow text are decoded after the anchor.
    pub(crate) fn decode_continuation(&self, tokens: &[u32], follows_text: bool) -> Result<String, Error> {
        let (anchor, before) = &self.anchor;
        if follows_text && let Some(own) = self.decode(&[anchor, tokens].concat())?.strip_prefix(before) {
            return Ok(own.to_owned());
        }
        self.decode(tokens)
    }

    /// Whether a token appears in a reply's text. Special tokens and ids outside the vocabulary do not.
    pub(crate) fn is_text(&self, token: u32) -> bool {
        !self.special_ids.contains(&token) && self.inner.id_to_token(token).is_some()
    }

    pub(crate) fn fallback_byte(&self, token: u32) -> Option<u8> {
        self.fallback_bytes.get(&token).copied()
    }

    /// Whether the tokenizer is byte-level, so that a token may begin or end in the middle of a character.
    pub(crate) fn is_byte_level(&self) -> bool {
        self.is_byte_level
    }
}

/// Whether a token looks like `<|im_end|>`. Trainers often add these without marking them special, and a user must
/// still not be able to end a turn by typing one.
fn is_turn_marker(token: &str) -> bool {
    token.starts_with("<|") || token.starts_with("<｜")
}

pub(crate) fn id_count(tokenizer: &tokenizers::Tokenizer) -> usize {
    tokenizer.get_vocab(true).into_values().max().map_or(0, |highest| highest as usize + 1)
}
