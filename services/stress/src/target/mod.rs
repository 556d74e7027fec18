//! A server under test, whichever protocol it speaks.

mod events;
mod grpc;
mod openai;
mod reply;

use std::sync::Arc;
use std::time::Duration;

use gauntlet_chat::Invalid;
use gauntlet_proto::v1::workload_row::Input;
use gauntlet_proto::v1::{FailureKind, Replica, TextApi};
use gauntlet_spine::client::Channel;
pub use grpc::Grpc;
pub use reply::Reply;
use reqwest::Url;
use tokio::time::{Instant, timeout_at};

/// For what is asked of a server besides the load.
const ASIDE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_MESSAGE_CHARS: usize = 500;

#[derive(Clone, Debug)]
pub struct Request {
    /// A prompt here is a raw one.
    pub input: Input,
    pub max_tokens: Option<u32>,
    pub ignore_eos: bool,
    pub candidates: Option<u32>,
    pub temperature: Option<f64>,
    pub seed: u64,
}

impl Request {
    /// Whether a reply of `tokens` is as long as it had to be. A server may write more candidates than it shows.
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
    /// Servers have no status for running out of memory, so that is told from their words.
    pub fn new(kind: FailureKind, message: impl std::fmt::Display) -> Self {
        let message: String = message.to_string().chars().take(MAX_MESSAGE_CHARS).collect();
        Self { kind: if says_out_of_memory(&message) { FailureKind::OutOfMemory } else { kind }, message }
    }

    pub fn is_missing_route(&self) -> bool {
        ["HTTP 404", "HTTP 405"].iter().any(|status| self.message.starts_with(status))
    }

    /// Whether the key, the route or the protocol is wrong, so that no model was asked.
    pub fn is_wrong_door(&self) -> bool {
        let is_unauthorized = ["HTTP 401", "HTTP 403"].iter().any(|status| self.message.starts_with(status));
        is_unauthorized
            || self.is_missing_route() && !self.message.to_lowercase().contains("model")
            || self.message.starts_with("grpc-status header missing")
    }
}

pub fn says_out_of_memory(message: &str) -> bool {
    let message = message.to_lowercase();
    ["out of memory", "outofmemory", "failed to allocate"].iter().any(|words| message.contains(words))
}

#[tonic::async_trait]
pub trait Target: Send + Sync {
    /// Has no limit on time of its own.
    async fn exchange(&self, request: &Request) -> Result<Reply, Failure>;

    /// Is called after the first reply, and before any load.
    async fn adapt(&self) {}

    /// The models that the server lists, if they do not include the one that is asked for.
    async fn other_models(&self) -> Option<String> {
        None
    }

    /// Only our own servers tell.
    async fn replica(&self) -> Option<Replica>;

    fn transport(&self, input: &Input) -> String;
}

impl dyn Target {
    /// A request that has waited out its time in the tester is not sent.
    pub async fn send(&self, request: &Request, due: Instant, timeout: Duration) -> Result<Reply, Failure> {
        let late = || Failure::new(FailureKind::Timeout, format!("no reply within {} s", timeout.as_secs_f64()));
        if due.elapsed() >= timeout {
            return Err(late());
        }
        timeout_at(due + timeout, self.exchange(request)).await.unwrap_or_else(|_| Err(late()))
    }
}

/// `grpc://host:port` or `host:port` for our gRPC, and `http://` or `https://` for OpenAI's API.
#[derive(Clone, Debug)]
pub struct Address {
    url: Url,
    /// What the URL's own path asks for.
    pub api: TextApi,
}

impl std::str::FromStr for Address {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let invalid = |problem: &str| Invalid(format!("url: {problem}"));
        let whole = if text.contains("://") { text.to_owned() } else { format!("grpc://{text}") };
        let mut url = Url::parse(&whole).map_err(|error| invalid(&error.to_string()))?;
        if !url.username().is_empty() || url.password().is_some() || url.query().is_some() {
            return Err(invalid("it is written into the report, so it may hold no user, password or query"));
        }
        let path = url.path().trim_end_matches('/').to_owned();
        match url.scheme() {
            "grpc" if url.port().is_some() && path.is_empty() => return Ok(Self { url, api: TextApi::Unspecified }),
            "http" | "https" => {}
            _ => return Err(invalid("expected http://host:port for OpenAI's API, or grpc://host:port for Gauntlet's")),
        }
        let routes = [("/chat/completions", TextApi::Chat), ("/completions", TextApi::Completions)];
        let named = routes.into_iter().find_map(|(route, api)| Some((path.strip_suffix(route)?, api)));
        let (base, api) = named.unwrap_or((&path, TextApi::Unspecified));
        let is_version = |part: &str| matches!(part.as_bytes(), [b'v', b'0'..=b'9', ..]);
        let is_whole = named.is_some() || base.split('/').any(is_version);
        url.set_path(&if is_whole { format!("{base}/") } else { format!("{base}/v1/") });
        Ok(Self { url, api })
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.url.as_str().trim_end_matches('/'))
    }
}

impl Address {
    pub fn is_grpc(&self) -> bool {
        self.url.scheme() == "grpc"
    }

    /// `host:port`.
    pub fn authority(&self) -> String {
        format!("{}:{}", self.url.host_str().unwrap_or_default(), self.url.port_or_known_default().unwrap_or_default())
    }

    /// An empty `model` becomes the only one that the server lists.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_may_be_written_as_any_client_takes_it() {
        for (given, base, api) in [
            ("http://127.0.0.1:8000", "http://127.0.0.1:8000/v1", TextApi::Unspecified),
            ("HTTP://127.0.0.1:8000/v1/", "http://127.0.0.1:8000/v1", TextApi::Unspecified),
            ("https://localhost/team/v1/chat/completions", "https://localhost/team/v1", TextApi::Chat),
            ("http://localhost/completions", "http://localhost", TextApi::Completions),
            ("localhost:7070", "grpc://localhost:7070", TextApi::Unspecified),
        ] {
            let address: Address = given.parse().unwrap();
            assert_eq!((address.to_string().as_str(), address.api), (base, api));
        }
        for wrong in ["", "localhost", "ftp://localhost:1", "localhost:1/v1", "http://me:secret@localhost"] {
            let Invalid(message) = wrong.parse::<Address>().unwrap_err();
            assert!(message.starts_with("url: ") && !message.contains("secret"), "{message}");
        }
    }
}
