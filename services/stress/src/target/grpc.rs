//! A Gauntlet replica or gateway, called over gRPC.

use gauntlet_proto::v1::workload_row::Input;
use gauntlet_proto::v1::*;
use gauntlet_spine::client::{self, Channel, Inference, root_cause};
use tokio::time::Instant;
use tonic::{Code, Status};

use super::reply::ServerStats;
use super::{Failure, METADATA_TIMEOUT, Reply, Request, Target};

/// An input limit so high that only the model's context limits a raw prompt.
const ANY_LENGTH: i32 = 1 << 20;

pub struct Grpc {
    client: Inference,
    submission_id: String,
}

impl Grpc {
    pub fn new(channel: &Channel, submission_id: &str) -> Self {
        Self { client: channel.inference(), submission_id: submission_id.to_owned() }
    }

    async fn chat(&self, request: ChatRequest) -> Result<Reply, Failure> {
        use stream_chat_response::Event;
        let (mut events, mut reply) = (self.client.clone().stream_chat(request).await?.into_inner(), Reply::default());
        while let Some(response) = events.message().await? {
            match response.event {
                Some(Event::Delta(delta)) => {
                    reply.add(delta.index as usize, &(delta.reasoning_content + &delta.text), Instant::now())?
                }
                Some(Event::Reply(whole)) => {
                    reply.chosen = Some(whole.reply);
                    end(&mut reply, whole.usage);
                }
                None => {}
            }
        }
        whole(reply)
    }

    async fn generate(&self, request: GenerateRequest) -> Result<Reply, Failure> {
        use generate_response::Event;
        let (mut events, mut reply) = (self.client.clone().generate(request).await?.into_inner(), Reply::default());
        while let Some(response) = events.message().await? {
            match response.event {
                Some(Event::Delta(delta)) => reply.add(delta.index as usize, &delta.text, Instant::now())?,
                Some(Event::Usage(usage)) => end(&mut reply, Some(usage)),
                None => {}
            }
        }
        whole(reply)
    }

    async fn decide(&self, request: DecideRequest) -> Result<Reply, Failure> {
        let (response, mut reply) = (self.client.clone().decide(request).await?.into_inner(), Reply::default());
        end(&mut reply, response.usage);
        reply.decisions = response.decisions;
        Ok(reply)
    }
}

#[tonic::async_trait]
impl Target for Grpc {
    async fn exchange(&self, request: &Request) -> Result<Reply, Failure> {
        let (submission_id, seed, ignore_eos) = (self.submission_id.clone(), Some(request.seed), request.ignore_eos);
        let params = GenerationParams {
            max_output_tokens: request.max_tokens.map(u32::cast_signed),
            best_of: request.candidates.map(u32::cast_signed),
            temperature: request.temperature,
            stopping_words: ignore_eos.then(StoppingWords::default),
            ..GenerationParams::default()
        };
        match request.input.clone() {
            Input::Chat(chat) => {
                let own = ChatSettings { generation_params: chat.generation_params.clone(), formatter: None };
                let over = ChatSettings { generation_params: Some(params), formatter: None };
                let generation_params = gauntlet_requests::overlay(&own, over).generation_params;
                self.chat(ChatRequest { submission_id, generation_params, seed, ignore_eos, ..chat }).await
            }
            Input::Prompt(prompt) => {
                let (best_of, max_input_tokens) = (params.best_of.or(Some(1)), Some(ANY_LENGTH));
                let generation_params = Some(GenerationParams { best_of, max_input_tokens, ..params });
                self.generate(GenerateRequest { submission_id, prompt, generation_params, seed, ignore_eos }).await
            }
            Input::Decide(decide) => self.decide(DecideRequest { submission_id, ..decide }).await,
        }
    }

    async fn replica(&self) -> Option<Replica> {
        let request = client::within(METADATA_TIMEOUT, GetReplicaRequest { submission_id: self.submission_id.clone() });
        Some(self.client.clone().get_replica(request).await.ok()?.into_inner())
    }

    fn transport(&self, input: &Input) -> String {
        let method = match input {
            Input::Chat(_) => "StreamChat",
            Input::Prompt(_) => "Generate",
            Input::Decide(_) => "Decide",
        };
        format!("gRPC on one connection, {method}")
    }
}

fn end(reply: &mut Reply, usage: Option<Usage>) {
    let usage = usage.unwrap_or_default();
    reply.end = Instant::now();
    reply.server_stats = ServerStats {
        input_tokens: Some(usage.input_tokens),
        cached_tokens: Some(usage.cached_tokens),
        output_tokens: Some(usage.output_tokens),
        queue_ms: Some(usage.queue_seconds * 1000.0),
        compute_ms: Some(usage.compute_seconds * 1000.0),
        version: None,
    };
}

fn whole(reply: Reply) -> Result<Reply, Failure> {
    let has_ended = reply.server_stats.output_tokens.is_some();
    has_ended
        .then_some(reply)
        .ok_or_else(|| Failure::new(FailureKind::Dropped, "the stream ended before the reply did"))
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        if client::is_from_transport(&status) {
            let kind = if client::never_connected(&status) { FailureKind::Unreachable } else { FailureKind::Dropped };
            return Self::new(kind, root_cause(&status));
        }
        let kind = match status.code() {
            _ if gauntlet_spine::out_of_memory::is_cause_of(&status) => FailureKind::OutOfMemory,
            Code::DeadlineExceeded => FailureKind::Timeout,
            Code::ResourceExhausted | Code::Unavailable => FailureKind::Overloaded,
            Code::Internal | Code::Unknown | Code::DataLoss | Code::Aborted | Code::Cancelled => {
                FailureKind::ServerError
            }
            _ => FailureKind::Rejected,
        };
        // The gateway's errors say `submission_id` for the field that a plan calls `model`.
        Self::of_kind(kind, status.message().replacen("submission_id: ", "model: ", 1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lack_of_memory_is_known_by_its_trailer_and_not_by_its_words() {
        let kind = |status: Status| Failure::from(status).kind;
        assert_eq!(kind(gauntlet_spine::out_of_memory::mark(Status::internal("full"))), FailureKind::OutOfMemory);
        assert_eq!(kind(Status::invalid_argument("\"out of memory\" is no option")), FailureKind::Rejected);
    }
}
