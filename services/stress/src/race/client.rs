//! Calls to an engine that is not trusted. Tokens are counted from its text and timed by our clock, and its own
//! figures are never read.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use gauntlet_image::{MODEL, PORT};
use gauntlet_spine::openai::COMPLETIONS;
use reqwest::header::CONTENT_TYPE;
use reqwest::{Client, Response};
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};

use super::inputs::{RaceInputs, Turn, tokens_of};

const MAX_BYTES_FOR_A_CANDIDATE: usize = 16 << 20;
/// Allows for text that tokenizes into more tokens than it was generated as.
const SPARE_TOKENS: usize = 16;
const MAX_BYTES_FOR_A_TOKEN: usize = 256;

pub struct JsonResponse {
    pub status: u16,
    /// Null if it is not JSON.
    pub body: Value,
}

/// One candidate, with the times at which it came.
#[derive(Clone)]
pub struct Reply {
    pub prompt: Arc<str>,
    pub text: String,
    /// When each piece of text came.
    pub piece_seconds: Vec<f64>,
    /// When the text first held each token.
    pub token_seconds: Vec<f64>,
}

struct Exchange {
    status: u16,
    body: Vec<u8>,
    /// For each chunk, the bytes and the seconds so far.
    arrivals: Vec<(usize, f64)>,
}

/// A candidate's text, and for each piece of it the bytes and the seconds so far.
type Pieces = (String, Vec<(usize, f64)>);

#[derive(Clone)]
pub struct EngineClient {
    pub inputs: Arc<RaceInputs>,
    client: Client,
    pub answer_timeout: Duration,
}

impl EngineClient {
    pub fn new(inputs: Arc<RaceInputs>, socket: &Path) -> reqwest::Result<Self> {
        let caps = inputs.spec.engine.as_ref().and_then(|engine| engine.caps).unwrap_or_default();
        let client = Client::builder().unix_socket(socket).no_proxy().redirect(reqwest::redirect::Policy::none());
        let client = client.http1_only().pool_max_idle_per_host(0).tls_certs_only([]).build()?;
        Ok(Self { inputs, client, answer_timeout: Duration::from_secs(caps.answer_seconds().into()) })
    }

    /// An empty `body` sends a GET.
    async fn exchange(&self, path: &str, body: String) -> Result<Exchange, String> {
        let url = format!("http://127.0.0.1:{PORT}{path}");
        let request = if body.is_empty() {
            self.client.get(url)
        } else {
            self.client.post(url).header(CONTENT_TYPE, "application/json").body(body)
        };
        let (start, broken) = (Instant::now(), |_| format!("it broke off its answer to {path}"));
        let max_bytes = MAX_BYTES_FOR_A_CANDIDATE * self.inputs.workload.candidate_count();
        let read = async {
            let (mut response, mut bytes, mut arrivals): (Response, _, _) =
                (request.send().await.map_err(broken)?, Vec::new(), Vec::new());
            while let Some(chunk) = response.chunk().await.map_err(broken)? {
                bytes.extend(chunk);
                arrivals.push((bytes.len(), start.elapsed().as_secs_f64()));
                if bytes.len() > max_bytes {
                    return Err(format!("its answer to {path} is over {} MiB", max_bytes >> 20));
                }
            }
            Ok(Exchange { status: response.status().as_u16(), body: bytes, arrivals })
        };
        timeout(self.answer_timeout, read)
            .await
            .map_err(|_| format!("it did not answer {path} within {} s", self.answer_timeout.as_secs()))?
    }

    pub async fn ask(&self, path: &str, body: String) -> Result<JsonResponse, String> {
        let Exchange { status, body, .. } = self.exchange(path, body).await?;
        Ok(JsonResponse { status, body: serde_json::from_slice(&body).unwrap_or_default() })
    }

