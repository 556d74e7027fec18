//! How a submission's record changes by hand or by policy. Each change is safe to repeat, and does no I/O.
//!
//! ```text
//! pending ──► deployed ◄──► inactive ──► torn down
//!    ▲ └────► failed                         │
//!    └──────────┴───────── redeploy ─────────┘
//! ```

use std::time::{Duration, SystemTime};

use gauntlet_proto::v1::SubmissionStatus::{Deployed, Failed, Inactive, Pending, TornDown};
use gauntlet_proto::v1::{StageName, StageState, Submission, SubmissionStatus};

use crate::error::Error;
use crate::timeline::{close, plan_safety, reopen, set_status};

pub const IN_QUOTA: [SubmissionStatus; 2] = [Pending, Deployed];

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
    // Its replica is gone, and its artifacts may be. The revision stays pinned, and what was measured stays true.
    let (status, rebuilt) = (submission.status(), [StageName::Quantize, StageName::Deploy, StageName::StressCheck]);
    reopen(submission, |stage| {
        stage.state() != StageState::Succeeded || (status.has_ended() && rebuilt.contains(&stage.name()))
    });
    plan_safety(submission, scores_safety);
    match status {
        Inactive => set_status(submission, Deployed, cause.into()),
        TornDown | Failed => set_status(submission, Pending, cause.into()),
        _ => {}
    }
    Ok(())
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
    fn after_any_changes_each_has_its_cause_and_a_redeploy_leads_to_life() {
        for seed in 0..300 {
            let (mut random, mut submission) = (StdRng::seed_from_u64(seed), after(0));
            for _ in 0..30 {
                let before = submission.clone();
                let _ = match random.random_range(0..12) {
                    0 => deactivate(&mut submission, "x", random.random(), Duration::ZERO),
                    1 => redeploy(&mut submission, "x", true),
                    2 => pin(&mut submission, "x", random.random(), Duration::ZERO),
                    3 => tear_down(&mut submission, "x"),
                    4 => end_grace_if_over(&mut submission),
                    other => {
                        timeline::begin(&mut submission);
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
