//! An in-memory copy of every board's votes. It catches up by reading each log from its last row on.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, PoisonError, RwLock};

use fixedbitset::FixedBitSet;
use gauntlet_proto::{COMBINED_BOARD, HUMAN_BOARD};
use gauntlet_requests::sampled::Sampled;
use gauntlet_stats::{Meeting, Tally, Voter};
use sea_orm::DbErr;
use tokio::sync::Mutex;
use tonic::Status;

use crate::head_to_head::HeadToHead;
use crate::store::{Log, Store, Summary, Voids, unavailable};

const FAILURES_BEFORE_PAUSE: usize = 5;
const PAUSE_MILLIS: i64 = 10 * 60 * 1000;

/// How often an entry's battles failed or were left out of the ratings.
#[derive(Clone, Copy, Default)]
pub struct Reliability {
    pub attempts: u32,
    pub failures: u32,
    pub left_out: u32,
    /// Whether any of its battles used stored answers.
    pub has_answered: bool,
    failures_in_a_row: usize,
    /// Whose battles those were. A voter counts once, or one with a prompt that breaks an entry could keep it paused.
    failed_for: [Option<Voter>; FAILURES_BEFORE_PAUSE],
    last_failed_at: i64,
}

impl Reliability {
    /// When a pause ends, one more failure starts the next.
    pub fn is_paused(&self, now: i64) -> bool {
        self.failures_in_a_row >= FAILURES_BEFORE_PAUSE && now < self.last_failed_at + PAUSE_MILLIS
    }

    fn count_failure(&mut self, battle: &Summary) {
        let voter = battle.voter();
        if voter.is_none() || !self.failed_for.contains(&voter) {
            self.failed_for[self.failures_in_a_row % FAILURES_BEFORE_PAUSE] = voter;
            (self.failures_in_a_row, self.last_failed_at) = (self.failures_in_a_row + 1, battle.created_at);
        }
    }
}

#[derive(Default)]
pub struct Board {
    /// The votes that count for the ratings.
    pub tally: Tally,
    pub head_to_head: HeadToHead,
    reliability: HashMap<Box<str>, Reliability>,
    /// The voters whose votes it leaves out.
    pub voids: Arc<Voids>,
}

impl Board {
    pub fn reliability(&self, id: &str) -> Reliability {
        self.reliability.get(id).copied().unwrap_or_default()
    }

    /// Returns the battles between each two of `ids` that have met, from both sides.
    pub fn meetings_among(&self, ids: &[&str]) -> HashMap<[&str; 2], Meeting> {
        let entries = FixedBitSet::from_iter(ids.iter().filter_map(|id| self.tally.entry(id)));
        let meetings = self.tally.copy(|pair| pair.iter().all(|&entry| entries.contains(entry)))().meetings();
        let named = |meeting: Meeting| ([meeting.left, meeting.right].map(|it| &*self.tally.names()[it]), meeting);
        meetings.into_iter().flat_map(|meeting| [meeting, meeting.mirrored()]).map(named).collect()
    }

    fn count(&mut self, log: Log, battle: &Summary) {
        if log != Log::HumanVotes && !self.voids.cover(&battle.voter_key, &battle.voter_user) {
            self.count_attempt(battle);
        }
        if log != Log::HumanBattles {
            self.count_vote(battle);
        }
    }

    fn update_reliability(&mut self, id: &str, change: impl FnOnce(&mut Reliability)) {
        match self.reliability.get_mut(id) {
            Some(reliability) => change(reliability),
            None => change(self.reliability.entry(id.into()).or_default()),
        }
    }

    fn count_attempt(&mut self, battle: &Summary) {
        // Only people wait for a reply, so only their board pauses an entry. A conversation that breaks both sides is
        // excused: it says little about either, and an attacker could send it to pause every entry.
        let is_excused = !battle.judge.is_empty() || battle.left_out || battle.left_failed && battle.right_failed;
        for (id, failed) in [(&battle.left_id, battle.left_failed), (&battle.right_id, battle.right_failed)] {
            self.update_reliability(id, |reliability| {
                reliability.attempts += 1;
                reliability.failures += u32::from(failed);
                reliability.has_answered |= !battle.conversation_id.is_empty();
                if !failed {
                    (reliability.failures_in_a_row, reliability.failed_for) = Default::default();
                } else if !is_excused {
                    reliability.count_failure(battle);
                }
            });
        }
    }

