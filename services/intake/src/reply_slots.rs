//! Limits how many submissions are asked for answers at once.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use tokio::sync::Semaphore;

/// More replicas at work on one machine would only make each miss its deadline. With two, a slow one holds up no other.
const REPLICAS_ON_A_MACHINE: usize = 2;

#[derive(Default)]
pub struct ReplySlots {
    machines: Semaphores,
    /// Held while a submission is asked, so that a judge and the scorer do not both ask it the same conversation.
    submissions: Semaphores,
}

/// A semaphore for each name that is in use.
#[derive(Default)]
struct Semaphores(Mutex<HashMap<String, Weak<Semaphore>>>);

impl Semaphores {
    fn of(&self, name: &str, permits: usize) -> Arc<Semaphore> {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|_, semaphore| semaphore.strong_count() > 0);
        let semaphore = all.get(name).and_then(Weak::upgrade).unwrap_or_else(|| Arc::new(Semaphore::new(permits)));
        all.insert(name.into(), Arc::downgrade(&semaphore));
        semaphore
    }
}

impl ReplySlots {
    pub fn of_submission(&self, id: &str) -> Arc<Semaphore> {
        self.submissions.of(id, 1)
    }

    pub fn of_machine(&self, name: &str) -> Arc<Semaphore> {
        self.machines.of(name, REPLICAS_ON_A_MACHINE)
    }
}
