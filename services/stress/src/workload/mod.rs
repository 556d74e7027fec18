//! The requests of a run.

mod feed;
mod words;

use std::collections::VecDeque;
use std::sync::Arc;

use gauntlet_proto::v1::workload_row::Input;
use gauntlet_proto::v1::*;
use gauntlet_requests::conversations::{DEFAULT_BOT_NAME, DEFAULT_USER_NAME};
use gauntlet_text::Tokenizer;
use prost::Message;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use sha2::{Digest, Sha256};

pub use self::feed::Feed;
use self::words::Words;
use crate::target::Request;

/// Shorter synthetic prompts would too often be the same.
pub const MIN_INPUT_TOKENS: u32 = 4;
pub const WORDS_IN_A_QUESTION: usize = 12;

/// Generates requests. Within a run, the same series and number always give the same request.
#[derive(Clone)]
pub struct RequestGenerator {
    pub workload: Arc<Workload>,
    pub tokenizer: Option<Arc<Tokenizer>>,
    pub api: TextApi,
    pub questions: Option<u32>,
    /// How many tokens the server's template and tokenizer add to a synthetic prompt.
    pub overhead: u32,
    words: Arc<Words>,
    seed: u64,
    /// Keeps this run's prompts out of what a server has cached from an earlier one.
    salt: u64,
}

/// Returns a random generator seeded by `keys`. Different keys give independent generators.
pub fn rng_for(keys: &[u64]) -> Xoshiro256PlusPlus {
    let mix = |mut rng: Xoshiro256PlusPlus, key: &u64| Xoshiro256PlusPlus::seed_from_u64(rng.random::<u64>() ^ key);
    keys.iter().fold(Xoshiro256PlusPlus::seed_from_u64(0), mix)
}

impl RequestGenerator {
    pub fn new(workload: Workload, plan: &StressPlan, tokenizer: Option<Tokenizer>) -> Self {
        let single_prompts = workload.rows.is_empty() && workload.turns() == 1;
        let api = match workload.api() {
            TextApi::Unspecified if single_prompts => TextApi::Completions,
            TextApi::Unspecified => TextApi::Chat,
            chosen => chosen,
        };
        let added = |tokenizer: &Tokenizer| Some(tokenizer.encode("").ok()?.len() as u32);
        Self {
            api,
            questions: plan.questions.first().copied(),
            overhead: tokenizer.as_ref().and_then(added).unwrap_or(0),
            words: Arc::new(Words::new(tokenizer.as_ref())),
            tokenizer: tokenizer.map(Arc::new),
            seed: plan.seed,
            salt: if workload.allow_cache { 0 } else { rand::random() },
            workload: Arc::new(workload),
        }
    }

    pub fn sha256(&self, plan: &StressPlan) -> String {
        hex::encode(self.hash(plan).finalize())
    }

    /// The hash of the settings and then of each row, to which more rows may be added.
    pub fn hash(&self, plan: &StressPlan) -> Sha256 {
        let mut hash = Sha256::new();
        // The tokenizer's path is left out, since moving the tokenizer does not change the workload.
        let settings = Workload { tokenizer: String::new(), api: self.api.into(), ..self.without_rows() };
        let settings = StressPlan { workload: Some(settings), questions: plan.questions.clone(), ..Default::default() };
        hash.update(settings.encode_length_delimited_to_vec());
        self.workload.rows.iter().for_each(|row| hash.update(row.encode_length_delimited_to_vec()));
        hash
    }

    pub fn without_rows(&self) -> Workload {
        Workload { rows: Vec::new(), tokenizer: self.workload.tokenizer.clone(), ..*self.workload }
    }

    /// The length that each input must have, if it must have one.
    pub fn exact_input_tokens(&self) -> Option<u32> {
        self.workload.input_tokens.filter(|_| self.questions.is_none() && self.workload.turns() == 1)
    }

    pub fn has_decide(&self) -> bool {
        self.questions.is_some() || self.workload.rows.iter().any(|row| matches!(row.input, Some(Input::Decide(_))))
    }

