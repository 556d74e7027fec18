//! Times a challenger against a reference, bout by bout, until the interval settles it or the time is up.
//!
//! In a bout both engines are started afresh, and answer the same new prompts. They take turns in random order while
//! the other is frozen, so whatever slows the machine falls on both.

use std::time::Duration;

use gauntlet_proto::v1::Progress;
use gauntlet_sandbox::Frozen;
use gauntlet_spine::streams::Reporter;
use gauntlet_stats::race::{Score, SpeedTest, TurnSeconds};
use rand::RngExt;
use tokio::time::{Instant, sleep};

use super::client::Reply;
use super::engine::{Engine, Failure, Started};
use super::inputs::{RaceInputs, Turn};
use crate::machine::{self, CpuTicks};

pub const REFERENCE: usize = 0;
pub const CHALLENGER: usize = 1;
/// The first turns after a start are not timed.
pub const WARM_UPS: usize = 2;
/// An engine gets this long after a thaw, to finish what it was doing when it was frozen.
const WAKING_TIME: Duration = Duration::from_millis(20);
const STAYS_AWAKE: &str = "an engine did not stay frozen";

pub struct Duel {
    pub score: Score,
    pub bouts: usize,
    pub turns: usize,
    pub whole_runs_cause: Option<String>,
    /// Each side's replies, to the same prompts in the same order.
    pub replies: [Vec<Reply>; 2],
    pub other_processor_share: f64,
}

/// A failure, and the side that had it.
pub struct Forfeit(pub usize, pub Failure);

/// One engine's replies in each timed turn of a bout.
#[derive(Default)]
pub struct Run {
    pub turns: Vec<Vec<Reply>>,
    pub other_processor_share: f64,
}

enum Interruption {
    Forfeit(Forfeit),
    /// The two cannot be started together, for this reason. That is nobody's fault.
    Crowded(String),
}

/// `memory_bytes` is what the two engines take together.
pub async fn duel(
    engines: [&Engine; 2],
    memory_bytes: u64,
    mut test: SpeedTest,
    title: &str,
    reporter: &Reporter,
) -> Result<Duel, Forfeit> {
    let (inputs, start) = (&engines[REFERENCE].inputs, Instant::now());
    let (budget, uses_gpus) = (inputs.spec.duel_budget(), inputs.spec.engine.as_ref().is_some_and(|it| it.gpus));
    let mut whole_runs_cause = why_not_together(uses_gpus, memory_bytes, machine::available_bytes());
    let (mut replies, mut other_processor_share) = ([Vec::new(), Vec::new()], 0.0f64);
    loop {
        let seconds = [start.elapsed().min(budget), budget].map(|time| time.as_secs() as usize);
        reporter.report(Progress::items(format!("{title}: bout {}", test.bouts() + 1), seconds[0], seconds[1]));
        let turns = inputs.draw(WARM_UPS + inputs.workload.prompts() as usize);
        let (turns, bout_start) = (turns.map_err(|error| Forfeit(REFERENCE, error.into()))?, Instant::now());
        let runs = match whole_runs_cause {
            Some(_) => in_whole_runs(engines, &turns).await?,
            None => match in_turns(engines, &turns).await {
                Ok(runs) => runs,
                Err(Interruption::Forfeit(forfeit)) => return Err(forfeit),
                Err(Interruption::Crowded(cause)) => {
                    whole_runs_cause = Some(cause);
                    continue;
                }
            },
        };
        let pairs = runs[REFERENCE].turns.iter().zip(&runs[CHALLENGER].turns);
        let seconds = Vec::from_iter(pairs.map(|(theirs, own)| TurnSeconds::of(&times(theirs), &times(own))));
        tracing::info!(title, ?seconds, "a bout has ended");
        test.add_bout(&seconds);
        for (all, run) in replies.iter_mut().zip(runs) {
            all.extend(run.turns.into_iter().flatten());
            other_processor_share = other_processor_share.max(run.other_processor_share);
        }
        if let Some(score) = test.conclusion(start.elapsed() + bout_start.elapsed() > budget) {
            let (bouts, turns) = (test.bouts(), test.turns());
            return Ok(Duel { score, bouts, turns, whole_runs_cause, replies, other_processor_share });
        }
    }
}

fn times(replies: &[Reply]) -> Vec<&[f64]> {
    replies.iter().map(|reply| reply.token_seconds.as_slice()).collect()
}

fn why_not_together(uses_gpus: bool, memory_bytes: u64, available_bytes: u64) -> Option<String> {
    if uses_gpus {
        return Some("a frozen engine keeps its GPU's memory, and can leave work running there".into());
    }
    // An engine's caches go on growing after its rehearsal.
    let [needed, available] = [memory_bytes + memory_bytes / 4, available_bytes].map(|bytes| bytes >> 20);
    (needed > available).then(|| format!("the two need {needed} MiB of memory, and {available} MiB is free"))
}

fn random_order(inputs: &RaceInputs) -> [usize; 2] {
    if inputs.at_random(|random| random.random()) { [REFERENCE, CHALLENGER] } else { [CHALLENGER, REFERENCE] }
}

