//! Serves connections. `axum::serve` allows each only 200 HTTP/2 streams, so a client with one connection, as the
//! gateway has to a replica, would queue the rest out of sight and never be refused.

use std::pin::pin;

use axum::Router;
use axum::serve::Listener;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

/// After `shutdown`, it returns once the open requests have been answered.
pub async fn serve(mut listener: TcpListener, router: Router, streams: u32, shutdown: CancellationToken) {
    let mut open = JoinSet::new();
    while let Some((socket, _)) = shutdown.run_until_cancelled(Listener::accept(&mut listener)).await {
        while open.try_join_next().is_some() {}
        open.spawn(serve_one(socket, router.clone(), streams, shutdown.clone()));
    }
    drop(listener);
    while open.join_next().await.is_some() {}
}

async fn serve_one(socket: TcpStream, router: Router, streams: u32, shutdown: CancellationToken) {
    // Tokens are small writes, which must not wait for the peer's acknowledgements.
    _ = socket.set_nodelay(true);
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http2().max_concurrent_streams(streams);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(socket), TowerToHyperService::new(router)));
    if shutdown.run_until_cancelled(connection.as_mut()).await.is_none() {
        connection.as_mut().graceful_shutdown();
        _ = connection.await;
    }
}
