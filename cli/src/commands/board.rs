//! `gauntlet leaderboard`, `history` and `feedback`: the commands that read battle results.

use std::path::PathBuf;

use gauntlet_proto::v1::*;
use gauntlet_proto::{HUMAN_BOARD, Timestamp, json, paging};
use gauntlet_spine::client::Channel;
use serde_json::Value;
use tonic::Status;

use super::rate::{ControlArg, RatingArgs};
use super::rows::RowArgs;
use super::server::{ServerArgs, SubmissionArgs};
use crate::view::{self, Output};

const DEFAULT_ROWS: u32 = 50;

#[derive(clap::Args)]
pub struct BoardArg {
    /// Whose votes to use: human, judge, combined, or an earlier judge's name [default: judge, until people have voted enough]
    #[arg(long, value_name = "NAME")]
    board: Option<String>,
}

impl BoardArg {
    pub fn name(self) -> String {
        self.board.unwrap_or_default()
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Filters (they do not change ratings)")]
struct FilterArgs {
    /// Only this model group
    #[arg(long, visible_alias = "group", value_name = "NAME")]
    model_group: Option<String>,
    /// Only this developer's submissions
    #[arg(long, value_name = "NAME")]
    developer: Option<String>,
    /// At least this many parameters, such as 360M
    #[arg(long, value_name = "N", value_parser = parameters)]
    min_size: Option<u64>,
    /// At most this many parameters, such as 8B
    #[arg(long, value_name = "N", value_parser = parameters)]
    max_size: Option<u64>,
    /// Submitted at this time or later, such as 2026-03-01 (UTC)
    #[arg(long, value_name = "DATE", value_parser = date)]
    since: Option<Timestamp>,
    /// Submitted before this time
    #[arg(long, value_name = "DATE", value_parser = date)]
    before: Option<Timestamp>,
    /// Only live submissions
    #[arg(long)]
    live: bool,
}

fn date(text: &str) -> Result<Timestamp, &'static str> {
    text.parse().map_err(|_| "expected a date such as 2026-03-01, or a time such as 2026-03-01T14:30:00Z")
}

fn parameters(text: &str) -> Result<u64, &'static str> {
    let text = text.to_ascii_uppercase();
    let scaled = [("K", 1e3), ("M", 1e6), ("B", 1e9), ("", 1.0)]
        .into_iter()
        .find_map(|(unit, factor)| Some(text.strip_suffix(unit)?.trim().parse::<f64>().ok()? * factor));
    scaled.filter(|count| *count >= 0.0).map(|count| count.round() as u64).ok_or("expected a count such as 360M or 8B")
}

#[derive(clap::Args)]
pub struct LeaderboardArgs {
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    board: BoardArg,
    #[command(flatten)]
    rating: RatingArgs,
    #[command(flatten)]
    rows: RowArgs,
    /// Wait until the ratings include every vote. Otherwise a large board shows its last computed ratings
    #[arg(long)]
    fresh: bool,
    #[command(flatten)]
    filter: FilterArgs,
}

/// Builds a row for `--export`. Every row has the same columns, whichever optional messages it has. The console exports
/// these columns too.
fn exported(standing: &Standing, board: &Leaderboard, control: RatingControl) -> Value {
    let mut row = json::to_value(standing);
    if let Some(fields) = row.as_object_mut() {
        fields.retain(|name, _| !["latency_profile", "quantization_report", "safety"].contains(&name.as_str()));
    }
    row["failure"] = standing.failure.as_ref().map(|failure| failure.cause.as_str()).into();
    row["judge"] = board.board.as_str().into();
    row["control"] = (control != RatingControl::Unspecified).then(|| control.to_string()).into();
    row
}

