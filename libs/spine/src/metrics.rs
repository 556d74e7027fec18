//! Prometheus metrics of every server in this process. Labels come from fixed sets.

use std::sync::LazyLock;
use std::time::Duration;

use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

type Labels = Vec<(&'static str, String)>;

struct Metrics {
    registry: Registry,
    requests: Family<Labels, Counter>,
    seconds: Family<Labels, Histogram>,
}

static METRICS: LazyLock<Metrics> = LazyLock::new(|| {
    let requests = Family::default();
    let seconds: Family<Labels, Histogram> =
        Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 2.0, 18)));
    let mut registry = Registry::with_prefix("gauntlet");
    registry.register("requests", "Finished requests", requests.clone());
    registry.register("request_seconds", "Time to the end of the response", seconds.clone());
    Metrics { registry, requests, seconds }
});

pub fn record(server: &str, method: &str, code: &str, elapsed: Duration) {
    let mut labels = vec![("server", server.to_owned()), ("method", method.to_owned())];
    METRICS.seconds.get_or_create(&labels).observe(elapsed.as_secs_f64());
    labels.push(("code", code.to_owned()));
    METRICS.requests.get_or_create(&labels).inc();
}

pub async fn page() -> impl axum::response::IntoResponse {
    let mut text = String::new();
    encode(&mut text, &METRICS.registry).expect("writing to a string cannot fail");
    ([(http::header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
}
