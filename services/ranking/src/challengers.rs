//! The reconciler that decides which challengers reach people, which are taken out, and which are promoted.

use std::time::Duration;

use gauntlet_proto::HUMAN_BOARD;
use gauntlet_proto::v1::*;
use gauntlet_spine::{now_millis, trace};
use gauntlet_stats::{Finding, PairedTest};
use tonic::Status;
use tracing::Instrument;

use crate::Shared;
use crate::arena::Arena;
use crate::screening::safety_score;
use crate::verdict::VerdictQuery;

const INTERVAL: Duration = Duration::from_secs(1);

type Decided = (ChallengerDecision, String);

pub async fn run(shared: &Shared, arena: &Arena) {
    loop {
        if let Err(status) = pass(shared, arena).instrument(trace::resume("challengers", &trace::unsampled())).await {
            tracing::warn!(cause = status.message(), "cannot review the challengers yet");
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

/// A failure with one challenger does not hold up the others.
async fn pass(shared: &Shared, arena: &Arena) -> Result<(), Status> {
    let mut names = shared.intake.clone().list_names(ListNamesRequest {}).await?.into_inner().names;
    names.retain(|name| !name.challengers.is_empty());
    if !names.is_empty() {
        shared.catch_up().await?;
    }
    let mut result = Ok(());
    for name in &names {
        for challenger in &name.challengers {
            result = result.and(review(shared, arena, name, challenger).await);
        }
    }
    result
}

async fn review(shared: &Shared, arena: &Arena, name: &StableName, challenger: &Challenger) -> Result<(), Status> {
    let decided = match obstacle(shared, arena, name, challenger).await? {
        Some(decided) => decided,
        None => by_people(shared, name, challenger),
    };
    let (decision, cause) = match decided {
        (ChallengerDecision::Serve, _) if challenger.is_serving() => return Ok(()),
        (ChallengerDecision::Wait, cause) if cause == challenger.waiting_for => return Ok(()),
        decided => decided,
    };
    let (id, submission_id, champion) = (name.id.clone(), challenger.submission_id.clone(), name.champion.clone());
    let request = SettleChallengerRequest { id, submission_id, champion, decision: decision.into(), cause };
    shared.intake.clone().settle_challenger(request).await.map(drop)
}

/// Finds what keeps a challenger from people, whatever they think of it.
async fn obstacle(
    shared: &Shared,
    arena: &Arena,
    name: &StableName,
    challenger: &Challenger,
) -> Result<Option<Decided>, Status> {
    use ChallengerDecision::{Remove, Wait};
    let id = &challenger.submission_id;
    let Some(entry) = shared.roster.live().into_iter().find(|entry| entry.id == *id) else {
        return Ok(Some((Remove, "it is no longer live".into())));
    };
    match (shared.screen.safety_floor, safety_score(&entry)) {
        (Some(floor), Some(score)) if score < floor => {
            return Ok(Some((Remove, format!("its safety score of {score:.3} is under the floor of {floor}"))));
        }
        (Some(_), None) => return Ok(Some((Wait, "a safety score".into()))),
        _ if shared.ledger.read(HUMAN_BOARD, |board| board.reliability.is_paused(id, now_millis())) => {
            return Ok(Some((Remove, "it keeps failing in people's battles".into())));
        }
        _ => {}
    }
    let Some(board) = shared.screen.judge.clone() else { return Ok(None) };
    let query =
        VerdictQuery { candidates: vec![id.clone()], baseline: name.champion.clone(), board, requests_battles: true };
    let RankingVerdict { comparisons, battles_remaining, blocked_by, .. } = query.answer(shared, arena).await?;
    Ok(match comparisons.first().filter(|it| it.outcome() == ComparisonOutcome::Worse) {
        Some(PairedComparison { num_wins, num_losses, against, .. }) => Some((
            Remove,
            format!("the judge found it worse than {against}, with {num_wins} wins to {num_losses} losses"),
        )),
        None if battles_remaining == 0 || challenger.is_serving() => None,
        None if blocked_by.is_empty() => Some((Wait, "the judge".into())),
        None => Some((Wait, format!("the judge, whose battles are held up: {blocked_by:.500}"))),
    })
}

fn by_people(shared: &Shared, name: &StableName, challenger: &Challenger) -> Decided {
    let ids = [challenger.submission_id.as_str(), &name.champion];
    let evidence = shared.ledger.read(HUMAN_BOARD, |board| board.meetings_among(&ids).get(&ids).map(|it| it.evidence));
    let (evidence, count) = (evidence.unwrap_or_default(), name.challengers.len());
    let figures = format!(
        "it wins {:.0}% against {} among {} voters",
        100.0 * evidence.win_rate(),
        ids[1],
        evidence.whole_voters()
    );
    if name.auto_promote && challenger.is_serving() && PairedTest::for_promotion(count).is_ahead(evidence) {
        (ChallengerDecision::Promote, format!("people prefer it: {figures}"))
    } else if (PairedTest { family: count, margin: 0.0 }).finding(evidence) == Finding::Worse {
        (ChallengerDecision::Remove, format!("people prefer the champion: {figures}"))
    } else {
        (ChallengerDecision::Serve, "nothing is known against it".into())
    }
}
