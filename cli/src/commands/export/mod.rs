//! `gauntlet export`: all that is needed to serve a submission elsewhere.

mod origin;
mod serving;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use gauntlet_checkpoint::verify_artifact;
use gauntlet_intake::spec::chat_settings;
use gauntlet_proto::json;
use gauntlet_proto::v1::Submission;
use gauntlet_quantize::export;
use gauntlet_spine::client::never_connected;
use serde_json::json;
use tempfile::TempDir;
use tokio::task::block_in_place;

use self::origin::{DataArgs, Origin};
use self::serving::{BASE_FOLDER, REWARD_FOLDER, SETTINGS_FILE};
use super::server::{DEFAULT_SERVER, ServerArgs};
use crate::view::model_card::Commands;
use crate::view::progress::Bars;
use crate::view::{Output, model_card};

#[derive(clap::Args)]
pub struct ExportArgs {
    /// The submission's id, such as smol_v1
    id: String,
    /// The folder to write, which must be new or empty
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The platform's address. If it needs an API key, set GAUNTLET_API_KEY [default: GAUNTLET_SERVER, or 127.0.0.1:7070
    /// if a platform runs there]
    #[arg(long, value_name = "ADDR", conflicts_with = "data")]
    server: Option<String>,
    #[command(flatten)]
    data: DataArgs,
}

pub async fn export(ExportArgs { id, out: folder, server, data }: ExportArgs, out: Output) -> anyhow::Result<()> {
    let folder = std::path::absolute(folder).context("--out")?;
    let is_free = !folder.exists() || folder.read_dir().is_ok_and(|mut entries| entries.next().is_none());
    ensure!(is_free, "--out: {} is not an empty folder", folder.display());
    // Either flag wins over both variables, since a platform and a folder may each have a submission of this id.
    let server = server.or_else(|| std::env::var("GAUNTLET_SERVER").ok().filter(|_| data.data.is_none()));
    let is_optional = server.is_none();
    let of_platform = async |gateway: &_| match Origin::of_platform(gateway, &id).await {
        Err(error) if is_optional && error.downcast_ref().is_some_and(never_connected) => Ok(None),
        found => found.map(Some),
    };
    let found = match server {
        None if data.folder().is_some() => None,
        server => ServerArgs { server: server.unwrap_or(DEFAULT_SERVER.into()) }.call(of_platform).await?,
    };
    let (origin, submission) = match found {
        Some(found) => found,
        None => Origin::of_data(&data, &id).await?,
    };
    let (commands, warnings) = write(&origin, &submission, &folder).await.with_context(|| id.clone())?;
    warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
    let path = folder.display().to_string();
    out.print(
        || json!({"submission_id": id, "path": path, "command": commands.gauntlet, "vllm_command": commands.vllm, "warnings": warnings}),
        || format!("{path} holds {id}. Its README.md has the measurements, and serve.sh serves it"),
    )
}

/// Everything is written to a hidden folder and then moved, so a failure leaves nothing that looks finished.
async fn write(
    origin: &Origin,
    submission: &Submission,
    destination: &Path,
) -> anyhow::Result<(Commands, Vec<String>)> {
    ensure!(!submission.is_endpoint(), "it is an endpoint, so the platform has no weights of it");
    let artifacts = submission.artifact.as_ref().zip(submission.reward_artifact.as_ref());
    let (artifact, reward) =
        artifacts.filter(|_| submission.stress_check.is_some()).context("it has never been live")?;
    // A folder that exists is kept, with its permissions. It may be a mount point, a link or the current folder.
    let is_new = !destination.exists();
    let parent = destination.parent().filter(|_| is_new).unwrap_or(destination);
    let work = fs::create_dir_all(parent).and_then(|()| TempDir::with_prefix_in(".export-", parent));
    let work = work.with_context(|| format!("--out: cannot write in {}", parent.display()))?;
    let ([model, adapter, root], bar) =
        (["model", "adapter", "export"].map(|it| work.path().join(it)), Bars::default().bar(&submission.id));
    let copy =
        async |key: &str, folder: &Path| origin.copy(&submission.id, key, folder, |it| bar.show("", Some(&it))).await;

    let ((model_key, adapter_key), settings) =
        (artifact.served_keys(), submission.spec.as_ref().map(chat_settings).unwrap_or_default());
    copy(model_key, &model).await?;
    // An adapter is at the top, so that nothing that loads the folder gets its base alone.
    let served = adapter_key.map_or(Ok(root.clone()), |_| fs::create_dir(&root).map(|()| root.join(BASE_FOLDER)))?;
    let warnings = block_in_place(|| export::model(&model, &served, &settings))?;
    let mut rank = None;
    if let Some(key) = adapter_key {
        copy(key, &adapter).await?;
        rank = Some(export::adapter(&adapter, &root, &served, &destination.join(BASE_FOLDER).display().to_string())?);
    }
    copy(&reward.key, &root.join(REWARD_FOLDER)).await?;
    verify_artifact(&root.join(REWARD_FOLDER)).context("its reward model")?;

    let commands = serving::commands(submission, rank)?;
    fs::write(root.join(SETTINGS_FILE), format!("{:#}\n", json::to_value(&settings)))?;
    fs::write(root.join("README.md"), model_card::render(submission, &commands, &warnings)?)?;
    fs::write(
        root.join("serve.sh"),
        format!("#!/bin/sh\ncd \"$(dirname \"$0\")\" && exec {} \"$@\"\n", commands.gauntlet),
    )?;
    fs::set_permissions(root.join("serve.sh"), PermissionsExt::from_mode(0o755))?;
    let moved = if is_new { fs::rename(root, destination) } else { move_entries(&root, destination) };
    moved.with_context(|| format!("--out: cannot make {}", destination.display()))?;
    Ok((commands, warnings))
}

fn move_entries(from: &Path, to: &Path) -> std::io::Result<()> {
    let entries = fs::read_dir(from)?.collect::<Result<Vec<_>, _>>()?;
    entries.iter().try_for_each(|entry| fs::rename(entry.path(), to.join(entry.file_name())))
}
