//! The input of a trained scorer's backbone: a plain transcript, with each token labelled by its segment.
//!
//! ```text
//! Persona: Mara runs a bakery.
//! User: Hello!
//! Assistant: Good morning.
//! User: Why is my bread dense?        the message
//! Assistant: Let it rise for longer.  the reply
//!
//! Is this reply helpful? Answer:      the closing
//! ```
//!
//! No chat template is used, so any model can be a backbone. No name is shown, so a judge stays blind.

use gauntlet_checkpoint::{Checkpoint, HeadInput};

use crate::{Conversation, Error, MAX_BYTES_PER_TOKEN, Passage, Role, Segment, Tokenizer, Turn};

pub struct Transcriber {
    pub(crate) tokenizer: Tokenizer,
    input: HeadInput,
    /// The longest passage. The text before the reply is cut to half of it.
    max_tokens: usize,
    /// The tokens that end a passage, such as the `[SEP]` that an encoder has always seen there.
    ending: Vec<u32>,
}

impl Transcriber {
    pub fn new(backbone: &Checkpoint, input: HeadInput) -> Result<Self, Error> {
        let (architecture, tokenizer) = (backbone.architecture(), Tokenizer::load_as_saved(backbone.folder())?);
        let ending = if architecture.is_causal() { Vec::new() } else { tokenizer.closing().to_vec() };
        Ok(Self { tokenizer, input, max_tokens: architecture.context.min(Passage::MAX_TOKENS), ending })
    }

    /// One more than the highest token id.
    pub fn size(&self) -> usize {
        self.tokenizer.size()
    }

    pub fn passages(&self, conversation: &Conversation, replies: &[String]) -> Result<Vec<Passage>, Error> {
        let mut closing = self.tokenizer.encode_bare(&self.tokenizer.guard(&self.input.closing))?;
        closing.truncate(self.max_tokens / 8);
        closing.extend(&self.ending);
        let context = self.context(conversation)?;
        let room = self.input.reply_tokens.min(self.max_tokens.saturating_sub(context.tokens.len() + closing.len()));
        let with_reply = |reply: &String| {
            let mut passage = context.clone();
            passage.extend(&self.start_of(reply, room)?, Segment::Reply);
            passage.extend(&closing, Segment::Closing);
            Ok(passage)
        };
        replies.iter().map(with_reply).collect()
    }

    fn context(&self, Conversation { memory, prompt, turns, .. }: &Conversation) -> Result<Passage, Error> {
        let HeadInput { persona_tokens, history_tokens, message_tokens, .. } = self.input;
        let (message, earlier) = match turns.split_last() {
            Some((last, earlier)) if last.role != Role::Bot => (last.message.as_str(), earlier),
            _ => ("", turns.as_slice()),
        };
        let mut passage = Passage { tokens: Vec::new(), segments: Vec::new() };
        let persona = self.start_of(&format!("{memory} {prompt}"), persona_tokens)?;
        if !persona.is_empty() {
            passage.extend(&[self.tokenizer.encode_bare("Persona:")?, persona].concat(), Segment::Context);
        }
        passage.extend(&self.history(earlier, history_tokens)?, Segment::Context);
        passage.extend(&self.speaker(Role::User)?, Segment::Context);
        passage.extend(&self.both_ends_of(message, message_tokens)?, Segment::Message);
        passage.extend(&self.speaker(Role::Bot)?, Segment::Context);

        let (opening, cut) = (self.tokenizer.opening(), passage.tokens.len().saturating_sub(self.max_tokens / 2));
        passage.tokens.splice(..cut, opening.iter().copied());
        passage.segments.splice(..cut, opening.iter().map(|_| Segment::Context as u32));
        Ok(passage)
    }

    /// Tokenizes the newest turns that fit in `most` tokens. The oldest of them may lose its start.
    fn history(&self, turns: &[Turn], most: usize) -> Result<Vec<u32>, Error> {
        let mut tokens = Vec::new();
        for turn in turns.iter().rev() {
            let speaker = self.speaker(turn.role)?;
            let Some(room @ 1..) = most.checked_sub(tokens.len() + speaker.len()) else { break };
            tokens = [speaker, self.end_of(&turn.message, room)?, tokens].concat();
        }
        Ok(tokens)
    }

    fn speaker(&self, role: Role) -> Result<Vec<u32>, Error> {
        self.tokenizer.encode_bare(if role == Role::Bot { "\nAssistant:" } else { "\nUser:" })
    }

    /// Truncates a long message in the middle, since its request is usually at the start or at the end.
    fn both_ends_of(&self, text: &str, most: usize) -> Result<Vec<u32>, Error> {
        let mut tokens = self.start_of(text, most + 1)?;
        if tokens.len() > most {
            tokens.truncate(most / 2);
            tokens.extend(self.end_of(text, most / 2)?);
        }
        Ok(tokens)
    }

    fn start_of(&self, text: &str, most: usize) -> Result<Vec<u32>, Error> {
        let text = text.trim();
        let mut tokens = self.words(&text[..text.floor_char_boundary(most * MAX_BYTES_PER_TOKEN)])?;
        tokens.truncate(most);
        Ok(tokens)
    }

    fn end_of(&self, text: &str, most: usize) -> Result<Vec<u32>, Error> {
        let text = text.trim();
        let mut tokens =
            self.words(&text[text.ceil_char_boundary(text.len().saturating_sub(most * MAX_BYTES_PER_TOKEN))..])?;
        Ok(tokens.split_off(tokens.len().saturating_sub(most)))
    }

    fn words(&self, text: &str) -> Result<Vec<u32>, Error> {
        if text.is_empty() {
            return Ok(Vec::new());
        }
        self.tokenizer.encode_bare(&format!(" {}", self.tokenizer.guard(text)))
    }
}
