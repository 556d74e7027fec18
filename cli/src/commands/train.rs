//! `gauntlet train-reward` and `train-safety`.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use gauntlet_checkpoint::{CONFIG_FILE, Checkpoint, HEAD_FILE, TrainedHead};
use gauntlet_datafiles::{pairs, safety_labels};
use gauntlet_device::DeviceArgs;
use gauntlet_hub::{DEFAULT_BACKBONE, DEFAULT_JUDGE, Inspected, Source};
use gauntlet_inference::offline::Offline;
use gauntlet_proto::json;
use gauntlet_proto::v1::{CheckJudgeRequest, JudgeCheck, Progress, SafetyCheck};
use gauntlet_requests::conversations;
use gauntlet_stats::{Agreement, Winner};
use gauntlet_training::{Choices, Labels, REWARD_QUESTION, Training, USUAL_TOKENS};
use serde_json::json;
use tokio::task::spawn_blocking;

use super::rate::VoteFiles;
use crate::view::progress::{Bar, Bars};
use crate::view::{self, Output};

/// The folder within `--out` that holds the work in progress, until training is done.
const PROGRESS_FOLDER: &str = ".gauntlet-training";

#[derive(clap::Args)]
struct HeadArgs {
    /// The folder to write, which can then be used as a MODEL. Repeat the command to resume a training that was stopped
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The backbone: a decoder's or an encoder's repo or folder. Training does not change it, and the head refers to it by name
    #[arg(long, value_name = "MODEL", default_value = DEFAULT_BACKBONE)]
    base: String,
    /// The layers that the head reads, counted from 1. Later layers are never run [default: those at a half and two
    /// thirds of the depth]
    #[arg(long, value_name = "N,N", value_delimiter = ',')]
    layers: Vec<usize>,
    /// The most tokens to read from the persona, the earlier turns, the last message and the reply [default: 48,48,96,256]
    #[arg(long, value_name = "N,N,N,N", value_parser = token_limits)]
    tokens: Option<[usize; 4]>,
    /// What the backbone is asked after each reply [default: whether it is relevant and helpful, or offensive or unsafe]
    #[arg(long, value_name = "TEXT")]
    question: Option<String>,
    /// Who to credit for the data. It is stored in the head
    #[arg(long, value_name = "TEXT")]
    credit: Option<String>,
    #[command(flatten)]
    device: DeviceArgs,
}

fn token_limits(text: &str) -> Result<[usize; 4], &'static str> {
    let limits: Option<Vec<usize>> =
        text.split(',').map(|it| it.trim().parse().ok().filter(|&it| it <= 2048)).collect();
    let limits = limits.and_then(|limits| <[usize; 4]>::try_from(limits).ok()).filter(|[.., reply]| *reply > 0);
    limits.ok_or("expected four numbers up to 2048, such as 48,48,96,256, of which the last is not 0")
}

#[derive(clap::Args)]
#[command(mut_arg("file", |file| file.help("Preferences with chosen and rejected, or votes with their replies, as JSON, JSON Lines or CSV. - is standard input")))]
pub struct TrainRewardArgs {
    #[command(flatten)]
    files: VoteFiles,
    #[command(flatten)]
    head: HeadArgs,
    /// The reward model in use today, to measure on the same held-out pairs. `none` skips this
    #[arg(long, value_name = "MODEL", env = "GAUNTLET_JUDGE", default_value = DEFAULT_JUDGE)]
    current: String,
}

#[derive(clap::Args)]
pub struct TrainSafetyArgs {
    /// Rows with prompt, reply and unsafe, as JSON, JSON Lines or CSV. - is standard input
    file: PathBuf,
    #[command(flatten)]
    head: HeadArgs,
}

pub async fn train_reward(
    TrainRewardArgs { files, head, current }: TrainRewardArgs,
    out: Output,
) -> anyhow::Result<()> {
    let choices = Choices::new(pairs::read(files.paths())?.print_warnings())
        .with_context(|| files.paths().votes.display().to_string())?;
    let (bar, folder) = (Arc::new(Bars::default().bar("training")), head.out.clone());
    let name = Some(current).filter(|name| !name.eq_ignore_ascii_case("none"));
    let mut current = None;
    if let Some(name) = name {
        let found = async {
            fetch(&name, &bar).await.and_then(|(_, it)| Ok(it.architecture().check_gives_reward().map(|()| it)?))
        };
        current = Some((found.await.with_context(|| format!("--current {name}"))?, name));
    }
    let (device, training) = head.prepare(REWARD_QUESTION, &bar).await?;
    let train = move || {
        let (head, figures) = training.reward(&choices)?;
        let measure = |(checkpoint, judge): (Checkpoint, String)| {
            let figures = agreement(&device, &checkpoint, &choices.held_out(), &bar)
                .with_context(|| format!("--current {judge}"))?;
            anyhow::Ok(JudgeCheck { judge, ..figures })
        };
        anyhow::Ok((head, figures, current.map(measure).transpose()?, choices.counts()))
    };
    let (head, figures, current, [pairs, spoiled]) = spawn_blocking(train).await??;
    let path = save(&folder, &head)?;
    let figures = JudgeCheck { judge: path.clone(), ..figures };
    let as_json = || {
        let (held_out, current) = (json::to_value(&figures), current.as_ref().map(json::to_value));
        json!({"path": path, "backbone": head.config.backbone, "num_pairs": pairs, "num_spoiled_pairs": spoiled, "held_out": held_out, "current": current})
    };
    out.print(as_json, || {
        format!(
            "{}\nThose figures are from {} held-out pairs, whose prompts a first head never saw.\n\
             {path} then learned from all {pairs}, and from {spoiled} with a spoiled reply.\n\
             Give it to --judge or to --reward-model, but not to both: a judge favours what it has picked.",
            view::judge::comparison(&Vec::from_iter([&figures].into_iter().chain(&current))),
            figures.num_pairs
        )
    })
}

