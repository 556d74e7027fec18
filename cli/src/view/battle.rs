//! Battles that people decide, and what they wrote.

use std::path::Path;

use gauntlet_proto::v1::{Battle, BlindBattle, Outcome};
use serde_json::{Value, json};

use super::{Output, sheet};

/// Every line is marked, so that a text cannot pass for one of our own lines.
fn quoted(text: &str) -> String {
    text.split('\n').map(|line| format!("  | {}", line.trim_end())).collect::<Vec<_>>().join("\n")
}

pub fn blind(battle: &BlindBattle) -> String {
    format!("Left\n{}\nRight\n{}", quoted(&battle.left_reply), quoted(&battle.right_reply))
}

pub fn revealed(battle: &Battle) -> String {
    let [left, right] = battle.sides().map(|side| &side.submission_id);
    let left_out = match battle.left_out.as_str() {
        "" => String::new(),
        why => format!(" The vote is kept, but left out of the ratings: {why}."),
    };
    format!("Left was {left}, and right was {right}.{left_out}")
}

/// A battle as the submission `id` had it.
fn feedback_row(id: &str, battle: &Battle) -> Value {
    let [left, right] = battle.sides();
    let (own, opponent, win) =
        if left.submission_id == id { (left, right, Outcome::Left) } else { (right, left, Outcome::Right) };
    let result = match battle.outcome() {
        outcome if outcome == win => "won",
        Outcome::Left | Outcome::Right => "lost",
        Outcome::BothBad => "both_bad",
        _ => "tie",
    };
    json!({
        "time": battle.time.map(|time| time.to_string()),
        "result": result,
        "side": win.to_string(),
        "opponent": opponent.submission_id,
        "feedback": battle.feedback,
        "message": battle.last_turn.as_ref().map(|turn| &turn.message),
        "reply": own.reply,
        "opponent_reply": opponent.reply,
        "battle_id": battle.id,
    })
}

pub fn print_feedback(id: &str, battles: &[Battle], export: Option<&Path>, out: Output) -> anyhow::Result<()> {
    let rows: Vec<_> = battles.iter().map(|battle| feedback_row(id, battle)).collect();
    sheet::export(export, &rows)?;
    let entry = |row: &Value| {
        let [time, result, side, opponent, message, reply, feedback] =
            ["time", "result", "side", "opponent", "message", "reply", "feedback"]
                .map(|it| row[it].as_str().unwrap_or_default());
        let [message, reply, feedback] = [message, reply, feedback].map(quoted);
        format!(
            "{time:.19}  {result}, on the {side}, against {opponent}\nMessage\n{message}\nReply\n{reply}\nFeedback\n{feedback}"
        )
    };
    let text = || match rows.as_slice() {
        [] => format!("Nobody has written about {id} yet."),
        rows => rows.iter().map(entry).collect::<Vec<_>>().join("\n\n"),
    };
    out.print(|| json!({"feedback": rows}), text)
}
