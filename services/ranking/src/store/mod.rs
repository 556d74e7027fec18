//! Battles, votes and checks of judges. They are only ever added.

mod entity;
mod migrations;

use gauntlet_db::Location;
use gauntlet_proto::v1::{Battle, JudgeCheck};
use gauntlet_stats::style::{self, Contrast};
use prost::Message;
use sea_orm::ActiveValue::{NotSet, Set};
use sea_orm::sea_query::OnConflict;
use sea_orm::{
    ColumnTrait, Condition, ConnectionTrait, DatabaseConnection, DbErr, EntityTrait, FromQueryResult, Iterable,
    QueryFilter, QueryOrder, QuerySelect, QueryTrait, Select,
};
use tonic::Status;

use self::entity::battle::{ActiveModel, Column, Entity, Model};
use self::entity::judge_check;
use crate::schedule::Played;

/// Three tables with the same columns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Log {
    /// Battles that a judge decided, or would have.
    JudgeVotes,
    /// Battles as they were put before people. They name their sides, so they are never listed.
    HumanBattles,
    /// Those of them that have ended.
    HumanVotes,
}

impl Log {
    pub const ALL: [Self; 3] = [Self::JudgeVotes, Self::HumanBattles, Self::HumanVotes];

    fn table(self) -> &'static str {
        match self {
            Self::JudgeVotes => "judge_votes",
            Self::HumanBattles => "human_battles",
            Self::HumanVotes => "human_votes",
        }
    }

    fn find(self) -> Select<Entity> {
        let mut select = Entity::find();
        QueryTrait::query(&mut select).from_clear().from_as(self.table(), Entity);
        select
    }

    fn after(self, sequence: i64, limit: u64) -> Select<Entity> {
        self.find().filter(Column::Sequence.gt(sequence)).order_by_asc(Column::Sequence).limit(limit)
    }
}

/// A battle without its text.
#[derive(FromQueryResult)]
pub struct Summary {
    pub sequence: i64,
    pub judge: String,
    pub left_id: String,
    pub right_id: String,
    pub left_failed: bool,
    pub right_failed: bool,
    pub outcome: i32,
    pub left_out: bool,
    pub created_at: i64,
    style: Vec<u8>,
}

impl Summary {
    pub fn style(&self) -> Contrast {
        let (floats, _) = self.style.as_chunks();
        std::array::from_fn(|feature| floats.get(feature).map_or(0.0, |&bytes| f32::from_le_bytes(bytes)))
    }
}

/// An empty field selects nothing out.
pub struct Selection<'a> {
    pub judge: &'a str,
    pub submission_id: &'a str,
    pub with_feedback: bool,
}

pub fn unavailable(error: DbErr) -> Status {
    Status::unavailable(format!("ranking's database failed: {error}"))
}

fn involving(ids: &[String]) -> Condition {
    Condition::any().add(Column::LeftId.is_in(ids)).add(Column::RightId.is_in(ids))
}

fn row(battle: &Battle, conversation_set: &str) -> ActiveModel {
    let [left, right] = battle.sides();
    ActiveModel {
        sequence: NotSet,
        id: Set(battle.id.clone()),
        judge: Set(battle.judge.clone()),
        conversation_set: Set(conversation_set.to_owned()),
        conversation: Set(battle.conversation as i32),
        left_id: Set(left.submission_id.clone()),
        right_id: Set(right.submission_id.clone()),
        left_failed: Set(!left.error.is_empty()),
        right_failed: Set(!right.error.is_empty()),
        outcome: Set(battle.outcome),
        left_out: Set(!battle.left_out.is_empty()),
        has_feedback: Set(!battle.feedback.is_empty()),
        style: Set(style::contrast(&left.reply, &right.reply).map(f32::to_le_bytes).concat()),
        created_at: Set(gauntlet_spine::now_millis()),
        battle: Set(battle.encode_to_vec()),
    }
}

#[derive(Clone)]
pub struct Store(DatabaseConnection);

