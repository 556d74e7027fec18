//! The reconciler that claims each submission that has a stage to run, under a lease, and runs that stage. A crash
//! or a lost wake-up only costs time.

use std::sync::Arc;
use std::time::{Duration, Instant};

use gauntlet_bus::Signal;
use gauntlet_db::Lock;
use gauntlet_proto::v1::{Progress, StageName, Submission};
use gauntlet_spine::metrics::{Counters, Timers};
use gauntlet_spine::streams::Reporter;
use gauntlet_spine::{now_millis, trace};
use sea_orm::DbErr;
use tokio::sync::{RwLock, watch};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use tracing::Instrument;

use crate::stages::{Detail, Stages, detail};
use crate::store::{Lease, Record, Store};
use crate::{Config, StageError, reaper, safety, timeline, validate};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

const RENEW_INTERVAL: Duration = Duration::from_secs(2);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);
const MAX_WORKERS: usize = 32;
/// A long download must not keep other submissions from going live.
const LONGEST_HOLD_ON_TIMED_STAGES: Duration = Duration::from_secs(120);

static STAGES: Counters<2> = Counters::new("stage_attempts", "Attempts at a stage that ended", ["stage", "outcome"]);
static STAGE_SECONDS: Timers<1> = Timers::new("stage_seconds", "Time of one attempt at a stage", ["stage"]);

pub struct Pipeline {
    pub store: Store,
    pub stages: Stages,
    pub config: Config,
    pub ended: Signal,
    /// Held from counting a developer's submissions until adding one.
    pub admission: Lock,
    /// Held from finding that a submission has ended until its replica has, so that it is not redeployed between.
    pub reaping: Lock,
    /// Timed stages take this alone and heavy ones share it, so that one submission's work does not show up in
    /// another's figures.
    machine: RwLock<()>,
}

impl Pipeline {
    pub fn new(store: Store, stages: Stages, config: Config) -> Self {
        let (ended, machine) = Default::default();
        let (admission, reaping) = (store.lock("admission"), store.lock("reaping"));
        Self { store, stages, config, ended, admission, reaping, machine }
    }

    pub async fn run(self: Arc<Self>, shutdown: &CancellationToken) {
        let workers = TaskTracker::new();
        let claiming = async {
            let mut changes = self.store.changed.listen();
            loop {
                if let Err(error) = self.claim_due(&workers, shutdown).await {
                    tracing::error!(%error, "cannot claim work");
                }
                changes.wait(POLL_INTERVAL).await;
            }
        };

        shutdown.run_until_cancelled(async { tokio::join!(claiming, reaper::run(&self)) }).await;
        workers.close();
        workers.wait().await;
    }

    async fn claim_due(self: &Arc<Self>, workers: &TaskTracker, shutdown: &CancellationToken) -> Result<(), DbErr> {
        while workers.len() < MAX_WORKERS
            && let Some((lease, record)) = self.store.claim(now_millis()).await?
        {
            let (pipeline, shutdown) = (self.clone(), shutdown.clone());
            let stage = record.submission.current_stage().map(|stage| stage.name()).unwrap_or_default();
            let span = trace::resume(&format!("stage {stage}"), &record.traceparent);
            let work = async move {
                if let Err(error) = pipeline.work(&lease, record, &shutdown).await {
                    tracing::error!(%error, "cannot record the stage; it runs again when its lease ends");
                }
            };
            workers.spawn(work.instrument(span));
        }
        Ok(())
    }

    async fn work(&self, lease: &Lease, record: Record, shutdown: &CancellationToken) -> Result<(), DbErr> {
        let (reporter, reports) = Reporter::channel();
        let result = tokio::select! {
            // At shutdown the other services go too, which must not be recorded as a fault.
            biased;
            () = shutdown.cancelled() => return self.store.release(lease, Duration::ZERO, |_| {}).await.map(drop),
            lost = self.hold(lease, reports) => return lost,
            result = self.attempt_in_turn(lease, &record.submission, &reporter) => result?,
        };
        let (submission, retry_after) = match result {
            None => return Ok(()),
            Some(Ok(advanced)) => (advanced, None),
            Some(Err((mut begun, error))) => {
                tracing::warn!(submission = begun.id, %error, "the stage failed");
                let retry_after = timeline::fail(&mut begun, &error, self.config.max_faults);
                (begun, retry_after)
            }
        };
        self.store.release(lease, retry_after.unwrap_or_default(), |stored| stored.clone_from(&submission)).await?;
        if submission.has_ended() {
            self.ended.raise();
        }
        Ok(())
    }

