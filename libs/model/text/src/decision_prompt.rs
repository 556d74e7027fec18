//! A decision model's prompt: the state and the question, a segment for each option, and a closing query. Each segment
//! is tokenized alone, with no BOS. The wording is what the model was trained on, and must not change.

use gauntlet_checkpoint::{Checkpoint, QuestionType};
use serde_json::{Value, json};

use crate::{Error, MAX_BYTES_PER_TOKEN, Passage, Tokenizer, canonical_json};

const BEFORE_STATE: &str = "Context:\n";
const AFTER_STATE: &str = "\n\nTask type:";
const CLOSING: &str = "\n\nSelect the single option best supported by the context and instructions.\nDecision:";
const DEFAULT_INSTRUCTIONS: &str = "Choose the best matching option.";

pub struct DecisionQuestion<'a> {
    pub kind: QuestionType,
    /// If this is empty, the model is asked for the best matching option.
    pub instructions: &'a str,
    /// Each option's key and description, which may be null.
    pub options: Vec<(String, Value)>,
}

/// The tokens of one question, which follow the opening that all questions about a state share.
#[derive(Clone, Debug)]
pub struct DecisionInput {
    pub kind: QuestionType,
    pub tokens: Vec<u32>,
    /// The places in `tokens` whose hidden states the head reads: each option's last token, and then the last of all.
    pub read_at: Vec<usize>,
}

pub struct DecisionPrompt {
    tokenizer: Tokenizer,
    closing: Vec<u32>,
}

impl DecisionPrompt {
    pub fn of(checkpoint: &Checkpoint) -> Result<Self, Error> {
        let tokenizer = Tokenizer::load_as_saved(checkpoint.folder())?;
        let refuse = |problem: String| Err(Error::File { file: "tokenizer.json", problem });
        let (tokens, vocabulary) = (tokenizer.size(), checkpoint.architecture().vocabulary());
        if tokens > vocabulary {
            return refuse(format!("it has {tokens} tokens, and the backbone a vocab_size of only {vocabulary}"));
        }
        // The state and the question are one segment. We tokenize the state once for all questions, which gives the
        // same tokens only if no token spans the cut.
        for question in QuestionType::ALL.map(|kind| heading(kind, "")) {
            let apart = [tokenizer.encode_bare(AFTER_STATE)?, tokenizer.encode_bare(&question)?].concat();
            if apart != tokenizer.encode_bare(&format!("{AFTER_STATE}{question}"))? {
                return refuse("it does not split text at spaces, as Qwen's tokenizers do".into());
            }
        }
        let prompt = Self { closing: Vec::new(), tokenizer };
        Ok(Self { closing: prompt.segment(CLOSING, usize::MAX)?, ..prompt })
    }

    /// The tokens with which every question about `state` begins. There may be up to `room`.
    pub fn opening(&self, state: &str, room: usize) -> Result<Vec<u32>, Error> {
        self.segment(&format!("{BEFORE_STATE}{state}{AFTER_STATE}"), room)
    }

    /// Refuses a question that, after `opening` tokens, would make more than `room`.
    pub fn question(&self, question: &DecisionQuestion, opening: usize, room: usize) -> Result<DecisionInput, Error> {
        let (mut tokens, mut read_at) =
            (self.segment(&heading(question.kind, question.instructions), room)?, Vec::new());
        for option in &question.options {
            tokens.extend(self.segment(&option_text(option)?, room)?);
            read_at.push(tokens.len() - 1);
            if opening + tokens.len() + self.closing.len() > room {
                return Err(Error::TooLong(room));
            }
        }
        tokens.extend(&self.closing);
        read_at.push(tokens.len() - 1);
        Ok(DecisionInput { kind: question.kind, tokens, read_at })
    }

    /// The whole text that the model reads for a question.
    pub fn text(state: &str, question: &DecisionQuestion) -> Result<String, Error> {
        let options = question.options.iter().map(option_text).collect::<Result<String, _>>()?;
        let heading = heading(question.kind, question.instructions);
        Ok(format!("{BEFORE_STATE}{state}{AFTER_STATE}{heading}{options}{CLOSING}"))
    }

    fn segment(&self, text: &str, room: usize) -> Result<Vec<u32>, Error> {
        if text.len() > room.saturating_mul(MAX_BYTES_PER_TOKEN) {
            return Err(Error::TooLong(room));
        }
        match self.tokenizer.encode_bare(text)? {
            tokens if tokens.is_empty() => Err(Error::Tokenizer("it gives no tokens for a part of the prompt".into())),
            tokens if tokens.len() > room => Err(Error::TooLong(room)),
            tokens => Ok(tokens),
        }
    }
}

impl DecisionInput {
    /// The whole prompt, in which the tokens that the head reads have the segment 1 and the others 0.
    pub fn passage(&self, opening: &[u32]) -> Passage {
        let tokens = [opening, &self.tokens].concat();
        let mut segments = vec![0; tokens.len()];
        self.read_at.iter().for_each(|at| segments[opening.len() + at] = 1);
        Passage { tokens, segments }
    }
}

fn heading(kind: QuestionType, instructions: &str) -> String {
    let instructions = if instructions.is_empty() { DEFAULT_INSTRUCTIONS } else { instructions };
    format!(" {}\nQuestion:\n{instructions}\nOptions:", kind.name())
}

fn option_text((key, description): &(String, Value)) -> Result<String, Error> {
    let json = canonical_json(&json!({"key": key, "description": description}).to_string());
    Ok(format!("\n<option>\n{}\n</option>", json.map_err(|error| Error::Tokenizer(error.to_string()))?))
}
