//! The conversation that a row's replies answer.

use gauntlet_chat::conversations::{self, DEFAULT_BOT_NAME, DEFAULT_USER_NAME};
use gauntlet_proto::v1::ChatRequest;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::rows::{Field, Row};

/// A message as OpenAI's API and TRL's data sets have it.
#[derive(Clone, Deserialize, PartialEq)]
pub struct Message {
    role: String,
    pub content: String,
}

/// The messages in a field, if it holds a list of objects. Any other text is one message, brackets or not.
pub fn messages(row: &Row, field: Field) -> Result<Option<Vec<Message>>, String> {
    let list = serde_json::from_str::<Vec<Value>>(&row[field]).ok();
    let list = list.filter(|items| items.first().is_some_and(|first| first.get("role").is_some()));
    let parsed = list.map(|items| serde_json::from_value(items.into())).transpose();
    parsed.map_err(|error| format!("{}: each message needs a role and a text as its content: {error}", field.names()))
}

/// The messages of a text such as "Human: Why?\n\nAssistant: So.", as HH-RLHF has its replies. Any other text has none.
pub fn transcript(text: &str) -> Vec<Message> {
    let Some(turns) = text.trim_start().strip_prefix("Human:").filter(|it| it.contains("\n\nAssistant:")) else {
        return Vec::new();
    };
    let roles = || ["user"].into_iter().chain(std::iter::repeat("assistant"));
    let parts = turns.split("\n\nHuman:").flat_map(|exchange| exchange.split("\n\nAssistant:").zip(roles()));
    parts.map(|(content, role)| Message { role: role.into(), content: content.trim().into() }).collect()
}

/// `earlier` are the messages that stand before the reply in the reply's own field.
pub fn conversation(row: &Row, earlier: Vec<Message>) -> Result<ChatRequest, String> {
    let mut memory = Vec::from_iter(row.filled(Field::Memory).map(str::to_owned));
    let bot_name = row.filled(Field::BotName).unwrap_or(DEFAULT_BOT_NAME);
    let turn = |sender: &str, message: &str| json!({"sender": sender, "message": message});
    let history =
        match (&row[Field::ChatHistory], Some(earlier).filter(|it| !it.is_empty()).or(messages(row, Field::Prompt)?)) {
            ("", None) => json!([turn(DEFAULT_USER_NAME, row.filled(Field::Prompt)?)]),
            ("", Some(messages)) => {
                let mut turns = Vec::new();
                for Message { role, content } in messages {
                    match role.trim().to_lowercase().as_str() {
                        "system" | "developer" => memory.push(content),
                        "user" | "human" => turns.push(turn(DEFAULT_USER_NAME, &content)),
                        "assistant" => turns.push(turn(bot_name, &content)),
                        _ => return Err(format!("prompt: the role \"{role:.40}\" is not system, user or assistant")),
                    }
                }
                turns.into()
            }
            (turns, _) => {
                serde_json::from_str(turns).map_err(|error| format!("chat_history: not valid JSON: {error}"))?
            }
        };
    let chat = json!({"chat_history": history, "bot_name": &row[Field::BotName], "memory": memory.join("\n\n")});
    conversations::from_row(chat, &mut Default::default())
}