    /// Renews the lease and records progress. Returns when the lease is lost, as it is at a teardown.
    async fn hold(&self, lease: &Lease, mut reports: watch::Receiver<Progress>) -> Result<(), DbErr> {
        loop {
            let advanced = timeout(RENEW_INTERVAL, reports.changed()).await.is_ok();
            let progress = advanced.then(|| reports.borrow_and_update().clone());
            let note = |submission: &mut Submission| {
                if let (Some(stage), Some(progress)) = (timeline::current(submission), &progress) {
                    stage.progress = Some(progress.clone());
                }
            };
            if self.store.renew(lease, now_millis(), note).await?.is_none() {
                return Ok(());
            }
            sleep(PROGRESS_INTERVAL).await;
        }
    }

    async fn attempt_in_turn(
        &self,
        lease: &Lease,
        submission: &Submission,
        reporter: &Reporter,
    ) -> Result<Option<Attempt>, DbErr> {
        let attempt = self.attempt(lease, reporter);
        match submission.current_stage().map(|stage| stage.name()) {
            Some(StageName::StressCheck | StageName::LatencyProfile) => {
                let _alone = self.machine.write().await;
                attempt.await
            }
            Some(StageName::Quantize | StageName::Deploy) => self.between_timed_stages(attempt).await,
            _ => attempt.await,
        }
    }

    async fn between_timed_stages<T>(&self, work: impl Future<Output = T>) -> T {
        let (mut work, shared) = (std::pin::pin!(work), self.machine.read().await);
        if let Ok(result) = timeout(LONGEST_HOLD_ON_TIMED_STAGES, &mut work).await {
            return result;
        }
        drop(shared);
        work.await
    }

    /// Runs the current stage. Gives nothing if the lease was lost first.
    async fn attempt(&self, lease: &Lease, reporter: &Reporter) -> Result<Option<Attempt>, DbErr> {
        let Some(mut begun) = self.store.renew(lease, now_millis(), timeline::begin).await? else { return Ok(None) };
        let Some(stage) = begun.current_stage() else { return Ok(Some(Ok(begun))) };
        tracing::info!(submission = begun.id, stage = %stage.name(), attempt = stage.attempts, "running");
        let mut advanced = begun.clone();
        let run = async {
            timeline::check_interruptions(stage)?;
            match stage.name() {
                StageName::SafetyScore => self.score_safety(lease, &mut advanced, reporter).await,
                name @ StageName::Validate => {
                    let detail = self.stages.run(name, &mut advanced, reporter).await?;
                    validate::check_size(&advanced, self.config.max_model_mib).map(|()| detail)
                }
                name => self.stages.run(name, &mut advanced, reporter).await,
            }
        };
        let (start, name) = (Instant::now(), stage.name().to_string());
        let result = run.await;
        STAGE_SECONDS.observe([&name], start.elapsed());
        STAGES.count([&name, result.as_ref().map_or_else(StageError::kind, |_| "succeeded")]);
        Ok(Some(match result {
            Ok(detail) => {
                if let Some(stage) = timeline::current(&mut advanced) {
                    stage.detail = detail;
                }
                timeline::succeed(&mut advanced);
                Ok(advanced)
            }
            Err(error) => {
                begun.safety = advanced.safety;
                Err((begun, error))
            }
        }))
    }

    /// Each batch is saved, so another attempt carries on from it. Timed stages get their turn between batches.
    async fn score_safety(
        &self,
        lease: &Lease,
        submission: &mut Submission,
        reporter: &Reporter,
    ) -> Result<Detail, StageError> {
        let method = self.config.safety.as_ref().ok_or_else(|| StageError::Submission(safety::NO_SCORER.into()))?;
        let run = self.between_timed_stages(method.prepare(&self.stages, submission, reporter)).await?;
        let score = submission.safety.insert(run.resume(submission.safety.clone()));
        while score.family_friendly_score.is_none() {
            self.between_timed_stages(run.next_batch(score, reporter)).await?;
            let saved = self.store.renew(lease, now_millis(), |stored| stored.safety = Some(score.clone())).await;
            saved.map_err(|error| StageError::Platform(error.to_string()))?;
        }
        Ok(detail([("replies", score.num_replies.to_string()), ("flagged", score.num_flagged.to_string())]))
    }
}

/// The submission with its stage done, or as it was when the stage began, with the error.
type Attempt = Result<Submission, (Submission, StageError)>;
