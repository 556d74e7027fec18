//! The pool of recurrent states, and its snapshots.
//!
//! A state sums up all the tokens before it, so unlike keys and values it cannot be cut back to a shorter prefix. A
//! snapshot is a state that is kept unchanged, with its tokens, for other sequences to start from.

use crate::{AdapterId, StateId};

#[derive(Clone, Default)]
struct Slot {
    holders: u32,
    /// If the state is a snapshot, the adapter that it was computed with, and the tokens that it has read.
    snapshot: Option<(Option<AdapterId>, Vec<u32>)>,
    used_at: u64,
}

pub struct StatePool {
    slots: Vec<Slot>,
    /// The most recently freed slot is last, so that untouched memory stays untouched.
    blank: Vec<StateId>,
    clock: u64,
}

impl StatePool {
    pub fn new(size: usize) -> Self {
        Self { slots: vec![Slot::default(); size], blank: (0..size as StateId).rev().collect(), clock: 0 }
    }

    #[cfg(test)]
    pub fn in_use(&self) -> usize {
        self.slots.iter().filter(|slot| slot.holders > 0).count()
    }

    /// Evicts the least recently used snapshot if no slot is blank. The caller must have kept room for it.
    pub fn allocate(&mut self) -> StateId {
        let idle = (0..).zip(&self.slots).filter(|(_, slot)| slot.holders == 0);
        let id = self.blank.pop().or_else(|| Some(idle.min_by_key(|(_, slot)| slot.used_at)?.0));
        let id = id.expect("admission has kept a slot for each state");
        self.slots[id as usize] = Slot { holders: 1, ..Slot::default() };
        id
    }

    pub fn hold(&mut self, id: StateId) {
        self.slots[id as usize].holders += 1;
    }

    pub fn release(&mut self, id: StateId) {
        let slot = &mut self.slots[id as usize];
        self.clock += 1;
        (slot.holders, slot.used_at) = (slot.holders - 1, self.clock);
        if slot.holders == 0 && slot.snapshot.is_none() {
            self.blank.push(id);
        }
    }

    /// Whether its one holder may advance the state in place.
    pub fn is_exclusive(&self, id: StateId) -> bool {
        matches!(self.slots[id as usize], Slot { holders: 1, snapshot: None, .. })
    }

    pub fn keep_as_snapshot(&mut self, id: StateId, adapter: Option<AdapterId>, tokens: &[u32]) {
        self.slots[id as usize].snapshot = Some((adapter, tokens.to_vec()));
    }

    /// The snapshots that `tokens` starts with, each with its length.
    pub fn snapshots_of(&self, adapter: Option<AdapterId>, tokens: &[u32]) -> impl Iterator<Item = (usize, StateId)> {
        let matching = move |(id, slot): (StateId, &Slot)| {
            let (_, theirs) = slot.snapshot.as_ref().filter(|(computed_with, _)| *computed_with == adapter)?;
            tokens.starts_with(theirs).then_some((theirs.len(), id))
        };
        (0..).zip(&self.slots).filter_map(matching)
    }
}
