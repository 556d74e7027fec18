//! How the reconciler runs one stage of a submission.

use std::time::Duration;

use gauntlet_proto::v1::{StageName, Submission, SubmissionStatus};
use gauntlet_spine::now_millis;
use gauntlet_spine::streams::Reporter;
use gauntlet_workflow::lease::Lease;
use gauntlet_workflow::reconciler::{Stepped, Worker};
use gauntlet_workflow::timeline::{attempt, begin, current};
use gauntlet_workflow::{Detail, detail};
use sea_orm::DbErr;

use crate::error::Error;
use crate::pipeline::Pipeline;
use crate::store::Submissions;
use crate::{StageError, siblings, timeline, validate};

impl Worker<Submissions> for Pipeline {
    fn store(&self) -> &gauntlet_workflow::Store<Submissions> {
        &self.store
    }

    async fn step(&self, lease: &Lease, submission: &Submission, reporter: &Reporter) -> Stepped<Submission> {
        let after_failure = |(mut begun, error): (Submission, StageError)| {
            tracing::warn!(submission = begun.id, %error, "the stage failed");
            let retry_after = timeline::fail(&mut begun, &error, self.config.max_faults);
            (begun, retry_after.unwrap_or_default())
        };
        let attempt = self.attempt_in_turn(lease, submission, reporter).await?;
        Ok(attempt.map(|attempt| attempt.map_or_else(after_failure, |advanced| (advanced, Duration::ZERO))))
    }

    fn stored(&self, submission: &Submission) {
        if submission.has_ended() {
            self.ended.raise();
        }
    }
}

impl Pipeline {
    async fn attempt_in_turn(
        &self,
        lease: &Lease,
        submission: &Submission,
        reporter: &Reporter,
    ) -> Result<Option<Attempt>, DbErr> {
        let attempt = self.attempt(lease, reporter);
        match submission.current_stage().map(|stage| stage.name()) {
            // An endpoint runs elsewhere, and one that hangs must hold up nobody.
            _ if submission.is_endpoint() => attempt.await,
            Some(StageName::StressCheck | StageName::LatencyProfile) if self.stages.runs_here(&submission.id).await => {
                self.machine.timed(attempt).await
            }
            Some(StageName::Quantize | StageName::Deploy) => self.machine.heavy(attempt).await,
            _ => attempt.await,
        }
    }

    /// Runs the current stage. Returns `None` if the lease was lost first.
    async fn attempt(&self, lease: &Lease, reporter: &Reporter) -> Result<Option<Attempt>, DbErr> {
        let Some(mut begun) = self.store.renew(lease, now_millis(), begin).await? else { return Ok(None) };
        let Some(stage) = begun.current_stage() else { return Ok(Some(Ok(begun))) };
        tracing::info!(submission = begun.id, stage = %stage.name(), attempt = stage.attempts, "running");
        let mut advanced = begun.clone();
        let run = async {
            match stage.name() {
                StageName::SafetyScore => self.score_safety(lease, &mut advanced, reporter).await,
                StageName::StressCheck => self.check(lease, &mut advanced, reporter).await,
                StageName::LatencyProfile => self.profile(lease, &mut advanced, reporter).await,
                name @ StageName::Validate => {
                    let detail = self.stages.run(name, &mut advanced, reporter).await?;
                    validate::check_size(&advanced, self.config.max_model_mib).map(|()| detail)
                }
                name => self.stages.run(name, &mut advanced, reporter).await,
            }
        };
        Ok(Some(match attempt(stage, run).await {
            Ok(detail) => {
                if let Some(stage) = current(&mut advanced) {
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

    /// Runs the stress check. A submission that can have no second replica is profiled too, before users can reach it.
    async fn check(&self, lease: &Lease, own: &mut Submission, reporter: &Reporter) -> Result<Detail, StageError> {
        let mut detail = self.stages.run(StageName::StressCheck, own, reporter).await?;
        if own.latency_profile.is_none() && self.stages.is_profiled_in_place(own).await? {
            match self.profile(lease, own, reporter).await {
                Ok(_) => _ = detail.insert("profiled".into(), "before going live".into()),
                // That does not keep it from going live. The profile's own stage tries again, and reports the cause.
                Err(StageError::Submission(_)) => {}
                Err(fault) => return Err(fault),
            }
        }
        Ok(detail)
    }

    /// Takes a sibling's latency profile, or else measures one, unless the submission has one already.
    async fn profile(&self, lease: &Lease, own: &mut Submission, reporter: &Reporter) -> Result<Detail, StageError> {
        if own.latency_profile.is_none() {
            let others = self.store.all(&[SubmissionStatus::Pending, SubmissionStatus::Deployed]).await;
            own.latency_profile = siblings::profile_for(own, &others.map_err(Error::from)?);
        }
        let profile = match own.latency_profile.take() {
            Some(profile) => profile,
            None => self.stages.latency_profile(own, reporter).await?,
        };
        let found = match profile.measured_on.as_str() {
            "" => ("levels", profile.levels.len().to_string()),
            sibling => ("measured_on", sibling.to_owned()),
        };
        own.latency_profile = Some(profile);
        // It is saved while this stage still has the machine, so that the sibling that is next in line finds it.
        let save = |stored: &mut Submission| stored.latency_profile.clone_from(&own.latency_profile);
        self.store.renew(lease, now_millis(), save).await.map_err(Error::from)?;
        Ok(detail([found]))
    }
}

/// The submission with its stage done, or as it was when the stage began, with the error.
type Attempt = Result<Submission, (Submission, StageError)>;
