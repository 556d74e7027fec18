//! Keeps timed work and work that can wait off the same machine, whichever services they belong to.

use std::sync::LazyLock;
use std::time::Duration;

use gauntlet_proto::v1::{Deployment, LeaseHardwareRequest};
use tokio::time::sleep;
use tonic::Status;

use crate::credentials::new_secret;
use crate::replicas::Replicas;

/// Services that share hardware but not a host name, such as containers on one host, give this the same value.
const MACHINE_VARIABLE: &str = "GAUNTLET_MACHINE";
/// This is how long a holder that has died keeps others off its machines.
const LEASE_SECONDS: u32 = 10;
const RENEW_EVERY: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// The name of the machine that this process runs on.
pub fn this_machine() -> &'static str {
    static NAME: LazyLock<String> = LazyLock::new(|| {
        let named = std::env::var(MACHINE_VARIABLE).ok().filter(|name| !name.is_empty());
        named.unwrap_or_else(|| rustix::system::uname().nodename().to_string_lossy().into_owned())
    });
    &NAME
}

pub fn is_here(deployment: &Deployment) -> bool {
    deployment.machines.iter().any(|machine| machine == this_machine())
}

impl Replicas {
    /// Waits for a lease on the machines of a deployment that is ready, and holds it while `work` runs.
    pub async fn with_hardware<T>(&self, id: &str, work: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
        let request = LeaseHardwareRequest { deployment_id: id.into(), holder: new_secret(), seconds: LEASE_SECONDS };
        while !self.deployer().lease_hardware(request.clone()).await?.get_ref().granted {
            sleep(POLL_INTERVAL).await;
        }
        let renew = async {
            loop {
                sleep(RENEW_EVERY).await;
                // If the lease is lost, the timed work notices the contention for itself.
                _ = self.deployer().lease_hardware(request.clone()).await;
            }
        };
        let result = tokio::select! {
            result = work => result,
            never = renew => never,
        };
        _ = self.deployer().lease_hardware(LeaseHardwareRequest { seconds: 0, ..request }).await;
        result
    }

    /// Returns the deployment once nothing is being timed on its machines.
    pub async fn unleased(&self, id: &str) -> Result<Deployment, Status> {
        loop {
            match self.get(id).await? {
                Deployment { hardware_leased: true, .. } => sleep(POLL_INTERVAL).await,
                deployment => return Ok(deployment),
            }
        }
    }
}
