//! Chat models as judges, and checking a judge against people.

use gauntlet_proto::v1::*;
use gauntlet_testkit::TinyModel;
use serde_json::json;

use crate::support::*;
use crate::troupe::Troupe;

#[tokio::test]
async fn a_judge_wins_nothing_for_a_side_unless_both_orders_agree() {
    let judges = [("first", [0, 6, 0]), ("fair", [6, 0, 0]), ("thinker", [6, 0, 0]), ("mute", [0, 0, 6])];
    for (judge, wins_ties_and_left_out) in judges {
        let troupe = Troupe::start(judge, &["--battles", "6"], &["good", "bad"]).await;
        eventually("the judge was done", async || (troupe.board("judge").await.battles_remaining == 0).then_some(()))
            .await;
        let good = troupe.standing("good", "judge").await;
        assert_eq!([good.num_wins, good.num_ties, good.num_left_out], wins_ties_and_left_out, "{judge}");
        assert_eq!(troupe.standing("good", "human").await.num_battles, 0);
    }
}

#[tokio::test]
async fn a_judge_is_unvalidated_until_it_beats_length_and_chance() {
    let mut troupe = Troupe::start("fair", &[], &["good"]).await;
    assert!(troupe.text(&["leaderboard"]).await.contains("unvalidated: `gauntlet judge-check` has not"));
    // People prefer the good reply 3 to 1, and it is the longer in half of the pairs.
    let pair = |number: usize| {
        let other = ["no", "a long and poor one"][number % 2];
        ["model_a", "model_a", "model_a", "model_b", "tie"]
            .map(|winner| format!("Why {number}?,good,{other},{winner}\n"))
            .concat()
    };
    let file = troupe.data.path().join("votes.csv");
    std::fs::write(&file, format!("prompt,response_a,response_b,winner\n{}", String::from_iter((0..40).map(pair))))
        .unwrap();
    let file = file.to_str().unwrap();

    assert!(troupe.text(&["judge-check", file, "--limit", "10"]).await.contains("It is unvalidated"));
    let check = troupe.json(&["judge-check", file]).await;
    let figures =
        ["num_pairs", "num_votes", "agreement", "longer_wins", "chance", "validated"].map(|name| check[name].clone());
    assert_eq!(json!(figures), json!([40, 160, 0.75, 0.5, 0.5, true]));
    assert!(troupe.text(&["leaderboard"]).await.contains(", validated: it agrees with 75.0%"));

    troupe.server.child.kill().await.unwrap();
    let check = json_of(&succeed(troupe.again("judge-check", "first").args([file, "--json"])).await);
    assert_eq!(json!([check["agreement"], check["num_ties"], check["validated"]]), json!([0.5, 40, false]));
    troupe.server = Server::start(&mut troupe.again("up", "first")).await;
    assert!(troupe.text(&["leaderboard"]).await.contains("unvalidated: it agrees with 50.0%"));
    let empty = troupe.ranking().check_judge(futures::stream::iter([CheckJudgeRequest::default()])).await.unwrap();
    assert!(empty.into_inner().message().await.unwrap_err().message().starts_with("conversation.chat_history: "));
}

#[tokio::test]
async fn the_board_warns_where_the_judge_is_a_contestants_reward_model() {
    let (platform, model) = (Platform::start(&[]).await, TinyModel::llama(1));
    platform.deploy(model.name()).await;
    let text = String::from_utf8(succeed(&mut platform.command(&["leaderboard"])).await.stdout).unwrap();
    assert!(text.lines().any(|line| ["Warning", "judge", "tiny-1_v1"].iter().all(|it| line.contains(it))), "{text}");
}
