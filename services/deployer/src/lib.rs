//! Desired deployments in, running replicas out.
//!
//! The database holds only what is desired. Replicas are children that end with this process, so what is
//! running is known from memory, and after any crash the [`fleet`] starts from nothing and converges.

mod endpoints;
mod fleet;
mod grpc;
mod placement;
mod replica;
mod store;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use gauntlet_cuda::Gpu;
use gauntlet_proto::v1::deployer_service_server::DeployerServiceServer;
use gauntlet_spine::Server;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

/// The settings that the deployer's own binary shares with `gauntlet up`.
#[derive(Clone, clap::Args)]
#[group(id = "deployer")]
pub struct Args {
    /// Where replicas run: auto, cpu, cuda for all the GPUs, or cuda:N for only GPU number N
    #[arg(long, env = "GAUNTLET_DEVICE", default_value = "auto")]
    pub device: gauntlet_cuda::DeviceChoice,
    /// The servers that endpoint submissions and scorers may call. Their keys are files in <data>/secrets/<HOST[:PORT]>/
    #[arg(long, env = "GAUNTLET_ENDPOINT_HOSTS", value_delimiter = ',', value_name = "HOST[:PORT]", value_parser = host)]
    endpoint_hosts: Vec<String>,
}

impl Args {
    pub fn gpus(&self) -> anyhow::Result<Vec<Gpu>> {
        self.device.gpus().context("--device")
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
    /// With none, replicas run on the CPU.
    pub gpus: Vec<Gpu>,
    pub data: PathBuf,
    /// The program that serves a replica, and its first arguments.
    pub replica_command: Vec<std::ffi::OsString>,
}

pub async fn serve(config: Config, listener: TcpListener, shutdown: CancellationToken) -> anyhow::Result<()> {
    let store = store::Store::open(&config.database).await?;
    let endpoints = endpoints::Endpoints::new(&config)?;
    let fleet = Arc::new(fleet::Fleet::new(store, replica::Launcher::new(config, endpoints.clone())?));
    let server = Server::new("deployer").grpc(DeployerServiceServer::new(grpc::Deployer(fleet.clone(), endpoints)));
    tokio::join!(server.serve(listener, shutdown.clone()), fleet.run(&shutdown)).0
}
