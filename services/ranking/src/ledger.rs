//! Every board's votes, in memory. It is only a copy: each reading first catches up with the store.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use gauntlet_proto::HUMAN_BOARD;
use gauntlet_proto::v1::Outcome;
use gauntlet_stats::style::Control;
use gauntlet_stats::{Rating, Ratings, Votes, Winner, matches, rate};
use tokio::sync::{Mutex, Semaphore};
use tonic::Status;

use crate::store::{Log, Store, Summary, unavailable};

const ROWS_AT_ONCE: u64 = 10_000;
/// Leaves cores and memory for votes and replicas, however many ask for a leaderboard.
const FITS_AT_ONCE: usize = 2;
const FAILURES_BEFORE_PAUSE: u32 = 5;
const PAUSE_MILLIS: i64 = 10 * 60 * 1000;

/// How an entry's battles went, apart from who won.
#[derive(Clone, Copy, Default)]
pub struct Conduct {
    pub attempts: u32,
    pub failures: u32,
    pub left_out: u32,
    failures_in_a_row: u32,
    last_failed_at: i64,
}

impl Conduct {
    /// When a pause ends, one more failure starts the next.
    pub fn is_paused(&self, now: i64) -> bool {
        self.failures_in_a_row >= FAILURES_BEFORE_PAUSE && now < self.last_failed_at + PAUSE_MILLIS
    }
}

#[derive(Clone, Default)]
pub struct Board {
    /// Those that count for the ratings.
    pub votes: Votes,
    /// When each of them came.
    pub times: Vec<i64>,
    conduct: HashMap<String, Conduct>,
}

impl Board {
    pub fn conduct(&self, id: &str) -> Conduct {
        self.conduct.get(id).copied().unwrap_or_default()
    }

    /// From its first `votes` votes.
    pub fn ratings_after(&self, votes: usize) -> Ratings {
        rate(self.votes.names().len(), &matches(&self.votes.all[..votes], Control::None), None)
    }

    pub fn ratings_of<'a>(&self, ids: impl Iterator<Item = &'a str>) -> Vec<Option<Rating>> {
        let ratings = self.ratings_after(self.votes.all.len());
        ids.map(|id| ratings.entries[self.votes.entry(id)?]).collect()
    }

    fn count_attempt(&mut self, battle: &Summary) {
        // A person's conversation that breaks both sides says little of either, and could be sent to pause them all.
        let is_excused = battle.judge.is_empty() && battle.left_failed && battle.right_failed;
        for (id, failed) in [(&battle.left_id, battle.left_failed), (&battle.right_id, battle.right_failed)] {
            let conduct = self.conduct.entry(id.clone()).or_default();
            conduct.attempts += 1;
            conduct.failures += u32::from(failed);
            if !failed {
                conduct.failures_in_a_row = 0;
            } else if !is_excused {
                (conduct.failures_in_a_row, conduct.last_failed_at) =
                    (conduct.failures_in_a_row + 1, battle.created_at);
            }
        }
    }

    fn count_vote(&mut self, battle: &Summary) {
        let winner = match Outcome::try_from(battle.outcome) {
            Ok(Outcome::Left) => Winner::Left,
            Ok(Outcome::Right) => Winner::Right,
            Ok(Outcome::Tie | Outcome::BothBad) => Winner::Tie,
            _ => return,
        };
        if battle.left_out {
            for id in [&battle.left_id, &battle.right_id] {
                self.conduct.entry(id.clone()).or_default().left_out += 1;
            }
        } else {
            self.votes.add(&battle.left_id, &battle.right_id, winner, battle.style());
            self.times.push(battle.created_at);
        }
    }
}

/// By name. A board that a reader still holds is copied before it changes.
pub type Boards = BTreeMap<String, Arc<Board>>;

pub struct Ledger {
    store: Store,
    /// With the last row that has been read of each log.
    state: Mutex<(Boards, [i64; Log::ALL.len()])>,
    fits: Arc<Semaphore>,
}

impl Ledger {
    pub fn new(store: Store) -> Self {
        Self { store, state: Mutex::default(), fits: Arc::new(Semaphore::new(FITS_AT_ONCE)) }
    }

    /// Gives `work` a board, on a thread where it may take its time. A board is empty until it has a battle.
    pub async fn read_board<T: Send + 'static>(
        &self,
        name: &str,
        work: impl FnOnce(&Board) -> T + Send + 'static,
    ) -> Result<T, Status> {
        let turn = self.fits.clone().acquire_owned().await;
        let board = self.now().await?.remove(name).unwrap_or_default();
        let done = tokio::task::spawn_blocking(move || (work(&board), turn)).await;
        Ok(done.map_err(|error| Status::internal(format!("the ratings failed: {error}")))?.0)
    }

    pub async fn now(&self) -> Result<Boards, Status> {
        let (boards, places) = &mut *self.state.lock().await;
        for (log, place) in Log::ALL.into_iter().zip(places) {
            loop {
                let battles = self.store.summaries(log, *place, ROWS_AT_ONCE).await.map_err(unavailable)?;
                for battle in &battles {
                    let name = if log == Log::JudgeVotes { &battle.judge } else { HUMAN_BOARD };
                    let board = Arc::make_mut(boards.entry(name.to_owned()).or_default());
                    if log != Log::HumanVotes {
                        board.count_attempt(battle);
                    }
                    if log != Log::HumanBattles {
                        board.count_vote(battle);
                    }
                    *place = battle.sequence;
                }
                if battles.len() < ROWS_AT_ONCE as usize {
                    break;
                }
            }
        }
        Ok(boards.clone())
    }
}
