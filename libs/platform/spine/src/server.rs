//! The server stack: gRPC and HTTP on one port, with reflection, health and metrics.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::Router;
use axum::extract::{DefaultBodyLimit, Request};
use axum::middleware::{from_fn, from_fn_with_state, map_response};
use axum::response::IntoResponse;
use axum::routing::get;

use http::StatusCode;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tonic::server::NamedService;
use tonic_health::ServingStatus;
use tonic_reflection::server::Builder as Reflection;
use tower::{Service, ServiceBuilder};

use crate::layers::{self, deadline, limit, lost_peer, observe, origin, token, wrong_deployment};
use crate::{MAX_REQUEST_BYTES, credentials, disk, metrics};

const MAX_OPEN_REQUESTS: usize = 1024;
/// A client may open this many HTTP/2 streams before it receives the server's settings.
const LEAST_STREAMS: u32 = 100;
pub const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
const DISK_INTERVAL: Duration = Duration::from_secs(1);
const HEALTH_SERVICE: &str = "grpc.health.v1.Health";

/// The flag that every service's own binary takes.
#[derive(clap::Args)]
pub struct ListenArgs {
    /// Where to listen, such as 127.0.0.1:7071
    #[arg(long, env = "GAUNTLET_LISTEN", value_name = "ADDR")]
    pub listen: String,
}

impl ListenArgs {
    pub async fn bind(&self) -> anyhow::Result<TcpListener> {
        let listener = bind(&self.listen).await?;
        tracing::info!(address = %listener.local_addr()?, "listening");
        Ok(listener)
    }
}

pub async fn is_loopback(address: &str) -> anyhow::Result<bool> {
    let mut places = tokio::net::lookup_host(address).await.with_context(|| format!("cannot listen on {address}"))?;
    Ok(places.all(|place| place.ip().is_loopback()))
}

pub async fn bind(address: &str) -> anyhow::Result<TcpListener> {
    let (token, tls) = (credentials::token()?, credentials::acceptor()?);
    if !is_loopback(address).await? {
        anyhow::ensure!(
            token.is_some(),
            "cannot listen on {address}: beyond loopback, anyone could call it. Set {} to a secret that its callers share",
            credentials::TOKEN
        );
        if tls.is_none() {
            tracing::warn!(
                address,
                "there is no GAUNTLET_TLS_CERT, so keys and conversations cross the network as they are"
            );
        }
    }
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))
}

pub struct Server {
    name: &'static str,
    router: Router,
    services: Vec<&'static str>,
    max_open_requests: usize,
    drain_timeout: Duration,
    has_own_guard: bool,
    failed: CancellationToken,
}

impl Server {
    /// `name` labels this server's logs and metrics.
    pub fn new(name: &'static str) -> Self {
        Self {
            name,
            router: Router::new(),
            services: Vec::new(),
            max_open_requests: MAX_OPEN_REQUESTS,
            drain_timeout: DRAIN_TIMEOUT,
            has_own_guard: false,
            failed: CancellationToken::new(),
        }
    }

    pub fn grpc<S>(self, service: S) -> Self
    where
        S: NamedService + Service<Request, Error = Infallible, Response: IntoResponse, Future: Send>,
        S: Clone + Send + Sync + 'static,
    {
        self.grpc_routes(S::NAME, Router::new().route_service(&format!("/{}/{{method}}", S::NAME), service))
    }

    /// Serves `routes` as the gRPC service called `name`.
    pub fn grpc_routes(mut self, name: &'static str, routes: Router) -> Self {
        self.services.push(name);
        self.http(routes)
    }

    pub fn http(mut self, routes: Router) -> Self {
        self.router = self.router.merge(routes);
        self
    }

    pub fn max_open_requests(mut self, limit: usize) -> Self {
        self.max_open_requests = limit;
        self
    }

    /// How long open requests have to finish at shutdown.
    pub fn drain_timeout(mut self, timeout: Duration) -> Self {
        self.drain_timeout = timeout;
        self
    }

    /// Puts `guard` in front of every route, in place of the check for the platform's token. Call this after adding the
    /// last route.
    pub fn guarded_by(self, guard: impl FnOnce(Router) -> Router) -> Self {
        Self { router: guard(self.router), has_own_guard: true, ..self }
    }

    /// Makes the server report NOT_SERVING permanently once `failed` is cancelled.
    pub fn unhealthy_after(mut self, failed: CancellationToken) -> Self {
        self.failed = failed;
        self
    }

