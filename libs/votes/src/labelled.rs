//! Pairs of replies with people's votes on them, against which a judge is checked.

use foldhash::HashMap;
use gauntlet_chat::Invalid;
use gauntlet_chat::conversations::{self, DEFAULT_USER_NAME};
use gauntlet_proto::v1::{ChatRequest, CheckJudgeRequest};
use gauntlet_stats::Winner;
use prost::Message;
use serde_json::{Value, json};

use crate::replies::Replies;
use crate::rows::{self, Field, Row};
use crate::{Files, winner};

/// Each pair once, with its votes summed. Ties are left out, since they prefer neither reply.
pub fn read_pairs(files: Files) -> Result<Vec<CheckJudgeRequest>, Invalid> {
    let (replies, mut pairs, mut places) = (Replies::new(files.pairs)?, Vec::new(), HashMap::default());
    rows::each(files.votes, &[Field::Winner], |row| {
        let (winner, texts) = (winner(row)?, replies.of(row)?);
        if winner == Winner::Tie {
            return Ok(());
        }
        let pair = CheckJudgeRequest {
            conversation: Some(conversation(texts)?),
            left_reply: texts[Field::LeftReply].to_owned(),
            right_reply: texts[Field::RightReply].to_owned(),
            ..CheckJudgeRequest::default()
        };
        let place = *places.entry(pair.encode_to_vec()).or_insert_with(|| {
            pairs.push(pair);
            pairs.len() - 1
        });
        *(if winner == Winner::Left { &mut pairs[place].left_votes } else { &mut pairs[place].right_votes }) += 1;
        Ok(())
    })?;
    if pairs.is_empty() {
        return Err(Invalid(format!("{}: it holds no vote that prefers one reply", files.votes.display())));
    }
    Ok(pairs)
}

fn conversation(row: &Row) -> Result<ChatRequest, String> {
    let history = match &row[Field::ChatHistory] {
        "" => json!([{"sender": DEFAULT_USER_NAME, "message": row.filled(Field::Prompt)?}]),
        turns => {
            serde_json::from_str::<Value>(turns).map_err(|error| format!("chat_history: not valid JSON: {error}"))?
        }
    };
    let chat = json!({"chat_history": history, "bot_name": &row[Field::BotName], "memory": &row[Field::Memory]});
    conversations::from_row(chat, &mut Default::default())
}
