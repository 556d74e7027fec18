//! The stress check: five requests, one after another, on the built-in conversations.

use std::sync::Arc;

use gauntlet_proto::v1::workload_row::Input;
use gauntlet_proto::v1::{FailureKind, Percentile, Progress, StressCheck};
use gauntlet_spine::streams::Reporter;
use gauntlet_stats::{mean, percentile};
use tokio::time::Instant;
use tonic::Status;

use crate::Stress;
use crate::plan::CHECK_REQUESTS;
use crate::target::{Request, Target};

const PERCENTS: [u32; 12] = [5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 99];

impl Stress {
    pub(crate) async fn check(&self, deployment_id: &str, reporter: &Reporter) -> Result<StressCheck, Status> {
        let target = self.target(deployment_id).await?;
        self.replicas.with_hardware(deployment_id, self.send_checks(target, reporter)).await
    }

    async fn send_checks(&self, target: Arc<dyn Target>, reporter: &Reporter) -> Result<StressCheck, Status> {
        let (mut seconds, mut sample_reply) = (Vec::new(), None);
        for (seed, conversation) in (0..CHECK_REQUESTS).zip(gauntlet_requests::conversations::built_in()) {
            reporter.report(Progress::items("requests", seed as usize, CHECK_REQUESTS as usize));
            let (input, start) = (Input::Chat(conversation), Instant::now());
            let request =
                Request { input, seed, max_tokens: None, ignore_eos: false, candidates: None, temperature: None };
            let reply = target.send(&request, start, self.deadline()).await;
            let reply = reply.map_err(|failure| stage_error(failure.kind, &failure.message))?;
            seconds.push((reply.end - start).as_secs_f64());
            sample_reply.get_or_insert_with(|| reply.text().to_owned());
        }
        let at = |percent| Some(Percentile { percent, seconds: percentile(&seconds, percent)? });
        Ok(StressCheck {
            mean_seconds: mean(&seconds).unwrap_or_default(),
            percentiles: PERCENTS.into_iter().filter_map(at).collect(),
            sample_reply: sample_reply.unwrap_or_default(),
            seconds,
        })
    }
}

/// Maps a failure to UNAVAILABLE if it is the platform's fault, and to FAILED_PRECONDITION if it is the model's.
pub fn stage_error(kind: FailureKind, message: &str) -> Status {
    use FailureKind::{Dropped, OutOfMemory, Overloaded, Timeout, Unreachable};
    match kind {
        Unreachable | Dropped | Overloaded | OutOfMemory => {
            Status::unavailable(format!("the replica was lost: {message}"))
        }
        Timeout => Status::failed_precondition(format!("a request got {message}")),
        _ => Status::failed_precondition(format!("a request failed: {message}")),
    }
}
