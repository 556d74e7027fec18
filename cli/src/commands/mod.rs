pub mod battle;
pub mod board;
pub mod campaign;
pub mod chat;
pub mod client;
pub mod judge_check;
pub mod keys;
pub mod lifecycle;
pub mod local;
mod platform_flags;
pub mod rate;
mod rows;
pub mod run;
pub mod stress;

use anyhow::Context;
use tokio_util::sync::CancellationToken;

/// Drops `command` at Ctrl-C.
pub async fn until(
    shutdown: &CancellationToken,
    command: impl Future<Output = anyhow::Result<()>>,
) -> anyhow::Result<()> {
    shutdown.run_until_cancelled(Box::pin(command)).await.context("interrupted")?
}
