//! Tokenizes a reward model's or classifier's input: one text, or a pair such as a conversation and a reply.

use std::path::Path;

use gauntlet_checkpoint::Checkpoint;
use tokenizers::{Encoding, PostProcessor, Token};

use crate::files::Files;
use crate::tokenizer::id_count;
use crate::{Conversation, Error, MAX_BYTES_PER_TOKEN, Passage, Role, Segment, Tokenizer, Transcriber, Turn, input};

/// How many tokens of a conversation are read by a reward model that has no chat template.
const CONTEXT_TOKENS: usize = 256;

pub struct PassageTokenizer {
    reader: Reader,
    gives_segments: bool,
    max_tokens: usize,
    /// The tokens left for the two texts together, after the special tokens around them.
    room: usize,
}

enum Reader {
    Encoder(Box<tokenizers::Tokenizer>),
    Decoder(Box<Tokenizer>),
    Trained(Box<Transcriber>),
}

/// A text that is tokenized once, and can then be the first text of any number of passages.
pub struct Text {
    tokens: Vec<u32>,
    /// Whether the text was truncated.
    cut: bool,
}

impl PassageTokenizer {
    pub fn of(checkpoint: &Checkpoint) -> Result<Self, Error> {
        let (architecture, folder) = (checkpoint.architecture(), checkpoint.folder());
        let Some(head) = checkpoint.trained_head() else {
            return Self::load(folder, architecture.context, architecture.is_causal());
        };
        let max_tokens = architecture.context.min(Passage::MAX_TOKENS);
        let transcriber = Transcriber::new(checkpoint, head.config.input.clone())?;
        Ok(Self { reader: Reader::Trained(Box::new(transcriber)), gives_segments: true, max_tokens, room: max_tokens })
    }

    /// `context` is the model's context length, in tokens.
    pub fn load(folder: &Path, context: usize, causal: bool) -> Result<Self, Error> {
        let files = Files::read(folder)?;
        let (reader, framing) = if causal {
            let tokenizer = Tokenizer::load(folder)?;
            let framing = tokenizer.frame(&[]).len();
            (Reader::Decoder(Box::new(tokenizer)), framing)
        } else {
            let mut tokenizer = files.assemble()?.tokenizer;
            // A `[SEP]` in someone's message must be tokenized as plain text.
            tokenizer.set_encode_special_tokens(true);
            let framing = tokenizer.get_post_processor().map_or(0, |processor| processor.added_tokens(true));
            (Reader::Encoder(Box::new(tokenizer)), framing)
        };
        let max_tokens = context.min(Passage::MAX_TOKENS);
        if (framing == 0 && !causal) || framing + 2 > max_tokens {
            let problem = "it cannot frame a pair of texts for this model".into();
            return Err(Error::File { file: "tokenizer.json", problem });
        }
        Ok(Self { reader, gives_segments: files.gives_segments(), max_tokens, room: max_tokens - framing })
    }

    pub fn is_trained(&self) -> bool {
        matches!(self.reader, Reader::Trained(_))
    }

    pub fn max_tokens(&self) -> usize {
        self.max_tokens
    }

    /// One more than the highest token id.
    pub fn size(&self) -> usize {
        match &self.reader {
            Reader::Encoder(tokenizer) => id_count(tokenizer),
            Reader::Decoder(tokenizer) => tokenizer.size(),
            Reader::Trained(transcriber) => transcriber.size(),
        }
    }

    /// Builds one passage per candidate: the conversation, then the candidate. A decoder with a chat template reads the
    /// conversation through it, with no system message, as such models are trained. A trained scorer reads a
    /// transcript, and other models read the last `sender: message` lines.
    pub fn replies(&self, conversation: &Conversation, candidates: &[String]) -> Result<Vec<Passage>, Error> {
        let (turns, context_tokens) = (&conversation.turns, CONTEXT_TOKENS.min(self.room * 3 / 4));
        match &self.reader {
            Reader::Trained(transcriber) => return transcriber.passages(conversation, candidates),
            Reader::Decoder(tokenizer) if tokenizer.has_chat_template() => {
                let turns = Vec::from_iter(turns.iter().filter(|turn| turn.role != Role::System).cloned());
                let replies = input::with_replies(tokenizer, &turns, self.room * 3 / 4, candidates, self.max_tokens)?;
                return replies.into_iter().map(Passage::causal).collect();
            }
            _ => {}
        }
        let lines: Vec<_> = turns.iter().map(|turn| format!("{}: {}", turn.sender, turn.message)).collect();
        let text = lines.join("\n");
        let tail = &text[text.ceil_char_boundary(text.len().saturating_sub(CONTEXT_TOKENS * MAX_BYTES_PER_TOKEN))..];
        let tokens = self.tokenize(tail)?;
        let context = &tokens[tokens.len().saturating_sub(context_tokens)..];
        let passage =
            |candidate: &String| self.frame(context, Some(&self.second(candidate, self.room - context.len())?.tokens));
        candidates.iter().map(passage).collect()
    }

