//! Writes people's votes to the database by group commit. A vote is acknowledged only once it is on disk. Votes that
//! arrive during one commit share the next, so throughput does not depend on how long a commit takes.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use gauntlet_proto::v1::{Battle, CastVoteRequest, Outcome, Voter};
use gauntlet_requests::{in_range, max_bytes};
use sea_orm::DbErr;
use tokio::sync::{mpsc, oneshot};
use tonic::Status;

use crate::store::{Log, Store, unavailable};
use crate::voters::identity;

const MAX_ID_BYTES: usize = 64;
const MAX_FEEDBACK_BYTES: usize = 4096;
const MAX_VOTES_IN_A_COMMIT: usize = 256;
pub const TIME_TO_VOTE: Duration = Duration::from_secs(24 * 3600);

struct Ballot {
    vote: CastVoteRequest,
    voter: Option<Voter>,
    /// Gets the decided battle, or `None` if there is no such battle.
    answer: oneshot::Sender<Result<Option<Battle>, Status>>,
}

pub struct BallotBox(mpsc::Sender<Ballot>);

impl BallotBox {
    /// Starts the writer's task, which ends when the ballot box is dropped.
    pub fn open(store: Store) -> Self {
        let (sender, mut waiting) = mpsc::channel::<Ballot>(MAX_VOTES_IN_A_COMMIT);
        tokio::spawn(async move {
            let mut ballots = Vec::new();
            while waiting.recv_many(&mut ballots, MAX_VOTES_IN_A_COMMIT).await > 0 {
                let ended = record(&store, &ballots).await.map_err(unavailable);
                for Ballot { vote, answer, .. } in ballots.drain(..) {
                    _ = answer
                        .send(ended.as_ref().map(|ended| ended.get(&vote.battle_id).cloned()).map_err(Status::clone));
                }
            }
        });
        Self(sender)
    }

    pub async fn cast(&self, vote: CastVoteRequest, voter: Option<Voter>) -> Result<Battle, Status> {
        let outcome = vote.outcome();
        if matches!(outcome, Outcome::Unspecified | Outcome::Void) {
            return Err(Status::invalid_argument("outcome: must be left, right, tie or both bad"));
        }
        in_range("battle_id: length in bytes", vote.battle_id.len(), 1..=MAX_ID_BYTES)?;
        max_bytes("feedback", vote.feedback.len(), MAX_FEEDBACK_BYTES)?;
        let (answer, answered) = oneshot::channel();
        _ = self.0.send(Ballot { vote, voter, answer }).await;
        match answered.await.map_err(|_| Status::unavailable("the platform is shutting down"))?? {
            Some(battle) if battle.outcome() == outcome => Ok(battle),
            Some(battle) => Err(Status::already_exists(format!("the battle already has a vote: {}", battle.outcome()))),
            None => Err(Status::not_found("battle_id: no battle of the last day has this id")),
        }
    }
}

/// Stores the votes, and returns the decided battles by id. They are read back from the store because only a battle's
/// first vote counts, and that may have come long before.
async fn record(store: &Store, ballots: &[Ballot]) -> Result<HashMap<String, Battle>, DbErr> {
    let ids = || ballots.iter().map(|ballot| ballot.vote.battle_id.as_str()).collect();
    let by_id = |battles: Vec<Battle>| -> HashMap<_, _> { battles.into_iter().map(|it| (it.id.clone(), it)).collect() };
    let (mut open, now) = (by_id(store.get(Log::HumanBattles, ids()).await?), SystemTime::now());
    let is_recent = |battle: &Battle| {
        battle.time.and_then(|time| SystemTime::try_from(time).ok()).is_some_and(|began| now < began + TIME_TO_VOTE)
    };
    let decide = |Ballot { vote, voter, .. }: &Ballot| {
        let battle = open.remove(&vote.battle_id).filter(is_recent)?;
        let voter = identity::of_vote(battle.voter.clone(), voter.clone());
        let (outcome, feedback, time) = (vote.outcome, vote.feedback.trim().into(), Some(now.into()));
        Some(identity::attribute(Battle { outcome, feedback, time, ..battle }, voter))
    };
    store.add(Log::HumanVotes, &ballots.iter().filter_map(decide).collect::<Vec<_>>()).await?;
    Ok(by_id(store.get(Log::HumanVotes, ids()).await?))
}
