//! The reconciler that holds battles before the judge until every live submission has had its share.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use gauntlet_proto::v1::*;
use gauntlet_spine::{back_off, client, now_millis, trace};
use gauntlet_stats::Winner;
use prost::Message;
use tokio::sync::watch;
use tonic::{Code, Status};
use tracing::Instrument;

use crate::judge::Judge;
use crate::schedule::{Pairing, Schedule};
use crate::store::{Log, unavailable};
use crate::{Shared, stage};

/// Battles in a round. A replica answers its share of them as one batch.
const ROUND: usize = 6;
const POLL_INTERVAL: Duration = Duration::from_millis(500);
const REPLY_DEADLINE: Duration = Duration::from_secs(600);
/// Rounds that may fail in a row before the leaderboard says that battles are blocked.
const PATIENCE: u32 = 4;

pub struct Arena {
    pub judge: Judge,
    pub blocked_by: watch::Sender<String>,
    shared: Arc<Shared>,
    battles: u32,
    conversations: Vec<ChatRequest>,
    /// Battles on other conversations count for the ratings, but not towards the share.
    conversation_set: String,
}

impl Arena {
    pub fn new(shared: Arc<Shared>, judge: Judge, battles: u32, conversations: Vec<ChatRequest>) -> Self {
        let mut digest = blake3::Hasher::new();
        for conversation in &conversations {
            digest.update(&conversation.encode_length_delimited_to_vec());
        }
        let conversation_set = digest.finalize().to_string();
        Self { judge, blocked_by: watch::Sender::default(), shared, battles, conversations, conversation_set }
    }

    pub async fn run(&self) {
        let mut failures = 0;
        loop {
            match self.round().instrument(trace::resume("round", &trace::unsampled())).await {
                Ok(held) => {
                    failures = 0;
                    self.blocked_by.send_replace(String::new());
                    if held == 0 {
                        tokio::time::sleep(POLL_INTERVAL).await;
                    }
                }
                Err(status) => {
                    failures += 1;
                    tracing::warn!(cause = status.message(), "a round of battles failed, and will be held again");
                    if failures >= PATIENCE {
                        self.blocked_by.send_replace(status.message().to_owned());
                    }
                    tokio::time::sleep(back_off(POLL_INTERVAL, failures)).await;
                }
            }
        }
    }

    pub async fn schedule(&self, submissions: &[Submission]) -> Result<Schedule, Status> {
        let live = submissions.iter().filter(|submission| submission.status() == SubmissionStatus::Deployed);
        let mut ids: Vec<_> = live.map(|submission| submission.id.clone()).collect();
        let past =
            self.shared.store.played(&self.judge.name, &self.conversation_set, &ids).await.map_err(unavailable)?;
        let (target, conversations) = (self.battles, self.conversations.len());
        let schedule = self.shared.ledger.read_board(&self.judge.name, move |board| {
            ids.retain(|id| !board.conduct(id).is_paused(now_millis()));
            let ratings = board.ratings_of(ids.iter().map(String::as_str));
            Schedule::new(ids, &ratings, &past, target, conversations)
        });
        schedule.await
    }

    /// Returns how many battles it held. An error is the platform's, and is charged to nobody.
    async fn round(&self) -> Result<usize, Status> {
        let statuses = [SubmissionStatus::Pending, SubmissionStatus::Deployed];
        let submissions = client::submissions(&self.shared.intake, &statuses).await?;
        if submissions.iter().any(is_about_to_be_timed) {
            return Ok(0);
        }
        let pairings: Vec<_> = self.schedule(&submissions).await?.take(ROUND).collect();
        if pairings.is_empty() {
            return Ok(0);
        }
        self.judge.ready().await?;

        // Replicas share one machine, and each uses all of its cores, so they take turns.
        let mut seats: BTreeMap<&str, Vec<(usize, usize)>> = BTreeMap::new();
        for (battle, pairing) in pairings.iter().enumerate() {
            for (side, id) in pairing.sides.iter().enumerate() {
                seats.entry(id).or_default().push((battle, side));
            }
        }
        let mut sides = vec![<[BattleSide; 2]>::default(); pairings.len()];
        for (id, seats) in seats {
            let replies = try_join_all(seats.iter().map(|&(battle, _)| self.reply(id, &pairings[battle]))).await?;
            seats.into_iter().zip(replies).for_each(|((battle, side), reply)| sides[battle][side] = reply);
        }
        let by_id: HashMap<_, _> = submissions.iter().map(|submission| (&submission.id, submission)).collect();
        for (pairing, both) in pairings.iter().zip(sides) {
            let battle = self.decide(pairing, pairing.sides.each_ref().map(|id| by_id[id]), both).await?;
            self.shared.store.add(Log::JudgeVotes, &self.conversation_set, &[battle]).await.map_err(unavailable)?;
        }
        Ok(pairings.len())
    }

    /// Names a battle, so that holding it twice records it once.
    fn key(&self, Pairing { sides: [first, second], meeting, .. }: &Pairing) -> blake3::Hash {
        blake3::hash(format!("{} {first} {second} {meeting} {}", self.conversation_set, self.judge.name).as_bytes())
    }

    fn seed(&self, pairing: &Pairing) -> u64 {
        u64::from_le_bytes(self.key(pairing).as_bytes().as_chunks().0[0])
    }

    async fn reply(&self, id: &str, pairing: &Pairing) -> Result<BattleSide, Status> {
        let chat = ChatRequest { seed: Some(self.seed(pairing)), ..self.conversations[pairing.conversation].clone() };
        match stage::reply(&self.shared.replicas, id, chat, REPLY_DEADLINE).await {
            Err(status) if client::is_transient(&status) || status.code() == Code::NotFound => Err(status),
            reply => Ok(stage::side(id, reply)),
        }
    }

    async fn decide(
        &self,
        pairing: &Pairing,
        entries: [&Submission; 2],
        mut sides: [BattleSide; 2],
    ) -> Result<Battle, Status> {
        if self.seed(pairing) % 2 == 1 {
            sides.reverse();
        }
        let chat = &self.conversations[pairing.conversation];
        let mut battle = stage::battle(self.key(pairing).to_string(), chat, entries, sides);
        (battle.judge, battle.conversation) = (self.judge.name.clone(), pairing.conversation as u32);
        if battle.outcome() == Outcome::Void {
            return Ok(battle);
        }
        let verdict = self.judge.decide(chat, battle.sides().map(|side| side.reply.as_str())).await?;
        for (side, score) in battle.left.iter_mut().chain(&mut battle.right).zip(verdict.scores) {
            side.score = score;
        }
        battle.set_outcome(match verdict.winner {
            Some(Winner::Left) => Outcome::Left,
            Some(Winner::Right) => Outcome::Right,
            Some(Winner::Tie) | None => Outcome::Tie,
        });
        if verdict.winner.is_none() {
            battle.left_out = "the judge's answer was no verdict".into();
        }
        Ok(battle)
    }
}

/// Battles wait for such a submission, since their load would show up in its figures.
fn is_about_to_be_timed(submission: &Submission) -> bool {
    submission.current_stage().is_some_and(|stage| {
        let is_untimed = matches!(stage.name(), StageName::Validate | StageName::Quantize | StageName::SafetyScore);
        stage.state() != StageState::Retrying && !is_untimed
    })
}
