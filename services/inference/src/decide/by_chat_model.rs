//! A chat model's probabilities: the softmax over the log-probabilities of the options as its answer.

use std::collections::HashMap;

use gauntlet_engine::Ticket;
use gauntlet_text::{ModelInput, Questions, Tokenizer};
use tokio::task::spawn_blocking;

use super::question::{Kind, Question};
use super::{Answers, softmax};
use crate::error::Error;
use crate::replica::Replica;

pub async fn answer(
    replica: &Replica,
    ticket: &Ticket,
    state: String,
    questions: &[Question],
) -> Result<Answers, Error> {
    let (tokenizer, questions, room) = (replica.tokenizer()?, questions.to_vec(), replica.engine.room_after(0, 1));
    let thinks = *replica.thinks_unasked.get_or_try_init(|| thinks_unasked(replica, ticket, room)).await?;
    let (first, prompts) = spawn_blocking(move || tokenize(&tokenizer, &state, &questions, room, thinks)).await??;
    let (logprobs, usage) = replica.engine.likelihoods(ticket, &first.tokens, &prompts).await?;
    let probabilities = prompts.iter().zip(logprobs).map(|(prompt, logprobs)| exclusive(&prompt.answers, &logprobs));
    Ok(Answers { probabilities: probabilities.collect(), first_model_input: first.text, truncated: false, usage })
}

/// Whether the model probably starts a thought although its template opens none. A fixed question is used, so that no
/// answer depends on which request came first.
async fn thinks_unasked(replica: &Replica, ticket: &Ticket, room: usize) -> Result<bool, Error> {
    let tokenizer = replica.tokenizer()?;
    let Some(tag) = tokenizer.thought_token().filter(|_| tokenizer.has_chat_template()) else { return Ok(false) };
    let probe = move || Questions::new(&tokenizer, "", "Is seven prime?", room, false).map(|it| it.first.tokens);
    let input = spawn_blocking(probe).await??;
    let question = gauntlet_engine::LikelihoodQuery { shared: input.len(), rest: Vec::new(), answers: vec![vec![tag]] };
    let (logprobs, _) = replica.engine.likelihoods(ticket, &input, &[question]).await?;
    Ok(logprobs[0][0].exp() > 0.5)
}

/// How the model would give each option as its answer.
fn spellings(question: &Question) -> Vec<&str> {
    match question.kind {
        Kind::YesNo => vec!["Yes", "No"],
        _ => question.labels.iter().map(|label| label.trim()).collect(),
    }
}

fn wording(question @ Question { text, kind, .. }: &Question) -> String {
    let instruction = match kind {
        Kind::YesNo => "Answer Yes or No.".to_owned(),
        Kind::Choice => format!("Answer with one of: {}.", spellings(question).join(", ")),
        Kind::Score { min, max } => format!("Answer with a number from {min} to {max}."),
    };
    let described = |(option, spelling)| Some(format!("{spelling}: {}", question.description(option)?));
    let meanings = spellings(question).into_iter().enumerate().filter_map(described);
    let lines = (!text.is_empty()).then(|| text.clone()).into_iter().chain(meanings).chain([instruction]);
    Vec::from_iter(lines).join("\n")
}

/// Every question is checked before any is computed.
fn tokenize(
    tokenizer: &Tokenizer,
    state: &str,
    questions: &[Question],
    room: usize,
    thinks_unasked: bool,
) -> Result<(ModelInput, Vec<gauntlet_engine::LikelihoodQuery>), Error> {
    let asker = Questions::new(tokenizer, state, &wording(&questions[0]), room, thinks_unasked)
        .map_err(|error| questions[0].blame(error))?;
    let (mut prompts, mut known) = (Vec::new(), HashMap::<&str, Vec<u32>>::new());
    for question in questions {
        let (shared, rest) = asker.ask(&wording(question)).map_err(|error| question.blame(error))?;
        let mut answers = Vec::new();
        for spelling in spellings(question) {
            let tokens = known.get(spelling).cloned().map_or_else(|| asker.answer(spelling), Ok)?;
            if tokens.is_empty() || answers.contains(&tokens) {
                let problem =
                    format!("the model's tokenizer cannot tell {spelling:?} from another option, or from none");
                return Err(Error::invalid(format!("{}: {problem}", question.field)));
            }
            if shared + rest.len() + tokens.len() > room {
                return Err(question.blame(gauntlet_text::Error::TooLong(room)));
            }
            answers.push(known.entry(spelling).or_insert(tokens).clone());
        }
        prompts.push(gauntlet_engine::LikelihoodQuery { shared, rest, answers });
    }
    Ok((asker.first, prompts))
}

/// Normalises the answers' probabilities. An answer such as `1` is also the start of `10`, and would always beat it, so
/// each answer keeps only the probability that does not continue into a longer one.
fn exclusive(answers: &[Vec<u32>], logprobs: &[f64]) -> Vec<f64> {
    let (mut weights, mut longest_first) = (softmax(logprobs), Vec::from_iter(0..answers.len()));
    longest_first.sort_by_key(|&index| std::cmp::Reverse(answers[index].len()));
    for (place, &index) in longest_first.iter().enumerate() {
        let longer = longest_first[..place].iter().filter(|&&other| answers[other].starts_with(&answers[index]));
        weights[index] = (weights[index] - longer.map(|&other| weights[other]).sum::<f64>()).max(0.0);
    }
    let total: f64 = weights.iter().sum();
    weights.into_iter().map(|weight| weight / total).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_that_begins_another_keeps_only_its_own_probability() {
        let answers = [vec![1], vec![1, 0, 0], vec![2], vec![1, 0]];
        let found = exclusive(&answers, &[0.4f64, 0.05, 0.1, 0.3].map(f64::ln));
        for (found, expected) in found.into_iter().zip([0.2, 0.1, 0.2, 0.5]) {
            assert!((found - expected).abs() < 1e-12, "{found} is not {expected}");
        }
    }
}
