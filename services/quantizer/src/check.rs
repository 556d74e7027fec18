//! Whether a stored artifact can still be served.

use std::io;

use gauntlet_artifacts::{Key, Store};
use gauntlet_checkpoint::{Error, verify_artifact};

/// Checks the artifact, and deletes a damaged local copy. A bucket's objects need only exist: whoever downloads one
/// verifies it, and deletes it if it is damaged.
pub async fn is_intact(store: Store, key: Key) -> io::Result<bool> {
    if store.want(&key).await? {
        return Ok(true);
    }
    tokio::task::spawn_blocking(move || {
        if !store.touch(&key)? {
            return Ok(false);
        }
        match verify_artifact(&store.path(&key)) {
            Ok(_) => store.share(&key).map(|()| true),
            Err(Error::Io { cause, .. }) if cause.kind() != io::ErrorKind::NotFound => Err(cause),
            Err(damage) => {
                tracing::warn!(%key, %damage, "deleting a damaged artifact");
                store.remove(&key).map(|()| false)
            }
        }
    })
    .await?
}
