//! The machine that the tester runs on, as Linux tells it.

use std::fs::read_to_string;
use std::time::Duration;

pub const SAMPLE_INTERVAL: Duration = Duration::from_millis(500);
/// Of all cores.
pub const QUIET_SHARE: f64 = 0.1;

pub async fn wait_for_quiet(patience: Duration) {
    let quiet = async {
        while let Some(before) = Ticks::besides(0) {
            tokio::time::sleep(SAMPLE_INTERVAL).await;
            if Ticks::besides(0).is_none_or(|after| after.used_by_others_since(before) <= QUIET_SHARE) {
                return;
            }
        }
    };
    _ = tokio::time::timeout(patience, quiet).await;
}

pub fn describe() -> String {
    let info = read_to_string("/proc/cpuinfo").unwrap_or_default();
    let name = info.lines().find_map(|line| Some(line.strip_prefix("model name")?.split_once(':')?.1.trim()));
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    format!("{}, {cores} cores", name.unwrap_or(std::env::consts::ARCH))
}

/// Processor time so far, in clock ticks.
#[derive(Clone, Copy)]
pub struct Ticks {
    all: u64,
    others: u64,
}

impl Ticks {
    /// The others are all but `process_id`, the hypervisor's other guests included.
    pub fn now(process_id: u32) -> Option<Self> {
        Self::parse(&read_to_string("/proc/stat").ok()?, &read_to_string(format!("/proc/{process_id}/stat")).ok()?)
    }

    /// The others are all but this process and those that have had `ticks`.
    pub fn besides(ticks: u64) -> Option<Self> {
        Self::now(std::process::id()).map(|Self { all, others }| Self { all, others: others.saturating_sub(ticks) })
    }

    fn parse(system: &str, process: &str) -> Option<Self> {
        let numbers = |text: &str, skip, count| -> Option<Vec<u64>> {
            text.split_whitespace().skip(skip).take(count).map(|number| number.parse().ok()).collect()
        };
        let [user, nice, kernel, idle, waiting, irq, soft_irq, stolen] = numbers(system, 1, 8)?[..] else {
            return None;
        };
        // A process's name may hold spaces, and its user and kernel time are the 12th and 13th fields after it.
        let own: u64 = numbers(process.rsplit_once(')')?.1, 11, 2)?.iter().sum();
        let busy = user + nice + kernel + irq + soft_irq + stolen;
        Some(Self { all: busy + idle + waiting, others: busy.saturating_sub(own) })
    }

    /// The share of all cores that the others have used.
    pub fn used_by_others_since(self, earlier: Self) -> f64 {
        self.others.saturating_sub(earlier.others) as f64 / self.all.saturating_sub(earlier.all).max(1) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replicas_own_work_is_no_contention() {
        let process = |user, kernel| format!("7 (a b) c) R 1 7 7 0 -1 0 9 0 0 0 {user} {kernel} 0 0 20 0 3");
        let before = Ticks::parse("cpu  100 0 50 800 0 0 0 0 0 0\ncpu0 1", &process(10, 5)).unwrap();
        let after = Ticks::parse("cpu  230 0 70 840 0 0 0 10 0 0\ncpu0 1", &process(110, 15)).unwrap();
        assert_eq!(after.used_by_others_since(before), 0.25);
        assert!(Ticks::now(std::process::id()).is_some());
    }
}
