//! Whether a latency profile is measured on the submission's own replica, or on a copy of it.

use gauntlet_proto::v1::{Deployment, Submission, SubmissionStatus};
use gauntlet_spine::hardware::is_here;

pub fn is_in_place(submission: &Submission, own: &Deployment, all: &[Deployment]) -> bool {
    // A copy of an external engine would take minutes to start, and the same GPUs again.
    if own.no_room_for_copy || own.spec.as_ref().is_some_and(|spec| spec.has_external_engine()) {
        return true;
    }
    // In a cluster a copy takes a whole GPU, and nobody knows whether one is free. A replica with no users yet needs none.
    let has_whole_gpu = !is_here(own) && submission.hardware.as_ref().is_some_and(|on| on.gpu_count > 0);
    let is_shared = all.iter().any(|other| other.id != own.id && pool(other).is_some() && pool(other) == pool(own));
    has_whole_gpu && !is_shared && submission.status() == SubmissionStatus::Pending
}

fn pool(deployment: &Deployment) -> Option<&str> {
    Some(deployment.spec.as_ref()?.pool.as_str()).filter(|pool| !pool.is_empty())
}

#[cfg(test)]
mod tests {
    use gauntlet_proto::v1::SubmissionStatus::{Deployed, Pending};
    use gauntlet_proto::v1::{DeploymentSpec, Hardware};

    use super::*;

    #[test]
    fn in_a_cluster_a_gpu_that_has_no_users_yet_is_profiled_in_place() {
        let deployment = |id: &str, pool: &str| Deployment {
            id: id.into(),
            spec: Some(DeploymentSpec { pool: pool.into(), ..DeploymentSpec::default() }),
            machines: vec!["another node".into()],
            ..Deployment::default()
        };
        for (gpu_count, status, pools, expected) in [
            (1, Pending, ["p", "q"], true),
            (1, Pending, ["", ""], true),
            (1, Pending, ["p", "p"], false),
            (1, Deployed, ["p", "q"], false),
            (0, Pending, ["p", "q"], false),
        ] {
            let hardware = Some(Hardware { gpu_count, ..Hardware::default() });
            let submission = Submission { status: status.into(), hardware, ..Submission::default() };
            let all = [deployment("own", pools[0]), deployment("other", pools[1])];
            assert_eq!(is_in_place(&submission, &all[0], &all), expected, "{gpu_count} {status} {pools:?}");
        }
    }
}
