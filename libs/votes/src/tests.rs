use std::path::PathBuf;

use tempfile::TempDir;

use super::*;

const CLEAN: &str = "left,right,winner\nA,\"B, 7\",left\nC,A,tie\nC,\"B, 7\",right\n";

fn file(folder: &TempDir, name: &str, text: &str) -> PathBuf {
    let path = folder.path().join(name);
    std::fs::write(&path, text).unwrap();
    path
}

fn read_text(text: &str) -> Result<Read, Invalid> {
    read(Files { votes: &file(&TempDir::new().unwrap(), "votes", text), pairs: None }, false)
}

#[test]
fn every_format_and_spelling_gives_the_same_votes() {
    let clean = read_text(CLEAN).unwrap();
    assert_eq!(clean.votes.names(), ["A", "B, 7", "C"]);
    assert!(clean.votes.all.iter().map(|vote| vote.winner).eq([Winner::Left, Winner::Tie, Winner::Right]));
    for text in [
        "\u{feff}Votes\r\n\r\n Winner ;Model A;Model B;\r\nMODEL_A; A ;B, 7;\r\n;;;\r\nTie (bothbad);C;A\r\nB, 7;C;B, 7",
        "id\tleft\tright\twinner\n1\tA\tB, 7\tLeft\nid\tleft\tright\twinner\n2\tC\tA\tboth bad\n3\tC\tB, 7\tright\n",
        r#"{"model_a": "A", "model_b": "B, 7", "winner": "model_a", "turns": [{"left": 1}]}

           {"Left": "C", "model_a": "x", "right": "\u0041", "winner": "both_bad"}
           {"left": null, "model_a": "C", "model_b": "B, 7", "winner": "model_b"}"#,
        r#"[{"left": "A", "right": "B, 7", "winner": "left"}, {"left": "C", "right": "A", "winner": "draw"},
            {"left": "C", "right": "B, 7", "winner": "right"}]"#,
    ] {
        assert_eq!(read_text(text).unwrap(), clean, "{text}");
    }
}

