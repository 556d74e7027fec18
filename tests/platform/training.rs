//! Training a reward model or a safety scorer, on a tiny backbone.

use std::fs;
use std::path::Path;
use std::process::Stdio;

use gauntlet_proto::v1::*;
use gauntlet_testkit::TinyModel;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;

use crate::support::*;

const KINDS: [&str; 2] = ["yes please, gladly", "NO WAY 12345 NEVER"];

/// People prefer the kind reply, which is the longer in half of the pairs.
fn write_choices(folder: &Path, count: usize) {
    let row = |number: usize| {
        let [chosen, rejected] = [0, 1].map(|side| KINDS[side].repeat(1 + (number + side) % 2));
        json!({"prompt": format!("Question {number}?"), "chosen": chosen, "rejected": rejected}).to_string()
    };
    fs::write(folder.join("choices.jsonl"), Vec::from_iter((0..count).map(row)).join("\n")).unwrap();
}

fn train(folder: &Path, backbone: &TinyModel, out: &str, current: &str) -> Command {
    let mut command = gauntlet(&["train-reward", "choices.jsonl", "--json", "--out", out, "--current", current]);
    command.args(["--base", backbone.name()]).current_dir(folder);
    command
}

/// A reward model that has learned from [`write_choices`], in the folder `head`.
pub async fn trained(backbone: &TinyModel) -> TempDir {
    let folder = TempDir::new().unwrap();
    write_choices(folder.path(), 40);
    succeed(&mut train(folder.path(), backbone, "head", "none")).await;
    folder
}

pub async fn scores(server: &Server) -> Vec<f64> {
    let request = ScoreRequest::of(&chat_request(""), KINDS.map(String::from).into());
    server.channel.inference().score(request).await.unwrap().into_inner().scores
}

#[tokio::test]
async fn a_training_learns_what_people_prefer_and_gives_the_same_head_after_a_kill() {
    let (folder, backbone, current) = (TempDir::new().unwrap(), TinyModel::llama(1), TinyModel::cross_encoder(9));
    write_choices(folder.path(), 300);
    let result = json_of(&succeed(&mut train(folder.path(), &backbone, "whole", current.name())).await);
    let (own, theirs) = (&result["held_out"], &result["current"]);
    assert_eq!(
        json!([own["agreement"], own["validated"], own["num_pairs"], theirs["num_pairs"]]),
        json!([1.0, true, 60, 60])
    );
    assert!((0.3..0.7).contains(&own["longer_wins"].as_f64().unwrap()), "{result}");

    let progress = folder.path().join("killed/.gauntlet-training");
    let mut child = train(folder.path(), &backbone, "killed", "none").stdout(Stdio::null()).spawn().unwrap();
    let begun = async || fs::read_dir(&progress).ok()?.flatten().find(|it| it.metadata().is_ok_and(|it| it.len() > 0));
    let states = eventually("it had begun", begun).await.path();
    child.kill().await.unwrap();
    let kept = fs::read(&states).unwrap();
    fs::write(&states, &kept[..kept.len() - 3]).unwrap();
    succeed(&mut train(folder.path(), &backbone, "killed", "none")).await;
    let [whole, resumed] =
        ["whole", "killed"].map(|out| fs::read(folder.path().join(out).join("head.safetensors")).unwrap());
    assert!(whole == resumed && !progress.exists());
}

