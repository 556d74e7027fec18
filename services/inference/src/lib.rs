//! One replica: a chat model, a reward model or both, or else a decision model, behind gRPC and HTTP.

mod adapters;
mod args;
mod cache_size;
mod decide;
mod endpoint;
mod error;
mod external;
mod grpc;
mod load;
mod memory;
mod model;
pub mod offline;
mod openai;
mod pool;
mod replica;
mod serve_args;
pub mod sizing;
mod start;
mod tenants;
mod usage;

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures::future::OptionFuture;
use gauntlet_proto::v1::Hardware;
use gauntlet_proto::v1::inference_service_server::InferenceServiceServer;
use gauntlet_proto::v1::tenant_service_server::TenantServiceServer;
use gauntlet_spine::{Server, trace};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::external::Running;
use crate::tenants::{Others, Tenants};

pub use args::ModelArgs;
pub use model::FetchedModel;
pub use replica::Replica;
pub use serve_args::ServeArgs;

/// The server accepts this many more requests than the engine's queue, so that the engine can refuse them with its
/// reason.
const SPARE_REQUESTS: usize = 256;
/// Each tenant has a queue of its own, so a replica with several accepts this many times the requests.
const FULL_QUEUES: usize = 16;
/// A list of tenants holds all their settings, so it may be larger than any user's request.
const MAX_TENANTS_BYTES: usize = 256 << 20;
/// How long a chat template may stay overdue before the replica exits. The delay allows for a slow machine.
const STUCK_TEMPLATE_SECONDS: u32 = 3;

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
    args.engine.engine.check_gpus(args.engine.gpus)?;
    let mut external = None;
    let loading = async {
        match args.engine.engine.is_external() {
            true => start::external(&args, defaults, on_download, &mut external).await,
            false => start::native(&args, defaults, on_download).await.map(Some),
        }
    };
    let loaded = shutdown.run_until_cancelled(loading.instrument(span.clone())).await;
    let serving = async {
        let tenants = loaded.context("interrupted while loading")??;
        if let Some(Tenants { base, .. }) = &tenants {
            let (Hardware { device, kernels, threads, .. }, kv_cache_mib) = (&base.hardware, base.cache_bytes >> 20);
            span.in_scope(|| tracing::info!(%address, device, kernels, threads, kv_cache_mib, "serving"));
        }
        drop(span);
        announce();
        let takes_requests = tenants.is_some();
        let server = tenants.map_or_else(|| Server::new("inference"), |tenants| server(tenants, max_requests));
        tokio::select! {
            result = server.drain_timeout(drain).serve(listener, shutdown) => result,
            () = template_is_stuck() => anyhow::bail!("the chat template does not end, so the replica is exiting to stop it"),
            Some(error) = OptionFuture::from(external.as_ref().map(Running::ended)) => Err(error),
            Some(error) = OptionFuture::from(external.as_ref().map(Running::gone_silent)), if takes_requests => Err(error),
        }
    };
    let result = serving.await;
    OptionFuture::from(external.map(Running::stop)).await;
    result
}

async fn template_is_stuck() {
    let mut seconds = 0;
    while seconds < STUCK_TEMPLATE_SECONDS {
        tokio::time::sleep(Duration::from_secs(1)).await;
        seconds = if gauntlet_text::template_is_overdue() { seconds + 1 } else { 0 };
    }
}

fn server(tenants: Tenants, max_requests: usize) -> Server {
    let (tenants, mut server) = (Arc::new(tenants), Server::new("inference"));
    if let Others::Pool(pool) = &tenants.others {
        server = server.grpc(TenantServiceServer::from_arc(pool.clone()).max_decoding_message_size(MAX_TENANTS_BYTES));
    }
    let queues = if matches!(tenants.others, Others::None) { 1 } else { FULL_QUEUES };
    server
        .unhealthy_after(tenants.base.engine.stopped())
        .max_open_requests(queues * max_requests + SPARE_REQUESTS)
        .http(openai::routes(tenants.clone()).merge(decide::routes(tenants.clone())))
        .grpc(InferenceServiceServer::new(grpc::Inference(tenants)))
}

#[cfg(test)]
mod tests;
