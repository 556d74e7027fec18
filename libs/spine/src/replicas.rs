//! Finds a deployment's replica, whose address changes whenever it is replaced.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use gauntlet_proto::v1::{CreateDeploymentRequest, DeploymentSpec, GetDeploymentRequest, ReplicaState};
use tokio::time::{Instant, sleep};
use tonic::Status;

use crate::client::{Channel, Deployer};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Connections are kept for reuse; past this many, those to replaced replicas are shed by starting afresh.
const MAX_CONNECTIONS: usize = 1024;
/// Enough for a large model to load from a cold disk.
pub const START_TIMEOUT: Duration = Duration::from_secs(600);

pub const BORROWED_SECONDS: u32 = 120;

#[derive(Clone)]
pub struct Replicas {
    deployer: Deployer,
    connections: Arc<Mutex<HashMap<String, Channel>>>,
}

impl Replicas {
    pub fn new(deployer: Deployer) -> Self {
        Self { deployer, connections: Arc::default() }
    }

    pub fn deployer(&self) -> Deployer {
        self.deployer.clone()
    }

    /// Connects to the deployment's replica, waiting up to `patience` while it starts. A replica that
    /// keeps failing to start gives ABORTED, with the cause.
    pub async fn ready(&self, id: &str, patience: Duration) -> Result<Channel, Status> {
        let deadline = Instant::now() + patience;
        loop {
            let deployment = self.deployer().get_deployment(GetDeploymentRequest { id: id.into() }).await?.into_inner();
            match deployment.state() {
                ReplicaState::Ready => return self.connect(deployment.address),
                ReplicaState::Failing => {
                    return Err(Status::aborted(format!(
                        "the replica of {id} cannot start: {}",
                        deployment.last_error
                    )));
                }
                _ if Instant::now() >= deadline => {
                    return Err(Status::unavailable(format!("the replica of {id} is still starting")));
                }
                _ => sleep(POLL_INTERVAL).await,
            }
        }
    }

    /// Connects to a deployment that ends by itself, [`BORROWED_SECONDS`] after the last such call.
    pub async fn borrow(&self, id: &str, spec: DeploymentSpec) -> Result<Channel, Status> {
        let request = CreateDeploymentRequest { id: id.into(), spec: Some(spec), lifetime_seconds: BORROWED_SECONDS };
        self.deployer().create_deployment(request).await?;
        self.ready(id, START_TIMEOUT).await
    }

    pub fn connect(&self, address: String) -> Result<Channel, Status> {
        let mut connections = self.connections.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(channel) = connections.get(&address) {
            return Ok(channel.clone());
        }
        if connections.len() >= MAX_CONNECTIONS {
            connections.clear();
        }
        let channel = Channel::new(&address)?;
        connections.insert(address, channel.clone());
        Ok(channel)
    }
}
