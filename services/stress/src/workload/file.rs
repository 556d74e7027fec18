//! A workload from a file: JSON, JSON Lines or CSV.

use std::path::Path;

use gauntlet_chat::conversations::{self, DEFAULT_BOT_NAME, DEFAULT_USER_NAME};
use gauntlet_chat::rows::{Place, each_json_row, holds_json};
use gauntlet_chat::table::Table;
use gauntlet_chat::{Invalid, files};
use gauntlet_proto::Timestamp;
use gauntlet_proto::v1::workload_row::Input;
use gauntlet_proto::v1::{ChatRequest, Turn, WorkloadRow};
use serde_json::{Map, Value, json};

use crate::plan::check_row;

const PROMPT: [&str; 8] = ["prompt", "prompts", "question", "instruction", "input", "query", "text", "message"];
const MAX_TOKENS: [&str; 4] = ["max_tokens", "max_completion_tokens", "max_output_tokens", "output_tokens"];
const TIMESTAMP: [&str; 4] = ["timestamp", "timestamp_seconds", "time", "created_at"];
/// As seconds this would be the year 5138, and as milliseconds it is 1973.
const FIRST_MILLISECOND_TIMESTAMP: f64 = 1e11;

#[derive(Clone, Copy, Default)]
pub struct Options {
    pub skip_bad_rows: bool,
    /// Otherwise timestamps are not read.
    pub replay: bool,
}

#[derive(Debug, Default)]
pub struct Rows {
    pub rows: Vec<WorkloadRow>,
    pub warning: Option<String>,
}

pub fn read(path: &Path, options: Options) -> Result<Rows, Invalid> {
    let text = files::read_text(path)?;
    parse(&text, holds_json(path, &text), options).map_err(|problem| Invalid(format!("{}: {problem}", path.display())))
}

fn parse(text: &str, is_json: bool, options: Options) -> Result<Rows, String> {
    let (mut rows, mut skipped, mut first_problem) = (Vec::new(), 0, None);
    let take = |place: Place, value: Result<Value, String>| {
        match value.and_then(|value| row(value, options.replay)).map_err(|problem| format!("{place}: {problem}")) {
            Ok(row) => rows.push(row),
            Err(problem) if options.skip_bad_rows => (skipped, _) = (skipped + 1, first_problem.get_or_insert(problem)),
            Err(problem) => return Err(problem),
        }
        Ok(())
    };
    if is_json {
        each_json_row(text, take)?;
    } else if !text.trim().is_empty() {
        each_table_row(text, take)?;
    }
    if rows.is_empty() {
        return Err(first_problem.unwrap_or_else(|| "it holds no request".into()));
    }
    Ok(Rows { rows, warning: first_problem.map(|first| format!("bad rows skipped: {skipped}, the first at {first}")) })
}

/// Gives `take` each row as an object.
fn each_table_row(
    text: &str,
    mut take: impl FnMut(Place, Result<Value, String>) -> Result<(), String>,
) -> Result<(), String> {
    let names_prompts = |name: &str| PROMPT.iter().any(|known| files::is_same_name(name.trim(), known));
    let table = Table::find(text, |header| header.iter().any(names_prompts))
        .ok_or("no header names a column prompt, and it is not JSON: put a line with `prompt` above the prompts")?;
    let header = table.header.clone();
    let is_given = |&(name, cell): &(&str, &str)| !cell.trim().is_empty() || names_prompts(name);
    table.each(|place, record| {
        let cells = record.map(|record| header.iter().zip(record).filter(is_given));
        take(
            place,
            cells.map(|cells| cells.map(|(name, cell)| (name.trim(), cell.trim().replace("\r\n", "\n"))).collect()),
        )
    })
}

/// The first of `names` that the object has, however it is cased or spaced.
fn field<'a>(fields: &'a Map<String, Value>, names: &[&str]) -> Option<&'a Value> {
    let named = |name: &&str| fields.iter().find(|(key, value)| files::is_same_name(key, name) && !value.is_null());
    names.iter().find_map(named).map(|(_, value)| value)
}

