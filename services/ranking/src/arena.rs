//! The reconciler that holds battles until every live submission has had its share.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::try_join_all;
use gauntlet_proto::v1::*;
use gauntlet_spine::client::{self, Intake};
use gauntlet_spine::replicas::{Replicas, START_TIMEOUT};
use gauntlet_spine::{back_off, trace};
use prost::Message;
use tokio::sync::watch;
use tonic::{Code, Status};
use tracing::Instrument;

use crate::judge::Judge;
use crate::matchmaking::{Matchmaker, Pairing};
use crate::store::{Store, unavailable};
use crate::{Rules, Upstreams};

/// Battles in a round. A replica answers its share of them as one batch.
const ROUND: usize = 6;
const POLL_INTERVAL: Duration = Duration::from_millis(500);
const REPLY_DEADLINE: Duration = Duration::from_secs(600);
/// Rounds that may fail in a row before the leaderboard says that battles are blocked.
const PATIENCE: u32 = 4;

pub struct Arena {
    pub store: Store,
    pub intake: Intake,
    pub judge: Judge,
    pub blocked_by: watch::Sender<String>,
    replicas: Replicas,
    battles: u32,
    conversations: Vec<ChatRequest>,
    /// Battles on other conversations count for the ratings, but not towards the share.
    conversation_set: String,
}

impl Arena {
    pub fn new(store: Store, rules: Rules, upstreams: &Upstreams) -> Self {
        let replicas = Replicas::new(upstreams.deployer.deployer());
        let mut digest = blake3::Hasher::new();
        for conversation in &rules.conversations {
            digest.update(&conversation.encode_length_delimited_to_vec());
        }
        Self {
            store,
            intake: upstreams.intake.intake(),
            judge: Judge::new(rules.judge, upstreams.quantizer.quantizer(), replicas.clone()),
            blocked_by: watch::Sender::default(),
            replicas,
            battles: rules.battles,
            conversations: rules.conversations,
            conversation_set: digest.finalize().to_string(),
        }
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

    pub async fn matchmaker(&self, submissions: &[Submission]) -> Result<Matchmaker, Status> {
        let live = submissions.iter().filter(|submission| submission.status() == SubmissionStatus::Deployed);
        let live: Vec<_> = live.map(|submission| submission.id.clone()).collect();
        let history =
            self.store.history(&self.judge.model, &self.conversation_set, &live).await.map_err(unavailable)?;
        Ok(Matchmaker::new(live, &history, self.battles, self.conversations.len()))
    }

    /// Returns how many battles it held. An error is the platform's, and is charged to nobody.
    async fn round(&self) -> Result<usize, Status> {
        let submissions =
            client::submissions(&self.intake, &[SubmissionStatus::Pending, SubmissionStatus::Deployed]).await?;
        if submissions.iter().any(is_about_to_be_timed) {
            return Ok(0);
        }
        let pairings: Vec<_> = self.matchmaker(&submissions).await?.take(ROUND).collect();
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
        for (pairing, both) in pairings.iter().zip(sides) {
            let battle = self.decide(pairing, both).await?;
            self.store
                .add(&self.key(pairing).to_string(), &self.conversation_set, &battle)
                .await
                .map_err(unavailable)?;
        }
        Ok(pairings.len())
    }

    /// Names a battle, so that holding it twice records it once.
    fn key(&self, Pairing { sides: [first, second], meeting, .. }: &Pairing) -> blake3::Hash {
        blake3::hash(format!("{} {first} {second} {meeting} {}", self.conversation_set, self.judge.model).as_bytes())
    }

    fn seed(&self, pairing: &Pairing) -> u64 {
        u64::from_le_bytes(self.key(pairing).as_bytes().as_chunks().0[0])
    }

    async fn reply(&self, id: &str, pairing: &Pairing) -> Result<BattleSide, Status> {
        let request =
            ChatRequest { seed: Some(self.seed(pairing)), ..self.conversations[pairing.conversation].clone() };
        let chat = async {
            self.replicas
                .ready(id, START_TIMEOUT)
                .await?
                .inference()
                .chat(client::within(REPLY_DEADLINE, request))
                .await
        };
        let side = BattleSide { submission_id: id.to_owned(), ..BattleSide::default() };
        match chat.await {
            Ok(response) => Ok(BattleSide { reply: response.into_inner().reply, ..side }),
            Err(status) if client::is_transient(&status) || status.code() == Code::NotFound => Err(status),
            Err(status) => Ok(BattleSide { error: format!("{}: {}", status.code(), status.message()), ..side }),
        }
    }

    async fn decide(&self, pairing: &Pairing, mut sides: [BattleSide; 2]) -> Result<Battle, Status> {
        if self.seed(pairing) % 2 == 1 {
            sides.reverse();
        }
        let history = &self.conversations[pairing.conversation].chat_history;
        let [mut left, mut right] = sides;
        let mut outcome = Outcome::Void;
        if left.error.is_empty() && right.error.is_empty() {
            let [left_score, right_score] =
                self.judge.score(history.clone(), [left.reply.clone(), right.reply.clone()]).await?;
            (left.score, right.score) = (Some(left_score), Some(right_score));
            outcome = match left_score.total_cmp(&right_score) {
                std::cmp::Ordering::Greater => Outcome::Left,
                std::cmp::Ordering::Less => Outcome::Right,
                std::cmp::Ordering::Equal => Outcome::Tie,
            };
        }
        Ok(Battle {
            judge: self.judge.model.clone(),
            conversation: pairing.conversation as u32,
            last_turn: history.last().cloned(),
            left: Some(left),
            right: Some(right),
            outcome: outcome.into(),
        })
    }
}

/// Battles wait for such a submission, since their load would show up in its figures.
fn is_about_to_be_timed(submission: &Submission) -> bool {
    submission.current_stage().is_some_and(|stage| {
        stage.state() != StageState::Retrying && !matches!(stage.name(), StageName::Validate | StageName::Quantize)
    })
}
