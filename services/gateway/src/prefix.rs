//! Hashes the part of a conversation that stays the same from turn to turn, to route it to the replica that cached it.

use gauntlet_proto::v1::*;
use gauntlet_requests::conversations::DEFAULT_BOT_NAME;
use serde_json::Value;

/// How much of a raw prompt is hashed. A shorter one may change replicas as it grows, but has little cached to lose.
const TEXT_BYTES: usize = 512;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Prefix(pub [u8; 32]);

impl Prefix {
    fn of<Part: AsRef<[u8]>>(parts: impl IntoIterator<Item = Part>) -> Self {
        let mut hasher = blake3::Hasher::new();
        parts.into_iter().for_each(|part| _ = hasher.update(part.as_ref()).update(&[0]));
        Self(hasher.finalize().into())
    }

    pub fn of_text(text: &str) -> Self {
        Self::of([&text.as_bytes()[..text.len().min(TEXT_BYTES)]])
    }
}

/// Returns the messages up to and including the user's first, since many conversations share a persona and greeting.
fn opening<Message>(messages: &[Message], is_the_users: impl Fn(&Message) -> bool) -> &[Message] {
    messages.split_inclusive(is_the_users).next().unwrap_or_default()
}

fn opening_text<'a>(turns: &'a [Turn], bot_name: &str) -> impl Iterator<Item = &'a String> + use<'a> {
    let bot_name = if bot_name.is_empty() { DEFAULT_BOT_NAME } else { bot_name };
    opening(turns, |turn| turn.sender != bot_name).iter().map(|turn| &turn.message)
}

pub trait HasPrefix {
    fn prefix(&self) -> Prefix;
}

impl HasPrefix for ChatRequest {
    fn prefix(&self) -> Prefix {
        let scene = [&self.bot_name, &self.user_name, &self.memory, &self.prompt];
        Prefix::of(scene.into_iter().chain(opening_text(&self.chat_history, &self.bot_name)))
    }
}

impl HasPrefix for ScoreRequest {
    fn prefix(&self) -> Prefix {
        Prefix::of(opening_text(&self.chat_history, &self.bot_name))
    }
}

impl HasPrefix for GenerateRequest {
    fn prefix(&self) -> Prefix {
        Prefix::of_text(&self.prompt)
    }
}

impl HasPrefix for DecideRequest {
    fn prefix(&self) -> Prefix {
        Prefix::of_text(&self.state)
    }
}

impl HasPrefix for GetReplicaRequest {
    fn prefix(&self) -> Prefix {
        Prefix::default()
    }
}

/// For the JSON body of an HTTP route. An invalid body is still routed, and the replica reports the error.
impl HasPrefix for [u8] {
    fn prefix(&self) -> Prefix {
        let body: Value = serde_json::from_slice(self).unwrap_or_default();
        match body["messages"].as_array() {
            Some(messages) => {
                let messages = opening(messages, |message| message["role"] == "user");
                Prefix::of(messages.iter().map(|message| message["content"].to_string()))
            }
            None => Prefix::of_text(&body.get("state").unwrap_or(&body["prompt"]).to_string()),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Returns the gRPC and OpenAI prefixes of a conversation whose turns alternate, beginning with the bot.
    fn prefixes(messages: &[&str]) -> [Prefix; 2] {
        let turns = || [("Bot", "assistant"), ("Ann", "user")].into_iter().cycle().zip(messages);
        let chat_history = turns().map(|((sender, _), text)| Turn { sender: sender.into(), message: text.to_string() });
        let messages: Value = turns().map(|((_, role), text)| json!({"role": role, "content": text})).collect();
        let chat = ChatRequest { chat_history: chat_history.collect(), ..ChatRequest::default() };
        [chat.prefix(), json!({"messages": messages}).to_string().as_bytes().prefix()]
    }

    #[test]
    fn a_conversation_keeps_its_prefix_as_it_grows_and_another_with_the_same_greeting_has_its_own() {
        let (first, other) = (prefixes(&["Hi", "Cats?"]), prefixes(&["Hi", "Dogs?"]));
        assert_eq!(first, prefixes(&["Hi", "Cats?", "Yes", "Why?"]));
        assert!(first[0] != other[0] && first[1] != other[1]);
    }

    #[test]
    fn a_raw_prompt_is_known_by_its_start() {
        let of = |prompt: String| json!({"prompt": prompt}).to_string().as_bytes().prefix();
        assert_eq!(of("é".repeat(300)), of("é".repeat(400)));
        assert_ne!(of("é".repeat(300)), of("e".repeat(600)));
    }

    #[test]
    fn questions_are_known_by_their_state() {
        let of = |state, name: &str| json!({"state": state, "questions": {name: {}}}).to_string().as_bytes().prefix();
        assert_eq!(of("Rain", "a"), of("Rain", "b"));
        assert_ne!(of("Rain", "a"), of("Sun", "a"));
    }
}
