//! Shows battles, and voters' feedback on them.

use std::path::Path;

use gauntlet_proto::v1::{Battle, BattleSide, BlindBattle, Candidate, FinishReason, Outcome, Turn};
use serde_json::{Value, json};

use super::{Output, sheet, units};

/// Prefixes every line, so that a model's or a user's text cannot be mistaken for our own output.
fn quoted(text: &str) -> String {
    text.split('\n').map(|line| format!("  | {}", line.trim_end())).collect::<Vec<_>>().join("\n")
}

pub fn blind(battle: &BlindBattle) -> String {
    format!("Left\n{}\nRight\n{}", quoted(&battle.left_reply), quoted(&battle.right_reply))
}

pub fn revealed(battle: &Battle) -> String {
    let [left, right] = battle.sides().map(|side| &side.submission_id);
    let note = if battle.left_out.is_empty() {
        String::new()
    } else {
        format!(" The vote is not rated: {}.", battle.left_out)
    };
    format!("Left was {left}, and right was {right}.{note}")
}

/// Returns the persona, the prompt and each turn. Old battles, stored without a conversation, have only the last turn.
pub fn conversation(battle: &Battle) -> Vec<Turn> {
    let Some(chat) = &battle.chat else { return Vec::from_iter(battle.last_turn.clone()) };
    let setting =
        [("Persona", &chat.memory), ("Prompt", &chat.prompt)].into_iter().filter(|(_, text)| !text.is_empty());
    let setting = setting.map(|(title, text)| Turn { sender: title.into(), message: text.clone() });
    setting.chain(chat.chat_history.iter().cloned()).collect()
}

/// Names the side's submission, with its result and score.
pub fn heading(battle: &Battle, side: &BattleSide) -> String {
    let win = if side.submission_id == battle.sides()[0].submission_id { Outcome::Left } else { Outcome::Right };
    let result = match battle.outcome() {
        outcome if outcome == win => "won".into(),
        Outcome::Left | Outcome::Right => "lost".into(),
        outcome => outcome.to_string(),
    };
    let score = side.score.map(|score| format!(", score {score:.2}")).unwrap_or_default();
    let remark = match side.finish_reason() {
        _ if !side.error.is_empty() => ", failed",
        _ if side.reply.is_empty() && battle.has_text() => ", empty",
        FinishReason::Length => ", cut off at the token limit",
        _ => "",
    };
    format!("{}: {result}{score}{remark}", side.submission_id)
}

pub fn whole(battle: &Battle) -> String {
    let voter = match battle.voter.as_ref().map(|voter| (voter.key_name.as_str(), voter.user.as_str())) {
        _ if !battle.judge.is_empty() => battle.judge.clone(),
        None | Some(("", "")) => "a person".into(),
        Some((key, "")) => format!("key {key:?}"),
        Some(("", user)) => format!("user {user:?}"),
        Some((key, user)) => format!("user {user:?} of key {key:?}"),
    };
    let mut lines = vec![format!("Battle {:.12} at {}, before {voter}", battle.id, units::time(battle.time))];
    let one_line = |name: &str| Vec::from_iter(name.split_whitespace()).join(" ");
    lines.extend(
        conversation(battle).iter().map(|turn| format!("{}\n{}", one_line(&turn.sender), quoted(&turn.message))),
    );
    for side in battle.sides() {
        let text = if side.error.is_empty() { &side.reply } else { &side.error };
        lines.push(heading(battle, side));
        lines.extend(battle.has_text().then(|| quoted(text)));
        let candidate = |(it, number): (&Candidate, u32)| {
            let score = it.reward.map(|score| format!(", score {score:.2}")).unwrap_or_default();
            format!("  Candidate {number}{score}\n  {}", quoted(&it.text).replace('\n', "\n  "))
        };
        lines.extend(side.candidates.iter().zip(1..).filter(|_| side.candidates.len() > 1).map(candidate));
    }
    lines.extend(battle.erased.then(|| "Its text has been erased.".into()));
    lines.extend(battle.withheld.then(|| "Its text is for its sides' developers and admins.".into()));
    lines.extend((!battle.left_out.is_empty()).then(|| format!("It is not rated: {}.", battle.left_out)));
    lines.extend((!battle.feedback.is_empty()).then(|| format!("Feedback\n{}", quoted(&battle.feedback))));
    lines.join("\n")
}

/// Describes a battle from the point of view of the submission `id`.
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
