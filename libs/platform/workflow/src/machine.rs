//! Keeps heavy work out of timed work's figures, where both run on one machine.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::RwLock;
use tokio::time::timeout;

/// A long download must not keep other submissions from going live.
const LONGEST_HOLD_ON_TIMED_WORK: Duration = Duration::from_secs(120);

/// Services that run in one process share a clone. Work on other machines is kept apart by the deployer's leases.
#[derive(Clone, Default)]
pub struct Machine(Arc<RwLock<()>>);

impl Machine {
    /// Runs `work` while no other timed or heavy work does.
    pub async fn timed<T>(&self, work: impl Future<Output = T>) -> T {
        let _alone = self.0.write().await;
        work.await
    }

    /// Runs `work` once no timed work does, and holds timed work back for up to two minutes.
    pub async fn heavy<T>(&self, work: impl Future<Output = T>) -> T {
        let (mut work, shared) = (std::pin::pin!(work), self.0.read().await);
        if let Ok(result) = timeout(LONGEST_HOLD_ON_TIMED_WORK, &mut work).await {
            return result;
        }
        drop(shared);
        work.await
    }
}
