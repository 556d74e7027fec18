//! `gauntlet run`, from models to a verdict.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Stdio;

use gauntlet_proto::v1::*;
use gauntlet_spine::client;
use gauntlet_testkit::TinyModel;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use crate::support::*;

fn run(models: &[&TinyModel], reward: &TinyModel, data: &Path) -> Command {
    let mut command = gauntlet(&["run", "--reward-model", reward.name()]);
    command.env("GAUNTLET_JUDGE", reward.name()).env("GAUNTLET_BATTLES", "8");
    command.args(QUICK).arg("--data").arg(data).args(models.iter().map(|model| model.name()));
    command
}

fn column(board: &Value, field: &str) -> Vec<Value> {
    board["leaderboard"].as_array().unwrap().iter().map(|row| row[field].clone()).collect()
}

#[tokio::test]
async fn ranks_the_good_models_names_the_bad_one_and_repeats_nothing() {
    let (models, reward, data) =
        ([1, 2, 3].map(TinyModel::llama), TinyModel::cross_encoder(9), TempDir::new().unwrap());
    models[2].write("model.safetensors", [1, 2, 3]);
    let output = run(&models.each_ref(), &reward, data.path()).arg("--json").output().await.unwrap();
    let board = json_of(&output);
    assert!(!output.status.success());
    assert!(
        stderr(&output).contains("tiny-3_v1 failed at validate: model.safetensors is truncated"),
        "{}",
        stderr(&output)
    );
    assert_eq!(column(&board, "status"), ["deployed", "deployed", "failed"]);
    assert_eq!(column(&board, "num_battles"), [8, 8, 0]);
    assert_eq!(board["judge"], reward.name());
    let ratings = column(&board, "rating");
    assert!(
        (ratings[0].as_f64().unwrap() + ratings[1].as_f64().unwrap() - 2000.0).abs() < 1e-6 && ratings[2].is_null()
    );
    assert_eq!(replicas_of(data.path()), 0);

    let again = succeed(run(&[&models[0], &models[1]], &reward, data.path()).arg("--json")).await;
    assert_eq!(json_of(&again)["leaderboard"].as_array().unwrap()[..], board["leaderboard"].as_array().unwrap()[..2]);
    let text = String::from_utf8(succeed(&mut run(&[&models[0]], &reward, data.path())).await.stdout).unwrap();
    for expected in
        ["Rating (95%)", "Win ratio", "Latency", "over budget, peak", "kB", &format!("Judge: {}", reward.name())]
    {
        assert!(text.contains(expected), "{text}");
    }

    let server = Platform::up(data.path(), &reward, &[]).await;
    let battles =
        server.channel.ranking().list_battles(ListBattlesRequest::default()).await.unwrap().into_inner().battles;
    assert_eq!(battles.iter().map(|battle| battle.conversation).collect::<BTreeSet<_>>().len(), 8);
    for battle in battles {
        let [left, right] = [&battle.left, &battle.right].map(|side| side.as_ref().unwrap().score());
        assert_eq!(battle.outcome() == Outcome::Left, left > right);
    }
}

#[tokio::test]
async fn after_ctrl_c_or_a_kill_no_replica_is_left_and_the_same_command_carries_on() {
    for name in ["INT", "KILL"] {
        let (models, reward, data) =
            ([1, 2].map(TinyModel::llama), TinyModel::cross_encoder(9), TempDir::new().unwrap());
        let command = || {
            let mut command = run(&models.each_ref(), &reward, data.path());
            command.args(["--battles", "8", "--json"]);
            command
        };
        let mut first = command().stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let mut progress = BufReader::new(first.stderr.take().unwrap()).lines();
        while !progress.next_line().await.unwrap().unwrap().contains("  deploy ") {}
        assert!(replicas_of(data.path()) > 0);
        let stopped_at = gauntlet_proto::Timestamp::from(std::time::SystemTime::now());
        signal(first.id().unwrap(), name).await;
        assert!(!first.wait().await.unwrap().success());
        eventually("the replicas ended", async || (replicas_of(data.path()) == 0).then_some(())).await;

        let board = json_of(&succeed(&mut command()).await);
        assert_eq!(column(&board, "num_battles"), [8, 8]);
        let server = Platform::up(data.path(), &reward, &[]).await;
        let submissions = client::submissions(&server.channel.intake(), &[]).await.unwrap();
        assert_eq!(submissions.len(), 2);
        let stages = || submissions.iter().flat_map(|submission| &submission.timeline);
        assert!(stages().all(|stage| stage.state() == StageState::Succeeded && stage.faults == 0), "{submissions:#?}");
        let before =
            |time: gauntlet_proto::Timestamp| (time.seconds, time.nanos) < (stopped_at.seconds, stopped_at.nanos);
        assert!(stages().filter(|stage| stage.attempts == 1 && before(stage.end_time.unwrap())).count() >= 4);
    }
}

