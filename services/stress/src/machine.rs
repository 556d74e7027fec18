//! Describes the tester's machine and measures how busy it is, from Linux's `/proc`.

use std::time::Duration;

use gauntlet_sandbox::Usage;
use procfs::process::Process;
use procfs::{CpuInfo, Current, CurrentSI, KernelStats, Meminfo};

pub const SAMPLE_INTERVAL: Duration = Duration::from_millis(500);
/// The machine counts as quiet while other work takes at most this share of all cores.
pub const QUIET_SHARE: f64 = 0.1;

pub async fn wait_for_quiet(patience: Duration) {
    let quiet = async {
        while let Some(before) = CpuTicks::besides(0) {
            tokio::time::sleep(SAMPLE_INTERVAL).await;
            if CpuTicks::besides(0).is_none_or(|after| after.used_by_others_since(before) <= QUIET_SHARE) {
                return;
            }
        }
    };
    _ = tokio::time::timeout(patience, quiet).await;
}

/// The memory that new processes can have, within a container's limit.
pub fn available_bytes() -> u64 {
    let of_machine = Meminfo::current().ok().and_then(|memory| memory.mem_available);
    let of_container = std::fs::read_to_string("/sys/fs/cgroup/memory.max").ok().and_then(|it| it.trim().parse().ok());
    of_machine.into_iter().chain(of_container).min().unwrap_or(0)
}

pub fn describe() -> String {
    let info = CpuInfo::current().ok();
    let name = info.as_ref().and_then(|info| info.model_name(0));
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    format!("{}, {cores} cores", name.unwrap_or(std::env::consts::ARCH))
}

/// Processor time so far, in clock ticks.
#[derive(Clone, Copy)]
pub struct CpuTicks {
    all: u64,
    others: u64,
}

impl CpuTicks {
    /// Counts everything but `process_id` as other work, including time that the hypervisor gave to other guests.
    pub fn now(process_id: u32) -> Option<Self> {
        let (system, process) = (KernelStats::current().ok()?, Process::new(process_id as i32).ok()?.stat().ok()?);
        Some(Self::of(&system, process.utime + process.stime))
    }

    /// As [`Self::now`], for a process together with all that it has started, such as an external engine.
    pub fn of_tree(process_id: u32) -> Option<Self> {
        let root = Process::new(process_id as i32).ok()?.stat().ok()?;
        let own = Usage::of(&[root]).ticks + Usage::of_family(process_id).ticks;
        Some(Self::of(&KernelStats::current().ok()?, own))
    }

    /// Counts everything but this process as other work, less the `ticks` that its sandboxes have used.
    pub fn besides(ticks: u64) -> Option<Self> {
        Self::now(std::process::id()).map(|Self { all, others }| Self { all, others: others.saturating_sub(ticks) })
    }

    fn of(KernelStats { total, .. }: &KernelStats, own: u64) -> Self {
        let interrupts_and_steal: u64 = [total.irq, total.softirq, total.steal].into_iter().flatten().sum();
        let busy = total.user + total.nice + total.system + interrupts_and_steal;
        Self { all: busy + total.idle + total.iowait.unwrap_or(0), others: busy.saturating_sub(own) }
    }

    /// Returns the share of all cores that other work has used since `earlier`.
    pub fn used_by_others_since(self, earlier: Self) -> f64 {
        self.others.saturating_sub(earlier.others) as f64 / self.all.saturating_sub(earlier.all).max(1) as f64
    }
}

#[cfg(test)]
mod tests {
    use procfs::FromReadSI;

    use super::*;

    #[test]
    fn a_replicas_own_work_is_no_contention() {
        let ticks = |cpu: &str, own| {
            let stat = format!("cpu  {cpu}\nctxt 1\nbtime 1\nprocesses 1\n");
            CpuTicks::of(&KernelStats::from_read(stat.as_bytes(), procfs::current_system_info()).unwrap(), own)
        };
        let (before, after) = (ticks("100 0 50 800 0 0 0 0 0 0", 15), ticks("230 0 70 840 0 0 0 10 0 0", 125));
        assert_eq!(after.used_by_others_since(before), 0.25);
        assert!(CpuTicks::now(std::process::id()).is_some());
    }
}
