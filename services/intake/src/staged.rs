//! The records that go through a timeline, one stage at a time, under a lease.

use gauntlet_proto::v1::{Campaign, Entry, EntryStatus, Round, Stage, Submission};

pub trait Staged: prost::Message + Default + Clone + PartialEq + 'static {
    /// All these tables have the same columns.
    const TABLE: &str;
    const KIND: &str;

    /// The id of the one with this number among those under `name`.
    fn id_for(name: &str, number: u64) -> String;

    /// What lists select by.
    fn status_number(&self) -> i32;

    fn timeline(&self) -> &[Stage];

    fn timeline_mut(&mut self) -> &mut [Stage];

    fn stage(&self) -> Option<&Stage> {
        self.timeline().iter().find(|stage| !stage.is_finished())
    }

    /// Whether a worker is to run its stage.
    fn has_work(&self) -> bool {
        self.stage().is_some()
    }
}

macro_rules! staged {
    ($record:ty, $table:literal, $kind:literal, { $($own:item)* }) => {
        impl Staged for $record {
            const TABLE: &str = $table;
            const KIND: &str = $kind;

            fn timeline(&self) -> &[Stage] {
                &self.timeline
            }

            fn timeline_mut(&mut self) -> &mut [Stage] {
                &mut self.timeline
            }

            $($own)*
        }
    };
}

staged!(Submission, "submissions", "submission", {
    fn id_for(name: &str, number: u64) -> String {
        format!("{name}_v{number}")
    }

    fn status_number(&self) -> i32 {
        self.status
    }
});

staged!(Campaign, "campaigns", "campaign", {
    fn id_for(name: &str, _: u64) -> String {
        name.into()
    }

    fn status_number(&self) -> i32 {
        self.status
    }
});

staged!(Entry, "entries", "entry", {
    fn id_for(campaign: &str, number: u64) -> String {
        format!("{campaign}_e{number}")
    }

    fn status_number(&self) -> i32 {
        self.status
    }

    /// Before that it waits for its submitter, and afterwards its round moves it on.
    fn has_work(&self) -> bool {
        self.status() == EntryStatus::Pending
    }
});

pub const UNDER_WAY: i32 = 1;

staged!(Round, "rounds", "round", {
    fn id_for(campaign: &str, number: u64) -> String {
        format!("{campaign}_r{number}")
    }

    fn status_number(&self) -> i32 {
        if self.has_work() { UNDER_WAY } else { 0 }
    }
});
