//! A cache of fitted ratings.
//!
//! A small board is refitted for the first reader after each vote. Fitting a large board would keep that reader
//! waiting, so it is served from its last fit, and refitted in the background.

use std::cmp::Reverse;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use gauntlet_proto::v1::PastRating;
use gauntlet_proto::{COMBINED_BOARD, HUMAN_BOARD};
use gauntlet_stats::style::Control;
use gauntlet_stats::{Poll, Rating, Ratings, Tally, rate_around};
use tokio::sync::{Semaphore, watch};
use tonic::Status;

use crate::ledger::{Board, Ledger};
use crate::opinions::Opinions;
use crate::replay;
use crate::roster::Roster;
use crate::store::Store;

const MAX_ENTRIES_OF_A_SMALL_BOARD: usize = 200;
/// This limit is on the votes that a fit must take one by one, and not summed by pair.
const MAX_VOTES_OF_A_SMALL_BOARD: usize = 20_000;
const HISTORY_POINTS: u32 = 20;
const HISTORY_POINTS_OF_A_LARGE_BOARD: u32 = 5;
/// A large board's fit that is not renewed in the background is served for this long. An unused fit is evicted after
/// the same time.
const LIFETIME: Duration = Duration::from_secs(30);
/// Older fits are kept for readers who are still paging through them.
const KEPT_OF_ONE_METHOD: usize = 3;
const KEPT: usize = 16;

#[derive(Clone, PartialEq)]
pub struct RatingMethod {
    pub board: String,
    pub control: Control,
    pub anchor: Option<usize>,
}

impl RatingMethod {
    /// The default method, with no style control and no anchor.
    pub fn plain(board: &str) -> Self {
        Self { board: board.into(), control: Control::None, anchor: None }
    }

    fn is_plain(&self) -> bool {
        !self.needs_replay() && self.anchor.is_none()
    }

    fn needs_replay(&self) -> bool {
        self.control != Control::None || self.board == COMBINED_BOARD
    }
}

/// Which of the ledger's votes a fit must include.
#[derive(Clone, Copy)]
pub enum Coverage {
    /// Every vote on a small board. A large board's fit may lack the latest ones.
    Most,
    All,
    First(usize),
}

pub struct Fit {
    method: RatingMethod,
    pub votes: usize,
    /// The version of the voided voters that it leaves out.
    voids: i64,
    /// The version of the judge's opinions that it uses, or 0.
    opinions: u64,
    pub time: SystemTime,
    pub ratings: Ratings,
    /// The same ratings, centred on the live entries. After a long history their distance from the retired entries is
    /// uncertain, but that should not widen the intervals by which they are compared with each other.
    among_live: Ratings,
}

impl Fit {
    fn recency(&self) -> (i64, usize, u64) {
        (self.voids, self.votes, self.opinions)
    }

    pub fn among_live<'a>(&self, tally: &Tally, ids: impl Iterator<Item = &'a str>) -> Vec<Option<Rating>> {
        ids.map(|id| *self.among_live.entries.get(tally.entry(id)?)?).collect()
    }
}

/// Each lane runs one fit at a time. That leaves cores and memory for votes, and a quick fit never waits for a slow
/// one.
#[derive(Clone, Copy)]
enum Lane {
    Small,
    Background,
    Slow,
}

pub struct FitCache {
    store: Store,
    ledger: Arc<Ledger>,
    roster: Arc<Roster>,
    opinions: watch::Receiver<Arc<Opinions>>,
    /// The cached fits, each with the time of its last use.
    kept: Mutex<Vec<(Arc<Fit>, Instant)>>,
    lanes: [Arc<Semaphore>; 3],
}

impl FitCache {
    pub fn new(
        store: Store,
        ledger: Arc<Ledger>,
        roster: Arc<Roster>,
        opinions: watch::Receiver<Arc<Opinions>>,
    ) -> Self {
        Self {
            store,
            ledger,
            roster,
            opinions,
            kept: Mutex::default(),
            lanes: [(); 3].map(|()| Arc::new(Semaphore::new(1))),
        }
    }

