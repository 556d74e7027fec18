//! Desired deployments in, running replicas out.
//!
//! Any number of copies may share a database. Each holds some of the deployments under its [`ProcessLease`], has a
//! [`backend`] run their replicas, and writes down what it sees of them, so that any copy can answer for any.

mod backend;
mod endpoints;
mod fleet;
mod gpu;
mod grpc;
mod host;
#[cfg(feature = "kubernetes")]
pub mod kubernetes;
mod pool;
mod processes;
mod scaler;
mod store;
mod supervisor;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use gauntlet_proto::v1::deployer_service_server::DeployerServiceServer;
use gauntlet_spine::Server;
use gauntlet_workflow::lease::heartbeat::ProcessLease;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::backend::Backend;
pub use crate::gpu::Gpu;

/// The settings that the deployer's own binary shares with `gauntlet up`.
#[derive(Clone, clap::Args)]
#[group(id = "deployer")]
pub struct Args {
    /// Where replicas run: auto, cpu, cuda for all the GPUs, or cuda:N for only GPU number N
    #[arg(long, env = "GAUNTLET_DEVICE", default_value = "auto")]
    device: String,
    /// The servers that endpoint submissions and scorers may call. Their keys are files in <data>/secrets/<HOST[:PORT]>/
    #[arg(long, env = "GAUNTLET_ENDPOINT_HOSTS", value_delimiter = ',', value_name = "HOST[:PORT]", value_parser = host)]
    endpoint_hosts: Vec<String>,
    /// How long a replica that is to end may go on with its open requests
    #[arg(long, env = "GAUNTLET_DRAIN_SECONDS", default_value = "120", value_name = "SECONDS")]
    drain_seconds: u32,
    /// The most memory that the adapters on one replica may take. A further one gets a replica of its own
    #[arg(long, env = "GAUNTLET_ADAPTER_MEMORY_MIB", default_value = "4096", value_name = "MIB")]
    adapter_memory_mib: u32,
    #[command(flatten)]
    vllm: gauntlet_requests::engine::VllmArgs,
    #[command(flatten)]
    scaling: scaler::ScalingArgs,
}

impl Args {
    /// Asks `replica_program` for the GPUs that `--device` allows.
    pub async fn gpus(&self, replica_program: impl AsRef<std::ffi::OsStr>) -> anyhow::Result<Vec<Gpu>> {
        gpu::list(replica_program.as_ref(), &self.device).await
    }
}

fn host(text: &str) -> Result<String, &'static str> {
    if text.contains('/') {
        Err("expected a host such as api.example.com or 127.0.0.1:8000, not a URL")
    } else {
        Ok(text.into())
    }
}

pub struct Config {
    pub args: Args,
    pub database: gauntlet_db::Location,
    pub bus: gauntlet_bus::Bus,
    pub artifacts: gauntlet_artifacts::Store,
    /// If this is empty, replicas run on the CPU.
    pub gpus: Vec<Gpu>,
    pub data: PathBuf,
    /// The program that serves a replica, and its first arguments.
    pub replica_command: Vec<std::ffi::OsString>,
}

/// Serves the API, and runs replicas as child processes.
pub async fn serve(config: Config, listener: TcpListener, shutdown: CancellationToken) -> anyhow::Result<()> {
    serve_on(Arc::new(processes::Launcher::new(&config)?), config, listener, shutdown).await
}

async fn serve_on(
    backend: Arc<dyn Backend>,
    config: Config,
    listener: TcpListener,
    shutdown: CancellationToken,
) -> anyhow::Result<()> {
    let (store, changed) = (store::Store::open(&config.database).await?, config.bus.signal("deployments"));
    let leases = config.data.join("leases");
    let lease = ProcessLease::begin(&leases).with_context(|| leases.display().to_string())?;
    let deployer = grpc::Deployer { store: store.clone(), changed: changed.clone(), backend: backend.clone() };
    let (Args { scaling, drain_seconds, .. }, lease_id) = (config.args, lease.id.clone());
    let supervisor = supervisor::Supervisor { store, backend, lease: lease_id, scaling, drain_seconds };
    let fleet = fleet::Fleet::join(supervisor, changed, &lease.predecessor).await?;
    let server = Server::new("deployer").grpc(DeployerServiceServer::new(deployer));
    tokio::join!(server.serve(listener, shutdown.clone()), fleet.run(&shutdown)).0
}
