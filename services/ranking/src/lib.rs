//! Blind battles between live submissions, their ratings, and the retirement of the losers.

mod arena;
mod ballot_box;
mod board;
mod disclosure;
mod grpc;
mod judge;
mod ledger;
mod people;
mod retirement;
mod rules;
mod schedule;
mod stage;
mod store;

use std::sync::Arc;

use gauntlet_db::Location;
use gauntlet_proto::HUMAN_BOARD;
use gauntlet_proto::v1::ranking_service_server::RankingServiceServer;
use gauntlet_spine::Server;
use gauntlet_spine::client::{Channel, Intake};
use gauntlet_spine::replicas::Replicas;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use self::rules::RetireBy;
pub use self::rules::{Args, Rules};

pub struct Upstreams {
    pub intake: Channel,
    pub quantizer: Channel,
    pub deployer: Channel,
    pub bus: gauntlet_bus::Bus,
}

/// What every part of the service works with.
struct Shared {
    store: store::Store,
    ledger: ledger::Ledger,
    intake: Intake,
    replicas: Replicas,
}

pub async fn serve(
    database: Location,
    rules: Rules,
    upstreams: Upstreams,
    listener: TcpListener,
    shutdown: CancellationToken,
) -> anyhow::Result<()> {
    let (store, replicas) = (store::Store::open(&database).await?, Replicas::new(upstreams.deployer.deployer()));
    let judge = judge::Judge::new(rules.judge, upstreams.quantizer.quantizer(), replicas.clone());
    let ledger = ledger::Ledger::new(store.clone());
    let shared = Arc::new(Shared { store: store.clone(), ledger, intake: upstreams.intake.intake(), replicas });
    let arena = Arc::new(arena::Arena::new(shared.clone(), judge, rules.battles, rules.conversations));
    let ranking = grpc::Ranking {
        shared: shared.clone(),
        arena: arena.clone(),
        people: people::People::new(shared.clone(), rules.reply_deadline, rules.safety_floor),
        ballot_box: ballot_box::BallotBox::open(store),
    };

    let retiring = async {
        match rules.retire_by {
            RetireBy::Human => retirement::run(&shared, HUMAN_BOARD, rules.policy).await,
            RetireBy::Judge => retirement::run(&shared, &arena.judge.name, rules.policy).await,
            RetireBy::None => {}
        }
    };
    let reconciling = shutdown.run_until_cancelled(futures::future::join(arena.run(), retiring));
    let server = Server::new("ranking").grpc(RankingServiceServer::new(ranking));
    tokio::join!(server.serve(listener, shutdown.clone()), reconciling).0
}
