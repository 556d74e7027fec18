//! A response whose status is not a success.

use std::fmt;
use std::time::{Duration, SystemTime};

use http::header::RETRY_AFTER;
use http::{HeaderMap, StatusCode};

use crate::chunk::message_in;

const MAX_MESSAGE_CHARS: usize = 500;
const CONTEXT_WORDS: [&str; 4] = ["context", "too large", "max_model_len", "max_new_tokens"];

#[derive(Debug)]
pub struct Refusal {
    pub status: StatusCode,
    pub message: String,
    pub retry_after: Option<Duration>,
    /// OpenAI also answers 429 to an account that has no credit left, and then waiting does not help.
    is_out_of_credit: bool,
}

impl Refusal {
    pub fn new(status: StatusCode, headers: &HeaderMap, body: &str) -> Self {
        Self {
            status,
            message: format!("{:.MAX_MESSAGE_CHARS$}", message_in(body)),
            retry_after: retry_after(headers, SystemTime::now()),
            is_out_of_credit: body.contains("insufficient_quota"),
        }
    }

    /// Whether the input and the tokens that were asked for do not fit the model's context.
    pub fn is_over_context(&self) -> bool {
        let message = self.message.to_lowercase();
        matches!(self.status.as_u16(), 400 | 422) && CONTEXT_WORDS.iter().any(|words| message.contains(words))
    }

    /// Whether the server is asking us to retry the same request later.
    pub fn is_busy(&self) -> bool {
        let is_limited = self.status == StatusCode::TOO_MANY_REQUESTS && !self.is_out_of_credit;
        is_limited || (self.status.is_server_error() && self.retry_after.is_some())
    }
}

/// OpenAI's API has no status or code for running out of memory, so only a server's words tell.
pub fn says_out_of_memory(message: &str) -> bool {
    let message = message.to_lowercase();
    ["out of memory", "outofmemory", "failed to allocate"].iter().any(|words| message.contains(words))
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HTTP {}: {}", self.status.as_u16(), self.message)
    }
}

impl std::error::Error for Refusal {}

/// Reads `Retry-After`, as seconds or a date. OpenAI's and Azure's `retry-after-ms` takes precedence.
fn retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let text = |name: &str| Some(headers.get(name)?.to_str().ok()?.trim());
    let span = |name, unit: f64| Duration::try_from_secs_f64(text(name)?.parse::<f64>().ok()? * unit).ok();
    let date =
        || Some(httpdate::parse_http_date(text(RETRY_AFTER.as_str())?).ok()?.duration_since(now).unwrap_or_default());
    span("retry-after-ms", 0.001).or(span(RETRY_AFTER.as_str(), 1.0)).or_else(date)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_is_read_in_each_form() {
        let now = httpdate::parse_http_date("Wed, 21 Oct 2026 07:28:00 GMT").unwrap();
        for (name, value, millis) in [
            ("retry-after", "2", Some(2000)),
            ("retry-after", "0.5", Some(500)),
            ("retry-after-ms", "250", Some(250)),
            ("retry-after", "Wed, 21 Oct 2026 07:28:30 GMT", Some(30_000)),
            ("retry-after", "Wed, 21 Oct 2026 07:00:00 GMT", Some(0)),
            ("retry-after", "-1", None),
            ("retry-after", "1e99", None),
            ("retry-after", "soon", None),
        ] {
            let headers = HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]);
            assert_eq!(retry_after(&headers, now), millis.map(Duration::from_millis), "{value}");
        }
    }

    #[test]
    fn an_account_with_no_credit_is_not_waited_for() {
        let is_busy = |body| Refusal::new(StatusCode::TOO_MANY_REQUESTS, &HeaderMap::new(), body).is_busy();
        assert!(is_busy(r#"{"error": {"code": "rate_limit_exceeded"}}"#));
        assert!(!is_busy(r#"{"error": {"code": "insufficient_quota"}}"#));
    }
}
