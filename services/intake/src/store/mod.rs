//! Submissions and the engine track's records, and the leases under which workers change them.

mod answers;
mod entity;
mod lists;
mod migrations;
mod safety_checks;

use std::marker::PhantomData;
use std::time::Duration;

use gauntlet_bus::{Bus, Signal};
use gauntlet_db::{Location, Lock};
use gauntlet_proto::v1::Submission;
use gauntlet_spine::now_millis;
use sea_orm::ActiveValue::Set;
use sea_orm::sea_query::{Expr, IntoTableRef, TableRef};
use sea_orm::{
    ColumnTrait, ConnectionTrait, DatabaseConnection, DbErr, EntityTrait, PaginatorTrait, QueryFilter, QueryOrder,
    QueryTrait, Select, SqlErr, StatementBuilder, UpdateMany,
};

use self::entity::{ActiveModel, Column, Entity, Model};
pub use self::lists::Selection;
use crate::error::Error;
use crate::staged::Staged;

const LEASE_MILLIS: i64 = 10_000;

/// The right to change one record, until it expires or is taken away.
pub struct Lease {
    id: String,
    token: i64,
}

pub struct Claimed<R> {
    pub record: R,
    pub traceparent: String,
}

pub struct Store<R = Submission> {
    database: DatabaseConnection,
    /// Raised after every write.
    pub changed: Signal,
    kind: PhantomData<R>,
}

impl Store {
    pub async fn open(location: &Location, bus: &Bus) -> Result<Self, DbErr> {
        let database = gauntlet_db::open::<migrations::Migrator>(location, "intake").await?;
        Ok(Self { database, changed: bus.signal(Submission::TABLE), kind: PhantomData })
    }

    /// Another kind of record, in the same database.
    pub fn beside<R: Staged>(&self, bus: &Bus) -> Store<R> {
        Store { database: self.database.clone(), changed: bus.signal(R::TABLE), kind: PhantomData }
    }
}

impl<R: Staged> Store<R> {
    /// Under the entity's name, which its columns go by.
    fn table() -> TableRef {
        R::TABLE.into_table_ref().alias(Entity)
    }

    fn select() -> Select<Entity> {
        let mut select = Entity::find();
        QueryTrait::query(&mut select).from_clear().from(Self::table());
        select
    }

    fn update_rows() -> UpdateMany<Entity> {
        let mut update = Entity::update_many();
        QueryTrait::query(&mut update).table(Self::table());
        update
    }

    pub async fn find(&self, id: &str) -> Result<R, Error> {
        self.get(id).await?.ok_or_else(|| Error::NoSuch(R::KIND, id.to_owned()))
    }

    pub fn lock(&self, name: &'static str) -> Lock {
        Lock::new(&self.database, name)
    }

    /// Stores what `build` makes of the next id under `name`, unless `request_id` has made a record before.
    pub async fn create(
        &self,
        name: &str,
        request_id: Option<&str>,
        traceparent: &str,
        build: impl Fn(String) -> R,
    ) -> Result<R, DbErr> {
        loop {
            if let Some(earlier) = self.made_by(request_id).await? {
                return Ok(earlier);
            }
            let versions = Self::select().filter(Column::Name.eq(name)).count(&self.database).await?;
            let id = R::id_for(name, versions + 1);
            let record = build(id.clone());
            let row = ActiveModel {
                id: Set(id.clone()),
                name: Set(name.to_owned()),
                request_id: Set(request_id.map(str::to_owned)),
                traceparent: Set(traceparent.to_owned()),
                ..columns(&record, 0, now_millis(), None)
            };
            match self.change(&id, Entity::insert(row).into_query().into_table(R::TABLE)).await {
                Err(error) if matches!(error.sql_err(), Some(SqlErr::UniqueConstraintViolation(_))) => continue,
                result => result?,
            };
            self.changed.raise();
            return Ok(record);
        }
    }

    pub async fn made_by(&self, request_id: Option<&str>) -> Result<Option<R>, DbErr> {
        let Some(request_id) = request_id else { return Ok(None) };
        let row = Self::select().filter(Column::RequestId.eq(request_id)).one(&self.database).await?;
        row.map(|row| gauntlet_db::decode(&row.submission)).transpose()
    }

    pub async fn get(&self, id: &str) -> Result<Option<R>, DbErr> {
        self.row(id).await?.map(|row| gauntlet_db::decode(&row.submission)).transpose()
    }

    /// Leases the record that has been due longest, if any is.
    pub async fn claim(&self, now: i64) -> Result<Option<(Lease, Claimed<R>)>, DbErr> {
        let due = Self::select().filter(Column::DueAt.lte(now)).order_by_asc(Column::DueAt);
        while let Some(row) = due.clone().one(&self.database).await? {
            let (record, token) = (gauntlet_db::decode(&row.submission)?, rand::random());
            if self.write(&row, &record, now + LEASE_MILLIS, Some(token)).await? {
                return Ok(Some((Lease { id: row.id, token }, Claimed { record, traceparent: row.traceparent })));
            }
        }
        Ok(None)
    }

