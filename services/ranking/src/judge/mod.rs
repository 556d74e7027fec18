//! The judge stands in for people. It is shown the conversation and the replies, and nothing of who wrote them.

mod chat;
pub mod check;
pub mod following;
mod reward;

use gauntlet_hub::Source;
use gauntlet_proto::json;
use gauntlet_proto::v1::{ChatRequest, Endpoint, JudgeCheck};
use gauntlet_spine::client::Quantizer;
use gauntlet_spine::replicas::Replicas;
use gauntlet_stats::Winner;
use sea_orm::DbErr;
use tonic::Status;

use self::chat::ChatJudge;
pub use self::chat::DEFAULT_RUBRIC;
use self::reward::RewardJudge;
use crate::store::Store;

pub struct JudgeSpec {
    pub model: String,
    /// The endpoint and rubric of a chat judge. Without them, `model` is a reward model.
    pub chat: Option<(Endpoint, String)>,
}

#[derive(Default)]
pub struct Ruling {
    /// Absent if the judge's answer could not be read.
    pub winner: Option<Winner>,
    /// Whether it is a tie only because the judge picked the same position in both orders.
    pub is_position_biased: bool,
}

impl Ruling {
    pub fn by_score(left: f64, right: f64) -> Self {
        Self { winner: left.partial_cmp(&right).map(Winner::from), is_position_biased: false }
    }
}

enum Kind {
    Reward(Box<RewardJudge>),
    Chat(Box<ChatJudge>),
}

pub struct Judge {
    /// The name of its board and its checks. A new rubric or a new training run gives a new name.
    pub name: String,
    model: String,
    /// The agreement that a trained judge reached on its held-out pairs.
    pub held_out: Option<JudgeCheck>,
    kind: Kind,
}

impl Judge {
    pub async fn new(spec: JudgeSpec, store: &Store, quantizer: Quantizer, replicas: Replicas) -> Result<Self, DbErr> {
        let JudgeSpec { model, chat } = spec;
        if let Some((endpoint, rubric)) = chat {
            let name = format!("{model} with rubric {:.8}", blake3::hash(rubric.as_bytes()).to_hex().as_str());
            let kind = Kind::Chat(Box::new(ChatJudge::new(model.clone(), endpoint, rubric, replicas)));
            return Ok(Self { name, model, held_out: None, kind });
        }
        // A model that cannot be read is reported when it is first needed, like any other.
        let source = Source::parse(&model).ok();
        let folder = source.as_ref().filter(|source| matches!(source, Source::Folder(_)));
        let revision = folder.and_then(|folder| folder.local_revision().ok()).unwrap_or_default();
        let name = match if revision.is_empty() { 1 } else { store.judge_version(&model, &revision).await? } {
            1 => model.clone(),
            version => format!("{model} (version {version})"),
        };
        let figures = source.and_then(|source| json::from_own_value(source.trained_head().ok()??.config.held_out).ok());
        let held_out = figures.map(|figures| JudgeCheck { judge: name.clone(), ..figures });
        let kind = Kind::Reward(Box::new(RewardJudge::new(model.clone(), revision, quantizer, replicas)));
        Ok(Self { name, model, held_out, kind })
    }

    /// Returns the model behind a judge's board. For an earlier judge, only the board's name is known.
    pub fn model_of<'a>(&'a self, board: &'a str) -> &'a str {
        if board == self.name { &self.model } else { board }
    }

    pub fn may_have_seen_votes(&self) -> bool {
        self.scores_replies() && !matches!(Source::parse(&self.model), Ok(Source::BuiltIn(_)))
    }

    /// Whether the judge scores each reply separately, as a reward model does.
    pub fn scores_replies(&self) -> bool {
        matches!(self.kind, Kind::Reward(_))
    }

    pub async fn score<const N: usize>(&self, chat: &ChatRequest, replies: [&str; N]) -> Result<[f64; N], Status> {
        let Kind::Reward(judge) = &self.kind else { return Err(Status::internal("a chat judge gives no scores")) };
        judge.score(chat, replies).await.map_err(|status| self.blame(&status))
    }

    pub async fn decide(&self, chat: &ChatRequest, replies: [&str; 2]) -> Result<Ruling, Status> {
        match &self.kind {
            Kind::Reward(_) => self.score(chat, replies).await.map(|[left, right]| Ruling::by_score(left, right)),
            Kind::Chat(judge) => judge.decide(chat, replies).await.map_err(|status| self.blame(&status)),
        }
    }

    fn blame(&self, status: &Status) -> Status {
        Status::new(status.code(), format!("the judge {}: {}", self.name, status.message()))
    }
}