    fn count_vote(&mut self, battle: &Summary) {
        let Some(winner) = battle.winner() else { return };
        if !battle.left_out {
            // A vote that is void still numbers its entries, so that their numbers are the same with it and without.
            self.tally.enter(battle.sides());
        }
        if battle.left_out || self.voids.cover(&battle.voter_key, &battle.voter_user) {
            for id in [&battle.left_id, &battle.right_id] {
                self.update_reliability(id, |reliability| reliability.left_out += 1);
            }
        } else {
            let entries = self.tally.add(battle.sides(), winner, battle.voter());
            self.tally.note_reuse(entries, battle.flags().is_reused);
        }
    }
}

pub struct Ledger {
    store: Store,
    /// Maps the id of each current conversation to its index in the shuffled set.
    conversations: HashMap<String, usize>,
    boards: RwLock<BTreeMap<String, Board>>,
    /// How far each log has been counted.
    cursors: Mutex<[i64; Log::ALL.len()]>,
}

impl Ledger {
    pub fn new(store: Store, conversations: &[Sampled]) -> Self {
        let conversations = conversations.iter().map(|it| it.id.clone()).zip(0..).collect();
        Self { store, conversations, boards: RwLock::default(), cursors: Mutex::default() }
    }

    pub fn is_present(&self, conversation_id: &str) -> bool {
        self.conversations.contains_key(conversation_id)
    }

    /// Counts every battle that any copy of the service has stored so far.
    pub async fn catch_up(&self) -> Result<(), Status> {
        let ends = self.store.ends().await.map_err(unavailable)?;
        let mut cursors = self.cursors.lock().await;
        if self.voids().version < ends.voidings {
            let recounted = self.recount_people(*cursors).await.map_err(unavailable)?;
            self.boards.write().unwrap_or_else(PoisonError::into_inner).insert(HUMAN_BOARD.into(), recounted);
        }
        for log in Log::ALL {
            let (cursor, end) = (&mut cursors[log as usize], ends.logs[log as usize]);
            while *cursor < end {
                let (battles, next) = self.store.summaries(log, *cursor, end).await.map_err(unavailable)?;
                self.count(log, &battles);
                *cursor = next;
            }
        }
        Ok(())
    }

    /// Counts people's board again, as far as `cursors`, without the voters that are void now.
    async fn recount_people(&self, cursors: [i64; Log::ALL.len()]) -> Result<Board, DbErr> {
        let mut board = Board { voids: self.store.voids().await?.into(), ..Board::default() };
        for log in [Log::HumanBattles, Log::HumanVotes] {
            let (mut cursor, end) = (0, cursors[log as usize]);
            while cursor < end {
                let (battles, next) = self.store.summaries(log, cursor, end).await?;
                battles.iter().for_each(|battle| board.count(log, battle));
                cursor = next;
            }
        }
        Ok(board)
    }

    pub fn voids(&self) -> Arc<Voids> {
        self.read(HUMAN_BOARD, |board| board.voids.clone())
    }

    /// Reads a board as of the last `catch_up`. A board with no battles reads as empty, and the combined one as people's.
    pub fn read<T>(&self, name: &str, read: impl FnOnce(&Board) -> T) -> T {
        let name = if name == COMBINED_BOARD { HUMAN_BOARD } else { name };
        read(self.boards.read().unwrap_or_else(PoisonError::into_inner).get(name).unwrap_or(&Board::default()))
    }

    /// Returns the names of the boards that have battles.
    pub fn names(&self) -> Vec<String> {
        self.boards.read().unwrap_or_else(PoisonError::into_inner).keys().cloned().collect()
    }

    fn count(&self, log: Log, battles: &[Summary]) {
        let mut boards = self.boards.write().unwrap_or_else(PoisonError::into_inner);
        for battles in battles.chunk_by(|a, b| a.judge == b.judge) {
            let name = if log == Log::JudgeVotes { &battles[0].judge } else { HUMAN_BOARD };
            let board = boards.entry(name.to_owned()).or_default();
            for battle in battles {
                if let Some(&conversation) = self.conversations.get(&battle.conversation_id) {
                    board.head_to_head.count(battle, conversation);
                }
                board.count(log, battle);
            }
        }
    }
}
