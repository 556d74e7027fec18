//! The handle that keeps an adapter on the device.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::AdapterId;

/// The adapter is unloaded when the last clone is dropped. Each request holds one, so it never loses its weights.
#[derive(Clone)]
pub struct Adapter(Arc<Loaded>);

struct Loaded {
    id: AdapterId,
    unload: Box<dyn Fn(AdapterId) + Send + Sync>,
}

impl Adapter {
    /// Ids are never reused, so nothing that the prefix cache keeps of one adapter can be found by a later one.
    pub(crate) fn new(unload: impl Fn(AdapterId) + Send + Sync + 'static) -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        Self(Arc::new(Loaded { id: NEXT.fetch_add(1, Ordering::Relaxed), unload: Box::new(unload) }))
    }

    pub(crate) fn id(&self) -> AdapterId {
        self.0.id
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        (self.unload)(self.id);
    }
}