/// Measures the share of the processors that work outside some sandboxes takes.
struct OtherWork(Option<CpuTicks>);

impl OtherWork {
    fn from_now(engines: &[&Started]) -> Self {
        Self(CpuTicks::besides(engines.iter().map(|engine| engine.sandbox.usage().ticks).sum()))
    }

    fn share(&self, engines: &[&Started]) -> f64 {
        self.0.zip(Self::from_now(engines).0).map_or(0.0, |(before, after)| after.used_by_others_since(before))
    }
}

/// Takes an engine that has the machine to itself through all the turns.
pub async fn run_alone(engine: &mut Started, turns: &[Turn]) -> Result<Run, Failure> {
    let (client, (warm_ups, timed), mut run) = (engine.client.clone(), turns.split_at(WARM_UPS), Run::default());
    for turn in warm_ups {
        engine.during(client.complete(turn)).await?;
    }
    let other_work = OtherWork::from_now(&[engine]);
    for turn in timed {
        run.turns.push(engine.during(client.complete(turn)).await?);
    }
    Ok(Run { other_processor_share: other_work.share(&[engine]), ..run })
}

async fn in_whole_runs(engines: [&Engine; 2], turns: &[Turn]) -> Result<[Run; 2], Forfeit> {
    let mut runs = [Run::default(), Run::default()];
    for side in random_order(&engines[REFERENCE].inputs) {
        let mut engine = engines[side].start().await.map_err(|failure| Forfeit(side, failure))?;
        runs[side] = run_alone(&mut engine, turns).await.map_err(|failure| Forfeit(side, failure))?;
        engine.stop().await;
    }
    Ok(runs)
}

/// An engine that is frozen except during its turns.
struct Waiting {
    engine: Started,
    frozen: Option<Frozen>,
}

impl Waiting {
    async fn start(engine: &Engine) -> Result<Self, Failure> {
        let engine = engine.start().await?;
        Ok(Self { frozen: engine.sandbox.freeze().await, engine })
    }

    /// Returns `None` if the engine ran while it was not its turn.
    async fn take(&mut self, turn: &Turn) -> Result<Option<Vec<Reply>>, Failure> {
        if !self.frozen.take().is_some_and(Frozen::thaw) {
            return Ok(None);
        }
        sleep(WAKING_TIME).await;
        let client = self.engine.client.clone();
        let replies = self.engine.during(client.complete(turn)).await?;
        self.frozen = self.engine.sandbox.freeze().await;
        Ok(Some(replies))
    }
}

/// Each engine has already run alone. So until both have warmed up, a failure may come from sharing the machine. The
/// reference's may at any time, since a challenger could take its memory.
fn interruption(side: usize, failure: Failure, is_warm: bool) -> Interruption {
    match failure {
        Failure::Engine(cause) if side == REFERENCE || !is_warm => {
            Interruption::Crowded(format!("one failed beside the other: {cause}"))
        }
        failure => Interruption::Forfeit(Forfeit(side, failure)),
    }
}

async fn in_turns(engines: [&Engine; 2], turns: &[Turn]) -> Result<[Run; 2], Interruption> {
    let (mut started, mut result) = (Vec::new(), Ok(()));
    for (side, waiting) in futures::future::join_all(engines.map(Waiting::start)).await.into_iter().enumerate() {
        result = result.and(waiting.map(|it| started.push(it)).map_err(|failure| interruption(side, failure, false)));
    }
    let result = match result {
        Ok(()) => alternate(&mut started, &engines[REFERENCE].inputs, turns).await,
        Err(interruption) => Err(interruption),
    };
    for waiting in started {
        waiting.engine.stop().await;
    }
    result
}

async fn alternate(pair: &mut [Waiting], inputs: &RaceInputs, turns: &[Turn]) -> Result<[Run; 2], Interruption> {
    let (mut runs, mut other_work) = ([Run::default(), Run::default()], OtherWork(None));
    for (index, turn) in turns.iter().enumerate() {
        if index == WARM_UPS {
            other_work = OtherWork::from_now(&[&pair[REFERENCE].engine, &pair[CHALLENGER].engine]);
        }
        for side in random_order(inputs) {
            let replies = pair[side].take(turn).await.map_err(|it| interruption(side, it, index >= WARM_UPS))?;
            let replies = replies.ok_or_else(|| Interruption::Crowded(STAYS_AWAKE.into()))?;
            runs[side].turns.extend((index >= WARM_UPS).then_some(replies));
        }
    }
    let other_processor_share = other_work.share(&[&pair[REFERENCE].engine, &pair[CHALLENGER].engine]);
    if !pair.iter_mut().all(|waiting| waiting.frozen.take().is_some_and(Frozen::thaw)) {
        return Err(Interruption::Crowded(STAYS_AWAKE.into()));
    }
    Ok(runs.map(|run| Run { other_processor_share, ..run }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_engines_start_together_only_on_processors_with_a_quarter_to_spare() {
        let are_together = |uses_gpus, free_gib: u64| why_not_together(uses_gpus, 12 << 30, free_gib << 30).is_none();
        assert_eq!([are_together(false, 15), are_together(false, 14), are_together(true, 100)], [true, false, false]);
    }
}