    /// Changes the record and extends the lease. Gives nothing if the lease is lost.
    pub async fn renew(&self, lease: &Lease, now: i64, change: impl Fn(&mut R)) -> Result<Option<R>, DbErr> {
        self.update(lease, now + LEASE_MILLIS, Some(lease.token), change).await
    }

    /// Changes the record and gives up the lease. Gives nothing if the lease was already lost.
    pub async fn release(&self, lease: &Lease, due_in: Duration, change: impl Fn(&mut R)) -> Result<Option<R>, DbErr> {
        self.update(lease, now_millis() + due_in.as_millis() as i64, None, change).await
    }

    /// Changes the record whoever holds it. If anything does change, they lose their lease.
    pub async fn overrule(&self, id: &str, change: impl Fn(&mut R) -> Result<(), Error>) -> Result<R, Error> {
        loop {
            let row = self.row(id).await?.ok_or_else(|| Error::NoSuch(R::KIND, id.to_owned()))?;
            let before: R = gauntlet_db::decode(&row.submission)?;
            let mut record = before.clone();
            change(&mut record)?;
            if record == before || self.write(&row, &record, now_millis(), None).await? {
                return Ok(record);
            }
        }
    }

    async fn update(
        &self,
        held: &Lease,
        due_at: i64,
        lease: Option<i64>,
        change: impl Fn(&mut R),
    ) -> Result<Option<R>, DbErr> {
        while let Some(row) = self.row(&held.id).await?.filter(|row| row.lease == Some(held.token)) {
            let mut record = gauntlet_db::decode(&row.submission)?;
            change(&mut record);
            if self.write(&row, &record, due_at, lease).await? {
                return Ok(Some(record));
            }
        }
        Ok(None)
    }

    async fn row(&self, id: &str) -> Result<Option<Model>, DbErr> {
        Self::select().filter(Column::Id.eq(gauntlet_db::text(id))).one(&self.database).await
    }

    /// False if someone else has written since `read` was.
    async fn write(&self, read: &Model, record: &R, due_at: i64, lease: Option<i64>) -> Result<bool, DbErr> {
        let update = Self::update_rows().set(columns(record, read.revision + 1, due_at, lease));
        let unchanged = update.filter(Column::Sequence.eq(read.sequence)).filter(Column::Revision.eq(read.revision));
        let written = if record.encode_to_vec() == read.submission {
            unchanged.exec(&self.database).await?.rows_affected == 1
        } else {
            self.change(&read.id, &unchanged.into_query()).await?
        };
        self.changed.raise();
        Ok(written)
    }

    /// Runs a statement that writes a record or nothing, and says which. Changes are numbered and committed one
    /// at a time, or a reader of [`Self::changes`] could pass a number before its change can be seen.
    async fn change(&self, id: &str, statement: &impl StatementBuilder) -> Result<bool, DbErr> {
        let transaction = gauntlet_db::alone(&self.database, "changes").await?;
        let written = transaction.execute(statement).await?.rows_affected() == 1;
        if written {
            let next = Expr::cust(format!("(SELECT MAX(changed) + 1 FROM {})", R::TABLE));
            Self::update_rows().col_expr(Column::Changed, next).filter(Column::Id.eq(id)).exec(&transaction).await?;
        }
        transaction.commit().await?;
        Ok(written)
    }
}

fn columns(record: &impl Staged, revision: i64, due_at: i64, lease: Option<i64>) -> ActiveModel {
    ActiveModel {
        status: Set(record.status_number()),
        submission: Set(record.encode_to_vec()),
        revision: Set(revision),
        due_at: Set(record.has_work().then_some(due_at)),
        lease: Set(lease),
        ..ActiveModel::default()
    }
}

#[cfg(test)]
mod tests {
    use gauntlet_proto::v1::SubmissionSpec;

    use super::*;
    use crate::{lifecycle, timeline};

    gauntlet_db::on_both_databases!(
        concurrent_submissions_get_their_own_versions_and_retries_get_the_first,
        a_dead_workers_lease_expires_and_its_late_write_is_refused,
        only_a_real_change_takes_the_lease_and_a_teardown_leaves_nothing_due,
        a_reader_of_changes_misses_none_while_copies_write,
        a_list_reads_from_either_end_and_counts_all_its_pages,
    );

    async fn open(location: &Location) -> Store {
        Store::open(location, &Bus::default()).await.unwrap()
    }

