//! A chat model's tokenizer, with its special tokens and chat template.

use std::borrow::Cow;
use std::path::Path;

use aho_corasick::AhoCorasick;

use tokenizers::{Model, OffsetType, PreTokenizer};

use crate::Error;
use crate::chat_template::ChatTemplate;
use crate::files::Files;

/// A noncharacter, which Unicode sets aside for a program's own use. Placed inside a special token's spelling
/// it stops the match, and it is removed before the text is split into tokens. So a user's `</s>` stays text,
/// though the whole input is tokenized in one piece.
const GUARD: char = '\u{fdd0}';
/// Enough of a text's end to decide how what follows it is tokenized.
const TAIL_BYTES: usize = 64;

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    special_spellings: AhoCorasick,
    /// What the tokenizer puts before any text, such as a BOS token.
    opening: Vec<u32>,
    /// What it puts after any text. Only a classifier gets these.
    closing: Vec<u32>,
    /// An ordinary token, with its text.
    anchor: (Vec<u32>, String),
    eos_token: Option<u32>,
    size: usize,
    /// A broken template matters only to those who use it.
    chat_template: Option<Result<ChatTemplate, String>>,
}

impl Tokenizer {
    pub fn load(folder: &Path) -> Result<Self, Error> {
        let files = Files::read(folder)?;
        let (inner, named) = (files.tokenizer()?, |role: &str| files.special_token(role));
        let chat_template = files.chat_template()?.map(|source| ChatTemplate::new(source, named));

        let special =
            inner.get_added_tokens_decoder().into_values().filter(|token| token.special).map(|token| token.content);
        let special_spellings = AhoCorasick::new(special).map_err(|error| Error::Tokenizer(error.to_string()))?;
        let probe = inner.encode("a", true)?;
        let (ids, added) = (probe.get_ids(), probe.get_special_tokens_mask());
        let start = added.iter().position(|&added| added == 0).unwrap_or(ids.len());
        let end = added.iter().rposition(|&added| added == 0).map_or(ids.len(), |last| last + 1);
        Ok(Self {
            opening: ids[..start].to_vec(),
            closing: ids[end..].to_vec(),
            anchor: (ids[start..end].to_vec(), inner.decode(&ids[start..end], false)?),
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

    /// The tokens that `text` has when it follows `before`. All of it is text, whatever it spells.
    pub fn encode_after(&self, before: &str, text: &str) -> Result<Vec<u32>, Error> {
        let (tail, text) =
            (&before[before.ceil_char_boundary(before.len().saturating_sub(TAIL_BYTES))..], self.guard(text));
        match self.encode_bare(&format!("{tail}{text}"))?.strip_prefix(self.encode_bare(tail)?.as_slice()) {
            Some(own) => Ok(own.to_vec()),
            // The two share a token, but what came before is already fixed.
            None => self.encode_bare(&text),
        }
    }

    /// Tokenizes a user's text as a raw prompt. All of it is text, whatever it spells.
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>, Error> {
        self.encode(&self.guard(text))
    }

    pub(crate) fn opening(&self) -> &[u32] {
        &self.opening
    }

    pub(crate) fn frame(&self, tokens: &[u32]) -> Vec<u32> {
        [&self.opening, tokens, &self.closing].concat()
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

    /// One token's text. Some decoders drop a leading space at the start of a text, so it is decoded after another.
    pub fn spell(&self, token: u32) -> Result<String, Error> {
        let (anchor, before) = &self.anchor;
        let text = self.decode(&[anchor.as_slice(), &[token]].concat())?;
        text.strip_prefix(before).map_or_else(|| self.decode(&[token]), |own| Ok(own.to_owned()))
    }

    pub(crate) fn decode_plain(&self, tokens: &[u32]) -> Result<String, Error> {
        Ok(self.inner.decode(tokens, true)?)
    }
}

pub(crate) fn id_count(tokenizer: &tokenizers::Tokenizer) -> usize {
    tokenizer.get_vocab(true).into_values().max().map_or(0, |highest| highest as usize + 1)
}
