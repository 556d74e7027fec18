//! Blind battles between live submissions, their ratings, the retirement of the losers, and what is learnt from
//! people.

mod arena;
mod ballot_box;
mod campaigns;
mod challengers;
mod description;
mod excerpt;
mod fits;
mod grpc;
mod head_to_head;
mod human_battles;
mod judge;
mod judging;
mod leaderboard;
mod ledger;
mod listing;
mod matchmaking;
mod opinions;
mod reliability;
mod replay;
mod retirement;
mod roster;
mod rules;
mod schedule;
mod screening;
mod signals;
mod store;
mod training;
mod upkeep;
mod verdict;
mod voters;

use std::collections::HashMap;
use std::sync::Arc;

use futures::future::OptionFuture;
use gauntlet_db::Location;
use gauntlet_proto::HUMAN_BOARD;
use gauntlet_proto::v1::ranking_service_server::RankingServiceServer;
use gauntlet_proto::v1::signal_service_server::SignalServiceServer;
use gauntlet_proto::v1::standings_service_server::StandingsServiceServer;
use gauntlet_proto::v1::training_service_server::TrainingServiceServer;
use gauntlet_proto::v1::voter_service_server::VoterServiceServer;
use gauntlet_proto::v1::{ListSubmissionsRequest, Submission};
use gauntlet_spine::Server;
use gauntlet_spine::client::{Campaigns, Channel, Intake};
use gauntlet_spine::replicas::Replicas;
use gauntlet_workflow::reconciler;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use self::rules::RetireBy;
pub use self::rules::{Args, Rules};

pub struct Upstreams {
    pub intake: Channel,
    pub quantizer: Channel,
    pub deployer: Channel,
    /// `None` on a platform with no engine track.
    pub campaigns: Option<Channel>,
    pub bus: gauntlet_bus::Bus,
}

/// The state and clients that all parts of the service share.
struct Shared {
    store: store::Store,
    ledger: Arc<ledger::Ledger>,
    roster: Arc<roster::Roster>,
    fits: fits::FitCache,
    opinions: watch::Sender<Arc<opinions::Opinions>>,
    screen: screening::Screen,
    intake: Intake,
    campaigns: Option<Campaigns>,
    replicas: Replicas,
}

impl Shared {
    /// Brings the ledger and the roster up to date with everything that was stored before the call.
    async fn catch_up(&self) -> Result<(), tonic::Status> {
        let (ledger, roster) = tokio::join!(self.ledger.catch_up(), self.roster.catch_up());
        ledger.and(roster)
    }

    /// Fetches the brief form of each submission from intake. Unknown ids are left out.
    async fn submissions(&self, ids: Vec<String>) -> Result<HashMap<String, Box<Submission>>, tonic::Status> {
        let request = ListSubmissionsRequest { page_size: ids.len() as u32, ids, brief: true, ..Default::default() };
        let found = self.intake.clone().list_submissions(request).await?.into_inner().submissions;
        Ok(found.into_iter().map(|it| (it.id.clone(), Box::new(it))).collect())
    }
}

pub async fn serve(
    database: Location,
    rules: Rules,
    upstreams: Upstreams,
    listener: TcpListener,
    shutdown: CancellationToken,
) -> anyhow::Result<()> {
    let (store, replicas) = (store::Store::open(&database).await?, Replicas::new(upstreams.deployer.deployer()));
    let judge =
        Arc::new(judge::Judge::new(rules.judge, &store, upstreams.quantizer.quantizer(), replicas.clone()).await?);
    let ledger = Arc::new(ledger::Ledger::new(store.clone(), &rules.conversations));
    let (intake, roster) = (upstreams.intake.intake(), Arc::new(roster::Roster::new(upstreams.intake.intake())));
    let opinions = watch::Sender::default();
    let fits = fits::FitCache::new(store.clone(), ledger.clone(), roster.clone(), opinions.subscribe());
    let screen = screening::Screen {
        safety_floor: rules.safety_floor,
        judge: (!rules.shows_worse_entries).then(|| judge.name.clone()),
    };
    let campaigns = upstreams.campaigns.as_ref().map(Channel::campaigns);
    let shared =
        Arc::new(Shared { store: store.clone(), ledger, roster, fits, opinions, screen, intake, campaigns, replicas });
    let schedule = schedule::Schedule {
        conversations: rules.conversations.len(),
        battles: rules.battles as usize,
        margin: rules.equal_margin,
        // Retiring an entry takes more evidence than ranking it.
        stops_early: rules.retire_by != RetireBy::Judge,
        scores_replies: judge.scores_replies(),
    };
    let arena = Arc::new(arena::Arena::new(shared.clone(), judge, schedule, rules.conversations.into()));
    let ranking = grpc::Ranking {
        shared: shared.clone(),
        arena: arena.clone(),
        human_battles: human_battles::HumanBattles::new(shared.clone(), rules.reply_deadline),
        ballot_box: ballot_box::BallotBox::open(store.clone()),
    };

    let retiring = async {
        match rules.retire_by {
            RetireBy::Human => retirement::run(&shared, HUMAN_BOARD, rules.policy).await,
            RetireBy::Judge => retirement::run(&shared, &arena.judge.name, rules.policy).await,
            RetireBy::None => {}
        }
    };
    let (fitting, clearing) =
        (upkeep::keep_fitted(&shared, &arena.judge.name), upkeep::clear_lapsed_battles(&shared.store));
    // Intake raises this signal, but it gets here only through Redis. Without Redis, the arena polls.
    let changed = upstreams.bus.signal("submissions");
    let judging = arena.run(changed.listen());
    let trainings = Arc::new(store.records(&upstreams.bus));
    let stages = training::Stages {
        records: trainings.clone(),
        shared: shared.clone(),
        judge: arena.judge.clone(),
        quantizer: upstreams.quantizer,
    };
    let [has_people, follows_people] = [rules.serves_people, rules.serves_people && rules.judge_duty > 0.0];
    let training = OptionFuture::from(has_people.then(|| reconciler::run(Arc::new(stages), &shutdown)));
    let reviewing = OptionFuture::from(has_people.then(|| challengers::run(&shared, &arena)));
    let following =
        OptionFuture::from(follows_people.then(|| judge::following::run(&arena.judge, &store, rules.judge_duty)));
    let reconciling = shutdown
        .run_until_cancelled(async { tokio::join!(judging, retiring, fitting, clearing, reviewing, following) });
    let server = Server::new("ranking").grpc(RankingServiceServer::new(ranking));
    let server = server.grpc(StandingsServiceServer::new(campaigns::Standings(shared.campaigns.clone())));
    let server = server.grpc(VoterServiceServer::new(voters::Service(shared.clone())));
    let server = server.grpc(SignalServiceServer::new(signals::Service(shared.clone())));
    let server = server.grpc(TrainingServiceServer::new(training::Service(trainings)));
    tokio::join!(server.serve(listener, shutdown.clone()), reconciling, training).0
}
