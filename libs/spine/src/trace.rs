//! One trace across services: W3C trace context on the wire and in records, and its id on every log line.

use std::collections::HashMap;
use std::fs::File;
use std::io::IsTerminal;

use opentelemetry::Context;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{TraceContextExt, TracerProvider};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing::{Level, Span};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::writer::BoxMakeWriter;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{EnvFilter, fmt};

pub const HEADER: &str = "traceparent";
/// Carries the trace into a child process.
pub const ENVIRONMENT_VARIABLE: &str = "TRACEPARENT";

/// Starts tracing. Logs go to `file` or else to standard error, filtered by `GAUNTLET_LOG`.
pub fn init(file: Option<File>) {
    let colour = file.is_none() && std::io::stderr().is_terminal();
    let writer = file.map_or_else(|| BoxMakeWriter::new(std::io::stderr), BoxMakeWriter::new);
    let filter = EnvFilter::try_from_env("GAUNTLET_LOG").unwrap_or_else(|_| EnvFilter::new("error,gauntlet=info"));
    let tracer = SdkTracerProvider::builder().build().tracer("gauntlet");
    // The spans have their own filter, so that quiet logs do not break the trace.
    let spans = tracing_opentelemetry::layer()
        .with_tracer(tracer)
        .with_filter(Targets::new().with_target("gauntlet", Level::INFO));
    tracing_subscriber::registry()
        .with(spans)
        .with(fmt::layer().with_ansi(colour).with_writer(writer).with_filter(filter))
        .init();
}

/// A span that continues the trace in `traceparent`, or starts one if that is empty or malformed.
pub fn resume(name: &str, traceparent: &str) -> Span {
    let span = tracing::info_span!(parent: None, "work", otel.name = name, trace_id = tracing::field::Empty);
    let carrier = HashMap::from([(HEADER.to_owned(), traceparent.to_owned())]);
    // This fails only where tracing was never started, and then there is no trace to join.
    let _ = span.set_parent(TraceContextPropagator::new().extract_with_context(&Context::new(), &carrier));
    span.record("trace_id", tracing::field::display(id_of(&span)));
    span
}

/// The current span as a `traceparent`, to send or to store with work.
pub fn current() -> String {
    let mut carrier = HashMap::new();
    TraceContextPropagator::new().inject_context(&Span::current().context(), &mut carrier);
    carrier.remove(HEADER).unwrap_or_default()
}

pub fn current_id() -> String {
    id_of(&Span::current())
}

fn id_of(span: &Span) -> String {
    span.context().span().span_context().trace_id().to_string()
}
