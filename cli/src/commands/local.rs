//! The commands that run in this process, with no platform.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Context;
use clap::builder::ArgPredicate;
use gauntlet_checkpoint::quantization::Profile;
use gauntlet_device::Device;
use gauntlet_diagnostics::bench::{self, BenchOptions, BenchReport, Roofline, Subject, Synthetic};
use gauntlet_diagnostics::selftest;
use gauntlet_hub::{OnDownload, PartArgs};
use gauntlet_inference::{FetchedModel, ModelArgs};
use gauntlet_intake::spec;
use gauntlet_intake::validate::{self, Report};
use gauntlet_proto::json;
use gauntlet_proto::v1::{ChatSettings, Progress, QuantizeRequest, SubmissionSpec};
use gauntlet_quantizer::Destination;
use gauntlet_spine::streams::Reporter;
use serde_json::json;
use tokio::task::block_in_place;
use tokio_util::sync::CancellationToken;

use crate::quantization_args::QuantizationArgs;
use crate::spec_args::{FormatterArgs, SpecArgs};
use crate::view::progress::Bars;
use crate::view::{self, Output, units};

#[derive(clap::Args)]
pub struct CheckArgs {
    /// A Hugging Face repo (org/name[@revision]) or a folder, with a model or an adapter
    #[arg(required_unless_present = "file")]
    model: Option<String>,
    #[command(flatten)]
    spec: SpecArgs,
}

pub async fn check(args: CheckArgs, out: Output) -> anyhow::Result<()> {
    let spec = args.spec.specs(args.model.as_slice())?.remove(0);
    anyhow::ensure!(
        spec.endpoint.is_none(),
        "endpoint: it has no files to check: try `gauntlet stress URL --kind probe`"
    );
    let model = &spec.model;
    let Report { info, warnings, architecture, stored, .. } = match examine(&spec).await {
        Ok(report) => report,
        Err(error) => {
            if out.json {
                out.print(|| json!({"model": model, "servable": false, "reason": format!("{error:#}")}), String::new)?;
            }
            return Err(error.context(model.clone()));
        }
    };
    warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
    let is_decision_model = architecture.as_ref().is_some_and(|it| it.is_decision_model());
    let classes = architecture.and_then(|architecture| architecture.classes);
    let role = match &classes {
        None => "chat model",
        Some(_) if is_decision_model => "decision model",
        Some(classes) if classes.gives_reward() => "reward model",
        Some(_) => "classifier",
    };
    let labels = classes.map(|classes| classes.labels).unwrap_or_default();
    let text = || {
        let (parameters, size) = (units::count(info.parameters), units::bytes(info.size_bytes));
        let size = if stored == Profile::None { size } else { format!("{size} as {stored}") };
        let facts = format!(
            "{}, {parameters} parameters, {size}, context of {} tokens",
            info.architecture, info.context_tokens
        );
        let labels = if labels.len() > 1 { format!("\nIts labels are {labels:?}") } else { String::new() };
        let base = if info.base.is_empty() { String::new() } else { format!(", as an adapter of {}", info.base) };
        format!("{model} is servable as a {role}{base}\n{facts}, revision {}{labels}", info.revision)
    };
    out.print(|| json!({"model": model, "servable": true, "role": role, "labels": labels, "model_info": json::to_value(&info), "warnings": warnings}), text)
}

/// The reward model is examined only if one was named.
async fn examine(given: &SubmissionSpec) -> anyhow::Result<Report> {
    let spec = spec::complete(given.clone())?;
    let report = validate::check(&spec, None).await?;
    if !given.reward_model.is_empty() {
        let reward = validate::check_reward_model(&given.reward_model, spec::reward_profile(&spec)).await;
        reward.with_context(|| format!("reward model {}", given.reward_model))?;
    }
    Ok(report)
}

#[derive(clap::Args)]
pub struct QuantizeArgs {
    /// A Hugging Face repo (org/name[@revision]) or a folder, with a model or an adapter
    model: String,
    /// The folder to write, which must be new or empty. `serve` and `submit` then accept it as a model
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    #[command(flatten)]
    parts: PartArgs,
    #[command(flatten)]
    quantization: QuantizationArgs,
    #[command(flatten)]
    formatter: FormatterArgs,
}

pub async fn quantize(args: QuantizeArgs, out: Output) -> anyhow::Result<()> {
    let (quantization, settings) = args.quantization.over(String::new(), None)?;
    let found =
        async { args.parts.sources(&args.model)?.inspect(None).await }.await.with_context(|| args.model.clone())?;
    found.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
    let request = QuantizeRequest {
        share_base: false,
        allow_foreign: false,
        model: args.model.clone(),
        base: args.parts.base.unwrap_or_default(),
        tokenizer: args.parts.tokenizer.unwrap_or_default(),
        revision: found.revision,
        quantization,
        quantization_settings: Some(settings),
        chat_settings: Some(ChatSettings { generation_params: None, formatter: args.formatter.over(None) }),
    };
    let (reporter, reports) = Reporter::channel();
    let show = Bars::default().bar(&args.model).follow(reports);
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
        let (profile, size) = (&artifact.quantization, units::bytes(artifact.size_bytes));
        let report = artifact.report.as_ref().map(view::quantization::report).unwrap_or_default();
        format!("{folder} holds {} as {profile}: {size}\n\n{report}", args.model)
    })
}

