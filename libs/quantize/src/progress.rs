//! The progress of one pass over a model.

use std::sync::atomic::{AtomicUsize, Ordering};

use gauntlet_engine::Linear;

use crate::{Error, OnProgress};

/// Counts the blocks' matrices as a pass reaches them.
pub struct Progress<'a> {
    pub report: OnProgress<'a>,
    pub activity: &'a str,
    pub done: AtomicUsize,
    pub total: usize,
}

impl Progress<'_> {
    pub fn begin(&self, linear: &Linear) -> Result<(), Error> {
        // The matrices that are never quantized, such as routers, are in no block.
        let matrices = linear.stack.iter().filter(|dense| dense.quantizable).count();
        (self.report)(self.activity, self.done.fetch_add(matrices, Ordering::Relaxed).min(self.total), self.total)
    }
}
