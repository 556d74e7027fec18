//! The one public port. Calls to the control services pass through as bytes; inference goes to the replica of
//! the submission that the request names.

mod inference;
mod openai;
mod routes;

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::http::header;
use axum::response::Response;
use axum::routing::post;
use gauntlet_proto::v1::inference_service_server::InferenceServiceServer;
use gauntlet_proto::v1::*;
use gauntlet_spine::Server;
use gauntlet_spine::client::Channel;
use tonic::Status;
use tower::ServiceExt;

pub struct Upstreams {
    pub intake: Channel,
    pub quantizer: Channel,
    pub deployer: Channel,
    pub stress: Channel,
    pub ranking: Channel,
}

pub fn server(upstreams: Upstreams) -> Server {
    let routes = routes::Routes::new(&upstreams);
    let server = Server::new("gateway").http(openai::router(routes.clone()));
    let server = server.grpc(InferenceServiceServer::new(inference::Inference(routes)));
    [
        (intake_service_server::SERVICE_NAME, upstreams.intake),
        (quantizer_service_server::SERVICE_NAME, upstreams.quantizer),
        (deployer_service_server::SERVICE_NAME, upstreams.deployer),
        (stress_service_server::SERVICE_NAME, upstreams.stress),
        (ranking_service_server::SERVICE_NAME, upstreams.ranking),
    ]
    .into_iter()
    .fold(server, |server, (name, upstream)| {
        let pass_on =
            async move |request: Request| forward(upstream, name, request).await.unwrap_or_else(Status::into_http);
        server.grpc_routes(name, Router::new().route(&format!("/{name}/{{method}}"), post(pass_on)))
    })
}

async fn forward(upstream: Channel, name: &str, mut request: Request) -> Result<Response, Status> {
    // These were for this port, and have been checked.
    for name in [header::HOST, header::ORIGIN] {
        request.headers_mut().remove(name);
    }
    let response = upstream.oneshot(request.map(tonic::body::Body::new)).await;
    let response = response.map_err(|error| {
        let mut status = Status::unavailable(format!("cannot reach {name}: {error}"));
        status.set_source(Arc::new(error));
        status
    })?;
    Ok(response.map(axum::body::Body::new))
}
