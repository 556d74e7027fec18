//! One replica as a child process: start it, watch its health, replace it, stop it.
//!
//! The child's standard input is a pipe that only this process holds open, and the child ends when it closes.
//! The kernel closes it however this process dies, so no replica outlives the deployer, even after SIGKILL.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use gauntlet_artifacts::Store;
use gauntlet_checkpoint::Checkpoint;
use gauntlet_proto::v1::ReplicaState;
use gauntlet_spine::client::Channel;
use gauntlet_spine::metrics::Counters;
use gauntlet_spine::replicas::START_TIMEOUT;
use gauntlet_spine::{back_off, trace};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, ChildStdout, Command};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use crate::Config;
use crate::endpoints::Endpoints;
use crate::placement::{Gpus, Need, Place};
use crate::store::Desired;

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
const MISSED_PROBES: u32 = 3;
const FAILED_STARTS: u32 = 3;
const FIRST_RESTART_DELAY: Duration = Duration::from_millis(250);
/// A little longer than a replica gives its open requests.
const STOP_TIMEOUT: Duration = Duration::from_secs(7);

static RESTARTS: Counters<0> = Counters::new("replica_restarts", "Replicas that were replaced", []);

#[derive(Clone, Default)]
pub struct Observed {
    /// Present while the replica is ready.
    pub address: Option<String>,
    pub process_id: Option<u32>,
    pub restarts: u32,
    pub last_error: String,
    failed_starts: u32,
}

impl Observed {
    pub fn state(&self) -> ReplicaState {
        match self.address {
            Some(_) => ReplicaState::Ready,
            None if self.failed_starts >= FAILED_STARTS => ReplicaState::Failing,
            None => ReplicaState::Starting,
        }
    }
}

pub struct Launcher {
    command: Vec<std::ffi::OsString>,
    artifacts: Store,
    gpus: Option<Gpus>,
    endpoints: Endpoints,
    /// Each deployment's log and settings.
    folder: PathBuf,
}

impl Launcher {
    pub fn new(config: Config, endpoints: Endpoints) -> anyhow::Result<Self> {
        anyhow::ensure!(!config.replica_command.is_empty(), "the replica command is empty");
        let data = std::path::absolute(&config.data)?;
        let folder = data.join("replicas");
        fs::create_dir_all(&folder).with_context(|| folder.display().to_string())?;
        let gpus = (!config.gpus.is_empty()).then(|| Gpus::new(config.gpus));
        Ok(Self { command: config.replica_command, artifacts: config.artifacts, gpus, endpoints, folder })
    }

    /// Keeps a replica running until `stop`, and returns when the last one has ended.
    pub async fn keep_running(&self, desired: &Desired, report: watch::Sender<Observed>, stop: &CancellationToken) {
        while let Err(error) = self.run_once(desired, &report, stop).await {
            let span = trace::resume("replace replica", &desired.traceparent);
            span.in_scope(|| tracing::warn!(deployment = desired.id, "replacing the replica: {error:#}"));
            drop(span);
            RESTARTS.count([]);
            report.send_modify(|observed| {
                observed.failed_starts = if observed.address.take().is_some() { 0 } else { observed.failed_starts + 1 };
                (observed.process_id, observed.last_error) = (None, format!("{error:#}"));
                observed.restarts += 1;
            });
            let delay = back_off(FIRST_RESTART_DELAY, report.borrow().failed_starts);
            if stop.run_until_cancelled(sleep(delay)).await.is_none() {
                return;
            }
        }
    }

    /// Succeeds only by being stopped.
    async fn run_once(
        &self,
        desired: &Desired,
        report: &watch::Sender<Observed>,
        stop: &CancellationToken,
    ) -> anyhow::Result<()> {
        let log = self.folder.join(format!("{}.log", desired.id));
        let earlier_bytes = fs::metadata(&log).map_or(0, |metadata| metadata.len());
        let artifacts = self.artifacts_of(desired).await?;
        let gpus = self.gpus.as_ref().filter(|_| desired.spec.endpoint.is_none());
        let place = gpus.map(|gpus| place(gpus, desired, &artifacts)).transpose()?;
        // A span is exported only when it ends, so this one does not last as long as the replica.
        let start = || self.spawn(desired, &artifacts, place.as_ref(), &log);
        let mut child = trace::resume("start replica", &desired.traceparent).in_scope(start)?;
        report.send_modify(|observed| observed.process_id = child.id());
        let (lifeline, stdout) =
            (child.stdin.take(), child.stdout.take().context("the replica has no standard output")?);
        let failure = tokio::select! {
            status = child.wait() => Some(anyhow!("{}", last_error(&log, earlier_bytes).unwrap_or(format!("it ended with {}", status?)))),
            Err(error) = watch_health(stdout, report) => Some(error),
            () = stop.cancelled() => None,
        };
        drop(lifeline);
        if failure.is_some() || timeout(STOP_TIMEOUT, child.wait()).await.is_err() {
            // This fails only if the child has already ended.
            let _ = child.kill().await;
        }
        failure.map_or(Ok(()), Err)
    }

