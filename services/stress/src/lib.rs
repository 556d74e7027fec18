//! Measures deployments: the check that lets a submission go live, and its latency profile.

mod check;
mod profile;
mod target;

use std::time::Duration;

use gauntlet_proto::v1::stress_service_server::{StressService, StressServiceServer};
use gauntlet_proto::v1::*;
use gauntlet_spine::Server;
use gauntlet_spine::client::Channel;
use gauntlet_spine::replicas::Replicas;
use gauntlet_spine::streams::{ResponseStream, with_progress};
use tonic::{Request, Response, Status};

#[derive(Clone, clap::Args)]
#[group(id = "stress")]
pub struct Config {
    /// How long each request of the stress check and the latency profile may take
    #[arg(long, env = "GAUNTLET_REQUEST_DEADLINE", default_value = "120", value_name = "SECONDS", value_parser = clap::value_parser!(u32).range(1..))]
    pub request_deadline: u32,
}

pub fn server(config: &Config, deployer: &Channel) -> Server {
    let stress = Stress {
        replicas: Replicas::new(deployer.deployer()),
        deadline: Duration::from_secs(config.request_deadline.into()),
    };
    Server::new("stress").grpc(StressServiceServer::new(stress))
}

#[derive(Clone)]
struct Stress {
    replicas: Replicas,
    deadline: Duration,
}

#[tonic::async_trait]
impl StressService for Stress {
    type RunCheckStream = ResponseStream<RunCheckResponse>;
    type RunProfileStream = ResponseStream<RunProfileResponse>;

    async fn run_check(&self, request: Request<RunCheckRequest>) -> Result<Response<Self::RunCheckStream>, Status> {
        use run_check_response::Event;
        let (stress, id) = (self.clone(), request.into_inner().deployment_id);
        Ok(Response::new(with_progress(
            |progress| RunCheckResponse { event: Some(Event::Progress(progress)) },
            async move |reporter| {
                Ok(RunCheckResponse { event: Some(Event::Check(stress.check(&id, &reporter).await?)) })
            },
        )))
    }

    async fn run_profile(
        &self,
        request: Request<RunProfileRequest>,
    ) -> Result<Response<Self::RunProfileStream>, Status> {
        use run_profile_response::Event;
        let (stress, request) = (self.clone(), request.into_inner());
        let budget = gauntlet_chat::latency_budget("budget_seconds", request.budget_seconds);
        let budget = budget.map_err(|error| Status::invalid_argument(error.0))?;
        Ok(Response::new(with_progress(
            |progress| RunProfileResponse { event: Some(Event::Progress(progress)) },
            async move |reporter| {
                let profile = stress.profile(&request.deployment_id, budget, &reporter).await?;
                Ok(RunProfileResponse { event: Some(Event::LatencyProfile(profile)) })
            },
        )))
    }
}
