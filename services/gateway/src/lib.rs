//! The one public port. Calls to the control services pass through as bytes; inference goes to the replica of
//! the submission that the request names. It also serves the console, which makes those same calls as JSON.

mod access;
mod balance;
mod console;
mod dispatch;
mod inference;
mod json_calls;
mod names;
mod openai;
mod prefix;
mod routes;
mod traffic;
mod trials;

use std::sync::Arc;
use std::time::Duration;

pub use access::{Access, Args};
use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::http::header;
use axum::middleware::{from_fn, from_fn_with_state};
use axum::response::Response;
use axum::routing::{MethodRouter, post};
use gauntlet_proto::v1::access_service_server::AccessServiceServer;
use gauntlet_proto::v1::inference_service_server::InferenceServiceServer;
use gauntlet_proto::v1::*;
use gauntlet_spine::Server;
use gauntlet_spine::client::Channel;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tower::ServiceExt;

use self::dispatch::Dispatcher;

pub struct Upstreams {
    pub intake: Channel,
    pub quantizer: Channel,
    pub deployer: Channel,
    pub stress: Channel,
    pub ranking: Channel,
    /// `None` on a platform with no engine track.
    pub campaigns: Option<Channel>,
    pub bus: gauntlet_bus::Bus,
}

/// Refuses an address beyond loopback unless callers need keys.
pub async fn bind(address: &str, access: &Access) -> anyhow::Result<TcpListener> {
    anyhow::ensure!(
        access.keyring.is_in_use() || gauntlet_spine::is_loopback(address).await?,
        "cannot listen on {address}: beyond loopback, callers need keys. Set GAUNTLET_ADMIN_KEY, or first listen on \
         127.0.0.1 and run `gauntlet keys create`"
    );
    gauntlet_spine::bind(address).await
}

pub async fn serve(
    upstreams: Upstreams,
    access: Arc<Access>,
    drain: Duration,
    listener: TcpListener,
    shutdown: CancellationToken,
) -> anyhow::Result<()> {
    let dispatcher = Arc::new(Dispatcher::new(&upstreams));
    let server =
        server(upstreams, dispatcher.clone()).drain_timeout(drain).grpc(AccessServiceServer::from_arc(access.clone()));
    // JSON calls are translated to gRPC before the access check. The console's files hold no data, and need no key.
    let server = server.guarded_by(|routes| {
        let guarded = routes.route_layer(from_fn_with_state(access.clone(), access::guard));
        guarded.route_layer(from_fn(json_calls::translate)).merge(console::router())
    });
    let upkeep = async { tokio::join!(access.keyring.keep_current(), dispatcher.traffic.keep_reporting()) };
    let (served, _) = tokio::join!(server.serve(listener, shutdown.clone()), shutdown.run_until_cancelled(upkeep));
    dispatcher.traffic.report().await;
    served
}

fn server(upstreams: Upstreams, dispatcher: Arc<Dispatcher>) -> Server {
    let server = Server::new("gateway").http(openai::router(dispatcher.clone()));
    let server = server.grpc(InferenceServiceServer::new(inference::Inference(dispatcher)));
    let campaigns = campaign_service_server::SERVICE_NAME;
    let server = match upstreams.campaigns {
        Some(upstream) => proxy(server, campaigns, upstream),
        None => {
            let refuse = async || gauntlet_spine::client::no_engine_track("the gateway").into_http::<Body>();
            server.grpc_routes(campaigns, every_method(campaigns, post(refuse)))
        }
    };
    [
        (standings_service_server::SERVICE_NAME, upstreams.ranking.clone()),
        (voter_service_server::SERVICE_NAME, upstreams.ranking.clone()),
        (signal_service_server::SERVICE_NAME, upstreams.ranking.clone()),
        (training_service_server::SERVICE_NAME, upstreams.ranking.clone()),
        (intake_service_server::SERVICE_NAME, upstreams.intake),
        (quantizer_service_server::SERVICE_NAME, upstreams.quantizer),
        (deployer_service_server::SERVICE_NAME, upstreams.deployer),
        (stress_service_server::SERVICE_NAME, upstreams.stress),
        (ranking_service_server::SERVICE_NAME, upstreams.ranking),
    ]
    .into_iter()
    .fold(server, |server, (name, upstream)| proxy(server, name, upstream))
}

fn proxy(server: Server, service: &'static str, upstream: Channel) -> Server {
    let pass_on =
        async move |request: Request| forward(upstream, service, request).await.unwrap_or_else(Status::into_http);
    server.grpc_routes(service, every_method(service, post(pass_on)))
}

fn every_method(service: &str, handler: MethodRouter) -> Router {
    Router::new().route(&format!("/{service}/{{method}}"), handler)
}

async fn forward(upstream: Channel, name: &str, mut request: Request) -> Result<Response, Status> {
    // These headers describe the request to the gateway, and have already been checked.
    for name in [header::HOST, header::ORIGIN] {
        request.headers_mut().remove(name);
    }
    let response = upstream.oneshot(request.map(tonic::body::Body::new)).await;
    let response = response.map_err(|error| {
        let cause = gauntlet_spine::client::root_cause(&error);
        let is_garbled = ["connection closed", "corrupt message"].iter().any(|words| cause.contains(words));
        let advice = if is_garbled { " (if this lasts, it may be that only one of the two has TLS)" } else { "" };
        let mut status = Status::unavailable(format!("cannot reach {name}: {cause}{advice}"));
        status.set_source(Arc::new(error));
        status
    })?;
    Ok(response.map(Body::new))
}
