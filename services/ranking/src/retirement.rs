//! The reconciler that takes the losers of one board out of battles. Intake tears them down after their grace period.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::time::Duration;

use gauntlet_proto::v1::{DeactivateSubmissionRequest, ListNamesRequest, StatusChange, Submission, SubmissionStatus};
use gauntlet_spine::trace;
use gauntlet_stats::Earlier;
use gauntlet_stats::retirement::{Policy, Reason};
use tonic::Status;
use tracing::Instrument;

use crate::Shared;
use crate::fits::{Coverage, RatingMethod};
use crate::ledger::Board;
use crate::store::unavailable;

const INTERVAL: Duration = Duration::from_secs(2);

/// For each entry that has been redeployed: its votes until then. The key is its id, the time when it went live again,
/// and the version of the voided voters.
type PriorVotes = HashMap<(String, i64, i64), Earlier>;

pub async fn run(shared: &Shared, board: &str, policy: Policy) {
    let mut earlier = PriorVotes::new();
    loop {
        let pass = pass(shared, board, policy, &mut earlier);
        if let Err(status) = pass.instrument(trace::resume("retirement", &trace::unsampled())).await {
            tracing::warn!(cause = status.message(), "cannot apply the retirement policy yet");
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

async fn pass(shared: &Shared, name: &str, policy: Policy, earlier: &mut PriorVotes) -> Result<(), Status> {
    shared.catch_up().await?;
    let (live, voids) = (shared.roster.live(), shared.ledger.voids());
    let key_of = |entry: &Submission| came_back(entry).map(|time| (entry.id.clone(), time, voids.version));
    let keys = Vec::from_iter(live.iter().filter_map(|entry| key_of(entry)));
    earlier.retain(|key, _| keys.contains(key));
    for key in keys {
        if let Entry::Vacant(place) = earlier.entry(key) {
            let (id, time, _) = place.key();
            let votes = shared.store.votes_before(name, id, *time, &voids).await.map_err(unavailable)?;
            place.insert(votes);
        }
    }

    let fit = shared.fits.get(&RatingMethod::plain(name), Coverage::Most).await?;
    let ratings = shared.ledger.read(name, |board| fit.among_live(&board.tally, live.iter().map(|entry| &*entry.id)));
    let (live_ratings, mut names) = (Vec::from_iter(ratings.iter().flatten().copied()), None);
    for (entry, rating) in live.iter().zip(ratings).filter(|(entry, _)| !entry.pinned) {
        let Some(rating) = rating else { continue };
        let (record, evidence) = shared.ledger.read(name, |Board { tally, .. }| {
            let number = tally.entry(&entry.id).unwrap_or_default();
            // Only results since it last went live count, so that a redeploy is a new chance.
            let before = key_of(entry).and_then(|key| earlier.get(&key));
            let (record, evidence) = before.map_or((rating.record, rating.evidence), |&it| tally.since(number, it));
            // A reply that is reused loses to every opponent if it is poor, but it is only one piece of evidence.
            (record, evidence.scaled(1.0 / f64::from(tally.battles_per_reply(number))))
        });
        let why = match policy.verdict(&rating, evidence, &live_ratings) {
            None => continue,
            Some(Reason::ClearlyBehind) => {
                format!("it is clearly behind, with {} wins to {} losses", record.wins, record.losses)
            }
            Some(Reason::BudgetSpent) => {
                format!("after {} battles it is not among the {} leaders", record.battles(), policy.leaders)
            }
        };
        if names.is_none() {
            names = Some(shared.intake.clone().list_names(ListNamesRequest {}).await?.into_inner().names);
        }
        if names.iter().flatten().any(|name| name.needs(&entry.id)) {
            continue;
        }
        let (id, cause) = (entry.id.clone(), format!("retired by the {name} board: {why}"));
        let (mut intake, request) = (shared.intake.clone(), DeactivateSubmissionRequest { id, cause, by_policy: true });
        intake.deactivate_submission(request).instrument(trace::resume("retire", &entry.traceparent)).await?;
    }
    Ok(())
}

/// When a live submission last went live, if that was not the first time.
fn came_back(submission: &Submission) -> Option<i64> {
    let is_live = |change: &StatusChange| change.status() == SubmissionStatus::Deployed;
    let spells = submission.status_changes.chunk_by(|a, b| is_live(a) == is_live(b));
    let time = spells.filter(|spell| is_live(&spell[0])).skip(1).last()?[0].time?;
    Some(time.seconds * 1000 + i64::from(time.nanos) / 1_000_000)
}
