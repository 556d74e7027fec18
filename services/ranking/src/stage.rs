//! What every battle has, whoever decides it: two replies to one conversation.

use std::time::{Duration, SystemTime};

use gauntlet_proto::v1::*;
use gauntlet_spine::client;
use gauntlet_spine::replicas::Replicas;
use tonic::Status;

use crate::disclosure;

/// A message may have megabytes, and a page of battles holds a thousand.
const KEPT_CHARACTERS: usize = 10_000;

pub async fn reply(replicas: &Replicas, id: &str, chat: ChatRequest, deadline: Duration) -> Result<String, Status> {
    let ask = async { replicas.ready(id, deadline).await?.inference().chat(client::within(deadline, chat)).await };
    let late = || Status::deadline_exceeded(format!("no reply within {} s", deadline.as_secs_f64()));
    Ok(tokio::time::timeout(deadline, ask).await.map_err(|_| late())??.into_inner().reply)
}

pub fn side(id: &str, reply: Result<String, Status>) -> BattleSide {
    let side = BattleSide { submission_id: id.to_owned(), ..BattleSide::default() };
    match reply {
        Ok(reply) => BattleSide { reply, ..side },
        Err(status) => BattleSide { error: format!("{}: {}", status.code(), status.message()), ..side },
    }
}

/// The battle before anyone has decided it. It is already void if a side gave no reply.
pub fn battle(id: String, chat: &ChatRequest, entries: [&Submission; 2], sides: [BattleSide; 2]) -> Battle {
    let is_void = sides.iter().any(|side| !side.error.is_empty());
    let is_blind = !sides.iter().any(|side| entries.iter().any(|entry| disclosure::names(&side.reply, entry)));
    let [left, right] = sides.map(Some);
    Battle {
        id,
        time: Some(SystemTime::now().into()),
        last_turn: chat.chat_history.last().map(start_of),
        left,
        right,
        outcome: if is_void { Outcome::Void } else { Outcome::Unspecified }.into(),
        left_out: if is_void || is_blind { "" } else { "a reply names one of the models" }.into(),
        ..Battle::default()
    }
}

fn start_of(turn: &Turn) -> Turn {
    let [sender, message] = [&turn.sender, &turn.message].map(|text| format!("{text:.KEPT_CHARACTERS$}"));
    Turn { sender, message }
}