#[derive(clap::Args)]
#[command(mut_arg("profile", |profile| profile.help("The quantization profile [default: int8, or that of a quantized model]")))]
#[command(mut_arg("model", |model| model.required(false).required_unless_present("synthetic").default_value_if("synthetic", ArgPredicate::IsPresent, "synthetic")))]
pub struct BenchArgs {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    options: BenchOptions,
}

pub async fn bench(args: BenchArgs, out: Output) -> anyhow::Result<()> {
    gauntlet_spine::trace::init("bench", None)?;
    let (model, bar) = (args.model.model.clone(), Arc::new(Bars::default().bar(&args.model.model)));
    let downloads = bar.clone();
    let on_download = move |file: &str, done, total| downloads.show("", Some(&Progress::download(file, done, total)));
    let on_round = move |done, total| bar.show("", Some(&Progress::items("rounds", done, total)));
    let report = load_and_bench(args, Arc::new(on_download), on_round).await?;
    let as_json = || {
        let mut value = json!(report);
        (value["model"], value["hardware"]) = (model.into(), json::to_value(&report.hardware));
        value
    };
    out.print(as_json, || view::bench::text(&report))
}

/// Loads the models as `serve` would, and times them.
async fn load_and_bench(
    BenchArgs { model, options }: BenchArgs,
    on_download: OnDownload,
    on_round: impl Fn(usize, usize),
) -> anyhow::Result<BenchReport> {
    let (gpu, synthetic) = (model.device.gpu()?, options.synthetic);
    anyhow::ensure!(
        gpu.is_some() || synthetic.is_none(),
        "--synthetic: its weights are made on a GPU, and the device is the CPU"
    );
    let models = match synthetic {
        Some(shape) => {
            let profile = model.profile.unwrap_or(Profile::Int8);
            let fetched = |(Synthetic { checkpoint, folder }, profile)| FetchedModel {
                checkpoint,
                profile,
                revision: String::new(),
                _folder: Some(folder),
            };
            [(shape.model(profile)?, profile), (shape.reward_model()?, Profile::Int8)].map(fetched).into()
        }
        None => model.fetch(Profile::Int8, on_download).await?,
    };
    let mut device = block_in_place(|| selftest::open_tested(&model.device, gpu))?;
    if let (Device::Cuda(cuda), Some(_)) = (&mut device, synthetic) {
        Arc::get_mut(cuda).context("the GPU is in use")?.use_random_weights();
    }
    let (roofline, start) = (Roofline::measure(&device)?, Instant::now());
    let replica = block_in_place(|| model.start(&device, &models, None, options.most_requests()))?;
    let reward = models.get(1).zip(replica.head.as_ref());
    let subject = Subject {
        engine: &replica.engine,
        device: &device,
        roofline,
        load_seconds: start.elapsed().as_secs_f64(),
        chat: (&models[0].checkpoint, models[0].profile),
        vocabulary: replica.tokenizer().context("bench needs a chat model")?.size() as u32,
        reward: reward.map(|(model, head)| ((&model.checkpoint, model.profile), &head.tokenizer)),
    };
    bench::bench(&subject, &options, on_round).await
}

pub async fn selftest(args: selftest::SelftestArgs, out: Output) -> anyhow::Result<()> {
    gauntlet_spine::trace::init("selftest", None)?;
    let run = move || {
        let bar = Bars::default().bar("selftest");
        selftest::selftest(&args, |done, total| bar.show("", Some(&Progress::items("checks", done, total))))
    };
    let Some(report) = tokio::task::spawn_blocking(run).await?? else { return Ok(()) };
    let as_json = || {
        let mut value = json!(report);
        value["hardware"] = json::to_value(&report.hardware);
        value
    };
    out.print(as_json, || view::selftest::text(&report))?;
    let failed = report.checks.iter().filter(|check| !check.passed).count();
    anyhow::ensure!(failed == 0, "{failed} of {} checks failed", report.checks.len());
    Ok(())
}

pub async fn serve(
    args: gauntlet_inference::ServeArgs,
    out: Output,
    shutdown: &CancellationToken,
) -> anyhow::Result<()> {
    gauntlet_spine::trace::init("inference", None)?;
    let bar = Bars::default().bar(&args.model.model);
    let on_download = move |file: &str, done, total| bar.show("", Some(&Progress::download(file, done, total)));
    gauntlet_inference::serve(args, out.json, Arc::new(on_download), shutdown.clone()).await
}
