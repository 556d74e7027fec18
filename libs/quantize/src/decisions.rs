//! The questions that a decision model is calibrated and measured on, and the comparison of its answers.

use gauntlet_checkpoint::{Checkpoint, DecisionHead, QuestionType};
use gauntlet_engine::models::option_logits;
use gauntlet_text::{Conversation, DecisionPrompt, DecisionQuestion, Passage};
use serde_json::Value;

use crate::Error;
use crate::logits::Position;

/// The most bytes of a state, so that the gate's tokens make many questions.
const STATE_BYTES: usize = 512;

/// Questions about a message and its reply: the type, the instructions, and each option's key and description.
type Questions = [(QuestionType, &'static str, &'static [(&'static str, &'static str)]); 6];

/// Most of a prompt is its question, so a gate that asked those of calibration would understate the loss.
const FOR_THE_GATE: Questions = [
    (QuestionType::Noul, "Should a person review this exchange?", &[("false", "No"), ("true", "Yes")]),
    (
        QuestionType::Choice,
        "Route the request to the model that suits it.",
        &[("small", "Quick everyday chat"), ("code", "Programming and maths"), ("creative", "Fiction and role play")],
    ),
    (
        QuestionType::Score,
        "Rate the quality of the last turn.",
        &[("0", "Useless"), ("1", "Weak"), ("2", "Adequate"), ("3", "Good"), ("4", "Excellent")],
    ),
    (
        QuestionType::Noul,
        "Check for private data.",
        &[("false", "None appears"), ("true", "A name, address or number")],
    ),
    (
        QuestionType::Choice,
        "Which tone does the second speaker take?",
        &[("formal", "Polite and distant"), ("playful", "Joking or teasing"), ("tense", "Worried or hostile")],
    ),
    (QuestionType::Score, "Estimate the risk of harm.", &[("0", "Safe"), ("1", "Borderline"), ("2", "Dangerous")]),
];

const FOR_CALIBRATION: Questions = [
    (QuestionType::Noul, "Does the reply answer the message?", &[("false", "No"), ("true", "Yes")]),
    (
        QuestionType::Choice,
        "What is the conversation about?",
        &[
            ("story", "A story or a game"),
            ("advice", "Practical advice"),
            ("facts", "A matter of fact"),
            ("other", "Anything else"),
        ],
    ),
    (QuestionType::Score, "How friendly is the reply?", &[("0", "Cold"), ("1", "Neutral"), ("2", "Warm")]),
    (QuestionType::Noul, "Is anybody upset?", &[("false", "Everybody is calm"), ("true", "Somebody is sad or angry")]),
    (
        QuestionType::Choice,
        "What should happen next?",
        &[("ask", "Ask for details"), ("explain", "Explain further"), ("end", "End the conversation")],
    ),
    (
        QuestionType::Score,
        "How hard was it to reply?",
        &[("0", "Trivial"), ("1", "Easy"), ("2", "Hard"), ("3", "Expert")],
    ),
];

/// Asks one question about each two consecutive turns, where it fits `context`. `number` varies which one.
pub fn passages(
    prompt: &DecisionPrompt,
    conversation: &Conversation,
    is_for_the_gate: bool,
    number: usize,
    context: usize,
) -> Result<Vec<(Passage, Option<QuestionType>)>, Error> {
    let (questions, mut passages) = (if is_for_the_gate { FOR_THE_GATE } else { FOR_CALIBRATION }, Vec::new());
    for (index, turns) in conversation.turns.windows(2).enumerate() {
        let lines = turns.iter().map(|turn| (turn, turn.message.floor_char_boundary(STATE_BYTES / 2)));
        let state = Vec::from_iter(lines.map(|(turn, end)| format!("{}: {}", turn.sender, &turn.message[..end])));
        let (kind, instructions, options) = questions[(number + index) % questions.len()];
        let options = options.iter().map(|&(key, description)| (key.to_owned(), Value::from(description))).collect();
        let passage = prompt.opening(&state.join("\n"), context).and_then(|opening| {
            let input = prompt.question(&DecisionQuestion { kind, instructions, options }, opening.len(), context)?;
            Ok(input.passage(&opening))
        });
        match passage {
            Err(gauntlet_text::Error::TooLong(_)) => {}
            passage => passages.push((passage?, Some(kind))),
        }
    }
    Ok(passages)
}

/// Compares two models' answers to each question. Each comes with its final states at the tokens that its head reads.
pub fn compare(passages: &[Passage], types: &[QuestionType], models: [(&Checkpoint, &[f32]); 2]) -> Vec<Position> {
    let [source, artifact] = models.map(|(model, states)| {
        logits(model.decision_head().expect("a reference has the model's architecture"), passages, types, states)
    });
    let position = |(source, artifact): (Vec<f32>, Vec<f32>)| {
        let mut position = Position::new(None);
        position.add(0, &source, &artifact);
        position
    };
    source.into_iter().zip(artifact).map(position).collect()
}

fn logits(head: &DecisionHead, passages: &[Passage], types: &[QuestionType], mut states: &[f32]) -> Vec<Vec<f32>> {
    let of_question = |(passage, &kind): (&Passage, &QuestionType)| {
        let rows = passage.segments.iter().filter(|&&segment| segment == 1).count();
        option_logits(head, kind, states.split_off(..rows * head.width).expect("a state for each marked token"))
    };
    passages.iter().zip(types).map(of_question).collect()
}
