use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;

/// Keeps replicas running, as child processes
#[derive(Parser)]
#[command(version)]
struct Args {
    #[command(flatten)]
    listen: gauntlet_spine::ListenArgs,
    /// Where its records and the artifacts are kept
    #[arg(long, env = "GAUNTLET_DATA", value_name = "DIR")]
    data: PathBuf,
    /// The program that serves a replica
    #[arg(long, env = "GAUNTLET_REPLICA_PROGRAM", default_value = "gauntlet-inference", value_name = "PATH")]
    replica_program: PathBuf,
    #[command(flatten)]
    device: gauntlet_deployer::DeviceArgs,
    #[command(flatten)]
    endpoints: gauntlet_deployer::EndpointArgs,
}

fn main() -> ExitCode {
    let args = Args::parse();
    gauntlet_spine::trace::init(None);
    gauntlet_spine::process::main(async |shutdown| {
        let (gpus, replica_command) = (args.device.gpus()?, vec![args.replica_program.into()]);
        let config = gauntlet_deployer::Config { endpoints: args.endpoints, gpus, data: args.data, replica_command };
        gauntlet_deployer::serve(config, args.listen.bind().await?, shutdown).await
    })
}
