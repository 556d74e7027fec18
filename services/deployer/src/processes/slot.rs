//! A numbered place for one replica. A deployment that wants N replicas has its first N slots filled.

use tokio::sync::watch;
use tokio::time::timeout;

use crate::backend::{Observed, UNLISTED_FOR};
use crate::store::Desired;

/// A deployment is failing after this many failed starts in a row.
const FAILED_STARTS: u32 = 3;

#[derive(Default)]
pub struct Slots {
    each: Vec<Seen>,
    restarts: u32,
    last_error: String,
}

#[derive(Clone, Default)]
struct Seen {
    /// Present while the replica is ready.
    address: Option<String>,
    process_id: Option<u32>,
    failed_starts: u32,
    no_room_for_copy: bool,
}

impl Slots {
    pub fn observed(&self, wanted: usize) -> Observed {
        let listed = || self.each.iter().take(wanted);
        Observed {
            addresses: listed().filter_map(|seen| seen.address.clone()).collect(),
            process_id: listed().find_map(|seen| seen.process_id),
            restarts: self.restarts,
            last_error: self.last_error.clone(),
            is_failing: listed().any(|seen| seen.failed_starts >= FAILED_STARTS),
            no_room_for_copy: listed().any(|seen| seen.no_room_for_copy),
            machines: Vec::new(),
        }
    }
}

pub struct Slot<'a> {
    pub desired: &'a Desired,
    number: usize,
    slots: &'a watch::Sender<Slots>,
    replicas: watch::Receiver<u32>,
}

impl<'a> Slot<'a> {
    /// Appends a new slot to `slots`.
    pub fn next(desired: &'a Desired, slots: &'a watch::Sender<Slots>, replicas: watch::Receiver<u32>) -> Self {
        let number = slots.borrow().each.len();
        slots.send_modify(|slots| slots.each.push(Seen::default()));
        Self { desired, number, slots, replicas }
    }

    pub fn file(&self, extension: &str) -> String {
        super::files::name(&self.desired.id, self.number, extension)
    }

    /// Waits until this slot should have a replica. Returns false if it never will.
    pub async fn wanted(&self) -> bool {
        self.until(true).await && self.replicas.has_changed().is_ok()
    }

    /// Waits until this slot's replica should stop: it has been surplus for `UNLISTED_FOR`, or the deployment has
    /// ended.
    pub async fn spare(&self) {
        while self.until(false).await && timeout(UNLISTED_FOR, self.wanted()).await == Ok(true) {}
    }

    async fn until(&self, is_wanted: bool) -> bool {
        self.replicas.clone().wait_for(|&replicas| (replicas as usize > self.number) == is_wanted).await.is_ok()
    }

    pub fn note_start(&self, process_id: Option<u32>, has_room_for_copy: bool) {
        let (number, no_room_for_copy) = (self.number, !has_room_for_copy);
        self.slots.send_modify(|slots| {
            slots.each[number] = Seen { process_id, no_room_for_copy, ..slots.each[number].clone() }
        });
    }

    pub fn address(&self) -> Option<String> {
        self.slots.borrow().each[self.number].address.clone()
    }

    pub fn note_address(&self, address: Option<&str>) {
        self.slots.send_if_modified(|slots| {
            std::mem::replace(&mut slots.each[self.number].address, address.map(String::from)).as_deref() != address
        });
    }

    /// Returns how many starts in a row have failed.
    pub fn note_end(&self, failure: Option<&anyhow::Error>) -> u32 {
        self.slots.send_modify(|slots| {
            let before = std::mem::take(&mut slots.each[self.number]);
            if let Some(error) = failure {
                slots.each[self.number].failed_starts = before.address.map_or(before.failed_starts + 1, |_| 0);
                (slots.restarts, slots.last_error) = (slots.restarts + 1, format!("{error:#}"));
            }
        });
        self.slots.borrow().each[self.number].failed_starts
    }
}