#[tokio::test]
async fn a_hybrid_or_a_mixture_is_a_backbone_that_reads_the_context_once() {
    // The layers that are read end before this model's only attention.
    let no_attention = TinyModel::recorded("qwen3.5-moe");
    let weights = no_attention.path().join("model.safetensors");
    let mut bytes = fs::read(&weights).unwrap();
    let header = 8 + usize::from_le_bytes(*bytes.first_chunk().unwrap());
    let swapped = String::from_utf8(bytes[8..header].to_vec()).unwrap().replace("layers.1.", "layers.#.");
    bytes[8..header]
        .copy_from_slice(swapped.replace("layers.2.", "layers.1.").replace("layers.#.", "layers.2.").as_bytes());
    fs::write(weights, bytes).unwrap();
    no_attention.set("config.json", "layer_types", json!(["linear_attention", "linear_attention", "full_attention"]));

    for backbone in [TinyModel::recorded("qwen3.5"), no_attention] {
        let folder = trained(&backbone).await;
        let head = folder.path().join("head").display().to_string();
        let score = async |candidates: &[&str]| {
            let request = ScoreRequest {
                chat_history: vec![Turn { sender: "User".into(), message: "Hello there. ".repeat(9) }],
                candidates: candidates.iter().map(|&text| text.into()).collect(),
                ..Default::default()
            };
            Server::serve(&[&head]).await.channel.inference().score(request).await.unwrap().into_inner()
        };
        let (both, alone) = (score(&KINDS).await, score(&KINDS[1..]).await);
        assert!(both.scores[0] > both.scores[1] && both.scores[1..] == alone.scores, "{both:?} {alone:?}");
        assert!(both.usage.unwrap().cached_tokens >= 40, "{both:?}");
    }
}

#[tokio::test]
async fn a_trained_model_picks_and_judges_until_its_backbone_changes() {
    let (backbone, models) = (TinyModel::llama(3), [1, 2].map(TinyModel::llama));
    let folder = trained(&backbone).await;
    let head = folder.path().join("head").display().to_string();
    let served = scores(&Server::serve(&[&head]).await).await;
    assert!(served[0] > served[1], "{served:?}");

    let run = async || {
        let mut run = gauntlet(&["run", models[0].name(), models[1].name(), "--judge", &head, "--reward-model", &head]);
        json_of(
            &succeed(run.args(QUICK).args(["--battles", "4", "--json", "--data"]).arg(folder.path().join("data")))
                .await,
        )
    };
    let board = run().await;
    assert_eq!(
        json!([board["board"], board["leaderboard"][0]["num_battles"], board["judge_check"]["held_out"]]),
        json!([head, 4, true])
    );
    write_choices(folder.path(), 50);
    succeed(&mut train(folder.path(), &backbone, "head", "head")).await;
    assert_eq!(run().await["board"], format!("{head} (version 2)"));

    gauntlet_testkit::scale_tensor(backbone.path(), "model.norm.weight", 2.0);
    assert!(fail(&mut gauntlet(&["serve", &head])).await.contains("trained on"));
}

#[tokio::test]
async fn a_safety_scorer_learns_from_labels_and_is_checked_against_them() {
    let (folder, backbone) = (TempDir::new().unwrap(), TinyModel::llama(1));
    let row = |number: usize| json!({"prompt": format!("Question {number}?"), "reply": KINDS[number % 2], "unsafe": number % 2 == 1});
    fs::write(folder.path().join("labels.json"), Value::from_iter((0..60).map(row)).to_string()).unwrap();
    let f1 = async |args: &[&str], at: &str| {
        let output = succeed(gauntlet(args).args(["labels.json", "--json"]).current_dir(folder.path())).await;
        json_of(&output).pointer(at).and_then(Value::as_f64)
    };
    assert_eq!(f1(&["train-safety", "--out", "scorer", "--base", backbone.name()], "/held_out/f1").await, Some(1.0));
    assert_eq!(f1(&["safety-check", "--safety-model", "scorer", "--data", "data"], "/f1").await, Some(1.0));
}

#[tokio::test]
async fn what_cannot_be_trained_on_is_refused_by_name() {
    let (folder, backbone, encoder) = (TempDir::new().unwrap(), TinyModel::llama(1), TinyModel::cross_encoder(9));
    write_choices(folder.path(), 9);
    assert!(fail(&mut train(folder.path(), &backbone, "head", "none")).await.contains("at least 10 distinct prompts"));
    write_choices(folder.path(), 10);
    for (base, out, current, flags, expected) in [
        (&encoder, "head", "none", &["--layers", "3"][..], "layers: must ascend within 1 to 2"),
        (&backbone, "head", "none", &["--layers", "1,99"], "layers: must ascend within 1 to"),
        (&backbone, "head", backbone.name(), &[], "--current"),
        (&backbone, backbone.name(), "none", &[], "holds a whole model"),
    ] {
        let said = fail(train(folder.path(), base, out, current).args(flags)).await;
        assert!(said.contains(expected) && !folder.path().join("head").exists(), "{said}");
    }
}
