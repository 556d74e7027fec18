//! `gauntlet battles`.

use gauntlet_proto::v1::{GetLeaderboardRequest, GetSubmissionRequest, ListBattlesRequest};
use gauntlet_proto::{HUMAN_BOARD, json};
use serde_json::{Value, json};

use super::board::BoardArg;
use super::rows::RowArgs;
use super::server::ServerArgs;
use super::voters::VoterArgs;
use crate::view::{self, Output};

const DEFAULT_BATTLES: u32 = 10;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("whose").args(["id", "lost_by"]))]
pub struct BattlesArgs {
    /// Only this submission's battles
    id: Option<String>,
    /// Only the battles that this submission lost
    #[arg(long, value_name = "ID")]
    lost_by: Option<String>,
    /// Only the battles against this submission
    #[arg(long, value_name = "ID", requires = "whose")]
    against: Option<String>,
    #[command(flatten)]
    voter: VoterArgs,
    #[command(flatten)]
    board: BoardArg,
    #[command(flatten)]
    rows: RowArgs,
    #[command(flatten)]
    server: ServerArgs,
}

/// Prints the battles, newest first.
pub async fn battles(
    BattlesArgs { id, lost_by, against, voter, board, rows, server }: BattlesArgs,
    out: Output,
) -> anyhow::Result<()> {
    let mut request = ListBattlesRequest {
        lost: lost_by.is_some(),
        submission_id: id.or(lost_by).unwrap_or_default(),
        opponent_id: against.unwrap_or_default(),
        key_name: voter.key_name(),
        user: voter.user(),
        with_details: true,
        newest_first: true,
        ..ListBattlesRequest::default()
    };
    let found = server.call(async |gateway| {
        for id in [&request.submission_id, &request.opponent_id].into_iter().filter(|id| !id.is_empty()) {
            gateway.intake().get_submission(GetSubmissionRequest { id: id.clone() }).await?;
        }
        let is_by_voter = !request.key_name.is_empty() || !request.user.is_empty();
        let board = Some(board.name()).filter(|name| !name.is_empty() || !is_by_voter).unwrap_or(HUMAN_BOARD.into());
        let heading = GetLeaderboardRequest { board, page_size: 1, ..Default::default() };
        request.board = gateway.ranking().get_leaderboard(heading).await?.into_inner().board;
        let mut battles = Vec::new();
        while let Some(page_size) = rows.or_at_most(DEFAULT_BATTLES).next_page(battles.len()) {
            let page =
                gateway.ranking().list_battles(ListBattlesRequest { page_size, ..request.clone() }).await?.into_inner();
            battles.extend(page.battles);
            request.page_token = page.next_page_token;
            if request.page_token.is_empty() {
                break;
            }
        }
        Ok(battles)
    });
    let battles = found.await?;
    let note = match battles.len() {
        0 => Some(format!("There are no such battles on the board {:?}.", request.board)),
        _ if request.page_token.is_empty() => None,
        count => Some(format!("These are the latest {count}. `--all` or `--limit N` prints more.")),
    };
    out.print(
        || json!({"battles": Value::from_iter(battles.iter().map(json::to_value)), "board": request.board, "notes": note.as_slice()}),
        || Vec::from_iter(battles.iter().map(view::battle::whole).chain(note.clone())).join("\n\n"),
    )
}
