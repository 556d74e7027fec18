//! A running sandbox, and the polling that enforces its resource limits.

use std::collections::VecDeque;
use std::future::ready;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};

use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::process::{Child, ChildStdin, Command};
use tokio::task::spawn_blocking;
use tokio::time::{Interval, MissedTickBehavior, interval, sleep, timeout};

use crate::Frozen;
use crate::usage::{Usage, folder_bytes, inmates};

/// What a sandbox may use before it is killed.
#[derive(Clone, Copy, Default)]
pub struct Caps {
    /// Resident memory, summed over its processes.
    pub memory_mib: u32,
    /// Processes and threads together.
    pub processes: u32,
    /// The size of its standard output and standard error together.
    pub log_mib: u32,
    /// The growth of its writable folder.
    pub disk_mib: u32,
}

const KEPT_LOG_BYTES: usize = 64 << 10;
const WATCH_INTERVAL: Duration = Duration::from_millis(200);
const DISK_INTERVAL: Duration = Duration::from_secs(1);
const LOG_DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// A running sandbox. Dropping this kills every process in it.
pub struct Running {
    child: Child,
    lifeline: Option<ChildStdin>,
    process_id: u32,
    log: Log,
    caps: Caps,
    /// It outlasts each call of `finish`, so that the caps are checked even if every call is short.
    checks: Interval,
    /// The writable folder, and its size in bytes when the sandbox started.
    tree: Option<(PathBuf, u64)>,
    /// The cap that it was killed for. A call of `finish` may be dropped before it has returned that.
    breach: Option<String>,
}

struct Log {
    pipe: pipe::Receiver,
    tail: VecDeque<u8>,
    bytes: u64,
}

impl Log {
    /// Reads until the pipe closes or the total exceeds `limit` bytes. Returns whether the limit was exceeded.
    async fn fill(&mut self, limit: u64) -> bool {
        let mut buffer = [0; 8192];
        while self.bytes <= limit
            && let Ok(count @ 1..) = self.pipe.read(&mut buffer).await
        {
            self.bytes += count as u64;
            self.tail.extend(&buffer[..count]);
            self.tail.drain(..self.tail.len().saturating_sub(KEPT_LOG_BYTES));
        }
        self.bytes > limit
    }
}

impl Running {
    pub(crate) fn start(mut command: Command, caps: Caps, tree: Option<PathBuf>) -> io::Result<Self> {
        let (tree, (reader, writer)) = (tree.map(|tree| (tree.clone(), folder_bytes(&tree))), io::pipe()?);
        command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer).process_group(0);
        let log = Log { pipe: pipe::Receiver::from_owned_fd(reader.into())?, tail: VecDeque::new(), bytes: 0 };
        let mut child = command.spawn()?;
        let (process_id, mut checks) = (child.id().unwrap_or_default(), interval(WATCH_INTERVAL));
        checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Ok(Self { process_id, lifeline: child.stdin.take(), child, log, caps, checks, tree, breach: None })
    }

    /// Returns the tail of the sandbox's output.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&Vec::from(self.log.tail.clone())).into()
    }

    pub fn usage(&self) -> Usage {
        Usage::of_family(self.process_id)
    }

    /// Suspends every process in the sandbox. Returns `None` if they do not stay suspended.
    pub async fn freeze(&self) -> Option<Frozen> {
        Frozen::new(self.process_id).await
    }

    /// Waits for the sandbox to end. The inner error says how it failed. Its caps are enforced only while this is
    /// awaited.
    ///
    /// The outer error is not the sandbox's fault: it means, for example, that something outside killed it.
    pub async fn finish(&mut self) -> io::Result<Result<(), String>> {
        let (caps, log_bytes) = (self.caps, u64::from(self.caps.log_mib) << 20);
        let log_overflow = format!("it printed more than {} MiB", caps.log_mib);
        let ending = tokio::select! {
            biased;
            Some(breach) = ready(self.breach.clone()) => Err(breach),
            status = self.child.wait() => Ok(status?),
            excess = watch_processes(self.process_id, caps, &mut self.checks) => Err(excess?),
            Some(excess) = watch_disk(self.tree.clone(), caps) => Err(excess),
            true = self.log.fill(log_bytes) => Err(log_overflow.clone()),
        };
        self.breach = ending.clone().err();
        let has_overflowed = self.stop().await;
        Ok(match ending {
            Ok(status) if status.signal().is_some() => {
                return Err(io::Error::other(format!("the sandbox ended with {status}")));
            }
            Ok(status) if !status.success() => Err(format!("it ended with {status}")),
            Ok(_) if has_overflowed => Err(log_overflow),
            other => other.map(drop),
        })
    }

    /// Kills the sandbox, and waits briefly for its last process to close the log. Returns whether the log is over its
    /// cap.
    pub async fn stop(&mut self) -> bool {
        self.lifeline = None;
        _ = timeout(LOG_DRAIN_TIMEOUT, self.log.fill(u64::MAX)).await;
        self.log.bytes > u64::from(self.caps.log_mib) << 20
    }
}

async fn watch_processes(root: u32, caps: Caps, checks: &mut Interval) -> io::Result<String> {
    loop {
        checks.tick().await;
        let usage = spawn_blocking(move || Usage::of(&inmates(root))).await?;
        if usage.threads > caps.processes.into() {
            return Ok(format!("it ran more than {} processes and threads", caps.processes));
        } else if usage.memory_bytes >> 20 > caps.memory_mib.into() {
            return Ok(format!("it used more than {} MiB of memory", caps.memory_mib));
        }
    }
}

async fn watch_disk(tree: Option<(PathBuf, u64)>, caps: Caps) -> Option<String> {
    let ((tree, at_start), mut pause) = (tree?, DISK_INTERVAL);
    loop {
        sleep(pause).await;
        let (tree, start) = (tree.clone(), Instant::now());
        let bytes = spawn_blocking(move || folder_bytes(&tree)).await.ok()?;
        // A large tree is measured less often, so that measuring does not take CPU time from the build.
        pause = (start.elapsed() * 20).clamp(DISK_INTERVAL, 10 * DISK_INTERVAL);
        if bytes.saturating_sub(at_start) >> 20 > caps.disk_mib.into() {
            return Some(format!("it wrote more than {} MiB", caps.disk_mib));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_sandbox_killed_for_a_cap_is_blamed_even_if_the_call_that_killed_it_was_dropped() {
        // Like the warden, the shell kills itself when its input closes. Its child keeps the log open for a while.
        let mut shell = Command::new("sh");
        shell.args(["-c", "setsid sleep 2 & read -r _; kill -9 $$"]);
        let mut running = Running::start(shell, Caps { processes: 0, ..Caps::default() }, None).unwrap();
        while running.lifeline.is_some() {
            _ = timeout(Duration::from_millis(50), running.finish()).await;
        }
        assert!(running.finish().await.unwrap().unwrap_err().contains("0 processes"));
    }
}
