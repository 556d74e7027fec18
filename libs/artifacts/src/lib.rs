//! Artifacts are folders, named by a hash of what went into them. One appears whole or not at all.

mod publish;
mod store;

pub use publish::{Published, publish};
pub use store::{Collected, InvalidKey, Key, Store};
