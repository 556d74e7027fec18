//! Reads OpenAI's stream of server-sent events, of a completion or a chat.

use gauntlet_proto::v1::FailureKind;
use gauntlet_spine::openai::error_message;
use serde::Deserialize;
use serde_json::Value;
use tokio::time::Instant;
use tokio_util::bytes::BytesMut;
use tokio_util::codec::{Decoder, LinesCodec};

use super::{Failure, Reply};

const MAX_EVENT_BYTES: usize = 1 << 20;

#[derive(Deserialize)]
struct Chunk {
    choices: Option<Vec<Choice>>,
    usage: Option<Usage>,
    timings: Option<Timings>,
    system_fingerprint: Option<String>,
    error: Option<Value>,
}

#[derive(Deserialize)]
struct Choice {
    index: Option<usize>,
    text: Option<String>,
    delta: Option<Delta>,
    finish_reason: Option<String>,
}

#[derive(Default, Deserialize)]
struct Delta {
    content: Option<String>,
    reasoning_content: Option<String>,
    reasoning: Option<String>,
}

#[derive(Deserialize)]
struct Usage {
    prompt_tokens: Option<u32>,
    completion_tokens: Option<u32>,
    prompt_tokens_details: Option<PromptDetails>,
}

#[derive(Deserialize)]
struct PromptDetails {
    cached_tokens: Option<u32>,
}

/// Ours, and then llama.cpp's.
#[derive(Deserialize)]
struct Timings {
    queue_seconds: Option<f64>,
    compute_seconds: Option<f64>,
    prompt_ms: Option<f64>,
    predicted_ms: Option<f64>,
    cache_n: Option<u32>,
}

pub struct Events {
    lines: LinesCodec,
    unread: BytesMut,
    /// The data of the event that is coming in.
    data: String,
    reply: Reply,
    finished_choices: usize,
    done: bool,
}

fn malformed(problem: impl std::fmt::Display) -> Failure {
    Failure::new(FailureKind::Malformed, problem)
}

impl Events {
    pub fn new() -> Self {
        Self {
            lines: LinesCodec::new_with_max_length(MAX_EVENT_BYTES),
            unread: BytesMut::new(),
            data: String::new(),
            reply: Reply::default(),
            finished_choices: 0,
            done: false,
        }
    }

    /// Whether the server has said `[DONE]`.
    pub fn is_done(&self) -> bool {
        self.done
    }

    /// Everything in `bytes` came at `now`, however long it takes to read.
    pub fn read(&mut self, bytes: &[u8], now: Instant) -> Result<(), Failure> {
        self.unread.extend_from_slice(bytes);
        self.reply.end = now;
        while !self.done
            && let Some(line) = self.lines.decode(&mut self.unread).map_err(malformed)?
        {
            if let Some(data) = line.strip_prefix("data:") {
                self.data += data;
            } else if line.is_empty() {
                let data = std::mem::take(&mut self.data);
                self.event(data.trim(), now)?;
            }
            if self.data.len() > MAX_EVENT_BYTES {
                return Err(malformed("an event is over 1 MiB"));
            }
        }
        Ok(())
    }

    fn event(&mut self, data: &str, now: Instant) -> Result<(), Failure> {
        self.done = data == "[DONE]";
        if self.done || data.is_empty() {
            return Ok(());
        }
        let chunk: Chunk = serde_json::from_str(data).map_err(|error| malformed(format!("{error}: {data:.100}")))?;
        if let Some(error) = chunk.error {
            return Err(Failure::new(FailureKind::ServerError, error_message(&error)));
        }
        for Choice { index, text, delta, finish_reason } in chunk.choices.into_iter().flatten() {
            let Delta { content, reasoning_content, reasoning } = delta.unwrap_or_default();
            let text =
                [text, content, reasoning_content, reasoning].into_iter().flatten().find(|text| !text.is_empty());
            self.reply.add(index.unwrap_or(0), &text.unwrap_or_default(), now)?;
            match finish_reason.as_deref() {
                None | Some("") => {}
                Some(reason @ ("error" | "abort")) => {
                    return Err(Failure::new(FailureKind::ServerError, format!("its finish_reason is {reason}")));
                }
                Some(_) => self.finished_choices += 1,
            }
        }
        let told = &mut self.reply.told;
        told.version = told.version.take().or(chunk.system_fingerprint);
        if let Some(usage) = chunk.usage {
            (told.input_tokens, told.output_tokens) = (usage.prompt_tokens, usage.completion_tokens);
            told.cached_tokens = usage.prompt_tokens_details.and_then(|it| it.cached_tokens).or(told.cached_tokens);
        }
        if let Some(Timings { queue_seconds, compute_seconds, prompt_ms, predicted_ms, cache_n }) = chunk.timings {
            told.queue_ms = queue_seconds.map(|seconds| seconds * 1000.0);
            let in_parts = prompt_ms.zip(predicted_ms).map(|(prompt, predicted)| prompt + predicted);
            told.compute_ms = compute_seconds.map(|seconds| seconds * 1000.0).or(in_parts);
            told.cached_tokens = told.cached_tokens.or(cache_n);
        }
        Ok(())
    }

