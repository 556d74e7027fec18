//! How an entry comes in, and how it ends.

use std::time::SystemTime;

use gauntlet_patch::MAX_PATCH_BYTES;
use gauntlet_proto::is_same_person;
use gauntlet_proto::v1::*;
use gauntlet_requests::{Invalid, one_line};
use gauntlet_spine::caller::Caller;
use gauntlet_spine::trace;
use gauntlet_workflow::{Detail, detail, timeline};
use tonic::{Status, Streaming};

use crate::error::Error;
use crate::track::Track;

const STAGES: [StageName; 12] = {
    use StageName::*;
    [Committed, PickedUp, Fetched, Verified, Applied, SurfaceOk, Building, ImagePushed, Built, Queued, Seated, Scored]
};
/// An oversized patch is still read up to this limit, so that its rejection can state its size.
const MAX_READ_BYTES: usize = 64 << 20;
const UNSETTLED: [EntryStatus; 4] =
    [EntryStatus::Committed, EntryStatus::Pending, EntryStatus::Queued, EntryStatus::Seated];

/// Marks the current stage as done, for the stages that a call or a round completes rather than the reconciler.
pub fn pass(entry: &mut Entry, detail: Detail) {
    if let Some(stage) = timeline::current(entry) {
        stage.start_time.get_or_insert(SystemTime::now().into());
        (stage.attempts, stage.detail) = (stage.attempts.max(1), detail);
        timeline::end(stage, StageState::Succeeded);
    }
}

pub fn settle(entry: &mut Entry, status: EntryStatus, cause: String) {
    timeline::cancel_the_rest(entry);
    entry.set_status(status);
    let committed = entry.commit_time.and_then(|time| SystemTime::try_from(time).ok());
    entry.settle_seconds = entry.settle_seconds.or(committed.and_then(|time| Some(time.elapsed().ok()?.as_secs_f64())));
    entry.cause = cause;
}

/// Whether the entry still counts as the owner of its patch, so that a later copy is rejected.
pub fn owns_its_patch(entry: &Entry) -> bool {
    !matches!(entry.status(), EntryStatus::Rejected | EntryStatus::InfrastructureFailure)
}

impl Track {
    pub async fn commit(&self, caller: &Caller, request: CommitEntryRequest) -> Result<Entry, Error> {
        let (CommitEntryRequest { campaign, title, .. }, sha256) = (&request, request.sha256.trim().to_lowercase());
        let submitter = caller.name_or(&request.submitter);
        one_line("submitter", &submitter).and(one_line("title", title))?;
        if sha256.len() != 64 || !sha256.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err(Invalid("sha256: must be 64 hexadecimal digits".into()).into());
        }
        let (status, _admitting) = (self.campaigns.find(campaign).await?.status(), self.admission.hold().await?);
        let mut own = self.entries.under(campaign).await?;
        own.retain(|entry| is_same_person(&entry.submitter, &submitter));
        if let Some(earlier) = own.iter().find(|entry| entry.sha256 == sha256 && owns_its_patch(entry)) {
            return Ok(earlier.clone());
        }
        let quota = self.config.quota;
        if status != CampaignStatus::Open {
            return Err(Error::NotNow(format!("the campaign {campaign} is not open: its status is {status}")));
        } else if own.iter().filter(|entry| UNSETTLED.contains(&entry.status())).count() >= quota as usize {
            return Err(Error::TooManyEntries { submitter, quota });
        }
        let build = |id| {
            let mut entry = Entry {
                id,
                campaign: campaign.clone(),
                submitter: submitter.clone(),
                title: title.clone(),
                status: EntryStatus::Committed.into(),
                timeline: STAGES.map(timeline::waiting).into(),
                sha256: sha256.clone(),
                commit_time: Some(SystemTime::now().into()),
                trace_id: trace::current_id(),
                ..Entry::default()
            };
            pass(&mut entry, detail([("submitter", submitter.clone()), ("sha256", sha256.clone())]));
            entry
        };
        Ok(self.entries.create(campaign, None, &trace::current(), build).await?)
    }

    pub async fn upload(&self, caller: &Caller, mut pieces: Streaming<UploadPatchRequest>) -> Result<Entry, Status> {
        let UploadPatchRequest { id, submitter, content: mut patch } = pieces.message().await?.unwrap_or_default();
        let (owner, submitter) = (self.entries.find(&id).await?.submitter, caller.name_or(&submitter));
        if !is_same_person(&owner, &submitter) {
            return Err(
                Error::Denied(format!("{id} was committed by {owner}, so only they can upload its patch")).into()
            );
        }
        let mut size = patch.len();
        while size <= MAX_READ_BYTES
            && let Some(piece) = pieces.message().await?
        {
            size += piece.content.len();
            patch.extend(piece.content.into_iter().take_while(|_| size <= MAX_PATCH_BYTES));
        }

        let mut upload = Upload { size_bytes: size as u64, ..Upload::default() };
        if size <= MAX_PATCH_BYTES {
            (upload.sha256, upload.fingerprint) = (gauntlet_patch::sha256(&patch), gauntlet_patch::fingerprint(&patch));
            let is_first = self.entries.find(&id).await?.upload.is_none();
            if is_first {
                self.patches()
                    .put(patch)
                    .await
                    .map_err(|error| Status::unavailable(format!("cannot store the patch: {error}")))?;
            }
        }
        let attach = |entry: &mut Entry| match &entry.upload {
            None => {
                entry.upload = Some(upload.clone());
                entry.set_status(EntryStatus::Pending);
                Ok(())
            }
            Some(earlier) if *earlier == upload => Ok(()),
            Some(_) => Err(Error::Exists(format!("{id} already has another patch"))),
        };
        Ok(self.entries.overrule(&id, attach).await?)
    }
}
