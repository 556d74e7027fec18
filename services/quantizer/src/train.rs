//! Fits a reward head on people's votes, on the CPU.

use std::sync::{Arc, Mutex, PoisonError};

use gauntlet_artifacts::Store;
use gauntlet_checkpoint::Checkpoint;
use gauntlet_checkpoint::quantization::Profile;
use gauntlet_cpu::Cpu;
use gauntlet_engine::models::load_pooler;
use gauntlet_hub::{InUse, Source};
use gauntlet_proto::v1::{Progress, TrainRewardRequest, TrainedModel};
use gauntlet_spine::streams::Reporter;
use gauntlet_training::{Choices, Error, REWARD_QUESTION, Training, USUAL_TOKENS, head_input, usual_layers};
use tonic::Status;

use crate::heads;

/// Trainings share one folder of saved progress, from which an interrupted one resumes.
static PROGRESS: Mutex<()> = Mutex::new(());

pub fn base_of(pairs: &[TrainRewardRequest]) -> &str {
    pairs.first().map_or("", |first| &first.base)
}

/// Names the backbone in an error about it.
pub fn of_base(base: &str, error: gauntlet_hub::Error) -> Status {
    let status = Status::from(crate::Error::Source(error));
    Status::new(status.code(), format!("base {base}: {}", status.message()))
}

pub async fn reward(pairs: Vec<TrainRewardRequest>, store: Store, reporter: Reporter) -> Result<TrainedModel, Status> {
    let (base, downloads) = (base_of(&pairs).to_owned(), reporter.clone());
    let choices = Choices::new(pairs.into_iter().filter_map(|message| message.pair).collect())?;
    let fetch = async {
        let on_download = move |file: &str, done, total| downloads.report(Progress::download(file, done, total));
        let source = Source::parse(&base)?;
        let found = source.fetch(None, Arc::new(on_download)).await?;
        Ok((source.pinned_name(&found.revision), found.checkpoint))
    };
    let (found, in_use) = InUse::gather(fetch).await;
    let (name, backbone) = found.map_err(|error| of_base(&base, error))?;
    let trained = tokio::task::spawn_blocking(move || {
        let _held = (in_use, PROGRESS.lock().unwrap_or_else(PoisonError::into_inner));
        fit(name, backbone, &choices, &store, reporter)
    });
    match trained.await.map_err(crate::Error::from)? {
        Ok(name) => Ok(TrainedModel { name }),
        Err(Error::Io(cause)) => Err(Status::unavailable(format!("cannot store the training: {cause}"))),
        Err(error) => Err(Status::invalid_argument(format!("base {base}: {error}"))),
    }
}

fn fit(
    name: String,
    backbone: Checkpoint,
    choices: &Choices,
    store: &Store,
    reporter: Reporter,
) -> Result<String, Error> {
    gauntlet_training::check_backbone(&backbone)?;
    let unusable = |cause: String| Error::Invalid(gauntlet_requests::Invalid(cause));
    let (profile, layers) =
        (Profile::as_scorer(&backbone).map_err(|it| unusable(it.to_string()))?, usual_layers(&backbone));
    let pooler = load_pooler(&Arc::new(Cpu::whole_machine()?), &backbone, profile, &layers)
        .map_err(|it| unusable(it.to_string()))?;
    let (folder, watcher) = (store.folder_beside("training"), reporter.clone());
    std::fs::create_dir_all(&folder)?;
    let training = Training {
        name,
        backbone,
        pooler,
        layers,
        input: head_input(USUAL_TOKENS, REWARD_QUESTION),
        credit: String::new(),
        folder: folder.clone(),
        progress: Box::new(move |activity, done, total| reporter.report(Progress::items(activity, done, total))),
        is_abandoned: Box::new(move || watcher.is_abandoned()),
    };
    let name = heads::add(store, training.reward(choices)?.0.file())?;
    std::fs::remove_dir_all(folder)?;
    Ok(name)
}