    #[tokio::test]
    #[ignore = "needs PostgreSQL: use infra/scripts/with-servers"]
    async fn copies_that_start_at_once_all_open_it_and_take_turns() {
        let location = gauntlet_db::scratch::postgres().await;
        let copies = futures::future::join_all([&location; 6].map(open)).await;
        let add_if_none = async |store: &Store| {
            let lock = store.lock("admission");
            let _held = lock.hold().await.unwrap();
            if store.all(&[]).await.unwrap().is_empty() {
                submit(store, None).await;
            }
        };
        futures::future::join_all(copies.iter().map(add_if_none)).await;
        assert_eq!(copies[0].all(&[]).await.unwrap().len(), 1);
        assert!(copies[0].get("a\0").await.unwrap().is_none());
    }

    async fn submit(store: &Store, request_id: Option<&str>) -> String {
        store
            .create("a", request_id, "", |id| timeline::create(id, SubmissionSpec::default(), String::new(), true))
            .await
            .unwrap()
            .id
    }

    async fn concurrent_submissions_get_their_own_versions_and_retries_get_the_first(location: Location) {
        let store = open(&location).await;
        let mut ids =
            futures::future::join_all([None, Some("x"), None, Some("x")].map(|request| submit(&store, request))).await;
        assert_eq!(ids[1], ids[3]);
        ids.sort();
        ids.dedup();
        assert_eq!(ids, ["a_v1", "a_v2", "a_v3"]);
    }

    async fn a_dead_workers_lease_expires_and_its_late_write_is_refused(location: Location) {
        let store = open(&location).await;
        submit(&store, None).await;
        let now = now_millis();
        let (dead, _) = store.claim(now).await.unwrap().unwrap();
        assert!(store.claim(now + LEASE_MILLIS - 1).await.unwrap().is_none());
        let (alive, _) = store.claim(now + LEASE_MILLIS).await.unwrap().unwrap();
        assert!(store.release(&dead, Duration::ZERO, timeline::succeed).await.unwrap().is_none());
        assert!(store.renew(&alive, now, timeline::begin).await.unwrap().is_some());
    }

    async fn only_a_real_change_takes_the_lease_and_a_teardown_leaves_nothing_due(location: Location) {
        let store = open(&location).await;
        let id = submit(&store, None).await;
        let (lease, _) = store.claim(now_millis()).await.unwrap().unwrap();
        store.overrule(&id, |_| Ok(())).await.unwrap();
        assert!(store.renew(&lease, now_millis(), |_| {}).await.unwrap().is_some());
        store.overrule(&id, |submission| lifecycle::tear_down(submission, "test")).await.unwrap();

        assert!(store.release(&lease, Duration::ZERO, timeline::succeed).await.unwrap().is_none());
        assert!(store.claim(i64::MAX / 2).await.unwrap().is_none());
    }

    async fn a_reader_of_changes_misses_none_while_copies_write(location: Location) {
        let copies = [open(&location).await, open(&location).await];
        let write = async |store: &Store| {
            let id = submit(store, None).await;
            store.overrule(&id, |submission| lifecycle::tear_down(submission, "test")).await.unwrap();
        };
        let writing = futures::future::join_all(copies.iter().cycle().take(12).map(write));
        let (mut cursor, mut seen) = (0, std::collections::BTreeMap::new());
        let reading = async {
            while seen.len() < 12 || !seen.values().all(Submission::has_ended) {
                for (place, submission) in copies[0].changes(cursor, 5).await.unwrap() {
                    cursor = place;
                    seen.insert(submission.id.clone(), submission);
                }
            }
        };
        tokio::time::timeout(Duration::from_secs(120), futures::future::join(writing, reading)).await.unwrap();
        assert_eq!(cursor, 24);

        submit(&copies[1], None).await;
        copies[1].claim(now_millis()).await.unwrap().unwrap();
        let places = copies[0].changes(cursor, 5).await.unwrap().into_iter().map(|(place, _)| place);
        assert!(places.eq([25]), "a lease is no change");
    }

    async fn a_list_reads_from_either_end_and_counts_all_its_pages(location: Location) {
        let (store, all) = (open(&location).await, Selection::default());
        for _ in 0..3 {
            submit(&store, None).await;
        }
        let page = async |only, newest_first, after| {
            let page = store.list(only, newest_first, after, 2).await.unwrap();
            (page.last().unwrap().0, Vec::from_iter(page.into_iter().map(|(_, submission)| submission.id)))
        };
        let (place, newest) = page(all, true, 0).await;
        assert_eq!([newest, page(all, true, place).await.1].concat(), ["a_v3", "a_v2", "a_v1"]);
        let ids = ["a_v3", "a\0", "a_v1"].map(String::from);
        let named = Selection { ids: &ids, ..all };
        assert_eq!(page(named, false, 0).await.1, ["a_v1", "a_v3"]);
        assert_eq!((store.count(all).await.unwrap(), store.count(named).await.unwrap()), (3, 2));
    }
}