impl Store {
    pub async fn open(location: &Location) -> Result<Self, DbErr> {
        Ok(Self(gauntlet_db::open::<migrations::Migrator>(location, "ranking").await?))
    }

    /// In one commit. A battle whose id the log holds, or has earlier in `battles`, is dropped.
    pub async fn add(&self, log: Log, conversation_set: &str, battles: &[Battle]) -> Result<(), DbErr> {
        if battles.is_empty() {
            return Ok(());
        }
        let mut insert = Entity::insert_many(battles.iter().map(|battle| row(battle, conversation_set))).into_query();
        insert.into_table(log.table()).on_conflict(OnConflict::column(Column::Id).do_nothing().to_owned());
        self.0.execute(&insert).await.map(drop)
    }

    pub async fn get(&self, log: Log, ids: Vec<&str>) -> Result<Vec<Battle>, DbErr> {
        let query = log.find().filter(Column::Id.is_in(ids)).select_only().column(Column::Battle);
        query.into_tuple::<Vec<u8>>().all(&self.0).await?.iter().map(|battle| gauntlet_db::decode(battle)).collect()
    }

    pub async fn summaries(&self, log: Log, after: i64, limit: u64) -> Result<Vec<Summary>, DbErr> {
        let columns = Column::iter().filter(|column| !matches!(column, Column::Battle | Column::Id));
        log.after(after, limit).select_only().columns(columns).into_model().all(&self.0).await
    }

    /// Battles with their place in order, from after the place `after`.
    pub async fn list(
        &self,
        log: Log,
        only: Selection<'_>,
        after: i64,
        limit: u64,
    ) -> Result<Vec<(i64, Battle)>, DbErr> {
        let wanted = Condition::all()
            .add_option((!only.judge.is_empty()).then(|| Column::Judge.eq(only.judge)))
            .add_option((!only.submission_id.is_empty()).then(|| involving(&[only.submission_id.to_owned()])))
            .add_option(only.with_feedback.then(|| Column::HasFeedback.eq(true)));
        let rows: Vec<Model> = log.after(after, limit).filter(wanted).all(&self.0).await?;
        rows.into_iter().map(|row| Ok((row.sequence, gauntlet_db::decode(&row.battle)?))).collect()
    }

    pub async fn played(&self, judge: &str, conversation_set: &str, ids: &[String]) -> Result<Vec<Played>, DbErr> {
        let query = Log::JudgeVotes.find().filter(Column::Judge.eq(judge));
        let query = query.filter(Column::ConversationSet.eq(conversation_set)).filter(involving(ids));
        let columns = [Column::LeftId, Column::RightId, Column::LeftFailed, Column::RightFailed, Column::Conversation];
        let rows: Vec<(String, String, bool, bool, i32)> =
            query.select_only().columns(columns).into_tuple().all(&self.0).await?;
        let played = rows.into_iter().map(|(left, right, left_failed, right_failed, conversation)| Played {
            sides: [left, right],
            is_void: left_failed || right_failed,
            conversation: conversation as usize,
        });
        Ok(played.collect())
    }

    pub async fn add_check(&self, check: &JudgeCheck) -> Result<(), DbErr> {
        let (judge, figures) = (Set(check.judge.clone()), Set(check.encode_to_vec()));
        let row = judge_check::ActiveModel { sequence: NotSet, judge, figures };
        judge_check::Entity::insert(row).exec_without_returning(&self.0).await.map(drop)
    }

    /// A trial on a few pairs does not replace a real check.
    pub async fn latest_check(&self, judge: &str) -> Result<Option<JudgeCheck>, DbErr> {
        let rows = judge_check::Entity::find().filter(judge_check::Column::Judge.eq(judge));
        let rows = rows.order_by_asc(judge_check::Column::Sequence).all(&self.0).await?;
        let checks: Vec<JudgeCheck> =
            rows.iter().map(|row| gauntlet_db::decode(&row.figures)).collect::<Result<_, _>>()?;
        Ok(checks.into_iter().max_by_key(|check| check.num_pairs >= gauntlet_stats::Agreement::LEAST_PAIRS))
    }
}
