//! Which replica serves each submission.
//!
//! Finding out takes a call to intake and one to the deployer, which is more than the rest of the gateway's work.
//! So the answer is kept while a submission is in use, and renewed in the background.

use std::collections::HashMap;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use gauntlet_proto::v1::{GetSubmissionRequest, Submission};
use gauntlet_spine::client::{self, Channel, Intake};
use gauntlet_spine::replicas::Replicas;
use tokio::time::{sleep, timeout};
use tonic::Status;

use crate::Upstreams;

/// How long a request waits for a replica that is being replaced.
const PATIENCE: Duration = Duration::from_secs(30);
const RENEW_EVERY: Duration = Duration::from_secs(1);
const KEEP_UNUSED_FOR: Duration = Duration::from_secs(60);

struct Route {
    /// Absent once it has failed, until it is found again.
    replica: Option<Channel>,
    last_used: Instant,
}

#[derive(Clone)]
pub struct Routes {
    pub intake: Intake,
    replicas: Replicas,
    /// Each has a task that renews it, and that alone removes it.
    known: Arc<Mutex<HashMap<String, Route>>>,
}

impl Routes {
    pub fn new(upstreams: &Upstreams) -> Self {
        Self {
            intake: upstreams.intake.intake(),
            replicas: Replicas::new(upstreams.deployer.deployer()),
            known: Arc::default(),
        }
    }

    /// Makes `call` to the submission's replica. `field` is where the request names the submission.
    pub async fn call<T, Call>(&self, field: &str, id: &str, call: impl Fn(Channel) -> Call) -> Result<T, Status>
    where
        Call: Future<Output = Result<T, Status>>,
    {
        if id.is_empty() {
            return Err(Status::invalid_argument(format!("{field}: must be the id of a submission")));
        }
        let kept = self.known().get_mut(id).and_then(|route| {
            route.last_used = Instant::now();
            route.replica.clone()
        });
        if let Some(replica) = kept {
            match call(replica).await {
                // The replica has gone, and the request never reached it.
                Err(status) if client::never_connected(&status) => self.set(id, None),
                result => return result,
            }
        }
        let replica = self.find(id, PATIENCE).await?;
        let route = Route { replica: Some(replica.clone()), last_used: Instant::now() };
        if self.known().insert(id.to_owned(), route).is_none() {
            tokio::spawn(self.clone().renew(id.to_owned()));
        }
        call(replica).await
    }

    pub async fn deployed(&self, id: &str) -> Result<Submission, Status> {
        let submission = self.intake.clone().get_submission(GetSubmissionRequest { id: id.into() }).await?.into_inner();
        match submission.status() {
            status if status.can_chat() => Ok(submission),
            status => Err(Status::failed_precondition(format!("the submission {id} is {status}, not deployed"))),
        }
    }

    async fn find(&self, id: &str, patience: Duration) -> Result<Channel, Status> {
        self.deployed(id).await?;
        self.replicas.ready(id, patience).await
    }

    async fn renew(self, id: String) {
        loop {
            sleep(RENEW_EVERY).await;
            let found = timeout(RENEW_EVERY, self.find(&id, Duration::ZERO)).await;
            self.set(&id, found.ok().and_then(Result::ok));
            let mut known = self.known();
            if known.get(&id).is_none_or(|route| route.last_used.elapsed() > KEEP_UNUSED_FOR) {
                known.remove(&id);
                return;
            }
        }
    }

    fn set(&self, id: &str, replica: Option<Channel>) {
        if let Some(route) = self.known().get_mut(id) {
            route.replica = replica;
        }
    }

    fn known(&self) -> MutexGuard<'_, HashMap<String, Route>> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