    pub async fn get(&self, method: &RatingMethod, wanted: Coverage) -> Result<Arc<Fit>, Status> {
        let (votes, is_small) = self.size(&method.board, method.needs_replay());
        let voids = self.ledger.read(&method.board, |board| board.voids.version);
        let opinions = (method.board == COMBINED_BOARD).then(|| self.opinions.borrow().clone());
        let opinions_version = opinions.as_ref().map_or(0, |it| it.version);
        let will_do = |fit: &Fit| match wanted {
            _ if fit.voids < voids => false,
            Coverage::First(count) => fit.votes == count,
            Coverage::Most if !is_small && method.is_plain() => true,
            Coverage::Most if !is_small && fit.time.elapsed().is_ok_and(|age| age < LIFETIME) => true,
            Coverage::Most | Coverage::All => fit.votes >= votes && fit.opinions >= opinions_version,
        };
        if let Some(fit) = self.find(method, will_do) {
            return Ok(fit);
        }
        let lane = match wanted {
            _ if is_small => Lane::Small,
            Coverage::Most | Coverage::All if method.is_plain() => Lane::Background,
            _ => Lane::Slow,
        };
        let turn = self.lanes[lane as usize].clone().acquire_owned().await;
        if let Some(fit) = self.find(method, will_do) {
            return Ok(fit);
        }

        let (live, time) = (self.roster.live(), SystemTime::now());
        let (votes, voids, live, copied) = self.ledger.read(&method.board, |board| {
            let tally = &board.tally;
            let votes = if let Coverage::First(count) = wanted { count } else { tally.votes() };
            let is_enough = !method.needs_replay() && votes == tally.votes();
            let live = Vec::from_iter(live.iter().filter_map(|submission| tally.entry(&submission.id)));
            (votes, board.voids.clone(), live, is_enough.then(|| tally.copy(|_| true)))
        });
        let (own, control, version) = (method.clone(), method.control, voids.version);
        let fit = move |poll: Poll| {
            let [ratings, among_live] = rate_around(&poll, [own.anchor.as_slice(), &live]);
            let fit = Fit { method: own, votes, voids: version, opinions: opinions_version, time, ratings, among_live };
            (Arc::new(fit), turn)
        };
        let (fit, _turn) = match (copied, opinions) {
            (Some(poll), _) => replay::on_thread(move || fit(poll())).await?,
            (_, Some(opinions)) => {
                replay::run(&self.store, HUMAN_BOARD, voids, votes, move |it| fit(replay::combined(it, &opinions)))
                    .await?
            }
            _ => {
                replay::run(&self.store, &method.board, voids, votes, move |it| fit(replay::poll(it, control))).await?
            }
        };
        self.kept().push((fit.clone(), Instant::now()));
        self.forget_the_unused();
        Ok(fit)
    }

    pub async fn history(&self, board: &str, id: String) -> Result<Vec<PastRating>, Status> {
        let (votes, battles) = self.ledger.read(board, |it| (it.tally.votes(), it.tally.record(&id).battles()));
        if battles == 0 {
            return Ok(Vec::new());
        }
        let points = if self.size(board, false).1 { HISTORY_POINTS } else { HISTORY_POINTS_OF_A_LARGE_BOARD };
        let turn = self.lanes[Lane::Slow as usize].clone().acquire_owned().await;
        let history = replay::run(&self.store, board, self.ledger.voids(), votes, move |it| {
            (replay::history(it, &id, battles, points), turn)
        });
        Ok(history.await?.0)
    }

    /// Refits the large boards that have new votes: the `expected` ones, and any other that has a cached fit.
    pub async fn renew(&self, expected: [&str; 2]) -> Result<(), Status> {
        self.forget_the_unused();
        let read = Vec::from_iter(self.kept().iter().map(|(fit, _)| fit.method.board.clone()));
        let others = self.ledger.names().into_iter().filter(|name| read.contains(name) && !expected.contains(&&**name));
        for board in expected.map(String::from).into_iter().chain(others) {
            if !self.size(&board, false).1 {
                self.get(&RatingMethod::plain(&board), Coverage::All).await?;
            }
        }
        Ok(())
    }

    /// Returns a board's number of votes, and whether the board counts as small.
    fn size(&self, board: &str, vote_by_vote: bool) -> (usize, bool) {
        self.ledger.read(board, |Board { tally, .. }| {
            let single = if vote_by_vote { tally.votes() } else { tally.votes_with_a_voter() };
            (tally.votes(), tally.names().len() <= MAX_ENTRIES_OF_A_SMALL_BOARD && single <= MAX_VOTES_OF_A_SMALL_BOARD)
        })
    }

