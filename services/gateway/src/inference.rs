//! Routes inference to a live submission's replica.

use std::time::Duration;

use axum::Router;
use axum::body::Bytes;
use axum::extract::{Request as HttpRequest, State};
use axum::routing::post;
use futures::TryStreamExt;
use gauntlet_proto::v1::inference_service_server::InferenceService;
use gauntlet_proto::v1::*;
use gauntlet_spine::HttpError;
use gauntlet_spine::client::{self, Channel, Intake};
use gauntlet_spine::replicas::Replicas;
use gauntlet_spine::streams::ResponseStream;
use tonic::{Request, Response, Status, Streaming};

use crate::Upstreams;

/// How long a request waits for a replica that is being replaced.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct ReplicaRouter {
    intake: Intake,
    replicas: Replicas,
}

impl ReplicaRouter {
    pub fn new(upstreams: &Upstreams) -> Self {
        Self { intake: upstreams.intake.intake(), replicas: Replicas::new(upstreams.deployer.deployer()) }
    }

    async fn replica(&self, field: &str, id: &str) -> Result<Channel, Status> {
        if id.is_empty() {
            return Err(Status::invalid_argument(format!("{field}: must be the id of a submission")));
        }
        let status =
            self.intake.clone().get_submission(GetSubmissionRequest { id: id.into() }).await?.get_ref().status();
        if status != SubmissionStatus::Deployed {
            return Err(Status::failed_precondition(format!("the submission {id} is {status}, not deployed")));
        }
        self.replicas.ready(id, PATIENCE).await
    }

    async fn client(&self, submission_id: &str) -> Result<client::Inference, Status> {
        Ok(self.replica("submission_id", submission_id).await?.inference())
    }

    /// `model` names the submission.
    pub fn openai_routes(self) -> Router {
        #[derive(serde::Deserialize)]
        struct Named {
            #[serde(default)]
            model: String,
        }
        const PATH: &str = "/v1/completions";
        let complete = async |State(router): State<Self>, body: Bytes| {
            let named: Named = serde_json::from_slice(&body)
                .map_err(|error| Status::invalid_argument(format!("the body: {error}")))?;
            let request =
                HttpRequest::post(PATH).body(body.into()).map_err(|error| Status::internal(error.to_string()))?;
            Ok::<_, HttpError>(
                crate::forward(router.replica("model", &named.model).await?, "the replica", request).await?,
            )
        };
        Router::new().route(PATH, post(complete)).with_state(self)
    }
}

/// A replica that dies mid-call shows as a transport error, which a client should see as UNAVAILABLE.
fn replica_error(status: Status) -> Status {
    if client::is_from_transport(&status) { Status::unavailable("the replica was lost; try again") } else { status }
}

fn relay<T: Send + 'static>(
    call: Result<Response<Streaming<T>>, Status>,
) -> Result<Response<ResponseStream<T>>, Status> {
    Ok(Response::new(Box::pin(call.map_err(replica_error)?.into_inner().map_err(replica_error))))
}

#[tonic::async_trait]
impl InferenceService for ReplicaRouter {
    type StreamChatStream = ResponseStream<StreamChatResponse>;
    type GenerateStream = ResponseStream<GenerateResponse>;

    async fn chat(&self, request: Request<ChatRequest>) -> Result<Response<ChatResponse>, Status> {
        self.client(&request.get_ref().submission_id).await?.chat(request.into_inner()).await.map_err(replica_error)
    }

    async fn stream_chat(&self, request: Request<ChatRequest>) -> Result<Response<Self::StreamChatStream>, Status> {
        relay(self.client(&request.get_ref().submission_id).await?.stream_chat(request.into_inner()).await)
    }

    async fn generate(&self, request: Request<GenerateRequest>) -> Result<Response<Self::GenerateStream>, Status> {
        relay(self.client(&request.get_ref().submission_id).await?.generate(request.into_inner()).await)
    }

    async fn score(&self, request: Request<ScoreRequest>) -> Result<Response<ScoreResponse>, Status> {
        self.client(&request.get_ref().submission_id).await?.score(request.into_inner()).await.map_err(replica_error)
    }

    async fn get_replica(&self, request: Request<GetReplicaRequest>) -> Result<Response<Replica>, Status> {
        self.client(&request.get_ref().submission_id)
            .await?
            .get_replica(request.into_inner())
            .await
            .map_err(replica_error)
    }
}
