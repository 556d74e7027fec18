//! Chooses the submission that answers a request: the one that it names, a name's champion, or the user's challenger.

use std::sync::Arc;

use gauntlet_proto::v1::{Exposure, Role, StableName};
use gauntlet_requests::max_bytes;
use gauntlet_spine::caller::Caller;
use gauntlet_spine::client::{self, Channel};
use gauntlet_spine::names::assigned;
use gauntlet_spine::reply_id::{self, MAX_USER_BYTES};
use tokio::time::timeout;
use tonic::{Code, Status};

use crate::Upstreams;
use crate::names::Names;
use crate::prefix::Prefix;
use crate::routes::{Haste, Routes};
use crate::traffic::Traffic;
use crate::trials::{Trial, Trials};

/// A request for a reply to a person.
pub struct Wanted<'a> {
    /// The field in which the request has `model`.
    pub field: &'a str,
    pub model: &'a str,
    pub user: &'a str,
    pub caller: &'a Caller,
}

/// Where one attempt at a request goes.
pub struct Target {
    pub id: String,
    /// Empty if the request has neither a name nor a user.
    pub reply_id: String,
    /// This is set for a challenger. The attempt must then fail unless its reply has begun well, and report a later
    /// failure here.
    pub trial: Option<Trial>,
}

impl Target {
    pub fn haste(&self) -> Haste {
        if self.trial.is_some() { Haste::GiveUp } else { Haste::Wait }
    }
}

pub trait Answer {
    /// An HTTP response may be the replica's refusal.
    fn is_a_reply(&self) -> bool {
        true
    }
}

pub struct Dispatcher {
    pub routes: Routes,
    pub ranking: Channel,
    pub traffic: Traffic,
    names: Names,
    trials: Trials,
}

/// A replica that dies mid-call shows as a transport error, which a client should see as UNAVAILABLE.
pub fn replica_error(status: Status) -> Status {
    if client::is_from_transport(&status) { Status::unavailable("the replica was lost; try again") } else { status }
}

impl Dispatcher {
    pub fn new(upstreams: &Upstreams) -> Self {
        Self {
            routes: Routes::new(upstreams),
            ranking: upstreams.ranking.clone(),
            traffic: Traffic::new(upstreams.ranking.signals()),
            names: Names::new(upstreams.intake.intake()),
            trials: Trials::new(upstreams.intake.intake()),
        }
    }

    /// The target of a call that no person reads, and that challengers therefore never get.
    pub async fn champion(&self, model: &str) -> Result<Target, Status> {
        let id = self.names.find(model).await?.map_or_else(|| model.into(), |name| name.champion.clone());
        Ok(Target { id, reply_id: String::new(), trial: None })
    }

    /// With no user, the conversation's `prefix` stands for one.
    pub async fn reply<T: Answer, Attempt: Future<Output = Result<T, Status>>>(
        &self,
        wanted: Wanted<'_>,
        prefix: impl FnOnce() -> Prefix,
        attempt: impl Fn(Target) -> Attempt,
    ) -> Result<T, Status> {
        let Some(name) = self.names.find(wanted.model).await? else {
            if wanted.caller.key.as_ref().is_some_and(|key| key.role() < Role::Developer) {
                let problem = "a voter's key may call a stable name, and a submission takes the role developer";
                return Err(Status::permission_denied(format!("{}: {problem}", wanted.field)));
            }
            return self.counted(&wanted, "", wanted.model, None, &attempt).await;
        };
        max_bytes("user", wanted.user.len(), MAX_USER_BYTES)?;
        let challenger = match wanted.user {
            _ if name.challengers.is_empty() => None,
            "" => assigned(&name, &prefix().0),
            user => assigned(&name, user.as_bytes()),
        };
        match challenger {
            Some(challenger) => self.with_fallback(&wanted, &name, challenger, &attempt).await,
            None => self.counted(&wanted, &name.id, &name.champion, None, &attempt).await,
        }
    }

    async fn with_fallback<T: Answer, Attempt: Future<Output = Result<T, Status>>>(
        &self,
        wanted: &Wanted<'_>,
        name: &Arc<StableName>,
        challenger: &str,
        attempt: &impl Fn(Target) -> Attempt,
    ) -> Result<T, Status> {
        let trial = self.trials.of(name, challenger);
        let tried = timeout(name.deadline(), self.counted(wanted, &name.id, challenger, Some(trial.clone()), attempt));
        let failure = match tried.await {
            Ok(Ok(answer)) => {
                trial.succeeded();
                return Ok(answer);
            }
            Ok(Err(status)) => status.code(),
            Err(_) => Code::DeadlineExceeded,
        };
        let answer = self.counted(wanted, &name.id, &name.champion, None, attempt).await?;
        // If the champion fails too, the request was at fault. Being busy or asleep is no fault either.
        if answer.is_a_reply() {
            let exposure = reply_id::exposure(&name.id, challenger, wanted.caller.key_name(), wanted.user);
            self.traffic.count(Exposure { num_fallbacks: 1, ..exposure });
            match failure {
                Code::ResourceExhausted => {}
                Code::DeadlineExceeded => trial.failed("the last came too late"),
                Code::InvalidArgument => trial.failed("it refused the last, which the champion answered"),
                _ => trial.failed("the last ended in an error"),
            }
        }
        Ok(answer)
    }

    async fn counted<T: Answer, Attempt: Future<Output = Result<T, Status>>>(
        &self,
        Wanted { user, caller, .. }: &Wanted<'_>,
        name: &str,
        id: &str,
        trial: Option<Trial>,
        attempt: &impl Fn(Target) -> Attempt,
    ) -> Result<T, Status> {
        let is_counted = !name.is_empty() || (1..=MAX_USER_BYTES).contains(&user.len());
        let exposure = is_counted.then(|| reply_id::exposure(name, id, caller.key_name(), user));
        let reply_id = exposure.as_ref().map(reply_id::new).unwrap_or_default();
        let answer = attempt(Target { id: id.into(), reply_id, trial }).await?;
        if let Some(exposure) = exposure.filter(|_| answer.is_a_reply()) {
            self.traffic.count(Exposure { num_replies: 1, ..exposure });
        }
        Ok(answer)
    }
}
