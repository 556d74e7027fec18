//! Which replicas serve each submission.
//!
//! A lookup takes a call to intake and one to the deployer, which costs more than the rest of the gateway's work. So
//! the result is cached while a submission is in use, and refreshed in the background.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use gauntlet_bus::Loads;
use gauntlet_proto::v1::{Deployment, GetSubmissionRequest, ReplicaState, Submission};
use gauntlet_spine::client::{self, Channel, Intake};
use gauntlet_spine::deployment_id::is_not_here;
use gauntlet_spine::replicas::{Replicas, START_TIMEOUT};
use tokio::time::{sleep, timeout, timeout_at};
use tonic::Status;

use crate::Upstreams;
use crate::balance::{self, Open, Replica};
use crate::prefix::HasPrefix;

/// How long a request waits for a replica that is being replaced.
const PATIENCE: Duration = Duration::from_secs(30);
const SHORT_PATIENCE: Duration = Duration::from_secs(2);
const RETRY_AFTER: Duration = Duration::from_millis(200);
const RENEW_EVERY: Duration = Duration::from_secs(1);
const RENEW_TIMEOUT: Duration = Duration::from_secs(5);
const SHARE_LOAD_EVERY: Duration = Duration::from_millis(250);
const KEEP_UNUSED_FOR: Duration = Duration::from_secs(60);

/// What a request does while no replica is ready.
#[derive(Clone, Copy, PartialEq)]
pub enum Haste {
    Wait,
    /// It soon fails as it would with an overloaded replica. One that sleeps is still woken.
    GiveUp,
}

fn not_ready() -> Status {
    Status::resource_exhausted("no replica is ready")
}

struct Route {
    /// A replica that could not be reached is removed, until a lookup lists it again.
    replicas: Arc<[Arc<Replica>]>,
    last_used: Instant,
}

#[derive(Clone)]
pub struct Routes {
    pub intake: Intake,
    replicas: Replicas,
    loads: Loads,
    /// The cached routes. Each has a task that refreshes it, and only that task removes it.
    known: Arc<Mutex<HashMap<String, Route>>>,
}

impl Routes {
    pub fn new(upstreams: &Upstreams) -> Self {
        Self {
            intake: upstreams.intake.intake(),
            replicas: Replicas::new(upstreams.deployer.deployer()),
            loads: Loads::new(upstreams.bus.clone()),
            known: Arc::default(),
        }
    }

