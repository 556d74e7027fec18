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
    deployer: gauntlet_deployer::Args,
    #[command(flatten)]
    database: gauntlet_db::Args,
    #[command(flatten)]
    bus: gauntlet_bus::Args,
    #[command(flatten)]
    artifacts: gauntlet_artifacts::Args,
}

fn main() -> ExitCode {
    let args = Args::parse();
    gauntlet_spine::process::service("deployer", async |shutdown| {
        let config = gauntlet_deployer::Config {
            gpus: args.deployer.gpus()?,
            args: args.deployer,
            database: args.database.location(&args.data)?,
            bus: args.bus.connect()?,
            artifacts: args.artifacts.open(&args.data)?,
            data: args.data,
            replica_command: vec![args.replica_program.into()],
        };
        gauntlet_deployer::serve(config, args.listen.bind().await?, shutdown).await
    })
}