pub async fn leaderboard(
    LeaderboardArgs { server, board, rating, rows, fresh, filter }: LeaderboardArgs,
    out: Output,
) -> anyhow::Result<()> {
    let control = match rating.control {
        None => RatingControl::Unspecified,
        Some(ControlArg::Length) => RatingControl::Length,
        Some(ControlArg::Style) => RatingControl::Style,
    };
    let filter = StandingFilter {
        model_group: filter.model_group.unwrap_or_default(),
        developer: filter.developer.unwrap_or_default(),
        min_parameters: filter.min_size,
        max_parameters: filter.max_size,
        since: filter.since,
        before: filter.before,
        live: filter.live,
        ..StandingFilter::default()
    };
    let is_filtered = filter != StandingFilter::default();
    let request = GetLeaderboardRequest {
        board: board.name(),
        anchor: rating.anchor.unwrap_or_default(),
        control: control.into(),
        with_win_matrix: rating.matrix,
        // Hide submissions that ended before any battle. `gauntlet list` still shows them.
        filter: Some(StandingFilter { contender: true, ..filter }),
        fresh,
        ..GetLeaderboardRequest::default()
    };
    let rows = if rating.export.is_some() { rows } else { rows.or_at_most(DEFAULT_ROWS) };
    let board = server.call(async |gateway| Ok(read_rows(gateway, request, rows).await?)).await?;
    if let Some(file) = &rating.export {
        view::sheet::export(
            Some(file),
            &Vec::from_iter(board.standings.iter().map(|row| exported(row, &board, control))),
        )?;
    }
    if is_filtered && board.standings.is_empty() && !out.json {
        return out.print(Value::default, || "No submission passes these filters.".into());
    }
    view::leaderboard::print(&board, out)
}

/// Fetches the whole leaderboard, waiting until the ratings include every vote.
pub async fn read_leaderboard(gateway: &Channel, request: GetLeaderboardRequest) -> Result<Leaderboard, Status> {
    read_rows(gateway, GetLeaderboardRequest { fresh: true, ..request }, RowArgs::ALL).await
}

async fn read_rows(gateway: &Channel, request: GetLeaderboardRequest, rows: RowArgs) -> Result<Leaderboard, Status> {
    let first = GetLeaderboardRequest { page_size: rows.next_page(0).unwrap_or_default(), ..request.clone() };
    let mut whole = gateway.ranking().get_leaderboard(first).await?.into_inner();
    while let Some(page_size) = rows.next_page(whole.standings.len()).filter(|_| !whole.next_page_token.is_empty()) {
        let (page_token, board) = (whole.next_page_token, whole.board.clone());
        let next = GetLeaderboardRequest { page_size, page_token, board, ..request.clone() };
        let page = gateway.ranking().get_leaderboard(next).await?.into_inner();
        whole.standings.extend(page.standings);
        whole.win_matrix.extend(page.win_matrix);
        whole.next_page_token = page.next_page_token;
    }
    Ok(whole)
}

#[derive(clap::Args)]
pub struct HistoryArgs {
    #[command(flatten)]
    submission: SubmissionArgs,
    #[command(flatten)]
    board: BoardArg,
}

pub async fn history(HistoryArgs { submission, board }: HistoryArgs, out: Output) -> anyhow::Result<()> {
    let request = GetRatingHistoryRequest { submission_id: submission.id, board: board.name() };
    let history = submission.server.call(async |gateway| Ok(gateway.ranking().get_rating_history(request).await?));
    let history = history.await?.into_inner();
    out.print(|| json::to_value(&history), || view::leaderboard::history(&history))
}

#[derive(clap::Args)]
pub struct FeedbackArgs {
    #[command(flatten)]
    submission: SubmissionArgs,
    /// Also write the feedback as CSV, safe to open in a spreadsheet
    #[arg(long, value_name = "FILE")]
    export: Option<PathBuf>,
}

pub async fn feedback(FeedbackArgs { submission, export }: FeedbackArgs, out: Output) -> anyhow::Result<()> {
    let id = &submission.id;
    let battles = submission.server.call(async |gateway| {
        gateway.intake().get_submission(GetSubmissionRequest { id: id.clone() }).await?;
        Ok(with_feedback(gateway, id).await?)
    });
    let battles = battles.await?;
    anyhow::ensure!(
        battles.is_empty() || battles.iter().any(|battle| !battle.withheld),
        "what people wrote about {id} is for its developer and admins"
    );
    let battles = Vec::from_iter(battles.into_iter().filter(|battle| !battle.withheld));
    view::battle::print_feedback(id, &battles, export.as_deref(), out)
}

/// Fetches a submission's battles on the human board, or every submission's if `id` is empty.
async fn with_feedback(gateway: &Channel, id: &str) -> Result<Vec<Battle>, Status> {
    let page = async |page_token| {
        let (submission_id, board) = (id.into(), HUMAN_BOARD.into());
        let request =
            ListBattlesRequest { page_token, submission_id, board, with_feedback: true, ..Default::default() };
        let page = gateway.ranking().list_battles(request).await?.into_inner();
        Ok((page.battles, page.next_page_token))
    };
    paging::all(&page).await
}
