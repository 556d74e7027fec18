//! Measures servers under load: as the pipeline's check and profile, as an RPC, and for `gauntlet stress`.
//!
//! A [`Run`] takes a plan through its levels. For each, `load` sends what `workload` makes to a `target`, and adds
//! up what comes back.

mod check;
pub mod compare;
mod conclusions;
mod contention;
mod engine_process;
mod grpc;
mod launch;
mod load;
mod machine;
mod plan;
mod probe;
mod profile;
mod race;
mod recheck;
mod run;
mod target;
mod workload;
mod workload_file;

use std::sync::Arc;
use std::time::Duration;

use gauntlet_proto::v1::race_service_server::RaceServiceServer;
use gauntlet_proto::v1::stress_service_server::StressServiceServer;
use gauntlet_spine::Server;
use gauntlet_spine::client::Channel;
use gauntlet_spine::replicas::{Replicas, START_TIMEOUT};
pub use launch::start_and_probe;
pub use race::Racer;
pub use run::{Run, Watcher};
pub use target::Address;
use tokio::sync::Semaphore;
use tonic::Status;
pub use workload_file::WorkloadFile;

const REPORT_FORMAT: u32 = 1;
/// More concurrent runs than this would mostly measure each other's load.
const MAX_RUNS: usize = 4;

#[derive(Clone, clap::Args)]
#[group(id = "stress")]
pub struct Config {
    /// How long each request of the stress check and the latency profile may take
    #[arg(long, env = "GAUNTLET_REQUEST_DEADLINE", default_value = "120", value_name = "SECONDS", value_parser = clap::value_parser!(u32).range(1..=86_400))]
    pub request_deadline: u32,
    /// How long a latency profile or a race waits for the machine to be quiet. With 0, other work voids no race
    #[arg(long, env = "GAUNTLET_QUIET_WAIT", default_value = "30", value_name = "SECONDS")]
    pub quiet_wait: u32,
    /// Servers that callers of RunStress may put under load, besides the platform's own deployments
    #[arg(long, env = "GAUNTLET_STRESS_HOSTS", value_delimiter = ',', value_name = "HOST:PORT")]
    pub stress_hosts: Vec<String>,
}

/// Builds the server. With a `racer` it also races engines, and the program must then call
/// [`gauntlet_sandbox::run_if_warden`] first.
pub fn server(config: &Config, deployer: &Channel, racer: Option<Racer>) -> Server {
    let runs = Arc::new(Semaphore::new(MAX_RUNS));
    let stress = Stress { replicas: Replicas::new(deployer.deployer()), config: config.clone(), runs };
    let races = racer.map(|racer| race::Races::new(racer, Duration::from_secs(config.quiet_wait.into())));
    races
        .into_iter()
        .map(RaceServiceServer::new)
        .fold(Server::new("stress").grpc(StressServiceServer::new(stress)), Server::grpc)
}

#[derive(Clone)]
struct Stress {
    replicas: Replicas,
    config: Config,
    runs: Arc<Semaphore>,
}

impl Stress {
    async fn target(&self, deployment_id: &str) -> Result<Arc<dyn target::Target>, Status> {
        Ok(Arc::new(target::Grpc::new(&self.replicas.ready(deployment_id, START_TIMEOUT).await?, "")))
    }

    fn deadline(&self) -> Duration {
        Duration::from_secs(self.config.request_deadline.into())
    }
}

#[cfg(test)]
mod tests;
