//! A question, checked and with its options listed. An error begins with the field at fault.

use std::collections::BTreeSet;

use gauntlet_checkpoint::Classes;
use gauntlet_proto::v1 as api;
use gauntlet_proto::v1::question::Kind as ApiKind;
use gauntlet_requests::in_range;
use gauntlet_text::canonical_json;
use serde_json::Value;

use crate::error::Error;

const MAX_OPTIONS: usize = 256;
const MAX_OPTION_BYTES: usize = 1024;
const MAX_SCORE: i32 = 1_000_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Choice,
    YesNo,
    Score { min: i32, max: i32 },
}

#[derive(Clone)]
pub struct Question {
    /// What an error calls it, such as `questions[3]`.
    pub field: String,
    pub text: String,
    pub kind: Kind,
    pub labels: Vec<String>,
    /// What each of `labels` means: a text, an object, an array or null.
    pub descriptions: Vec<Value>,
    /// For a classifier with several labels, the index of the output that stands for each of `labels`.
    pub outputs: Vec<usize>,
}

impl Question {
    /// `classes` is the answering classifier's, if it has several labels.
    pub fn parse(field: String, question: api::Question, classes: Option<&Classes>) -> Result<Self, String> {
        let (kind, labels, described) = match question.kind.ok_or("kind: set one of choice, yes_no and score")? {
            ApiKind::YesNo(api::YesNo { yes, no }) => {
                (Kind::YesNo, vec!["yes".to_owned(), "no".to_owned()], vec![yes, no])
            }
            ApiKind::Choice(api::Choice { options, descriptions }) => match classes {
                Some(classes) if options.is_empty() => (Kind::Choice, classes.labels.clone(), descriptions),
                _ => (Kind::Choice, checked(options)?, descriptions),
            },
            ApiKind::Score(api::Scale { min, max, descriptions }) => {
                in_range("score.min", min, -MAX_SCORE..=MAX_SCORE).map_err(|error| error.0)?;
                in_range("score.max", max, min + 1..=min + MAX_OPTIONS as i32 - 1).map_err(|error| error.0)?;
                (Kind::Score { min, max }, (min..=max).map(|score| score.to_string()).collect(), descriptions)
            }
        };
        let outputs = classes.map(|classes| outputs(kind, &labels, classes)).transpose()?.unwrap_or_default();
        if !described.is_empty() && described.len() != labels.len() {
            let (name, options) = (if kind == Kind::Choice { "choice" } else { "score" }, labels.len());
            return Err(format!("{name}.descriptions: there are {}, for {options} options", described.len()));
        }
        let mut descriptions =
            Vec::from_iter(described.into_iter().map(|text| (!text.is_empty()).then_some(text).into()));
        descriptions.resize(labels.len(), Value::Null);
        Ok(Self { field, text: question.text, kind, labels, descriptions, outputs })
    }

    /// An option's description as text, if it has one.
    pub fn description(&self, option: usize) -> Option<String> {
        match &self.descriptions[option] {
            Value::Null => None,
            Value::String(text) => Some(text.clone()),
            json => canonical_json(&json.to_string()).ok(),
        }
    }

    /// Names this question in an error from tokenizing it.
    pub fn blame(&self, error: gauntlet_text::Error) -> Error {
        match error {
            gauntlet_text::Error::TooLong(_) => Error::invalid(format!("state: with {}, {error}", self.field)),
            other => other.into(),
        }
    }

    pub fn lowest_score(&self) -> Option<i32> {
        if let Kind::Score { min, .. } = self.kind { Some(min) } else { None }
    }
}

fn checked(options: Vec<String>) -> Result<Vec<String>, String> {
    in_range("choice.options: number of options", options.len(), 2..=MAX_OPTIONS).map_err(|error| error.0)?;
    let mut seen = BTreeSet::new();
    for option in options.iter().map(|option| option.trim()) {
        in_range("choice.options: an option's length in bytes", option.len(), 1..=MAX_OPTION_BYTES)
            .map_err(|error| error.0)?;
        if !seen.insert(option) {
            return Err(format!("choice.options: {option:?} is there twice"));
        }
    }
    Ok(options)
}

fn outputs(kind: Kind, labels: &[String], classes: &Classes) -> Result<Vec<usize>, String> {
    let known = &classes.labels;
    let listed = || format!("this classifier's {} labels are {:.400}", known.len(), known.join(", "));
    let find = |label: &String| {
        let exact = known.iter().position(|known| known == label);
        exact.or_else(|| known.iter().position(|known| known.eq_ignore_ascii_case(label.trim())))
    };
    let by_name: Option<Vec<_>> = labels.iter().map(find).collect();
    match (kind, by_name) {
        (_, Some(outputs)) if outputs.iter().collect::<BTreeSet<_>>().len() == labels.len() => Ok(outputs),
        (Kind::Choice, _) => {
            Err(format!("choice.options: each option must be a different one of the labels, and {}", listed()))
        }
        (Kind::YesNo, _) if classes.gives_reward() => Ok(vec![1, 0]),
        (Kind::YesNo, _) => Err(format!("yes_no: needs two labels that exclude each other, and {}", listed())),
        (Kind::Score { .. }, _) if labels.len() == known.len() && !classes.independent => {
            Ok((0..labels.len()).collect())
        }
        (Kind::Score { .. }, _) => Err(format!("score: needs one label for each step, and {}", listed())),
    }
}
