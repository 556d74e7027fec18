//! Suspends a sandbox with signals, which unlike a cgroup's freezer needs no privilege.

use std::time::Duration;

use procfs::process::Process;
use rustix::process::{Pid, Signal, kill_process};
use tokio::time::sleep;

use crate::usage::inmates;

const POLL_INTERVAL: Duration = Duration::from_millis(1);
const MAX_POLLS: usize = 2000;

/// A suspended sandbox. Its code can wake itself with a timer, so this remembers enough to notice that.
pub struct Frozen {
    root: u32,
    threads: Vec<Thread>,
}

#[derive(PartialEq)]
struct Thread {
    id: i32,
    context_switches: u64,
}

impl Frozen {
    pub(crate) async fn new(root: u32) -> Option<Self> {
        let mut before = None;
        for _ in 0..MAX_POLLS {
            let now = suspended_threads(root);
            match now {
                // A thread shows as suspended just before it leaves its processor, so two readings must agree.
                Some(threads) if now == before => return Some(Self { root, threads }),
                Some(_) => {}
                None => signal_all(root, Signal::STOP),
            }
            before = now;
            sleep(POLL_INTERVAL).await;
        }
        None
    }

    /// Resumes the sandbox, and returns whether none of it ran meanwhile.
    pub fn thaw(self) -> bool {
        let has_rested = suspended_threads(self.root).is_some_and(|threads| threads == self.threads);
        signal_all(self.root, Signal::CONT);
        has_rested
    }
}

fn signal_all(root: u32, signal: Signal) {
    // A process may have ended since it was listed.
    inmates(root).iter().filter_map(|stat| Pid::from_raw(stat.pid)).for_each(|id| _ = kill_process(id, signal));
}

/// Returns `None` unless every thread is suspended or has ended.
fn suspended_threads(root: u32) -> Option<Vec<Thread>> {
    let mut threads = Vec::new();
    for process in inmates(root) {
        for task in Process::new(process.pid).ok()?.tasks().ok()? {
            let status = task.ok()?.status().ok().filter(|status| status.state.starts_with(['T', 'Z']))?;
            let context_switches = status.voluntary_ctxt_switches? + status.nonvoluntary_ctxt_switches?;
            threads.push(Thread { id: status.pid, context_switches });
        }
    }
    Some(threads)
}