    /// Serves until `shutdown`, then lets open requests finish.
    pub async fn serve(self, listener: TcpListener, shutdown: CancellationToken) -> anyhow::Result<()> {
        let (reporter, health) = tonic_health::server::health_reporter();
        let report = async |status| {
            for name in self.services.iter().chain(&[""]) {
                reporter.set_service_status(name, status).await;
            }
        };
        report(ServingStatus::Serving).await;

        let reflection = || {
            let builder = Reflection::configure()
                .register_encoded_file_descriptor_set(gauntlet_proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET);
            self.services
                .iter()
                .chain(&[HEALTH_SERVICE])
                .fold(builder, |builder, name| builder.with_service_name(*name))
        };
        let failed = self.failed.clone();
        let http_health = async move || match (failed.is_cancelled(), disk::fault().await) {
            (false, None) => (StatusCode::OK, "ok\n".into()),
            (false, Some(fault)) => (StatusCode::SERVICE_UNAVAILABLE, format!("not serving: {fault}\n")),
            (true, _) => (StatusCode::SERVICE_UNAVAILABLE, "not serving\n".into()),
        };
        // These stay outside the layers: a server at its limit is still healthy, and can still be inspected.
        let about = Server::new(self.name)
            .grpc(health)
            .grpc(reflection().build_v1()?)
            .grpc(reflection().build_v1alpha()?)
            .router
            .route("/health", get(http_health))
            .route("/metrics", get(metrics::page));

        // The outermost layer is first. `observe` must see the other layers' refusals, and `deadline` wraps `limit` so
        // that a call past its deadline gives its slot back.
        let stack = ServiceBuilder::new()
            .layer(from_fn_with_state(self.name, observe::apply))
            .layer(from_fn(deadline::apply))
            .layer(from_fn_with_state(Arc::new(Semaphore::new(self.max_open_requests)), limit::apply))
            .layer(from_fn(wrong_deployment::apply))
            .layer(map_response(lost_peer::apply))
            .layer(DefaultBodyLimit::max(MAX_REQUEST_BYTES));
        let router = match credentials::token()?.filter(|_| !self.has_own_guard && self.router.has_routes()) {
            Some(secret) => self.router.route_layer(from_fn_with_state(blake3::hash(secret.as_bytes()), token::apply)),
            None => self.router,
        };
        let router = router.layer(stack).merge(about).fallback(unknown_route).method_not_allowed_fallback(wrong_method);
        let router =
            router.layer(from_fn_with_state(Arc::new(origin::Guard::new(listener.local_addr()?)), origin::apply));

        // Allow more streams than open requests, so that the limit layer refuses the excess and clients do not queue
        // it.
        let streams = u32::try_from(self.max_open_requests).unwrap_or(u32::MAX).saturating_mul(2).max(LEAST_STREAMS);
        let serving = crate::connections::serve(listener, credentials::acceptor()?, router, streams, shutdown.clone());
        let follow_disk = async {
            let mut reported = None;
            loop {
                let fault = disk::fault().await;
                if std::mem::replace(&mut reported, fault) != fault {
                    fault.inspect(|fault| tracing::error!(server = self.name, "not serving: {fault}"));
                    report(fault.map_or(ServingStatus::Serving, |_| ServingStatus::NotServing)).await;
                }
                tokio::time::sleep(DISK_INTERVAL).await;
            }
        };
        let draining = async {
            shutdown.run_until_cancelled(self.failed.run_until_cancelled(follow_disk)).await;
            report(ServingStatus::NotServing).await;
            shutdown.cancelled().await;
            tokio::time::sleep(self.drain_timeout).await;
        };
        tokio::select! {
            () = serving => Ok(()),
            () = draining => Ok(()),
        }
    }
}

async fn wrong_method(request: Request) -> impl IntoResponse {
    let message = format!("{} does not take {}", request.uri().path(), request.method());
    (StatusCode::METHOD_NOT_ALLOWED, crate::HttpError(Status::invalid_argument(message)))
}

async fn unknown_route(request: Request) -> impl IntoResponse {
    let (grpc, message) = (layers::is_grpc(request.headers()), format!("{} is not served here", request.uri().path()));
    layers::refusal(grpc, if grpc { Status::unimplemented(message) } else { Status::not_found(message) })
}
