//! The client stack, and the generated clients on top of it.

use std::error::Error;
use std::task::{Context, Poll};
use std::time::Duration;

use gauntlet_proto::paging;
use gauntlet_proto::v1::deployer_service_client::DeployerServiceClient;
use gauntlet_proto::v1::inference_service_client::InferenceServiceClient;
use gauntlet_proto::v1::intake_service_client::IntakeServiceClient;
use gauntlet_proto::v1::quantizer_service_client::QuantizerServiceClient;
use gauntlet_proto::v1::ranking_service_client::RankingServiceClient;
use gauntlet_proto::v1::stress_service_client::StressServiceClient;
use gauntlet_proto::v1::{
    Artifact, Deployment, ListDeploymentsRequest, ListSubmissionsRequest, QuantizeRequest, Submission, SubmissionStatus,
};
use tonic::body::Body;
use tonic::transport::{self, Endpoint};
use tonic::{Code, ConnectError, Request, Status};
use tower::Service;

use crate::streams::Reporter;
use crate::trace;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const KEEP_ALIVE: Duration = Duration::from_secs(30);
/// A full page of a list may be far larger than any request.
const MAX_RESPONSE_BYTES: usize = 256 << 20;

pub type Deployer = DeployerServiceClient<Channel>;
pub type Inference = InferenceServiceClient<Channel>;
pub type Intake = IntakeServiceClient<Channel>;
pub type Quantizer = QuantizerServiceClient<Channel>;
pub type Ranking = RankingServiceClient<Channel>;
pub type Stress = StressServiceClient<Channel>;

/// A connection that dials on first use, redials, notices a silent peer, and carries the current trace.
#[derive(Clone, Debug)]
pub struct Channel(transport::Channel);

macro_rules! clients {
    ($($name:ident: $client:ty),*) => {$(
        pub fn $name(&self) -> $client {
            <$client>::new(self.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES)
        }
    )*};
}

impl Channel {
    /// `address` is `host:port`, with or without `http://`.
    pub fn new(address: &str) -> Result<Self, Status> {
        let endpoint = Endpoint::from_shared(format!("http://{}", address.trim_start_matches("http://")))
            .map_err(|_| Status::invalid_argument(format!("{address:?} is not an address such as 127.0.0.1:7070")))?
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(KEEP_ALIVE)
            .keep_alive_timeout(KEEP_ALIVE);
        Ok(Self(endpoint.connect_lazy()))
    }

    clients!(deployer: Deployer, inference: Inference, intake: Intake, quantizer: Quantizer, ranking: Ranking, stress: Stress);
}

impl Service<http::Request<Body>> for Channel {
    type Response = http::Response<Body>;
    type Error = transport::Error;
    type Future = transport::channel::ResponseFuture;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, mut request: http::Request<Body>) -> Self::Future {
        if let Ok(traceparent) = http::HeaderValue::try_from(trace::current())
            && !traceparent.is_empty()
        {
            request.headers_mut().insert(trace::HEADER, traceparent);
        }
        self.0.call(request)
    }
}

/// A request that both sides give up on after `deadline`.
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

/// Whether the request never reached the peer.
pub fn never_connected(status: &Status) -> bool {
    std::iter::successors(status.source(), |&error| error.source()).any(|error| error.is::<ConnectError>())
}

/// Whether the peer was lost or busy, so that the failure says nothing of the request.
pub fn is_transient(status: &Status) -> bool {
    is_from_transport(status) || matches!(status.code(), Code::Unavailable | Code::ResourceExhausted)
}

/// Every submission with one of `statuses`, or every one if there are none.
pub async fn submissions(intake: &Intake, statuses: &[SubmissionStatus]) -> Result<Vec<Submission>, Status> {
    let statuses: Vec<i32> = statuses.iter().map(|&status| status.into()).collect();
    paging::all(|page_token| {
        let request =
            ListSubmissionsRequest { page_size: paging::MAX_PAGE_SIZE, page_token, statuses: statuses.clone() };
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
    use gauntlet_proto::v1::quantize_response::Event;
    let artifact = reporter.follow(quantizer.clone().quantize(request).await?, |response| match response.event? {
        Event::Progress(progress) => Some(Err(progress)),
        Event::Artifact(artifact) => Some(Ok(artifact)),
    });
    artifact.await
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
