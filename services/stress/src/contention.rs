//! Whether a replica has its hardware to itself.

use std::collections::HashSet;
use std::time::Duration;

use gauntlet_proto::v1::{Deployment, GetReplicaRequest, Progress};
use gauntlet_spine::client;
use gauntlet_spine::hardware::is_here;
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
        let ticks_now = || is_here(&self.deployment).then(|| CpuTicks::of_tree(self.deployment.process_id)).flatten();
        let (before, mut other_replicas_worked) = (ticks_now(), false);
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
        let processor_share = before.zip(ticks_now()).map(|(before, after)| after.used_by_others_since(before));
        (result, Contention { processor_share, other_replicas_worked })
    }

    async fn another_replica_is_working(&self) -> bool {
        let deployments = client::deployments(&self.replicas.deployer()).await.unwrap_or_default();
        let own = &self.deployment;
        let is_neighbour = |it: &&Deployment| {
            let shares_machine = it.machines.iter().any(|machine| own.machines.contains(machine));
            it.id != own.id && (shares_machine || endpoint_of(own).is_some_and(|url| endpoint_of(it) == Some(url)))
        };
        // The members of a pool have the same addresses, and each replica answers for all of them. Only on the replica that
        // is being timed must they be asked for one by one.
        let mut questions = HashSet::new();
        for Deployment { id, addresses, .. } in deployments.iter().filter(is_neighbour) {
            questions.extend(addresses.iter().map(|it| (it, own.addresses.contains(it).then_some(id))));
        }
        for (address, tenant) in questions {
            let Ok(channel) = self.replicas.connect(address.clone()) else { continue };
            let request = GetReplicaRequest { submission_id: tenant.cloned().unwrap_or_default() };
            let replica = channel.inference().get_replica(request).await;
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
