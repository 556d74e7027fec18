use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;

/// Turns checkpoints into artifacts
#[derive(Parser)]
#[command(version)]
struct Args {
    #[command(flatten)]
    listen: gauntlet_spine::ListenArgs,
    /// Where artifacts are kept; the deployer must see the same folder
    #[arg(long, env = "GAUNTLET_DATA", value_name = "DIR")]
    data: PathBuf,
}

fn main() -> ExitCode {
    let args = Args::parse();
    gauntlet_spine::process::service("quantizer", async |shutdown| {
        gauntlet_quantizer::server(gauntlet_artifacts::Store::new(&args.data))
            .serve(args.listen.bind().await?, shutdown)
            .await
    })
}
