//! Blind battles between live submissions, and their ratings.

mod arena;
mod board;
mod grpc;
mod judge;
mod matchmaking;
mod store;

use std::path::PathBuf;
use std::sync::Arc;

use gauntlet_chat::{DEFAULT_REWARD_MODEL, Invalid, conversations};
use gauntlet_proto::v1::ChatRequest;
use gauntlet_proto::v1::ranking_service_server::RankingServiceServer;
use gauntlet_spine::Server;
use gauntlet_spine::client::Channel;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

#[derive(Clone, clap::Args)]
#[group(id = "ranking")]
pub struct Args {
    /// Battles for each live submission
    #[arg(long, env = "GAUNTLET_BATTLES", default_value = "30", value_name = "N", value_parser = clap::value_parser!(u32).range(0..=100_000))]
    pub battles: u32,
    /// Conversations to battle on, as JSON Lines of chat requests [default: 48 built-in ones]
    #[arg(long, env = "GAUNTLET_CONVERSATIONS", value_name = "FILE")]
    pub conversations: Option<PathBuf>,
    /// The reward model that judges battles [default: the reward model of `run`, else cross-encoder/ms-marco-MiniLM-L6-v2]
    #[arg(long, env = "GAUNTLET_JUDGE", value_name = "MODEL")]
    pub judge: Option<String>,
}

pub struct Rules {
    pub battles: u32,
    pub conversations: Vec<ChatRequest>,
    pub judge: String,
    /// For whoever starts the service.
    pub warnings: Vec<String>,
}

impl Args {
    pub fn rules(&self) -> Result<Rules, Invalid> {
        let set = self.conversations.as_deref().map(conversations::read).transpose()?;
        let mut warnings = Vec::from_iter(set.as_ref().and_then(conversations::Set::warning));
        let (battles, conversations) =
            (self.battles, set.map_or_else(conversations::built_in, |set| set.conversations));
        if conversations.len() < battles as usize {
            warnings.push(format!(
                "there are fewer conversations ({}) than battles ({battles}), so some repeat and the intervals are too narrow",
                conversations.len()
            ));
        }
        Ok(Rules {
            battles,
            conversations,
            judge: self.judge.clone().unwrap_or_else(|| DEFAULT_REWARD_MODEL.into()),
            warnings,
        })
    }
}

pub struct Upstreams {
    pub intake: Channel,
    pub quantizer: Channel,
    pub deployer: Channel,
}

pub async fn serve(
    data: PathBuf,
    rules: Rules,
    upstreams: Upstreams,
    listener: TcpListener,
    shutdown: CancellationToken,
) -> anyhow::Result<()> {
    let arena = Arc::new(arena::Arena::new(store::Store::open(&data).await?, rules, &upstreams));
    let server = Server::new("ranking").grpc(RankingServiceServer::new(grpc::Ranking(arena.clone())));
    tokio::join!(server.serve(listener, shutdown.clone()), shutdown.run_until_cancelled(arena.run())).0
}
