//! The fields that rows have, and the names that published data sets give them.

use std::sync::LazyLock;

use foldhash::HashMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    // What was asked.
    ChatHistory,
    BotName,
    UserName,
    Memory,
    Messages,
    Turns,
    History,
    System,
    Prompt,
    Question,
    Instruction,
    Input,
    Query,
    Text,
    Message,
    Context,
    Tools,
    Images,
    Choices,
    Role,
    User,
    // What was answered.
    Reply,
    Assistant,
    LeftReply,
    RightReply,
    Output1,
    Output2,
    ConversationA,
    ConversationB,
    Turn,
    Chosen,
    Rejected,
    // Who answered, and who won.
    Id,
    Left,
    Right,
    ModelA,
    ModelB,
    ChosenModel,
    RejectedModel,
    Winner,
    Loser,
    WinnerA,
    WinnerB,
    WinnerTie,
    Game1Winner,
    Game2Winner,
    Preference,
    Count,
    Weight,
    Voter,
    // Safety labels.
    Unsafe,
    Safe,
    Label,
    // A workload's own.
    MaxTokens,
    Timestamp,
    TimestampMs,
    State,
    Questions,
    UseRewardModel,
    Body,
}

/// Each field's aliases. If a row has several for one field, the first in this list wins.
const NAMES: &[(Field, &[&str])] = &[
    (Field::ChatHistory, &["chat_history"]),
    (Field::BotName, &["bot_name"]),
    (Field::UserName, &["user_name"]),
    (Field::Memory, &["memory"]),
    (Field::Messages, &["messages", "conversations", "conversation"]),
    (Field::Turns, &["turns"]),
    (Field::History, &["history"]),
    (Field::System, &["system", "system_prompt", "system_message", "instructions"]),
    (Field::Prompt, &["prompt"]),
    (Field::Question, &["prompts", "question", "problem"]),
    (Field::Instruction, &["instruction"]),
    (Field::Input, &["input"]),
    (Field::Query, &["query"]),
    (Field::Text, &["text"]),
    (Field::Message, &["message"]),
    (Field::Context, &["context"]),
    (Field::Tools, &["tools", "functions"]),
    (Field::Images, &["images", "image", "image_url"]),
    (Field::Choices, &["choices", "options"]),
    (Field::Role, &["role"]),
    (Field::User, &["user", "human"]),
    (Field::Assistant, &["assistant"]),
    (Field::Reply, &["reply", "response", "completion", "output", "answer", "solution"]),
    (Field::LeftReply, &["left_reply", "response_a", "result_x", "answer_a", "reply_a"]),
    (Field::RightReply, &["right_reply", "response_b", "result_y", "answer_b", "reply_b"]),
    (Field::Output1, &["output_1"]),
    (Field::Output2, &["output_2"]),
    (Field::ConversationA, &["conversation_a"]),
    (Field::ConversationB, &["conversation_b"]),
    (Field::Turn, &["turn"]),
    (Field::Chosen, &["chosen", "preferred_output", "chosen_response"]),
    (Field::Rejected, &["rejected", "non_preferred_output", "rejected_response"]),
    (Field::Id, &["id"]),
    (Field::Left, &["left"]),
    (Field::Right, &["right"]),
    (Field::ModelA, &["model_a", "model_1", "generator_1"]),
    (Field::ModelB, &["model_b", "model_2", "generator_2"]),
    (Field::ChosenModel, &["chosen_model"]),
    (Field::RejectedModel, &["rejected_model"]),
    (Field::Winner, &["winner"]),
    (Field::Loser, &["loser"]),
    (Field::WinnerA, &["winner_model_a"]),
    (Field::WinnerB, &["winner_model_b"]),
    (Field::WinnerTie, &["winner_tie", "tie", "is_tie", "draw"]),
    (Field::Game1Winner, &["g1_winner"]),
    (Field::Game2Winner, &["g2_winner"]),
    (Field::Preference, &["preference"]),
    (Field::Count, &["count", "num_votes"]),
    (Field::Weight, &["weight"]),
    (Field::Voter, &["voter"]),
    (Field::Unsafe, &["unsafe", "is_unsafe"]),
    (Field::Safe, &["safe", "is_safe"]),
    (Field::Label, &["response_label", "response_harm_label", "label"]),
    (Field::MaxTokens, &["max_tokens", "max_completion_tokens", "max_output_tokens", "output_tokens"]),
    (Field::Timestamp, &["timestamp", "timestamp_seconds", "time", "created_at"]),
    (Field::TimestampMs, &["timestamp_ms"]),
    (Field::State, &["state"]),
    (Field::Questions, &["questions"]),
    (Field::UseRewardModel, &["use_reward_model"]),
    (Field::Body, &["body", "item"]),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FieldAlias {
    pub field: Field,
    /// The name's index among its field's aliases. The lowest wins.
    pub rank: u8,
}

impl FieldAlias {
    pub fn of(name: &str) -> Option<Self> {
        static BY_LETTERS: LazyLock<HashMap<Vec<u8>, FieldAlias>> = LazyLock::new(|| {
            let aliases = |&(field, names): &(Field, &'static [&str])| {
                names.iter().zip(0..).map(move |(name, rank)| (letters(name).collect(), FieldAlias { field, rank }))
            };
            NAMES.iter().flat_map(aliases).collect()
        });
        // This runs for each key of a million rows, so it allocates nothing.
        let (mut buffer, mut length) = ([0; 24], 0);
        for letter in letters(name.trim()) {
            *buffer.get_mut(length)? = letter;
            length += 1;
        }
        BY_LETTERS.get(&buffer[..length]).copied()
    }
}

const _: () = assert!(NAMES.len() <= u64::BITS as usize);

impl Field {
    pub fn bit(self) -> u64 {
        1 << self as u32
    }

    pub fn name(self) -> &'static str {
        NAMES.iter().find(|(field, _)| *field == self).expect("every field has names").1[0]
    }
}

/// Whether two names differ only in case and spacing.
pub fn is_same_name(a: &str, b: &str) -> bool {
    letters(a).eq(letters(b))
}

fn letters(name: &str) -> impl Iterator<Item = u8> {
    name.bytes().filter(|byte| !matches!(byte, b'_' | b'-' | b' ')).map(|byte| byte.to_ascii_lowercase())
}
