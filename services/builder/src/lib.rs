//! The builder service, which turns a patch to an engine into an image. It has no database, and the built baselines
//! that it keeps are only a cache.

mod builder;
mod pack;
mod tree;

use std::path::Path;
use std::sync::Arc;

use gauntlet_artifacts::Store;
use gauntlet_image::Images;
use gauntlet_proto::v1::builder_service_server::{BuilderService, BuilderServiceServer};
use gauntlet_proto::v1::*;
use gauntlet_spine::Server;
use gauntlet_spine::client::Channel;
use gauntlet_spine::replicas::Replicas;
use gauntlet_spine::streams::{Reporter, ResponseStream, with_progress};
use tonic::{Request, Response, Status};

use crate::builder::Builder;

/// A build's pod holds the baseline's tree, the entry's copy of it, and their layers.
const TREES_ON_DISK: u64 = 4;

/// With a `job_deployer`, each build runs in a Kubernetes Job, whose pod is a builder too.
pub fn server(
    data: &Path,
    artifacts: &Store,
    images: Images,
    job_deployer: Option<Channel>,
) -> std::io::Result<Server> {
    let builder = Arc::new(Builder::new(&std::path::absolute(data)?, artifacts, images.clone()));
    let jobs = job_deployer.map(|deployer| Replicas::new(deployer.deployer()));
    Ok(Server::new("builder").grpc(BuilderServiceServer::new(Service { builder, images, jobs })))
}

struct Service {
    builder: Arc<Builder>,
    images: Images,
    jobs: Option<Replicas>,
}

#[tonic::async_trait]
impl BuilderService for Service {
    type BuildStream = ResponseStream<BuildResponse>;

    async fn build(&self, request: Request<BuildRequest>) -> Result<Response<Self::BuildStream>, Status> {
        let (builder, jobs, request) = (self.builder.clone(), self.jobs.clone(), request.into_inner());
        Ok(Response::new(with_progress(async move |reporter| match jobs {
            Some(jobs) => in_a_job(&jobs, request, &reporter).await,
            None => here(&builder, request, &reporter).await,
        })))
    }

    async fn delete_image(
        &self,
        request: Request<DeleteImageRequest>,
    ) -> Result<Response<DeleteImageResponse>, Status> {
        let DeleteImageRequest { campaign, digest } = request.into_inner();
        let deleted = self.images.delete(&campaign, &digest).await;
        deleted.map_err(|error| Status::unavailable(format!("cannot delete the image: {error:#}")))?;
        Ok(Response::new(DeleteImageResponse {}))
    }
}

async fn here(builder: &Builder, request: BuildRequest, reporter: &Reporter) -> Result<Build, Status> {
    gauntlet_sandbox::check().await.map_err(Status::failed_precondition)?;
    let engine = request.engine.clone().unwrap_or_default();
    for folder in &engine.toolchains {
        let refuse = |error| Status::failed_precondition(format!("engine.toolchains: {folder}: {error}"));
        gauntlet_hub::allowed_folder(folder).map_err(refuse)?;
    }
    let build = builder.build(&request, &engine, reporter).await;
    build.map_err(|error| Status::unavailable(format!("the builder failed: {error:#}")))
}

async fn in_a_job(jobs: &Replicas, request: BuildRequest, reporter: &Reporter) -> Result<Build, Status> {
    let caps = request.engine.as_ref().and_then(|engine| engine.caps).unwrap_or_default();
    let disk_mib = TREES_ON_DISK * u64::from(caps.disk_mib());
    let job = SandboxJob { memory_mib: caps.memory_mib().into(), disk_mib, needs_gpu: false };
    let call = async |pod: Channel| reporter.follow(pod.builder().build(request).await?).await;
    jobs.in_a_job("build", DeploymentSpec { build_job: Some(job), ..DeploymentSpec::default() }, reporter, call).await
}
