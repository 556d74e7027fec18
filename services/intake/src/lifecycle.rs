//! How a submission's record changes by hand or by policy. Each change is safe to repeat, and does no I/O.
//!
//! ```text
//! pending ──► deployed ◄──► inactive ──► torn down
//!    ▲ └────► failed                         │
//!    └──────────┴───────── redeploy ─────────┘
//! ```
//!
//! A deployed submission also goes back to pending when it loses an artifact.

use std::time::{Duration, SystemTime};

use gauntlet_proto::v1::SubmissionStatus::{Deployed, Failed, Inactive, Pending, TornDown};
use gauntlet_proto::v1::{StageName, StageState, Submission, SubmissionStatus};

use crate::error::Error;
use crate::timeline::{close, plan_safety, reopen, set_status};

pub const IN_QUOTA: [SubmissionStatus; 2] = [Pending, Deployed];
/// The stages that run again to give a submission a new replica. Its revision is pinned, so its measurements still hold.
const REBUILT: [StageName; 3] = [StageName::Quantize, StageName::Deploy, StageName::StressCheck];
const CANNOT_START: &str = "its replica cannot start";

pub fn deactivate(submission: &mut Submission, cause: &str, by_policy: bool, grace: Duration) -> Result<(), Error> {
    match submission.status() {
        Deployed if by_policy && submission.pinned => {}
        Deployed => {
            set_status(submission, Inactive, cause.into());
            mark(submission, by_policy);
            begin_grace(submission, grace);
        }
        Inactive => {}
        status => return Err(Error::WrongStatus { id: submission.id.clone(), status, wish: "deactivated" }),
    }
    Ok(())
}

pub fn redeploy(submission: &mut Submission, cause: &str, scores_safety: bool) -> Result<(), Error> {
    let status = submission.status();
    reopen(submission, |stage| {
        stage.state() != StageState::Succeeded || (status.has_ended() && REBUILT.contains(&stage.name()))
    });
    plan_safety(submission, scores_safety);
    if status.has_ended() {
        note_replica(submission, None)?;
    }
    match status {
        Inactive => set_status(submission, Deployed, cause.into()),
        TornDown | Failed => set_status(submission, Pending, cause.into()),
        _ => {}
    }
    Ok(())
}

/// Sends a live submission back to have its artifacts made again.
pub fn rebuild(submission: &mut Submission) -> Result<(), Error> {
    send_back(submission, &REBUILT, "an artifact is damaged or missing, and is being made again")
}

/// Sends a live submission back to be deployed again, which gives it its own replica if its pool is still full.
pub fn rehouse(submission: &mut Submission) -> Result<(), Error> {
    send_back(submission, &[StageName::Deploy, StageName::StressCheck], "it no longer fits its shared replica")
}

fn send_back(submission: &mut Submission, stages: &[StageName], cause: &str) -> Result<(), Error> {
    if submission.status() == Deployed {
        reopen(submission, |stage| stages.contains(&stage.name()));
        // A later stage that was under way waits for its turn again.
        for stage in submission.timeline.iter_mut().filter(|stage| !stage.is_finished()) {
            stage.set_state(StageState::Waiting);
            stage.progress = None;
        }
        set_status(submission, Pending, cause.into());
        note_replica(submission, None)?;
    }
    Ok(())
}

/// Keeps a warning on a live submission for as long as its replica has a `fault`.
pub fn note_replica(submission: &mut Submission, fault: Option<&str>) -> Result<(), Error> {
    submission.warnings.retain(|warning| !warning.starts_with(CANNOT_START));
    let fault = fault.filter(|_| submission.status().can_chat());
    submission.warnings.extend(fault.map(|fault| format!("{CANNOT_START}: {fault}")));
    Ok(())
}

pub fn has_replica_warning(submission: &Submission) -> bool {
    submission.warnings.iter().any(|warning| warning.starts_with(CANNOT_START))
}

/// Applies a `change` that deactivates the submission or tears it down. An admin's request is recorded even if it changes
/// nothing, because only an admin may then redeploy it.
pub fn stop(
    submission: &mut Submission,
    cause: &str,
    by_admin: bool,
    change: impl FnOnce(&mut Submission) -> Result<(), Error>,
) -> Result<(), Error> {
    let changes = submission.status_changes.len();
    change(submission)?;
    if by_admin && submission.status_changes.len() == changes && !was_stopped_by_admin(submission) {
        let teardown_time = submission.teardown_time;
        set_status(submission, submission.status(), cause.into());
        submission.teardown_time = teardown_time;
    }
    submission.status_changes[changes..].iter_mut().for_each(|change| change.by_admin = by_admin);
    Ok(())
}

/// Whether an admin has deactivated it or torn it down since it was last pending or live.
pub fn was_stopped_by_admin(submission: &Submission) -> bool {
    let mut since = submission.status_changes.iter().rev().take_while(|change| !IN_QUOTA.contains(&change.status()));
    since.any(|change| change.by_admin)
}

