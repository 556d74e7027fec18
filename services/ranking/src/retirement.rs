//! The reconciler that takes the losers of one board out of battles. Intake tears them down after their grace period.

use std::collections::HashMap;
use std::time::Duration;

use gauntlet_proto::v1::{DeactivateSubmissionRequest, ListNamesRequest, StatusChange, Submission, SubmissionStatus};
use gauntlet_spine::trace;
use gauntlet_stats::Record;
use gauntlet_stats::retirement::{Policy, Reason};
use tonic::Status;
use tracing::Instrument;

use crate::Shared;
use crate::fits::{Coverage, RatingMethod};
use crate::ledger::Board;
use crate::store::unavailable;

const INTERVAL: Duration = Duration::from_secs(2);

/// For each entry that has been redeployed, by id: when it went live again, and its record until then.
type PriorRecords = HashMap<String, (i64, Record)>;

pub async fn run(shared: &Shared, board: &str, policy: Policy) {
    let mut earlier = PriorRecords::new();
    loop {
        let pass = pass(shared, board, policy, &mut earlier);
        if let Err(status) = pass.instrument(trace::resume("retirement", &trace::unsampled())).await {
            tracing::warn!(cause = status.message(), "cannot apply the retirement policy yet");
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

async fn pass(shared: &Shared, name: &str, policy: Policy, earlier: &mut PriorRecords) -> Result<(), Status> {
    shared.catch_up().await?;
    let live = shared.roster.live();
    earlier.retain(|id, (time, _)| live.iter().any(|entry| entry.id == *id && came_back(entry) == Some(*time)));
    for entry in &live {
        if let Some(time) = came_back(entry).filter(|_| !earlier.contains_key(&entry.id)) {
            let record = shared.store.record_before(name, &entry.id, time).await.map_err(unavailable)?;
            earlier.insert(entry.id.clone(), (time, record));
        }
    }

    let fit = shared.fits.get(&RatingMethod::plain(name), Coverage::Most).await?;
    let ids = || live.iter().map(|entry| entry.id.as_str());
    let (ratings, records) = shared.ledger.read(name, |Board { tally, .. }| {
        let results = |id| (tally.record(id), tally.entry(id).map_or(1.0, |entry| tally.battles_per_reply(entry)));
        (fit.among_live(tally, ids()), Vec::from_iter(ids().map(results)))
    });
    let live_ratings = Vec::from_iter(ratings.iter().flatten().copied());
    for ((entry, rating), (record, battles_per_reply)) in
        live.iter().zip(ratings).zip(records).filter(|((entry, _), _)| !entry.pinned)
    {
        // Only results since it last went live count, so that a redeploy is a new chance.
        let record = earlier.get(&entry.id).map_or(record, |(_, before)| record.since(before));
        // A reply that is reused loses to every opponent if it is poor, but it is only one piece of evidence.
        let evidence = record.divided_by(battles_per_reply);
        let why = match rating.and_then(|rating| policy.verdict(&rating, &evidence, &live_ratings)) {
            None => continue,
            Some(Reason::ClearlyBehind) => {
                format!("it is clearly behind, with {} wins to {} losses", record.wins, record.losses)
            }
            Some(Reason::BudgetSpent) => {
                format!("after {} battles it is not among the {} leaders", record.battles(), policy.leaders)
            }
        };
        let names = shared.intake.clone().list_names(ListNamesRequest {}).await?.into_inner().names;
        if names.iter().any(|name| name.needs(&entry.id)) {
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
