//! The reconciler that holds battles before the judge until every live submission has had its share.
//!
//! Copies of the service take turns, a round each, under a lease. That only saves work. What keeps a share from being
//! overshot is that a battle is stored only if no other has been since its round was planned.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use gauntlet_bus::Listener;
use gauntlet_proto::v1::*;
use gauntlet_spine::{back_off, client, now_millis, trace};
use gauntlet_stats::Winner;
use prost::Message;
use tokio::sync::watch;
use tonic::Status;
use tracing::Instrument;

use crate::fits::{Method, Votes};
use crate::judge::Judge;
use crate::schedule::{self, Pairing, Schedule};
use crate::store::{Log, TURN, unavailable};
use crate::{Shared, bout};

/// Battles in a round. A replica answers its share of them as one batch.
const ROUND: usize = 6;
const PAUSE: Duration = Duration::from_millis(500);
/// With no battle due, it looks this much later, unless a submission changes first.
const IDLE_WAIT: Duration = Duration::from_secs(1);
const REPLY_DEADLINE: Duration = Duration::from_secs(600);
/// Rounds that may fail in a row before the leaderboard says that battles are blocked.
const PATIENCE: u32 = 4;

pub struct Arena {
    pub judge: Judge,
    pub blocked_by: watch::Sender<String>,
    shared: Arc<Shared>,
    battles: u32,
    conversations: Vec<ChatRequest>,
    conversation_set: String,
}

/// Names the conversations. Battles on others count for the ratings, but not towards the share.
pub fn conversation_set(conversations: &[ChatRequest]) -> String {
    let mut digest = blake3::Hasher::new();
    for conversation in conversations {
        digest.update(&conversation.encode_length_delimited_to_vec());
    }
    digest.finalize().to_string()
}

enum Round {
    Held,
    NoneDue,
    AnotherCopysTurn,
}

impl Arena {
    pub fn new(shared: Arc<Shared>, judge: Judge, battles: u32, conversations: Vec<ChatRequest>) -> Self {
        let conversation_set = conversation_set(&conversations);
        Self { judge, blocked_by: watch::Sender::default(), shared, battles, conversations, conversation_set }
    }

    pub async fn run(&self, mut changes: Listener) {
        let mut failures = 0;
        loop {
            match self.round().instrument(trace::resume("round", &trace::unsampled())).await {
                Ok(Round::AnotherCopysTurn) => tokio::time::sleep(PAUSE).await,
                Ok(round) => {
                    failures = 0;
                    self.blocked_by.send_replace(String::new());
                    if matches!(round, Round::NoneDue) {
                        tokio::time::sleep(PAUSE).await;
                        changes.wait(IDLE_WAIT).await;
                    }
                }
                Err(status) => {
                    failures += 1;
                    tracing::warn!(cause = status.message(), "a round of battles failed, and will be held again");
                    if failures >= PATIENCE {
                        self.blocked_by.send_replace(status.message().to_owned());
                    }
                    tokio::time::sleep(back_off(PAUSE, failures)).await;
                }
            }
        }
    }

    /// The live entries that are not paused, and the battles that each has had of its share.
    fn contestants(&self) -> (Vec<Arc<Submission>>, Vec<u32>) {
        let live = self.shared.roster.live();
        self.shared.ledger.read(&self.judge.name, |board| {
            let all = live.into_iter().map(|submission| (board.conduct(&submission.id), submission));
            all.filter(|(conduct, _)| !conduct.is_paused(now_millis())).map(|(its, it)| (it, its.towards_share)).unzip()
        })
    }

    pub fn remaining(&self) -> u32 {
        schedule::remaining(&self.contestants().1, self.battles)
    }

    /// An error is the platform's, and is charged to nobody.
    async fn round(&self) -> Result<Round, Status> {
        self.shared.catch_up().await?;
        if self.remaining() == 0 || self.shared.roster.active().iter().any(|it| is_about_to_be_timed(it)) {
            return Ok(Round::NoneDue);
        }
        // An engine's race needs the machine to itself.
        let under_way = ListRoundsRequest { unfinished: true, page_size: 1, ..ListRoundsRequest::default() };
        if !self.shared.campaigns.clone().list_rounds(under_way).await?.get_ref().rounds.is_empty() {
            return Ok(Round::NoneDue);
        }
        let (store, holder) = (&self.shared.store, rand::random());
        if !store.take_turn(holder, now_millis()).await.map_err(unavailable)? {
            return Ok(Round::AnotherCopysTurn);
        }
        let keep_turn = async {
            loop {
                tokio::time::sleep(TURN / 3).await;
                if store.take_turn(holder, now_millis()).await.is_ok_and(|is_kept| !is_kept) {
                    return Ok(Round::AnotherCopysTurn);
                }
            }
        };
        let round = tokio::select! { round = self.hold_round() => round, lost = keep_turn => lost };
        store.end_turn(holder).await.map_err(unavailable)?;
        round
    }

    async fn plan(&self, contestants: &[Arc<Submission>]) -> Result<Vec<Pairing>, Status> {
        let (Shared { store, ledger, fits, .. }, judge) = (&*self.shared, &self.judge.name);
        let ids = Vec::from_iter(contestants.iter().map(|submission| submission.id.clone()));
        let past = store.played(judge, &self.conversation_set, &ids).await.map_err(unavailable)?;
        let fit = fits.get(&Method::plain(judge), Votes::Most).await?;
        let ratings = ledger.read(judge, |board| fit.among_live(&board.tally, ids.iter().map(String::as_str)));
        Ok(Schedule::new(ids, &ratings, &past, self.battles, self.conversations.len()).take(ROUND).collect())
    }

    async fn hold_round(&self) -> Result<Round, Status> {
        let mut end = self.shared.ledger.catch_up().await?[Log::JudgeVotes as usize];
        let (submissions, _) = self.contestants();
        let pairings = self.plan(&submissions).await?;
        if pairings.is_empty() {
            return Ok(Round::NoneDue);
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
        let by_id: HashMap<_, _> =
            submissions.iter().map(|submission| (submission.id.as_str(), &**submission)).collect();
        for (id, seats) in seats {
            let replies = try_join_all(seats.iter().map(|&(battle, _)| self.reply(id, &pairings[battle])));
            let replies = replies.instrument(trace::resume("battles", &by_id[id].traceparent)).await?;
            seats.into_iter().zip(replies).for_each(|((battle, side), reply)| sides[battle][side] = reply);
        }
        for (pairing, both) in pairings.iter().zip(sides) {
            let battle = self.decide(pairing, pairing.sides.each_ref().map(|id| by_id[id.as_str()]), both).await?;
            match self.shared.store.add_judged(&self.conversation_set, &battle, end).await.map_err(unavailable)? {
                Some(place) => end = place,
                None => return Ok(Round::AnotherCopysTurn),
            }
        }
        Ok(Round::Held)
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
        match bout::reply(&self.shared.replicas, id, chat, REPLY_DEADLINE).await? {
            Err(status) if client::is_transient(&status) => Err(status),
            reply => Ok(bout::side(id, reply)),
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
        let mut battle = bout::battle(self.key(pairing).to_string(), chat, entries, sides);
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
