//! Submissions, validation, the pipeline with its timeline, and a submission's life after it.

mod admission;
mod answers;
mod collect;
mod config;
mod error;
mod grpc;
mod lifecycle;
mod pipeline;
mod preview;
mod profiling;
mod promotion;
mod reaper;
mod repair;
mod reply_slots;
mod safety;
mod scorer;
mod siblings;
pub mod spec;
mod stable_name;
mod stages;
mod store;
mod submission_names;
mod template_trial;
mod timeline;
pub mod validate;
mod versions;
mod worker;

use std::sync::Arc;

use gauntlet_bus::Bus;
use gauntlet_db::Location;
use gauntlet_proto::v1::Submission;
use gauntlet_proto::v1::intake_service_server::IntakeServiceServer;
use gauntlet_spine::Server;
use gauntlet_spine::client::Channel;
pub use gauntlet_workflow::StageError;
use gauntlet_workflow::{Machine, reconciler};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

pub use config::{Args, Config};
pub use template_trial::run_if_child;

pub struct Upstreams {
    pub quantizer: Channel,
    pub deployer: Channel,
    pub stress: Channel,
    pub bus: Bus,
    pub machine: Machine,
}

/// Reads a submission's record with no service running.
pub async fn stored_submission(database: &Location, id: &str) -> anyhow::Result<Submission> {
    Ok(store::Store::open(database, &Bus::default()).await?.find(id).await?)
}

pub async fn serve(
    database: Location,
    upstreams: Upstreams,
    config: Config,
    listener: TcpListener,
    shutdown: CancellationToken,
) -> anyhow::Result<()> {
    let store = store::Store::open(&database, &upstreams.bus).await?;
    let pipeline = Arc::new(pipeline::Pipeline::new(store, stages::Stages::new(&upstreams), config, upstreams.machine));
    pipeline.reopen_stale_safety_scores().await?;
    let intake = grpc::Intake { pipeline: pipeline.clone(), previews: Default::default(), shutdown: shutdown.clone() };
    let server = Server::new("intake").grpc(IntakeServiceServer::new(intake));
    let upkeep = shutdown.run_until_cancelled(async { tokio::join!(reaper::run(&pipeline), repair::run(&pipeline)) });
    tokio::join!(server.serve(listener, shutdown.clone()), reconciler::run(pipeline.clone(), &shutdown), upkeep).0
}