    /// Makes `call` to one of the submission's replicas. `field` is where the request names the submission. The
    /// request counts towards that replica's load until the [`Open`] is dropped.
    pub async fn call<T, Call>(
        &self,
        field: &str,
        id: &str,
        haste: Haste,
        request: &(impl HasPrefix + ?Sized),
        call: impl Fn(Channel) -> Call,
    ) -> Result<(T, Open), Status>
    where
        Call: Future<Output = Result<T, Status>>,
    {
        if id.is_empty() {
            return Err(Status::invalid_argument(format!("{field}: must be a name, or the id of a submission")));
        }
        let (now, mut first_failure, mut has_looked) = (Instant::now(), None, false);
        let kept = self.known().get_mut(id).map(|route| {
            route.last_used = now;
            route.replicas.clone()
        });
        let mut replicas = kept.unwrap_or_default();
        loop {
            let Some(open) = balance::choose(&replicas, || request.prefix()) else {
                if std::mem::replace(&mut has_looked, true) {
                    sleep(RETRY_AFTER).await;
                }
                replicas = match haste {
                    Haste::Wait => self.find(id).await?,
                    Haste::GiveUp => {
                        timeout_at((now + SHORT_PATIENCE).into(), self.find(id)).await.map_err(|_| not_ready())??
                    }
                };
                continue;
            };
            match call(open.0.channel.clone()).await {
                // The replica has gone or no longer serves the submission, so the request did no work there.
                Err(status) if client::never_connected(&status) || is_not_here(status.metadata().as_ref()) => {
                    if haste == Haste::GiveUp && now.elapsed() > SHORT_PATIENCE {
                        return Err(not_ready());
                    }
                    if first_failure.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
                        return Err(status);
                    }
                    replicas = without(&replicas, &open.0);
                    if let Some(route) = self.known().get_mut(id) {
                        route.replicas = without(&route.replicas, &open.0);
                    }
                }
                result => return result.map(|reply| (reply, open)),
            }
        }
    }

    pub async fn deployed(&self, id: &str) -> Result<Submission, Status> {
        let submission = self.intake.clone().get_submission(GetSubmissionRequest { id: id.into() }).await?.into_inner();
        match submission.status() {
            status if status.can_chat() => Ok(submission),
            status => Err(Status::failed_precondition(format!("the submission {id} is {status}, not deployed"))),
        }
    }

    async fn look_up(&self, id: &str) -> Result<Deployment, Status> {
        self.deployed(id).await?;
        self.replicas.get(id).await
    }

    /// Wakes the submission if need be, and waits for a replica.
    async fn find(&self, id: &str) -> Result<Arc<[Arc<Replica>]>, Status> {
        let mut deployment = self.look_up(id).await?;
        if deployment.state() != ReplicaState::Ready {
            let may_sleep = deployment.scaling.is_some_and(|scaling| scaling.may_sleep);
            deployment = self.replicas.awake(id, if may_sleep { START_TIMEOUT } else { PATIENCE }).await?;
        }
        self.known().entry(id.to_owned()).or_insert_with(|| {
            tokio::spawn(self.clone().keep(id.to_owned()));
            Route { replicas: Arc::default(), last_used: Instant::now() }
        });
        self.set(id, deployment)
    }

    async fn keep(self, id: String) {
        tokio::select! {
            () = self.renew(&id) => {}
            () = self.share_load(&id) => {}
        }
    }

    /// Refreshes a route until it goes unused. It never wakes the submission, which otherwise could never sleep.
    async fn renew(&self, id: &str) {
        loop {
            sleep(RENEW_EVERY).await;
            match timeout(RENEW_TIMEOUT, self.look_up(id)).await {
                // Keep the route while intake or the deployer is down, since the replicas still run.
                Err(_) => {}
                Ok(Err(status)) if client::is_transient(&status) => {}
                Ok(found) => _ = self.set(id, found.unwrap_or_default()),
            }
            let mut known = self.known();
            let is_idle = |route: &Route| balance::open_here(&route.replicas).iter().all(|(_, open)| *open == 0);
            if known.get(id).is_none_or(|route| route.last_used.elapsed() > KEEP_UNUSED_FOR && is_idle(route)) {
                known.remove(id);
                return;
            }
        }
    }

    async fn share_load(&self, id: &str) {
        loop {
            let replicas = self.known().get(id).map(|route| route.replicas.clone()).unwrap_or_default();
            if replicas.len() > 1 {
                balance::set_open_elsewhere(&replicas, &self.loads.exchange(id, &balance::open_here(&replicas)).await);
            }
            sleep(SHARE_LOAD_EVERY).await;
        }
    }

    /// Replaces a route's replicas. One that was already listed keeps its count of open requests.
    fn set(&self, id: &str, Deployment { addresses, .. }: Deployment) -> Result<Arc<[Arc<Replica>]>, Status> {
        let mut known = self.known();
        let Some(route) = known.get_mut(id) else { return Ok(Arc::default()) };
        let replica = |address: String| match route.replicas.iter().find(|replica| replica.address == address) {
            Some(replica) => Ok(replica.clone()),
            None => self.replicas.connect(address.clone()).map(|channel| Replica::new(address, channel.only_to(id))),
        };
        route.replicas = addresses.into_iter().map(replica).collect::<Result<_, _>>()?;
        Ok(route.replicas.clone())
    }

    fn known(&self) -> MutexGuard<'_, HashMap<String, Route>> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn without(replicas: &[Arc<Replica>], gone: &Replica) -> Arc<[Arc<Replica>]> {
    replicas.iter().filter(|replica| replica.address != gone.address).cloned().collect()
}
