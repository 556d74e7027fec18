//! Who may add to the platform's work, and change it.

use gauntlet_proto::is_same_person;
use gauntlet_proto::v1::{Submission, SubmissionSpec, SubmissionStatus};
use gauntlet_requests::max_bytes;
use gauntlet_spine::caller::Caller;
use gauntlet_spine::trace;

use crate::error::Error;
use crate::pipeline::Pipeline;
use crate::{lifecycle, spec, submission_names, timeline, versions};

const MAX_REQUEST_ID_BYTES: usize = 128;

/// What makes a repeated call return the submission that it first made.
#[derive(Clone, Copy)]
pub struct Repeat<'a> {
    pub request_id: &'a str,
    /// Whether the same `request_id` makes a new submission once one of its models has changed.
    pub renew_if_changed: bool,
}

impl Pipeline {
    pub async fn check_owner(&self, caller: &Caller, id: &str) -> Result<(), Error> {
        let Some(name) = &caller.developer else { return Ok(()) };
        match self.store.find(id).await?.spec.unwrap_or_default().developer {
            owner if is_same_person(&owner, name) => Ok(()),
            owner => Err(Error::Denied(format!("{id} is {owner}'s, and this key is {name}'s"))),
        }
    }

    pub async fn admit(
        &self,
        Caller { developer, .. }: &Caller,
        mut spec: SubmissionSpec,
        Repeat { request_id, renew_if_changed }: Repeat<'_>,
        cause: Option<String>,
    ) -> Result<Submission, Error> {
        max_bytes("request_id", request_id.len(), MAX_REQUEST_ID_BYTES)?;
        let mut request_id = Some(gauntlet_db::text(request_id)).filter(|id| !id.is_empty());
        if let Some(name) = developer {
            if spec.internal {
                return Err(Error::Denied("internal: only an admin may set it".into()));
            }
            spec.developer.clone_from(name);
            // Request ids are scoped to the developer, since two may choose the same one.
            request_id = request_id.map(|id| format!("{name}\n{id}"));
        }
        let (is_named, mut spec) = (!spec.name.is_empty(), spec::complete(spec)?);
        if let Some(id) = request_id.as_mut().filter(|_| renew_if_changed) {
            *id = format!("{id}\n{}", versions::digest(&spec).await?);
        }
        let request_id = request_id.as_deref();
        let _admitting = self.admission.hold().await?;
        if let Some(earlier) = self.store.made_by(request_id).await? {
            return Ok(earlier);
        }
        if developer.is_some() {
            submission_names::claim(&self.store, &mut spec, is_named).await?;
        }
        self.check_room(&spec).await?;
        let cause = cause.unwrap_or_else(|| format!("submitted by {}", spec.developer));
        let build = |id| Submission {
            trace_id: trace::current_id(),
            traceparent: trace::current(),
            ..timeline::create(id, spec.clone(), cause.clone(), self.config.safety.is_some())
        };
        Ok(self.store.create(&spec.name, request_id, &trace::current(), build).await?)
    }

    pub async fn readmit(&self, caller: &Caller, id: &str, cause: &str) -> Result<Submission, Error> {
        let found = self.store.find(id).await?;
        // If the quantizer cannot say now, a loss is still noticed when the replica next starts.
        let has_lost_artifact =
            found.status().can_chat() && matches!(self.stages.has_artifacts(&found).await, Ok(false));
        let _held = (self.reaping.hold().await?, self.admission.hold().await?);
        let before = self.store.find(id).await?;
        if !lifecycle::IN_QUOTA.contains(&before.status()) {
            self.check_room(&before.spec.unwrap_or_default()).await?;
        }
        let redeploy = |submission: &mut Submission| {
            if caller.is_developer() && lifecycle::was_stopped_by_admin(submission) {
                return Err(Error::Denied(format!("an admin stopped {id}, so only an admin may redeploy it")));
            }
            lifecycle::redeploy(submission, cause, self.config.safety.is_some())?;
            if has_lost_artifact { lifecycle::rebuild(submission) } else { Ok(()) }
        };
        self.store.overrule(id, redeploy).await
    }

    async fn check_room(&self, SubmissionSpec { developer, .. }: &SubmissionSpec) -> Result<(), Error> {
        let (counted, quota, limit) =
            (self.store.all(&lifecycle::IN_QUOTA).await?, self.config.quota, self.config.max_pending);
        let own = counted.iter().flat_map(|other| &other.spec).filter(|it| is_same_person(&it.developer, developer));
        if own.count() >= quota as usize {
            Err(Error::OverQuota { developer: developer.clone(), quota })
        } else if counted.iter().filter(|other| other.status() == SubmissionStatus::Pending).count() >= limit as usize {
            Err(Error::QueueFull(limit))
        } else {
            Ok(())
        }
    }
}
