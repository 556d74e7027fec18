//! A replica whose chat model runs in another engine's server. The reward model still runs on our own.
//!
//! An engine is one file that implements [`plan::ExternalEngine`], and one arm of [`Running::launch`].

mod args;
mod cause;
mod files;
mod plan;
mod process;
mod socket;
mod vllm;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use gauntlet_checkpoint::quantization::Profile;
use gauntlet_cuda::Gpu;
use gauntlet_diagnostics::selftest::open_tested;
use gauntlet_engine::{Engine, EngineConfig, ExternalGenerator};
use gauntlet_proto::v1::{ChatSettings, Hardware};
use gauntlet_requests::engine::EngineKind;
use gauntlet_text::Tokenizer;
use tokio::task::block_in_place;
use tokio::time::{Instant, sleep};

pub use self::args::EngineArgs;
use self::args::Placement;
pub use self::files::ModelFiles;
use self::plan::{Memory, Plan, SharedEngine};
use self::process::{ServerProcess, Workspace};
use crate::args::ModelArgs;
use crate::load::LoadedClassifier;
use crate::model::FetchedModel;
use crate::replica::Replica;

/// The highest rank of adapter that a pool takes. An engine pads every adapter to it, so a higher one would slow all.
pub const POOL_ADAPTER_RANK: usize = 64;
const START_POLL_INTERVAL: Duration = Duration::from_millis(250);
const HEALTH_INTERVAL: Duration = Duration::from_secs(2);
/// A busy server can be slow to answer, and replacing it takes minutes.
const LONGEST_SILENCE: Duration = Duration::from_secs(30);

/// What an external engine is started with.
pub struct Request<'a> {
    pub args: &'a EngineArgs,
    pub model: &'a ModelArgs,
    pub files: ModelFiles,
    pub reward: Option<FetchedModel>,
    pub gpus: Vec<Gpu>,
    pub adapter_rank: Option<usize>,
}

/// An engine that has been started, and may not be ready yet.
pub struct Running {
    engine: SharedEngine,
    process: ServerProcess,
    placement: Placement,
    /// The server may read these at any time, and they may be in a temporary folder.
    files: ModelFiles,
    tokenizer: Arc<Tokenizer>,
    /// What the reward model runs on, and its weights' bytes.
    own: (Hardware, u64),
}

impl Running {
    pub fn launch(request: Request<'_>) -> anyhow::Result<(Self, Option<LoadedClassifier>)> {
        let Request { args, model, files, reward, gpus, adapter_rank } = request;
        let (device, facts) = (block_in_place(|| open_tested(&model.device, gpus.first().cloned()))?, files.facts());
        let load = |reward| block_in_place(|| model.reward_model(&device, reward));
        let classifier = reward.as_ref().map(load).transpose()?;
        let tokenizer =
            Arc::new(block_in_place(|| Tokenizer::load(facts.folder)).with_context(|| model.model.clone())?);

        let (placement, workspace) = (args.place(model, &gpus, &device)?, Workspace::new(args.engine_volume.clone())?);
        let engine: SharedEngine = match args.engine {
            EngineKind::Vllm => Arc::new(vllm::Vllm::new(args.vllm.clone(), &workspace)?),
            EngineKind::Native => bail!("--engine: our own is not started as a server"),
        };
        let mut launch = engine.launch(&Plan {
            model: &std::path::absolute(facts.folder)?,
            architecture: facts.architecture,
            tokenizer: &tokenizer,
            memory: placement.memory,
            gpus: args.gpus,
            nodes: args.nodes()?,
            adapter_rank,
            workspace: &workspace,
        });
        launch.environment.extend(placement.environment.clone());
        tracing::info!(engine = engine.name(), "starting the engine, which may take minutes");
        let own = (device.hardware(), reward.as_ref().map_or(0, FetchedModel::weight_bytes));
        Ok((Self { engine, process: workspace.start(launch)?, placement, files, tokenizer, own }, classifier))
    }

    /// Waits until the engine serves, and returns a replica that uses it.
    pub async fn replica(
        &self,
        (args, model): (&EngineArgs, &ModelArgs),
        classifier: Option<LoadedClassifier>,
        defaults: Option<ChatSettings>,
        requests: usize,
    ) -> anyhow::Result<Replica> {
        let healthy = async {
            while !self.engine.is_healthy().await {
                sleep(START_POLL_INTERVAL).await;
            }
        };
        tokio::select! {
            () = healthy => {}
            cause = self.process.ended(0) => bail!("{} did not start: {cause}{}", self.engine.name(), self.hint(&cause)),
        }
        let (serving, facts) = (self.engine.serving().await.context(self.engine.name())?, self.files.facts());
        let generator = ExternalGenerator {
            model: self.engine.clone(),
            context: serving.context,
            vocabulary: facts.vocabulary,
            tokenizer: self.tokenizer.clone(),
            eos_tokens: facts.eos_tokens.clone(),
        };
        let ((classifier, head), (own, reward_bytes)) = (classifier.unzip(), self.own.clone());
        Ok(Replica {
            adapter: None,
            model: model.model.clone(),
            revision: facts.revision.into(),
            tokenizer: Some(self.tokenizer.clone()),
            head: head.map(Arc::new),
            decision_prompt: None,
            defaults,
            thinks_unasked: Default::default(),
            hardware: args.hardware(&self.placement, own, format!("{} {}", self.engine.name(), serving.version)),
            weight_bytes: facts.weight_bytes + reward_bytes,
            cache_bytes: 0,
            engine: Engine::start_external(
                generator,
                classifier,
                EngineConfig { requests, ..EngineConfig::default() },
            )?,
        })
    }

    fn hint(&self, cause: &str) -> &'static str {
        let is_quantized = self.files.known().is_some_and(|model| model.profile != Profile::None);
        match self.placement.memory {
            _ if cause.starts_with(cause::CANNOT_RUN) => " (the operator installs it, and names it in --vllm-command)",
            Memory::CacheBytes(_) if is_quantized => " (on a CPU it runs few quantized models: try --profile none)",
            _ => "",
        }
    }

    /// Returns when the server has ended. Call it only once the server has started.
    pub async fn ended(&self) -> anyhow::Error {
        anyhow!("{} has stopped: {}", self.engine.name(), self.process.ended(self.process.log_bytes()).await)
    }

    /// Returns when a server that was healthy has not been so for a while.
    pub async fn gone_silent(&self) -> anyhow::Error {
        let mut last_healthy = Instant::now();
        while last_healthy.elapsed() < LONGEST_SILENCE {
            sleep(HEALTH_INTERVAL).await;
            if self.engine.is_healthy().await {
                last_healthy = Instant::now();
            }
        }
        anyhow!("{} has failed its health checks for {} s", self.engine.name(), LONGEST_SILENCE.as_secs())
    }

    pub async fn stop(self) {
        self.process.stop().await;
    }
}
