//! Passes inference calls to one of the replicas of the submission that the dispatcher chooses.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use gauntlet_proto::v1::inference_service_server::InferenceService;
use gauntlet_proto::v1::stream_chat_response::Event;
use gauntlet_proto::v1::*;
use gauntlet_spine::caller::Caller;
use gauntlet_spine::client;
use gauntlet_spine::streams::ResponseStream;
use tonic::{Request, Response, Status, Streaming};

use crate::balance::Open;
use crate::dispatch::{Answer, Dispatcher, Target, Wanted, replica_error};
use crate::prefix::HasPrefix;

const FIELD: &str = "submission_id";

pub struct Inference(pub Arc<Dispatcher>);

impl<T> Answer for Response<T> {}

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
    ($self:expr, $method:ident, $request:expr, $target:expr) => {{
        let (mut request, target): (_, &Target) = ($request, $target);
        request.submission_id.clone_from(&target.id);
        let request = &request;
        let call = |replica: client::Channel| async move { replica.inference().$method(request.clone()).await };
        let answer = $self.0.routes.call(FIELD, &target.id, target.haste(), request, call).await;
        answer.map_err(replica_error).map(|(response, open)| (served_by(response, &target.id), open))
    }};
    ($self:expr, $method:ident, $request:expr) => {{
        let target = $self.0.champion(&$request.get_ref().submission_id).await?;
        pass_on!($self, $method, $request.into_inner(), &target)
    }};
}

/// Replicas have no use for the user's id, so it is taken out of the request.
fn parts(request: Request<ChatRequest>) -> (Caller, String, ChatRequest) {
    let (caller, mut chat) = (Caller::of(&request), request.into_inner());
    (caller, std::mem::take(&mut chat.user), chat)
}

impl Inference {
    async fn chat_with(&self, chat: &ChatRequest, target: Target) -> Result<Response<ChatResponse>, Status> {
        let response = pass_on!(self, chat, chat.clone(), &target).map(whole)?;
        Ok(response.map(|reply| ChatResponse { reply_id: target.reply_id, ..reply }))
    }

    async fn stream_with(
        &self,
        chat: &ChatRequest,
        target: Target,
    ) -> Result<Response<ResponseStream<StreamChatResponse>>, Status> {
        let mut response = pass_on!(self, stream_chat, chat.clone(), &target).map(relay)?;
        let first = if target.trial.is_some() { response.get_mut().try_next().await? } else { None };
        let mark = move |mut message: Result<StreamChatResponse, Status>| {
            match (&mut message, &target.trial) {
                (Ok(StreamChatResponse { event: Some(Event::Reply(reply)) }), _) => {
                    reply.reply_id.clone_from(&target.reply_id)
                }
                (Err(_), Some(trial)) => trial.failed("the last broke off"),
                _ => {}
            }
            message
        };
        Ok(response.map(|rest| stream::iter(first.map(Ok)).chain(rest).map(mark).boxed()))
    }
}

#[tonic::async_trait]
impl InferenceService for Inference {
    type StreamChatStream = ResponseStream<StreamChatResponse>;
    type GenerateStream = ResponseStream<GenerateResponse>;

    async fn chat(&self, request: Request<ChatRequest>) -> Result<Response<ChatResponse>, Status> {
        let (caller, user, chat) = &parts(request);
        let wanted = Wanted { field: FIELD, model: &chat.submission_id, user, caller };
        self.0.reply(wanted, || chat.prefix(), |target| self.chat_with(chat, target)).await
    }

    async fn stream_chat(&self, request: Request<ChatRequest>) -> Result<Response<Self::StreamChatStream>, Status> {
        let (caller, user, chat) = &parts(request);
        let wanted = Wanted { field: FIELD, model: &chat.submission_id, user, caller };
        self.0.reply(wanted, || chat.prefix(), |target| self.stream_with(chat, target)).await
    }

    async fn generate(&self, request: Request<GenerateRequest>) -> Result<Response<Self::GenerateStream>, Status> {
        pass_on!(self, generate, request).map(relay)
    }

    async fn score(&self, request: Request<ScoreRequest>) -> Result<Response<ScoreResponse>, Status> {
        pass_on!(self, score, request).map(whole)
    }

    async fn decide(&self, request: Request<DecideRequest>) -> Result<Response<DecideResponse>, Status> {
        pass_on!(self, decide, request).map(whole)
    }

    async fn get_replica(&self, request: Request<GetReplicaRequest>) -> Result<Response<Replica>, Status> {
        pass_on!(self, get_replica, request).map(whole)
    }
}
