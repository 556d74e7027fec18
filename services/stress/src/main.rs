use std::process::ExitCode;

use clap::Parser;
use gauntlet_spine::client::Channel;
use gauntlet_stress::Racer;

/// Measures deployments
#[derive(Parser)]
#[command(version)]
#[command(after_help = "Example:\n  gauntlet-stress --listen 127.0.0.1:7074 --deployer 127.0.0.1:7073")]
struct Args {
    #[command(flatten)]
    listen: gauntlet_spine::ListenArgs,
    /// The address of the deployer
    #[arg(long, env = "GAUNTLET_DEPLOYER", value_name = "ADDR")]
    deployer: String,
    #[command(flatten)]
    config: gauntlet_stress::Config,
    #[command(flatten)]
    folders: gauntlet_hub::FolderArgs,
    /// Where engines' images are kept. Without it, it holds no races
    #[arg(long, env = "GAUNTLET_DATA", value_name = "DIR")]
    data: Option<std::path::PathBuf>,
    #[command(flatten)]
    images: gauntlet_image::Args,
    #[command(flatten)]
    jobs: gauntlet_spine::jobs::JobArgs,
}

fn main() -> ExitCode {
    if let Some(code) = gauntlet_sandbox::run_if_warden() {
        return code;
    }
    let args = Args::parse();
    gauntlet_spine::process::service("stress", async |shutdown| {
        args.folders.confine()?;
        let racer = match args.jobs.deployer()? {
            Some(deployer) => Some(Racer::Jobs(deployer)),
            None => args.data.map(|data| args.images.open(&data)).transpose()?.map(Racer::Here),
        };
        gauntlet_stress::server(&args.config, &Channel::new(&args.deployer)?, racer)
            .serve(args.listen.bind().await?, shutdown)
            .await
    })
}
