//! Starts an engine's image in a sandbox, and watches it while it is called.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use gauntlet_image::{ENGINE, MODEL, PORT};
use gauntlet_sandbox::{Running, Sandbox};
use gauntlet_spine::openai::MODELS;
use tempfile::TempDir;
use tokio::time::{sleep, timeout};

use super::client::EngineClient;
use super::inputs::RaceInputs;

const START_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// After a failed call, the engine gets this long to exit. Its connection breaks just before its exit is seen, and the
/// exit explains more.
const EXIT_GRACE: Duration = Duration::from_millis(300);

pub enum Failure {
    Platform(anyhow::Error),
    Engine(String),
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self::Platform(error)
    }
}

impl From<String> for Failure {
    fn from(cause: String) -> Self {
        Self::Engine(cause)
    }
}

pub struct Engine {
    pub inputs: Arc<RaceInputs>,
    /// The folder with its image's files.
    pub root: PathBuf,
}

pub struct Started {
    pub client: EngineClient,
    pub sandbox: Running,
    _socket_folder: TempDir,
}

impl Engine {
    /// Returns once the engine answers.
    pub async fn start(&self) -> Result<Started, Failure> {
        let mut started = self.launch()?;
        let client = started.client.clone();
        let answers = async {
            while !client.ask(MODELS, String::new()).await.is_ok_and(|answer| answer.status < 500) {
                sleep(START_POLL_INTERVAL).await;
            }
        };
        let late = |_| format!("it did not answer within {} s of its start", client.answer_timeout.as_secs());
        started.during(async { timeout(client.answer_timeout, answers).await.map_err(late) }).await?;
        Ok(started)
    }

    fn launch(&self) -> anyhow::Result<Started> {
        let engine = self.inputs.spec.engine.clone().unwrap_or_default();
        let caps = engine.caps.unwrap_or_default();
        let caps = gauntlet_sandbox::Caps {
            memory_mib: caps.memory_mib(),
            processes: caps.processes(),
            log_mib: caps.log_mib(),
            disk_mib: caps.disk_mib(),
        };
        let mut sandbox = Sandbox::new(caps).processor_topology();
        if engine.runs_on_toolchains {
            engine.toolchains.iter().try_for_each(|folder| gauntlet_hub::allowed_folder(folder).map(drop))?;
            sandbox = sandbox.toolchains(&engine.toolchains);
        }
        for folder in fs::read_dir(&self.root)? {
            let folder = folder?;
            anyhow::ensure!(folder.file_type()?.is_dir(), "the image has more than folders at its root");
            sandbox = sandbox.read(folder.path(), Path::new("/").join(folder.file_name()));
        }
        // Each file is mounted separately, since the hub's cache holds symbolic links to files elsewhere.
        for file in fs::read_dir(&self.inputs.model)? {
            let file = file?;
            sandbox = sandbox.read(file.path().canonicalize()?, Path::new(MODEL).join(file.file_name()));
        }
        let (sandbox, folder) = (if engine.gpus { sandbox.gpus()? } else { sandbox }, tempfile::tempdir()?);
        let socket = folder.path().join("socket");
        let sandbox = sandbox.start_in(ENGINE).variables(engine.environment).serving(PORT, &socket);
        Ok(Started {
            client: EngineClient::new(self.inputs.clone(), &socket)?,
            sandbox: sandbox.start(gauntlet_image::start_command(&engine.start))?,
            _socket_folder: folder,
        })
    }
}

impl Started {
    /// Holds the engine to its caps while `calls` run. If they fail, the engine is stopped.
    pub async fn during<T>(&mut self, calls: impl Future<Output = Result<T, String>>) -> Result<T, Failure> {
        let calls = async {
            let result = calls.await;
            if result.is_err() {
                sleep(EXIT_GRACE).await;
            }
            result
        };
        let cause = tokio::select! {
            result = calls => match result {
                Ok(value) => return Ok(value),
                Err(cause) => cause,
            },
            ended = self.sandbox.finish() => {
                let cause = ended.map_err(anyhow::Error::from)?.err().unwrap_or_else(|| "it ended by itself".into());
                format!("{cause}, saying: {}", self.last_words())
            }
        };
        self.sandbox.stop().await;
        Err(cause.into())
    }

    /// Only one line is shown, since the whole log could leak the campaign's passages.
    fn last_words(&self) -> String {
        let log = self.sandbox.log();
        let last = log.lines().next_back().unwrap_or("nothing");
        let advice = " (a program that is not among the outputs needs engine.runs_on_toolchains)";
        format!("{last:.200}{}", if last.starts_with("bwrap: execvp") { advice } else { "" })
    }

    pub async fn stop(mut self) {
        self.sandbox.stop().await;
    }
}
