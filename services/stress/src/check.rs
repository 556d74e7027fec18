//! Five requests, one after another, on the built-in conversations.

use gauntlet_proto::v1::{ChatRequest, Percentile, Progress, StressCheck};
use gauntlet_spine::streams::Reporter;
use gauntlet_stats::{mean, percentile};
use tonic::Status;

use crate::Stress;

const REQUESTS: usize = 5;
const PERCENTS: [u32; 12] = [5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 99];

impl Stress {
    pub(crate) async fn check(&self, deployment_id: &str, reporter: &Reporter) -> Result<StressCheck, Status> {
        let target = self.target(deployment_id).await?;
        let (mut seconds, mut sample_reply) = (Vec::new(), None);
        for (index, conversation) in gauntlet_chat::conversations::built_in().into_iter().take(REQUESTS).enumerate() {
            reporter.report(Progress::items("requests", index, REQUESTS));
            let (response, latency) = target.chat(ChatRequest { seed: Some(index as u64), ..conversation }).await?;
            seconds.push(latency);
            sample_reply.get_or_insert(response.reply);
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
