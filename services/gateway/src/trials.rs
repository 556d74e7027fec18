//! Takes a challenger out of its name when it keeps failing.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use gauntlet_proto::v1::{ChallengerDecision, SettleChallengerRequest, StableName};
use gauntlet_spine::client::Intake;
use tracing::Instrument;

const LATEST: u32 = 20;
const FAILURES_TO_TAKE_OUT: u32 = 3;

/// For each name and challenger that has failed lately, a bit for each of its latest requests, set for a failure.
type Failures = HashMap<[String; 2], u32>;

#[derive(Clone)]
pub struct Trials {
    intake: Intake,
    failures: Arc<Mutex<Failures>>,
}

impl Trials {
    pub fn new(intake: Intake) -> Self {
        Self { intake, failures: Arc::default() }
    }

    pub fn of(&self, name: &Arc<StableName>, challenger: &str) -> Trial {
        Trial { trials: self.clone(), name: name.clone(), challenger: challenger.into() }
    }
}

/// One challenger of one name.
#[derive(Clone)]
pub struct Trial {
    trials: Trials,
    name: Arc<StableName>,
    challenger: String,
}

impl Trial {
    pub fn succeeded(&self) {
        self.note(false);
    }

    /// `cause` goes into the name's history, which any reader sees, so it must not quote a request.
    pub fn failed(&self, cause: &str) {
        if self.note(true) < FAILURES_TO_TAKE_OUT {
            return;
        }
        let request = SettleChallengerRequest {
            id: self.name.id.clone(),
            submission_id: self.challenger.clone(),
            champion: self.name.champion.clone(),
            decision: ChallengerDecision::Remove.into(),
            cause: format!("it failed {FAILURES_TO_TAKE_OUT} of its latest {LATEST} requests: {cause}"),
        };
        let trial = self.clone();
        let take_out = async move {
            match trial.trials.intake.clone().settle_challenger(request).await {
                Ok(_) => trial.change(|_| 0),
                Err(status) => tracing::warn!(cause = status.message(), "cannot take a failing challenger out yet"),
            }
        };
        tokio::spawn(take_out.in_current_span());
    }

    /// Returns how many of the latest requests have failed.
    fn note(&self, has_failed: bool) -> u32 {
        let mut latest = 0;
        self.change(|bits| {
            latest = (bits << 1 | u32::from(has_failed)) % (1 << LATEST);
            latest
        });
        latest.count_ones()
    }

    fn change(&self, change: impl FnOnce(u32) -> u32) {
        let key = [self.name.id.clone(), self.challenger.clone()];
        let mut failures = self.trials.failures.lock().unwrap_or_else(PoisonError::into_inner);
        let bits = change(failures.remove(&key).unwrap_or_default());
        failures.extend((bits != 0).then_some((key, bits)));
    }
}
