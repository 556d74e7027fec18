//! Any server with OpenAI's completions or chat completions, or with System One's `/v1/systemone`.

use std::net::SocketAddr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use gauntlet_openai::{Quirks, Refusal};
use gauntlet_proto::v1::workload_row::Input;
use gauntlet_proto::v1::{DecideRequest, FailureKind, Replica};
use gauntlet_requests::{Invalid, endpoint};
use gauntlet_spine::client::{Channel, root_cause};
use hyper_util::client::legacy::connect::HttpInfo;
use reqwest::header::{AUTHORIZATION, CONNECTION, CONTENT_TYPE, HeaderMap, HeaderValue, SERVER};
use reqwest::{Client, Response, StatusCode, Url};
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};

use super::events::StreamTimer;
use super::{Address, DEFAULT_OUTPUT_TOKENS, Failure, Grpc, METADATA_TIMEOUT, Reply, Request, Target, system_one};

const MAX_BODY_BYTES: usize = 1 << 20;
/// This is room for the answers to 2,048 questions with long options.
const MAX_ANSWERS_BYTES: usize = 64 << 20;
/// The status with which System One's servers say that they are overloaded.
const OVERLOADED: u16 = 529;
/// Only a connection whose response was read to its end can be used again.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(100);
/// Below the 5 s after which uvicorn and llama.cpp close an idle connection, so that no request races the closing.
const IDLE_TIMEOUT: Duration = Duration::from_secs(3);

pub struct OpenAi {
    pub model: String,
    client: Client,
    address: Address,
    chat_url: Url,
    completions_url: Url,
    system_one_url: Url,
    models_url: Url,
    api_key: Option<String>,
    quirks: Quirks,
    /// Whether the last reply reported a queue time, as Gauntlet's servers do. They also serve gRPC on the same port.
    seems_ours: AtomicBool,
    /// The local address of the connection that carried the first stream.
    first_connection: OnceLock<Option<SocketAddr>>,
    reuses_connections: AtomicBool,
}

