//! A decision model's input limit and calibration.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use serde_json::Value;

const TEMPERATURES: RangeInclusive<f32> = 0.05..=20.0;
const MIN_INPUT_TOKENS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum QuestionType {
    Choice,
    /// Yes or no.
    Noul,
    Score,
}

impl QuestionType {
    pub const ALL: [Self; 3] = [Self::Choice, Self::Noul, Self::Score];

    pub fn name(self) -> &'static str {
        match self {
            Self::Choice => "choice",
            Self::Noul => "noul",
            Self::Score => "score",
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DecisionSettings {
    pub max_input_tokens: usize,
    /// This is `None` for a model that was not calibrated.
    pub(super) temperature_by_type: Option<BTreeMap<QuestionType, f32>>,
    /// What is added to the logits of a score's levels, by their number.
    pub(super) score_offsets: BTreeMap<usize, Vec<f32>>,
}

impl DecisionSettings {
    pub(super) fn parse(json: &Value) -> Result<Self, String> {
        serde_path_to_error::deserialize::<_, Self>(json).map_err(|error| error.to_string())?.checked()
    }

    pub(super) fn checked(self) -> Result<Self, String> {
        if self.max_input_tokens < MIN_INPUT_TOKENS {
            return Err(format!("max_input_tokens: must be at least {MIN_INPUT_TOKENS}"));
        }
        for (kind, temperatures) in QuestionType::ALL.into_iter().zip(self.temperature_by_type.iter().cycle()) {
            if !temperatures.get(&kind).is_some_and(|temperature| TEMPERATURES.contains(temperature)) {
                let (kind, least, most) = (kind.name(), TEMPERATURES.start(), TEMPERATURES.end());
                return Err(format!("temperature_by_type: needs a temperature for {kind}, from {least} to {most}"));
            }
        }
        for (&levels, offsets) in &self.score_offsets {
            if offsets.len() != levels || !offsets.iter().all(|offset| offset.is_finite()) {
                return Err(format!("the offsets for a score of {levels} levels must be {levels} finite numbers"));
            }
        }
        Ok(self)
    }

    /// Turns the head's logits for a question into those whose softmax is the answer.
    pub fn calibrate(&self, kind: QuestionType, logits: &mut [f32]) {
        if let Some(offsets) = self.score_offsets.get(&logits.len()).filter(|_| kind == QuestionType::Score) {
            logits.iter_mut().zip(offsets).for_each(|(logit, offset)| *logit += offset);
        }
        if let Some(temperatures) = &self.temperature_by_type {
            logits.iter_mut().for_each(|logit| *logit /= temperatures[&kind]);
        }
    }
}
