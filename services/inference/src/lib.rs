//! One replica: a chat model, a reward model or both, behind gRPC and OpenAI's completions route.

mod error;
mod grpc;
mod load;
mod openai;
mod replica;

use std::io::Read;
use std::sync::Arc;

use anyhow::Context;
use gauntlet_proto::v1::inference_service_server::InferenceServiceServer;
use gauntlet_spine::{Server, trace};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

pub use load::ReplicaArgs;

/// Requests beyond the engine's queue must still reach it, to be told why they are refused.
const SPARE_REQUESTS: usize = 256;

#[derive(clap::Args)]
pub struct ServeArgs {
    #[command(flatten)]
    pub replica: ReplicaArgs,
    /// Where to listen; port 0 takes a free one
    #[arg(long, default_value = "127.0.0.1:8000", value_name = "ADDR")]
    pub listen: String,
    /// For the deployer: end when standard input closes, which it does however the deployer dies
    #[arg(long, hide = true)]
    pub supervised: bool,
}

/// Loads the models and serves them until `shutdown`. With `json`, prints `{"address": ...}` once ready.
pub async fn serve(
    args: ServeArgs,
    json: bool,
    on_download: gauntlet_source::OnDownload,
    shutdown: CancellationToken,
) -> anyhow::Result<()> {
    if args.supervised {
        let shutdown = shutdown.clone();
        std::thread::spawn(move || {
            let _ = std::io::stdin().read(&mut [0]);
            shutdown.cancel();
        });
    }
    let listener = gauntlet_spine::bind(&args.listen).await?;
    let span = trace::resume("load", &std::env::var(trace::ENVIRONMENT_VARIABLE).unwrap_or_default());
    let loading = args.replica.load(on_download).instrument(span.clone());
    let replica = Arc::new(shutdown.run_until_cancelled(loading).await.context("interrupted while loading")??);

    let address = listener.local_addr()?;
    span.in_scope(
        || tracing::info!(%address, kernels = replica.hardware.kernels, threads = replica.hardware.threads, "serving"),
    );
    drop(span);
    if json {
        println!("{}", serde_json::json!({"address": address.to_string()}));
    }
    server(replica, args.replica.max_requests.get()).serve(listener, shutdown).await
}

fn server(replica: Arc<replica::Replica>, max_requests: usize) -> Server {
    Server::new("inference")
        .unhealthy_after(replica.engine.stopped())
        .max_open_requests(max_requests + SPARE_REQUESTS)
        .http(openai::routes(replica.clone()))
        .grpc(InferenceServiceServer::new(grpc::Inference(replica)))
}

#[cfg(test)]
mod tests;
