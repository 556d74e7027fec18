//! Submissions, validation, and the pipeline with its timeline.

mod collect;
mod error;
mod grpc;
mod pipeline;
pub mod spec;
mod stages;
mod store;
mod timeline;
mod trial;
pub mod validate;

use std::path::PathBuf;
use std::sync::Arc;

use gauntlet_proto::v1::intake_service_server::IntakeServiceServer;
use gauntlet_spine::Server;
use gauntlet_spine::client::Channel;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

pub use error::StageError;
pub use trial::run_if_child;

/// With the back-off between them, about five minutes.
pub const DEFAULT_MAX_FAULTS: u32 = 12;

pub struct Upstreams {
    pub quantizer: Channel,
    pub deployer: Channel,
    pub stress: Channel,
}

/// `max_faults` is how often the platform may fail one stage before the submission is given up.
pub async fn serve(
    data: PathBuf,
    upstreams: Upstreams,
    max_faults: u32,
    listener: TcpListener,
    shutdown: CancellationToken,
) -> anyhow::Result<()> {
    let store = store::Store::open(&data).await?;
    let pipeline = Arc::new(pipeline::Pipeline::new(store, stages::Stages::new(&upstreams), max_faults));
    let intake = grpc::Intake { pipeline: pipeline.clone(), shutdown: shutdown.clone() };
    let server = Server::new("intake").grpc(IntakeServiceServer::new(intake));
    tokio::join!(server.serve(listener, shutdown.clone()), pipeline.run(&shutdown)).0
}
