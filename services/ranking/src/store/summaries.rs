//! Reads a log in order, as summaries: battles without their text.
//!
//! A million rows take many seconds to read, so each full span of a log is also stored as one row, a pack, by its first
//! reader. Packs are only a cache: one that is deleted is made again.

use gauntlet_proto::v1::Outcome;
use gauntlet_stats::style::Contrast;
use gauntlet_stats::{Voter, Winner};
use prost::Message;
use sea_orm::ActiveValue::Set;
use sea_orm::sea_query::OnConflict;
use sea_orm::{
    ColumnTrait, ConnectionTrait, DbErr, EntityTrait, FromQueryResult, Iterable, QueryFilter, QuerySelect, QueryTrait,
    Select,
};

use super::entity::battle::{Column, Entity};
use super::entity::pack;
use super::{Log, ReplyFlags, Store};

/// How many sequence numbers one pack covers. This is part of the stored format.
pub(super) const PACK_SPAN: i64 = 1024;

#[derive(Clone, PartialEq, FromQueryResult, Message)]
pub struct Summary {
    #[prost(int64, tag = 1)]
    pub sequence: i64,
    #[prost(string, tag = 2)]
    pub judge: String,
    #[prost(string, tag = 4)]
    pub left_id: String,
    #[prost(string, tag = 5)]
    pub right_id: String,
    #[prost(bool, tag = 6)]
    pub left_failed: bool,
    #[prost(bool, tag = 7)]
    pub right_failed: bool,
    #[prost(int32, tag = 8)]
    pub outcome: i32,
    #[prost(bool, tag = 9)]
    pub left_out: bool,
    #[prost(int64, tag = 10)]
    pub created_at: i64,
    #[prost(bytes = "vec", tag = 11)]
    pub style: Vec<u8>,
    #[prost(string, tag = 12)]
    pub conversation_id: String,
    #[prost(int32, tag = 13)]
    pub traits: i32,
    #[prost(string, tag = 14)]
    pub voter: String,
    #[prost(string, tag = 15)]
    pub voter_key: String,
    #[prost(string, tag = 16)]
    pub voter_user: String,
}

#[derive(Message)]
struct Pack {
    #[prost(message, repeated, tag = 1)]
    summaries: Vec<Summary>,
}

/// Returns `None` if the battle is void, or has not ended.
pub fn winner(outcome: i32) -> Option<Winner> {
    match Outcome::try_from(outcome).ok()? {
        Outcome::Left => Some(Winner::Left),
        Outcome::Right => Some(Winner::Right),
        Outcome::Tie | Outcome::BothBad => Some(Winner::Tie),
        Outcome::Void | Outcome::Unspecified => None,
    }
}

pub fn outcome(winner: Winner) -> Outcome {
    match winner {
        Winner::Left => Outcome::Left,
        Winner::Right => Outcome::Right,
        Winner::Tie => Outcome::Tie,
    }
}

impl Summary {
    pub fn winner(&self) -> Option<Winner> {
        winner(self.outcome)
    }

    pub fn sides(&self) -> [&str; 2] {
        [&self.left_id, &self.right_id]
    }

    pub fn voter(&self) -> Option<Voter> {
        Voter::named(&self.voter)
    }

    pub fn flags(&self) -> ReplyFlags {
        ReplyFlags::from_bits(self.traits)
    }

    pub fn style(&self) -> Contrast {
        let (floats, _) = self.style.as_chunks();
        std::array::from_fn(|feature| floats.get(feature).map_or(0.0, |&bytes| f32::from_le_bytes(bytes)))
    }
}

impl Store {
    /// Returns the next battles after the sequence number `after`, and the number to continue from. `end` comes from
    /// [`Store::ends`].
    pub async fn summaries(&self, log: Log, after: i64, end: i64) -> Result<(Vec<Summary>, i64), DbErr> {
        let start = after - after % PACK_SPAN;
        if end < start + PACK_SPAN {
            return Ok((self.rows(log, after, end).await?, end));
        }
        let mut summaries = self.pack(log, start).await?.summaries;
        summaries.retain(|summary| summary.sequence > after);
        Ok((summaries, start + PACK_SPAN))
    }

    async fn pack(&self, log: Log, start: i64) -> Result<Pack, DbErr> {
        // The name changes when a summary gains a field, since an older copy of the service goes on writing packs during
        // an upgrade.
        let name = match log {
            Log::JudgeVotes => "judge_votes_3",
            Log::HumanBattles => "human_battles_4",
            Log::HumanVotes => "human_votes_4",
        };
        if let Some(row) = pack::Entity::find_by_id((name.to_owned(), start)).one(&self.database).await? {
            return gauntlet_db::decode(&row.summaries);
        }
        let made = Pack { summaries: self.rows(log, start, start + PACK_SPAN).await? };
        let row = pack::ActiveModel { log: Set(name.into()), start: Set(start), summaries: Set(made.encode_to_vec()) };
        let mut insert = pack::Entity::insert(row).into_query();
        insert.on_conflict(OnConflict::columns([pack::Column::Log, pack::Column::Start]).do_nothing().to_owned());
        self.database.execute(&insert).await?;
        Ok(made)
    }

    async fn rows(&self, log: Log, after: i64, end: i64) -> Result<Vec<Summary>, DbErr> {
        self.summarise(log.after(after).filter(Column::Sequence.lte(end))).await
    }

    pub(super) async fn summarise(&self, rows: Select<Entity>) -> Result<Vec<Summary>, DbErr> {
        let unread = |column: &Column| {
            matches!(
                column,
                Column::Battle | Column::Id | Column::Conversation | Column::ConversationSet | Column::HasFeedback
            )
        };
        rows.select_only()
            .columns(Column::iter().filter(|column| !unread(column)))
            .into_model()
            .all(&self.database)
            .await
    }
}
