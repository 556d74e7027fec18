//! Computes the likelihood of several answers after each of many prompts that share a prefix.
//!
//! Each prompt becomes ordinary requests that generate nothing. The prefix cache computes the shared part once. Only a
//! window of the requests exists at a time, so memory does not grow with their number.

use std::collections::BTreeMap;

use futures::{StreamExt, TryStreamExt};

use crate::{Engine, Error, Event, GenerateRequest, Ticket, Usage};

/// How many requests are in the engine at once: enough to fill its steps, and few enough that other clients get a turn.
const WINDOW: usize = 32;

/// A prompt, and the answers to score after it.
pub struct LikelihoodQuery {
    /// The prompt is the first `shared` tokens of the common opening, followed by `rest`.
    pub shared: usize,
    pub rest: Vec<u32>,
    /// Every answer has at least one token.
    pub answers: Vec<Vec<u32>>,
}

/// Answers that differ only in their last token, so that one pass scores them all.
struct Branch<'a> {
    question: usize,
    stem: &'a [u32],
    answers: Vec<usize>,
}

impl Engine {
    /// The log-probability of each answer to each question.
    pub async fn likelihoods(
        &self,
        ticket: &Ticket,
        opening: &[u32],
        questions: &[LikelihoodQuery],
    ) -> Result<(Vec<Vec<f64>>, Usage), Error> {
        let branches: Vec<_> = questions.iter().enumerate().flat_map(branches).collect();
        let shared = questions.iter().map(|question| question.shared).min();
        let weigh = async |index: usize| {
            let branch = &branches[index];
            Ok::<_, Error>((index, self.weigh(ticket, opening, shared, &questions[branch.question], branch).await?))
        };
        let mut results = futures::stream::iter(0..branches.len()).map(weigh).buffered(WINDOW);

        let mut logprobs: Vec<_> = questions.iter().map(|question| vec![0.0; question.answers.len()]).collect();
        let mut total = Usage::default();
        while let Some((index, (found, usage))) = results.try_next().await? {
            let Branch { question, answers, .. } = &branches[index];
            answers.iter().zip(found).for_each(|(&answer, logprob)| logprobs[*question][answer] = logprob);
            total.prompt_tokens += usage.prompt_tokens;
            total.cached_tokens += usage.cached_tokens;
        }
        Ok((logprobs, total))
    }

    async fn weigh(
        &self,
        ticket: &Ticket,
        opening: &[u32],
        shared_tokens: Option<usize>,
        question: &LikelihoodQuery,
        branch: &Branch<'_>,
    ) -> Result<(Vec<f64>, Usage), Error> {
        let request = GenerateRequest {
            prompt: [&opening[..question.shared], &question.rest, branch.stem].concat(),
            candidates: 1,
            shared_tokens,
            score_from: Some(question.shared + question.rest.len()),
            next_tokens: branch.answers.iter().map(|&answer| question.answers[answer][branch.stem.len()]).collect(),
            ..GenerateRequest::default()
        };
        let (mut generation, mut stem, mut found) = (self.generate(ticket, request)?, 0.0, Vec::new());
        loop {
            match generation.next().await? {
                Event::PromptScore(score) => stem += f64::from(score.logprob),
                Event::NextTokens(last) => found = last.into_iter().map(|last| stem + f64::from(last)).collect(),
                Event::Done(usage) => return Ok((found, usage)),
                Event::Token { .. } => {}
            }
        }
    }
}

fn branches((question, LikelihoodQuery { answers, .. }): (usize, &LikelihoodQuery)) -> Vec<Branch<'_>> {
    let mut by_stem: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (index, answer) in answers.iter().enumerate() {
        by_stem.entry(&answer[..answer.len() - 1]).or_default().push(index);
    }
    by_stem.into_iter().map(|(stem, answers)| Branch { question, stem, answers }).collect()
}
