//! Fits a conversation to a token budget.
//!
//! Every trial renders and tokenizes the whole input, so the result is exactly what the model would get from
//! that string. Searches grow from small, so the work follows the budget, not the length of the history.

use std::borrow::Cow;

use crate::{Conversation, Error, Formatter, MAX_BYTES_PER_TOKEN, Tokenizer, Window};

/// Text this short probably fits, so it is tried whole before any search.
const USUAL_BYTES_PER_TOKEN: usize = 5;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Style {
    Formatter(Formatter),
    ChatTemplate,
}

#[derive(Clone, Debug)]
pub struct ModelInput {
    pub text: String,
    pub tokens: Vec<u32>,
}

impl Style {
    /// Memory stays, cut from the right to half of the budget. The prompt and turns are cut from the left.
    pub fn render(
        &self,
        tokenizer: &Tokenizer,
        conversation: &Conversation,
        budget: usize,
    ) -> Result<ModelInput, Error> {
        let guard = |text| tokenizer.guard(text);
        let [bot_name, user_name, memory, prompt] =
            [&conversation.bot_name, &conversation.user_name, &conversation.memory, &conversation.prompt]
                .map(|text| guard(text));
        let turns: Vec<(bool, Cow<'_, str>)> = conversation
            .turns
            .iter()
            .map(|turn| (turn.sender == conversation.bot_name, guard(&turn.message)))
            .collect();
        let whole = Window {
            bot_name: &bot_name,
            user_name: &user_name,
            memory: &memory,
            prompt: Some(&prompt),
            turns: turns.iter().map(|(from_bot, message)| (*from_bot, message.as_ref())).collect(),
        };
        let input = Fitter { style: self, tokenizer, budget }.fit(whole)?;
        if input.tokens.is_empty() { Err(Error::Empty) } else { Ok(input) }
    }
}

struct Fitter<'a> {
    style: &'a Style,
    tokenizer: &'a Tokenizer,
    budget: usize,
}

impl Fitter<'_> {
    fn fit(&self, mut whole: Window<'_>) -> Result<ModelInput, Error> {
        whole.memory = self.cut_memory(&whole)?;
        let parts = whole.turns.len() + 1;
        let bytes =
            whole.prompt.map_or(0, str::len) + whole.turns.iter().map(|(_, message)| message.len() + 1).sum::<usize>();
        if bytes <= self.budget * USUAL_BYTES_PER_TOKEN
            && let Some(input) = self.attempt(&whole)?
        {
            return Ok(input);
        }

        let Some((kept, input)) = most_that_fits(parts, |kept| self.attempt(&whole.last_parts(kept)))? else {
            return Err(Error::NoRoom { budget: self.budget, needed: self.input(&whole.last_parts(0))?.tokens.len() });
        };
        // A reply to nothing is useless, so the newest message is cut rather than lost.
        let by_message = !matches!(self.style, Style::Formatter(formatter) if !formatter.truncate_by_message);
        if kept == parts || (by_message && kept > 0) {
            return Ok(input);
        }
        let mut window = whole.last_parts(kept + 1);
        let oldest = *window.oldest_part();
        let longer = most_that_fits(oldest.len(), |bytes| {
            *window.oldest_part() = &oldest[oldest.ceil_char_boundary(oldest.len() - bytes)..];
            self.attempt(&window)
        })?;
        Ok(longer.filter(|(bytes, _)| *bytes > 0).map_or(input, |(_, longer)| longer))
    }

    /// The longest start of the memory that adds at most half of the budget, and leaves room for the templates.
    fn cut_memory<'w>(&self, whole: &Window<'w>) -> Result<&'w str, Error> {
        let memory = whole.memory;
        let start = |bytes| &memory[..memory.floor_char_boundary(bytes)];
        let fits = |bytes| {
            if bytes > self.budget * MAX_BYTES_PER_TOKEN
                || self.tokenizer.encode_bare(start(bytes))?.len() > self.budget / 2
            {
                return Ok(None);
            }
            self.attempt(&Window { memory: start(bytes), ..whole.last_parts(0) })
        };
        if memory.is_empty() || fits(memory.len())?.is_some() {
            return Ok(memory);
        }
        Ok(start(most_that_fits(memory.len(), fits)?.map_or(0, |(bytes, _)| bytes)))
    }

    fn attempt(&self, window: &Window<'_>) -> Result<Option<ModelInput>, Error> {
        let too_long = |text: &str| text.len() > self.budget * MAX_BYTES_PER_TOKEN;
        if window.prompt.is_some_and(too_long) || window.turns.iter().any(|(_, message)| too_long(message)) {
            return Ok(None);
        }
        Ok(Some(self.input(window)?).filter(|input| input.tokens.len() <= self.budget))
    }

    fn input(&self, window: &Window<'_>) -> Result<ModelInput, Error> {
        let (tokens, text) = match self.style {
            Style::Formatter(formatter) => {
                let text = formatter.render(window);
                (self.tokenizer.encode(&text)?, text)
            }
            // A chat template spells out its own BOS.
            Style::ChatTemplate => {
                let text = self.tokenizer.chat_template()?.render(window)?;
                (self.tokenizer.encode_bare(&text)?, text)
            }
        };
        Ok(ModelInput { text: Tokenizer::unguard(&text), tokens })
    }
}

impl<'a> Window<'a> {
    /// The parts that can be cut are the prompt, then each turn.
    fn last_parts(&self, count: usize) -> Self {
        let turns = self.turns[self.turns.len().saturating_sub(count)..].to_vec();
        Self { prompt: self.prompt.filter(|_| count > self.turns.len()), turns, ..*self }
    }

    fn oldest_part(&mut self) -> &mut &'a str {
        self.prompt.as_mut().unwrap_or_else(|| &mut self.turns[0].1)
    }
}

/// The highest count up to `limit` for which `attempt` gives something, with what it gave.
fn most_that_fits<T>(
    limit: usize,
    mut attempt: impl FnMut(usize) -> Result<Option<T>, Error>,
) -> Result<Option<(usize, T)>, Error> {
    let Some(mut best) = attempt(0)? else { return Ok(None) };
    let (mut fits, mut fails) = (0, None);
    while fits < limit && fails != Some(fits + 1) {
        let count = fails.map_or((fits * 2 + 1).min(limit), |fails: usize| fits.midpoint(fails));
        match attempt(count)? {
            Some(found) => (fits, best) = (count, found),
            None => fails = Some(count),
        }
    }
    Ok(Some((fits, best)))
}
