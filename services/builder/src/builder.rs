//! Runs one build at a time. The baseline is built once, and each patch is then built on a private copy of it.
//! An entry's image is the baseline's, with one more layer for what differs.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, bail};
use gauntlet_artifacts::Store;
use gauntlet_image::{Images, Layer};
use gauntlet_patch::{PatchStore, Repository};
use gauntlet_proto::v1::{Build, BuildRequest, EngineSpec, Progress};
use gauntlet_spine::streams::Reporter;
use prost::Message;
use tokio::task::spawn_blocking;

use crate::pack;
use crate::tree::{self, ScriptResult, Tree, run_script};

/// The baseline gets this many times a patch's time limit, since a full build is far slower than an incremental one.
const BASELINE_TIMEOUT_FACTOR: u32 = 6;
const KEEP_UNUSED_FOR: Duration = Duration::from_secs(14 * 24 * 3600);
const LIBRARIES: &str = "libraries.tar";
const OUTPUTS: &str = "outputs.tar";
/// The log is written last, so a baseline that has one is complete. Its modification time is the baseline's last use.
const LOG: &str = "log";

pub struct Builder {
    folder: PathBuf,
    repositories: PathBuf,
    patches: PatchStore,
    images: Images,
    turn: tokio::sync::Mutex<()>,
}

impl Builder {
    pub fn new(data: &Path, artifacts: &Store, images: Images) -> Self {
        let (folder, repositories) = (data.join("builds"), data.join("repositories"));
        Self { folder, repositories, patches: PatchStore::new(artifacts), images, turn: Default::default() }
    }

    pub async fn build(
        &self,
        request: &BuildRequest,
        engine: &EngineSpec,
        reporter: &Reporter,
    ) -> anyhow::Result<Build> {
        let say = |activity: &str| reporter.report(Progress::items(activity, 0, 0));
        say("waiting for another build");
        let _turn = (self.turn.lock().await, self.lock_folder().await?);
        let (baseline, scratch) =
            (self.folder.join(blake3::hash(&engine.encode_to_vec()).to_string()), self.folder.join("scratch"));
        self.tidy().await?;
        fs::create_dir(&scratch)?;

        let (mut start, tree) = (Instant::now(), Tree(baseline.join("tree")));
        let mut result = match fs::read_to_string(baseline.join(LOG)) {
            Ok(log) => ScriptResult { failure: None, log },
            Err(_) => self.build_baseline(&baseline, &tree, engine, say).await?,
        };
        if result.failure.is_none() {
            File::open(baseline.join(LOG))?.set_modified(SystemTime::now())?;
        }
        let (mut layers, mut build_time) = (vec![baseline.join(LIBRARIES), baseline.join(OUTPUTS)], start.elapsed());
        if result.failure.is_none() && !baseline.join(OUTPUTS).exists() {
            result.failure = pack_outputs(&tree, None, engine, &scratch.join(OUTPUTS)).await?;
            if result.failure.is_none() {
                fs::rename(scratch.join(OUTPUTS), baseline.join(OUTPUTS))?;
            }
        }
        if !request.patch_sha256.is_empty() {
            if let Some(failure) = result.failure {
                bail!("the baseline does not build on this machine: {failure}");
            }
            say("copying the baseline's build");
            let copy = tree.copy_to(scratch.join("tree")).await?;
            let patch = self.patches.fetch(&request.patch_sha256).await?;
            say("building");
            start = Instant::now();
            result = build_patched(&copy, &patch, engine).await?;
            build_time = start.elapsed();
            if result.failure.is_none() {
                result.failure = pack_outputs(&copy, Some(&tree), engine, &scratch.join(OUTPUTS)).await?;
                layers.push(scratch.join(OUTPUTS));
            }
        }

        let (build_seconds, start, mut image) = (build_time.as_secs_f64(), Instant::now(), None);
        if result.failure.is_none() {
            say("pushing the image");
            let command = gauntlet_image::start_command(&engine.start);
            let pushed = self.images.push(&request.campaign, layers, command).await?;
            image =
                Some(gauntlet_proto::v1::Image { digest: pushed.digest, location: pushed.location, collected: false });
        }
        let push_seconds = start.elapsed().as_secs_f64();
        tree::remove(&scratch).await?;
        Ok(Build { image, failure: result.failure.unwrap_or_default(), log: result.log, build_seconds, push_seconds })
    }

