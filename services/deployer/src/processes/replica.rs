//! One replica as a child process: start it, watch its health, replace it, stop it.
//!
//! The child's standard input is a pipe that only this process holds open, and the child ends when it closes.
//! The kernel closes it however this process dies, so no replica outlives the deployer, even after SIGKILL.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use gauntlet_artifacts::{Held, Store};
use gauntlet_requests::engine::VllmArgs;
use gauntlet_spine::client::Channel;
use gauntlet_spine::deployment_id::DEPLOYMENT_VARIABLE;
use gauntlet_spine::replicas::START_TIMEOUT;
use gauntlet_spine::{back_off, credentials, trace};
use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, ChildStdout, Command};
use tokio::time::{sleep, timeout};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use super::memory::{Files, Room};
use super::placement::Gpus;
use super::slot::Slot;
use crate::Config;
use crate::backend::RESTARTS;
use crate::endpoints::Endpoints;
use crate::store::Desired;

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
const MISSED_PROBES: u32 = 3;
const FIRST_RESTART_DELAY: Duration = Duration::from_millis(250);
/// How long a replica may take to end, once its open requests have had their time.
const STOP_TIMEOUT: Duration = Duration::from_secs(7);

pub struct Launcher {
    command: Vec<OsString>,
    pub(super) artifacts: Store,
    pub(super) gpus: Option<Gpus>,
    pub(super) endpoints: Endpoints,
    drain_seconds: u32,
    adapter_memory_mib: u32,
    vllm: VllmArgs,
    /// Each replica's log and settings.
    pub(super) folder: PathBuf,
}

impl Launcher {
    pub fn new(config: &Config) -> anyhow::Result<Self> {
        anyhow::ensure!(!config.replica_command.is_empty(), "the replica command is empty");
        let folder = std::path::absolute(&config.data)?.join("replicas");
        fs::create_dir_all(&folder).with_context(|| folder.display().to_string())?;
        Ok(Self {
            command: config.replica_command.clone(),
            artifacts: config.artifacts.clone(),
            gpus: (!config.gpus.is_empty()).then(|| Gpus::new(config.gpus.clone())),
            endpoints: Endpoints::new(config)?,
            drain_seconds: config.args.drain_seconds,
            adapter_memory_mib: config.args.adapter_memory_mib,
            vllm: config.args.vllm.clone(),
            folder,
        })
    }

    /// Has a replica running in the slot whenever one is wanted there, and returns when the last one has ended.
    pub(super) async fn fill(&self, slot: Slot<'_>) {
        while slot.wanted().await {
            let result = self.run_once(&slot).await;
            let failed_starts = slot.note_end(result.as_ref().err());
            let Err(error) = result else { continue };
            trace::resume("replace replica", &slot.desired.traceparent)
                .in_scope(|| tracing::warn!(deployment = slot.desired.id, "replacing the replica: {error:#}"));
            RESTARTS.count([]);
            _ = timeout(back_off(FIRST_RESTART_DELAY, failed_starts), slot.spare()).await;
        }
    }

    /// Runs one replica until it ends. That is an error, unless the slot no longer wants a replica.
    async fn run_once(&self, slot: &Slot<'_>) -> anyhow::Result<()> {
        let (desired, log) = (slot.desired, self.folder.join(slot.file("log")));
        let earlier_bytes = fs::metadata(&log).map_or(0, |metadata| metadata.len());
        let held = tokio::select! {
            held = self.artifacts_of(desired) => held?,
            () = slot.spare() => return Ok(()),
        };
        let models = held.iter().take(desired.spec.artifacts().count());
        let artifacts = models.map(|held| std::path::absolute(&held.folder)).collect::<Result<Vec<_>, _>>()?;
        let settings = self.write_settings(slot)?;
        let files = Files { artifacts: &artifacts, settings: settings.as_deref() };
        let room = match self.gpus.as_ref().filter(|_| desired.spec.endpoint.is_none()) {
            Some(gpus) => Room::on_gpus(gpus, &self.command[0], desired, &files).await?,
            None => Room::on_cpu(&files)?,
        };
        // A span is exported only when it ends, so this one does not last as long as the replica.
        let start = || self.spawn(slot, &files, &room, &log);
        let mut child = trace::resume("start replica", &desired.traceparent).in_scope(start)?;
        slot.note_start(child.id(), room.has_room_for_copy);
        let (lifeline, stdout) =
            (child.stdin.take(), child.stdout.take().context("the replica has no standard output")?);
        let failure = tokio::select! {
            status = child.wait() => Some(anyhow!("{}", last_error(&log, earlier_bytes).unwrap_or(format!("it ended with {}", status?)))),
            Err(error) = watch_health(stdout, slot) => Some(error),
            () = slot.spare() => None,
        };
        let address = slot.address();
        if failure.is_none() {
            slot.note_address(None);
        }
        drop(lifeline);
        if failure.is_none() {
            let (patience, process) = (Duration::from_secs(self.drain_seconds.into()) + STOP_TIMEOUT, child.id());
            tokio::select! {
                _ = timeout(patience, child.wait()) => {}
                () = until_stuck(process, address) => {}
            }
        }
        // This fails only if the child has already ended.
        let _ = child.kill().await;
        failure.map_or(Ok(()), Err)
    }

