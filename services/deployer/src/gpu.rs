//! Asks the replica's program which GPUs there are, and how much memory a replica needs on one. Only the engine knows
//! either, and the deployer does not link it.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, anyhow};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::process::Command;

/// An allowance for the driver's context, the libraries' kernels and the CUDA graphs of one process.
pub const CONTEXT_BYTES: usize = 768 << 20;
/// The same for an external engine, with its activations.
pub const EXTERNAL_WORKING_MIB: u64 = 4 << 10;

#[derive(Clone, Deserialize)]
pub struct Gpu {
    pub index: usize,
    pub name: String,
    pub memory_bytes: usize,
}

#[derive(Deserialize)]
pub struct ReplicaMemory {
    /// Weights and working space.
    pub model_bytes: usize,
    pub classifier_cache_bytes: usize,
    /// The KV cache and the recurrent states of one full-length chat.
    pub chat_cache_bytes: usize,
}

/// The GPUs that `device` allows. An empty list means that replicas run on the CPU.
pub async fn list(program: &OsStr, device: &str) -> anyhow::Result<Vec<Gpu>> {
    if device.trim().eq_ignore_ascii_case("cpu") {
        return Ok(Vec::new());
    }
    let gpus: Vec<Gpu> = ask(Command::new(program).args(["--list-gpus", device]))
        .await?
        .map_err(|cause| anyhow!("--device: {cause}"))?;
    if gpus.is_empty() {
        tracing::info!("--device auto takes the CPU, since there is no GPU");
    }
    Ok(gpus)
}

pub async fn memory(program: &OsStr, settings: Option<&Path>, artifacts: &[PathBuf]) -> anyhow::Result<ReplicaMemory> {
    let mut command = Command::new(program);
    command.arg("--gpu-memory").arg(settings.unwrap_or(Path::new(""))).args(artifacts);
    ask(&mut command).await?.map_err(anyhow::Error::msg)
}

/// The inner error is the program's own refusal. The outer one means that it gave no answer.
async fn ask<T: DeserializeOwned>(command: &mut Command) -> anyhow::Result<Result<T, String>> {
    let output = command.stdin(Stdio::null()).kill_on_drop(true).output().await;
    let failed = || format!("cannot query the replica program {}", command.as_std().get_program().display());
    let output = output.with_context(failed)?;
    let said = String::from_utf8_lossy(&output.stderr).trim().to_owned();
    match output.status.code() {
        Some(0) => Ok(Ok(serde_json::from_slice(&output.stdout).with_context(failed)?)),
        Some(1) => Ok(Err(said)),
        _ => Err(anyhow!("it ended with {}: {said}", output.status).context(failed())),
    }
}
