//! Submissions, validation, the pipeline with its timeline, and a submission's life after it.

mod admission;
mod collect;
mod config;
mod error;
mod grpc;
mod lifecycle;
mod pipeline;
mod reaper;
mod safety;
pub mod spec;
mod stages;
mod store;
mod timeline;
mod trial;
pub mod validate;

use std::sync::Arc;

use gauntlet_bus::Bus;
use gauntlet_db::Location;
use gauntlet_proto::v1::intake_service_server::IntakeServiceServer;
use gauntlet_spine::Server;
use gauntlet_spine::client::Channel;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

pub use config::{Args, Config};
pub use error::StageError;
pub use trial::run_if_child;

pub struct Upstreams {
    pub quantizer: Channel,
    pub deployer: Channel,
    pub stress: Channel,
    pub bus: Bus,
}

pub async fn serve(
    database: Location,
    upstreams: Upstreams,
    config: Config,
    listener: TcpListener,
    shutdown: CancellationToken,
) -> anyhow::Result<()> {
    let store = store::Store::open(&database, &upstreams.bus).await?;
    let pipeline = Arc::new(pipeline::Pipeline::new(store, stages::Stages::new(&upstreams), config));
    let intake = grpc::Intake { pipeline: pipeline.clone(), shutdown: shutdown.clone() };
    let server = Server::new("intake").grpc(IntakeServiceServer::new(intake));
    tokio::join!(server.serve(listener, shutdown.clone()), pipeline.run(&shutdown)).0
}
