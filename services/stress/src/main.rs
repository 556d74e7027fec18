use std::process::ExitCode;

use clap::Parser;
use gauntlet_spine::client::Channel;

/// Measures deployments
#[derive(Parser)]
#[command(version)]
struct Args {
    #[command(flatten)]
    listen: gauntlet_spine::ListenArgs,
    /// The address of the deployer
    #[arg(long, env = "GAUNTLET_DEPLOYER", value_name = "ADDR")]
    deployer: String,
    #[command(flatten)]
    config: gauntlet_stress::Config,
    #[command(flatten)]
    folders: gauntlet_source::FolderArgs,
}

fn main() -> ExitCode {
    let args = Args::parse();
    gauntlet_spine::process::service("stress", async |shutdown| {
        args.folders.confine()?;
        gauntlet_stress::server(&args.config, &Channel::new(&args.deployer)?)
            .serve(args.listen.bind().await?, shutdown)
            .await
    })
}
