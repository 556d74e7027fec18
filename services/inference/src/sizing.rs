//! Answers the deployer's two questions about GPUs, so that it need not link the engine.
//!
//! ```text
//! PROGRAM --list-gpus DEVICE                 the usable GPUs
//! PROGRAM --gpu-memory SETTINGS ARTIFACT...  what a replica of these artifacts needs, with this file of chat settings
//! ```
//!
//! Each prints JSON, or else prints its error and fails. An empty `SETTINGS` means the defaults.

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use gauntlet_checkpoint::Checkpoint;
use gauntlet_checkpoint::quantization::Profile;
use gauntlet_cuda::{DeviceChoice, Footprint, Gpu};
use gauntlet_requests::Settings;
use serde_json::{Value, json};

use crate::cache_size::bytes_of;

/// A program that serves replicas calls this first. It returns `None` unless the arguments are one of the questions.
pub fn answer_if_asked() -> Option<ExitCode> {
    let arguments = Vec::from_iter(std::env::args_os().skip(1));
    let answer = match arguments.as_slice() {
        [flag, device] if flag == "--list-gpus" => gpus(&device.to_string_lossy()),
        [flag, settings, artifacts @ ..] if flag == "--gpu-memory" => memory(settings.as_ref(), artifacts),
        _ => return None,
    };
    Some(match answer {
        Ok(answer) => {
            println!("{answer}");
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        }
    })
}

fn gpus(device: &str) -> anyhow::Result<Value> {
    let gpus = device.parse::<DeviceChoice>().map_err(anyhow::Error::msg)?.gpus()?;
    let describe = |gpu: Gpu| json!({"index": gpu.index, "name": gpu.name, "memory_bytes": gpu.memory_bytes});
    Ok(gpus.into_iter().map(describe).collect())
}

fn memory(settings: &Path, artifacts: &[OsString]) -> anyhow::Result<Value> {
    let given = (settings != Path::new("")).then(|| gauntlet_datafiles::documents::read(settings)).transpose()?;
    let chat = Settings::resolve(&given.unwrap_or_default(), true)?;
    let models = artifacts.iter().map(|folder| Checkpoint::open(Path::new(folder))).collect::<Result<Vec<_>, _>>()?;
    let footprint = Footprint::of(models.iter().map(|model| (model, Profile::stored_in(model))));
    Ok(json!({
        "model_bytes": footprint.fixed(),
        "classifier_cache_bytes": footprint.classifier_cache,
        "chat_cache_bytes": bytes_of(&chat, &footprint),
    }))
}
