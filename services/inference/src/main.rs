use std::process::ExitCode;
use std::sync::Arc;

use clap::Parser;

/// Serves one replica
#[derive(Parser)]
#[command(version)]
struct Args {
    #[command(flatten)]
    serve: gauntlet_inference::ServeArgs,
    /// Print the address as JSON once ready
    #[arg(long)]
    json: bool,
}

fn main() -> ExitCode {
    let args = Args::parse();
    gauntlet_spine::process::service("inference", async |shutdown| {
        gauntlet_inference::serve(args.serve, args.json, Arc::new(|_, _, _| {}), shutdown).await
    })
}
