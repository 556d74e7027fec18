//! An endpoint's reply as thoughts and an answer, held to the same limits as a local model's.

use gauntlet_openai::Usage;
use gauntlet_proto::v1::{self as api, Candidate, ChatResponse, FinishReason};
use gauntlet_requests::blinding::{has_opening_tag, split_reasoning};

use super::BYTES_PER_TOKEN;
use super::upstream::Exchange;

pub struct EndpointReply {
    thoughts: String,
    answer: String,
    pub is_cut_off: bool,
    /// Whether the model thought, even if its thoughts are hidden or were cut off before their first word.
    pub has_thought: bool,
    /// Whether its thoughts had only a closing tag, because the chat template wrote the opening one.
    pub was_opened_by_template: bool,
    usage: Usage,
    model_input: String,
}

impl EndpointReply {
    /// With `opened_by_template`, a text that is cut off before any closing tag is all thought.
    pub fn of(Exchange { sent, choice, usage, .. }: Exchange, opened_by_template: bool) -> Self {
        let (content, is_cut_off) =
            (choice.content.unwrap_or_default(), choice.finish_reason.as_deref() == Some("length"));
        let (tagged, answer) = match split_reasoning(&content) {
            None if opened_by_template && is_cut_off && choice.reasoning.is_empty() => (Some(content.trim()), ""),
            None => (None, content.as_str()),
            Some((thoughts, answer)) => (Some(thoughts), answer),
        };
        let thoughts = format!("{}{}", choice.reasoning.trim(), tagged.unwrap_or_default());
        let has_no_answer = answer.trim().is_empty() && (is_cut_off || tagged.is_some());
        Self {
            has_thought: !thoughts.is_empty() || usage.reasoning_tokens > Some(0) || has_no_answer,
            was_opened_by_template: tagged.is_some() && !has_opening_tag(&content),
            thoughts,
            answer: answer.into(),
            is_cut_off,
            usage,
            model_input: sent["messages"].to_string(),
        }
    }

    /// Uses the server's count if it gave one, and otherwise estimates from the thoughts' share of the text.
    fn reasoning_tokens(&self) -> u32 {
        let all = self.usage.completion_tokens.unwrap_or_default();
        let share = self.thoughts.len() as f64 / (self.thoughts.len() + self.answer.len()).max(1) as f64;
        self.usage.reasoning_tokens.filter(|&tokens| tokens > 0).unwrap_or((f64::from(all) * share) as u32).min(all)
    }

    /// Cuts the answer to its own limit, so that it does not use the extra tokens that were meant for thoughts.
    pub fn cut_answer(&mut self, most_tokens: usize) {
        self.usage.reasoning_tokens = Some(self.reasoning_tokens());
        let tokens = match self.usage.completion_tokens {
            Some(all) => (all - self.reasoning_tokens()) as usize,
            None => self.answer.len().div_ceil(BYTES_PER_TOKEN),
        };
        if tokens > most_tokens {
            self.answer.truncate(self.answer.floor_char_boundary(self.answer.len() * most_tokens / tokens));
            self.is_cut_off = true;
        }
    }

    /// Applies the stopping words here too. The server may have refused them, or they were withheld so as not to cut
    /// its thoughts short.
    pub fn into_response(mut self, stopping_words: &[String]) -> ChatResponse {
        let usage = api::Usage {
            input_tokens: self.usage.prompt_tokens.unwrap_or_default(),
            cached_tokens: self.usage.cached_tokens.unwrap_or_default(),
            output_tokens: self.usage.completion_tokens.unwrap_or_default(),
            reasoning_tokens: self.reasoning_tokens(),
            ..api::Usage::default()
        };
        self.answer = self.answer.trim_start().into();
        let stop = stopping_words.iter().filter_map(|word| self.answer.find(word.as_str())).min();
        let reason = if self.is_cut_off && stop.is_none() { FinishReason::Length } else { FinishReason::Stop };
        let text = self.answer[..stop.unwrap_or(self.answer.len())].trim_end().to_owned();
        let candidate =
            Candidate { text, reward: None, finish_reason: reason.into(), reasoning_content: self.thoughts };
        ChatResponse {
            reply_id: String::new(),
            reply: candidate.text.clone(),
            reasoning_content: candidate.reasoning_content.clone(),
            model_input: self.model_input,
            candidates: vec![candidate],
            usage: Some(usage),
        }
    }
}
