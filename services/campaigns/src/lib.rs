//! The engine track. A campaign takes patches to an engine as entries, gates and builds each, and races them in rounds.
//!
//! Campaigns, entries and rounds each have a timeline, and a reconciler that drives it.

mod campaigns;
mod config;
mod entries;
mod error;
mod gates;
mod grpc;
mod images;
mod rounds;
mod spec;
mod store;
mod track;
mod worker;

use std::sync::Arc;

pub use config::{Args, Config, Upstreams};
use gauntlet_proto::v1::campaign_service_server::CampaignServiceServer;
use gauntlet_spine::Server;
use gauntlet_workflow::reconciler;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

pub async fn serve(
    config: Config,
    upstreams: Upstreams,
    listener: TcpListener,
    shutdown: CancellationToken,
) -> anyhow::Result<()> {
    let database = store::open(&config.database).await?;
    let track = Arc::new(track::Track::new(&database, config, upstreams));
    let server = Server::new("campaigns").grpc(CampaignServiceServer::from_arc(track.clone()));
    let (served, ..) = tokio::join!(
        server.serve(listener, shutdown.clone()),
        reconciler::run::<store::Campaigns>(track.clone(), &shutdown),
        reconciler::run::<store::Entries>(track.clone(), &shutdown),
        reconciler::run::<store::Rounds>(track.clone(), &shutdown),
        shutdown.run_until_cancelled(track.start_rounds_when_due()),
        shutdown.run_until_cancelled(track.keep_collecting_images()),
    );
    served
}
