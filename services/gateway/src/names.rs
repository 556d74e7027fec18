//! Which submissions each stable name points to.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use gauntlet_proto::v1::{GetNameRequest, StableName};
use gauntlet_spine::client::{self, Intake};
use gauntlet_spine::names::{FRESH_FOR, is_submission_id};
use tokio::time::timeout;
use tonic::Status;

/// While intake is down or slower than this, a name that is in use stays where it was last seen, since its replicas still run.
const PATIENCE: Duration = Duration::from_secs(1);
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(2);
/// A name that has been idle for longer may have moved long ago, so its old champion is never used.
const IN_USE_FOR: Duration = Duration::from_secs(60);

struct Known {
    name: Arc<StableName>,
    asked_at: Instant,
    trusted_until: Instant,
}

#[derive(Clone)]
pub struct Names {
    intake: Intake,
    known: Arc<Mutex<HashMap<String, Known>>>,
}

impl Names {
    pub fn new(intake: Intake) -> Self {
        Self { intake, known: Arc::default() }
    }

    /// Returns a name in brief, or `None` if `model` is not in the form of a name.
    pub async fn find(&self, model: &str) -> Result<Option<Arc<StableName>>, Status> {
        if model.is_empty() || is_submission_id(model) {
            return Ok(None);
        }
        // The time is taken before asking, so an answer is never trusted for longer than a change waits.
        let (id, asked_at) = (model.to_ascii_lowercase(), Instant::now());
        let is_in_use = match self.known().get(&id) {
            Some(known) if asked_at < known.trusted_until => return Ok(Some(known.name.clone())),
            known => known.is_some_and(|known| asked_at < known.trusted_until + IN_USE_FOR),
        };
        let mut intake = self.intake.clone();
        let asking = intake.get_name(GetNameRequest { id: model.into(), brief: true });
        let answer = match is_in_use {
            true => timeout(PATIENCE, asking).await.unwrap_or_else(|_| Err(Status::unavailable("intake is slow"))),
            false => asking.await,
        };
        let mut known = self.known();
        match (answer, known.get_mut(&id)) {
            // An answer that was overtaken must not replace a later one.
            (Ok(_), Some(later)) if later.asked_at > asked_at => Ok(Some(later.name.clone())),
            (Ok(name), _) => {
                let name = Arc::new(name.into_inner());
                known.insert(id, Known { name: name.clone(), asked_at, trusted_until: asked_at + FRESH_FOR });
                Ok(Some(name))
            }
            (Err(status), Some(kept)) if is_in_use && client::is_transient(&status) => {
                // A failure that comes at once costs nothing to repeat.
                let pause = if asked_at.elapsed() < PATIENCE { Duration::ZERO } else { PATIENCE + ASK_AGAIN_AFTER };
                if kept.asked_at < asked_at {
                    kept.trusted_until = kept.trusted_until.max(asked_at + pause);
                }
                Ok(Some(kept.name.clone()))
            }
            (Err(status), _) => {
                known.remove(&id);
                Err(status)
            }
        }
    }

    fn known(&self) -> MutexGuard<'_, HashMap<String, Known>> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
