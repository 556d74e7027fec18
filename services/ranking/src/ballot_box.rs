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
    answer: oneshot::Sender<Result<Battle, Status>>,
}

pub struct BallotBox(mpsc::Sender<Ballot>);

impl BallotBox {
    /// Starts the writer's task, which ends when the ballot box is dropped.
    pub fn open(store: Store) -> Self {
        let (sender, mut waiting) = mpsc::channel::<Ballot>(MAX_VOTES_IN_A_COMMIT);
        tokio::spawn(async move {
            let mut ballots = Vec::new();
            while waiting.recv_many(&mut ballots, MAX_VOTES_IN_A_COMMIT).await > 0 {
                let answers = record(&store, &ballots).await;
                let answers = answers.unwrap_or_else(|error| vec![Err(unavailable(error)); ballots.len()]);
                ballots.drain(..).zip(answers).for_each(|(ballot, answer)| _ = ballot.answer.send(answer));
            }
        });
        Self(sender)
    }

    pub async fn cast(&self, vote: CastVoteRequest, voter: Option<Voter>) -> Result<Battle, Status> {
        if matches!(vote.outcome(), Outcome::Unspecified | Outcome::Void) {
            return Err(Status::invalid_argument("outcome: must be left, right, tie or both bad"));
        }
        in_range("battle_id: length in bytes", vote.battle_id.len(), 1..=MAX_ID_BYTES)?;
        max_bytes("feedback", vote.feedback.len(), MAX_FEEDBACK_BYTES)?;
        let (answer, answered) = oneshot::channel();
        _ = self.0.send(Ballot { vote, voter, answer }).await;
        answered.await.map_err(|_| Status::unavailable("the platform is shutting down"))?
    }
}

/// A repeated vote is no error, unless something that it says would be lost.
fn acknowledge(Ballot { vote, voter, .. }: &Ballot, decided: Option<&Battle>) -> Result<Battle, Status> {
    let battle = decided.ok_or_else(|| Status::not_found("battle_id: no battle of the last day has this id"))?;
    identity::of_vote(battle.voter.as_ref(), voter.as_ref())?;
    if battle.outcome != vote.outcome {
        Err(Status::already_exists(format!("the battle already has a vote: {}", battle.outcome())))
    } else if !battle.erased && !["", &battle.feedback].contains(&vote.feedback.trim()) {
        Err(Status::already_exists("feedback: the battle already has its vote, and feedback is kept only with that"))
    } else {
        Ok(battle.clone())
    }
}

/// Stores the votes, and returns an answer for each. The battles are read back from the store because only a battle's
/// first vote counts, and that may have come long before.
async fn record(store: &Store, ballots: &[Ballot]) -> Result<Vec<Result<Battle, Status>>, DbErr> {
    let ids = || ballots.iter().map(|ballot| ballot.vote.battle_id.as_str()).collect();
    let by_id = |battles: Vec<Battle>| -> HashMap<_, _> { battles.into_iter().map(|it| (it.id.clone(), it)).collect() };
    let (mut open, now) = (by_id(store.get(Log::HumanBattles, ids()).await?), SystemTime::now());
    let is_recent = |battle: &Battle| {
        battle.time.and_then(|time| SystemTime::try_from(time).ok()).is_some_and(|began| now < began + TIME_TO_VOTE)
    };
    let mut votes = Vec::new();
    let admit = |Ballot { vote, voter, .. }: &Ballot| {
        let shown_to = open.get(&vote.battle_id).and_then(|battle| battle.voter.as_ref());
        let voter = identity::of_vote(shown_to, voter.as_ref())?;
        if let Some(battle) = open.remove(&vote.battle_id).filter(is_recent) {
            let (outcome, feedback, time) = (vote.outcome, vote.feedback.trim().into(), Some(now.into()));
            votes.push(identity::attribute(Battle { outcome, feedback, time, ..battle }, voter));
        }
        Ok(())
    };
    let admitted: Vec<Result<(), Status>> = ballots.iter().map(admit).collect();
    store.add(Log::HumanVotes, &votes).await?;
    let decided = by_id(store.get(Log::HumanVotes, ids()).await?);
    let answer = |ballot: &Ballot| acknowledge(ballot, decided.get(&ballot.vote.battle_id));
    Ok(ballots.iter().zip(admitted).map(|(ballot, admitted)| admitted.and_then(|()| answer(ballot))).collect())
}
