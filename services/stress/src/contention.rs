//! Whether a replica has its hardware to itself.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::time::Duration;

use gauntlet_proto::v1::{Deployment, GetReplicaRequest, Progress};
use gauntlet_spine::client;
use gauntlet_spine::replicas::Replicas;
use gauntlet_spine::streams::Reporter;
use tokio::time::{sleep, timeout};

use crate::machine::{CpuTicks, QUIET_SHARE, SAMPLE_INTERVAL};

/// Do not reword this: stored reports contain it, and `compare` looks for it.
pub const WARNING: &str = "other work shared the hardware";

pub struct ContentionMonitor<'a> {
    pub replicas: &'a Replicas,
    pub deployment: Deployment,
}

#[derive(Default)]
pub struct Contention {
    /// The share of all cores that other work used. It is absent for a replica on another machine, and for an endpoint.
    pub processor_share: Option<f64>,
    other_replicas_worked: bool,
}

impl Contention {
    pub fn is_high(&self) -> bool {
        self.other_replicas_worked || self.processor_share.is_some_and(|share| share > QUIET_SHARE)
    }
}

impl ContentionMonitor<'_> {
    pub async fn wait_for_quiet(&self, patience: Duration, reporter: &Reporter) {
        let quiet = async {
            while self.during(sleep(SAMPLE_INTERVAL)).await.1.is_high() {
                reporter.report(Progress::items("waiting for the machine to be quiet", 0, 0));
            }
        };
        // An endpoint does not wait, since another submission that hangs on the same server would hold it up.
        if endpoint_of(&self.deployment).is_none() {
            _ = timeout(patience, quiet).await;
        }
    }

    pub async fn during<T>(&self, work: impl Future<Output = T>) -> (T, Contention) {
        if !self.deployment.address.parse::<SocketAddr>().is_ok_and(|address| address.ip().is_loopback()) {
            return (work.await, Contention::default());
        }
        let (before, mut other_replicas_worked) = (CpuTicks::now(self.deployment.process_id), false);
        // Work on a GPU hardly shows in CPU time, so the other replicas are asked whether they have requests.
        let watch = async {
            while !other_replicas_worked {
                other_replicas_worked = self.another_replica_is_working().await;
                sleep(SAMPLE_INTERVAL).await;
            }
            std::future::pending().await
        };
        let result = tokio::select! {
            result = work => result,
            never = watch => never,
        };
        let ticks = before.zip(CpuTicks::now(self.deployment.process_id));
        let ticks = ticks.filter(|_| endpoint_of(&self.deployment).is_none());
        let processor_share = ticks.map(|(before, after)| after.used_by_others_since(before));
        (result, Contention { processor_share, other_replicas_worked })
    }

    async fn another_replica_is_working(&self) -> bool {
        let deployments = client::deployments(&self.replicas.deployer()).await.unwrap_or_default();
        let is_neighbour =
            |it: &&Deployment| it.id != self.deployment.id && endpoint_of(it) == endpoint_of(&self.deployment);
        // The members of a pool have the same addresses, and each replica answers for all of them.
        for address in HashSet::<_>::from_iter(deployments.iter().filter(is_neighbour).flat_map(|it| &it.addresses)) {
            let Ok(channel) = self.replicas.connect(address.clone()) else { continue };
            let replica = channel.inference().get_replica(GetReplicaRequest::default()).await;
            if replica.is_ok_and(|replica| replica.get_ref().requests > 0) {
                return true;
            }
        }
        false
    }
}

/// Returns the URL of the external server behind a deployment, or `None` if the platform runs the model itself.
fn endpoint_of(deployment: &Deployment) -> Option<&str> {
    Some(&deployment.spec.as_ref()?.endpoint.as_ref()?.url)
}
