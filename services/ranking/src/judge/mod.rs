//! The judge stands in for people. It is shown the conversation and the replies, and nothing of who wrote them.

mod chat;
pub mod check;
mod reward;

use gauntlet_proto::v1::{ChatRequest, Endpoint};
use gauntlet_spine::client::Quantizer;
use gauntlet_spine::replicas::Replicas;
use gauntlet_stats::Winner;
use tonic::Status;

use self::chat::ChatJudge;
pub use self::chat::DEFAULT_RUBRIC;
use self::reward::RewardJudge;

pub struct JudgeSpec {
    pub model: String,
    /// With these the model is a chat model, and otherwise a reward model.
    pub chat: Option<(Endpoint, String)>,
}

pub struct Verdict {
    /// Absent if its answer could not be read.
    pub winner: Option<Winner>,
    pub scores: [Option<f64>; 2],
}

enum Kind {
    Reward(RewardJudge),
    Chat(ChatJudge),
}

pub struct Judge {
    /// Names its board and its check. Another rubric makes another judge.
    pub name: String,
    kind: Kind,
}

impl Judge {
    pub fn new(JudgeSpec { model, chat }: JudgeSpec, quantizer: Quantizer, replicas: Replicas) -> Self {
        match chat {
            None => Self { name: model.clone(), kind: Kind::Reward(RewardJudge::new(model, quantizer, replicas)) },
            Some((endpoint, rubric)) => Self {
                name: format!("{model} with rubric {:.8}", blake3::hash(rubric.as_bytes()).to_hex().as_str()),
                kind: Kind::Chat(ChatJudge::new(model, endpoint, rubric, replicas)),
            },
        }
    }

    pub async fn ready(&self) -> Result<(), Status> {
        let replica = match &self.kind {
            Kind::Reward(judge) => judge.ready().await,
            Kind::Chat(judge) => judge.ready().await,
        };
        replica.map(drop).map_err(|status| self.blame(&status))
    }

    pub async fn decide(&self, chat: &ChatRequest, replies: [&str; 2]) -> Result<Verdict, Status> {
        let verdict = match &self.kind {
            Kind::Reward(judge) => judge.score(chat, replies).await.map(|[left, right]| Verdict {
                winner: left.partial_cmp(&right).map(Winner::from),
                scores: [Some(left), Some(right)],
            }),
            Kind::Chat(judge) => judge.decide(chat, replies).await.map(|winner| Verdict { winner, scores: [None; 2] }),
        };
        verdict.map_err(|status| self.blame(&status))
    }

    fn blame(&self, status: &Status) -> Status {
        Status::new(status.code(), format!("the judge {}: {}", self.name, status.message()))
    }
}
