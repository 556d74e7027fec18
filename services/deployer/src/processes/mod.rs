//! The back end whose replicas are child processes.

mod files;
mod memory;
mod placement;
mod replica;
mod slot;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use gauntlet_proto::v1::DeploymentSpec;
use gauntlet_spine::hardware::this_machine;
use tokio::sync::watch;
use tonic::Status;

use self::placement::Gpus;
pub use self::replica::Launcher;
use self::slot::{Slot, Slots};
use crate::backend::{Backend, Observed};
use crate::store::Desired;

#[tonic::async_trait]
impl Backend for Launcher {
    fn replicas_live_on(&self) -> bool {
        false
    }

    fn check(&self, spec: &DeploymentSpec) -> Result<(), Status> {
        if spec.is_job() {
            return Err(Status::unimplemented("spec: a job needs a deployer with --kubernetes"));
        }
        let (wanted, found) = (spec.gpu_count() as usize, self.gpus.as_ref().map_or(0, Gpus::count));
        if wanted > found.max(1) {
            return Err(Status::failed_precondition(format!(
                "gpus: it needs {wanted}, and the deployer's machine has {found}"
            )));
        }
        let key_file = spec.endpoint.as_ref().map(|endpoint| self.endpoints.key_file(endpoint));
        key_file.transpose().map(drop).map_err(|error| Status::failed_precondition(error.0))
    }

    async fn keep_running(&self, desired: &Desired, mut wanted: watch::Receiver<u32>, report: watch::Sender<Observed>) {
        let (slots, mut seen) = watch::channel(Slots::default());
        let mut fillers = FuturesUnordered::new();
        // An endpoint's work is done elsewhere.
        let machines = Vec::from_iter(desired.spec.endpoint.is_none().then(|| this_machine().to_owned()));
        loop {
            let replicas = *wanted.borrow_and_update() as usize;
            while fillers.len() < replicas {
                fillers.push(self.fill(Slot::next(desired, &slots, wanted.clone())));
            }
            report.send_replace(Observed { machines: machines.clone(), ..seen.borrow_and_update().observed(replicas) });
            let goes_on = tokio::select! {
                changed = wanted.changed() => changed.is_ok(),
                _ = seen.changed() => true,
                Some(()) = fillers.next() => false,
            };
            if !goes_on {
                break;
            }
        }
        while fillers.next().await.is_some() {}
    }

    async fn remove(&self, desired: &Desired) -> anyhow::Result<()> {
        self.leave(&desired.id);
        Ok(())
    }

    fn fetches_into(&self) -> Option<&gauntlet_artifacts::Store> {
        Some(&self.artifacts)
    }

    fn join(&self, pool: &str, member: &str) {
        if let Err(error) = files::link_log(&self.folder, pool, member) {
            tracing::warn!(deployment = member, %error, "cannot link its pool's log");
        }
    }

    fn leave(&self, deployment: &str) {
        // Files that cannot be deleted must not keep the deployment from ending.
        if let Err(error) = files::clear(&self.folder, deployment) {
            tracing::warn!(deployment, %error, "cannot delete its replicas' files");
        }
    }
}
