//! Who has voted, whose votes are void, and erasing what they wrote.

use std::collections::{HashMap, HashSet};
use std::fmt;

use gauntlet_db::{alone, decode, text};
use gauntlet_proto::v1::{Battle, VoterSummary};
use prost::Message;
use sea_orm::sea_query::{Expr, Func, Query};
use sea_orm::{
    ColumnTrait, Condition, ConnectionTrait, DbBackend, DbErr, Order, PaginatorTrait, QueryFilter, QueryOrder,
    QuerySelect, QueryTrait,
};

use super::entity::battle::Column;
use super::{Log, Store};

const ERASED_AT_ONCE: usize = 200;

/// Selects voters by their key's name, their user id, or both. An empty field matches any.
#[derive(Clone, Default)]
pub struct Voters {
    key_name: String,
    user: String,
}

impl Voters {
    pub fn new(key_name: &str, user: &str) -> Self {
        Self { key_name: text(&gauntlet_proto::person(key_name)), user: text(user) }
    }

    pub fn is_everyone(&self) -> bool {
        self.key_name.is_empty() && self.user.is_empty()
    }

    pub(super) fn condition(&self) -> Condition {
        let given = |column: Column, value: &String| (!value.is_empty()).then(|| column.eq(value));
        Condition::all()
            .add_option(given(Column::VoterKey, &self.key_name))
            .add_option(given(Column::VoterUser, &self.user))
    }
}

impl fmt::Display for Voters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.key_name.as_str(), self.user.as_str()) {
            (key, "") => write!(f, "key {key}"),
            ("", user) => write!(f, "user {user}"),
            (key, user) => write!(f, "user {user} of key {key}"),
        }
    }
}

/// The voters whose votes do not count.
#[derive(Default)]
pub struct Voids {
    /// The sequence number of the last change that it reflects.
    pub version: i64,
    users_by_key: HashMap<String, HashSet<String>>,
}

impl Voids {
    /// `key_name` and `user` are in their stored form.
    pub fn cover(&self, key_name: &str, user: &str) -> bool {
        let lists = [key_name, ""].into_iter().filter_map(|key| self.users_by_key.get(key));
        lists.into_iter().any(|users| users.contains(user) || users.contains(""))
    }

    pub fn include(&self, voters: &Voters) -> bool {
        self.cover(&voters.key_name, &voters.user)
    }

    pub fn cover_battle(&self, battle: &Battle) -> bool {
        battle.voter.as_ref().is_some_and(|voter| self.include(&Voters::new(&voter.key_name, &voter.user)))
    }
}

impl Store {
    pub fn pseudonym(&self, key_name: &str, user: &str) -> String {
        blake3::hash(&[&self.salt, key_name.as_bytes(), user.as_bytes()].join(&0)).to_hex()[..16].into()
    }

    pub async fn voids(&self) -> Result<Voids, DbErr> {
        let mut query = Query::select();
        query
            .columns(["sequence", "voter_key", "voter_user", "is_void"])
            .from("voidings")
            .order_by("sequence", Order::Asc);
        let mut voids = Voids::default();
        for row in self.database.query_all(&query).await? {
            let (version, key_name, user, is_void): (_, _, String, bool) = row.try_get_many_by_index()?;
            let users = voids.users_by_key.entry(key_name).or_default();
            _ = if is_void { users.insert(user) } else { users.remove(&user) };
            voids.version = version;
        }
        Ok(voids)
    }

    pub async fn set_void(&self, Voters { key_name, user }: &Voters, is_void: bool) -> Result<(), DbErr> {
        let mut insert = Query::insert();
        insert.into_table("voidings").columns(["voter_key", "voter_user", "is_void"]);
        insert.values_panic([key_name.into(), user.into(), is_void.into()]);
        let transaction = alone(&self.database, "voidings").await?;
        transaction.execute(&insert).await?;
        transaction.commit().await
    }

    pub async fn count_votes(&self, voters: &Voters) -> Result<u64, DbErr> {
        Log::HumanVotes
            .find()
            .filter(voters.condition())
            .select_only()
            .column(Column::Sequence)
            .count(&self.database)
            .await
    }

    /// Returns voters by their number of votes, the most first.
    pub async fn voters(&self, only: &Voters, skip: u64, limit: u64) -> Result<Vec<VoterSummary>, DbErr> {
        let (who, own) = ([Column::VoterKey, Column::VoterUser], Func::count(Expr::case(Column::LeftOut.eq(true), 1)));
        let votes =
            Log::HumanVotes.find().filter(Column::Voter.ne("")).filter(only.condition()).select_only().columns(who);
        let votes = votes.expr(Column::Sequence.count()).expr(own).expr(Column::CreatedAt.max());
        let voters = votes.group_by(who[0]).group_by(who[1]).order_by_desc(Column::Sequence.count());
        let page = voters.order_by_asc(who[0]).order_by_asc(who[1]).offset(skip).limit(limit);
        let summary = |(key_name, user, votes, own, last): (String, String, i64, i64, i64)| VoterSummary {
            key_name,
            user,
            num_votes: votes as u32,
            num_own: own as u32,
            last_vote_time: Some(super::timestamp(last)),
            voided: false,
        };
        Ok(page.into_tuple().all(&self.database).await?.into_iter().map(summary).collect())
    }

    /// Applies `erase` to every battle that was shown to these voters or decided by them, and returns their number.
    pub async fn erase(&self, voters: &Voters, erase: impl Fn(Battle) -> Battle) -> Result<usize, DbErr> {
        let ids_in = |log: Log| log.find().filter(voters.condition()).select_only().column(Column::Id).into_query();
        let mut either = ids_in(Log::HumanBattles);
        either.union(sea_orm::sea_query::UnionType::Distinct, ids_in(Log::HumanVotes));
        let rows = self.database.query_all(&either).await?;
        let ids: Vec<String> = rows.iter().map(|row| row.try_get_by_index(0)).collect::<Result<_, _>>()?;
        // The open battles go first, since a vote copies its battle's text.
        for log in [Log::HumanBattles, Log::HumanVotes] {
            for ids in ids.chunks(ERASED_AT_ONCE) {
                let rows = log.find().filter(Column::Id.is_in(ids)).select_only().columns([Column::Id, Column::Battle]);
                let rows: Vec<(String, Vec<u8>)> = rows.into_tuple().all(&self.database).await?;
                let _first = self.queues[log as usize].lock().await;
                let transaction = alone(&self.database, log.table()).await?;
                for (id, battle) in rows.into_iter().filter(|(_, battle)| !battle.is_empty()) {
                    let mut update = Query::update();
                    update.table(log.table()).value(Column::Battle, erase(decode(&battle)?).encode_to_vec());
                    update
                        .value(Column::HasFeedback, false)
                        .and_where(sea_orm::ExprTrait::eq(Expr::col(Column::Id), id));
                    transaction.execute(&update).await?;
                }
                transaction.commit().await?;
            }
        }
        if self.database.get_database_backend() == DbBackend::Sqlite {
            // The write-ahead log still holds the old pages.
            self.database.execute_unprepared("PRAGMA wal_checkpoint(TRUNCATE)").await?;
        }
        Ok(ids.len())
    }
}
