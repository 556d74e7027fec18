//! What each judge made of people's battles.

use gauntlet_db::{decode, text};
use gauntlet_proto::v1::{Battle, Outcome};
use gauntlet_stats::style;
use gauntlet_workflow::lease::RoleLease;
use sea_orm::sea_query::{OnConflict, Query};
use sea_orm::{ConnectionTrait, DbErr, FromQueryResult, Statement, Value};

use super::{Log, Store};

/// A judge goes back through this many of the latest battles, and no further.
const BACKLOG: i64 = 4000;

/// A judge's decision on a battle, with the vote on that battle if there is one.
#[derive(FromQueryResult)]
pub struct Opinion {
    pub left_id: String,
    pub right_id: String,
    /// The voter, or with no vote, whom the battle was shown to.
    pub voter: String,
    pub voter_key: String,
    pub voter_user: String,
    pub outcome: i32,
    /// The outcome if the longer reply had won.
    pub longer: i32,
    pub vote_sequence: Option<i64>,
    pub vote_outcome: Option<i32>,
    pub vote_left_out: Option<bool>,
    pub voted_at: Option<i64>,
}

impl Store {
    pub fn opinion_lease(&self) -> RoleLease {
        RoleLease::new(&self.database, "opinion_turn")
    }

    fn sql(&self, text: impl Into<String>, values: impl IntoIterator<Item = Value>) -> Statement {
        Statement::from_sql_and_values(self.database.get_database_backend(), text, values)
    }

    /// Returns when a judge first ran on this platform, which is `now` if it is new.
    pub async fn judge_start(&self, judge: &str, now: i64) -> Result<i64, DbErr> {
        let insert = "INSERT INTO judge_starts (judge, started_at) VALUES ($1, $2) ON CONFLICT (judge) DO NOTHING";
        self.database.execute_raw(self.sql(insert, [judge.into(), now.into()])).await?;
        let select = self.sql("SELECT started_at FROM judge_starts WHERE judge = $1", [judge.into()]);
        self.database.query_one_raw(select).await?.map_or(Ok(now), |row| row.try_get_by_index(0))
    }

    /// Returns the latest battles of a log that have two replies and no opinion, from the time `since`.
    pub async fn unjudged(&self, log: Log, judge: &str, since: i64, limit: i64) -> Result<Vec<Battle>, DbErr> {
        let (table, void) = (log.table(), Outcome::Void as i32);
        let query = format!(
            "SELECT battle FROM {table} AS b
             WHERE sequence > (SELECT MAX(sequence) FROM {table}) - {BACKLOG} AND created_at >= $2
               AND outcome <> {void} AND NOT (left_out OR left_failed OR right_failed)
               AND NOT EXISTS (SELECT 1 FROM judge_opinions WHERE judge = $1 AND battle_id = b.id)
             ORDER BY sequence DESC LIMIT {limit}"
        );
        let rows = self.database.query_all_raw(self.sql(query, [judge.into(), since.into()])).await?;
        rows.iter().map(|row| decode(&row.try_get_by_index::<Vec<u8>>(0)?)).collect()
    }

    /// An outcome of `Void` records that the judge cannot decide the battle.
    pub async fn add_opinion(&self, judge: &str, battle: &Battle, outcome: Outcome) -> Result<(), DbErr> {
        let ([left, right], voter) = (battle.sides(), battle.voter.clone().unwrap_or_default());
        let longer = super::outcome(style::length(&left.reply).cmp(&style::length(&right.reply)).into());
        let key_name = gauntlet_proto::person(&voter.key_name);
        let texts = [judge, &battle.id, &left.submission_id, &right.submission_id, &voter.id, &key_name, &voter.user];
        let mut insert = Query::insert();
        insert.into_table("judge_opinions");
        insert.columns([
            "judge",
            "battle_id",
            "left_id",
            "right_id",
            "voter",
            "voter_key",
            "voter_user",
            "outcome",
            "longer",
        ]);
        insert.values_panic(
            texts.map(|it| text(it).into()).into_iter().chain([outcome, longer].map(|it| (it as i32).into())),
        );
        insert.on_conflict(OnConflict::columns(["judge", "battle_id"]).do_nothing().to_owned());
        self.database.execute(&insert).await.map(drop)
    }

    pub async fn latest_opinions(&self, judge: &str, limit: i64) -> Result<Vec<Opinion>, DbErr> {
        let query = format!(
            "SELECT o.left_id, o.right_id, o.outcome, o.longer, COALESCE(v.voter, o.voter) AS voter,
               COALESCE(v.voter_key, o.voter_key) AS voter_key, COALESCE(v.voter_user, o.voter_user) AS voter_user,
               v.sequence AS vote_sequence, v.outcome AS vote_outcome, v.left_out AS vote_left_out,
               v.created_at AS voted_at
             FROM (SELECT * FROM judge_opinions WHERE judge = $1 ORDER BY sequence DESC LIMIT {limit}) AS o
             LEFT JOIN human_votes AS v ON v.id = o.battle_id"
        );
        Opinion::find_by_statement(self.sql(query, [judge.into()])).all(&self.database).await
    }
}