    /// Sends the turn's requests at once, and returns every candidate of each, in order. Nothing is parsed until all
    /// have ended, so that parsing does not add to the measured times.
    pub async fn complete(&self, turn: &Turn) -> Result<Vec<Reply>, String> {
        let requests = turn.prompts.iter().map(|prompt| {
            let mut request = json!({
                "model": MODEL,
                "prompt": *prompt.text,
                "max_tokens": turn.max_tokens,
                "temperature": turn.temperature,
                "seed": prompt.seed,
                "stream": true,
            });
            if turn.candidates > 1 {
                request["n"] = turn.candidates.into();
            }
            self.exchange(COMPLETIONS, request.to_string())
        });
        let (exchanges, mut replies) = (futures::future::try_join_all(Vec::from_iter(requests)).await?, Vec::new());
        for (prompt, exchange) in turn.prompts.iter().zip(exchanges) {
            for (text, pieces) in candidates(&exchange, turn)? {
                let token_seconds = self.token_seconds(&text, &pieces, turn)?;
                let piece_seconds = pieces.into_iter().map(|(_, seconds)| seconds).collect();
                replies.push(Reply { prompt: prompt.text.clone(), text, piece_seconds, token_seconds });
            }
        }
        Ok(replies)
    }

    fn token_seconds(&self, text: &str, pieces: &[(usize, f64)], turn: &Turn) -> Result<Vec<f64>, String> {
        let count = |length: usize| tokens_of(&self.inputs.tokenizer, &text[..length]).map(|tokens| tokens.len());
        let unreadable = |error| format!("its text has no tokens: {error}");
        let (total, mut token_seconds) = (count(text.len()).map_err(unreadable)?, Vec::new());
        if total > 2 * turn.max_tokens + SPARE_TOKENS {
            return Err(too_long(turn));
        }
        // The pieces are walked backwards, since half a word may split into more tokens than the whole word does.
        let mut settled = total;
        for &(length, seconds) in pieces.iter().rev() {
            let tokens = count(length).map_err(unreadable)?;
            settled = settled.min(if length == text.len() { total } else { tokens.min(total.saturating_sub(1)) });
            token_seconds.resize(total, seconds);
            token_seconds[..settled].fill(seconds);
        }
        Ok(token_seconds)
    }
}

fn too_long(turn: &Turn) -> String {
    format!("it wrote far more than the {} tokens that were asked for", turn.max_tokens)
}

/// Splits a stream of events into its candidates.
fn candidates(Exchange { status, body, arrivals }: &Exchange, turn: &Turn) -> Result<Vec<Pieces>, String> {
    if *status != 200 {
        return Err(format!("it answered a completion with HTTP {status}"));
    }
    let (mut candidates, mut end) = (vec![Pieces::default(); turn.candidates], 0);
    for line in body.split_inclusive(|&byte| byte == b'\n') {
        end += line.len();
        let Some(data) = line.strip_prefix(b"data:").filter(|data| data.trim_ascii() != b"[DONE]") else { continue };
        let event: Value = serde_json::from_slice(data).map_err(|_| "its stream held an event that is not JSON")?;
        if let Some(error) = event.get("error").filter(|error| !error.is_null()) {
            let words = error.get("message").unwrap_or(error);
            return Err(format!("it failed in the middle of a reply, saying: {:.200}", words.to_string()));
        }
        for choice in event["choices"].as_array().into_iter().flatten() {
            let Some(piece) = choice["text"].as_str().filter(|piece| !piece.is_empty()) else { continue };
            let candidate = candidates.get_mut(choice["index"].as_u64().unwrap_or(0) as usize);
            let (text, pieces) = candidate.ok_or("it wrote more candidates than were asked for")?;
            *text += piece;
            pieces.push((text.len(), arrivals[arrivals.partition_point(|&(length, _)| length < end)].1));
            // An engine could otherwise hide its long gaps from the p99 by sending many tiny pieces.
            if pieces.len() > turn.max_tokens + SPARE_TOKENS || text.len() > turn.max_tokens * MAX_BYTES_FOR_A_TOKEN {
                return Err(too_long(turn));
            }
        }
    }
    Ok(candidates)
}
