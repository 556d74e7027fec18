use std::sync::Arc;
use std::time::Duration;

use gauntlet_artifacts::Key;
use gauntlet_bus::Signal;
use gauntlet_proto::paging;
use gauntlet_proto::v1::deployer_service_server::DeployerService;
use gauntlet_proto::v1::*;
use gauntlet_requests::engine::EngineKind;
use gauntlet_requests::in_range;
use gauntlet_spine::{now_millis, trace};
use sea_orm::DbErr;
use tonic::{Request, Response, Status};

use crate::backend::Backend;
use crate::pool;
use crate::store::{Desired, Record, Store};

const MAX_ID_BYTES: usize = 128;
const MAX_REPLICAS: u32 = 1024;
const MAX_LEASE_SECONDS: u32 = 600;
const ENDING_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// The gRPC service. It only reads and writes records, so any copy can answer for any deployment.
pub struct Deployer {
    pub store: Store,
    pub changed: Signal,
    pub backend: Arc<dyn Backend>,
}

fn unavailable(error: DbErr) -> Status {
    Status::unavailable(format!("the deployer's database failed: {error}"))
}

fn validate(id: &str, spec: &DeploymentSpec) -> Result<(), Status> {
    // The id is used in file names, so it must not be able to form a path.
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "._-".contains(letter);
    for (field, name) in [("id", id), ("spec.pool", &spec.pool)] {
        if id.is_empty() || name.len() > MAX_ID_BYTES || !name.chars().all(is_allowed) {
            return Err(Status::invalid_argument(format!(
                "{field}: must be 1 to {MAX_ID_BYTES} letters, digits, dots, dashes and underscores"
            )));
        }
    }
    if spec.model_artifact.is_empty() && !(spec.pool.is_empty() && spec.adapter_artifact.is_empty()) {
        return Err(Status::invalid_argument("spec.model_artifact: a pool and an adapter each need one"));
    }
    let engine: EngineKind = spec.engine.parse()?;
    engine.check_gpus(spec.gpu_count())?;
    if spec.has_external_engine()
        && (!engine.is_external() || spec.engine != engine.to_string() || spec.model_artifact.is_empty())
    {
        return Err(Status::invalid_argument(
            "spec.engine: must be empty, or in lower case another engine that runs model_artifact",
        ));
    }
    let has_artifacts = spec.artifacts().next().is_some();
    if usize::from(has_artifacts) + usize::from(spec.endpoint.is_some()) + spec.job_count() != 1 {
        return Err(Status::invalid_argument(
            "spec: needs a model_artifact, a reward_artifact or both, or in their place an endpoint or one job",
        ));
    }
    for (field, key) in [
        ("model_artifact", &spec.model_artifact),
        ("reward_artifact", &spec.reward_artifact),
        ("adapter_artifact", &spec.adapter_artifact),
    ] {
        if let (false, Err(error)) = (key.is_empty(), key.parse::<Key>()) {
            return Err(Status::invalid_argument(format!("spec.{field}: {error}")));
        }
    }
    Ok(())
}

impl Deployer {
    async fn find(&self, id: &str) -> Result<Record, Status> {
        let record = self.store.get(id).await.map_err(unavailable)?.filter(|it| !it.ending && !it.desired.is_pool());
        record.ok_or_else(|| Status::not_found(format!("there is no deployment {id:?}")))
    }

    async fn describe(&self, record: Record) -> Result<Response<Deployment>, Status> {
        Ok(Response::new(self.store.describe(vec![record]).await.map_err(unavailable)?.remove(0)))
    }

    async fn wait_while_ending(&self, id: &str) -> Result<(), Status> {
        let mut changes = self.changed.listen();
        while self.store.get(id).await.map_err(unavailable)?.is_some_and(|record| record.ending) {
            changes.wait(ENDING_POLL_INTERVAL).await;
        }
        Ok(())
    }
}

