//! Small readings of messages that clients and services must agree on.

use std::fmt;

use crate::short_name;
use crate::v1::{Fault, Progress, ProgressUnit, Stage, StageName, StageState, Submission, SubmissionStatus};

macro_rules! display_short_name {
    ($($name:ident),*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&short_name(stringify!($name), self.as_str_name()).replace('_', " "))
            }
        }
    )*};
}
display_short_name!(Fault, StageName, StageState, SubmissionStatus);

impl Stage {
    pub fn is_finished(&self) -> bool {
        matches!(self.state(), StageState::Succeeded | StageState::Failed | StageState::Cancelled)
    }
}

impl Submission {
    /// The stage that is running or next to run.
    pub fn current_stage(&self) -> Option<&Stage> {
        self.timeline.iter().find(|stage| !stage.is_finished())
    }

    pub fn has_ended(&self) -> bool {
        self.status().has_ended()
    }
}

impl SubmissionStatus {
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Failed | Self::TornDown)
    }
}

impl Progress {
    pub fn download(file: &str, done: u64, total: u64) -> Self {
        Self { activity: format!("downloading {file}"), done, total, unit: ProgressUnit::Bytes.into() }
    }

    pub fn items(activity: impl Into<String>, done: usize, total: usize) -> Self {
        Self { activity: activity.into(), done: done as u64, total: total as u64, unit: ProgressUnit::Items.into() }
    }
}
