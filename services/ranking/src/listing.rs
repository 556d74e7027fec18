//! Lists battles in pages. A judge's battle is stored without its conversation and candidates, so those are fetched
//! from intake's stored answers.

use futures::{StreamExt, TryStreamExt, stream};
use gauntlet_proto::paging;
use gauntlet_proto::v1::{Battle, ListAnswersRequest, ListBattlesRequest, ListBattlesResponse};
use gauntlet_spine::caller::Caller;
use prost::Message;
use tonic::Status;

use crate::store::{BattleFilter, Log, Voters, unavailable};
use crate::voters::privacy;
use crate::{Shared, excerpt};

/// A page ends early at this size, to stay under a gRPC client's default limit on messages.
const PAGE_BYTES: usize = 3 << 20;
const SHOWN_CONVERSATION_BYTES: usize = 1 << 20;
const DETAILS_AT_ONCE: usize = 8;

/// An empty `board` lists the battles of all judges.
pub async fn page(
    shared: &Shared,
    caller: &Caller,
    board: &str,
    request: &ListBattlesRequest,
) -> Result<ListBattlesResponse, Status> {
    let &ListBattlesRequest { ref submission_id, ref opponent_id, lost, with_feedback, newest_first, .. } = request;
    if submission_id.is_empty() && (lost || !opponent_id.is_empty()) {
        return Err(Status::invalid_argument("submission_id: is required when lost or opponent_id is set"));
    }
    let voters = Voters::new(&request.key_name, &request.user);
    if !voters.is_everyone() && caller.is_developer() {
        return Err(Status::permission_denied("user: only an admin may list a voter's battles"));
    }
    let (after, size) = (paging::position(&request.page_token)?, paging::size(request.page_size));
    let (log, judge) = Log::of_board(board);
    let only = BattleFilter { judge, submission_id, opponent_id, lost, with_feedback, newest_first, voters };
    let mut rows = shared.store.list(log, only, after, size as u64 + 1).await.map_err(unavailable)?;
    let mut page = ListBattlesResponse {
        next_page_token: paging::cut(&mut rows, size, |(sequence, _)| sequence.to_string()),
        battles: Vec::new(),
    };
    if request.in_verdict {
        rows.retain(|(_, battle)| battle.judge.is_empty() || shared.ledger.is_present(&battle.conversation_id));
    }

    let wants_details = request.with_details;
    let shown = move |(sequence, battle): (i64, Battle)| async move {
        let battle = if wants_details { with_details(shared, battle).await? } else { without_details(battle) };
        Ok::<_, Status>((sequence, privacy::as_shown(shared, caller, battle)))
    };
    let (mut shown, mut bytes, mut last) = (stream::iter(rows).map(shown).buffered(DETAILS_AT_ONCE), 0, after);
    while let Some((sequence, battle)) = shown.try_next().await? {
        bytes += battle.encoded_len();
        if bytes > PAGE_BYTES && !page.battles.is_empty() {
            return Ok(ListBattlesResponse { next_page_token: last.to_string(), ..page });
        }
        page.battles.push(battle);
        last = sequence;
    }
    Ok(page)
}

pub fn without_details(mut battle: Battle) -> Battle {
    battle.left.iter_mut().chain(&mut battle.right).for_each(|side| side.candidates.clear());
    Battle { chat: None, ..battle }
}

async fn with_details(shared: &Shared, mut battle: Battle) -> Result<Battle, Status> {
    if battle.conversation_id.is_empty() {
        return Ok(battle);
    }
    for side in [&mut battle.left, &mut battle.right].into_iter().flatten() {
        let (submission_id, conversation_ids) = (side.submission_id.clone(), vec![battle.conversation_id.clone()]);
        let request = ListAnswersRequest { submission_id, conversation_ids, ..ListAnswersRequest::default() };
        if let Some(answer) = shared.intake.clone().list_answers(request).await?.into_inner().answers.pop() {
            side.candidates = answer.candidates;
            battle.chat = answer.conversation.map(|chat| excerpt::abridged(chat, SHOWN_CONVERSATION_BYTES));
        }
    }
    // The two sides used different seeds, so neither is shown.
    battle.chat.iter_mut().for_each(|chat| chat.seed = None);
    Ok(battle)
}
