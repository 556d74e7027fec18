use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Context;
use clap::Parser;

/// Serves one replica
#[derive(Parser)]
#[command(version)]
#[command(after_help = "Example:\n  gauntlet-inference HuggingFaceTB/SmolLM2-135M-Instruct --profile int8")]
struct Args {
    #[command(flatten)]
    serve: gauntlet_inference::ServeArgs,
    /// Print the address as JSON once ready
    #[arg(long)]
    json: bool,
    /// For the deployer: the models are the keys of artifacts, to be fetched from the store
    #[arg(long, requires = "data")]
    from_store: bool,
    /// Where those artifacts are cached
    #[arg(long, env = "GAUNTLET_DATA", value_name = "DIR")]
    data: Option<PathBuf>,
    #[command(flatten)]
    artifacts: gauntlet_artifacts::Args,
}

fn main() -> ExitCode {
    if let Some(code) = gauntlet_inference::sizing::answer_if_asked() {
        return code;
    }
    let mut args = Args::parse();
    gauntlet_spine::process::service("inference", async |shutdown| {
        let mut held = Vec::new();
        if let Some(data) = args.data.filter(|_| args.from_store) {
            let (store, models) = (args.artifacts.open(&data)?, &mut args.serve.model);
            for model in [&mut models.model].into_iter().chain(&mut models.reward_model) {
                let artifact = shutdown.run_until_cancelled(store.hold(&model.parse()?)).await;
                let artifact = artifact.context("interrupted while fetching")??;
                *model = artifact.folder.display().to_string();
                held.push(artifact);
            }
            args.serve.store = Some(store);
        }
        gauntlet_inference::serve(args.serve, args.json, Arc::new(|_, _, _| {}), shutdown).await
    })
}
