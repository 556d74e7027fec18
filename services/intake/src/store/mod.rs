//! Intake's tables: submissions, their answers, stable names, and checks of safety scorers.

mod answers;
mod migrations;
mod names;
mod safety_checks;

use std::ops::Deref;

use gauntlet_bus::Bus;
use gauntlet_db::{Location, Lock};
use gauntlet_proto::v1::{Submission, SubmissionStatus};
use gauntlet_workflow::{Kind, Selection};
use sea_orm::{DatabaseConnection, DbErr};

use crate::error::Error;

pub struct Submissions;

impl Kind for Submissions {
    type Record = Submission;
    type Error = Error;

    const TABLE: &str = "submissions";
    const NOUN: &str = "submission";

    fn id_for(name: &str, number: u64) -> String {
        format!("{name}_v{number}")
    }

    fn status(submission: &Submission) -> i32 {
        submission.status
    }
}

/// It dereferences to the table of submissions, which is what most callers want.
pub struct Store {
    database: DatabaseConnection,
    submissions: gauntlet_workflow::Store<Submissions>,
}

impl Deref for Store {
    type Target = gauntlet_workflow::Store<Submissions>;

    fn deref(&self) -> &Self::Target {
        &self.submissions
    }
}

impl Store {
    pub async fn open(location: &Location, bus: &Bus) -> Result<Self, DbErr> {
        let database = gauntlet_db::open::<migrations::Migrator>(location, "intake").await?;
        Ok(Self { submissions: gauntlet_workflow::Store::new(&database, bus), database })
    }

    pub fn lock(&self, name: &'static str) -> Lock {
        Lock::new(&self.database, name)
    }

    /// The submissions that have one of `statuses`, or all if it is empty.
    pub async fn all(&self, statuses: &[SubmissionStatus]) -> Result<Vec<Submission>, DbErr> {
        let statuses = Vec::from_iter(statuses.iter().map(|&status| i32::from(status)));
        self.every(Selection { statuses: &statuses, ..Selection::default() }).await
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use gauntlet_proto::v1::SubmissionSpec;
    use gauntlet_spine::now_millis;
    use gauntlet_workflow::lease::LEASE_MILLIS;
    use gauntlet_workflow::timeline::begin;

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
        assert!(store.renew(&alive, now, begin).await.unwrap().is_some());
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
