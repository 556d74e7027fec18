//! A classifier's probabilities, which come from its head.
//!
//! A head with several labels reads the state and the question once. A head with one output scores each option
//! as a text of its own, except that for yes or no its output is the log-odds of yes.

use std::sync::Arc;

use gauntlet_engine::Ticket;
use tokio::task::spawn_blocking;

use super::question::{Kind, Question};
use super::{Answers, softmax};
use crate::error::Error;
use crate::replica::{ClassifierHead, Replica};

/// Passages are built and classified this many at a time, so that other requests get a turn in between.
const AT_ONCE: usize = 16;

pub async fn answer(
    replica: &Replica,
    ticket: &Ticket,
    head: Arc<ClassifierHead>,
    state: String,
    questions: &[Question],
) -> Result<Answers, Error> {
    let one_output = head.classes.labels.len() == 1;
    let passages_of =
        |question: &Question| if one_output && question.kind != Kind::YesNo { question.labels.len() } else { 1 };
    let places: Vec<_> = questions
        .iter()
        .flat_map(|question| (0..passages_of(question)).map(move |option| (question, option)))
        .collect();
    let second_text = |&(question, option): &(&Question, usize)| match question.description(option) {
        // A head's own labels mean what they meant in training, however they are described.
        Some(meaning) if one_output => {
            format!("{} {}: {meaning}", question.text, question.labels[option]).trim().to_owned()
        }
        _ if passages_of(question) == 1 => question.text.clone(),
        _ => format!("{} {}", question.text, question.labels[option]).trim().to_owned(),
    };

    let reader = head.clone();
    let state = Arc::new(spawn_blocking(move || reader.tokenizer.text(&state)).await??);
    let (mut answers, mut logits) = (Answers::default(), Vec::new());
    for places in places.chunks(AT_ONCE) {
        let (head, state, texts) = (head.clone(), state.clone(), places.iter().map(second_text).collect::<Vec<_>>());
        let frame =
            move |text: &String| head.tokenizer.passage(&state, Some(text.as_str()).filter(|text| !text.is_empty()));
        let framed = spawn_blocking(move || texts.iter().map(frame).collect::<Result<Vec<_>, _>>()).await?;
        let framed = framed.map_err(|error| match error {
            gauntlet_text::Error::TooLong(_) => {
                Error::invalid(format!("questions: a question with one of its options: {error}"))
            }
            other => other.into(),
        })?;
        answers.truncated |= framed.iter().any(|(_, cut)| *cut);
        let passages = framed.into_iter().map(|(passage, _)| passage).collect();
        logits.extend(replica.classify(ticket, passages, &mut answers.usage).await?);
    }

    let mut logits = logits.into_iter();
    let sigmoid = |logit: f64| 1.0 / (1.0 + (-logit).exp());
    for question in questions {
        let own: Vec<f64> = logits.by_ref().take(passages_of(question)).flatten().map(f64::from).collect();
        let chosen = question.outputs.iter().map(|&output| own[output]);
        answers.probabilities.push(match own[..] {
            [yes] => vec![sigmoid(yes), sigmoid(-yes)],
            _ if one_output => softmax(&own),
            _ if head.classes.independent => chosen.map(sigmoid).collect(),
            _ => softmax(&chosen.collect::<Vec<_>>()),
        });
    }
    Ok(answers)
}