fn row(mut value: Value, replay: bool) -> Result<WorkloadRow, String> {
    if let Value::String(prompt) = value {
        value = json!({"prompt": prompt});
    }
    let outer = value.as_object().ok_or("expected an object, such as {\"messages\": [...]}")?;
    // OpenAI's batch files wrap each request.
    let fields = field(outer, &["body"]).and_then(Value::as_object).unwrap_or(outer);
    let input = if field(fields, &["chat_history"]).is_some() {
        Input::Chat(conversations::from_row(Value::Object(fields.clone()), &mut Default::default())?)
    } else if let Some(messages) = field(fields, &["messages", "conversations", "conversation"]) {
        Input::Chat(chat(messages, field(fields, &["system"]).and_then(Value::as_str))?)
    } else if let Some(questions) = field(fields, &["questions"]) {
        let (state, by_head) = (field(fields, &["state"]), field(fields, &["use_reward_model"]));
        Input::Decide(files::from_value(json!({"state": state, "questions": questions, "use_reward_model": by_head}))?)
    } else if let Some(prompt) = field(fields, &PROMPT) {
        let text = |name| field(fields, &[name]).and_then(Value::as_str).filter(|text| !text.trim().is_empty());
        let mut prompt = prompt.as_str().ok_or("prompt: expected a text")?.to_owned();
        // Alpaca's and Dolly's rows keep apart what an instruction is about.
        if let Some(subject) = text("input").or(text("context")).filter(|_| text("instruction") == Some(&prompt)) {
            prompt = format!("{prompt}\n\n{subject}");
        }
        match text("system").filter(|_| !prompt.trim().is_empty()) {
            Some(system) => Input::Chat(chat(&json!([{"role": "user", "content": prompt}]), Some(system))?),
            None => Input::Prompt(prompt),
        }
    } else {
        return Err("needs chat_history, messages, conversations, prompt, or state and questions".into());
    };
    let mut row = WorkloadRow {
        input: Some(input),
        max_tokens: field(fields, &MAX_TOKENS).map(max_tokens).transpose()?,
        timestamp_seconds: replay.then(|| timestamp(outer)).transpose()?,
    };
    check_row(&mut row).map_err(|error| error.0)?;
    Ok(row)
}

/// OpenAI's `role` and `content`, or ShareGPT's `from` and `value`.
fn chat(messages: &Value, system: Option<&str>) -> Result<ChatRequest, String> {
    let (mut memory, mut chat_history) = (Vec::from_iter(system.map(str::to_owned)), Vec::new());
    for (index, message) in messages.as_array().ok_or("expected a list of messages")?.iter().enumerate() {
        let problem = |problem: &str| format!("message {}: {problem}", index + 1);
        let part = |names| field(message.as_object()?, names);
        let role = part(&["role", "from"]).and_then(Value::as_str).ok_or_else(|| problem("needs a role or a from"))?;
        let message = part(&["content", "value"])
            .and_then(text_of)
            .ok_or_else(|| problem("its content must be text, and only text"))?;
        match role.trim().to_lowercase().as_str() {
            "system" | "developer" => memory.push(message),
            "user" | "human" => chat_history.push(Turn { sender: DEFAULT_USER_NAME.into(), message }),
            "assistant" | "gpt" | "chatgpt" | "bing" | "bard" | "bot" | "model" => {
                chat_history.push(Turn { sender: DEFAULT_BOT_NAME.into(), message })
            }
            _ => return Err(problem(&format!("the role \"{role:.40}\" is not system, user or assistant"))),
        }
    }
    Ok(ChatRequest { memory: memory.join("\n\n"), chat_history, ..ChatRequest::default() })
}

fn text_of(content: &Value) -> Option<String> {
    match content {
        Value::Array(parts) => {
            Some(parts.iter().map(|part| part["text"].as_str()).collect::<Option<Vec<_>>>()?.join("\n"))
        }
        other => other.as_str().map(str::to_owned),
    }
}

fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())
}

fn max_tokens(value: &Value) -> Result<u32, String> {
    // With three decimals it could be a thousand times as many.
    let is_grouped =
        value.as_str().and_then(|text| text.trim().rsplit_once('.')).is_some_and(|(_, end)| end.len() == 3);
    let whole = number(value).filter(|count| count.fract() == 0.0 && *count >= 0.0 && !is_grouped);
    whole
        .map(|count| count as u32)
        .ok_or_else(|| format!("max_tokens: expected plain digits, not {:.40}", value.to_string()))
}

