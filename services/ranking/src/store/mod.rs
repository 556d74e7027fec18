//! Battles, votes and checks of judges. Rows are only ever added, though their text may be erased.
//!
//! PostgreSQL may commit sequence numbers out of order, and a reader that had passed a number would never see its row.
//! So writers to a log take a lock: once a row is visible, so is every row before it.

mod checks;
mod comparisons;
mod entity;
mod flags;
mod migrations;
mod opinions;
mod scores;
mod signals;
mod summaries;
#[cfg(test)]
mod tests;
mod versions;
mod voters;

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use gauntlet_db::{Location, alone, text};
use gauntlet_proto::v1::{Battle, Outcome};
use gauntlet_proto::{HUMAN_BOARD, Timestamp};
use gauntlet_stats::{Earlier, style};
use gauntlet_workflow::lease::RoleLease;
use prost::Message;
use sea_orm::ActiveValue::{NotSet, Set};
use sea_orm::sea_query::{Expr, Func, InsertStatement, OnConflict, Query};
use sea_orm::{
    ColumnTrait, Condition, ConnectionTrait, DatabaseConnection, DbErr, EntityTrait, QueryFilter, QueryOrder,
    QuerySelect, QueryTrait, Select,
};
use tokio::sync::Mutex;
use tonic::Status;

use self::entity::battle::{ActiveModel, Column, Entity, Model};
pub use self::flags::ReplyFlags;
pub use self::opinions::Opinion;
pub use self::signals::UserSignals;
pub use self::summaries::{Summary, outcome, winner};
pub use self::voters::{Voids, Voters};

/// The batch is small, so that votes do not wait long behind it.
const CLEARED_AT_ONCE: u64 = 500;

/// How far the append-only tables go.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Cursors {
    pub logs: [i64; Log::ALL.len()],
    pub voidings: i64,
    pub opinions: i64,
}

/// The three append-only tables of battles, which have the same columns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Log {
    /// Battles on a judge's board, including those that were decided by rule, such as forfeits.
    JudgeVotes,
    /// Battles as they were shown to people. They name their sides before the vote, so they are never listed.
    HumanBattles,
    /// People's battles that have ended.
    HumanVotes,
}

impl Log {
    pub const ALL: [Self; 3] = [Self::JudgeVotes, Self::HumanBattles, Self::HumanVotes];

    /// Returns the log that holds a board's votes, and the value of their `judge` column.
    pub fn of_board(board: &str) -> (Self, &str) {
        if board == HUMAN_BOARD { (Self::HumanVotes, "") } else { (Self::JudgeVotes, board) }
    }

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

    fn after(self, sequence: i64) -> Select<Entity> {
        self.find().filter(Column::Sequence.gt(sequence)).order_by_asc(Column::Sequence)
    }

    /// The statement skips a battle whose id is already in the log, or earlier in `rows`.
    fn insert(self, rows: Vec<ActiveModel>) -> InsertStatement {
        let mut insert = Entity::insert_many(rows).into_query();
        insert.into_table(self.table()).on_conflict(OnConflict::column(Column::Id).do_nothing().to_owned());
        insert
    }
}

/// A field that is empty or false does not filter.
#[derive(Default)]
pub struct BattleFilter<'a> {
    pub judge: &'a str,
    pub submission_id: &'a str,
    pub opponent_id: &'a str,
    /// Keeps only the battles that `submission_id` lost.
    pub lost: bool,
    pub with_feedback: bool,
    pub newest_first: bool,
    pub voters: Voters,
}

pub fn unavailable(error: DbErr) -> Status {
    Status::unavailable(format!("ranking's database failed: {error}"))
}

pub fn timestamp(millis: i64) -> Timestamp {
    (UNIX_EPOCH + Duration::from_millis(millis as u64)).into()
}

fn involving(id: &str) -> Condition {
    Condition::any().add(Column::LeftId.eq(text(id))).add(Column::RightId.eq(text(id)))
}

fn lost_by(id: &str) -> Condition {
    let on =
        |side: Column, winner: Outcome| Condition::all().add(side.eq(text(id))).add(Column::Outcome.eq(winner as i32));
    Condition::any().add(on(Column::LeftId, Outcome::Right)).add(on(Column::RightId, Outcome::Left))
}