pub fn pin(submission: &mut Submission, cause: &str, pinned: bool, grace: Duration) -> Result<(), Error> {
    let status = submission.status();
    if pinned && status.has_ended() {
        return Err(Error::WrongStatus { id: submission.id.clone(), status, wish: "pinned" });
    }
    if submission.pinned != pinned {
        submission.pinned = pinned;
        set_status(submission, status, format!("{}: {cause}", if pinned { "pinned" } else { "unpinned" }));
        begin_grace(submission, grace);
    }
    Ok(())
}

pub fn tear_down(submission: &mut Submission, cause: &str) -> Result<(), Error> {
    close(submission, TornDown, cause.into());
    Ok(())
}

pub fn end_grace_if_over(submission: &mut Submission) -> Result<(), Error> {
    let end = submission.teardown_time.and_then(|time| SystemTime::try_from(time).ok());
    if end.is_some_and(|end| end <= SystemTime::now()) {
        close(submission, TornDown, "its grace period ended".into());
        mark(submission, true);
    }
    Ok(())
}

fn begin_grace(submission: &mut Submission, grace: Duration) {
    let is_due = submission.status() == Inactive && !submission.pinned;
    submission.teardown_time = is_due.then(|| (SystemTime::now() + grace).into());
}

fn mark(submission: &mut Submission, by_policy: bool) {
    submission.status_changes.last_mut().expect("the status was just set").by_policy = by_policy;
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::timeline::tests::after;
    use crate::{StageError, timeline};

    #[test]
    fn the_policy_leaves_a_pinned_submission_and_a_person_need_not() {
        let mut submission = after(7);
        pin(&mut submission, "ours", true, Duration::ZERO).unwrap();
        deactivate(&mut submission, "behind", true, Duration::ZERO).unwrap();
        assert_eq!(submission.status(), Deployed);
        deactivate(&mut submission, "by hand", false, Duration::ZERO).unwrap();
        end_grace_if_over(&mut submission).unwrap();
        assert_eq!(submission.status(), Inactive);
        pin(&mut submission, "done", false, Duration::ZERO).unwrap();
        end_grace_if_over(&mut submission).unwrap();
        assert_eq!(submission.status(), TornDown);
    }

    #[test]
    fn an_admins_stop_outlasts_whatever_the_developer_and_the_policy_do() {
        let (out, down) = (|it: &mut _| deactivate(it, "x", false, Duration::ZERO), |it: &mut _| tear_down(it, "x"));
        let mut submission = after(7);
        stop(&mut submission, "x", false, out).unwrap();
        assert!(!was_stopped_by_admin(&submission));
        stop(&mut submission, "x", true, out).unwrap();
        end_grace_if_over(&mut submission).unwrap();
        stop(&mut submission, "x", false, down).unwrap();
        assert_eq!((submission.status(), was_stopped_by_admin(&submission)), (TornDown, true));

        redeploy(&mut submission, "x", true).unwrap();
        stop(&mut submission, "x", false, down).unwrap();
        assert!(!was_stopped_by_admin(&submission));
    }

    #[test]
    fn after_any_changes_each_has_its_cause_and_a_redeploy_leads_to_life() {
        for seed in 0..300 {
            let (mut random, mut submission) = (StdRng::seed_from_u64(seed), after(0));
            for _ in 0..30 {
                let before = submission.clone();
                let _ = match random.random_range(0..13) {
                    0 => deactivate(&mut submission, "x", random.random(), Duration::ZERO),
                    1 => redeploy(&mut submission, "x", true),
                    2 => pin(&mut submission, "x", random.random(), Duration::ZERO),
                    3 => tear_down(&mut submission, "x"),
                    4 => end_grace_if_over(&mut submission),
                    6 => rebuild(&mut submission),
                    other => {
                        gauntlet_workflow::timeline::begin(&mut submission);
                        if other == 5 {
                            timeline::fail(&mut submission, &StageError::Submission("x".into()), 1);
                        } else {
                            timeline::succeed(&mut submission);
                        }
                        Ok(())
                    }
                };
                let changed = (before.status, before.pinned) != (submission.status, submission.pinned);
                assert_eq!(submission.status_changes.len(), before.status_changes.len() + usize::from(changed));
                assert_eq!(submission.teardown_time.is_some(), submission.status() == Inactive && !submission.pinned);
                assert!(!submission.has_ended() || submission.current_stage().is_none(), "{seed}");
            }
            redeploy(&mut submission, "x", true).unwrap();
            (0..7).for_each(|_| timeline::succeed(&mut submission));
            assert_eq!((submission.status(), submission.failure, submission.warnings), (Deployed, None, vec![]));
        }
    }
}