impl OpenAi {
    pub async fn connect(address: &Address, model: &str, api_key: Option<&str>) -> Result<Self, Invalid> {
        let mut headers = HeaderMap::new();
        if let Some(key) = api_key {
            let bearer = HeaderValue::try_from(format!("Bearer {key}"));
            let mut bearer =
                bearer.map_err(|_| Invalid("the API key has characters that no header may hold".into()))?;
            bearer.set_sensitive(true);
            headers.insert(AUTHORIZATION, bearer);
        }
        // A proxy, redirect or retry would be measured as if it were the server. HTTP/2 would put all requests on
        // one connection, where those over its limit of streams wait unseen.
        let client = Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none()).http1_only();
        let client = client.retry(reqwest::retry::never()).pool_idle_timeout(IDLE_TIMEOUT).default_headers(headers);
        let route = |route| address.url.join(route).map_err(|error| Invalid(format!("url: {error}")));
        let mut target = Self {
            model: model.to_owned(),
            client: client.build().map_err(|error| Invalid(format!("url: {}", root_cause(&error))))?,
            address: address.clone(),
            chat_url: route("chat/completions")?,
            completions_url: route("completions")?,
            system_one_url: route("systemone")?,
            models_url: route("models")?,
            first_connection: OnceLock::new(),
            reuses_connections: AtomicBool::new(true),
            api_key: api_key.map(str::to_owned),
            quirks: Quirks::default(),
            seems_ours: AtomicBool::new(false),
        };
        if model.is_empty() {
            target.model = target.only_model().await?;
        }
        Ok(target)
    }

    async fn model_names(&self) -> Vec<String> {
        let fetch = async { serde_json::from_slice(&body_of(self.list_models().await?).await).ok() };
        let list: Value = timeout(METADATA_TIMEOUT, fetch).await.ok().flatten().unwrap_or_default();
        list["data"].as_array().into_iter().flatten().filter_map(|it| Some(it["id"].as_str()?.to_owned())).collect()
    }

    /// A server that lists no models may accept any name, so "default" is tried. If it is refused, the error will say
    /// so.
    async fn only_model(&self) -> Result<String, Invalid> {
        let names = self.model_names().await;
        match &names[..] {
            [] => Ok("default".into()),
            [only] => Ok(only.clone()),
            _ => Err(Invalid(format!("model: the server has several, so name one: {:.500}", names.join(", ")))),
        }
    }

    async fn list_models(&self) -> Option<Response> {
        self.client.get(self.models_url.clone()).send().await.ok()
    }

    fn url(&self, input: &Input) -> &Url {
        match input {
            Input::Prompt(_) => &self.completions_url,
            Input::Chat(_) => &self.chat_url,
            Input::Decide(_) => &self.system_one_url,
        }
    }

    fn body(&self, request: &Request) -> Value {
        let mut body = json!({
            "model": self.model,
            "max_tokens": request.max_tokens.unwrap_or(DEFAULT_OUTPUT_TOKENS),
            "seed": request.seed,
            "stream": true,
            "stream_options": {"include_usage": true},
        });
        let (field, input) = match &request.input {
            Input::Prompt(prompt) => ("prompt", json!(prompt)),
            Input::Chat(chat) => ("messages", endpoint::messages(chat)),
            Input::Decide(decide) => return system_one::body(&self.model, decide),
        };
        let optional = [
            ("ignore_eos", request.ignore_eos.then_some(json!(true))),
            // A submission's own stopping words would end the reply too.
            ("stop", (request.ignore_eos && self.seems_ours.load(Ordering::Relaxed)).then_some(json!([]))),
            ("n", request.candidates.map(Value::from)),
            ("temperature", request.temperature.map(Value::from)),
        ];
        body[field] = input;
        optional
            .into_iter()
            .filter_map(|(field, value)| Some((field, value?)))
            .for_each(|(field, it)| body[field] = it);
        body
    }

    /// Retries only if the server refused the request's form. A busy server's refusal is a result, and is not retried.
    async fn post(&self, request: &Request) -> Result<Response, Failure> {
        let (url, body) = (self.url(&request.input), self.body(request));
        Ok(self.quirks.send(&body, |body| self.post_once(url, body)).await??.1)
    }

    async fn post_once(&self, url: &Url, body: Value) -> Result<Result<Response, Refusal>, Failure> {
        let mut post = self.client.post(url.clone()).json(&body);
        if !self.reuses_connections.load(Ordering::Relaxed) {
            post = post.header(CONNECTION, "close");
        }
        let response = post.send().await.map_err(lost)?;
        if response.status().is_success() {
            return Ok(Ok(response));
        }
        let (status, headers) = (response.status(), response.headers().clone());
        let body = self.without_key(&String::from_utf8_lossy(&body_of(response).await));
        Ok(Err(Refusal::new(status, &headers, &body)))
    }

    fn without_key(&self, text: &str) -> String {
        self.api_key.as_ref().map_or_else(|| text.into(), |key| text.replace(key, "[key]"))
    }

    async fn ask(&self, request: &Request, questions: &DecideRequest) -> Result<Reply, Failure> {
        let mut response = self.post_once(&self.system_one_url, self.body(request)).await??;
        let header = |name: &str| response.headers().get(name).and_then(|value| value.to_str().ok()).map(str::to_owned);
        let (server, timing, mut body) = (header(SERVER.as_str()), header("server-timing"), Vec::new());
        self.first_connection.get_or_init(|| connection_of(&response));
        while let Some(bytes) = response.chunk().await.map_err(lost)? {
            body.extend(bytes);
            if body.len() > MAX_ANSWERS_BYTES {
                return Err(Failure::new(FailureKind::Malformed, "the reply is far larger than was asked for"));
            }
        }
        let mut reply = system_one::reply(questions, &body, timing.as_deref().unwrap_or_default())?;
        reply.server_stats.version = server;
        // Other servers report a queue time too, but in that header.
        self.seems_ours.store(reply.server_stats.queue_ms.is_some() && timing.is_none(), Ordering::Relaxed);
        Ok(reply)
    }

    async fn stream(&self, request: &Request) -> Result<Reply, Failure> {
        let mut response = self.post(request).await?;
        let header = |name| response.headers().get(name).and_then(|value| value.to_str().ok()).map(str::to_owned);
        let (server, content_type) = (header(SERVER), header(CONTENT_TYPE).unwrap_or_default());
        if content_type.starts_with("application/json") || content_type.starts_with("text/html") {
            return Err(Failure::new(
                FailureKind::Malformed,
                format!("it sent {content_type}, not a stream of events"),
            ));
        }
        self.first_connection.get_or_init(|| connection_of(&response));
        let mut events = StreamTimer::default();
        while let Some(bytes) = response.chunk().await.map_err(lost)? {
            events.read(&bytes, Instant::now())?;
            if events.is_done() {
                _ = timeout(DRAIN_TIMEOUT, response.chunk()).await;
                break;
            }
        }
        let mut reply = events.finish()?;
        reply.server_stats.version =
            [server, reply.server_stats.version].into_iter().flatten().reduce(|a, b| format!("{a} {b}"));
        self.seems_ours.store(reply.server_stats.queue_ms.is_some(), Ordering::Relaxed);
        Ok(reply)
    }
}

