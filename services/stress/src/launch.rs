//! Probes an engine that the tester starts itself, so that a crash can be explained from its log.

use std::ffi::OsString;
use std::time::Duration;

use anyhow::ensure;
use gauntlet_proto::v1::{FailureKind, Probe, ProbeOutcome, StressPlan, StressReport};
use gauntlet_spine::streams::Reporter;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::engine_process::EngineProcess;
use crate::probe;
use crate::run::{Run, Watcher};
use crate::target::Address;

const DEFAULT_PATIENCE: Duration = Duration::from_secs(600);
const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// How long after dropping a request a crashing engine may take to end.
const CRASH_TIMEOUT: Duration = Duration::from_secs(2);
/// A probe that fails in one of these ways is repeated, since the server may still be starting.
const STILL_STARTING: [FailureKind; 3] = [FailureKind::Unreachable, FailureKind::Overloaded, FailureKind::Timeout];

/// Starts `command`, probes it at `address` once it answers, and stops it.
pub async fn start_and_probe(
    command: &[OsString],
    address: &Address,
    plan: &StressPlan,
    api_key: Option<&str>,
    reporter: &Reporter,
) -> anyhow::Result<StressReport> {
    let once = async || {
        let watcher = Watcher { reporter: reporter.clone(), on_level: Box::new(|_| {}) };
        let mut run = Run::at(address, plan.clone(), api_key, watcher).await?;
        run.execute().await.map(|()| run.into_report())
    };
    let is_taken = TcpStream::connect(address.authority()).await.is_ok();
    ensure!(!is_taken, "something already listens at {address}, so the engine could not be told from it");
    let mut report = once().await?;
    let mut engine = EngineProcess::start(command)?;

    let is_starting = |report: &StressReport| {
        let cause = report.probe.as_ref().map_or("", |probe| &probe.cause);
        STILL_STARTING.iter().any(|kind| cause.starts_with(&format!("{kind}:")))
    };
    let answered = async {
        while is_starting(&report) {
            sleep(POLL_INTERVAL).await;
            if TcpStream::connect(address.authority()).await.is_ok() {
                report = once().await?;
            }
        }
        anyhow::Ok(())
    };
    let patience = plan.timeout_seconds.map_or(DEFAULT_PATIENCE, Duration::from_secs_f64);
    let mut ending = tokio::select! {
        status = engine.child.wait() => Some(status?),
        answer = timeout(patience, answered) => answer.unwrap_or(Ok(())).map(|()| None)?,
    };
    let seen = report.probe.take().unwrap_or_default();
    if seen.outcome() != ProbeOutcome::Supported && ending.is_none() {
        // If the request crashed the engine, its log explains the failure better than the request's error does.
        ending = timeout(CRASH_TIMEOUT, engine.child.wait()).await.ok().transpose()?;
    }
    let log = engine.stop().await;
    report.probe = Some(match ending {
        Some(status) => probe::from_log(log, &format!("the engine ended with {status}")),
        None => Probe { log: [log, seen.log].concat(), ..seen },
    });
    Ok(report)
}
