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
use tonic::Code;
use tracing::{Instrument, Span};

use super::is_grpc;
use crate::{metrics, trace};

pub async fn apply(State(server): State<&'static str>, request: Request, next: Next) -> Response {
    let path = request.uri().path();
    let method = if gauntlet_proto::is_method(path) || crate::openai::is_route(path) { path } else { "other" };
    let traceparent = request.headers().get(trace::HEADER).and_then(|value| value.to_str().ok());
    let span = trace::resume(method, traceparent.unwrap_or_default());
    let grpc = is_grpc(request.headers());
    let mut call = Call { server, method: method.to_owned(), code: None, start: Instant::now(), span: span.clone() };

    let response = next.run(request).instrument(span).await;
    call.code = if grpc { grpc_code(response.headers()) } else { Some(response.status().as_u16().to_string()) };
    response.map(|body| Body::new(Observed { body, call }))
}

fn grpc_code(headers: &HeaderMap) -> Option<String> {
    Some(format!("{:?}", Code::from_bytes(headers.get("grpc-status")?.as_bytes())))
}

struct Call {
    server: &'static str,
    method: String,
    /// Still absent at the end if the client left first.
    code: Option<String>,
    start: Instant,
    span: Span,
}

impl Drop for Call {
    fn drop(&mut self) {
        let (code, elapsed) = (self.code.as_deref().unwrap_or("Cancelled"), self.start.elapsed());
        metrics::record(self.server, &self.method, code, elapsed);
        // Reads are polled, and would drown the log.
        if self.method == "other" || self.method.contains("/Get") || self.method.contains("/List") {
            self.span.in_scope(|| tracing::debug!(server = self.server, code, ?elapsed, "served"));
        } else {
            self.span.in_scope(|| tracing::info!(server = self.server, code, ?elapsed, "served"));
        }
    }
}

struct Observed {
    body: Body,
    call: Call,
}

impl http_body::Body for Observed {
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