    async fn build_baseline(
        &self,
        folder: &Path,
        tree: &Tree,
        engine: &EngineSpec,
        say: impl Fn(&str),
    ) -> anyhow::Result<ScriptResult> {
        say("fetching the baseline");
        let repository = Repository::fetch(&self.repositories, &engine.repository, &engine.commit).await;
        repository.context("cannot fetch the repository")?.check_out(&tree.source()).await?;
        let seconds = engine.caps.unwrap_or_default().build_seconds().saturating_mul(BASELINE_TIMEOUT_FACTOR);
        if !engine.fetch.is_empty() {
            let ScriptResult { failure, log } =
                run_script(tree.sandbox(engine)?.with_network(), engine, &engine.fetch, seconds).await?;
            if let Some(failure) = failure {
                return Ok(ScriptResult { failure: Some(format!("engine.fetch: {failure}")), log });
            }
        }
        say("building the baseline");
        let result = run_script(tree.sandbox(engine)?, engine, &engine.build, seconds).await?;
        if result.failure.is_none() {
            pack::libraries(tree, engine, &folder.join(LIBRARIES)).await?;
            fs::write(folder.join(LOG), &result.log)?;
        }
        Ok(result)
    }

    /// Locks the folder against any other copy of the builder that shares it.
    async fn lock_folder(&self) -> anyhow::Result<File> {
        fs::create_dir_all(&self.folder)?;
        let folder = File::open(&self.folder)?;
        Ok(spawn_blocking(move || folder.lock().map(|()| folder)).await??)
    }

    /// Removes everything except the complete baselines that were used recently.
    async fn tidy(&self) -> anyhow::Result<()> {
        for entry in fs::read_dir(&self.folder)? {
            let folder = entry?.path();
            let last_used = fs::metadata(folder.join(LOG)).and_then(|log| log.modified());
            if !last_used.is_ok_and(|time| time + KEEP_UNUSED_FOR > SystemTime::now()) {
                tree::remove(&folder).await?;
            }
        }
        Ok(())
    }
}

async fn build_patched(tree: &Tree, patch: &Path, engine: &EngineSpec) -> anyhow::Result<ScriptResult> {
    match gauntlet_patch::apply_to_tree(&tree.source(), patch).await {
        Err(gauntlet_patch::Error::Refused(cause)) => {
            return Ok(ScriptResult {
                failure: Some(format!("it does not apply to the built tree: {cause}")),
                log: String::new(),
            });
        }
        applied => applied?,
    }
    run_script(tree.sandbox(engine)?, engine, &engine.build, engine.caps.unwrap_or_default().build_seconds()).await
}

/// Writes the outputs' layer to `file`. Returns the reason if the outputs are unacceptable.
async fn pack_outputs(
    tree: &Tree,
    baseline: Option<&Tree>,
    engine: &EngineSpec,
    file: &Path,
) -> anyhow::Result<Option<String>> {
    let layer = Layer::create(file, u64::from(engine.caps.unwrap_or_default().disk_mib()) << 20)?;
    let (source, baseline, engine) = (tree.source(), baseline.map(Tree::source), engine.clone());
    match spawn_blocking(move || pack::outputs(&source, baseline.as_deref(), &engine, layer)).await? {
        Ok(layer) => Ok(layer.finish().map(|()| None)?),
        Err(error)
            if error
                .downcast_ref::<std::io::Error>()
                .is_some_and(|error| error.kind() == std::io::ErrorKind::StorageFull) =>
        {
            Err(error)
        }
        Err(error) => Ok(Some(format!("engine.outputs: {:.500}", error.to_string()))),
    }
}
