//! A tenant's request queue. A ticket is one slot in it, shared by all the work of one request: a chat's candidates and their
//! rewards, or every question about one state.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Tenants share an engine, each with a queue of its own, and take turns in its steps.
pub type TenantId = u64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Timing {
    /// The time from reaching the engine to the first step.
    pub queue: Duration,
    /// The time from the first step on. Steps are shared with other requests, so this grows with the load.
    pub compute: Duration,
}

pub struct Queue {
    tenant: TenantId,
    slots: Arc<Semaphore>,
    size: usize,
    running: Arc<AtomicUsize>,
    entered: AtomicU64,
}

impl Queue {
    pub fn new(size: usize) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self {
            tenant: NEXT.fetch_add(1, Ordering::Relaxed),
            slots: Arc::new(Semaphore::new(size)),
            size,
            running: Arc::default(),
            entered: AtomicU64::new(0),
        }
    }

    pub fn enter(&self) -> Option<Ticket> {
        self.entered.fetch_add(1, Ordering::Relaxed);
        Some(Ticket(Arc::new(QueueSlot {
            tenant: self.tenant,
            _permit: self.slots.clone().try_acquire_owned().ok()?,
            running: self.running.clone(),
            submitted: OnceLock::new(),
            started: OnceLock::new(),
        })))
    }

    /// How many requests have asked for a slot, including those that were refused.
    pub fn entered(&self) -> u64 {
        self.entered.load(Ordering::Relaxed)
    }

    /// Returns how many requests hold a slot, and how many of those have not started.
    pub fn depth(&self) -> (usize, usize) {
        let held = self.size - self.slots.available_permits();
        (held, held.saturating_sub(self.running.load(Ordering::Relaxed)))
    }
}

/// A request's claim on a queue slot. The slot is freed when the last clone is dropped.
#[derive(Clone)]
pub struct Ticket(Arc<QueueSlot>);

struct QueueSlot {
    tenant: TenantId,
    _permit: OwnedSemaphorePermit,
    running: Arc<AtomicUsize>,
    submitted: OnceLock<Instant>,
    started: OnceLock<Instant>,
}

impl Ticket {
    pub(crate) fn tenant(&self) -> TenantId {
        self.0.tenant
    }

    /// Records when work first reached the engine, and returns a clone for that work to hold.
    pub(crate) fn submit(&self) -> Self {
        self.0.submitted.get_or_init(Instant::now);
        self.clone()
    }

    pub(crate) fn start(&self) {
        self.0.started.get_or_init(|| {
            self.0.running.fetch_add(1, Ordering::Relaxed);
            Instant::now()
        });
    }

    /// Call this before replying, so that a client that has its answer finds the slot free.
    pub fn close(self) -> Timing {
        let times = self.0.submitted.get().zip(self.0.started.get());
        times.map_or_else(Timing::default, |(&submitted, &started)| Timing {
            queue: started - submitted,
            compute: started.elapsed(),
        })
    }
}

impl Drop for QueueSlot {
    fn drop(&mut self) {
        if self.started.get().is_some() {
            self.running.fetch_sub(1, Ordering::Relaxed);
        }
    }
}
