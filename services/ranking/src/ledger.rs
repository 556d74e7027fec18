//! An in-memory copy of every board's votes. It catches up by reading each log from its last row on.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, PoisonError, RwLock};

use fixedbitset::FixedBitSet;
use gauntlet_proto::{COMBINED_BOARD, HUMAN_BOARD};
use gauntlet_requests::sampled::Sampled;
use gauntlet_stats::{Meeting, Tally};
use sea_orm::DbErr;
use tokio::sync::Mutex;
use tonic::Status;

use crate::head_to_head::HeadToHead;
use crate::reliability::Reliabilities;
use crate::store::{Log, Store, Summary, Voids, unavailable};

#[derive(Default)]
pub struct Board {
    /// The votes that count for the ratings.
    pub tally: Tally,
    pub head_to_head: HeadToHead,
    pub reliability: Reliabilities,
    /// The voters whose votes it leaves out.
    pub voids: Arc<Voids>,
}

impl Board {
    /// Returns the battles between each two of `ids` that have met, from both sides.
    pub fn meetings_among(&self, ids: &[&str]) -> HashMap<[&str; 2], Meeting> {
        let entries = FixedBitSet::from_iter(ids.iter().filter_map(|id| self.tally.entry(id)));
        let meetings = self.tally.copy(|pair| pair.iter().all(|&entry| entries.contains(entry)))().meetings();
        let named = |meeting: Meeting| ([meeting.left, meeting.right].map(|it| &*self.tally.names()[it]), meeting);
        meetings.into_iter().flat_map(|meeting| [meeting, meeting.mirrored()]).map(named).collect()
    }

    fn count(&mut self, log: Log, battle: &Summary) {
        if log != Log::HumanVotes && !self.voids.cover(&battle.voter_key, &battle.voter_user) {
            self.reliability.count_attempt(battle);
        }
        if log != Log::HumanBattles {
            self.count_vote(battle);
        }
    }

    fn count_vote(&mut self, battle: &Summary) {
        let Some(winner) = battle.winner() else { return };
        if !battle.left_out {
            // A vote that is void still numbers its entries, so that their numbers are the same with it and without.
            self.tally.enter(battle.sides());
        }
        if battle.left_out || self.voids.cover(&battle.voter_key, &battle.voter_user) {
            self.reliability.count_left_out(battle);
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
