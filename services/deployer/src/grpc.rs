use std::sync::Arc;

use gauntlet_artifacts::Key;
use gauntlet_proto::paging;
use gauntlet_proto::v1::deployer_service_server::DeployerService;
use gauntlet_proto::v1::*;
use gauntlet_spine::{now_millis, trace};
use sea_orm::DbErr;
use tonic::{Request, Response, Status};

use crate::endpoints::Endpoints;
use crate::fleet::Fleet;
use crate::store::Desired;

const MAX_ID_BYTES: usize = 128;

pub struct Deployer(pub Arc<Fleet>, pub Endpoints);

fn unavailable(error: DbErr) -> Status {
    Status::unavailable(format!("the deployer's database failed: {error}"))
}

fn validate(id: &str, spec: &DeploymentSpec) -> Result<(), Status> {
    // The id names files, so it must not be able to name any others.
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "._-".contains(letter);
    if id.is_empty() || id.len() > MAX_ID_BYTES || !id.chars().all(is_allowed) {
        return Err(Status::invalid_argument(format!(
            "id: must be 1 to {MAX_ID_BYTES} letters, digits, dots, dashes and underscores"
        )));
    }
    if (spec.model_artifact.is_empty() && spec.reward_artifact.is_empty()) != spec.endpoint.is_some() {
        return Err(Status::invalid_argument(
            "spec: needs a model_artifact, a reward_artifact or both, or in their place an endpoint",
        ));
    }
    for (field, key) in [("model_artifact", &spec.model_artifact), ("reward_artifact", &spec.reward_artifact)] {
        if let (false, Err(error)) = (key.is_empty(), key.parse::<Key>()) {
            return Err(Status::invalid_argument(format!("spec.{field}: {error}")));
        }
    }
    Ok(())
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
        if let Some(endpoint) = &desired.spec.endpoint {
            self.1.key_file(endpoint).map_err(|error| Status::failed_precondition(error.0))?;
        }
        let expires_at = (lifetime_seconds > 0).then(|| now_millis() + i64::from(lifetime_seconds) * 1000);
        if !self.0.store.put(&desired, expires_at).await.map_err(unavailable)? {
            return Err(Status::already_exists(format!("the deployment {} exists with another spec", desired.id)));
        }
        self.0.changed.raise();
        Ok(Response::new(self.0.describe(desired)))
    }

    async fn get_deployment(&self, request: Request<GetDeploymentRequest>) -> Result<Response<Deployment>, Status> {
        let id = request.into_inner().id;
        let desired = self.0.store.get(&id).await.map_err(unavailable)?;
        Ok(Response::new(
            self.0.describe(desired.ok_or_else(|| Status::not_found(format!("there is no deployment {id:?}")))?),
        ))
    }

    async fn list_deployments(
        &self,
        request: Request<ListDeploymentsRequest>,
    ) -> Result<Response<ListDeploymentsResponse>, Status> {
        let (request, fleet) = (request.into_inner(), &self.0);
        let size = paging::size(request.page_size);
        let mut page = fleet.store.list(&request.page_token, Some(size as u64 + 1)).await.map_err(unavailable)?;
        let next_page_token = paging::cut(&mut page, size, |last| last.id.clone());
        let deployments = page.into_iter().map(|desired| fleet.describe(desired)).collect();
        Ok(Response::new(ListDeploymentsResponse { deployments, next_page_token }))
    }

    async fn delete_deployment(
        &self,
        request: Request<DeleteDeploymentRequest>,
    ) -> Result<Response<DeleteDeploymentResponse>, Status> {
        self.0.remove(&request.into_inner().id).await.map_err(unavailable)?;
        Ok(Response::new(DeleteDeploymentResponse {}))
    }
}
