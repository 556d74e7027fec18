//! Timed chat requests to one replica.

use std::time::{Duration, Instant};

use gauntlet_proto::v1::{ChatRequest, ChatResponse};
use gauntlet_spine::client::{self, Inference};
use gauntlet_spine::replicas::START_TIMEOUT;
use tonic::Status;

use crate::Stress;

pub struct Target {
    pub replica: Inference,
    deadline: Duration,
}

impl Stress {
    pub(crate) async fn target(&self, deployment_id: &str) -> Result<Target, Status> {
        Ok(Target {
            replica: self.replicas.ready(deployment_id, START_TIMEOUT).await?.inference(),
            deadline: self.deadline,
        })
    }
}

impl Target {
    /// The reply and its latency in seconds. The status tells the model's failures from the platform's.
    pub async fn chat(&self, request: ChatRequest) -> Result<(ChatResponse, f64), Status> {
        let start = Instant::now();
        match self.replica.clone().chat(client::within(self.deadline, request)).await {
            Ok(reply) => Ok((reply.into_inner(), start.elapsed().as_secs_f64())),
            Err(status) if client::is_transient(&status) => {
                Err(Status::unavailable(format!("the replica was lost: {}", status.message())))
            }
            Err(status) if client::timed_out(&status) => {
                Err(Status::failed_precondition(format!("a request got no reply within {} s", self.deadline.as_secs())))
            }
            Err(status) => Err(Status::failed_precondition(format!("a request failed: {}", status.message()))),
        }
    }
}
