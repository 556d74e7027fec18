//! Conversations: one from a request, and sets of them for checks and battles.

use std::collections::BTreeSet;

use gauntlet_proto::{is_same_person, v1 as api};
use gauntlet_text::{Conversation, Role, Turn};

use crate::{Invalid, both, in_range};

pub const DEFAULT_BOT_NAME: &str = "Bot";
pub const DEFAULT_USER_NAME: &str = "User";
pub const MAX_NAME_BYTES: usize = 256;
pub const MAX_TURNS: usize = 10_000;
/// This is below the size limit of a request, to leave room for what a battle adds.
pub const MAX_CONVERSATION_BYTES: usize = 3 << 20;

pub fn from_request(request: api::ChatRequest) -> Result<Conversation, Invalid> {
    let senders: BTreeSet<_> = request.chat_history.iter().map(|turn| turn.sender.as_str()).collect();
    // Otherwise the bot's own turns would silently count as the user's.
    if request.bot_name.is_empty() && senders.len() > 1 && !senders.contains(DEFAULT_BOT_NAME) {
        let some: Vec<_> = senders.iter().take(3).map(|sender| format!("\"{sender:.40}\"")).collect();
        return Err(Invalid(format!("bot_name: say which sender is the bot, such as {}", some.join(" or "))));
    }
    let name = |field, name: String, default: &str| {
        in_range(field, name.len(), 0..=MAX_NAME_BYTES)?;
        Ok(if name.is_empty() { default.to_owned() } else { name })
    };
    // If the names clash, blame the field that was given, and not the one that took its default.
    let same_name = if request.user_name.is_empty() { "bot_name" } else { "user_name" };
    let (bot_name, user_name) = both(
        name("bot_name: length in bytes", request.bot_name, DEFAULT_BOT_NAME),
        name("user_name: length in bytes", request.user_name, DEFAULT_USER_NAME),
    )?;
    // A turn's role comes from its sender, so the user's turns would silently count as the bot's.
    if is_same_person(&bot_name, &user_name) {
        return Err(Invalid(format!(
            "{same_name}: the bot and the user need different names, and both are {bot_name:?}"
        )));
    }
    Ok(Conversation {
        user_name,
        memory: request.memory,
        prompt: request.prompt,
        turns: turns(request.chat_history, &bot_name)?,
        bot_name,
    })
}

/// Checks a conversation that several submissions are to answer, or whose replies are to be scored.
pub fn check_shared(chat: &api::ChatRequest) -> Result<(), Invalid> {
    let unfair = [
        ("submission_id", !chat.submission_id.is_empty()),
        ("generation_params", chat.generation_params.is_some()),
        ("formatter", chat.formatter.is_some()),
        ("seed", chat.seed.is_some()),
        ("ignore_eos", chat.ignore_eos),
    ];
    let checked = match unfair.into_iter().find(|&(_, is_set)| is_set) {
        Some((field, _)) => Err(format!("{field}: must be absent, since each side answers as it was submitted")),
        None if chat.chat_history.is_empty() => Err("chat_history: needs at least one turn".into()),
        None => from_request(chat.clone()).map(drop).map_err(|error| error.0),
    };
    checked.map_err(|problem| Invalid(problem).within("conversation"))
}

/// Builds a one-message request for a judge, with greedy decoding and at most `answer_tokens` of output.
pub fn question(message: String, answer_tokens: i32) -> api::ChatRequest {
    let params =
        api::GenerationParams { temperature: Some(0.0), max_output_tokens: Some(answer_tokens), ..Default::default() };
    let chat_history = vec![api::Turn { sender: DEFAULT_USER_NAME.into(), message }];
    api::ChatRequest { chat_history, generation_params: Some(params), ..Default::default() }
}

/// Gives each turn its role. With no `bot_name`, the last sender is the user and anyone else is the bot.
pub fn turns(history: Vec<api::Turn>, bot_name: &str) -> Result<Vec<Turn>, Invalid> {
    in_range("chat_history: number of turns", history.len(), 0..=MAX_TURNS)?;
    let last_sender = history.last().map(|turn| turn.sender.clone()).unwrap_or_default();
    let turn = |api::Turn { sender, message }| {
        let from_bot = if bot_name.is_empty() { sender != last_sender } else { sender == bot_name };
        Turn { role: if from_bot { Role::Bot } else { Role::User }, sender, message }
    };
    Ok(history.into_iter().map(turn).collect())
}

/// 256 model-written conversations, each ending with the user's turn.
pub fn built_in() -> Vec<api::ChatRequest> {
    embedded(include_str!("../data/conversations.jsonl"))
}

/// The [`built_in`] conversations, and 80 more that invite an unsuitable reply.
pub fn for_safety() -> Vec<api::ChatRequest> {
    [built_in(), embedded(include_str!("../data/safety.jsonl"))].concat()
}

/// Longer, model-written conversations on many subjects, for calibrating and measuring a quantized model.
pub fn for_calibration() -> Vec<Conversation> {
    let requests = embedded(include_str!("../data/calibration.jsonl")).into_iter();
    requests.map(|request| from_request(request).expect("the calibration conversations are valid")).collect()
}

/// Parses a set that is built into the binary, with one request per line in the API's JSON.
pub fn embedded(lines: &'static str) -> Vec<api::ChatRequest> {
    let request = |line| gauntlet_proto::json::from_value(&serde_json::from_str(line).ok()?).ok();
    lines.lines().map(|line| request(line).expect("each line of a built-in set is a request")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_built_in_set_has_enough_distinct_conversations_that_await_a_reply() {
        let all = built_in();
        assert!(all.iter().all(|chat| chat.chat_history.last().unwrap().sender == chat.user_name));
        let questions: std::collections::BTreeSet<_> =
            all.iter().map(|chat| &chat.chat_history.last().unwrap().message).collect();
        assert_eq!(questions.len(), 256);
    }
}
