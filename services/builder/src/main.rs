use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;

/// Builds patches to an engine in a sandbox
#[derive(Parser)]
#[command(version)]
#[command(after_help = "Example:\n  gauntlet-builder --listen 127.0.0.1:7077 --data data")]
struct Args {
    #[command(flatten)]
    listen: gauntlet_spine::ListenArgs,
    /// Where builds and images are kept. Without S3 and a registry, campaigns and the stress tester must see the same folder
    #[arg(long, env = "GAUNTLET_DATA", value_name = "DIR")]
    data: PathBuf,
    #[command(flatten)]
    artifacts: gauntlet_artifacts::Args,
    #[command(flatten)]
    images: gauntlet_image::Args,
    #[command(flatten)]
    folders: gauntlet_hub::FolderArgs,
    #[command(flatten)]
    jobs: gauntlet_spine::jobs::JobArgs,
}

fn main() -> ExitCode {
    if let Some(code) = gauntlet_sandbox::run_if_warden() {
        return code;
    }
    let args = Args::parse();
    gauntlet_spine::process::service("builder", async |shutdown| {
        args.folders.confine()?;
        gauntlet_spine::disk::watch(&args.data);
        let (artifacts, images) = (args.artifacts.open(&args.data)?, args.images.open(&args.data)?);
        let server = gauntlet_builder::server(&args.data, &artifacts, images, args.jobs.deployer()?)?;
        server.serve(args.listen.bind().await?, shutdown).await
    })
}
