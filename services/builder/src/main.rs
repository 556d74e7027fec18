use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use gauntlet_spine::client::Channel;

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
    /// Have the deployer at this address run each build as a Kubernetes Job
    #[arg(long, env = "GAUNTLET_JOB_DEPLOYER", value_name = "ADDR")]
    job_deployer: Option<String>,
    /// Build in this process, whatever --job-deployer says. The deployer passes this to a Job's pod
    #[arg(long)]
    in_job: bool,
}

fn main() -> ExitCode {
    if let Some(code) = gauntlet_sandbox::run_if_warden() {
        return code;
    }
    let args = Args::parse();
    gauntlet_spine::process::service("builder", async |shutdown| {
        args.folders.confine()?;
        gauntlet_spine::disk::watch(&args.data);
        let jobs = args.job_deployer.filter(|_| !args.in_job).map(|address| Channel::new(&address)).transpose()?;
        let (artifacts, images) = (args.artifacts.open(&args.data)?, args.images.open(&args.data)?);
        let server = gauntlet_builder::server(&args.data, &artifacts, images, jobs)?;
        server.serve(args.listen.bind().await?, shutdown).await
    })
}
