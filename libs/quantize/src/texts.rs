//! The text that calibration reads, and the other text that the gate reads.

use std::collections::HashSet;

use gauntlet_checkpoint::{Checkpoint, QuestionType};
use gauntlet_requests::{Settings, conversations};
use gauntlet_text::{Conversation, DecisionPrompt, Formatter, Overflow, Passage, PassageTokenizer, Style, Tokenizer};

use crate::{Error, Options, decisions};

const CALIBRATION_TOKENS: usize = 12_288;
const GATE_TOKENS: usize = 2048;
/// A classifier gives one distribution for a passage, not for each token, so its gate reads more.
const CLASSIFIER_GATE_TOKENS: usize = 4096;
/// A decision model gives one for a question, whose prompt is longer than such a passage.
const DECISION_GATE_TOKENS: usize = 8192;
/// One conversation in this many is held out of calibration, for the gate.
const HELD_OUT: u8 = 5;
const BUILT_IN_TOKENS: usize = 512;

#[derive(Default)]
pub struct Text {
    pub passages: Vec<Passage>,
    /// For a decision model, the type of each passage's question.
    pub question_types: Vec<QuestionType>,
    /// How many of its tokens are from the user's conversations.
    pub own_tokens: usize,
    /// How many more tokens it takes.
    pub room: usize,
}

impl Text {
    pub fn tokens(&self) -> usize {
        self.passages.iter().map(|passage| passage.tokens.len()).sum()
    }
}

pub struct Texts {
    pub calibration: Text,
    pub gate: Text,
}

impl Texts {
    /// Takes the user's conversations first, and then built-in ones until there are enough.
    pub fn read(checkpoint: &Checkpoint, options: &Options) -> Result<Self, Error> {
        let reader = Reader::new(checkpoint, options)?;
        let gate_tokens = match reader {
            Reader::Chat { .. } => GATE_TOKENS,
            Reader::Classifier(_) => CLASSIFIER_GATE_TOKENS,
            Reader::Decision { .. } => DECISION_GATE_TOKENS,
        };
        let [mut calibration, mut gate] =
            [CALIBRATION_TOKENS, gate_tokens].map(|room| Text { room, ..Text::default() });
        let (built_in, mut seen) = (conversations::for_calibration(), HashSet::new());
        let own = options.conversations.iter().map(|conversation| (conversation, true));
        for (index, (conversation, is_own)) in
            own.chain(built_in.iter().map(|conversation| (conversation, false))).enumerate()
        {
            let text = if is_held_out(conversation) { &mut gate } else { &mut calibration };
            if text.room == 0 {
                continue;
            }
            for (passage, question_type) in reader.passages(conversation, is_own, index)? {
                if passage.tokens.iter().any(|&token| token as usize >= checkpoint.architecture().vocabulary()) {
                    return Err(
                        gauntlet_requests::Invalid("its tokenizer has more tokens than its vocab_size".into()).into()
                    );
                }
                if text.room > 0 && seen.insert(passage.tokens.clone()) {
                    text.room = text.room.saturating_sub(passage.tokens.len());
                    text.own_tokens += if is_own { passage.tokens.len() } else { 0 };
                    text.passages.push(passage);
                    text.question_types.extend(question_type);
                }
            }
        }
        if calibration.passages.is_empty() || gate.passages.is_empty() {
            let context = checkpoint.architecture().context;
            let problem = format!("its context of {context} tokens is too short for the text that measures it");
            return Err(gauntlet_requests::Invalid(problem).into());
        }
        Ok(Self { calibration, gate })
    }

    /// `calibrated` says whether the calibration text counts.
    pub fn digest(&self, calibrated: bool) -> String {
        let mut digest = blake3::Hasher::new();
        for passage in self.gate.passages.iter().chain(self.calibration.passages.iter().filter(|_| calibrated)) {
            digest.update(blake3::hash(bytemuck::cast_slice(&passage.tokens)).as_bytes());
        }
        digest.finalize().to_string()
    }
}

/// The choice depends only on how a conversation begins, so that two exports of one conversation fall on the same side.
fn is_held_out(conversation: &Conversation) -> bool {
    let opening: Vec<_> = conversation.turns.iter().take(2).map(|turn| turn.message.as_str()).collect();
    blake3::hash(format!("{}\n{}", conversation.memory, opening.join("\n")).as_bytes()).as_bytes()[0]
        .is_multiple_of(HELD_OUT)
}

enum Reader {
    Chat { tokenizer: Box<Tokenizer>, settings: Box<Settings>, context: usize },
    Classifier(PassageTokenizer),
    Decision { prompt: Box<DecisionPrompt>, context: usize },
}

impl Reader {
    fn new(checkpoint: &Checkpoint, options: &Options) -> Result<Self, Error> {
        let (architecture, folder) = (checkpoint.architecture(), checkpoint.folder());
        if architecture.is_decision_model() {
            return Ok(Self::Decision {
                prompt: Box::new(DecisionPrompt::of(checkpoint)?),
                context: architecture.context,
            });
        }
        if architecture.classes.is_some() {
            return Ok(Self::Classifier(PassageTokenizer::of(checkpoint)?));
        }
        let tokenizer = Box::new(Tokenizer::load(folder)?);
        let settings = Box::new(Settings::resolve(&options.chat, tokenizer.has_chat_template())?);
        Ok(Self::Chat { tokenizer, settings, context: architecture.context.min(Passage::MAX_TOKENS) })
    }

    fn passages(
        &self,
        conversation: &Conversation,
        is_own: bool,
        index: usize,
    ) -> Result<Vec<(Passage, Option<QuestionType>)>, Error> {
        let (tokenizer, settings, context) = match self {
            Self::Chat { tokenizer, settings, context } => (tokenizer, settings, *context),
            Self::Decision { prompt, context } => {
                return decisions::passages(prompt, conversation, is_held_out(conversation), index, *context);
            }
            Self::Classifier(tokenizer) => {
                let reply = |turns: &[gauntlet_text::Turn]| {
                    let message = Conversation { turns: turns[..1].to_vec(), ..Conversation::default() };
                    tokenizer.replies(&message, &[turns[1].message.clone()])
                };
                let passages = conversation.turns.windows(2).map(reply).collect::<Result<Vec<_>, _>>()?;
                return Ok(passages.into_iter().flatten().map(|passage| (passage, None)).collect());
            }
        };
        let render = |style: &Style, budget| style.render(tokenizer, conversation, budget, Overflow::Cut { step: 1 });
        let tokens = if is_own {
            render(&settings.style, settings.max_input_tokens.min(context))?.tokens
        } else {
            // Built-in text ignores the submission's formatter, so that changing the formatter does not make a new
            // artifact.
            let plain = Style::Formatter(Formatter::default());
            let templated = settings.style == Style::ChatTemplate && index.is_multiple_of(2);
            let mut tokens = render(if templated { &settings.style } else { &plain }, 8 * BUILT_IN_TOKENS)?.tokens;
            tokens.truncate(BUILT_IN_TOKENS.min(context));
            tokens
        };
        Ok(vec![(Passage { tokens, segments: Vec::new() }, None)])
    }
}
