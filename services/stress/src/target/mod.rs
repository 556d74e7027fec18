//! A server under test, whichever protocol it speaks.

mod address;
mod events;
mod grpc;
mod openai;
mod reply;
mod system_one;

use std::sync::Arc;
use std::time::Duration;

pub use address::Address;
use gauntlet_openai::says_out_of_memory;
use gauntlet_proto::v1::workload_row::Input;
use gauntlet_proto::v1::{FailureKind, Replica};
use gauntlet_requests::Invalid;
use gauntlet_spine::client::Channel;
pub use grpc::Grpc;
pub use reply::Reply;
use tokio::time::{Instant, timeout_at};

pub const DEFAULT_OUTPUT_TOKENS: u32 = 64;
/// The timeout of calls that are not part of the load, such as listing the models.
const METADATA_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_MESSAGE_CHARS: usize = 500;

#[derive(Clone, Debug)]
pub struct Request {
    /// An `Input::Prompt` is sent as it is, with no chat template.
    pub input: Input,
    pub max_tokens: Option<u32>,
    pub ignore_eos: bool,
    pub candidates: Option<u32>,
    pub temperature: Option<f64>,
    pub seed: u64,
}

impl Request {
    /// Whether a reply has the length that `ignore_eos` should have forced. Any multiple is accepted, since a server
    /// may generate more candidates than it returns.
    pub fn has_held_length(&self, tokens: u32) -> bool {
        let held = self.max_tokens.filter(|_| self.ignore_eos);
        held.is_none_or(|each| tokens >= each * self.candidates.unwrap_or(1) && tokens.is_multiple_of(each))
    }
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub kind: FailureKind,
    pub message: String,
}

impl Failure {
    pub fn new(kind: FailureKind, message: impl std::fmt::Display) -> Self {
        let failure = Self::of_kind(kind, message);
        Self { kind: if says_out_of_memory(&failure.message) { FailureKind::OutOfMemory } else { kind }, ..failure }
    }

    /// For a failure whose kind the server has stated.
    pub fn of_kind(kind: FailureKind, message: impl std::fmt::Display) -> Self {
        Self { kind, message: message.to_string().chars().take(MAX_MESSAGE_CHARS).collect() }
    }

    pub fn is_missing_route(&self) -> bool {
        ["HTTP 404", "HTTP 405"].iter().any(|status| self.message.starts_with(status))
    }

    /// Whether the key, the route or the protocol is wrong, so that no model was asked.
    pub fn is_misaddressed(&self) -> bool {
        let is_unauthorized = ["HTTP 401", "HTTP 403"].iter().any(|status| self.message.starts_with(status));
        is_unauthorized
            || self.is_missing_route() && !self.message.to_lowercase().contains("model")
            || self.message.starts_with("grpc-status header missing")
    }
}

#[tonic::async_trait]
pub trait Target: Send + Sync {
    /// Sends one request with no timeout. `send` adds the timeout.
    async fn exchange(&self, request: &Request) -> Result<Reply, Failure>;

    /// Lets the target adjust to the server. It is called after the first reply, and before any load.
    async fn adapt(&self) {}

    /// The models that the server lists, if they do not include the one that is asked for.
    async fn other_models(&self) -> Option<String> {
        None
    }

    /// How requests were changed to suit the server.
    fn warnings(&self) -> Vec<String> {
        Vec::new()
    }

    /// Returns the replica's details, which only Gauntlet's own servers report.
    async fn replica(&self) -> Option<Replica>;

    fn transport(&self, input: &Input) -> String;
}

impl dyn Target {
    /// The timeout counts from `due`. A request whose time ran out while it waited in the tester is not sent.
    pub async fn send(&self, request: &Request, due: Instant, timeout: Duration) -> Result<Reply, Failure> {
        let late = || Failure::new(FailureKind::Timeout, format!("no reply within {} s", timeout.as_secs_f64()));
        if due.elapsed() >= timeout {
            return Err(late());
        }
        timeout_at(due + timeout, self.exchange(request)).await.unwrap_or_else(|_| Err(late()))
    }
}

impl Address {
    /// Connects to the server. An empty `model` is set to the only one that an OpenAI-style server lists.
    pub async fn connect(&self, model: &mut String, api_key: Option<&str>) -> Result<Arc<dyn Target>, Invalid> {
        if self.is_grpc() {
            let channel =
                Channel::public(&self.authority(), api_key).map_err(|status| Invalid(status.message().into()))?;
            return Ok(Arc::new(Grpc::new(&channel, model)));
        }
        let target = openai::OpenAi::connect(self, model, api_key).await?;
        model.clone_from(&target.model);
        Ok(Arc::new(target))
    }
}
