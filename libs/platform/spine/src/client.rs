//! The generated clients, on a [`Channel`].

use std::error::Error;
use std::time::Duration;

use gauntlet_proto::paging;
use gauntlet_proto::v1::access_service_client::AccessServiceClient;
use gauntlet_proto::v1::builder_service_client::BuilderServiceClient;
use gauntlet_proto::v1::campaign_service_client::CampaignServiceClient;
use gauntlet_proto::v1::deployer_service_client::DeployerServiceClient;
use gauntlet_proto::v1::inference_service_client::InferenceServiceClient;
use gauntlet_proto::v1::intake_service_client::IntakeServiceClient;
use gauntlet_proto::v1::quantizer_service_client::QuantizerServiceClient;
use gauntlet_proto::v1::race_service_client::RaceServiceClient;
use gauntlet_proto::v1::ranking_service_client::RankingServiceClient;
use gauntlet_proto::v1::signal_service_client::SignalServiceClient;
use gauntlet_proto::v1::standings_service_client::StandingsServiceClient;
use gauntlet_proto::v1::stress_service_client::StressServiceClient;
use gauntlet_proto::v1::tenant_service_client::TenantServiceClient;
use gauntlet_proto::v1::trainer_service_client::TrainerServiceClient;
use gauntlet_proto::v1::training_service_client::TrainingServiceClient;
use gauntlet_proto::v1::voter_service_client::VoterServiceClient;
use gauntlet_proto::v1::{
    Artifact, Deployment, ListDeploymentsRequest, ListRoundsRequest, ListSubmissionsRequest, QuantizeRequest, Round,
    Submission, SubmissionStatus,
};
use tonic::{Code, ConnectError, Request, Status};

pub use crate::channel::Channel;
use crate::streams::Reporter;

/// A full page of a list may be far larger than any request.
const MAX_RESPONSE_BYTES: usize = 256 << 20;

pub type Access = AccessServiceClient<Channel>;
pub type Builder = BuilderServiceClient<Channel>;
pub type Campaigns = CampaignServiceClient<Channel>;
pub type Deployer = DeployerServiceClient<Channel>;
pub type Inference = InferenceServiceClient<Channel>;
pub type Intake = IntakeServiceClient<Channel>;
pub type Quantizer = QuantizerServiceClient<Channel>;
pub type Races = RaceServiceClient<Channel>;
pub type Ranking = RankingServiceClient<Channel>;
pub type Signals = SignalServiceClient<Channel>;
pub type Standings = StandingsServiceClient<Channel>;
pub type Stress = StressServiceClient<Channel>;
pub type Tenants = TenantServiceClient<Channel>;
pub type Trainer = TrainerServiceClient<Channel>;
pub type Trainings = TrainingServiceClient<Channel>;
pub type Voters = VoterServiceClient<Channel>;

macro_rules! clients {
    ($($name:ident: $client:ty),*) => {$(
        pub fn $name(&self) -> $client {
            <$client>::new(self.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES)
        }
    )*};
}

impl Channel {
    clients!(access: Access, deployer: Deployer, inference: Inference, intake: Intake, quantizer: Quantizer, ranking: Ranking, stress: Stress);
    clients!(builder: Builder, campaigns: Campaigns, races: Races, standings: Standings, tenants: Tenants);
    clients!(signals: Signals, trainer: Trainer, trainings: Trainings, voters: Voters);
}

/// Builds a request that both the client and the server abandon after `deadline`.
pub fn within<T>(deadline: Duration, message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.set_timeout(deadline);
    request
}

/// Whether a call ran out of time. The client's own timer reports that as CANCELLED.
pub fn timed_out(status: &Status) -> bool {
    status.code() == Code::DeadlineExceeded || status.message() == tonic::TimeoutExpired(()).to_string()
}

/// Whether the connection failed. A status that the peer sent has no source.
pub fn is_from_transport(status: &Status) -> bool {
    status.source().is_some() && !timed_out(status)
}

/// Returns the message of an error's innermost cause.
pub fn root_cause(error: &dyn Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

/// Whether the request never reached the peer.
pub fn never_connected(status: &Status) -> bool {
    std::iter::successors(status.source(), |&error| error.source()).any(|error| error.is::<ConnectError>())
}

/// Whether the peer was unreachable or overloaded. Such a failure does not mean that the request was wrong.
pub fn is_transient(status: &Status) -> bool {
    is_from_transport(status) || matches!(status.code(), Code::Unavailable | Code::ResourceExhausted)
}

/// Lists every submission that has one of `statuses`. An empty `statuses` lists them all.
pub async fn submissions(intake: &Intake, statuses: &[SubmissionStatus]) -> Result<Vec<Submission>, Status> {
    let statuses: Vec<i32> = statuses.iter().map(|&status| status.into()).collect();
    paging::all(|page_token| {
        let request = ListSubmissionsRequest {
            page_size: paging::MAX_PAGE_SIZE,
            page_token,
            statuses: statuses.clone(),
            ..Default::default()
        };
        let mut intake = intake.clone();
        async move {
            let page = intake.list_submissions(request).await?.into_inner();
            Ok((page.submissions, page.next_page_token))
        }
    })
    .await
}

pub async fn quantize(
    quantizer: &Quantizer,
    request: QuantizeRequest,
    reporter: &Reporter,
) -> Result<Artifact, Status> {
    reporter.follow(quantizer.clone().quantize(request).await?).await
}

/// The error that `service` returns when it was started without the campaigns service's address.
pub fn no_engine_track(service: &str) -> Status {
    Status::failed_precondition(format!(
        "this platform has no engine track: start gauntlet-campaigns, and give its address to {service} as --campaigns"
    ))
}

pub async fn rounds(campaigns: &Campaigns, campaign: &str) -> Result<Vec<Round>, Status> {
    paging::all(|page_token| {
        let request = ListRoundsRequest { campaign: campaign.into(), page_token, ..ListRoundsRequest::default() };
        let mut campaigns = campaigns.clone();
        async move {
            let page = campaigns.list_rounds(request).await?.into_inner();
            Ok((page.rounds, page.next_page_token))
        }
    })
    .await
}

pub async fn deployments(deployer: &Deployer) -> Result<Vec<Deployment>, Status> {
    paging::all(|page_token| {
        let request = ListDeploymentsRequest { page_size: paging::MAX_PAGE_SIZE, page_token };
        let mut deployer = deployer.clone();
        async move {
            let page = deployer.list_deployments(request).await?.into_inner();
            Ok((page.deployments, page.next_page_token))
        }
    })
    .await
}