fn row(battle: &Battle, flags: ReplyFlags) -> ActiveModel {
    let ([left, right], voter) = (battle.sides(), battle.voter.clone().unwrap_or_default());
    // A forfeit has no style contrast. Otherwise a style control would credit the win to length, and excuse the loser.
    let is_forfeit = left.reply.is_empty() || right.reply.is_empty();
    let style = if is_forfeit { Default::default() } else { style::contrast(&left.reply, &right.reply) };
    ActiveModel {
        sequence: NotSet,
        id: Set(battle.id.clone()),
        judge: Set(battle.judge.clone()),
        conversation_set: Set(String::new()),
        conversation: Set(battle.conversation as i32),
        conversation_id: Set(battle.conversation_id.clone()),
        traits: Set(flags.bits()),
        left_id: Set(left.submission_id.clone()),
        right_id: Set(right.submission_id.clone()),
        left_failed: Set(!left.error.is_empty()),
        right_failed: Set(!right.error.is_empty()),
        outcome: Set(battle.outcome),
        left_out: Set(!battle.left_out.is_empty()),
        has_feedback: Set(!battle.feedback.is_empty()),
        style: Set(style.map(f32::to_le_bytes).concat()),
        created_at: Set(gauntlet_spine::now_millis()),
        battle: Set(battle.encode_to_vec()),
        voter: Set(voter.id),
        voter_key: Set(text(&gauntlet_proto::person(&voter.key_name))),
        voter_user: Set(text(&voter.user)),
    }
}

#[derive(Clone)]
pub struct Store {
    database: DatabaseConnection,
    /// Each log's writers queue here before they take a connection, which leaves the pool free for readers.
    queues: Arc<[Mutex<()>; Log::ALL.len()]>,
    /// Keeps a voter's pseudonym from being found by trying user ids.
    salt: Arc<[u8]>,
}

impl Store {
    /// Returns the lease that lets one copy of the service at a time run the judge's battles.
    pub fn judging_lease(&self) -> RoleLease {
        RoleLease::new(&self.database, "judge_turn")
    }

    pub async fn open(location: &Location) -> Result<Self, DbErr> {
        let database = gauntlet_db::open::<migrations::Migrator>(location, "ranking").await?;
        if !location.is_shared() {
            // Each SQLite connection would cache 2 MB of pages that the OS caches anyway. The limit is process-wide.
            database.execute_unprepared("PRAGMA soft_heap_limit = 1500000").await?;
        }
        let salt = database.query_one(Query::select().column("salt").from("voter_salt")).await?;
        let salt: Vec<u8> = salt.ok_or_else(|| DbErr::RecordNotFound("voter_salt".into()))?.try_get_by_index(0)?;
        Ok(Self { database, queues: Arc::default(), salt: salt.into() })
    }

    pub fn records<K: gauntlet_workflow::Kind>(&self, bus: &gauntlet_bus::Bus) -> gauntlet_workflow::Store<K> {
        gauntlet_workflow::Store::new(&self.database, bus)
    }

    /// Adds people's battles in one commit.
    pub async fn add(&self, log: Log, battles: &[Battle]) -> Result<(), DbErr> {
        self.add_rows(log, battles.iter().map(|battle| row(battle, ReplyFlags::of(battle))).collect()).await
    }

    pub async fn add_judged(&self, battles: &[(Battle, ReplyFlags)]) -> Result<(), DbErr> {
        self.add_rows(Log::JudgeVotes, battles.iter().map(|(battle, flags)| row(battle, *flags)).collect()).await
    }

    async fn add_rows(&self, log: Log, rows: Vec<ActiveModel>) -> Result<(), DbErr> {
        if rows.is_empty() {
            return Ok(());
        }
        let _first = self.queues[log as usize].lock().await;
        let transaction = alone(&self.database, log.table()).await?;
        transaction.execute(&log.insert(rows)).await?;
        transaction.commit().await
    }