fn timestamp(fields: &Map<String, Value>) -> Result<f64, String> {
    if let Some(value) = field(fields, &["timestamp_ms"]) {
        return number(value).map(|millis| millis / 1000.0).ok_or_else(|| "timestamp_ms: expected a number".into());
    }
    let value = field(fields, &TIMESTAMP).ok_or("timestamp: a replay needs one in every row")?;
    let counted = number(value).map(|count| if count >= FIRST_MILLISECOND_TIMESTAMP { count / 1000.0 } else { count });
    let dated =
        || value.as_str()?.trim().parse::<Timestamp>().ok().map(|it| it.seconds as f64 + f64::from(it.nanos) / 1e9);
    counted.or_else(dated).ok_or_else(|| {
        format!("timestamp: expected seconds such as 12.5, or 2026-01-31T09:30:00Z, not {:.40}", value.to_string())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows(text: &str) -> Result<Vec<WorkloadRow>, String> {
        parse(text, holds_json(Path::new("rows"), text), Options::default()).map(|read| read.rows)
    }

    #[test]
    fn every_format_of_a_conversation_gives_the_same_row() {
        let ours = rows(r#"{"memory": "Be kind.", "chat_history": [{"sender": "User", "message": "Hi"}]}"#).unwrap();
        for text in [
            r#"{"messages": [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Hi"}]}"#,
            r#"{"body": {"system": "Be kind.", "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]}}"#,
            r#"[{"id": 1, "Conversations": [{"from": "system", "value": "Be kind."}, {"from": "Human", "value": "Hi"},
                {"from": "gpt", "value": "Hello"}]}]"#,
        ] {
            assert_eq!(rows(text).unwrap(), ours, "{text}");
        }
    }

    #[test]
    fn a_table_as_people_save_it_reads_like_a_clean_one() {
        let clean = rows("{\"prompt\": \"Yes, or no?\", \"max_tokens\": 8}\n{\"prompt\": \"Why; how?\"}").unwrap();
        for text in [
            "prompt,max_tokens\n\"Yes, or no?\",8\nWhy; how?,\n",
            "sep=;\r\nMy prompts;;\r\n\r\nId; Prompt ;Max Tokens\r\n1;Yes, or no?;8.0\r\n;;\r\n2;\"Why; how?\";",
            "max_tokens\tPROMPT\n8\tYes, or no?\n\n\tWhy; how?\n",
        ] {
            assert_eq!(rows(text).unwrap(), clean, "{text}");
        }
        assert_eq!(rows("Prompt\nYes, or no?\n").unwrap()[0].input, clean[0].input);
    }

    #[test]
    fn an_instruction_keeps_its_input_and_its_system_message() {
        let whole =
            rows(r#"{"system": "Be kind.", "messages": [{"role": "user", "content": "Translate\n\nBonjour"}]}"#);
        assert_eq!(rows("instruction,input,output,system\nTranslate,Bonjour,Hello,Be kind.").unwrap(), whole.unwrap());
    }

    #[test]
    fn timestamps_are_seconds_milliseconds_or_dates() {
        let text =
            "prompt,time\na,1769851800.5\nb,1769851800500\nc,2026-01-31T09:30:00.5Z\nd,2026-01-31 10:30:00.5+01:00";
        let replay = Options { replay: true, ..Options::default() };
        assert!(parse(text, false, replay).unwrap().rows.iter().all(|row| row.timestamp_seconds == Some(1769851800.5)));
        let error = parse("prompt,time\na,01/02/2026", false, replay).unwrap_err();
        assert!(error.starts_with("line 2: timestamp: expected"), "{error}");
    }

    #[test]
    fn a_bad_row_is_named_by_its_line() {
        for (text, expected) in [
            ("{\"prompt\": \"a\"}\n\n{\"promt\": \"b\"}", "line 3: needs chat_history, messages"),
            ("{\"prompt\": \"a\"}\n{\"prompt\": oops}", "line 2: not valid JSON"),
            (
                "[\n{\"prompt\": \"a\"},\n{\"messages\": [{\"role\": \"tool\", \"content\": \"\"}]}]",
                "line 3, item 2: message 1: the role",
            ),
            ("{\"conversations\": []}", "line 1: the conversation has no turn of the user's"),
            ("{\"state\": \"a\", \"questions\": [{\"yesno\": {}}]}", "line 1: questions[0].yesno: unknown field"),
            ("id,prompt\r\n1,\"a\r\nb\"\r\n\r\n2,yes, or no", "line 5: it has more fields than the header"),
            ("prompt\na\n\"b\nc\n", "line 3: a quote is never closed"),
            ("prompt,max_tokens\na,1.000", "line 2: max_tokens: expected plain digits"),
            ("id,prompt\n1,\n", "line 2: prompt: it is empty"),
            ("Hello there\nHow are you?", "no header names a column prompt"),
            (" \n", "it holds no request"),
        ] {
            let error = rows(text).unwrap_err();
            assert!(error.starts_with(expected), "{error}");
        }
    }

    #[test]
    fn bad_rows_can_be_skipped_and_are_counted() {
        let options = Options { skip_bad_rows: true, ..Options::default() };
        let read = parse("{\"prompt\": \"a\"}\n{}\n{\"prompt\n{\"prompt\": \"b\"}", true, options).unwrap();
        assert_eq!(read.rows.len(), 2);
        assert!(read.warning.unwrap().starts_with("bad rows skipped: 2, the first at line 2"));
    }
}
