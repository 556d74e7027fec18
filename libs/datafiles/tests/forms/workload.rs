use gauntlet_proto::v1::WorkloadRow;
use gauntlet_proto::v1::workload_row::Input;
use serde_json::json;

use super::*;
use gauntlet_datafiles::Read;
use gauntlet_datafiles::workload::{Options, each};

fn read(text: &str, options: Options) -> Result<Read<Vec<WorkloadRow>>, Invalid> {
    let mut content = Vec::new();
    let warnings = each(file(text).path(), options, |row| {
        content.push(row);
        Ok(())
    })?;
    Ok(Read { content, warnings })
}

fn sent(row: &WorkloadRow) -> String {
    match row.input.as_ref().unwrap() {
        Input::Prompt(prompt) => prompt.clone(),
        Input::Chat(chat) => said(chat),
        Input::Decide(decide) => format!("{} {}", decide.state, decide.questions[0].text),
    }
}

#[test]
fn each_form_gives_its_request_and_no_answer() {
    let messages = json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]);
    for (row, expected) in [
        (json!({"prompt": "Hi", "max_tokens": 8}), "Hi"),
        (json!({"prompt": "Hi", "turns": 3, "Max Tokens": 8.0}), "Hi"),
        (json!({"prompt": "Hi", "system": "Be kind.", "output_tokens": 8}), "[Be kind.] User: Hi"),
        (json!({"messages": messages, "max_completion_tokens": 8}), "User: Hi"),
        (json!({"prompt": messages, "max_tokens": 8}), "User: Hi"),
        (json!({"state": "Rain.", "questions": [{"text": "Wet?", "yes_no": {}}], "max_tokens": 8}), "Rain. Wet?"),
        (
            json!({"state": "Rain.", "questions": {"a": {"type": "noul", "instructions": "Wet?"}}, "max_tokens": 8}),
            "Rain. Wet?",
        ),
    ] {
        for text in in_every_container(&row) {
            let rows = read(&text, Options::default()).unwrap().content;
            assert_eq!((sent(&rows[0]).as_str(), rows[0].max_tokens), (expected, Some(8)), "{text}");
        }
    }
    let batch = json!({"custom_id": "1", "body": {"messages": messages, "max_tokens": 8, "tools": [{}]}});
    let Read { content, warnings } = read(&batch.to_string(), Options::default()).unwrap();
    assert_eq!((sent(&content[0]).as_str(), content[0].max_tokens), ("User: Hi", Some(8)));
    assert_warned(&warnings, &["line 1: .. tools"]);
}

#[test]
fn mt_benchs_turns_are_played_from_the_first() {
    let play = |turns| read(r#"{"turns": ["a", "b", "c"]}"#, Options { turns, ..Options::default() }).unwrap();
    assert_eq!(sent(&play(None).content[0]), "User: a");
    assert_eq!(sent(&play(Some(2)).content[0]), "User: a | Bot:  | User: b");
    assert_eq!([2, 3].map(|turns| play(Some(turns)).warnings.len()), [1, 0]);
}

#[test]
fn json_in_a_prompts_text_stays_text_with_a_warning() {
    for (text, expected) in [(r#"{"prompt": "[\"a\"]"}"#, "[\"a\"]"), ("prompt\n{\"foo\": 1}", "{\"foo\": 1}")] {
        let Read { content, warnings } = read(text, Options::default()).unwrap();
        assert_eq!((sent(&content[0]).as_str(), warnings.len()), (expected, 1));
    }
}

#[test]
fn timestamps_are_seconds_milliseconds_or_dates() {
    let text = "prompt,time\na,1769851800.5\nb,1769851800500\nc,2026-01-31T09:30:00.5Z\nd,2026-01-31 10:30:00.5+01:00";
    let replay = Options { replay: true, ..Options::default() };
    assert!(read(text, replay).unwrap().content.iter().map(|row| row.timestamp_seconds).eq([Some(1769851800.5); 4]));
    assert_refused(read("prompt,time\na,01/02/2026", replay), "line 2: time: expected seconds");
}

#[test]
fn a_bad_field_is_named() {
    for (text, expected) in [
        (r#"{"state": "a", "questions": [{"yesno": {}}]}"#, "line 1: questions[0].yesno: unknown field"),
        ("prompt,max_tokens\na,1.000", "line 2: max_tokens: .. digits .. \"1.000\""),
        ("id,prompt\n1,\n", "line 2: prompt: it is empty"),
    ] {
        assert_refused(read(text, Options::default()), expected);
    }
}
