//! What every battle has, whoever decides it: two replies to one conversation.

use std::time::{Duration, SystemTime};

use gauntlet_proto::v1::*;
use gauntlet_spine::client;
use gauntlet_spine::replicas::Replicas;
use tokio::time::{Instant, timeout_at};
use tonic::{Code, Status};

use crate::disclosure;

/// A message may have megabytes, and a page of battles holds a thousand.
const KEPT_CHARACTERS: usize = 10_000;

/// The inner error is the entry's own. The outer is the platform's, which could not put the question to it.
pub async fn reply(
    replicas: &Replicas,
    id: &str,
    chat: ChatRequest,
    deadline: Duration,
) -> Result<Result<String, Status>, Status> {
    let end = Instant::now() + deadline;
    let replica = match timeout_at(end, replicas.ready(id, deadline)).await {
        Ok(Err(cannot_start)) if cannot_start.code() == Code::Aborted => return Ok(Err(cannot_start)),
        Ok(found) => found?,
        Err(_) => return Err(Status::unavailable(format!("the replica of {id} was not ready in time"))),
    };
    match timeout_at(end, replica.inference().chat(client::within(deadline, chat))).await {
        Ok(Err(status)) if client::never_connected(&status) => Err(status),
        Ok(answer) => Ok(answer.map(|answer| answer.into_inner().reply)),
        Err(_) => Ok(Err(Status::deadline_exceeded(format!("no reply within {} s", deadline.as_secs_f64())))),
    }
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
