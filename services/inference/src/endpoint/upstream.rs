//! Gets one reply from an endpoint's server, which may be busy or may refuse parts of the request.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use gauntlet_openai::{Choice, Chunk, EventStream, Quirks, Refusal, Usage, says_out_of_memory};
use gauntlet_requests::endpoint::Address;
use gauntlet_spine::{back_off, out_of_memory};
use reqwest::header::CONTENT_TYPE;
use serde_json::Value;
use tokio::time::{Instant, sleep_until};
use tonic::Status;

const MAX_BODY_BYTES: usize = 8 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const REPLY_TIMEOUT: Duration = Duration::from_secs(100);
/// The first back-off for a busy server that sends no `Retry-After`, and the shortest wait for one that does.
const LEAST_WAIT: Duration = Duration::from_millis(250);
/// A longer `Retry-After` is capped at this.
const LONGEST_WAIT: Duration = Duration::from_secs(600);
const LEAST_CUT_TOKENS: usize = 128;

pub struct Upstream {
    client: reqwest::Client,
    pub address: Address,
    /// Read for each request, so that a key can be replaced.
    key_file: Option<PathBuf>,
    pub quirks: Quirks,
    /// A rate limit applies to the whole account, so every request waits, and not only the one that was refused.
    paused_until: Mutex<Instant>,
}

pub struct Exchange {
    /// The request body that the server accepted, after any changes to suit it.
    pub sent: Value,
    pub choice: Choice,
    pub usage: Usage,
    pub waited: Duration,
}

