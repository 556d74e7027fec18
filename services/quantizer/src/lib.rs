//! The quantizer service turns a checkpoint into a content-addressed artifact, and fits reward heads. It has no database: its only state is
//! the artifact store.

mod check;
mod grpc;
mod heads;
mod jobs;
mod read;
mod train;

use std::sync::Arc;

use gauntlet_artifacts::Store;
use gauntlet_checkpoint::ForeignModel;
use gauntlet_cpu::Cpu;
use gauntlet_hub::{Found, InUse, InspectedForeign, OnDownload, Source, Sources, is_trained};
use gauntlet_proto::v1::{Artifact, LayerError, Progress, QuantizationReport, QuantizeRequest};
pub use gauntlet_quantize::Destination;
use gauntlet_quantize::{Job, Made, Options, check_foreign_profile, store_foreign};
use gauntlet_requests::Invalid;
use gauntlet_spine::streams::Reporter;
pub use grpc::{Worker, server, server_with};
pub use jobs::Jobs;
pub use read::read_artifact;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Source(#[from] gauntlet_hub::Error),
    #[error("reference model {0}: {1}")]
    Reference(String, gauntlet_hub::Error),
    #[error(transparent)]
    Compress(#[from] gauntlet_quantize::Error),
    #[error("the quantizer's task failed: {0}")]
    Task(#[from] tokio::task::JoinError),
}

/// Fetches, quantizes and measures a model, unless the destination already has its artifact.
pub async fn quantize(
    request: QuantizeRequest,
    destination: Destination,
    reporter: Reporter,
) -> Result<Artifact, Error> {
    let store = if let Destination::Store(store) = &destination { Some(store) } else { None };
    let sources = sources(&request, store).await?;
    let (work, in_use) = InUse::gather(fetch(request, sources, reporter.clone())).await;
    let work = work?;
    let progress = move |activity: &str, done, total| {
        reporter.report(Progress::items(activity, done, total));
        if reporter.is_abandoned() { Err(gauntlet_quantize::Error::Abandoned) } else { Ok(()) }
    };
    let made = tokio::task::spawn_blocking(move || {
        let _in_use = in_use;
        match (work, &destination) {
            (Work::Quantize(job), _) => job.run(&Cpu::whole_machine()?, &destination, &progress),
            (Work::Copy { model, source_revision }, Destination::Store(store)) => {
                store_foreign(&model, source_revision, store, &progress)
            }
            (Work::Copy { .. }, Destination::Folder(_)) => {
                Err(Invalid("allow_foreign: only the store takes a model that we cannot read".into()).into())
            }
        }
    });
    Ok(to_api(made.await??))
}

enum Work {
    Quantize(Box<Job>),
    Copy { model: ForeignModel, source_revision: Option<String> },
}

async fn sources(request: &QuantizeRequest, store: Option<&Store>) -> Result<Sources, Error> {
    Ok(match store.filter(|_| is_trained(&request.model)) {
        Some(store) => heads::source(store, &request.model).await?.into(),
        None => Sources::parse(&request.model, &request.base, &request.tokenizer)?,
    })
}

async fn fetch(request: QuantizeRequest, sources: Sources, reporter: Reporter) -> Result<Work, Error> {
    let settings = request.quantization_settings.unwrap_or_default();
    let options = Options::resolve(&request.quantization, &settings, request.chat_settings.unwrap_or_default());
    let mut options = options.map_err(gauntlet_quantize::Error::from)?;
    options.shares_base = request.share_base;
    let on_download: OnDownload =
        Arc::new(move |file, done, total| reporter.report(Progress::download(file, done, total)));

    let pinned = Some(request.revision).filter(|pinned| !pinned.is_empty());
    // Only a hub revision is recorded. A folder's depends on its files' times, so the same weights would give artifacts
    // with different bytes.
    let on_hub =
        |revision: &str| matches!(sources.model, Source::Hub { .. }).then(|| sources.model.pinned_name(revision));
    let found = match sources.find_any(pinned.as_deref(), Some(on_download.clone()), request.allow_foreign).await? {
        Found::Known(found) => *found,
        Found::Foreign(InspectedForeign { model, revision }) => {
            check_foreign_profile(&model, options.profile).map_err(gauntlet_quantize::Error::from)?;
            return Ok(Work::Copy { model, source_revision: on_hub(&revision) });
        }
    };
    let mut reference = None;
    if !settings.reference_model.is_empty() {
        let fetch = async { Source::parse(&settings.reference_model)?.fetch(None, on_download).await };
        reference = Some(fetch.await.map_err(|error| Error::Reference(settings.reference_model, error))?.checkpoint);
    }
    let source_revision = on_hub(&found.revision);
    let base_revision = found.base.filter(|base| matches!(Source::parse(base), Ok(Source::Hub { .. })));
    Ok(Work::Quantize(Job { source: found.checkpoint, source_revision, base_revision, reference, options }.into()))
}

fn to_api(
    Made { key, profile, size_bytes, digest, base, reused, report, limit, passed_over, seconds }: Made,
) -> Artifact {
    let found = report.divergence.as_ref();
    let worst = found.iter().flat_map(|found| &found.worst_layers);
    let report = QuantizationReport {
        mean_kl: found.map(|found| found.mean_kl),
        p99_kl: found.map(|found| found.p99_kl),
        top1_agreement: found.map(|found| found.top1_agreement),
        perplexity: report.perplexity,
        perplexity_change: found.and_then(|found| found.perplexity_change),
        bits_per_weight: report.bits_per_weight,
        worst_layers: worst.map(|layer| LayerError { name: layer.name.clone(), error: layer.error }).collect(),
        max_mean_kl: limit,
        tokens: report.tokens as u32,
        calibration_tokens: report.calibration_tokens as u32,
        notes: [passed_over, report.notes].concat(),
    };
    let seconds = seconds.into_iter().map(|(part, seconds)| (part.to_owned(), seconds)).collect();
    Artifact {
        key: key.to_string(),
        quantization: profile.to_string(),
        size_bytes,
        digest,
        adapter_bytes: base.as_ref().map_or(0, |(_, base_bytes)| size_bytes - base_bytes),
        base_key: base.map(|(key, _)| key.to_string()).unwrap_or_default(),
        reused,
        report: Some(report),
        seconds,
    }
}