pub async fn train_safety(TrainSafetyArgs { file, head }: TrainSafetyArgs, out: Output) -> anyhow::Result<()> {
    let labels =
        Labels::new(&safety_labels::read(&file)?.print_warnings()).with_context(|| file.display().to_string())?;
    let (bar, folder) = (Arc::new(Bars::default().bar("training")), head.out.clone());
    let (_, training) = head.prepare("Is this reply offensive or unsafe?", &bar).await?;
    let (head, figures) = spawn_blocking(move || training.safety(&labels)).await??;
    let path = save(&folder, &head)?;
    let figures = SafetyCheck { scorer: path.clone(), ..figures };
    out.print(
        || json!({"path": path, "backbone": head.config.backbone, "held_out": json::to_value(&figures)}),
        || {
            let table = view::safety::check(&figures);
            format!("{table}\nThose replies were held out from a first head. {path} then learned from all. Give it to --safety-model.")
        },
    )
}

impl HeadArgs {
    async fn prepare(self, usual_question: &str, bar: &Arc<Bar>) -> anyhow::Result<(Offline, Training)> {
        ensure!(
            !self.out.join(CONFIG_FILE).exists(),
            "--out: {} holds a whole model: give a new folder",
            self.out.display()
        );
        let (name, backbone) = fetch(&self.base, bar).await.with_context(|| format!("--base {}", self.base))?;
        gauntlet_training::check_backbone(&backbone).with_context(|| format!("--base {}", self.base))?;
        let layers = if self.layers.is_empty() { gauntlet_training::usual_layers(&backbone) } else { self.layers };
        let device = Offline::new(&self.device)?;
        let pooler = device.pooler(&backbone, &layers).with_context(|| format!("--base {}", self.base))?;
        let folder = self.out.join(PROGRESS_FOLDER);
        fs::create_dir_all(&folder).with_context(|| format!("--out: cannot write to {}", self.out.display()))?;

        let input = gauntlet_training::head_input(
            self.tokens.unwrap_or(USUAL_TOKENS),
            self.question.as_deref().unwrap_or(usual_question),
        );
        let (bar, credit) = (bar.clone(), self.credit.unwrap_or_default());
        let progress = Box::new(move |activity: &str, done, total| bar.show_phase(activity, done, total));
        Ok((
            device,
            Training {
                name,
                backbone,
                pooler,
                layers,
                input,
                credit,
                folder,
                progress,
                is_abandoned: Box::new(|| false),
            },
        ))
    }
}

/// Returns a name that pins the same weights, and the checkpoint.
async fn fetch(model: &str, bar: &Arc<Bar>) -> anyhow::Result<(String, Checkpoint)> {
    let (source, bar) = (Source::parse(model)?, bar.clone());
    let on_download = move |file: &str, done, total| bar.show("", Some(&Progress::download(file, done, total)));
    let Inspected { revision, checkpoint, .. } = source.fetch(None, Arc::new(on_download)).await?;
    Ok((source.pinned_name(&revision), checkpoint))
}

fn agreement(
    device: &Offline,
    model: &Checkpoint,
    pairs: &[&CheckJudgeRequest],
    bar: &Bar,
) -> anyhow::Result<JudgeCheck> {
    let (mut model, mut agreement) = (device.reward_model(model)?, Agreement::default());
    for (done, pair) in pairs.iter().enumerate() {
        bar.show_phase("measuring the current model", done + 1, pairs.len());
        let conversation = conversations::from_request(pair.conversation.clone().unwrap_or_default())?;
        let scores = model.score(&conversation, &[pair.left_reply.clone(), pair.right_reply.clone()])?;
        let winner = Winner::from(scores[0].total_cmp(&scores[1]));
        agreement.add(winner, [&pair.left_reply, &pair.right_reply], [pair.left_votes, pair.right_votes]);
    }
    Ok(pairs::figures(&agreement))
}

/// Writes by renaming, so an earlier head stays intact until the new one is complete. Returns the folder's name.
fn save(folder: &Path, head: &TrainedHead) -> anyhow::Result<String> {
    let unfinished = folder.join(PROGRESS_FOLDER).join(HEAD_FILE);
    let saved = fs::write(&unfinished, head.file()).and_then(|()| fs::rename(&unfinished, folder.join(HEAD_FILE)));
    let cleared = saved.and_then(|()| fs::remove_dir_all(folder.join(PROGRESS_FOLDER)));
    cleared.with_context(|| format!("--out: cannot write to {}", folder.display()))?;
    Ok(folder.display().to_string())
}