    /// Fetches and pins the artifacts of the chat model, the reward model and the adapter, in that order.
    async fn artifacts_of(&self, Desired { spec, .. }: &Desired) -> anyhow::Result<Vec<Held>> {
        let mut held = Vec::new();
        for key in spec.artifacts().chain(spec.adapter()) {
            held.push(self.artifacts.hold(&key.parse()?).await?);
        }
        Ok(held)
    }

    fn write_settings(&self, slot: &Slot<'_>) -> anyhow::Result<Option<PathBuf>> {
        let Some(settings) = &slot.desired.spec.chat_settings else { return Ok(None) };
        let file = self.folder.join(slot.file("json"));
        fs::write(&file, gauntlet_proto::json::to_value(settings).to_string())?;
        Ok(Some(file))
    }

    fn spawn(
        &self,
        slot: &Slot<'_>,
        Files { artifacts, settings }: &Files<'_>,
        room: &Room,
        log: &Path,
    ) -> anyhow::Result<Child> {
        let (mut command, spec) = (Command::new(&self.command[0]), &slot.desired.spec);
        command.args(&self.command[1..]).args(["--supervised", "--json", "--listen", "127.0.0.1:0"]);
        command
            .arg(format!("--drain-seconds={}", self.drain_seconds))
            .args(slot.desired.sharing_args(self.adapter_memory_mib));
        for (index, artifact) in artifacts.iter().enumerate() {
            command.args((index > 0).then_some("--reward-model")).arg(artifact);
        }
        command.args(&room.flags).args(slot.desired.engine_args(&self.vllm));
        if let Some(file) = settings {
            command.arg("--settings").arg(file);
        }
        if let Some(endpoint) = &spec.endpoint {
            if let Some(file) = self.endpoints.key_file(endpoint)? {
                command.arg("--endpoint-key-file").arg(file);
            }
            command.args(["--endpoint", &endpoint.url, "--", &spec.endpoint_model]);
        }
        command.env(trace::ENVIRONMENT_VARIABLE, trace::current()).envs(credentials::environment());
        command.envs((!slot.desired.is_pool()).then_some((DEPLOYMENT_VARIABLE, &slot.desired.id)));
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::options().create(true).append(true).open(log)?);
        // The replica has its own process group, so Ctrl-C reaches only the platform, which then drains it.
        command
            .process_group(0)
            .kill_on_drop(true)
            .spawn()
            .with_context(|| format!("cannot run {}", self.command[0].display()))
    }
}

/// Reports the replica as ready, and returns when it is no longer healthy.
async fn watch_health(stdout: ChildStdout, slot: &Slot<'_>) -> anyhow::Result<()> {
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
                slot.note_address(Some(address));
            }
            // One that has closed its port is ending. It may first have to stop its engine, and then it says why.
            Ok(Err(_)) if missed + 1 == MISSED_PROBES => {
                slot.note_address(None);
                sleep(STOP_TIMEOUT).await;
                break;
            }
            _ => missed += 1,
        }
        sleep(PROBE_INTERVAL).await;
    }
    bail!("it did not answer {MISSED_PROBES} health checks")
}

/// Returns when a replica that was told to end cannot be finishing its requests. One that drains closes its port at
/// once, so a health check that is neither answered nor refused means that it hangs.
async fn until_stuck(process: Option<u32>, address: Option<String>) {
    let is_stopped = |process: Pid| {
        let options = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        matches!(waitid(WaitId::Pid(process), options), Ok(Some(_)))
    };
    let process = process.and_then(|id| Pid::from_raw(id.try_into().ok()?));
    let mut health = address.and_then(|address| Channel::new(&address).ok()).map(HealthClient::new);
    while !process.is_some_and(is_stopped) {
        if let Some(client) = &mut health {
            match timeout(PROBE_TIMEOUT, client.check(HealthCheckRequest::default())).await {
                Err(_) => return,
                // Its port may soon be another's.
                Ok(Err(_)) => health = None,
                Ok(Ok(_)) => {}
            }
        }
        sleep(PROBE_INTERVAL).await;
    }
}

/// The cause that a replica printed as it ended, if it printed one. The log begins with earlier replicas' lines.
fn last_error(log: &Path, earlier_bytes: u64) -> Option<String> {
    let mut log = File::open(log).ok()?;
    log.seek(SeekFrom::Start(earlier_bytes)).ok()?;
    std::io::read_to_string(log).ok()?.lines().rev().find_map(|line| Some(line.strip_prefix("error: ")?.to_owned()))
}
