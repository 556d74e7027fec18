//! Separates a reasoning model's thoughts from its answer, as its text streams in.
//!
//! ```text
//! "\n<think>\nLet me see.\n</think>\n\nParis."
//!  |Opening |   Thought           |Gap|Answer
//! ```
//!
//! A reply has thoughts only if it begins with `<think>` or its input ends with it. Elsewhere the tag is plain text.
//! Mistral's special tokens `[THINK]` and `[/THINK]` count as those tags.

use crate::{Error, ModelInput, Tokenizer};

pub(crate) const THINK_START: &str = "<think>";
pub(crate) const THINK_END: &str = "</think>";
/// How Qwen3 and DeepSeek-R1 end their thoughts.
const CLOSING: &str = "\n</think>\n\n";
pub(crate) const MISTRAL_THINK_START: &str = "[THINK]";
pub(crate) const MISTRAL_THINK_END: &str = "[/THINK]";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// It is not yet known whether the reply begins with `<think>`.
    Opening,
    Thought,
    /// The white space between the thoughts and the answer.
    Gap,
    Answer,
}

pub(crate) struct ReasoningParser {
    phase: Phase,
    is_opened_by_input: bool,
    /// Text that is held back, since it may be part of a tag or the white space beside one.
    held: String,
    has_begun: bool,
    /// The thoughts that have not been taken yet.
    pub thoughts: String,
}

impl ReasoningParser {
    /// A parser that treats all text as the answer.
    pub fn none() -> Self {
        Self { phase: Phase::Answer, ..Self::new(false) }
    }

    pub fn new(is_opened_by_input: bool) -> Self {
        Self {
            phase: Phase::Opening,
            is_opened_by_input,
            held: String::new(),
            has_begun: false,
            thoughts: String::new(),
        }
    }

    pub fn phase(&self) -> Phase {
        if self.phase == Phase::Opening && self.is_opened_by_input { Phase::Thought } else { self.phase }
    }

    /// Takes the next piece of text, and appends to `answer` whatever is now certain to belong to the answer.
    pub fn push(&mut self, text: &str, answer: &mut String) {
        if self.phase == Phase::Answer {
            return answer.push_str(text);
        }
        self.held += text;
        if self.phase == Phase::Opening {
            match self.held.trim_start().strip_prefix(THINK_START) {
                Some(rest) => (self.held, self.phase) = (rest.into(), Phase::Thought),
                None if THINK_START.starts_with(self.held.trim_start()) => {}
                None => self.phase = if self.is_opened_by_input { Phase::Thought } else { Phase::Answer },
            }
        }
        if self.phase == Phase::Thought {
            if let Some(end) = self.held.find(THINK_END) {
                self.think(end);
                (self.held, self.phase) = (self.held.trim_start()[THINK_END.len()..].into(), Phase::Gap);
            } else {
                self.think(
                    self.held
                        .rfind('<')
                        .filter(|&at| THINK_END.starts_with(&self.held[at..]))
                        .unwrap_or(self.held.len()),
                );
            }
        }
        if self.phase == Phase::Gap {
            self.held = self.held.trim_start().into();
            self.phase = if self.held.is_empty() { Phase::Gap } else { Phase::Answer };
        }
        if self.phase == Phase::Answer {
            answer.push_str(&std::mem::take(&mut self.held));
        }
    }

    /// Releases the text that was held back, once the reply has ended.
    pub fn flush(&mut self, answer: &mut String) {
        if self.phase() == Phase::Thought {
            self.think(self.held.len());
        } else {
            answer.push_str(&self.held);
        }
        self.held.clear();
    }

    /// Moves the held text before `end` to the thoughts, except for its trailing white space.
    fn think(&mut self, end: usize) {
        let certain = self.held[..end].trim_end();
        self.thoughts += if self.has_begun { certain } else { certain.trim_start() };
        self.has_begun |= !certain.is_empty();
        self.held.drain(..certain.len());
    }
}

/// Whether a model's input ends with `<think>`, as it does under DeepSeek-R1's template.
pub fn opens_thought(input: &str) -> bool {
    input.trim_end().ends_with(THINK_START)
}

impl ModelInput {
    /// Ends the input with an empty `<think>` block, in place of any open one, so that the answer comes next.
    pub(crate) fn skip_thought(&mut self, tokenizer: &Tokenizer) -> Result<(), Error> {
        let start =
            if opens_thought(&self.text) { self.text.trim_end().len() - THINK_START.len() } else { self.text.len() };
        let opened = tokenizer.encode_bare(&self.text[start..])?;
        let rest = if self.tokens.ends_with(&opened) {
            self.tokens.truncate(self.tokens.len() - opened.len());
            self.text.truncate(start);
            match tokenizer.thinks_in_brackets() {
                true => format!("{MISTRAL_THINK_START}{MISTRAL_THINK_END}"),
                false => format!("{THINK_START}\n{CLOSING}"),
            }
        } else {
            CLOSING.into()
        };
        self.tokens.extend(tokenizer.encode_bare(&rest)?);
        self.text += &rest;
        Ok(())
    }
}

impl Tokenizer {
    /// The id of `<think>`, if it is a single token.
    pub fn thought_token(&self) -> Option<u32> {
        let tag = if self.thinks_in_brackets() { MISTRAL_THINK_START } else { THINK_START };
        let [token] = self.encode_bare(tag).ok()?[..] else { return None };
        Some(token)
    }

    /// The tokens that end a thought and lead to the answer.
    pub fn closing_of_thought(&self) -> Result<Vec<u32>, Error> {
        self.encode_bare(if self.thinks_in_brackets() { MISTRAL_THINK_END } else { CLOSING })
    }

    /// A fine-tune that added `<think>` uses that, although it still has its base's tokens.
    fn thinks_in_brackets(&self) -> bool {
        self.special_token(MISTRAL_THINK_END).is_some() && self.encode_bare(THINK_START).is_ok_and(|it| it.len() > 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thoughts_and_answer_are_the_same_however_the_text_is_cut() {
        for (is_opened, text, thoughts, answer) in [
            (false, "\n<think>\n歪 < b\n\nc </t\n</think>\n\nYes </think>\n", "歪 < b\n\nc </t", "Yes </think>\n"),
            (false, "<think>\n\n</think>\n\nYes", "", "Yes"),
            (false, "<think>Hm, </thi", "Hm, </thi", ""),
            (false, " Yes, <think>a</think>", "", " Yes, <think>a</think>"),
            (false, " <thin", "", " <thin"),
            (true, "Hm.\n</think>Yes", "Hm.", "Yes"),
            (true, "<think>Hm.</think> Yes", "Hm.", "Yes"),
            (true, "<", "<", ""),
        ] {
            for size in 1..=text.len() {
                let (mut parser, mut said) = (ReasoningParser::new(is_opened), String::new());
                for piece in Vec::from_iter(text.chars()).chunks(size) {
                    parser.push(&String::from_iter(piece), &mut said);
                }
                parser.flush(&mut said);
                assert_eq!([parser.thoughts, said], [thoughts, answer], "{text:?} in pieces of {size}");
            }
        }
    }
}
