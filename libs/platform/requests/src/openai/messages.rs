//! OpenAI's messages as a conversation.

use crate::conversations::{DEFAULT_BOT_NAME, DEFAULT_USER_NAME, MAX_NAME_BYTES, MAX_TURNS};
use gauntlet_proto::v1 as api;
use gauntlet_text::{Conversation, Role, Turn};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::BodyFields;
use crate::{Invalid, in_range};

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a text, or a list of text parts")]
enum Content {
    Text(String),
    Parts(Vec<TextPart>),
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum TextPart {
    Text { text: String },
}

/// Leading system messages become the memory. The last `name` given for each side becomes that side's name.
pub fn conversation(messages: Vec<Map<String, Value>>) -> Result<Conversation, Invalid> {
    in_range("messages: number of messages", messages.len(), 1..=MAX_TURNS)?;
    let mut conversation = Conversation {
        bot_name: DEFAULT_BOT_NAME.into(),
        user_name: DEFAULT_USER_NAME.into(),
        ..Conversation::default()
    };
    let (mut memory, mut turns) = (Vec::new(), Vec::new());
    for (index, message) in messages.into_iter().enumerate() {
        let (role, name, text) = parse(BodyFields::new(message, format!("messages[{index}].")))?;
        match (role, name) {
            (Role::Bot, Some(name)) => conversation.bot_name = name,
            (Role::User, Some(name)) => conversation.user_name = name,
            _ => {}
        }
        if role == Role::System && turns.is_empty() { memory.push(text) } else { turns.push((role, text)) }
    }
    // An empty memory counts as none, so an empty system message is kept as a turn: it turns off a template's default
    // persona.
    if memory == [""] {
        turns.insert(0, (Role::System, String::new()));
    }
    let turn = |(role, message)| {
        let sender = match role {
            Role::System => "System",
            Role::User => &conversation.user_name,
            Role::Bot => &conversation.bot_name,
        };
        Turn { role, sender: sender.to_owned(), message }
    };
    Ok(Conversation { memory: memory.join("\n\n"), turns: turns.into_iter().map(turn).collect(), ..conversation })
}

/// The messages as a `ChatRequest`, which has no place for a system message after the first turn.
pub fn chat_request(messages: Vec<Map<String, Value>>) -> Result<api::ChatRequest, Invalid> {
    let Conversation { bot_name, user_name, memory, mut turns, .. } = conversation(messages)?;
    turns.retain(|turn| turn.role != Role::System || !turn.message.is_empty());
    if turns.iter().any(|turn| turn.role == Role::System) {
        return Err(Invalid("messages: for a battle or an endpoint, system messages must come first".into()));
    }
    let chat_history = turns.into_iter().map(|Turn { sender, message, .. }| api::Turn { sender, message }).collect();
    Ok(api::ChatRequest { bot_name, user_name, memory, chat_history, ..api::ChatRequest::default() })
}

fn parse(mut message: BodyFields) -> Result<(Role, Option<String>, String), Invalid> {
    let role = match message.require::<String>("role")?.as_str() {
        "system" | "developer" => Role::System,
        "user" => Role::User,
        "assistant" => Role::Bot,
        other => {
            return Err(message.invalid("role", format!("must be system, developer, user or assistant, not {other:?}")));
        }
    };
    let name = message.take::<String>("name")?.filter(|name| !name.is_empty());
    if name.as_ref().is_some_and(|name| name.len() > MAX_NAME_BYTES) {
        return Err(message.invalid("name", format!("must have at most {MAX_NAME_BYTES} bytes")));
    }
    // Thinking models are trained without the thoughts of earlier turns, and their templates leave those out.
    let has_thoughts = message.take::<String>("reasoning_content")?.or(message.take("reasoning")?).is_some();
    let text = match message.take("content")? {
        None if has_thoughts => String::new(),
        None => return Err(message.invalid("content", "it is required")),
        Some(Content::Text(text)) => text,
        Some(Content::Parts(parts)) => {
            parts.into_iter().map(|TextPart::Text { text }| text).collect::<Vec<_>>().join("\n")
        }
    };
    // A client may send an earlier reply back just as it came.
    message.allow("tool_calls", &json!([]));
    message.allow("annotations", &json!([]));
    message.allow("images", &json!([]));
    message.pass_over::<Value>(&[
        "thinking_blocks",
        "reasoning_details",
        "provider_specific_fields",
        "cache_control",
    ])?;
    message.finish().map(|()| (role, name, text))
}
