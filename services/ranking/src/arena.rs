//! The reconciler that has the judge decide battles, until every comparison is settled or has used its conversations.
//!
//! Each entry's replies are fetched by a separate task, and a pair's battles are judged as soon as both sides' replies
//! have arrived, so an entry that hangs delays only its own battles. One copy of the service works at a time, under a
//! lease. The lease only saves work, since a battle that is judged twice is recorded once.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use gauntlet_bus::Listener;
use gauntlet_proto::v1::{BattleSide, ListRoundsRequest};
use gauntlet_requests::sampled::{self, BATCH, Sampled};
use gauntlet_spine::hardware::is_here;
use gauntlet_spine::{back_off, trace};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tonic::Status;
use tracing::Instrument;

use crate::Shared;
use crate::head_to_head::HeadToHead;
use crate::judge::Judge;
use crate::judging::{Judging, PendingBattle};
use crate::matchmaking::{Matchmaker, is_about_to_be_timed};
use crate::schedule::{Contestant, Pair, ReplySource, Schedule};
use crate::store::unavailable;

const CAMPAIGNS_TIMEOUT: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(500);
/// When no battle is due, the arena looks again after this long, or sooner if a submission changes.
const IDLE_WAIT: Duration = Duration::from_secs(1);
/// A job may fail this often in a row before the leaderboard says that battles are blocked.
const FAILURES_BEFORE_BLOCKED: u32 = 4;
const ENTRIES_AT_ONCE: usize = 64;
/// A reward model's battles only compare two stored numbers.
const SCORED_BATTLES_AT_ONCE: usize = 512;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Job {
    Planning,
    Deciding,
    Fetching(Arc<str>),
}

/// A job's consecutive failures since it last succeeded.
#[derive(Clone)]
struct JobFailure {
    failures: u32,
    next_try: Instant,
    cause: String,
}

/// One entry's replies, by the conversation's index.
type FetchedReplies = HashMap<usize, BattleSide>;

/// The tasks that are running while this copy holds the lease, and the replies that they have fetched.
#[derive(Default)]
struct Work {
    tasks: JoinSet<(Job, Result<FetchedReplies, Status>)>,
    busy: HashSet<Job>,
    /// The key is the entry's id.
    replies: HashMap<Arc<str>, FetchedReplies>,
}

pub struct Arena {
    pub judge: Arc<Judge>,
    pub matchmaker: Matchmaker,
    pub schedule: Schedule,
    shared: Arc<Shared>,
    judging: Arc<Judging>,
    failing_jobs: watch::Sender<BTreeMap<Job, JobFailure>>,
}

impl Arena {
    pub fn new(shared: Arc<Shared>, judge: Arc<Judge>, schedule: Schedule, conversations: Arc<[Sampled]>) -> Self {
        let matchmaker = Matchmaker::new(shared.clone(), judge.clone(), conversations.clone());
        let judging = Arc::new(Judging { shared: shared.clone(), judge: judge.clone(), conversations });
        Self { judge, matchmaker, schedule, shared, judging, failing_jobs: watch::Sender::default() }
    }

    pub async fn run(&self, mut changes: Listener) {
        loop {
            let turn = self.take_a_turn().instrument(trace::resume("round", &trace::unsampled())).await;
            let failures = self.record_result(Job::Planning, turn.err());
            tokio::time::sleep(if failures == 0 { PAUSE } else { back_off(PAUSE, failures) }).await;
            changes.wait(IDLE_WAIT).await;
        }
    }

    /// Returns an upper bound on the number of battles that are still due.
    pub async fn remaining(&self) -> Result<u32, Status> {
        let pairs = self.due_pairs().await?;
        Ok(self
            .read(|head_to_head| pairs.iter().map(|pair| self.schedule.due(pair, head_to_head).count() as u32).sum()))
    }

    /// Returns the error of a job that keeps failing, or an empty string. Failures to fetch an entry's replies count
    /// only if the entry `is_of_interest`.
    pub fn blocked_by(&self, is_of_interest: impl Fn(&str) -> bool) -> String {
        let failing_jobs = self.failing_jobs.borrow();
        let mut lasting = failing_jobs.iter().filter(|(_, failure)| failure.failures >= FAILURES_BEFORE_BLOCKED);
        let found = lasting.find(|(job, _)| !matches!(job, Job::Fetching(id) if !is_of_interest(id)));
        found.map(|(_, failure)| failure.cause.clone()).unwrap_or_default()
    }

