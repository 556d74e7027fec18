//! The interface to where replicas run: child processes or Kubernetes pods.

use std::time::Duration;

use gauntlet_proto::v1::{Deployment, DeploymentSpec, ReplicaState};
use gauntlet_spine::metrics::Counters;
use tokio::sync::watch;
use tonic::Status;

use crate::store::{Desired, Store};

/// A surplus replica keeps serving this long after its address is withdrawn, so that every gateway learns of it first.
pub const UNLISTED_FOR: Duration = Duration::from_secs(3);

pub static RESTARTS: Counters<0> = Counters::new("replica_restarts", "Replicas that were replaced", []);

/// What a back end sees of one deployment's replicas.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Observed {
    /// The addresses of the replicas that are ready and not draining.
    pub addresses: Vec<String>,
    pub process_id: Option<u32>,
    pub restarts: u32,
    pub last_error: String,
    /// Whether a replica is failing in a way that waiting is unlikely to fix.
    pub is_failing: bool,
    pub machines: Vec<String>,
    pub no_room_for_copy: bool,
}

impl Observed {
    pub fn state(&self, wanted: u32) -> ReplicaState {
        match (wanted, self.addresses.is_empty(), self.is_failing) {
            (0, ..) => ReplicaState::Asleep,
            (_, false, _) => ReplicaState::Ready,
            (_, true, true) => ReplicaState::Failing,
            (_, true, false) => ReplicaState::Starting,
        }
    }

    pub fn to_api(&self, wanted: u32) -> Deployment {
        let addresses = if wanted == 0 { Vec::new() } else { self.addresses.clone() };
        Deployment {
            state: self.state(wanted).into(),
            address: addresses.first().cloned().unwrap_or_default(),
            addresses,
            process_id: self.process_id.unwrap_or_default(),
            restarts: self.restarts,
            last_error: self.last_error.clone(),
            machines: self.machines.clone(),
            no_room_for_copy: self.no_room_for_copy,
            ..Deployment::default()
        }
    }
}

#[tonic::async_trait]
pub trait Backend: Send + Sync {
    /// Whether replicas outlive the deployer that started them.
    fn replicas_live_on(&self) -> bool;

    /// Refuses a spec that this back end could never run.
    fn check(&self, spec: &DeploymentSpec) -> Result<(), Status>;

    /// Keeps `wanted` replicas running until that channel closes. Replicas that do not outlive the deployer have
    /// stopped by the time this returns.
    async fn keep_running(&self, desired: &Desired, wanted: watch::Receiver<u32>, report: watch::Sender<Observed>);

    /// Stops any replicas that outlived `keep_running`, cleans up after them, and returns when they have stopped.
    async fn remove(&self, _desired: &Desired) -> anyhow::Result<()> {
        Ok(())
    }

    /// The store that the deployer must fetch a pool's adapters into, unless replicas fetch them for themselves.
    fn fetches_into(&self) -> Option<&gauntlet_artifacts::Store> {
        None
    }

    /// Called when a deployment becomes a member of a pool. `leave` is called when it is removed.
    fn join(&self, _pool: &str, _member: &str) {}
    fn leave(&self, _member: &str) {}

    /// Runs background work that is not specific to one deployment, for as long as the deployer runs.
    async fn run(&self, _store: &Store) {}
}
