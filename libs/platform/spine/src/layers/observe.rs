//! Puts each call in its caller's trace, and counts and logs it when it ends.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use axum::body::{Body, Bytes};
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use http::HeaderMap;
use http_body::{Frame, SizeHint};
use opentelemetry::trace::Status;
use tonic::Code;
use tracing::{Instrument, Span};
use tracing_opentelemetry::OpenTelemetrySpanExt;

use super::is_grpc;
use crate::metrics::{Counters, Timers};
use crate::trace;

static REQUESTS: Counters<3> = Counters::new("requests", "Finished requests", ["server", "method", "code"]);
static SECONDS: Timers<2> = Timers::new("request_seconds", "Time to the end of the response", ["server", "method"]);
const SERVER_FAULTS: [&str; 8] =
    ["Unknown", "Internal", "Unavailable", "DataLoss", "DeadlineExceeded", "500", "503", "504"];

pub async fn apply(State(server): State<&'static str>, request: Request, next: Next) -> Response {
    let path = request.uri().path();
    let method = if gauntlet_proto::is_method(path) || crate::openai::is_route(path) { path } else { "other" };
    let traceparent = request.headers().get(trace::HEADER).and_then(|value| value.to_str().ok());
    let span = match traceparent {
        None if is_polled(method) => trace::resume(method, &trace::unsampled()),
        _ => trace::resume(method, traceparent.unwrap_or_default()),
    };
    span.set_attribute("gauntlet.server", server);
    let grpc = is_grpc(request.headers());
    let mut call = Call { server, method: method.to_owned(), code: None, start: Instant::now(), span: span.clone() };

    let response = next.run(request).instrument(span).await;
    call.code = if grpc { grpc_code(response.headers()) } else { Some(response.status().as_u16().to_string()) };
    response.map(|body| Body::new(ObservedBody { body, call }))
}

/// Whether a method is a read, is unknown, or is repeated every second. Such calls are so frequent that they would flood
/// the log and the collector.
fn is_polled(method: &str) -> bool {
    method == "other" || method.contains("/Get") || method.contains("/List") || method.ends_with("/SetTenants")
}

fn grpc_code(headers: &HeaderMap) -> Option<String> {
    Some(format!("{:?}", Code::from_bytes(headers.get("grpc-status")?.as_bytes())))
}

struct Call {
    server: &'static str,
    method: String,
    /// This stays `None` if the client disconnects before the call ends.
    code: Option<String>,
    start: Instant,
    span: Span,
}

impl Drop for Call {
    fn drop(&mut self) {
        let (code, elapsed) = (self.code.as_deref().unwrap_or("Cancelled"), self.start.elapsed());
        SECONDS.observe([self.server, &self.method], elapsed);
        REQUESTS.count([self.server, &self.method, code]);
        self.span.set_attribute("gauntlet.code", code.to_owned());
        if SERVER_FAULTS.contains(&code) {
            self.span.set_status(Status::error(code.to_owned()));
        }
        if is_polled(&self.method) {
            self.span.in_scope(|| tracing::debug!(server = self.server, code, ?elapsed, "served"));
        } else {
            self.span.in_scope(|| tracing::info!(server = self.server, code, ?elapsed, "served"));
        }
    }
}

struct ObservedBody {
    body: Body,
    call: Call,
}

impl http_body::Body for ObservedBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let Self { body, call } = &mut *self;
        // A streaming handler does its work here, so this is where it must see the trace.
        let frame = ready!(call.span.in_scope(|| Pin::new(body).poll_frame(context)));
        if let Some(Ok(frame)) = &frame
            && let Some(trailers) = frame.trailers_ref()
        {
            call.code = grpc_code(trailers);
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