#[tokio::test]
async fn battles_on_the_users_conversations_with_settings_from_a_file() {
    let (models, reward, data) = ([1, 2].map(TinyModel::llama), TinyModel::cross_encoder(9), TempDir::new().unwrap());
    let rows = ["one?", "two?", "three?"]
        .map(|message| json!({"chat_history": [{"sender": "User", "message": message}]}).to_string());
    let (conversations, file) = (data.path().join("chats.jsonl"), data.path().join("submission.toml"));
    std::fs::write(&conversations, rows.join("\r\n")).unwrap();
    std::fs::write(
        &file,
        "developer = 'team'\ninternal = true\n[generation_params]\ntop_k = 0\nbest_of = 7\n[formatter]\n",
    )
    .unwrap();
    let mut command = run(&models.each_ref(), &reward, data.path());
    succeed(command.args(["--battles", "3", "--conversations"]).arg(conversations).arg("--file").arg(file)).await;

    let server =
        Server::start(gauntlet(&["up", "--battles", "0", "--data"]).arg(data.path()).stderr(Stdio::null())).await;
    let battles =
        server.channel.ranking().list_battles(ListBattlesRequest::default()).await.unwrap().into_inner().battles;
    assert_eq!(
        BTreeSet::from_iter(battles.into_iter().map(|battle| (battle.conversation, battle.last_turn.unwrap().message))),
        BTreeSet::from_iter((0..).zip(["one?", "two?", "three?"].map(String::from)))
    );
    let spec = client::submissions(&server.channel.intake(), &[]).await.unwrap().remove(0).spec.unwrap();
    let params = spec.generation_params.unwrap();
    assert_eq!(
        (spec.developer.as_str(), spec.internal, params.top_k, params.best_of),
        ("team", true, Some(0), Some(2))
    );
    assert_eq!(params.stopping_words.unwrap().words, ["\n"]);
}

#[tokio::test]
async fn a_bad_parameter_or_file_is_one_line() {
    let (model, reward, data) = (TinyModel::llama(1), TinyModel::cross_encoder(9), TempDir::new().unwrap());
    for (flags, expected) in [
        (["--temperature", "-1"], "temperature: must be from 0 to 100, not -1"),
        (["--bot-template", "{text}"], "formatter.bot_template: {text} is not one of its placeholders"),
        (["--top-k", "-2"], "top_k: must be from 0"),
        (["--conversations", "absent.jsonl"], "absent.jsonl: No such file"),
        (["--report", "verdict.pdf"], "--report: verdict.pdf must end in .md or .html"),
        (["--baseline", "./absent"], "--baseline: ./absent is no submission, and no model"),
        (["--judge", model.name()], "it is a chat model, not a reward model"),
    ] {
        let said = fail(run(&[&model], &reward, data.path()).args(flags)).await;
        assert!(said.contains(expected), "{said}");
    }
    model.write("tokenizer.json", "{}");
    assert!(
        fail(&mut run(&[&model], &reward, data.path()))
            .await
            .contains("tiny-1_v1 failed at validate: tokenizer.json: ")
    );
}

#[tokio::test]
async fn the_command_that_it_ends_with_shows_the_same_leaderboard() {
    let (models, reward) = ([1, 2].map(TinyModel::llama), TinyModel::cross_encoder(9));
    let data = TempDir::with_prefix("someone's data").unwrap();
    let output = succeed(run(&models.each_ref(), &reward, data.path()).args([
        "--battles",
        "4",
        "--json",
        "--judge",
        reward.name(),
    ]))
    .await;
    let said = stderr(&output);
    assert!(said.trim_end().ends_with("`, then open http://127.0.0.1:7070/console"), "{said}");
    let words = shlex::split(said.rsplit('`').nth(1).unwrap()).unwrap();
    assert_eq!(words[0], env!("CARGO_BIN_EXE_gauntlet"));
    let up = Server::start(gauntlet(&[]).args(&words[1..]).stderr(Stdio::null())).await;
    let board = json_of(&succeed(&mut gauntlet(&["leaderboard", "--json", "--server", &up.address])).await);
    assert_eq!(column(&board, "num_battles"), [4, 4]);
    assert_eq!(column(&board, "rating"), column(&json_of(&output), "rating"));
}

#[tokio::test]
async fn a_copy_of_the_baseline_is_equal_and_the_baseline_stays() {
    let (models, reward, data) = ([1, 1].map(TinyModel::llama), TinyModel::cross_encoder(9), TempDir::new().unwrap());
    let mut command = run(&[&models[0]], &reward, data.path());
    command.args([
        "--baseline",
        models[1].name(),
        "--name",
        "copy",
        "--battles",
        "200",
        "--equal-margin",
        "0.2",
        "--json",
    ]);
    let verdict = json_of(&succeed(&mut command).await)["verdict"].take();
    let comparison = &verdict["comparisons"][0];
    assert_eq!(
        json!([verdict["recommended"], comparison["submission_id"], comparison["outcome"]]),
        json!(["tiny-1_v1", "copy_v1", "equal"])
    );
    assert!(
        comparison["conversations"] == comparison["num_identical"] && comparison["conversations"].as_u64() <= Some(24),
        "{verdict}"
    );
    assert!(verdict["notes"].to_string().contains("gave identical replies to"), "{verdict}");
}
