//! The reconciler that takes the losers of one board out of battles. Intake tears them down after their grace period.

use std::time::Duration;

use gauntlet_proto::v1::{DeactivateSubmissionRequest, Submission, SubmissionStatus};
use gauntlet_spine::{client, trace};
use gauntlet_stats::retirement::{Policy, Reason};
use gauntlet_stats::{Match, Record};
use tonic::Status;
use tracing::Instrument;

use crate::Shared;
use crate::ledger::Board;

const INTERVAL: Duration = Duration::from_secs(2);

pub async fn run(shared: &Shared, board: &str, policy: Policy) {
    loop {
        if let Err(status) =
            pass(shared, board, policy).instrument(trace::resume("retirement", &trace::unsampled())).await
        {
            tracing::warn!(cause = status.message(), "cannot apply the retirement policy yet");
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

async fn pass(shared: &Shared, name: &str, policy: Policy) -> Result<(), Status> {
    let live = client::submissions(&shared.intake, &[SubmissionStatus::Deployed]).await?;
    for (id, why) in shared.ledger.read_board(name, move |board| losers(board, &live, policy)).await? {
        let cause = format!("retired by the {name} board: {why}");
        shared.intake.clone().deactivate_submission(DeactivateSubmissionRequest { id, cause, by_policy: true }).await?;
    }
    Ok(())
}

fn losers(board: &Board, live: &[Submission], policy: Policy) -> Vec<(String, String)> {
    let (ratings, records) = (board.ratings_of(live.iter().map(|entry| entry.id.as_str())), records(board, live));
    let field: Vec<_> = ratings.iter().flatten().copied().collect();
    let judge = |(entry, rating): (&Submission, Option<_>)| {
        let record = records[board.votes.entry(&entry.id)?];
        let why = match policy.verdict(&rating?, &record, &field)? {
            Reason::ClearlyBehind => {
                format!("it is clearly behind, with {} wins to {} losses", record.wins, record.losses)
            }
            Reason::BudgetSpent => {
                format!("after {} battles it is not among the {} leaders", record.battles(), policy.leaders)
            }
        };
        Some((entry.id.clone(), why))
    };
    live.iter().zip(ratings).filter(|(entry, _)| !entry.pinned).filter_map(judge).collect()
}

/// Each live entry's results since it last went live, so that a redeploy is a new chance.
fn records(board: &Board, live: &[Submission]) -> Vec<Record> {
    let mut since = vec![i64::MAX; board.votes.names().len()];
    for submission in live {
        let Some(entry) = board.votes.entry(&submission.id) else { continue };
        let unbroken =
            submission.status_changes.iter().rev().take_while(|it| it.status() == SubmissionStatus::Deployed);
        let went_live = unbroken.last().and_then(|change| change.time).unwrap_or_default();
        since[entry] = went_live.seconds * 1000 + i64::from(went_live.nanos) / 1_000_000;
    }
    let mut records = vec![Record::default(); since.len()];
    for (vote, &time) in board.votes.all.iter().zip(&board.times) {
        let played = Match::from(vote);
        for own in [played, played.mirrored()].iter().filter(|own| time >= since[own.left]) {
            records[own.left].add(own);
        }
    }
    records
}
