//! Ratings from a file.

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

async fn rate(votes: &str, flags: &[&str]) -> (Value, String, String) {
    let folder = TempDir::new().unwrap();
    let (file, export) = (folder.path().join("votes.csv"), folder.path().join("out.csv"));
    std::fs::write(&file, format!("left,right,winner\n{votes}")).unwrap();
    let text = succeed(gauntlet(&["rate"]).arg(&file).args(flags).arg("--export").arg(&export)).await.stdout;
    let report = json_of(&succeed(gauntlet(&["rate", "--json"]).arg(&file).args(flags)).await);
    (report, String::from_utf8(text).unwrap(), std::fs::read_to_string(export).unwrap())
}

fn score(left: &str, right: &str, wins: usize, losses: usize) -> String {
    format!("{left},{right},left\n").repeat(wins) + &format!("{right},{left},left\n").repeat(losses)
}

#[tokio::test]
async fn an_unbeaten_model_is_finite_wide_and_provisional() {
    let (report, text, _) = rate(&score("A", "B", 3, 0), &[]).await;
    let first = &report["ratings"][0];
    assert_eq!((&first["model"], &first["provisional"], &first["rank"]), (&json!("A"), &json!(true), &json!(1)));
    assert!(first["upper"].as_f64().unwrap() - first["lower"].as_f64().unwrap() > 500.0);
    assert!(text.contains("~ is provisional"), "{text}");
}

#[tokio::test]
async fn models_that_no_vote_connects_are_marked_and_move_nothing() {
    let gap = |report: &Value| {
        report["ratings"][0]["rating"].as_f64().unwrap() - report["ratings"][1]["rating"].as_f64().unwrap()
    };
    let (alone, ..) = rate(&score("A", "B", 7, 3), &[]).await;
    let (both, text, _) = rate(&(score("A", "B", 7, 3) + &score("C", "D", 9, 1)), &["--anchor", "B", "--matrix"]).await;
    assert!((gap(&alone) - gap(&both)).abs() < 1e-6 && both["ratings"][1]["rating"] == 1000.0);
    assert_eq!(
        (&alone["comparable"], &both["comparable"], &both["ratings"][2]["group"]),
        (&json!(true), &json!(false), &json!(2))
    );
    assert_eq!(both["win_matrix"][0], json!({"model": "A", "opponent": "B", "num_battles": 10, "win_rate": 0.7}));
    assert!(text.contains("not comparable") && text.contains("Win rate"), "{text}");
}

#[tokio::test]
async fn a_models_name_stays_text_in_a_terminal_and_a_spreadsheet() {
    let (report, text, export) = rate(&score("=1+1", "@x\u{1b}[2J", 2, 1), &[]).await;
    assert_eq!(report["ratings"][0]["model"], "=1+1");
    assert!(!text.contains('\u{1b}') && export.contains("\n\"'=1+1\",1") && export.contains("\n\"'@x"), "{export}");
}
