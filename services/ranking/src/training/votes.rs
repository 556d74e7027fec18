//! The votes that a training learns from, and the later ones on which it is compared.

use std::collections::{HashMap, HashSet};

use gauntlet_proto::v1::{Battle, CheckJudgeRequest, Outcome};
use prost::Message;
use sea_orm::DbErr;

use crate::excerpt;
use crate::store::{BattleFilter, Log, Store};

const MOST_VOTES: usize = 10_000;
const MOST_ROWS_READ: usize = 100_000;
/// One busy voter must not teach the model their own taste.
const MOST_OF_A_VOTER: u32 = 100;
const PAGE_SIZE: u64 = 200;
/// No scorer reads more of a conversation than this.
const CONVERSATION_BYTES: usize = 16 << 10;

/// A vote for one of two different replies.
pub struct Choice {
    pub sequence: i64,
    /// Empty if the voter is not known.
    pub voter: String,
    pub pair: CheckJudgeRequest,
}

impl Choice {
    fn of(sequence: i64, battle: Battle) -> Option<Self> {
        let (left_votes, right_votes) = match battle.outcome() {
            Outcome::Left => (1, 0),
            Outcome::Right => (0, 1),
            _ => return None,
        };
        let [left_reply, right_reply] = battle.sides().map(|side| side.reply.clone());
        if !battle.left_out.is_empty() || left_reply.is_empty() || right_reply.is_empty() || left_reply == right_reply {
            return None;
        }
        let conversation = Some(excerpt::abridged(battle.chat?, CONVERSATION_BYTES));
        let pair = CheckJudgeRequest { conversation, left_reply, right_reply, left_votes, right_votes };
        Some(Self { sequence, voter: battle.voter.unwrap_or_default().id, pair })
    }

    /// The same for the same conversation and replies, on whichever sides.
    fn content(&self) -> blake3::Hash {
        let CheckJudgeRequest { conversation, left_reply, right_reply, .. } = &self.pair;
        let chat = conversation.as_ref().map(Message::encode_to_vec).unwrap_or_default();
        blake3::hash(&[&chat, left_reply.min(right_reply).as_bytes(), left_reply.max(right_reply).as_bytes()].join(&0))
    }
}

/// Returns the latest choices up to the sequence number `last`, oldest first.
pub async fn read(store: &Store, last: i64) -> Result<Vec<Choice>, DbErr> {
    let (voids, mut choices, mut counts) = (store.voids().await?, Vec::new(), HashMap::<_, u32>::new());
    let (mut before, mut rows_read) = (last + 1, 0);
    while choices.len() < MOST_VOTES && rows_read < MOST_ROWS_READ {
        let newest = BattleFilter { newest_first: true, ..BattleFilter::default() };
        let page = store.list(Log::HumanVotes, newest, before, PAGE_SIZE).await?;
        let Some(&(oldest, _)) = page.last() else { break };
        (before, rows_read) = (oldest, rows_read + page.len());
        let counted = page.into_iter().filter(|(_, battle)| !voids.cover_battle(battle));
        for choice in counted.filter_map(|(sequence, battle)| Choice::of(sequence, battle)) {
            let count = counts.entry(choice.voter.clone()).or_default();
            *count += 1;
            if choice.voter.is_empty() || *count <= MOST_OF_A_VOTER {
                choices.push(choice);
            }
        }
    }
    choices.reverse();
    Ok(choices)
}

/// Splits choices at a sequence number. A later one that repeats an earlier battle is not unseen, and is left out.
pub fn split(choices: Vec<Choice>, first_later: i64) -> (Vec<Choice>, Vec<Choice>) {
    let (earlier, mut later): (Vec<_>, Vec<_>) = choices.into_iter().partition(|choice| choice.sequence < first_later);
    let seen = HashSet::<_>::from_iter(earlier.iter().map(Choice::content));
    later.retain(|choice| !seen.contains(&choice.content()));
    (earlier, later)
}

/// Groups choices by voter. One with no known voter stands alone.
pub fn by_voter(choices: &[Choice]) -> Vec<Vec<&Choice>> {
    let mut sorted = Vec::from_iter(choices);
    sorted.sort_by_key(|choice| &choice.voter);
    sorted.chunk_by(|a, b| !a.voter.is_empty() && a.voter == b.voter).map(<[_]>::to_vec).collect()
}
