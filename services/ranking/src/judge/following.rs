//! The reconciler that has the judge decide people's battles too, the latest first.
//!
//! It never looks at how a battle ended, so the battles that it has time for are a fair sample.

use std::time::{Duration, Instant};

use futures::future::join_all;
use gauntlet_proto::v1::{Battle, Outcome};
use gauntlet_spine::{now_millis, trace};
use gauntlet_stats::Winner;
use tonic::Status;
use tracing::Instrument;

use super::Judge;
use crate::store::{Log, Store, outcome, unavailable};

/// The combined board gains most when the battles with no vote are several times as many as those with one.
const BATCHES: [(Log, i64); 2] = [(Log::HumanVotes, 4), (Log::HumanBattles, 12)];
const IDLE_WAIT: Duration = Duration::from_secs(1);
const WAIT_AFTER_A_FAILURE: Duration = Duration::from_secs(30);
/// A batch's time may include a download of the judge.
const MOST_REST_SECONDS: f64 = 120.0;

/// `duty` is the share of its time that the judge may spend on this.
pub async fn run(judge: &Judge, store: &Store, duty: f64) {
    let (mut done_up_to, started_at) = (None, now_millis());
    loop {
        let began = Instant::now();
        let pass = async {
            let ends = store.ends().await.map_err(unavailable)?.logs;
            if done_up_to == Some(ends) {
                return Ok(false);
            }
            let worked =
                store.opinion_lease().while_held(decide_some(judge, store, started_at)).await.map_err(unavailable)?;
            let worked = worked.transpose()?;
            done_up_to = (worked == Some(false)).then_some(ends);
            Ok::<_, Status>(worked == Some(true))
        };
        let rest = match pass.instrument(trace::resume("opinions", &trace::unsampled())).await {
            Ok(true) => {
                Duration::from_secs_f64((began.elapsed().as_secs_f64() * (1.0 / duty - 1.0)).min(MOST_REST_SECONDS))
            }
            Ok(false) => IDLE_WAIT,
            Err(status) => {
                tracing::warn!(cause = status.message(), "the judge cannot decide people's battles yet");
                WAIT_AFTER_A_FAILURE
            }
        };
        tokio::time::sleep(rest).await;
    }
}

/// Returns whether there was anything to decide.
async fn decide_some(judge: &Judge, store: &Store, started_at: i64) -> Result<bool, Status> {
    // A judge agrees with the votes that it was trained on, which would say nothing of it and bias the combined board.
    let since = match judge.may_have_seen_votes() {
        true => store.judge_start(&judge.name, started_at).await.map_err(unavailable)?,
        false => 0,
    };
    let mut has_worked = false;
    for (log, count) in BATCHES {
        let battles = store.unjudged(log, &judge.name, since, count).await.map_err(unavailable)?;
        let winners = join_all(battles.iter().map(|battle| decide(judge, battle))).await;
        // Where others succeed, a failure is the battle's own, and it is not tried again.
        if let (Some(Err(status)), true) = (winners.first(), winners.iter().all(Result::is_err)) {
            return Err(status.clone());
        }
        for (battle, winner) in battles.iter().zip(winners) {
            let outcome = winner.ok().flatten().map_or(Outcome::Void, outcome);
            store.add_opinion(&judge.name, battle, outcome).await.map_err(unavailable)?;
        }
        has_worked |= !battles.is_empty();
    }
    Ok(has_worked)
}

async fn decide(judge: &Judge, battle: &Battle) -> Result<Option<Winner>, Status> {
    let [left, right] = battle.sides().map(|side| side.reply.as_str());
    match &battle.chat {
        None => Ok(None),
        Some(_) if left == right || left.is_empty() || right.is_empty() => {
            Ok(Some(right.is_empty().cmp(&left.is_empty()).into()))
        }
        Some(chat) => Ok(judge.decide(chat, [left, right]).await?.winner),
    }
}
