//! How a command reaches a running platform.

use anyhow::{Context, anyhow};
use gauntlet_spine::client::{self, Channel};

pub const DEFAULT_SERVER: &str = "127.0.0.1:7070";

#[derive(clap::Args)]
pub struct ServerArgs {
    /// The platform's address, with https:// for TLS. If it needs an API key, set GAUNTLET_API_KEY
    #[arg(long, env = "GAUNTLET_SERVER", default_value = DEFAULT_SERVER, value_name = "ADDR")]
    pub server: String,
}

pub fn api_key() -> Option<String> {
    std::env::var("GAUNTLET_API_KEY").ok().map(|key| key.trim().to_owned()).filter(|key| !key.is_empty())
}

impl ServerArgs {
    pub async fn call<T>(&self, calls: impl AsyncFnOnce(&Channel) -> anyhow::Result<T>) -> anyhow::Result<T> {
        let gateway = Channel::public(&self.server, api_key().as_deref()).context("--server")?;
        calls(&gateway).await.map_err(|error| match error.downcast_ref() {
            Some(status) if client::is_from_transport(status) && error.root_cause().to_string().contains("certificate") => {
                anyhow!("{}: {}. GAUNTLET_TLS_CA names the authority to trust", self.server, error.root_cause())
            }
            Some(status) if client::is_from_transport(status) => {
                anyhow!(
                    "cannot reach a platform at {} ({}): start one with `gauntlet up`, or give --server, after https:// for TLS",
                    self.server,
                    error.root_cause()
                )
            }
            Some(status) if status.code() == tonic::Code::Unauthenticated => anyhow!("GAUNTLET_API_KEY: {}", status.message()),
            _ => error,
        })
    }
}

#[derive(clap::Args)]
pub struct SubmissionArgs {
    /// The submission's id, such as smol_v1
    pub id: String,
    #[command(flatten)]
    pub server: ServerArgs,
}
