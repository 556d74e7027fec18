//! One replica: a chat model, a reward model or both, or else a decision model, behind gRPC and HTTP.

mod args;
mod cache_size;
mod decide;
mod endpoint;
mod error;
mod grpc;
mod load;
mod memory;
mod model;
pub mod offline;
mod openai;
mod replica;
pub mod sizing;
mod usage;

use std::io::Read;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use gauntlet_checkpoint::quantization::Profile;
use gauntlet_diagnostics::selftest::open_tested;
use gauntlet_proto::v1::Hardware;
use gauntlet_proto::v1::inference_service_server::InferenceServiceServer;
use gauntlet_spine::{Server, trace};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

pub use args::ModelArgs;
pub use model::FetchedModel;
pub use replica::Replica;

/// The server accepts this many more requests than the engine's queue, so that the engine can refuse them with its
/// reason.
const SPARE_REQUESTS: usize = 256;
/// How long a chat template may stay overdue before the replica exits. The delay allows for a slow machine.
const STUCK_TEMPLATE_SECONDS: u32 = 3;

#[derive(clap::Args)]
pub struct ServeArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    /// A JSON, YAML or TOML file with the generation_params and formatter of chat requests
    #[arg(long, value_name = "FILE")]
    pub settings: Option<PathBuf>,
    /// The most requests that may be queued or running. Further ones are refused at once
    #[arg(long, env = "GAUNTLET_MAX_REQUESTS", default_value = "512", value_name = "N", value_parser = clap::value_parser!(u32).range(1..=65_536))]
    pub max_requests: u32,
    /// Where to listen; port 0 takes a free one
    #[arg(long, default_value = "127.0.0.1:8000", value_name = "ADDR")]
    pub listen: String,
    /// How long open requests have to finish after SIGINT or SIGTERM
    #[arg(long, env = "GAUNTLET_DRAIN_SECONDS", default_value = "5", value_name = "SECONDS")]
    pub drain_seconds: u32,
    /// For the deployer: exit when standard input closes, which happens however the deployer dies
    #[arg(long, hide = true)]
    pub supervised: bool,
    /// For the deployer: relay chats to this server, with MODEL as the model's name there
    #[arg(long, hide = true)]
    pub endpoint: Option<String>,
    #[arg(long, hide = true, requires = "endpoint")]
    pub endpoint_key_file: Option<PathBuf>,
}

/// Loads the models and serves them until `shutdown`. With `json`, prints `{"address": ...}` once ready.
pub async fn serve(
    args: ServeArgs,
    json: bool,
    on_download: gauntlet_hub::OnDownload,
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
    let defaults = args.settings.as_deref().map(gauntlet_datafiles::documents::read).transpose()?;
    gauntlet_requests::Settings::resolve(&defaults.clone().unwrap_or_default(), true)?;
    let (max_requests, address) = (args.max_requests as usize, listener.local_addr()?);
    let drain = Duration::from_secs(args.drain_seconds.into());
    let announce = || {
        if json {
            println!("{}", serde_json::json!({"address": address.to_string()}));
        }
    };
    if let Some(url) = &args.endpoint {
        let relay = endpoint::Relay::new(url, args.model.model, args.endpoint_key_file, defaults)?;
        announce();
        return relay.server().max_open_requests(max_requests).drain_timeout(drain).serve(listener, shutdown).await;
    }
    let loading = async {
        let (args, gpu) = (args.model.clone(), args.model.device.gpu()?);
        let models = args.fetch(Profile::None, on_download).await?;
        tokio::task::spawn_blocking(move || {
            args.start(&open_tested(&args.device, gpu)?, &models, defaults, max_requests)
        })
        .await?
    };
    let loading = loading.instrument(span.clone());
    let replica = Arc::new(shutdown.run_until_cancelled(loading).await.context("interrupted while loading")??);

    let Hardware { device, kernels, threads, .. } = &replica.hardware;
    span.in_scope(
        || tracing::info!(%address, device, kernels, threads, kv_cache_mib = replica.cache_bytes >> 20, "serving"),
    );
    drop(span);
    announce();
    tokio::select! {
        result = server(replica, max_requests).drain_timeout(drain).serve(listener, shutdown) => result,
        () = template_is_stuck() => anyhow::bail!("the chat template does not end, so the replica is exiting to stop it"),
    }
}

async fn template_is_stuck() {
    let mut seconds = 0;
    while seconds < STUCK_TEMPLATE_SECONDS {
        tokio::time::sleep(Duration::from_secs(1)).await;
        seconds = if gauntlet_text::template_is_overdue() { seconds + 1 } else { 0 };
    }
}

fn server(replica: Arc<Replica>, max_requests: usize) -> Server {
    Server::new("inference")
        .unhealthy_after(replica.engine.stopped())
        .max_open_requests(max_requests + SPARE_REQUESTS)
        .http(openai::routes(replica.clone()).merge(decide::routes(replica.clone())))
        .grpc(InferenceServiceServer::new(grpc::Inference(replica)))
}

#[cfg(test)]
mod tests;