    pub async fn ends(&self) -> Result<Cursors, DbErr> {
        let [judged, shown, voted] = Log::ALL.map(Log::table);
        let last = |table| Expr::from(Query::select().expr(Func::max(Expr::col("sequence"))).from(table).take());
        let query = Query::select().exprs([judged, shown, voted, "voidings", "judge_opinions"].map(last)).take();
        let row = self.database.query_one(&query).await?.ok_or_else(|| DbErr::RecordNotFound("ends".into()))?;
        let end = |column| row.try_get_by_index::<Option<i64>>(column).map(Option::unwrap_or_default);
        Ok(Cursors { logs: [end(0)?, end(1)?, end(2)?], voidings: end(3)?, opinions: end(4)? })
    }

    pub async fn get(&self, log: Log, ids: Vec<&str>) -> Result<Vec<Battle>, DbErr> {
        let query = log.find().filter(Column::Id.is_in(ids.into_iter().map(text))).select_only().column(Column::Battle);
        query
            .into_tuple::<Vec<u8>>()
            .all(&self.database)
            .await?
            .iter()
            .map(|battle| gauntlet_db::decode(battle))
            .collect()
    }

    /// Deletes the text of the battles that were shown to people before `time`. A battle that got a vote has a full
    /// copy in `HumanVotes`. The rows stay, since failure rates count them.
    pub async fn clear_battles(&self, time: i64) -> Result<(), DbErr> {
        let lapsed = Log::HumanBattles.find().filter(Column::Outcome.eq(Outcome::Unspecified as i32));
        let lapsed = lapsed.filter(Column::CreatedAt.lt(time)).select_only().column(Column::Sequence);
        let mut clear = Query::update();
        clear.table(Log::HumanBattles.table()).value(Column::Outcome, Outcome::Void as i32);
        clear.value(Column::Battle, Vec::<u8>::new());
        clear.and_where(sea_orm::ExprTrait::in_subquery(
            Expr::col(Column::Sequence),
            lapsed.limit(CLEARED_AT_ONCE).into_query(),
        ));
        loop {
            let _first = self.queues[Log::HumanBattles as usize].lock().await;
            if self.database.execute(&clear).await?.rows_affected() == 0 {
                return Ok(());
            }
        }
    }

    /// Returns an entry's rated votes on a board before `time`.
    pub async fn votes_before(&self, board: &str, id: &str, time: i64, voids: &Voids) -> Result<Earlier, DbErr> {
        let (log, judge) = Log::of_board(board);
        let rated = log.find().filter(Column::Judge.eq(judge)).filter(Column::LeftOut.eq(false));
        let own = rated.filter(involving(id)).filter(Column::CreatedAt.lt(time));
        let mut earlier = Earlier::default();
        for vote in
            self.summarise(own).await?.into_iter().filter(|vote| !voids.cover(&vote.voter_key, &vote.voter_user))
        {
            match vote.winner() {
                Some(_) if !vote.voter.is_empty() => earlier.with_voter += 1,
                Some(winner) => {
                    earlier.without_voter.count(if vote.left_id == id { winner } else { winner.mirrored() })
                }
                None => {}
            }
        }
        Ok(earlier)
    }

    /// Returns battles with their sequence numbers, continuing from `after`. In either order, 0 starts at the
    /// beginning.
    pub async fn list(
        &self,
        log: Log,
        only: BattleFilter<'_>,
        after: i64,
        limit: u64,
    ) -> Result<Vec<(i64, Battle)>, DbErr> {
        let wanted = Condition::all()
            .add_option((!only.judge.is_empty()).then(|| Column::Judge.eq(only.judge)))
            .add_option((!only.submission_id.is_empty()).then(|| involving(only.submission_id)))
            .add_option((!only.opponent_id.is_empty()).then(|| involving(only.opponent_id)))
            .add_option(only.lost.then(|| lost_by(only.submission_id)))
            .add_option(only.with_feedback.then(|| Column::HasFeedback.eq(true)))
            .add(only.voters.condition());
        let before = Column::Sequence.lt(if after == 0 { i64::MAX } else { after });
        let all = if only.newest_first {
            log.find().filter(before).order_by_desc(Column::Sequence)
        } else {
            log.after(after)
        };
        let rows: Vec<Model> = all.limit(limit).filter(wanted).all(&self.database).await?;
        rows.into_iter().map(|row| Ok((row.sequence, gauntlet_db::decode(&row.battle)?))).collect()
    }
}
