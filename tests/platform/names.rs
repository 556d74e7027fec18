//! Stable names, and what they keep alive.

use gauntlet_proto::v1::*;
use gauntlet_testkit::TinyModel;
use reqwest::Method;
use serde_json::{Value, json};
use tonic::Code;

use crate::support::*;
use crate::troupe::Troupe;

#[tokio::test]
async fn a_name_serves_its_champion_on_every_route_and_keeps_what_it_needs() {
    let (platform, model) = (Platform::start(&[]).await, TinyModel::llama(1));
    for _ in 0..3 {
        succeed(platform.submit_command(model.name()).args(["--name", "a", "--watch"])).await;
    }
    let run = async |command: &str| succeed(&mut platform.command(&Vec::from_iter(command.split(' ')))).await;
    let refusal = async |command: &str| fail(&mut platform.command(&Vec::from_iter(command.split(' ')))).await;
    let chat = async || platform.server.channel.inference().chat(chat_request("chat")).await;
    assert_eq!(chat().await.unwrap_err().code(), Code::NotFound);

    for (command, champion) in [
        ("promote a_v1 --as Chat", "a_v1"),
        ("promote a_v2 --as chat", "a_v2"),
        ("promote a_v3 --as chat", "a_v3"),
        ("promote a_v3 --as chat", "a_v3"),
        ("rollback chat --from a_v3", "a_v2"),
    ] {
        run(command).await;
        assert_eq!(chat().await.unwrap().metadata().get("gauntlet-submission").unwrap(), champion);
        let reply = platform.server.complete(json!({"model": "CHAT", "prompt": "Hi", "max_tokens": 1})).await;
        assert_eq!(reply["model"], champion);
    }
    let listed: Value = platform.server.request(Method::GET, "/v1/models").send().await.unwrap().json().await.unwrap();
    assert_eq!([&listed["data"][3]["id"], &listed["data"][3]["root"]], ["chat", "a_v2"]);
    assert_eq!(json_of(&run("names chat --json").await)["history"].as_array().unwrap().len(), 4);

    assert!(refusal("rollback chat --from a_v3").await.contains("points to a_v2"));
    for stop in ["teardown a_v2", "deactivate a_v2", "teardown a_v1"] {
        assert!(refusal(stop).await.contains("the name chat"));
    }
    run("teardown a_v3").await;
    assert!(refusal("promote a_v3 --as chat").await.contains("torn down"));
    run("rollback chat").await;
    assert!(refusal("rollback chat").await.contains("before a_v1"));

    run("names chat --delete").await;
    assert_eq!(platform.server.post_completion(&json!({"model": "chat", "prompt": "Hi"})).await.status(), 404);
    run("teardown a_v1").await;
}

#[tokio::test]
async fn the_policy_passes_over_a_loser_that_a_name_needs() {
    let troupe = Troupe::start("first", &[], &["bad", "good"]).await;
    let status = async || troupe.standing("bad", "").await.status();
    for id in ["entry-bad_v1", "entry-good_v1"] {
        troupe.text(&["promote", id, "--as", "chat"]).await;
    }
    for _ in 0..20 {
        troupe.battle_and_vote().await.unwrap();
    }
    // The policy makes a pass every two seconds.
    tokio::time::sleep(std::time::Duration::from_secs(3)).await;
    assert_eq!(status().await, SubmissionStatus::Deployed);
    troupe.text(&["names", "chat", "--delete"]).await;
    eventually("it was retired", async || (status().await == SubmissionStatus::Inactive).then_some(())).await;
}
