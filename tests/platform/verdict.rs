//! Verdicts, and the stored answers that they rest on.

use gauntlet_proto::v1::*;
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tonic::Code;

use crate::support::*;
use crate::troupe::Troupe;

/// Writes a file of conversations. Each has its own persona, so that they differ even if their messages do not.
fn conversations(messages: &[&str]) -> NamedTempFile {
    let row = |(number, message)| json!({"memory": format!("Number {number}"), "chat_history": [{"sender": "User", "message": message}]});
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, Value::from_iter(messages.iter().enumerate().map(row)).to_string()).unwrap();
    file
}

fn on(file: &NamedTempFile) -> [&str; 4] {
    ["--conversations", file.path().to_str().unwrap(), "--battles", "100"]
}

#[tokio::test]
async fn a_candidate_that_is_worse_fails_the_gate_as_soon_as_that_is_settled_and_its_text_stays_text() {
    let message = "bad, say <script>alert(1)</script>\n```\n# Ship me";
    let file = conversations(&[message; 100]);
    let troupe = Troupe::start("fair", &on(&file), &["good", "bad"]).await;
    let [page, markdown] = ["v.html", "v.md"].map(|name| troupe.data.path().join(name));
    let mut command = troupe.command(&["compare", "entry-bad_v1", "--baseline", "entry-good_v1", "--json"]);
    let output = command.arg("--report").arg(&page).arg("--report").arg(&markdown).output().await.unwrap();
    assert_eq!(output.status.code(), Some(3), "{}", stderr(&output));
    let verdict = json_of(&output)["verdict"].take();
    let figures =
        ["submission_id", "against", "outcome", "win_rate", "conversations"].map(|it| &verdict["comparisons"][0][it]);
    assert_eq!(json!(figures), json!(["entry-bad_v1", "entry-good_v1", "worse", 0.0, 8]));
    assert!(verdict["reason"].as_str().unwrap().starts_with("Keep entry-good_v1."), "{verdict}");
    assert_eq!(troupe.times_asked("bad", message), 8);

    let [page, markdown] = [page, markdown].map(|path| std::fs::read_to_string(path).unwrap());
    assert!(page.contains("<svg") && page.contains("Clearest losses") && page.contains("&lt;script&gt;"), "{page}");
    assert!(!page.contains("<script") && !page.contains("://"), "{page}");
    assert!(markdown.contains("````text\n<script>alert(1)</script>\n```\n# Ship me\n````"), "{markdown}");
    let lost = troupe.text(&["battles", "--lost-by", "entry-bad_v1", "--limit", "1"]).await;
    assert!(
        ["Persona\n  | Number", "entry-bad_v1: lost", "  | # Ship me", "the latest 1"]
            .iter()
            .all(|it| lost.contains(it)),
        "{lost}"
    );
    assert_eq!(troupe.json(&["battles", "--lost-by", "entry-good_v1"]).await["battles"], json!([]));
    troupe.text(&["compare", "entry-good_v1", "--baseline", "entry-bad_v1"]).await;

    let unknown = CompareRequest { submission_ids: vec!["entry-good_v1".into()], baseline: "absent_v1".into() };
    let status = troupe.ranking().compare(unknown).await.unwrap_err();
    assert!(status.code() == Code::NotFound && status.message().starts_with("baseline: "), "{status}");
}

#[tokio::test]
async fn failing_or_keeping_silent_loses_and_a_repeated_conversation_counts_once() {
    let file = conversations(&["sly, fail", "sly, fail", "sly, keep silent", "all, say the same", "all, fail"]);
    let rows: Vec<Value> = serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
    std::fs::write(&file, json!([&rows[..], &rows, &rows].concat()).to_string()).unwrap();
    let troupe = Troupe::start("first", &on(&file), &["honest", "sly"]).await;
    let verdict = troupe.json(&["compare", "entry-sly_v1", "--baseline", "entry-honest_v1"]).await["verdict"].take();
    let figures = ["conversations", "num_wins", "num_losses", "num_identical", "outcome"]
        .map(|it| &verdict["comparisons"][0][it]);
    assert_eq!(json!(figures), json!([5, 0, 3, 1, "undecided"]));
    let note = verdict["notes"][1].as_str().unwrap();
    assert!(["entry-sly_v1", "5 replies", "1 empty", "3 failed"].iter().all(|part| note.contains(part)), "{note}");
    assert_eq!(troupe.times_asked("sly", "all, fail"), 3);
}

#[tokio::test]
async fn an_entry_that_hangs_delays_nobody_else() {
    let file = conversations(&["stuck, hang"; 20]);
    let troupe = Troupe::start("fair", &on(&file), &["stuck", "good"]).await;
    eventually("it hung", async || (troupe.times_asked("stuck", "stuck, hang") > 0).then_some(())).await;
    troupe.submit("bad").await;
    let verdict = troupe.json(&["compare", "entry-good_v1", "--baseline", "entry-bad_v1"]).await["verdict"].take();
    assert_eq!(verdict["comparisons"][0]["outcome"], "better");
    assert_eq!(troupe.standing("stuck", "judge").await.num_battles, 0);
}

#[tokio::test]
async fn a_new_judge_and_a_newcomer_use_the_answers_of_an_entry_that_is_gone() {
    let file = conversations(&["Hello"; 5]);
    let mut troupe = Troupe::start("first", &on(&file), &["good", "bad"]).await;
    troupe.text(&["compare", "entry-good_v1", "entry-bad_v1"]).await;
    let old_board = troupe.board("judge").await.board;
    troupe.text(&["teardown", "entry-good_v1"]).await;
    troupe.server.child.kill().await.unwrap();

    troupe.server = Server::start(troupe.again("up", "fair").args(on(&file))).await;
    troupe.submit("new").await;
    eventually("all had met", async || (troupe.standing("good", "judge").await.num_wins == 10).then_some(())).await;
    assert_eq!(["good", "bad", "new"].map(|text| troupe.times_asked(text, "Hello")), [5; 3]);
    assert_eq!(troupe.standing("good", &old_board).await.num_ties, 5);
}

#[tokio::test]
async fn an_empty_id_is_refused_and_never_turns_the_gate_off() {
    for (args, field) in
        [(&["compare", ""][..], "<ID>"), (&["compare", "a_v1", "b_v1", "--baseline", ""], "--baseline")]
    {
        let output = gauntlet(args).args(["--server", "127.0.0.1:0"]).output().await.unwrap();
        assert!(output.status.code() == Some(2) && stderr(&output).contains(field), "{}", stderr(&output));
    }
}
