//! Passes inference calls to one of the replicas of a live submission, or of a name's champion.

use futures::TryStreamExt;
use gauntlet_proto::v1::inference_service_server::InferenceService;
use gauntlet_proto::v1::*;
use gauntlet_spine::client;
use gauntlet_spine::streams::ResponseStream;
use tonic::{Request, Response, Status, Streaming};

use crate::balance::Open;
use crate::routes::Routes;

pub struct Inference(pub Routes);

/// A replica that dies mid-call shows as a transport error, which a client should see as UNAVAILABLE.
pub fn replica_error(status: Status) -> Status {
    if client::is_from_transport(&status) { Status::unavailable("the replica was lost; try again") } else { status }
}

/// Says which submission answered, which a caller of a name does not know.
fn served_by<T>(mut response: Response<T>, id: &str) -> Response<T> {
    if let Ok(id) = id.parse() {
        response.metadata_mut().insert("gauntlet-submission", id);
    }
    response
}

fn relay<T: Send + 'static>((response, open): (Response<Streaming<T>>, Open)) -> Response<ResponseStream<T>> {
    response.map(|stream| {
        Box::pin(stream.map_err(move |status| {
            let _held_until_the_stream_is_dropped = &open;
            replica_error(status)
        })) as ResponseStream<T>
    })
}

fn whole<T>((response, _): (Response<T>, Open)) -> Response<T> {
    response
}

macro_rules! pass_on {
    ($routes:expr, $method:ident, $request:expr) => {{
        let mut request = $request.into_inner();
        let champion = $routes.names.champion(&request.submission_id).await?;
        request.submission_id = champion.unwrap_or(request.submission_id);
        let request = &request;
        let call = |replica: client::Channel| async move { replica.inference().$method(request.clone()).await };
        let answer = $routes.call("submission_id", &request.submission_id, request, call).await;
        answer.map_err(replica_error).map(|(response, open)| (served_by(response, &request.submission_id), open))
    }};
}

#[tonic::async_trait]
impl InferenceService for Inference {
    type StreamChatStream = ResponseStream<StreamChatResponse>;
    type GenerateStream = ResponseStream<GenerateResponse>;

    async fn chat(&self, request: Request<ChatRequest>) -> Result<Response<ChatResponse>, Status> {
        pass_on!(self.0, chat, request).map(whole)
    }

    async fn stream_chat(&self, request: Request<ChatRequest>) -> Result<Response<Self::StreamChatStream>, Status> {
        pass_on!(self.0, stream_chat, request).map(relay)
    }

    async fn generate(&self, request: Request<GenerateRequest>) -> Result<Response<Self::GenerateStream>, Status> {
        pass_on!(self.0, generate, request).map(relay)
    }

    async fn score(&self, request: Request<ScoreRequest>) -> Result<Response<ScoreResponse>, Status> {
        pass_on!(self.0, score, request).map(whole)
    }

    async fn decide(&self, request: Request<DecideRequest>) -> Result<Response<DecideResponse>, Status> {
        pass_on!(self.0, decide, request).map(whole)
    }

    async fn get_replica(&self, request: Request<GetReplicaRequest>) -> Result<Response<Replica>, Status> {
        pass_on!(self.0, get_replica, request).map(whole)
    }
}