    /// The reply is whole if every choice has finished, or if it has text and the server has said `[DONE]`.
    pub fn finish(mut self) -> Result<Reply, Failure> {
        // Some servers leave out the blank line after their last event.
        let cut_short = |_| Failure::new(FailureKind::Dropped, "the stream ended within an event");
        self.read(b"\n\n", self.reply.end).map_err(cut_short)?;
        let all_finished = self.finished_choices >= self.reply.candidates.len().max(1);
        match (all_finished, self.done) {
            (true, _) => Ok(self.reply),
            (false, true) if self.reply.text_times.is_some() => Ok(self.reply),
            (false, true) => Err(malformed("the stream held no reply")),
            (false, false) => Err(Failure::new(FailureKind::Dropped, "the stream ended before the reply did")),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const ROLE: &str = "data: {\"choices\": [{\"delta\": {\"role\": \"assistant\", \"content\": \"\"}}]}\n\n";

    fn text(text: &str) -> String {
        format!("data: {{\"choices\": [{{\"delta\": {{\"content\": \"{text}\"}}}}]}}\n\n")
    }

    fn end(tokens: u32) -> String {
        format!("data: {{\"choices\": [], \"usage\": {{\"completion_tokens\": {tokens}}}}}\n\ndata: [DONE]\n\n")
    }

    fn play(start: Instant, pieces: &[(u64, &str)]) -> Result<Reply, Failure> {
        let mut events = Events::new();
        for (millis, piece) in pieces {
            events.read(piece.as_bytes(), start + Duration::from_millis(*millis))?;
        }
        events.finish()
    }

    #[test]
    fn the_server_counts_the_tokens_and_spaces_are_tokens() {
        let (start, spaces) = (Instant::now(), text("    "));
        let reply = play(start, &[(100, &spaces), (155, &spaces), (210, &spaces), (211, &end(12))]).unwrap();
        assert_eq!(reply.output_tokens(None), 12);
        assert_eq!(reply.time_per_token(12), Some(Duration::from_millis(10)));
        assert_eq!(play(start, &[(100, &text(" ")), (101, &end(1))]).unwrap().time_per_token(1), None);
    }

    #[test]
    fn a_role_is_no_first_token() {
        let start = Instant::now();
        let reply = play(start, &[(1, ROLE), (200, &text("a")), (201, &end(1))]).unwrap();
        assert_eq!(reply.text_times.unwrap().0 - start, Duration::from_millis(200));
    }

    #[test]
    fn events_read_the_same_however_they_are_cut_and_spelled() {
        let stream = format!(": ping\n\nevent: message\n{ROLE}{}{}{}", text("歪"), text("b"), end(2));
        for stream in [stream.replace('\n', "\r\n"), stream.replace("data: ", "data:"), stream.trim_end().into()] {
            for size in [1, 2, 7, 4096] {
                let mut events = Events::new();
                stream.as_bytes().chunks(size).for_each(|bytes| events.read(bytes, Instant::now()).unwrap());
                assert_eq!(events.finish().unwrap().text(), "歪b");
            }
        }
    }

    #[test]
    fn a_broken_stream_is_a_failure_of_its_kind() {
        for (rest, kind) in [
            ("data: {\"error\": {\"message\": \"no\"}}\n\ndata: [DONE]\n\n".into(), FailureKind::ServerError),
            ("data: {\"error\": \"CUDA out of memory\"}\n\n".into(), FailureKind::OutOfMemory),
            ("data: {\"choices\": [{\"finish_reason\": \"abort\"}]}\n\n".into(), FailureKind::ServerError),
            (text("a"), FailureKind::Dropped),
            (text("a")[..20].into(), FailureKind::Dropped),
            ("data: {oops\n\n".into(), FailureKind::Malformed),
            ("data: [DONE]\n\n".into(), FailureKind::Malformed),
            ("data: {\"choices\": [{\"index\": 4000000000}]}\n\n".into(), FailureKind::Malformed),
            ("x".repeat(2 << 20), FailureKind::Malformed),
        ] {
            assert_eq!(play(Instant::now(), &[(1, ROLE), (2, &rest)]).unwrap_err().kind, kind, "{rest:.80}");
        }
    }
}
