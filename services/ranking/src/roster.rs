//! An in-memory copy of what ranking needs to know of every submission. It follows intake's feed of changes.

use std::collections::BTreeMap;
use std::sync::{Arc, PoisonError, RwLock};

use gauntlet_proto::v1::{ListChangesRequest, Submission, SubmissionStatus};
use gauntlet_spine::client::Intake;
use tokio::sync::Mutex;
use tonic::Status;

use crate::description::throughput;

/// The fields of a submission that are needed to sort and filter the leaderboard.
pub struct Entry {
    pub status: SubmissionStatus,
    /// The name is normalized by [`gauntlet_proto::person`].
    pub developer: Box<str>,
    pub model_group: Box<str>,
    pub model: Box<str>,
    pub display_name: Box<str>,
    pub parameters: Option<u64>,
    pub size_bytes: Option<u64>,
    pub throughput: Option<f64>,
    pub safety: Option<f64>,
    /// The creation time, in seconds and nanoseconds.
    pub created: (i64, i32),
    /// The submission's brief form, which is kept only while it is pending or live.
    pub active: Option<Arc<Submission>>,
}

impl From<Submission> for Entry {
    fn from(submission: Submission) -> Self {
        let (status, spec, time) = (submission.status(), submission.spec.as_ref(), submission.create_time);
        Self {
            status,
            developer: gauntlet_proto::person(spec.map_or("", |spec| &spec.developer)).into(),
            model_group: spec.map_or("", |spec| &spec.model_group).into(),
            model: spec.map_or("", |spec| &spec.model).into(),
            display_name: spec.map_or("", |spec| &spec.display_name).into(),
            parameters: submission.model_info.as_ref().map(|info| info.parameters),
            size_bytes: submission.artifact.as_ref().map(|artifact| artifact.size_bytes),
            throughput: submission.latency_profile.as_ref().and_then(throughput),
            safety: submission.safety.as_ref().and_then(|safety| safety.family_friendly_score),
            created: time.map_or((0, 0), |time| (time.seconds, time.nanos)),
            active: matches!(status, SubmissionStatus::Pending | SubmissionStatus::Deployed)
                .then(|| Arc::new(submission)),
        }
    }
}

/// The key is the submission's id. Entries are boxed, since up to half of a tree's slots are empty.
pub type Entries = BTreeMap<Box<str>, Box<Entry>>;

pub struct Roster {
    intake: Intake,
    entries: RwLock<Entries>,
    cursor: Mutex<i64>,
}

impl Roster {
    pub fn new(intake: Intake) -> Self {
        Self { intake, entries: RwLock::default(), cursor: Mutex::default() }
    }

    /// Applies every change that intake has stored so far.
    pub async fn catch_up(&self) -> Result<(), Status> {
        let mut cursor = self.cursor.lock().await;
        loop {
            let changes = self.intake.clone().list_changes(ListChangesRequest { cursor: *cursor }).await?.into_inner();
            let entries = changes.submissions.into_iter().map(|it| (it.id.as_str().into(), Box::new(it.into())));
            self.entries.write().unwrap_or_else(PoisonError::into_inner).extend(entries);
            *cursor = changes.cursor;
            if !changes.more {
                return Ok(());
            }
        }
    }

    /// Reads the entries as of the last `catch_up`.
    pub fn read<T>(&self, read: impl FnOnce(&Entries) -> T) -> T {
        read(&self.entries.read().unwrap_or_else(PoisonError::into_inner))
    }

    /// Returns the pending and live submissions, oldest first.
    pub fn active(&self) -> Vec<Arc<Submission>> {
        let dated = |entry: &Entry| entry.active.as_ref().map(|submission| (entry.created, submission.clone()));
        let mut active = self.read(|entries| Vec::from_iter(entries.values().filter_map(|entry| dated(entry))));
        active.sort_by_key(|(created, _)| *created);
        active.into_iter().map(|(_, submission)| submission).collect()
    }

    pub fn live(&self) -> Vec<Arc<Submission>> {
        self.active().into_iter().filter(|submission| submission.status() == SubmissionStatus::Deployed).collect()
    }
}
