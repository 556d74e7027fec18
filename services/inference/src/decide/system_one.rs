//! `POST /v1/systemone`: Decide, in the form of the System One API.

use std::collections::BTreeMap;

use axum::body::Bytes;
use gauntlet_requests::system_one::{self, NamedQuestion};
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};
use tokio::task::spawn_blocking;

use super::question::{Kind, Question};
use super::{Answerer, Answers, check_count};
use crate::error::Error;
use crate::replica::{Replica, best_first};

struct Request {
    model: Option<String>,
    state: String,
    questions: Vec<NamedQuestion>,
}

pub async fn respond(replica: &Replica, body: Bytes) -> Result<Value, Error> {
    let ticket = replica.engine.admit()?;
    let Request { model, state, questions: named } = spawn_blocking(move || read(&body)).await??;
    let (answerer, mut names, mut questions) = (Answerer::of(replica, false)?, Vec::new(), Vec::new());
    for NamedQuestion { name, question, descriptions } in named {
        let field = format!("questions.{name:.100}");
        let question = Question::parse(field.clone(), question, answerer.classes()).map_err(|problem| {
            // The problem begins with the field's name in Decide.
            let cause = problem.split_once(": ").map_or(&*problem, |(_, cause)| cause);
            Error::invalid(format!("{field}: {cause}"))
        })?;
        names.push(name);
        questions.push(Question { descriptions, ..question });
    }
    let Answers { probabilities, truncated, usage, .. } = answerer.answer(replica, &ticket, state, &questions).await?;
    if truncated {
        // This API has no way to say that an answer is about only a part of the state.
        return Err(Error::invalid("state: it is longer than this classifier reads: shorten it, or use Decide"));
    }
    let answers = questions.iter().zip(probabilities).map(|(question, probabilities)| answer(question, probabilities));
    let timing = ticket.close();
    Ok(json!({
        "model": model.as_ref().unwrap_or(&replica.model),
        "answers": names.into_iter().zip(answers).collect::<Map<_, _>>(),
        "usage": {"input_tokens": usage.prompt_tokens, "output_tokens": 0, "cached_tokens": usage.cached_tokens},
        "timings": {"queue_seconds": timing.queue.as_secs_f64(), "compute_seconds": timing.compute.as_secs_f64()},
    }))
}

fn read(body: &[u8]) -> Result<Request, Error> {
    let mut fields: BTreeMap<String, &RawValue> = serde_json::from_slice(body)
        .map_err(|error| Error::invalid(format!("the body is not a JSON object: {error}")))?;
    fields.retain(|_, value| value.get() != "null");
    let [model, state, questions] =
        ["model", "state", "questions"].map(|field| fields.remove(field).map_or("null", RawValue::get));
    if let Some(other) = fields.keys().next() {
        return Err(Error::invalid(format!(
            "{other:.100}: is not supported: a request has model, state and questions"
        )));
    }
    let model = serde_json::from_str(model).map_err(|_| Error::invalid("model: must be a text"))?;
    let questions = serde_json::from_str(questions).map_err(|error| Error::invalid(format!("questions: {error}")))?;
    let questions = system_one::questions(&questions)?;
    check_count(questions.len())?;
    Ok(Request { model, state: system_one::state_text(state)?, questions })
}

fn answer(question: &Question, mut probabilities: Vec<f64>) -> Value {
    // Those of a multi-label classifier do not add up to 1, and this API's must.
    let (total, count) = (probabilities.iter().sum::<f64>(), probabilities.len() as f64);
    probabilities.iter_mut().for_each(|it| *it = if total > 0.0 { *it / total } else { count.recip() });
    let by_label = |values: Vec<Value>| question.labels.iter().cloned().zip(values).collect::<Map<_, _>>();
    let (best, listed) = (best_first(&probabilities)[0], by_label(probabilities.iter().map(|&it| it.into()).collect()));
    let mean =
        |of: &dyn Fn(f64) -> f64| (0..).zip(&probabilities).map(|(level, it)| of(f64::from(level)) * it).sum::<f64>();
    match question.kind {
        Kind::YesNo => json!({"type": "noul", "noul": probabilities[0]}),
        Kind::Choice => {
            let confidence = ((probabilities[best] * count - 1.0) / (count - 1.0)).clamp(0.0, 1.0);
            json!({"type": "choice", "choice": question.labels[best], "probabilities": listed, "confidence": confidence})
        }
        Kind::Score { .. } => {
            // The confidence compares the mean distance from the likeliest level with that of an even spread from its
            // middle.
            let even =
                (0..probabilities.len()).map(|level| (level as f64 - (count - 1.0) / 2.0).abs()).sum::<f64>() / count;
            let confidence = (1.0 - mean(&|level| (level - best as f64).abs()) / even).max(0.0);
            let legend = by_label((0..probabilities.len()).map(|level| question.description(level).into()).collect());
            json!({"type": "score", "score": mean(&|level| level), "probabilities": listed, "confidence": confidence, "legend": legend})
        }
    }
}
