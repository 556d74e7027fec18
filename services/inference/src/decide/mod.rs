//! Answers many questions about one state, with a probability for each option. Nothing is generated.

mod by_chat_model;
mod by_decision_model;
mod by_head;
mod question;
mod system_one;

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::routing::post;
use axum::{Json, Router};
use gauntlet_checkpoint::Classes;
use gauntlet_engine::{Ticket, Usage};
use gauntlet_proto::v1 as api;
use gauntlet_requests::in_range;
use gauntlet_spine::HttpError;
use gauntlet_spine::openai::SYSTEM_ONE;
use gauntlet_text::DecisionPrompt;

use self::question::Question;
use crate::error::Error;
use crate::replica::{ClassifierHead, Replica, best_first};
use crate::tenants::Tenants;

const MAX_QUESTIONS: usize = 2048;
const MAX_OPTIONS_IN_ALL: usize = 32_768;

#[derive(Default)]
struct Answers {
    /// For each question, the probability of each option.
    probabilities: Vec<Vec<f64>>,
    first_model_input: String,
    truncated: bool,
    usage: Usage,
}

/// Which of a replica's models answers.
enum Answerer {
    ChatModel,
    Classifier(Arc<ClassifierHead>),
    DecisionModel(Arc<DecisionPrompt>),
}

impl Answerer {
    fn of(replica: &Replica, use_reward_model: bool) -> Result<Self, Error> {
        Ok(match (&replica.decision_prompt, &replica.tokenizer, use_reward_model) {
            (Some(prompt), _, false) => Self::DecisionModel(prompt.clone()),
            (_, Some(_), false) => Self::ChatModel,
            _ => Self::Classifier(replica.head()?),
        })
    }

    /// The labels that options must be among, if the model has several of its own.
    fn classes(&self) -> Option<&Classes> {
        match self {
            Self::Classifier(head) if head.classes.labels.len() > 1 => Some(&head.classes),
            _ => None,
        }
    }

    async fn answer(
        self,
        replica: &Replica,
        ticket: &Ticket,
        state: String,
        questions: &[Question],
    ) -> Result<Answers, Error> {
        let options = questions.iter().map(|question| question.labels.len()).sum();
        in_range("questions: total number of options", options, 1..=MAX_OPTIONS_IN_ALL)?;
        match self {
            Self::ChatModel => by_chat_model::answer(replica, ticket, state, questions).await,
            Self::Classifier(head) => by_head::answer(replica, ticket, head, state, questions).await,
            Self::DecisionModel(prompt) => by_decision_model::answer(replica, ticket, prompt, state, questions).await,
        }
    }
}

pub fn routes(tenants: Arc<Tenants>) -> Router {
    let respond = async |State(tenants): State<Arc<Tenants>>, headers: HeaderMap, body: Bytes| {
        let replica = tenants.find_model(&headers, &body)?;
        system_one::respond(&replica, body).await.map(Json).map_err(|error| HttpError(error.into()))
    };
    Router::new().route(SYSTEM_ONE, post(respond)).with_state(tenants)
}

pub async fn decide(replica: &Replica, request: api::DecideRequest) -> Result<api::DecideResponse, Error> {
    let ticket = replica.engine.admit()?;
    check_count(request.questions.len())?;
    let answerer = Answerer::of(replica, request.use_reward_model)?;
    let parse = |(index, question)| {
        let field = format!("questions[{index}]");
        Question::parse(field.clone(), question, answerer.classes())
            .map_err(|problem| Error::invalid(format!("{field}.{problem}")))
    };
    let questions: Vec<_> = request.questions.into_iter().enumerate().map(parse).collect::<Result<_, _>>()?;
    let Answers { probabilities, first_model_input, truncated, usage } =
        answerer.answer(replica, &ticket, request.state, &questions).await?;
    Ok(api::DecideResponse {
        decisions: questions.into_iter().zip(probabilities).map(decision).collect(),
        first_model_input,
        truncated,
        usage: Some(crate::usage::usage(usage, ticket.close())),
    })
}

fn check_count(questions: usize) -> Result<usize, Error> {
    Ok(in_range("questions: number of questions", questions, 1..=MAX_QUESTIONS)?)
}

fn decision((question, probabilities): (Question, Vec<f64>)) -> api::Decision {
    let mean =
        |min: i32| (0..).zip(&probabilities).map(|(step, probability)| f64::from(min + step) * probability).sum();
    api::Decision {
        label: question.labels[best_first(&probabilities)[0]].clone(),
        expected_score: question.lowest_score().map(mean),
        options: (question.labels.into_iter().zip(probabilities))
            .map(|(label, probability)| api::OptionProbability { label, probability })
            .collect(),
    }
}

fn softmax(logits: &[f64]) -> Vec<f64> {
    let peak = logits.iter().copied().fold(f64::MIN, f64::max);
    let total: f64 = logits.iter().map(|logit| (logit - peak).exp()).sum();
    logits.iter().map(|logit| (logit - peak).exp() / total).collect()
}
