//! The judge: a reward model in a deployment of its own. It is shown the conversation and the replies, and
//! nothing of who wrote them.

use std::time::{Duration, Instant};

use gauntlet_proto::v1::*;
use gauntlet_spine::client::{self, Inference, Quantizer};
use gauntlet_spine::replicas::{Replicas, START_TIMEOUT};
use gauntlet_spine::streams::Reporter;
use tokio::sync::Mutex;
use tonic::Status;

/// Each use renews it, so the judge holds no memory for long once the battles are over.
const LIFETIME_SECONDS: u32 = 120;
const DEADLINE: Duration = Duration::from_secs(60);

pub struct Judge {
    pub model: String,
    quantizer: Quantizer,
    replicas: Replicas,
    /// Its artifact's key, and when it was last used. Once the deployment has lapsed, the artifact may be collected.
    artifact: Mutex<Option<(String, Instant)>>,
}

impl Judge {
    pub fn new(model: String, quantizer: Quantizer, replicas: Replicas) -> Self {
        Self { model, quantizer, replicas, artifact: Mutex::default() }
    }

    pub async fn score(&self, chat_history: Vec<Turn>, replies: [String; 2]) -> Result<[f64; 2], Status> {
        let request = ScoreRequest { chat_history, candidates: replies.into(), ..ScoreRequest::default() };
        let scores =
            self.ready().await?.score(client::within(DEADLINE, request)).await.map_err(|status| self.blame(&status))?;
        scores.into_inner().scores.try_into().map_err(|_| Status::internal("the judge did not give two scores"))
    }

    pub async fn ready(&self) -> Result<Inference, Status> {
        let deploy = async {
            let key = self.key().await?;
            let id = format!("judge-{key:.16}");
            let spec = DeploymentSpec { reward_artifact: key, ..DeploymentSpec::default() };
            let request =
                CreateDeploymentRequest { id: id.clone(), spec: Some(spec), lifetime_seconds: LIFETIME_SECONDS };
            self.replicas.deployer().create_deployment(request).await?;
            Ok(self.replicas.ready(&id, START_TIMEOUT).await?.inference())
        };
        deploy.await.map_err(|status| self.blame(&status))
    }

    async fn key(&self) -> Result<String, Status> {
        let mut known = self.artifact.lock().await;
        let key = match known.take().filter(|(_, used)| used.elapsed().as_secs() < LIFETIME_SECONDS.into()) {
            Some((key, _)) => key,
            None => {
                let request = QuantizeRequest { model: self.model.clone(), ..QuantizeRequest::default() };
                client::quantize(&self.quantizer, request, &Reporter::channel().0).await?.key
            }
        };
        Ok(known.insert((key, Instant::now())).0.clone())
    }

    fn blame(&self, status: &Status) -> Status {
        Status::new(status.code(), format!("the judge {}: {}", self.model, status.message()))
    }
}