    /// Starts conversation `number` of a `series`. All series use the same rows, but different synthetic prompts.
    pub fn session(&self, series: u64, number: u64) -> Session {
        let (workload, mut rng) = (&self.workload, rng_for(&[self.seed, self.salt, series, number]));
        let row = workload.rows.get((number as usize).checked_rem(workload.rows.len()).unwrap_or(0));
        let mut input = row.and_then(|row| row.input.clone()).unwrap_or_else(|| self.synthetic(&mut rng));
        if row.is_some() && !workload.allow_cache {
            opening(&mut input).insert_str(0, &format!("{:08x} ", rng.random::<u32>()));
        }
        let mut ahead = VecDeque::new();
        match &mut input {
            Input::Prompt(prompt) if self.api == TextApi::Chat => input = chat_of([std::mem::take(prompt)]),
            Input::Prompt(_) => {}
            Input::Chat(chat) => ahead = hold_back(chat, workload.turns() as usize - 1),
            Input::Decide(decide) => self.questions.into_iter().for_each(|count| resize(&mut decide.questions, count)),
        }
        let request = Request {
            input,
            max_tokens: workload.output_tokens.or(row.and_then(|row| row.max_tokens)),
            ignore_eos: workload.ignore_eos(),
            candidates: workload.candidates,
            temperature: workload.temperature,
            // Some servers hold a seed in 31 bits.
            seed: rng_for(&[self.seed, number]).random_range(0..1 << 31),
        };
        Session { request, ahead }
    }

    fn synthetic(&self, rng: &mut Xoshiro256PlusPlus) -> Input {
        let (tokens, shared) = (self.workload.input_tokens(), self.workload.shared_prefix_tokens);
        let mut prompt = String::new();
        self.words.append(&mut prompt, shared as usize, &mut rng_for(&[self.seed, self.salt]));
        self.words.append(
            &mut prompt,
            (tokens - shared).saturating_sub(self.overhead).max(MIN_INPUT_TOKENS) as usize,
            rng,
        );
        let mut text = |count| {
            let mut text = String::new();
            self.words.append(&mut text, count, rng);
            text
        };
        match (self.questions, self.workload.turns()) {
            (Some(count), _) => {
                let kind = Some(question::Kind::YesNo(YesNo::default()));
                let question = |_| Question { text: text(WORDS_IN_A_QUESTION) + "?", kind: kind.clone() };
                let questions = (0..count).map(question).collect();
                Input::Decide(DecideRequest { state: prompt, questions, ..Default::default() })
            }
            (None, 1) => Input::Prompt(prompt),
            (None, turns) => chat_of([prompt].into_iter().chain((1..turns).map(|_| text(tokens as usize)))),
        }
    }
}

/// The text that a server reads first.
fn opening(input: &mut Input) -> &mut String {
    match input {
        Input::Prompt(prompt) => prompt,
        Input::Decide(decide) => &mut decide.state,
        Input::Chat(ChatRequest { memory, prompt, chat_history, .. }) => match chat_history.first_mut() {
            Some(turn) if memory.is_empty() && prompt.is_empty() => &mut turn.message,
            _ if memory.is_empty() => prompt,
            _ => memory,
        },
    }
}

/// Builds a chat from a user's messages, with an empty reply between each two.
fn chat_of(messages: impl IntoIterator<Item = String>) -> Input {
    let turn = |sender: &str, message| Turn { sender: sender.into(), message };
    let pairs = messages.into_iter().map(|text| [turn(DEFAULT_BOT_NAME, String::new()), turn(DEFAULT_USER_NAME, text)]);
    let chat_history = pairs.flatten().skip(1).collect();
    Input::Chat(ChatRequest { bot_name: DEFAULT_BOT_NAME.into(), chat_history, ..Default::default() })
}

/// Takes up to `count` of the user's last turns off the conversation, with the replies before them. Messages that
/// the user sent in a row are one turn.
fn hold_back(chat: &mut ChatRequest, count: usize) -> VecDeque<Vec<Turn>> {
    let (history, mut ahead) = (&mut chat.chat_history, VecDeque::new());
    let after_last =
        |turns: &[Turn], bot| Some(turns.iter().rposition(|turn| (turn.sender == chat.bot_name) == bot)? + 1);
    while ahead.len() < count
        && let Some(asked) = after_last(history, true)
        && let Some(answered) = after_last(&history[..asked], false)
    {
        ahead.push_front(history.split_off(asked));
        history.truncate(answered);
    }
    ahead
}

/// Repeats or cuts the questions to `count`. A repeat gets a number, or the server would find it in its cache.
fn resize(questions: &mut Vec<Question>, count: u32) {
    let again = |(number, question): (usize, &Question)| match number < questions.len() || question.text.is_empty() {
        true => question.clone(),
        false => Question { text: format!("{number}. {}", question.text), ..question.clone() },
    };
    *questions = questions.iter().cycle().take(count as usize).enumerate().map(again).collect();
}

/// A conversation's next request, and the user's turns that are still to come.
pub struct Session {
    pub request: Request,
    ahead: VecDeque<Vec<Turn>>,
}
