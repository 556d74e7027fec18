//! One replica: a chat model, a reward model or both, or else a decision model, behind gRPC and HTTP.

mod adapters;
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
mod pool;
mod replica;
pub mod sizing;
mod tenants;
mod usage;

use std::io::Read;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use gauntlet_artifacts::Store;
use gauntlet_checkpoint::quantization::Profile;
use gauntlet_diagnostics::selftest::open_tested;
use gauntlet_proto::v1::Hardware;
use gauntlet_proto::v1::inference_service_server::InferenceServiceServer;
use gauntlet_proto::v1::tenant_service_server::TenantServiceServer;
use gauntlet_spine::{Server, trace};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::adapters::Adapters;
use crate::pool::Pool;
use crate::tenants::{Others, Tenants};

pub use args::ModelArgs;
pub use model::FetchedModel;
pub use replica::Replica;

/// The server accepts this many more requests than the engine's queue, so that the engine can refuse them with its
/// reason.
const SPARE_REQUESTS: usize = 256;
/// Each tenant has a queue of its own, so a replica with several accepts this many times the requests.
const FULL_QUEUES: usize = 16;
/// A list of tenants holds all their settings, so it may be larger than any user's request.
const MAX_TENANTS_BYTES: usize = 256 << 20;
/// How long a chat template may stay overdue before the replica exits. The delay allows for a slow machine.
const STUCK_TEMPLATE_SECONDS: u32 = 3;

#[derive(clap::Args)]
pub struct ServeArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    /// A JSON, YAML or TOML file with the generation_params and formatter of chat requests
    #[arg(long, value_name = "FILE")]
    pub settings: Option<PathBuf>,
    /// Also serve this folder's LoRA adapter, for requests whose model or submission_id is NAME. Repeat it for several
    #[arg(long = "adapter", value_name = "NAME=FOLDER", value_parser = named_folder)]
    pub adapters: Vec<(String, PathBuf)>,
    /// The most memory that adapters may take
    #[arg(long, env = "GAUNTLET_ADAPTER_MEMORY_MIB", default_value = "4096", value_name = "MIB")]
    pub adapter_memory_mib: u32,
    /// The most requests that may be queued or running, for each adapter or submission. Further ones are refused at once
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
    /// For the deployer: serve the deployments of this pool, as it names them
    #[arg(long, hide = true)]
    pub pool: Option<String>,
    /// For the deployer: apply the adapter with this key to every request
    #[arg(long, hide = true, conflicts_with = "pool")]
    pub adapter_artifact: Option<String>,
    /// Where adapters' artifacts are fetched from, if the replica does that itself.
    #[arg(skip)]
    pub store: Option<Store>,
    /// For the deployer: relay chats to this server, with MODEL as the model's name there
    #[arg(long, hide = true)]
    pub endpoint: Option<String>,
    #[arg(long, hide = true, requires = "endpoint")]
    pub endpoint_key_file: Option<PathBuf>,
}

fn named_folder(text: &str) -> Result<(String, PathBuf), &'static str> {
    let parts = text.split_once('=').filter(|(name, folder)| !name.is_empty() && !folder.is_empty());
    parts
        .map(|(name, folder)| (name.into(), folder.into()))
        .ok_or("expected NAME=FOLDER, such as polite=runs/7/checkpoint-500")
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
        let (model, gpu) = (args.model.clone(), args.model.device.gpu()?);
        let models = model.fetch(Profile::None, on_download).await?;
        let adapters = Adapters::new(&models[0], args.store.clone(), args.adapter_memory_mib);
        let start = move || model.start(&open_tested(&model.device, gpu)?, &models, defaults, max_requests);
        tenants(&args, tokio::task::spawn_blocking(start).await??, adapters).await
    };
    let loading = loading.instrument(span.clone());
    let tenants = shutdown.run_until_cancelled(loading).await.context("interrupted while loading")??;

    let Hardware { device, kernels, threads, .. } = &tenants.base.hardware;
    span.in_scope(
        || tracing::info!(%address, device, kernels, threads, kv_cache_mib = tenants.base.cache_bytes >> 20, "serving"),
    );
    drop(span);
    announce();
    tokio::select! {
        result = server(tenants, max_requests).drain_timeout(drain).serve(listener, shutdown) => result,
        () = template_is_stuck() => anyhow::bail!("the chat template does not end, so the replica is exiting to stop it"),
    }
}

async fn tenants(args: &ServeArgs, mut base: Replica, adapters: Adapters) -> anyhow::Result<Tenants> {
    if let Some(key) = &args.adapter_artifact {
        base = base.for_tenant(base.defaults.clone(), Some(adapters.load_artifact(&base.engine, key).await?));
    }
    let (base, mut named) = (Arc::new(base), Vec::<(String, _)>::new());
    for (name, folder) in &args.adapters {
        let is_taken = *name == base.model || named.iter().any(|(other, _)| other == name);
        ensure!(!is_taken, "--adapter: the name {name} is taken");
        let adapter = adapters.load(&base.engine, folder).await.map_err(|error| {
            let can_merge = matches!(error.downcast_ref(), Some(gauntlet_checkpoint::Error::CannotShare(_)));
            let hint = if can_merge { " (to serve it merged, give it as the model)" } else { "" };
            error.context(format!("--adapter {name}{hint}"))
        })?;
        named.push((name.clone(), Arc::new(base.for_tenant(base.defaults.clone(), Some(adapter)))));
    }
    let others = match &args.pool {
        Some(id) => Others::Pool(Arc::new(Pool::new(id.clone(), base.clone(), adapters))),
        None if named.is_empty() => Others::None,
        None => Others::Named(named),
    };
    Ok(Tenants { base, others })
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