    fn read<T>(&self, read: impl FnOnce(&HeadToHead) -> T) -> T {
        self.shared.ledger.read(&self.judge.name, |board| read(&board.head_to_head))
    }

    /// Returns the pairs that have battles due, starting with those that have had the fewest.
    async fn due_pairs(&self) -> Result<Vec<Pair>, Status> {
        let mut pairs =
            if self.schedule.battles == 0 { Vec::new() } else { self.matchmaker.pairs(self.schedule).await? };
        self.read(|head_to_head| {
            pairs.retain(|pair| self.schedule.due(pair, head_to_head).next().is_some());
            pairs.sort_by_cached_key(|pair| head_to_head.between(pair.ids()).met.count_ones(..));
        });
        Ok(pairs)
    }

    async fn take_a_turn(&self) -> Result<(), Status> {
        self.shared.catch_up().await?;
        let mut worked = None;
        if !self.due_pairs().await?.is_empty() {
            worked = self.shared.store.judging_lease().while_held(self.work()).await.map_err(unavailable)?;
        }
        // Only the copy that holds the lease retries failed jobs, so any other copy forgets them.
        worked.unwrap_or_else(|| {
            self.failing_jobs.send_modify(BTreeMap::clear);
            Ok(())
        })
    }

    async fn work(&self) -> Result<(), Status> {
        let mut work = Work::default();
        loop {
            self.shared.catch_up().await?;
            let (pairs, is_machine_wanted) = (self.due_pairs().await?, self.is_machine_wanted().await);
            let entries = HashSet::<_>::from_iter(pairs.iter().flat_map(Pair::ids));
            work.replies.retain(|id, _| entries.contains(&**id));
            let still_matters = |job: &Job| match job {
                Job::Planning => false,
                Job::Deciding => !pairs.is_empty(),
                Job::Fetching(id) => entries.contains(&**id),
            };
            self.failing_jobs.send_modify(|failing_jobs| failing_jobs.retain(|job, _| still_matters(job)));
            if pairs.is_empty() {
                return Ok(());
            }
            if !is_machine_wanted {
                self.start_deciding(&pairs, &mut work);
                self.start_fetching(&pairs, &mut work);
            }
            let mut ended = tokio::select! {
                Some(ended) = work.tasks.join_next() => Some(ended),
                () = tokio::time::sleep(PAUSE) => None,
            };
            while let Some(task) = ended {
                let (job, result) = task.map_err(|error| Status::internal(format!("a battle failed: {error}")))?;
                if let (Job::Fetching(id), Ok(replies)) = (&job, &result) {
                    work.replies.entry(id.clone()).or_default().extend(replies.clone());
                }
                work.busy.remove(&job);
                self.record_result(job, result.err());
                ended = work.tasks.try_join_next();
            }
        }
    }

    /// Timing a submission on this machine, or racing an engine, needs the machine to itself. On other machines, only the
    /// calls to leased hardware wait.
    async fn is_machine_wanted(&self) -> bool {
        for submission in self.shared.roster.active().into_iter().filter(|it| is_about_to_be_timed(it)) {
            if self.shared.replicas.get(&submission.id).await.is_ok_and(|deployment| is_here(&deployment)) {
                return true;
            }
        }
        let Some(mut campaigns) = self.shared.campaigns.clone() else { return false };
        let under_way = ListRoundsRequest { unfinished: true, page_size: 1, ..ListRoundsRequest::default() };
        // A race ends when the campaigns service does, so its outage need not stop battles.
        let listed = tokio::time::timeout(CAMPAIGNS_TIMEOUT, campaigns.list_rounds(under_way)).await;
        matches!(listed, Ok(Ok(page)) if !page.get_ref().rounds.is_empty())
    }

