//! A record's stages, and how each changes as it is attempted.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use gauntlet_proto::v1::{Campaign, Entry, Fault, Round, Stage, StageName, StageState, Submission, Training};
use gauntlet_spine::metrics::{Counters, Timers};

use crate::StageError;

/// How often the platform may fail one stage by default. With the back-off between them, that is about five minutes.
pub const DEFAULT_MAX_FAULTS: u32 = 12;
const FIRST_RETRY_DELAY: Duration = Duration::from_secs(1);
/// A stage that takes its worker down this often is not begun again.
const MAX_INTERRUPTIONS: u32 = 20;

static ATTEMPTS: Counters<2> = Counters::new("stage_attempts", "Attempts at a stage that ended", ["stage", "outcome"]);
static SECONDS: Timers<1> = Timers::new("stage_seconds", "Time of one attempt at a stage", ["stage"]);

/// What a finished stage shows on the timeline, by name.
pub type Detail = BTreeMap<String, String>;

pub fn detail<const N: usize>(entries: [(&str, String); N]) -> Detail {
    entries.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
}

/// An API message that has a timeline.
pub trait Staged: prost::Message + Default + Clone + PartialEq + 'static {
    fn timeline(&self) -> &[Stage];

    fn timeline_mut(&mut self) -> &mut [Stage];

    /// The first stage that has not finished.
    fn stage(&self) -> Option<&Stage> {
        self.timeline().iter().find(|stage| !stage.is_finished())
    }
}

macro_rules! staged {
    ($($record:ty),*) => {$(
        impl Staged for $record {
            fn timeline(&self) -> &[Stage] {
                &self.timeline
            }

            fn timeline_mut(&mut self) -> &mut [Stage] {
                &mut self.timeline
            }
        }
    )*};
}
staged!(Submission, Campaign, Entry, Round, Training);

pub fn waiting(name: StageName) -> Stage {
    Stage { name: name.into(), state: StageState::Waiting.into(), ..Stage::default() }
}

/// The first stage that has not finished.
pub fn current(record: &mut impl Staged) -> Option<&mut Stage> {
    record.timeline_mut().iter_mut().find(|stage| !stage.is_finished())
}

/// Starts an attempt at the current stage.
pub fn begin(record: &mut impl Staged) {
    let Some(stage) = current(record) else { return };
    if stage.state() == StageState::Running {
        stage.log.push(format!("attempt {} was interrupted", stage.attempts));
    }
    stage.set_state(StageState::Running);
    (stage.start_time, stage.progress, stage.attempts) = (Some(SystemTime::now().into()), None, stage.attempts + 1);
}

/// Runs one attempt at a stage that has begun, and records its time and outcome as metrics.
pub async fn attempt<T>(stage: &Stage, work: impl Future<Output = Result<T, StageError>>) -> Result<T, StageError> {
    let (start, name) = (Instant::now(), stage.name().to_string());
    let result = match stage.attempts - stage.faults {
        ..=MAX_INTERRUPTIONS => work.await,
        _ => Err(StageError::Platform(format!("the stage was interrupted more than {MAX_INTERRUPTIONS} times"))),
    };
    let outcome = match &result {
        Ok(_) => "succeeded",
        Err(StageError::Submission(_)) => "submission fault",
        Err(StageError::Platform(_)) => "platform fault",
    };
    SECONDS.observe([&name], start.elapsed());
    ATTEMPTS.count([&name, outcome]);
    result
}

/// Records a failed attempt. Returns how long to wait before the next, or `None` if the stage has failed for good.
pub fn retry_or_end(stage: &mut Stage, error: &StageError, max_faults: u32) -> Option<Duration> {
    stage.log.push(format!("attempt {}: {error}", stage.attempts));
    let is_retried = error.fault() == Fault::Platform;
    stage.faults += u32::from(is_retried);
    if is_retried && stage.faults < max_faults {
        stage.set_state(StageState::Retrying);
        stage.progress = None;
        return Some(gauntlet_spine::back_off(FIRST_RETRY_DELAY, stage.faults));
    }
    end(stage, StageState::Failed);
    None
}

pub fn end(stage: &mut Stage, state: StageState) {
    stage.set_state(state);
    (stage.end_time, stage.progress) = (stage.start_time.map(|_| SystemTime::now().into()), None);
}

pub fn cancel_the_rest(record: &mut impl Staged) {
    for stage in record.timeline_mut().iter_mut().filter(|stage| !stage.is_finished()) {
        end(stage, StageState::Cancelled);
    }
}

/// Makes the finished stages that are `chosen` wait to run again. Their logs stay.
pub fn reopen(record: &mut impl Staged, chosen: impl Fn(&Stage) -> bool) {
    for stage in record.timeline_mut().iter_mut().filter(|stage| stage.is_finished() && chosen(stage)) {
        *stage = Stage { log: std::mem::take(&mut stage.log), ..waiting(stage.name()) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_stage_that_keeps_taking_its_worker_down_is_given_up() {
        let mut round = Round { timeline: vec![waiting(StageName::Racing)], ..Round::default() };
        let mut faults = Vec::new();
        for _ in 0..21 {
            begin(&mut round);
            faults.push(attempt(&round.timeline[0], async { Ok(()) }).await.err().map(|error| error.fault()));
        }
        assert_eq!(faults, [[None; 20].as_slice(), &[Some(Fault::Platform)]].concat());
    }
}
