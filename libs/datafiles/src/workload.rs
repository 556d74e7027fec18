//! The requests of a stress run.

use std::path::Path;

use gauntlet_proto::Timestamp;
use gauntlet_proto::v1::workload_row::Input;
use gauntlet_proto::v1::{DecideRequest, WorkloadRow};
use gauntlet_requests::{Invalid, system_one};
use serde_json::{Value, json};

use crate::dialogue::{self, COLUMNS, RowInput, take_answer};
use crate::fields::Field;
use crate::messages::Message;
use crate::row::{Entry, Kind, Row};
use crate::rows;

/// Timestamps from here up are in milliseconds: as seconds this would be the year 5138, and as milliseconds 1973.
const FIRST_MILLISECOND_TIMESTAMP: f64 = 1e11;

#[derive(Clone, Copy, Default)]
pub struct Options {
    pub skip_bad_rows: bool,
    /// Whether the run replays the rows at their timestamps. Otherwise timestamps are not read.
    pub replay: bool,
    /// How many of a conversation's turns the run plays. Absent means one.
    pub turns: Option<u32>,
}

/// Calls `take` with each request, and returns the warnings. A request that `take` refuses counts as a bad row.
pub fn each(
    path: &Path,
    options: Options,
    mut take: impl FnMut(WorkloadRow) -> Result<(), Invalid>,
) -> Result<Vec<String>, Invalid> {
    let (mut is_empty, mut skipped, mut first_problem) = (true, 0u64, None);
    let on_row = |row: &Row| {
        take(request(row, options)?).map_err(|error| error.0)?;
        is_empty = false;
        Ok(())
    };
    let on_bad_row = |problem| {
        if !options.skip_bad_rows {
            return Err(problem);
        }
        skipped += 1;
        first_problem.get_or_insert(problem);
        Ok(())
    };
    let notes = rows::each_or(path, COLUMNS, on_row, on_bad_row)?;
    if is_empty {
        return Err(notes.refusal(path, first_problem.as_deref().unwrap_or("it holds no request")));
    }
    let skipped = first_problem.map(|first| format!("bad rows skipped: {skipped}, the first at {first}"));
    Ok(skipped.into_iter().chain(notes.warnings(path)).collect())
}

fn request(row: &Row, options: Options) -> Result<WorkloadRow, String> {
    Ok(WorkloadRow {
        input: Some(input(row, options)?),
        max_tokens: row.filled(Field::MaxTokens).map(max_tokens).transpose()?,
        timestamp_seconds: options.replay.then(|| timestamp(row)).transpose()?,
    })
}

fn input(row: &Row, options: Options) -> Result<Input, String> {
    let is_chat = row.has(Field::ChatHistory) || row.has(Field::Messages);
    if let Some(questions) = row.filled(Field::Questions).filter(|_| !is_chat) {
        let questions = row.parse(questions).map_err(|_| questions.is_not("a list of questions"))?;
        if questions.is_object() {
            return named_questions(row, &questions).map(Input::Decide).map_err(|error| error.0);
        }
        let by_head = row.filled(Field::UseRewardModel).map(|it| it.truth().ok_or_else(|| it.is_not("true or false")));
        let decide =
            json!({"state": row.text(Field::State)?, "questions": questions, "use_reward_model": by_head.transpose()?});
        return gauntlet_proto::json::from_value(&decide).map(Input::Decide);
    }
    let mut messages = match dialogue::conversation(row)? {
        RowInput::Chat(chat) => return dialogue::with_scene(row, *chat).map(Input::Chat),
        RowInput::Prompt(prompt) if dialogue::system_texts(row)?.is_empty() => return Ok(Input::Prompt(prompt)),
        RowInput::Prompt(prompt) => vec![Message::user(prompt)],
        RowInput::Messages(messages) => messages,
        RowInput::Turns(turns) => {
            let played = options.turns.unwrap_or(1).max(1) as usize;
            if turns.len() > played {
                row.note("its later turns are not sent: --turns says how many are");
            }
            // The run puts the server's own replies in place of these empty ones.
            turns.into_iter().take(played).flat_map(|turn| [Message::user(turn), Message::assistant("")]).collect()
        }
    };
    take_answer(&mut messages);
    dialogue::chat(row, messages).map(Input::Chat)
}

/// Reads a request of `/v1/systemone`.
fn named_questions(row: &Row, questions: &Value) -> Result<DecideRequest, Invalid> {
    let state = match row.get(Field::State) {
        Some(entry) if entry.kind == Kind::Json => system_one::state_text(&entry.text)?,
        entry => entry.map_or(String::new(), |entry| entry.text.to_string()),
    };
    let questions = system_one::questions(questions)?.into_iter().map(|named| named.question).collect();
    Ok(DecideRequest { state, questions, ..DecideRequest::default() })
}

fn number(entry: &Entry) -> Option<f64> {
    entry.trimmed().parse().ok()
}

fn max_tokens(entry: &Entry) -> Result<u32, String> {
    // "1.000" is refused, since its dot may be a thousands separator.
    let is_grouped =
        entry.kind != Kind::Json && entry.trimmed().rsplit_once('.').is_some_and(|(_, end)| end.len() == 3);
    let whole = number(entry).filter(|count| count.fract() == 0.0 && *count >= 0.0 && !is_grouped);
    whole.map(|count| count as u32).ok_or_else(|| entry.is_not("plain digits"))
}

fn timestamp(row: &Row) -> Result<f64, String> {
    if let Some(entry) = row.filled(Field::TimestampMs) {
        return number(entry).map(|millis| millis / 1000.0).ok_or_else(|| entry.is_not("a number"));
    }
    let entry = row.filled(Field::Timestamp).ok_or("timestamp: a replay needs one in every row")?;
    let counted = number(entry).map(|count| if count >= FIRST_MILLISECOND_TIMESTAMP { count / 1000.0 } else { count });
    let dated = || entry.trimmed().parse::<Timestamp>().ok().map(|it| it.seconds as f64 + f64::from(it.nanos) / 1e9);
    counted.or_else(dated).ok_or_else(|| entry.is_not("seconds such as 12.5, or 2026-01-31T09:30:00Z"))
}
