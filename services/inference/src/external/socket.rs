//! JSON over HTTP to an external engine's Unix socket, within the caller's trace.

use std::path::PathBuf;
use std::time::Duration;

use async_stream::try_stream;
use futures::stream::BoxStream;
use gauntlet_engine::Error;
use gauntlet_spine::openai::error_message;
use gauntlet_spine::trace;
use reqwest::{RequestBuilder, Response};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio_util::bytes::BytesMut;
use tokio_util::codec::{Decoder, LinesCodec};

const HEALTH_TIMEOUT: Duration = Duration::from_secs(10);
/// Uvicorn closes a connection that has been idle for 5 s, and a request that is sent just then would be lost.
const IDLE_TIMEOUT: Duration = Duration::from_secs(2);
const BAD_REQUEST: u64 = 400;

#[derive(Clone)]
pub struct Socket(reqwest::Client);

impl Socket {
    pub fn new(path: PathBuf) -> reqwest::Result<Self> {
        reqwest::Client::builder().unix_socket(path).no_proxy().pool_idle_timeout(IDLE_TIMEOUT).build().map(Self)
    }

    pub async fn is_healthy(&self) -> bool {
        let response = self.0.get(url("/health")).timeout(HEALTH_TIMEOUT).send().await;
        response.is_ok_and(|response| response.status().is_success())
    }

    pub async fn get(&self, route: &str) -> Result<Value, Error> {
        self.read(self.send(self.0.get(url(route))).await?).await
    }

    pub async fn post(&self, route: &str, body: &Value) -> Result<Response, Error> {
        self.send(self.0.post(url(route)).json(body)).await
    }

    pub async fn call<T: DeserializeOwned>(&self, route: &str, body: &Value) -> Result<T, Error> {
        self.read(self.post(route, body).await?).await
    }

    /// Yields the data of each server-sent event, until `[DONE]`.
    pub fn events(self, route: &'static str, body: Value) -> BoxStream<'static, Result<Value, Error>> {
        Box::pin(try_stream! {
            let (mut response, mut lines, mut unread) = (self.post(route, &body).await?, LinesCodec::new(), BytesMut::new());
            let mut is_done = false;
            while let Some(bytes) = response.chunk().await.map_err(|_| Error::Stopped)? {
                unread.extend_from_slice(&bytes);
                while let Some(line) = lines.decode(&mut unread).map_err(malformed)? {
                    match line.strip_prefix("data:").map(str::trim) {
                        None => {}
                        Some("[DONE]") => is_done = true,
                        Some(data) => match serde_json::from_str::<Value>(data).map_err(malformed)? {
                            failure if failure.get("error").is_some() => {
                                Err(self.blame(failure["error"]["code"].as_u64(), error_message(&failure)).await)?
                            }
                            event => yield event,
                        },
                    }
                }
            }
            is_done.then_some(()).ok_or(Error::Stopped)?;
        })
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response, Error> {
        let response = request.header(trace::HEADER, trace::current()).send().await.map_err(|_| Error::Stopped)?;
        if response.status().is_success() {
            return Ok(response);
        }
        let (status, text) = (response.status().as_u16(), response.text().await.unwrap_or_default());
        let message = serde_json::from_str(&text).map_or(text, |body| error_message(&body));
        Err(self.blame(Some(status.into()), message).await)
    }

    async fn read<T: DeserializeOwned>(&self, response: Response) -> Result<T, Error> {
        serde_json::from_slice(&response.bytes().await.map_err(|_| Error::Stopped)?).map_err(malformed)
    }

    /// A failure counts against the model only if the engine is still healthy. Otherwise callers try again.
    async fn blame(&self, status: Option<u64>, message: String) -> Error {
        match status {
            Some(BAD_REQUEST) => Error::Invalid(format!("the engine refused the request: {message:.500}")),
            _ if self.is_healthy().await => Error::Decoding(format!("the engine failed: {message:.500}")),
            _ => Error::Stopped,
        }
    }
}

fn url(route: &str) -> String {
    format!("http://localhost{route}")
}

pub fn malformed(cause: impl std::fmt::Display) -> Error {
    Error::Decoding(format!("the engine's response cannot be read: {cause}"))
}