#[tonic::async_trait]
impl Target for OpenAi {
    async fn exchange(&self, request: &Request) -> Result<Reply, Failure> {
        let reply = match &request.input {
            Input::Decide(questions) => self.ask(request, questions).await,
            _ => self.stream(request).await,
        };
        reply.map_err(|failure| Failure { message: self.without_key(&failure.message), ..failure })
    }

    fn warnings(&self) -> Vec<String> {
        self.quirks.warnings()
    }

    /// Finds out whether the server keeps connections open. llama.cpp closes one after each stream without saying so,
    /// and a request that raced the closing would count as dropped.
    async fn adapt(&self) {
        // Another task returns the connection to the pool, so this waits for it.
        tokio::time::sleep(DRAIN_TIMEOUT).await;
        let next = timeout(METADATA_TIMEOUT, self.list_models()).await.ok().flatten();
        let was_kept = next.is_some_and(|next| self.first_connection.get() == Some(&connection_of(&next)));
        self.reuses_connections.store(was_kept, Ordering::Relaxed);
    }

    async fn other_models(&self) -> Option<String> {
        let names = self.model_names().await;
        (!names.is_empty() && !names.contains(&self.model)).then(|| format!("{:.500}", names.join(", ")))
    }

    async fn replica(&self) -> Option<Replica> {
        let speaks_grpc = self.seems_ours.load(Ordering::Relaxed) && self.address.url.scheme() == "http";
        Grpc::new(
            &Channel::public(&speaks_grpc.then(|| self.address.authority())?, self.api_key.as_deref()).ok()?,
            &self.model,
        )
        .replica()
        .await
    }

    fn transport(&self, input: &Input) -> String {
        let (url, streamed) = (self.url(input), if matches!(input, Input::Decide(_)) { "" } else { "streamed " });
        let tls = if url.scheme() == "https" { " over TLS" } else { "" };
        let fresh = if self.reuses_connections.load(Ordering::Relaxed) { "" } else { ", a new connection for each" };
        format!("HTTP/1.1{tls}, {streamed}{}{fresh}", url.path())
    }
}

fn connection_of(response: &Response) -> Option<SocketAddr> {
    response.extensions().get().map(HttpInfo::local_addr)
}

async fn body_of(mut response: Response) -> Vec<u8> {
    let mut body = Vec::new();
    while body.len() < MAX_BODY_BYTES
        && let Ok(Some(bytes)) = response.chunk().await
    {
        body.extend(bytes);
    }
    body
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        let kind = match refusal.status {
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => FailureKind::Overloaded,
            status if status.as_u16() == OVERLOADED => FailureKind::Overloaded,
            StatusCode::REQUEST_TIMEOUT | StatusCode::GATEWAY_TIMEOUT => FailureKind::Timeout,
            status if status.is_server_error() => FailureKind::ServerError,
            _ => FailureKind::Rejected,
        };
        Self::new(kind, refusal)
    }
}

fn lost(error: reqwest::Error) -> Failure {
    Failure::new(if error.is_connect() { FailureKind::Unreachable } else { FailureKind::Dropped }, root_cause(&error))
}