impl Upstream {
    pub fn new(url: &str, key_file: Option<PathBuf>) -> anyhow::Result<Self> {
        // Redirects are off, because one could lead to a host that is not allowed. Connections are not reused, because
        // some servers close them without notice.
        let client = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none()).pool_max_idle_per_host(0);
        let client = client.connect_timeout(CONNECT_TIMEOUT).timeout(REPLY_TIMEOUT).build()?;
        let (address, paused_until) = (Address::parse(url)?, Mutex::new(Instant::now()));
        Ok(Self { client, address, key_file, quirks: Quirks::default(), paused_until })
    }

    /// A server that is still busy at `wait_until` is RESOURCE_EXHAUSTED, which callers retry and charge to nobody.
    /// Any other failure is FAILED_PRECONDITION, which they charge to the submission.
    ///
    /// `for_thoughts` is the part of the body's `max_tokens` that may shrink to fit the server's context.
    pub async fn ask(&self, mut body: Value, mut for_thoughts: usize, wait_until: Instant) -> Result<Exchange, Status> {
        let waited_nanos = AtomicU64::new(0);
        loop {
            match self.quirks.send(&body, |body| self.post_patiently(body, wait_until, &waited_nanos)).await? {
                Ok((sent, (choice, usage))) => {
                    return Ok(Exchange {
                        sent,
                        choice,
                        usage,
                        waited: Duration::from_nanos(waited_nanos.into_inner()),
                    });
                }
                Err(refusal) if refusal.is_over_context() && for_thoughts > 0 => {
                    let given_up = for_thoughts.div_ceil(2).max(LEAST_CUT_TOKENS).min(for_thoughts);
                    body["max_tokens"] = body["max_tokens"].as_u64().map(|all| all - given_up as u64).into();
                    for_thoughts -= given_up;
                }
                Err(refusal) => return Err(self.failure(refusal.to_string())),
            }
        }
    }

    async fn post_patiently(
        &self,
        body: Value,
        wait_until: Instant,
        waited_nanos: &AtomicU64,
    ) -> Result<Result<(Choice, Usage), Refusal>, Status> {
        let (mut times_busy, mut last_refusal) = (0, String::new());
        loop {
            let (resume, now) = (*self.pause(), Instant::now());
            if resume > now.max(wait_until) {
                let seconds = (resume - now).as_secs_f64().ceil();
                return Err(Status::resource_exhausted(
                    self.about(format!("it is busy for {seconds} s more{last_refusal}")),
                ));
            } else if resume > now {
                waited_nanos.fetch_add((resume - now).as_nanos() as u64, Ordering::Relaxed);
                sleep_until(resume).await;
                continue;
            }
            match self.post(&body).await.map_err(anyhow::Error::downcast::<Refusal>) {
                Ok(reply) => return Ok(Ok(reply)),
                Err(Ok(refusal)) if refusal.is_busy() => {
                    (times_busy, last_refusal) = (times_busy + 1, format!(": {refusal}"));
                    let wait = refusal.retry_after.unwrap_or(back_off(LEAST_WAIT, times_busy));
                    let mut pause = self.pause();
                    *pause = (*pause).max(Instant::now() + wait.clamp(LEAST_WAIT, LONGEST_WAIT));
                }
                Err(Ok(refusal)) => return Ok(Err(refusal)),
                Err(Err(error)) => return Err(self.failure(format!("{error:#}"))),
            }
        }
    }

    /// A lack of memory is marked, so that a stress check tries again rather than fail the submission.
    fn failure(&self, cause: String) -> Status {
        let (lacks_memory, status) = (says_out_of_memory(&cause), Status::failed_precondition(self.about(cause)));
        if lacks_memory { out_of_memory::mark(status) } else { status }
    }

    fn about(&self, cause: String) -> String {
        format!("the endpoint {}: {cause:.600}", self.address.host)
    }

    fn pause(&self) -> MutexGuard<'_, Instant> {
        self.paused_until.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn post(&self, body: &Value) -> anyhow::Result<(Choice, Usage)> {
        let (mut request, mut key) = (self.client.post(self.address.chat_url.clone()).json(body), String::new());
        if let Some(file) = &self.key_file {
            key = tokio::fs::read_to_string(file).await.context("its key cannot be read")?.trim().to_owned();
            request = request.bearer_auth(&key);
        }
        let (mut response, mut bytes) = (request.send().await.map_err(reqwest::Error::without_url)?, Vec::new());
        while let Some(chunk) = response.chunk().await.map_err(reqwest::Error::without_url)? {
            bytes.extend(chunk);
            ensure!(bytes.len() <= MAX_BODY_BYTES, "its answer is over {} MiB", MAX_BODY_BYTES >> 20);
        }
        let without_key = |text: String| if key.is_empty() { text } else { text.replace(&key, "[key]") };
        // Re-serialising the JSON removes any escapes from the key, so that it can be found and masked.
        let text = serde_json::from_slice::<Value>(&bytes)
            .map_or_else(|_| String::from_utf8_lossy(&bytes).into(), |it| it.to_string());
        let text = without_key(text);
        if !response.status().is_success() {
            return Err(Refusal::new(response.status(), response.headers(), &text).into());
        }
        let is_stream =
            response.headers().get(CONTENT_TYPE).is_some_and(|it| it.as_bytes().starts_with(b"text/event-stream"));
        let (choice, usage) =
            first_choice(&text, is_stream).map_err(|error| anyhow!(without_key(error.to_string())))?;
        // A model that spent all its tokens on thoughts has no content.
        let has_reply = choice.content.is_some()
            || !choice.reasoning.is_empty()
            || choice.finish_reason.as_deref() == Some("length");
        ensure!(has_reply, "it gave no reply: {text:.300}");
        // A stream may have split the key between its events.
        let (content, reasoning) = (choice.content.map(without_key), without_key(choice.reasoning));
        Ok((Choice { content, reasoning, ..choice }, usage))
    }
}

/// Some proxies stream a reply that was asked for whole.
fn first_choice(text: &str, is_stream: bool) -> Result<(Choice, Usage), gauntlet_openai::Error> {
    let chunks = if is_stream {
        let mut events = EventStream::default();
        let mut chunks = events.read(text.as_bytes())?;
        chunks.extend(events.finish()?);
        chunks
    } else {
        vec![Chunk::parse(text)?]
    };
    let (mut whole, mut usage) = (Choice::default(), Usage::default());
    for chunk in chunks {
        chunk.choices.into_iter().filter(|piece| piece.index == 0).for_each(|piece| whole.append(piece));
        usage.update(chunk.usage);
    }
    Ok((whole, usage))
}
