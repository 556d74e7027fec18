//! Measures the judge against people's votes.

use std::time::SystemTime;

use futures::{Stream, TryStreamExt};
use gauntlet_proto::v1::{CheckJudgeRequest, JudgeCheck};
use gauntlet_requests::{conversations, in_range};
use gauntlet_stats::{Agreement, Winner};
use tonic::Status;

use super::Judge;
use crate::Shared;
use crate::store::{Store, unavailable};

const PAIRS_AT_ONCE: usize = 4;
/// Nobody asked for this check, so it must be precise enough not to make a good judge look unvalidated.
const VOTERS_TO_REPLACE_A_CHECK: u32 = 200;
const MAX_VOTES: u32 = 1_000_000;

/// Yields the running figures after each pair. The check is stored only if it reaches the end of `pairs`.
pub fn run<'a>(
    judge: &'a Judge,
    store: &'a Store,
    pairs: impl Stream<Item = Result<CheckJudgeRequest, Status>> + Unpin + 'a,
) -> impl Stream<Item = Result<JudgeCheck, Status>> + 'a {
    async_stream::try_stream! {
        let mut decided = pairs.map_ok(|pair| decide(judge, pair)).try_buffered(PAIRS_AT_ONCE);
        let (mut agreement, mut check) = (Agreement::default(), JudgeCheck::default());
        while let Some((pair, winner)) = decided.try_next().await? {
            let (replies, votes) = ([pair.left_reply.as_str(), &pair.right_reply], [pair.left_votes, pair.right_votes]);
            agreement.add(winner.unwrap_or(Winner::Tie), replies, votes);
            check = JudgeCheck {
                judge: judge.name.clone(),
                num_ties: check.num_ties + u32::from(winner == Some(Winner::Tie)),
                num_unreadable: check.num_unreadable + u32::from(winner.is_none()),
                time: Some(SystemTime::now().into()),
                ..gauntlet_datafiles::pairs::figures(&agreement)
            };
            yield check.clone();
        }
        if check.num_pairs == 0 {
            Err(Status::invalid_argument("a check needs at least one pair"))?;
        }
        store.add_check(&check).await.map_err(unavailable)?;
    }
}

/// Returns the check to show for the board `name`: the latest of a stored one, the agreement with the platform's own
/// votes, and what the judge's training measured. A check on too few pairs never replaces one that had enough.
pub async fn latest(judge: &Judge, shared: &Shared, name: &str) -> Result<Option<JudgeCheck>, Status> {
    let stored = shared.store.latest_check(name).await.map_err(unavailable)?;
    let checks = [judge.held_out.clone(), shared.opinions.borrow().check.clone(), stored].into_iter().flatten();
    let worth = |check: &JudgeCheck| {
        let has_enough = match check.num_voters {
            0 => check.num_pairs >= Agreement::LEAST_PAIRS,
            voters => voters >= VOTERS_TO_REPLACE_A_CHECK,
        };
        (has_enough, check.time.map(|time| (time.seconds, time.nanos)))
    };
    Ok(checks.filter(|check| check.judge == name).max_by_key(worth))
}

async fn decide(judge: &Judge, mut pair: CheckJudgeRequest) -> Result<(CheckJudgeRequest, Option<Winner>), Status> {
    let chat = pair.conversation.take().unwrap_or_default();
    conversations::check_shared(&chat)?;
    in_range("left_votes and right_votes: the larger count", pair.left_votes.max(pair.right_votes), 1..=MAX_VOTES)?;
    let winner = judge.decide(&chat, [&pair.left_reply, &pair.right_reply]).await?.winner;
    Ok((pair, winner))
}
