//! Puts many questions about one state to a decision model.

use futures::{StreamExt, TryStreamExt};
use gauntlet_text::DecisionInput;

use crate::decision_runner::QuestionState;
use crate::models::ClassifierOutput;
use crate::worker::Command;
use crate::{Engine, Error, Ticket, Usage};

/// How many of a request's questions are in the engine at once: enough to fill its steps, and few enough that other
/// clients get a turn and that memory does not grow with their number.
const WINDOW: usize = 32;

impl Engine {
    /// Returns the calibrated logits of each question's options. Every question's prompt begins with `opening`.
    pub async fn decide(
        &self,
        ticket: &Ticket,
        opening: &[u32],
        questions: &[DecisionInput],
    ) -> Result<(Vec<Vec<f32>>, Usage), Error> {
        let room = self.decision_room().ok_or(Error::NoModel("decision"))?;
        let lengths = || questions.iter().map(|question| opening.len() + question.tokens.len());
        if let Some(tokens) = lengths().find(|&tokens| tokens > room) {
            return Err(Error::Invalid(format!("a question has {tokens} tokens, and there is room for {room}")));
        }
        let ask = async |index: usize| self.ask(ticket, opening, &questions[index]).await;
        let outputs: Vec<_> = futures::stream::iter(0..questions.len()).map(ask).buffered(WINDOW).try_collect().await?;
        let cached_tokens = outputs.iter().map(|output| output.cached_tokens).sum();
        let usage = Usage { prompt_tokens: lengths().sum(), cached_tokens, ..Usage::default() };
        Ok((outputs.into_iter().map(|output| output.logits).collect(), usage))
    }

    async fn ask(&self, ticket: &Ticket, opening: &[u32], question: &DecisionInput) -> Result<ClassifierOutput, Error> {
        let (request, output) = QuestionState::start(opening, question, ticket.submit());
        self.call(Command::Decide(Box::new(request)), output).await
    }
}
