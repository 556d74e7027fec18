//! Finds a deployment's replicas, whose addresses change whenever they are replaced.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use gauntlet_proto::v1::{
    CreateDeploymentRequest, DeleteDeploymentRequest, Deployment, DeploymentSpec, GetDeploymentRequest, Progress,
    ReplicaState, WakeDeploymentRequest,
};
use rand::seq::IndexedRandom;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};
use tonic::Status;
use tracing::Instrument;

use crate::client::{Channel, Deployer, is_from_transport};
use crate::streams::Reporter;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
const LEASED_POLL_INTERVAL: Duration = Duration::from_millis(500);
const CAUSE_TIMEOUT: Duration = Duration::from_secs(5);
/// A connection keeps its buffers after its replica has ended, so the cache drops any that has been unused this long.
const KEEP_UNUSED_FOR: Duration = Duration::from_secs(5);
/// This is long enough for a large model to be fetched and loaded, and for vLLM to compile it.
pub const START_TIMEOUT: Duration = Duration::from_secs(1800);

pub const BORROWED_SECONDS: u32 = 120;
const RENEW_EVERY: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub struct Replicas {
    deployer: Deployer,
    connections: Arc<Mutex<HashMap<String, (Channel, Instant)>>>,
}

impl Replicas {
    pub fn new(deployer: Deployer) -> Self {
        Self { deployer, connections: Arc::default() }
    }

    pub fn deployer(&self) -> Deployer {
        self.deployer.clone()
    }

    /// Connects to one of the deployment's replicas, as [`Self::awake`] finds them.
    pub async fn ready(&self, id: &str, patience: Duration) -> Result<Channel, Status> {
        let Deployment { address, addresses, .. } = self.awake(id, patience).await?;
        self.connect(addresses.choose(&mut rand::rng()).cloned().unwrap_or(address)).map(|channel| channel.only_to(id))
    }

    /// Returns the deployment once it is ready. This wakes it if need be, and waits up to `patience` while it starts. A
    /// deployment that keeps failing to start gives ABORTED, with the cause.
    pub async fn awake(&self, id: &str, patience: Duration) -> Result<Deployment, Status> {
        let deadline = Instant::now() + patience;
        loop {
            let deployment = self.get(id).await?;
            let cause = &deployment.last_error;
            match deployment.state() {
                ReplicaState::Ready => return Ok(deployment),
                ReplicaState::Failing => {
                    return Err(Status::aborted(format!("the replica of {id} cannot start: {cause}")));
                }
                ReplicaState::Asleep => {
                    _ = self.deployer().wake_deployment(WakeDeploymentRequest { id: id.into() }).await?
                }
                ReplicaState::Starting | ReplicaState::Unspecified => {}
            }
            if Instant::now() >= deadline {
                let separator = if cause.is_empty() { "" } else { ": " };
                return Err(Status::unavailable(format!("the replica of {id} is still starting{separator}{cause}")));
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    pub async fn get(&self, id: &str) -> Result<Deployment, Status> {
        Ok(self.deployer().get_deployment(GetDeploymentRequest { id: id.into() }).await?.into_inner())
    }

    /// Returns UNAVAILABLE with the message `lost`, followed by why a replica of the deployment last ended. Clients
    /// notice a lost replica before the deployer does, so this waits briefly for the cause.
    pub async fn explain(&self, id: &str, lost: &str) -> Status {
        let known = async {
            loop {
                match self.get(id).await.ok()?.last_error {
                    cause if cause.is_empty() => sleep(POLL_INTERVAL).await,
                    cause => return Some(format!("{lost}: {cause}")),
                }
            }
        };
        Status::unavailable(timeout(CAUSE_TIMEOUT, known).await.ok().flatten().unwrap_or_else(|| lost.to_owned()))
    }

    /// Keeps a deployment of `spec` while `work` runs, and deletes it when `work` ends or is cancelled. If this process
    /// dies, the deployment expires by itself.
    pub async fn during<T>(
        &self,
        id: &str,
        spec: DeploymentSpec,
        work: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Status> {
        let request = CreateDeploymentRequest { id: id.into(), spec: Some(spec), lifetime_seconds: BORROWED_SECONDS };
        let (mut deployer, (working, ended)) = (self.deployer(), oneshot::channel::<()>());
        let removal = DeleteDeploymentRequest { id: id.into() };
        let remove = async move {
            _ = ended.await;
            deployer.delete_deployment(removal).await
        };
        let removed = tokio::spawn(remove.in_current_span());
        self.deployer().create_deployment(request.clone()).await?;
        let renew = async {
            loop {
                sleep(RENEW_EVERY).await;
                // A failure can be ignored, since the next renewal still comes before the deployment expires.
                _ = self.deployer().create_deployment(request.clone()).await;
            }
        };
        let result = tokio::select! {
            result = work => result,
            never = renew => never,
        };
        drop(working);
        _ = removed.await;
        result
    }

    /// Makes one call to the pod of a Kubernetes Job, which lasts only as long as that call.
    pub async fn in_a_job<T>(
        &self,
        kind: &str,
        spec: DeploymentSpec,
        reporter: &Reporter,
        call: impl AsyncFnOnce(Channel) -> Result<T, Status>,
    ) -> Result<T, Status> {
        reporter.report(Progress::items("waiting for a job's pod", 0, 0));
        let id = format!("{kind}-{:016x}", rand::random::<u64>());
        let work = async {
            match call(self.ready(&id, START_TIMEOUT).await?).await {
                Err(lost) if is_from_transport(&lost) => Err(self.explain(&id, "the job was lost").await),
                result => result,
            }
        };
        self.during(&id, spec, work).await
    }

    /// Creates or renews a deployment, and connects to it once nothing is being timed on its machines. It expires
    /// [`BORROWED_SECONDS`] after the last such call.
    pub async fn borrow(&self, id: &str, spec: DeploymentSpec) -> Result<Channel, Status> {
        let request = CreateDeploymentRequest { id: id.into(), spec: Some(spec), lifetime_seconds: BORROWED_SECONDS };
        while self.deployer().create_deployment(request.clone()).await?.get_ref().hardware_leased {
            sleep(LEASED_POLL_INTERVAL).await;
        }
        self.ready(id, START_TIMEOUT).await
    }

    pub fn connect(&self, address: String) -> Result<Channel, Status> {
        let mut connections = self.connections.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((channel, last_used)) = connections.get_mut(&address) {
            *last_used = Instant::now();
            return Ok(channel.clone());
        }
        connections.retain(|_, (_, last_used)| last_used.elapsed() < KEEP_UNUSED_FOR);
        let channel = Channel::new(&address)?;
        connections.insert(address, (channel.clone(), Instant::now()));
        Ok(channel)
    }
}
