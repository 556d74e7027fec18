//! A decision model's probabilities: the softmax over the logits that its head gives the options.

use std::sync::Arc;

use gauntlet_checkpoint::QuestionType;
use gauntlet_engine::Ticket;
use gauntlet_requests::system_one::{MAX_LEVELS, MAX_OPTIONS};
use gauntlet_text::{DecisionInput, DecisionPrompt, DecisionQuestion};
use serde_json::Value;
use tokio::task::spawn_blocking;

use super::question::{Kind, Question};
use super::{Answers, softmax};
use crate::error::Error;
use crate::replica::Replica;

pub async fn answer(
    replica: &Replica,
    ticket: &Ticket,
    prompt: Arc<DecisionPrompt>,
    state: String,
    questions: &[Question],
) -> Result<Answers, Error> {
    let (asked, room) = (questions.to_vec(), replica.engine.decision_room().unwrap_or_default());
    let (first_model_input, opening, inputs) =
        spawn_blocking(move || tokenize(&prompt, &state, &asked, room)).await??;
    let (logits, usage) = replica.engine.decide(ticket, &opening, &inputs).await?;
    let probabilities = |(question, logits): (&Question, Vec<f32>)| {
        let mut logits = Vec::from_iter(logits.into_iter().map(f64::from));
        // The model reads no before yes.
        if question.kind == Kind::YesNo {
            logits.reverse();
        }
        softmax(&logits)
    };
    let probabilities = questions.iter().zip(logits).map(probabilities).collect();
    Ok(Answers { probabilities, first_model_input, truncated: false, usage })
}

/// Every question is checked before any is computed.
fn tokenize(
    prompt: &DecisionPrompt,
    state: &str,
    questions: &[Question],
    room: usize,
) -> Result<(String, Vec<u32>, Vec<DecisionInput>), Error> {
    let opening = prompt.opening(state, room).map_err(|error| questions[0].blame(error))?;
    let input = |question: &Question| {
        prompt.question(&as_trained(question)?, opening.len(), room).map_err(|error| question.blame(error))
    };
    let inputs = questions.iter().map(input).collect::<Result<_, _>>()?;
    Ok((DecisionPrompt::text(state, &as_trained(&questions[0])?)?, opening, inputs))
}

/// Puts a question in the form that the model was trained on, and refuses one that has no such form.
fn as_trained(question: &Question) -> Result<DecisionQuestion<'_>, Error> {
    let Question { text, labels, descriptions, field, .. } = question;
    let refuse = |problem: String| Err(Error::invalid(format!("{field}: a decision model {problem}")));
    let described = |index: usize, usual: &str| match &descriptions[index] {
        Value::Null => usual.into(),
        given => given.clone(),
    };
    let (kind, options) = match question.kind {
        Kind::YesNo if text.is_empty() && descriptions.iter().all(Value::is_null) => {
            return refuse("needs the question's text, or a description of yes or no".into());
        }
        Kind::YesNo => {
            (QuestionType::Noul, vec![("false".into(), described(1, "No")), ("true".into(), described(0, "Yes"))])
        }
        Kind::Choice if labels.len() > MAX_OPTIONS => return refuse(format!("takes at most {MAX_OPTIONS} options")),
        Kind::Choice => (QuestionType::Choice, labels.iter().cloned().zip(descriptions.iter().cloned()).collect()),
        Kind::Score { .. } if labels.len() > MAX_LEVELS => return refuse(format!("takes at most {MAX_LEVELS} levels")),
        Kind::Score { .. } => {
            let level = |(index, label): (usize, &String)| (index.to_string(), described(index, label));
            (QuestionType::Score, labels.iter().enumerate().map(level).collect())
        }
    };
    Ok(DecisionQuestion { kind, instructions: text, options })
}
