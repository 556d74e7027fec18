use gauntlet_chat::DEFAULT_REWARD_MODEL;
use gauntlet_proto::json;
use gauntlet_proto::v1::{Leaderboard, Standing};
use serde_json::json;

use super::{Output, failure, or_dash, table, units};

pub fn print(board: &Leaderboard, out: Output) -> anyhow::Result<()> {
    let as_json = || {
        json!({
            "leaderboard": board.standings.iter().map(json::to_value).collect::<Vec<_>>(),
            "judge": board.judge,
            "battles_remaining": board.battles_remaining,
            "notes": notes(board),
        })
    };
    out.print(as_json, || text(board))
}

fn text(board: &Leaderboard) -> String {
    if board.standings.is_empty() {
        return "There are no live submissions. Add one with `gauntlet submit MODEL`.".into();
    }
    let titles = [
        ">Rank",
        "Submission",
        "Status",
        ">Rating (95%)",
        ">Battles",
        ">Win ratio",
        ">Latency",
        "Throughput",
        ">Size",
        "Quantization",
    ];
    let row = |row: &Standing| {
        [
            or_dash(row.rank, |rank| rank.to_string()),
            row.submission_id.clone(),
            row.status().to_string(),
            or_dash(units::rating(row), String::from),
            row.num_battles.to_string(),
            or_dash(row.win_ratio, |ratio| format!("{:.0}%", ratio * 100.0)),
            or_dash(row.latency_seconds, units::seconds),
            or_dash(row.latency_profile.as_ref(), units::throughput),
            or_dash(row.size_bytes, units::bytes),
            super::quantization::summary(&row.quantization, row.quantization_report.as_ref()),
        ]
    };
    format!("{}\n\n{}", table(titles, board.standings.iter().map(row)), notes(board).join("\n"))
}

fn notes(board: &Leaderboard) -> Vec<String> {
    let caveat = if board.judge == DEFAULT_REWARD_MODEL { ", which scores relevance, not preference" } else { "" };
    let mut notes = vec![format!("Judge: {}{caveat}.", board.judge)];
    for pair in board.standings.windows(2).filter(|pair| pair[0].indistinguishable_from_next) {
        notes.push(format!(
            "{} and {} cannot be told apart: their intervals overlap.",
            pair[0].submission_id, pair[1].submission_id
        ));
    }
    for row in &board.standings {
        notes.extend(row.failure.as_ref().map(|cause| failure(&row.submission_id, cause)));
        if row.num_failures > 0 {
            notes.push(format!(
                "{} gave no reply in {} battles, which do not count.",
                row.submission_id, row.num_failures
            ));
        }
    }
    if !board.blocked_by.is_empty() {
        notes.push(format!("Battles are held up: {}", board.blocked_by));
    } else if board.battles_remaining > 0 {
        notes.push(format!("{} battles are still to come.", board.battles_remaining));
    } else if board.standings.iter().all(|row| row.num_battles == 0) {
        notes.push("There are no ratings without battles, which need two live submissions.".into());
    }
    notes
}