    fn start_deciding(&self, pairs: &[Pair], work: &mut Work) {
        if !self.may_start(&Job::Deciding, work) {
            return;
        }
        let (most, mut pairings) =
            (if self.judge.scores_replies() { SCORED_BATTLES_AT_ONCE } else { BATCH }, Vec::new());
        let mut used = HashSet::new();
        self.read(|head_to_head| {
            for pair in pairs {
                let at_hand = |conversation| {
                    let [first, second] = pair.ids().map(|id| work.replies.get(id)?.get(&conversation).cloned());
                    let sides = [first?, second?];
                    let is_reused = pair.ids().map(|id| {
                        head_to_head.replies(id).judged.contains(conversation) || !used.insert((id, conversation))
                    });
                    Some(PendingBattle { conversation, sides, is_reused })
                };
                pairings.extend(self.schedule.due(pair, head_to_head).map_while(at_hand).take(most - pairings.len()));
            }
        });
        if !pairings.is_empty() {
            let judging = self.judging.clone();
            work.start(
                Job::Deciding,
                async move { judging.hold(pairings).await.map(|()| FetchedReplies::new()) }.in_current_span(),
            );
        }
    }

    /// Fetches replies only for each pair's next batch of conversations, since that batch may settle the pair.
    fn start_fetching(&self, pairs: &[Pair], work: &mut Work) {
        let (mut order, mut lacking) = (Vec::new(), HashMap::<&str, BTreeSet<usize>>::new());
        self.read(|head_to_head| {
            for pair in pairs {
                let next = Vec::from_iter(self.schedule.due(pair, head_to_head).take(BATCH));
                for side in pair.sides.iter().filter(|side| !matches!(side.source, ReplySource::NotReady)) {
                    let has = |index: &usize| work.replies.get(&side.id).is_some_and(|it| it.contains_key(index));
                    if !lacking.contains_key(&*side.id) {
                        order.push(side);
                    }
                    lacking.entry(&side.id).or_default().extend(next.iter().filter(|index| !has(index)));
                }
            }
        });
        for entry in order {
            let (job, indices) = (Job::Fetching(entry.id.clone()), &lacking[&*entry.id]);
            let count = sampled::batch(indices.iter().map(|&index| &self.judging.conversations[index])).len();
            if count > 0 && work.busy.len() < ENTRIES_AT_ONCE && self.may_start(&job, work) {
                work.start(job, self.fetch(entry.clone(), indices.iter().copied().take(count).collect()));
            }
        }
    }

    fn fetch(
        &self,
        entry: Contestant,
        indices: Vec<usize>,
    ) -> impl Future<Output = Result<FetchedReplies, Status>> + use<> {
        let traceparent =
            self.shared.roster.read(|all| Some(all.get(&*entry.id)?.active.as_ref()?.traceparent.clone()));
        let (judging, span) =
            (self.judging.clone(), trace::resume("battles", &traceparent.unwrap_or_else(trace::unsampled)));
        async move { judging.replies(&entry, &indices).await.map(FetchedReplies::from_iter) }.instrument(span)
    }

    fn may_start(&self, job: &Job, work: &Work) -> bool {
        !work.busy.contains(job) && self.failing_jobs.borrow().get(job).is_none_or(|it| it.next_try <= Instant::now())
    }

    /// Records how a job ended, and returns how many times in a row it has now failed.
    fn record_result(&self, job: Job, error: Option<Status>) -> u32 {
        let failures =
            if error.is_some() { 1 + self.failing_jobs.borrow().get(&job).map_or(0, |it| it.failures) } else { 0 };
        self.failing_jobs.send_modify(|failing_jobs| match error {
            None => _ = failing_jobs.remove(&job),
            Some(status) => {
                tracing::warn!(cause = status.message(), "some battles failed, and will be held again");
                let next_try = Instant::now() + back_off(PAUSE, failures);
                failing_jobs.insert(job, JobFailure { failures, next_try, cause: status.message().into() });
            }
        });
        failures
    }
}

impl Work {
    fn start(&mut self, job: Job, task: impl Future<Output = Result<FetchedReplies, Status>> + Send + 'static) {
        self.busy.insert(job.clone());
        self.tasks.spawn(async move { (job, task.await) });
    }
}