    fn kept(&self) -> MutexGuard<'_, Vec<(Arc<Fit>, Instant)>> {
        self.kept.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn find(&self, method: &RatingMethod, will_do: impl Fn(&Fit) -> bool) -> Option<Arc<Fit>> {
        let mut kept = self.kept();
        let fitting = kept.iter_mut().filter(|(fit, _)| fit.method == *method && will_do(fit));
        let (fit, used) = fitting.max_by_key(|(fit, _)| fit.recency())?;
        *used = Instant::now();
        Some(fit.clone())
    }

    /// Evicts fits that are unused or too many. Each board's latest plain fit always stays.
    fn forget_the_unused(&self) {
        let mut kept = self.kept();
        kept.sort_by_key(|&(_, used)| Reverse(used));
        let stays = |index: usize| {
            let (fit, used) = &kept[index];
            let alike = |&(other, _): &&(Arc<Fit>, Instant)| other.method == fit.method;
            let is_latest = kept.iter().filter(alike).all(|(other, _)| other.recency() <= fit.recency());
            let has_room = index < KEPT && kept[..index].iter().filter(alike).count() < KEPT_OF_ONE_METHOD;
            fit.method.is_plain() && is_latest || has_room && used.elapsed() < LIFETIME
        };
        *kept = (0..kept.len()).filter(|&index| stays(index)).map(|index| kept[index].clone()).collect();
    }
}

#[cfg(test)]
mod tests {
    use gauntlet_proto::v1::{Battle, BattleSide, Outcome};
    use gauntlet_spine::client::Channel;

    use super::*;
    use crate::store::Log;

    /// Makes the cache of a copy of the service that has just started. These tests never make the roster call intake.
    async fn copy(store: &Store) -> FitCache {
        let roster = Roster::new(Channel::new("127.0.0.1:0").unwrap().intake());
        let fits = FitCache::new(
            store.clone(),
            Arc::new(Ledger::new(store.clone(), &[])),
            Arc::new(roster),
            watch::Sender::default().subscribe(),
        );
        fits.ledger.catch_up().await.unwrap();
        fits
    }

    /// Adds one vote for each of `winners`, in which entry n beats entry n + 1.
    async fn vote(fits: &FitCache, winners: std::ops::Range<usize>) {
        let battle = |winner: usize| {
            let [left, right] = [winner, winner + 1].map(|it| {
                Some(BattleSide { submission_id: it.to_string(), reply: "w".repeat(it % 7), ..Default::default() })
            });
            Battle {
                id: rand::random::<u64>().to_string(),
                left,
                right,
                outcome: Outcome::Left.into(),
                ..Default::default()
            }
        };
        fits.store.add(Log::HumanVotes, &Vec::from_iter(winners.map(battle))).await.unwrap();
        fits.ledger.catch_up().await.unwrap();
    }

    #[tokio::test]
    async fn a_small_board_rates_each_vote_at_once_and_a_large_one_when_asked_or_in_the_background() {
        let (location, _folder) = gauntlet_db::scratch::sqlite();
        let (fits, plain) = (copy(&Store::open(&location).await.unwrap()).await, RatingMethod::plain(HUMAN_BOARD));
        let rated = async |wanted| fits.get(&plain, wanted).await.unwrap().votes;
        for (winners, expected) in [(0..198, 198), (198..199, 199), (199..200, 199)] {
            vote(&fits, winners).await;
            assert_eq!(rated(Coverage::Most).await, expected);
        }
        assert_eq!(rated(Coverage::All).await, 200);
        for expected in 201..210 {
            vote(&fits, 0..1).await;
            fits.renew([HUMAN_BOARD, "a judge"]).await.unwrap();
            assert_eq!(rated(Coverage::Most).await, expected);
        }
        assert_eq!(fits.kept().len(), KEPT_OF_ONE_METHOD);
    }

    #[tokio::test]
    async fn another_copy_gives_a_later_page_the_ratings_of_the_first() {
        let (location, _folder) = gauntlet_db::scratch::sqlite();
        let store = Store::open(&location).await.unwrap();
        let first = copy(&store).await;
        for (control, anchor) in [(Control::None, None), (Control::Length, Some(2))] {
            let method = RatingMethod { board: HUMAN_BOARD.into(), control, anchor };
            vote(&first, 0..5).await;
            let before = first.get(&method, Coverage::All).await.unwrap();
            vote(&first, 3..8).await;
            let after = copy(&store).await.get(&method, Coverage::First(before.votes)).await.unwrap();
            assert_eq!(after.ratings.entries, before.ratings.entries);
            assert_ne!(first.get(&method, Coverage::All).await.unwrap().ratings.entries, before.ratings.entries);
        }
    }
}
