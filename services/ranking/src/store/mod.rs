//! Battles. They are only ever added.

mod entity;
mod migrations;

use std::path::Path;

use gauntlet_proto::v1::{Battle, Outcome};
use prost::Message;
use sea_orm::ActiveValue::{NotSet, Set};
use sea_orm::sea_query::OnConflict;
use sea_orm::{
    ColumnTrait, Condition, DatabaseConnection, DbErr, EntityTrait, QueryFilter, QueryOrder, QuerySelect, QueryTrait,
};
use tonic::Status;

use self::entity::{ActiveModel, Column, Entity};
use crate::matchmaking::Played;

const SIDES: [Column; 4] = [Column::LeftId, Column::RightId, Column::LeftFailed, Column::RightFailed];

/// How often two submissions have met with one result.
pub struct Tally {
    pub sides: [String; 2],
    pub failed: [bool; 2],
    pub outcome: Outcome,
    pub count: u32,
}

pub fn unavailable(error: DbErr) -> Status {
    Status::unavailable(format!("ranking's database failed: {error}"))
}

fn involving(ids: &[String]) -> Condition {
    Condition::any().add(Column::LeftId.is_in(ids)).add(Column::RightId.is_in(ids))
}

pub struct Store(DatabaseConnection);

impl Store {
    pub async fn open(data: &Path) -> Result<Self, DbErr> {
        Ok(Self(gauntlet_db::open::<migrations::Migrator>(&data.join("ranking.sqlite")).await?))
    }

    /// Does nothing if a battle with this key is stored.
    pub async fn add(&self, key: &str, conversation_set: &str, battle: &Battle) -> Result<(), DbErr> {
        let [left, right] = [&battle.left, &battle.right].map(|side| side.clone().unwrap_or_default());
        let row = ActiveModel {
            sequence: NotSet,
            key: Set(key.to_owned()),
            judge: Set(battle.judge.clone()),
            conversation_set: Set(conversation_set.to_owned()),
            conversation: Set(battle.conversation as i32),
            left_failed: Set(!left.error.is_empty()),
            right_failed: Set(!right.error.is_empty()),
            left_id: Set(left.submission_id),
            right_id: Set(right.submission_id),
            outcome: Set(battle.outcome),
            created_at: Set(gauntlet_spine::now_millis()),
            battle: Set(battle.encode_to_vec()),
        };
        let keep_existing = OnConflict::column(Column::Key).do_nothing().to_owned();
        Entity::insert(row).on_conflict(keep_existing).exec_without_returning(&self.0).await.map(drop)
    }

    pub async fn history(&self, judge: &str, conversation_set: &str, ids: &[String]) -> Result<Vec<Played>, DbErr> {
        let query = Entity::find()
            .filter(Column::Judge.eq(judge))
            .filter(Column::ConversationSet.eq(conversation_set))
            .filter(involving(ids));
        let rows: Vec<(String, String, bool, bool, i32)> =
            query.select_only().columns(SIDES).column(Column::Conversation).into_tuple().all(&self.0).await?;
        let played = rows.into_iter().map(|(left, right, left_failed, right_failed, conversation)| Played {
            sides: [left, right],
            failed: [left_failed, right_failed],
            conversation: conversation as usize,
        });
        Ok(played.collect())
    }

    pub async fn tallies(&self, judge: &str) -> Result<Vec<Tally>, DbErr> {
        let query = Entity::find().filter(Column::Judge.eq(judge)).select_only();
        let grouped = SIDES
            .into_iter()
            .chain([Column::Outcome])
            .fold(query, |query, column| query.column(column).group_by(column));
        let rows: Vec<(String, String, bool, bool, i32, i64)> =
            grouped.column_as(Column::Sequence.count(), "count").into_tuple().all(&self.0).await?;
        let tallies = rows.into_iter().map(|(left, right, left_failed, right_failed, outcome, count)| Tally {
            sides: [left, right],
            failed: [left_failed, right_failed],
            outcome: Outcome::try_from(outcome).unwrap_or(Outcome::Void),
            count: count as u32,
        });
        Ok(tallies.collect())
    }

    /// Battles with their place in order, from after the place `after`. An empty id means anyone's.
    pub async fn list(&self, after: i64, submission_id: &str, limit: u64) -> Result<Vec<(i64, Battle)>, DbErr> {
        let query = Entity::find().filter(Column::Sequence.gt(after)).order_by_asc(Column::Sequence).limit(limit);
        let wanted = (!submission_id.is_empty()).then(|| involving(&[submission_id.to_owned()]));
        let rows = query.apply_if(wanted, QueryFilter::filter).all(&self.0).await?;
        rows.into_iter().map(|row| Ok((row.sequence, gauntlet_db::decode(&row.battle)?))).collect()
    }
}
