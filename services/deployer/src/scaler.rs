//! The autoscaler: decides how many replicas a deployment's load needs. Nothing here does any I/O.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use gauntlet_proto::v1::Scaling;

/// Load must last this long to add a replica. A shorter burst would be over before the replica had loaded.
const UP_AFTER: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, clap::Args)]
pub struct ScalingArgs {
    /// The target number of queued or running requests per replica. Above it, another replica is started
    #[arg(long, env = "GAUNTLET_QUEUE_TARGET", default_value = "16", value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub queue_target: u32,
    /// How long a replica must be unneeded before it is stopped
    #[arg(long, env = "GAUNTLET_SCALE_DOWN_AFTER", default_value = "300", value_name = "SECONDS", value_parser = clap::value_parser!(u32).range(1..))]
    scale_down_after: u32,
}

/// The load on a deployment, summed over its replicas.
#[derive(Clone, Copy, Default)]
pub struct Load {
    /// Requests that are queued or running.
    pub depth: u32,
    /// The count of requests so far, which reveals those that started and finished between two samples.
    pub seen: u64,
}

pub struct Scaler {
    args: ScalingArgs,
    pub wanted: u32,
    seen: u64,
    /// The number of replicas that each sample needed, oldest first.
    calls: VecDeque<(Instant, u32)>,
}

impl Scaler {
    pub fn new(args: ScalingArgs, wanted: u32) -> Self {
        Self { args, wanted, seen: 0, calls: VecDeque::new() }
    }

    pub fn wake(&mut self) {
        self.wanted = self.wanted.max(1);
        self.calls.clear();
    }

    /// Takes one sample, and updates `wanted`. `load` is `None` when unknown, as while the first replica loads, and
    /// that resets the history.
    pub fn look(&mut self, now: Instant, scaling: Scaling, load: Option<Load>) {
        let down_after = Duration::from_secs(self.args.scale_down_after.into());
        if let Some(Load { depth, seen }) = load {
            let was_used = std::mem::replace(&mut self.seen, seen) != seen;
            self.calls.push_back((now, depth.div_ceil(self.args.queue_target).max(was_used.into())));
            while self.calls.get(1).is_some_and(|(time, _)| now - *time >= down_after.max(UP_AFTER)) {
                self.calls.pop_front();
            }
        } else {
            self.calls.clear();
        }
        let at_least = self.over(now, UP_AFTER).and_then(Iterator::min).unwrap_or(0);
        let at_most = self.over(now, down_after).and_then(Iterator::max).unwrap_or(u32::MAX);
        let wanted = self.wanted.max(at_least).min(at_most);
        self.wanted = wanted.clamp((!scaling.may_sleep).into(), scaling.max_replicas.max(1));
    }

    /// The replicas that the samples of the last `period` needed, or `None` if the history is shorter than that.
    fn over(&self, now: Instant, period: Duration) -> Option<impl Iterator<Item = u32>> {
        let first = self.calls.iter().rposition(|(time, _)| now - *time >= period)?;
        Some(self.calls.range(first..).map(|(_, replicas)| *replicas))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ARGS: ScalingArgs = ScalingArgs { queue_target: 10, scale_down_after: 5 };

    /// Samples one load per second, and returns the replica count after each as a string of digits.
    fn follow(may_sleep: bool, loads: impl IntoIterator<Item = Option<(u32, u64)>>) -> String {
        let (mut scaler, start) = (Scaler::new(ARGS, 1), Instant::now());
        let looks = (0..).zip(loads).map(|(second, load)| {
            let load = load.map(|(depth, seen)| Load { depth, seen });
            scaler.look(start + Duration::from_secs(second), Scaling { max_replicas: 3, may_sleep }, load);
            scaler.wanted.to_string()
        });
        looks.collect()
    }

    fn depths<const N: usize>(depths: [u32; N]) -> [Option<(u32, u64)>; N] {
        depths.map(|depth| Some((depth, 0)))
    }

    #[test]
    fn a_lasting_queue_adds_replicas_up_to_the_limit_and_a_burst_does_not() {
        assert_eq!(follow(false, depths([99, 99, 99, 1, 11, 99, 99, 99, 99])), "111111123");
    }

    #[test]
    fn replicas_go_only_once_they_have_been_spare_for_long_enough() {
        assert_eq!(follow(false, depths([30, 30, 30, 30, 0, 20, 0, 0, 0, 0, 0, 0, 0])), "1113333332211");
    }

    #[test]
    fn the_last_replica_stays_while_requests_come_and_go_between_looks() {
        let seen = [0, 0, 0, 1, 1, 1, 1, 1, 1, 1];
        assert_eq!(follow(true, seen.map(|seen| Some((0, seen)))), "1111111110");
    }

    #[test]
    fn a_replica_that_is_slow_to_load_is_not_taken_for_idle() {
        assert_eq!(follow(true, [None; 8].into_iter().chain(depths([0; 7]))), "111111111111100");
    }

    #[test]
    fn a_sleeper_wakes_when_asked_or_when_it_may_no_longer_sleep() {
        for (asked, may_sleep, wanted) in [(false, true, 0), (true, true, 1), (false, false, 1)] {
            let mut scaler = Scaler::new(ARGS, 0);
            if asked {
                scaler.wake();
            }
            scaler.look(Instant::now(), Scaling { max_replicas: 0, may_sleep }, None);
            assert_eq!(scaler.wanted, wanted);
        }
    }
}
