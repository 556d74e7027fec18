//! What every part of the service works with.

use gauntlet_bus::Signal;
use gauntlet_db::Lock;
use gauntlet_workflow::Machine;

use crate::Config;
use crate::reply_slots::ReplySlots;
use crate::stages::Stages;
use crate::store::Store;

pub struct Pipeline {
    pub store: Store,
    pub stages: Stages,
    pub config: Config,
    /// Raised when a submission ends, to wake the reaper.
    pub ended: Signal,
    /// Held from counting a developer's submissions until adding one.
    pub admission: Lock,
    /// Held from finding that a submission has ended until its replica has stopped, so that no redeploy comes between.
    pub reaping: Lock,
    /// Held while a stable name changes, and while a submission that none may point to is stopped.
    pub naming: Lock,
    pub machine: Machine,
    pub reply_slots: ReplySlots,
}

impl Pipeline {
    pub fn new(store: Store, stages: Stages, config: Config, machine: Machine) -> Self {
        let (ended, reply_slots) = Default::default();
        let [admission, reaping, naming] = ["admission", "reaping", "naming"].map(|name| store.lock(name));
        Self { store, stages, config, ended, admission, reaping, naming, machine, reply_slots }
    }
}