    /// Tokenizes as much of the start of `text` as the model can read.
    pub fn text(&self, text: &str) -> Result<Text, Error> {
        // A single text needs fewer special tokens than a pair, so it may be longer than `room`.
        self.start_of(text, self.max_tokens)
    }

    /// Builds a passage of `first` and an optional `second`, and says whether `first` was truncated. `second` gets the
    /// room that `first` leaves, or half of the room if that is more, and is refused if it does not fit.
    pub fn passage(&self, first: &Text, second: Option<&str>) -> Result<(Passage, bool), Error> {
        if let Reader::Trained(transcriber) = &self.reader {
            let text = transcriber.tokenizer.decode(&first.tokens)?;
            let (message, reply) = second.map_or_else(|| (String::new(), text.clone()), |it| (text.clone(), it.into()));
            let turns = vec![Turn { role: Role::User, sender: String::new(), message }];
            let passage = transcriber.passages(&Conversation { turns, ..Conversation::default() }, &[reply])?.remove(0);
            let read =
                passage.segments.iter().filter(|&&it| it == Segment::Message as u32 || it == Segment::Reply as u32);
            let cut = first.cut || read.count() + 1 < first.tokens.len();
            return Ok((passage, cut));
        }
        let most = self.room.saturating_sub(first.tokens.len()).max(self.room / 2);
        let second = second.map(|second| self.second(second, most)).transpose()?;
        if second.as_ref().is_some_and(|second| second.cut) {
            return Err(Error::TooLong(most));
        }
        let room = match (&second, &self.reader) {
            (None, Reader::Encoder(tokenizer)) => {
                self.max_tokens - tokenizer.get_post_processor().map_or(0, |processor| processor.added_tokens(false))
            }
            _ => self.room - second.as_ref().map_or(0, |second| second.tokens.len()),
        };
        let cut = first.cut || first.tokens.len() > room;
        let first = &first.tokens[..first.tokens.len().min(room)];
        Ok((self.frame(first, second.as_ref().map(|second| second.tokens.as_slice()))?, cut))
    }

    /// Tokenizes the second text of a pair. For a decoder, a newline separates it from the first.
    fn second(&self, text: &str, most: usize) -> Result<Text, Error> {
        match self.reader {
            Reader::Encoder(_) => self.start_of(text, most),
            Reader::Decoder(_) | Reader::Trained(_) => self.start_of(&format!("\n{text}"), most),
        }
    }

    fn start_of(&self, text: &str, most: usize) -> Result<Text, Error> {
        let head = &text[..text.floor_char_boundary(most * MAX_BYTES_PER_TOKEN)];
        let mut tokens = self.tokenize(head)?;
        let cut = head.len() < text.len() || tokens.len() > most;
        tokens.truncate(most);
        Ok(Text { tokens, cut })
    }

    fn tokenize(&self, text: &str) -> Result<Vec<u32>, Error> {
        match &self.reader {
            Reader::Encoder(tokenizer) => Ok(tokenizer.encode_fast(text, false)?.get_ids().to_vec()),
            Reader::Decoder(tokenizer) => tokenizer.encode_bare(&tokenizer.guard(text)),
            Reader::Trained(transcriber) => transcriber.tokenizer.encode_bare(&transcriber.tokenizer.guard(text)),
        }
    }

    fn frame(&self, first: &[u32], second: Option<&[u32]>) -> Result<Passage, Error> {
        let tokenizer = match &self.reader {
            Reader::Encoder(tokenizer) => tokenizer,
            Reader::Decoder(tokenizer) => {
                return Passage::causal(tokenizer.frame(&[first, second.unwrap_or_default()].concat()));
            }
            Reader::Trained(_) => unreachable!("a transcriber frames its own passages"),
        };
        let encoding = |ids: &[u32], segment| {
            Encoding::from_tokens(ids.iter().map(|&id| Token::new(id, String::new(), (0, 0))).collect(), segment)
        };
        let framed = tokenizer.post_process(encoding(first, 0), second.map(|second| encoding(second, 1)), true)?;
        let segments = if self.gives_segments { framed.get_type_ids().to_vec() } else { vec![0; framed.len()] };
        Ok(Passage { tokens: framed.get_ids().to_vec(), segments })
    }
}