    /// The chat model's folder, and then the reward model's.
    async fn artifacts_of(&self, Desired { spec, .. }: &Desired) -> anyhow::Result<Vec<PathBuf>> {
        let mut folders = Vec::new();
        for key in [&spec.model_artifact, &spec.reward_artifact].into_iter().filter(|key| !key.is_empty()) {
            folders.push(self.artifacts.fetch(&key.parse()?).await?);
        }
        Ok(folders)
    }

    fn spawn(
        &self,
        Desired { id, spec, .. }: &Desired,
        artifacts: &[PathBuf],
        place: Option<&Place>,
        log: &Path,
    ) -> anyhow::Result<Child> {
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).args(["--supervised", "--json", "--listen", "127.0.0.1:0"]);
        for (index, artifact) in artifacts.iter().enumerate() {
            command.args((index > 0).then_some("--reward-model")).arg(artifact);
        }
        match place {
            Some(Place { gpu, cache_mib, .. }) => {
                command.args([format!("--device=cuda:{gpu}"), format!("--kv-cache-mib={cache_mib}")])
            }
            None => command.arg("--device=cpu"),
        };
        if let Some(settings) = &spec.chat_settings {
            let file = self.folder.join(format!("{id}.json"));
            fs::write(&file, gauntlet_proto::json::to_value(settings).to_string())?;
            command.arg("--settings").arg(file);
        }
        if let Some(endpoint) = &spec.endpoint {
            if let Some(file) = self.endpoints.key_file(endpoint)? {
                command.arg("--endpoint-key-file").arg(file);
            }
            command.args(["--endpoint", &endpoint.url, "--", &spec.endpoint_model]);
        }
        command.env(trace::ENVIRONMENT_VARIABLE, trace::current()).envs(gauntlet_spine::credentials::environment());
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::options().create(true).append(true).open(log)?);
        // In a group of its own, Ctrl-C reaches only the platform, which then stops it in order.
        command
            .process_group(0)
            .kill_on_drop(true)
            .spawn()
            .with_context(|| format!("cannot run {}", self.command[0].display()))
    }
}

fn place(gpus: &Gpus, desired: &Desired, artifacts: &[PathBuf]) -> anyhow::Result<Place> {
    let checkpoints = artifacts.iter().map(|folder| Checkpoint::open(folder)).collect::<Result<Vec<_>, _>>()?;
    gpus.place(Need::of(&checkpoints, &desired.spec.chat_settings.clone().unwrap_or_default())?)
}

/// Reports the replica as ready, and returns when it is no longer healthy.
async fn watch_health(stdout: ChildStdout, report: &watch::Sender<Observed>) -> anyhow::Result<()> {
    let mut lines = BufReader::new(stdout).lines();
    let Some(line) = timeout(START_TIMEOUT, lines.next_line()).await.context("it did not become ready")?? else {
        sleep(STOP_TIMEOUT).await;
        bail!("it closed its output, and did not end");
    };
    let announced: serde_json::Value = serde_json::from_str(&line).context("it did not announce its address")?;
    let address = announced["address"].as_str().context("it did not announce its address")?;
    let (mut health, mut missed) = (HealthClient::new(Channel::new(address)?), 0);
    while missed < MISSED_PROBES {
        match timeout(PROBE_TIMEOUT, health.check(HealthCheckRequest::default())).await {
            Ok(Ok(reply)) if reply.get_ref().status() != ServingStatus::Serving => bail!("its engine has stopped"),
            Ok(Ok(_)) => {
                missed = 0;
                report.send_if_modified(|observed| observed.address.replace(address.to_owned()).is_none());
            }
            _ => missed += 1,
        }
        sleep(PROBE_INTERVAL).await;
    }
    bail!("it did not answer {MISSED_PROBES} health checks")
}

/// The cause that a replica printed as it ended, if it printed one. The log begins with earlier replicas' lines.
fn last_error(log: &Path, earlier_bytes: u64) -> Option<String> {
    let mut log = File::open(log).ok()?;
    log.seek(SeekFrom::Start(earlier_bytes)).ok()?;
    std::io::read_to_string(log).ok()?.lines().rev().find_map(|line| Some(line.strip_prefix("error: ")?.to_owned()))
}
