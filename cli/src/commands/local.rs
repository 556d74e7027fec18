//! The commands that use one service's library alone, with no platform.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use gauntlet_intake::spec;
use gauntlet_intake::validate::{self, Report};
use gauntlet_proto::json;
use gauntlet_proto::v1::{Progress, QuantizeRequest, SubmissionSpec};
use gauntlet_quant::Profile;
use gauntlet_quantizer::Destination;
use gauntlet_spine::streams::Reporter;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::spec_args::SpecArgs;
use crate::view::progress::Bars;
use crate::view::{Output, units};

#[derive(clap::Args)]
pub struct CheckArgs {
    /// A Hugging Face repo (org/name[@revision]) or a folder
    #[arg(required_unless_present = "file")]
    model: Option<String>,
    #[command(flatten)]
    spec: SpecArgs,
}

pub async fn check(args: CheckArgs, out: Output) -> anyhow::Result<()> {
    let spec = args.spec.specs(args.model.as_slice())?.remove(0);
    let model = &spec.model;
    let Report { info, warnings, chat } = match examine(&spec).await {
        Ok(report) => report,
        Err(error) => {
            if out.json {
                out.print(|| json!({"model": model, "servable": false, "reason": format!("{error:#}")}), String::new)?;
            }
            return Err(error.context(model.clone()));
        }
    };
    warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
    let role = if chat.is_some() { "chat model" } else { "reward model" };
    let text = || {
        let (parameters, size) = (units::count(info.parameters), units::bytes(info.size_bytes));
        let facts = format!(
            "{}, {parameters} parameters, {size}, context of {} tokens",
            info.architecture, info.context_tokens
        );
        format!("{model} is servable as a {role}\n{facts}, revision {}", info.revision)
    };
    out.print(|| json!({"model": model, "servable": true, "role": role, "model_info": json::to_value(&info), "warnings": warnings}), text)
}

/// The reward model is examined only if one was named.
async fn examine(given: &SubmissionSpec) -> anyhow::Result<Report> {
    let spec = spec::complete(given.clone())?;
    let report = validate::check(&spec.model, None, spec.quantization.parse()?, spec::chat_settings(&spec)).await?;
    if !given.reward_model.is_empty() {
        let reward = validate::check_reward_model(&given.reward_model, Profile::Int8).await;
        reward.with_context(|| format!("reward model {}", given.reward_model))?;
    }
    Ok(report)
}

#[derive(clap::Args)]
pub struct QuantizeArgs {
    /// A Hugging Face repo (org/name[@revision]) or a folder
    model: String,
    /// The quantization profile: int8 or none
    #[arg(long, default_value = "int8")]
    profile: Profile,
    /// A new or empty folder, which `serve` and `submit` then take as a model
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
}

pub async fn quantize(args: QuantizeArgs, out: Output) -> anyhow::Result<()> {
    let request =
        QuantizeRequest { model: args.model.clone(), quantization: args.profile.to_string(), revision: String::new() };
    let (reporter, mut reports) = Reporter::channel();
    let show = async {
        let bar = Bars::default().bar(&args.model);
        while reports.changed().await.is_ok() {
            bar.show("", Some(&reports.borrow_and_update()));
        }
    };
    let (artifact, ()) =
        tokio::join!(gauntlet_quantizer::quantize(request, Destination::Folder(args.out.clone()), reporter), show);
    let artifact = artifact.with_context(|| args.model.clone())?;
    let folder = args.out.display().to_string();
    let as_json = || {
        let mut value = json::to_value(&artifact);
        value["path"] = folder.clone().into();
        value
    };
    out.print(as_json, || {
        format!("{folder} holds {} as {}: {}", args.model, artifact.quantization, units::bytes(artifact.size_bytes))
    })
}

pub async fn serve(
    args: gauntlet_inference::ServeArgs,
    out: Output,
    shutdown: &CancellationToken,
) -> anyhow::Result<()> {
    gauntlet_spine::trace::init(None);
    let bar = Bars::default().bar(&args.replica.model);
    let on_download = move |file: &str, done, total| bar.show("", Some(&Progress::download(file, done, total)));
    gauntlet_inference::serve(args, out.json, Arc::new(on_download), shutdown.clone()).await
}