#[tonic::async_trait]
impl DeployerService for Deployer {
    async fn create_deployment(
        &self,
        request: Request<CreateDeploymentRequest>,
    ) -> Result<Response<Deployment>, Status> {
        let CreateDeploymentRequest { id, spec, lifetime_seconds } = request.into_inner();
        let desired = Desired { id, spec: spec.unwrap_or_default(), traceparent: trace::current() };
        validate(&desired.id, &desired.spec)?;
        self.backend.check(&desired.spec)?;
        let record = loop {
            let expires_at = (lifetime_seconds > 0).then(|| now_millis() + i64::from(lifetime_seconds) * 1000);
            match self.store.put(&desired, expires_at).await.map_err(unavailable)? {
                Some(record) if !record.ending => break record,
                _ => self.wait_while_ending(&desired.id).await?,
            }
        };
        if record.desired.spec != desired.spec {
            return Err(Status::already_exists(format!("the deployment {} exists with another spec", desired.id)));
        }
        self.changed.raise();
        self.describe(record).await
    }

    async fn get_deployment(&self, request: Request<GetDeploymentRequest>) -> Result<Response<Deployment>, Status> {
        self.describe(self.find(&request.into_inner().id).await?).await
    }

    async fn list_deployments(
        &self,
        request: Request<ListDeploymentsRequest>,
    ) -> Result<Response<ListDeploymentsResponse>, Status> {
        let ListDeploymentsRequest { page_size, page_token } = request.into_inner();
        let size = paging::size(page_size);
        let mut page = self.store.list(&page_token, size as u64 + 1).await.map_err(unavailable)?;
        let next_page_token = paging::cut(&mut page, size, |last| last.desired.id.clone());
        let deployments = self.store.describe(page).await.map_err(unavailable)?;
        Ok(Response::new(ListDeploymentsResponse { deployments, next_page_token }))
    }

    async fn delete_deployment(
        &self,
        request: Request<DeleteDeploymentRequest>,
    ) -> Result<Response<DeleteDeploymentResponse>, Status> {
        let id = request.into_inner().id;
        self.store.end(&id).await.map_err(unavailable)?;
        self.changed.raise();
        self.wait_while_ending(&id).await?;
        Ok(Response::new(DeleteDeploymentResponse {}))
    }

    async fn scale_deployment(&self, request: Request<ScaleDeploymentRequest>) -> Result<Response<Deployment>, Status> {
        let ScaleDeploymentRequest { id, scaling } = request.into_inner();
        let scaling = scaling.unwrap_or_default();
        in_range("scaling.max_replicas", scaling.max_replicas, 0..=MAX_REPLICAS)?;
        self.store.scale(&id, scaling).await.map_err(unavailable)?;
        self.changed.raise();
        self.describe(self.find(&id).await?).await
    }

    async fn lease_hardware(
        &self,
        request: Request<LeaseHardwareRequest>,
    ) -> Result<Response<LeaseHardwareResponse>, Status> {
        let LeaseHardwareRequest { deployment_id, holder, seconds } = request.into_inner();
        in_range("holder: its length in bytes", holder.len(), 1..=MAX_ID_BYTES)?;
        let granted = if in_range("seconds", seconds, 0..=MAX_LEASE_SECONDS)? == 0 {
            self.store.release_machines(&holder).await.map(|()| false)
        } else {
            let (deployment, now) = (self.describe(self.find(&deployment_id).await?).await?.into_inner(), now_millis());
            self.store.lease_machines(&holder, &deployment.machines, [now, now + i64::from(seconds) * 1000]).await
        };
        Ok(Response::new(LeaseHardwareResponse { granted: granted.map_err(unavailable)? }))
    }

    async fn wake_deployment(&self, request: Request<WakeDeploymentRequest>) -> Result<Response<Deployment>, Status> {
        let record = self.find(&request.into_inner().id).await?;
        let id = pool::id_of(&record.desired.spec).unwrap_or_else(|| record.desired.id.clone());
        self.store.wake(&id).await.map_err(unavailable)?;
        self.changed.raise();
        self.describe(record).await
    }
}
