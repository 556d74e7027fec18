use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;

/// Turns checkpoints into artifacts
#[derive(Parser)]
#[command(version)]
struct Args {
    #[command(flatten)]
    listen: gauntlet_spine::ListenArgs,
    /// Where artifacts are kept. Without S3, the deployer must see the same folder
    #[arg(long, env = "GAUNTLET_DATA", value_name = "DIR")]
    data: PathBuf,
    #[command(flatten)]
    artifacts: gauntlet_artifacts::Args,
    #[command(flatten)]
    folders: gauntlet_source::FolderArgs,
}

fn main() -> ExitCode {
    let args = Args::parse();
    gauntlet_spine::process::service("quantizer", async |shutdown| {
        args.folders.confine()?;
        gauntlet_quantizer::server(args.artifacts.open(&args.data)?).serve(args.listen.bind().await?, shutdown).await
    })
}