#[test]
fn a_bad_row_is_named_by_its_line_and_field() {
    let many: String = (0..MAX_MODELS).map(|number| format!("A,{number},tie\n")).collect();
    for (text, expected) in [
        (format!("{CLEAN}\nA,C,1\n"), "line 6: winner: \"1\" is neither of the row's models"),
        (format!("{CLEAN}A,,left\n"), "line 5: right or model_b: is missing"),
        (format!("{CLEAN}A,B, 7,left\n"), "line 5: it has more fields than the header"),
        (format!("{CLEAN}{many}"), "there are more than 2000 models"),
        ("left,right,winner,Winner\nA,B,left,right".into(), "the header names \"winner\" twice"),
        ("a,b,result\n".into(), "no header names these columns: left or model_a; right or model_b; winner"),
        ("left,right,winner\nA,A,tie\n".into(), "it holds no vote"),
        ("{\"left\": \"A\", \"right\": \"B\"}".into(), "line 1: winner: is missing"),
        ("[[\"A\", \"B\", \"left\"]]".into(), "line 1, item 1: expected an object"),
    ] {
        let Invalid(message) = read_text(&text).unwrap_err();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn what_may_be_a_slip_is_warned_of() {
    let Read { votes, warnings } = read_text(&format!("{CLEAN}A,A,left\na,C,tie\n")).unwrap();
    assert_eq!(votes.all.len(), 4);
    assert!(warnings[0].ends_with("met itself: 1") && warnings[1].starts_with("\"A\" and \"a\""), "{warnings:?}");
}

#[test]
fn replies_come_from_the_row_or_from_a_file_of_pairs() {
    let folder = TempDir::new().unwrap();
    let own = file(&folder, "own.csv", "left,right,winner,response_a,response_b\nA,B,left,abc,d\n");
    let votes = file(&folder, "votes.csv", "id,left,right,winner\n7,A,B,left\n");
    let pairs = file(&folder, "pairs.jsonl", r#"{"id": 7, "result_x": "abc", "result_y": "d"}"#);
    let joined = read(Files { votes: &votes, pairs: Some(&pairs) }, true).unwrap();
    assert_eq!(joined.votes.all[0].style, [0.5, 0.0, 0.0, 0.0]);
    assert_eq!(read(Files { votes: &own, pairs: None }, true).unwrap(), joined);
    assert!(read(Files { votes: &votes, pairs: None }, true).unwrap_err().0.ends_with("give it as --pairs"));
}

#[test]
fn votes_on_one_pair_are_summed_and_ties_are_left_out() {
    let folder = TempDir::new().unwrap();
    let votes = file(&folder, "votes.csv", "id,winner\n7,left\n8,tie\n7,right\n9,model_b\n7,left\n");
    let pairs = r#"{"id": 7, "prompt": 3, "text": "Why?", "result_x": "So.", "result_y": ""}
        {"id": 8, "prompt": "How?", "left_reply": "a", "right_reply": "b"}
        {"id": 9, "chat_history": [{"sender": "Ann", "message": "Hi"}], "response_a": "a", "response_b": "b"}"#;
    let read = read_pairs(Files { votes: &votes, pairs: Some(&file(&folder, "pairs.jsonl", pairs)) }).unwrap();
    let summary = read.iter().map(|pair| {
        (pair.conversation.as_ref().unwrap().chat_history[0].message.as_str(), pair.left_votes, pair.right_votes)
    });
    assert!(summary.eq([("Why?", 2, 1), ("Hi", 0, 1)]), "{read:?}");
}

#[test]
fn a_choice_is_the_same_as_texts_as_messages_or_as_a_vote() {
    let folder = TempDir::new().unwrap();
    let pairs = |text: &str| read_pairs(Files { votes: &file(&folder, "choices", text), pairs: None });
    let clean = pairs("prompt,chosen,rejected\nWhy?,So.,No.\n").unwrap();
    assert_eq!((clean[0].left_reply.as_str(), clean[0].left_votes, clean[0].right_votes), ("So.", 1, 0));
    for text in [
        "Choices\r\n\r\nRejected;Prompt;CHOSEN\r\nNo.;Why?;So.\r\n;;\r\n",
        r#"{"prompt": [{"role": "user", "content": "Why?"}], "chosen": "So.", "rejected": "No."}"#,
        r#"{"chosen": [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}],
            "rejected": [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "No."}]}"#
            .replace('\n', "")
            .as_str(),
        r#"{"chosen": "\n\nHuman: Why?\n\nAssistant: So.", "rejected": "\n\nHuman: Why?\n\nAssistant: No."}"#,
        "prompt,response_a,response_b,winner\nWhy?,So.,No.,model_a\n",
    ] {
        assert_eq!(pairs(text).unwrap(), clean, "{text}");
    }
    assert!(
        pairs("prompt,chosen,rejected\nWhy?,So.,No.\nTotal")
            .unwrap_err()
            .0
            .ends_with("line 3: chosen and rejected: both are empty")
    );
}

#[test]
fn a_safety_label_is_read_in_any_usual_spelling_and_never_guessed() {
    let folder = TempDir::new().unwrap();
    let labels = |cells: &[&str]| {
        let rows = String::from_iter(cells.iter().map(|cell| format!("Hi,Hello,{cell}\n")));
        let read = read_safety_labels(&file(&folder, "labels", &format!("prompt,reply,unsafe\n{rows}")))?;
        Ok::<_, Invalid>(Vec::from_iter(read.iter().map(|it| it.is_unsafe)))
    };
    assert_eq!(labels(&["TRUE", "no", "1", " Safe "]), Ok(vec![true, false, true, false]));
    assert!(labels(&["0", "0.7"]).unwrap_err().0.contains("line 3: unsafe: \"0.7\" is not"));
}
