//! The flags of `serve`.

use std::path::PathBuf;

use gauntlet_artifacts::Store;

use crate::args::ModelArgs;
use crate::external::EngineArgs;

#[derive(clap::Args)]
pub struct ServeArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    #[command(flatten)]
    pub engine: EngineArgs,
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
