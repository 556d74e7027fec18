//! What the platform learns from its own votes: the judge's agreement, the combined board, and reward models.

use futures::{StreamExt, stream};
use gauntlet_proto::v1::*;
use gauntlet_testkit::TinyModel;
use serde_json::json;

use crate::support::*;
use crate::troupe::Troupe;

#[tokio::test]
async fn a_judge_that_agrees_with_the_votes_narrows_the_combined_board_and_does_not_move_it() {
    let troupe = Troupe::start("fair", &["--judge-duty", "1", "--retire-by", "none"], &["a", "b"]).await;
    assert!(fail(&mut troupe.command(&["leaderboard", "--board", "combined"])).await.contains("30 voters"));
    // Each entry is good in every other battle. The first 60 get a vote, and a tenth of those are for the other side.
    let hold = async |number: usize| {
        let good = ["a", "b"][number % 2];
        let blind = troupe.battle(&format!("{good}, say good")).await.unwrap();
        let left_wins = (blind.left_reply == "good") != (number % 20 < 2);
        if number < 60 {
            troupe.vote(&blind, if left_wins { Outcome::Left } else { Outcome::Right }).await.unwrap();
        }
    };
    stream::iter(0..240).for_each_concurrent(4, hold).await;
    let margin = |board: &Leaderboard| board.standings[0].upper() - board.standings[0].rating();
    let alone = margin(&troupe.board("human").await);
    let caught_up = async || {
        troupe.board("judge").await.judge_check.filter(|check| check.num_voters == 60)?;
        Some(troupe.board("combined").await).filter(|board| margin(board) < 0.8 * alone)
    };
    let board = eventually("the judge had caught up", caught_up).await;
    assert!(
        (board.agreement_with_votes.as_ref().unwrap().agreement - 0.9).abs() < 1e-9
            && board.boards.contains(&"combined".into())
    );
    assert!((board.standings[0].rating() - 1000.0).abs() < 5.0 && board.standings[0].num_battles == 60, "{board:?}");
}

/// These users like bytes that make a character, of which the platform's judge knows nothing.
fn taste(reply: &str) -> usize {
    reply.chars().filter(|letter| *letter != char::REPLACEMENT_CHARACTER).count()
}

/// Has `count` users vote by their taste, and returns the winners.
async fn votes(platform: &Platform, name: &str, count: usize) -> Vec<String> {
    let vote = async |number: usize| {
        let (mut ranking, chat_history) = (
            platform.server.channel.ranking(),
            vec![Turn { sender: "User".into(), message: format!("Question {number}?") }],
        );
        let conversation = Some(ChatRequest { chat_history, ..ChatRequest::default() });
        let request = CreateBattleRequest { conversation, user: (number % 200).to_string(), name: name.into() };
        let blind = ranking.create_battle(request).await.unwrap().into_inner();
        let side = usize::from(taste(&blind.right_reply) > taste(&blind.left_reply));
        let vote = CastVoteRequest {
            battle_id: blind.id,
            outcome: [Outcome::Left, Outcome::Right][side].into(),
            ..Default::default()
        };
        ranking.cast_vote(vote).await.unwrap().into_inner().sides()[side].submission_id.clone()
    };
    stream::iter(0..count).map(&vote).buffered(8).collect().await
}

#[tokio::test]
async fn a_thousand_votes_train_a_reward_model_whose_picks_then_win() {
    let settings =
        [("GAUNTLET_RETIRE_BY", "none"), ("GAUNTLET_JUDGE_DUTY", "0"), ("GAUNTLET_SHOW_WORSE_ENTRIES", "true")];
    let (platform, model) = (Platform::start(&settings).await, TinyModel::wide_llama(1));
    let run = async |args: &[&str]| json_of(&succeed(platform.command(args).arg("--json")).await);
    let submit = async |name: &str, reward: &str, best_of: &str| {
        let flags = ["--max-input-tokens", "64", "--max-output-tokens", "4", "--latency-budget", "0.001", "--watch"];
        run(&[&["submit", model.name(), "--name", name, "--reward-model", reward, "--best-of", best_of], &flags[..]]
            .concat())
        .await
    };
    tokio::join!(submit("a", platform.reward.name(), "1"), submit("b", platform.reward.name(), "1"));
    let train = ["trainings", "start", "--watch", "--base", model.name()];
    assert!(stderr(&platform.command(&train).output().await.unwrap()).contains("too few votes"));

    votes(&platform, "", 1000).await;
    let training = run(&train).await;
    let [trained, current] =
        ["trained_check", "current_check"].map(|check| training[check]["agreement"].as_f64().unwrap());
    println!("{}", training["conclusion"]);
    assert!(training["status"] == "offered" && trained - current >= 0.1, "{training}");
    let name = training["reward_model"].as_str().unwrap();
    let again = run(&[&train[..], &["--current", name]].concat()).await;
    assert_eq!([&again["status"], &again["reward_model"]], ["rejected", ""]);

    run(&["collect", "--min-age", "0"]).await;
    submit("picked", name, "8").await;
    run(&["promote", "a_v1", "--as", "chat"]).await;
    run(&["challenge", "chat", "picked_v1"]).await;
    eventually("it served", async || {
        (run(&["names", "chat"]).await["challengers"][0]["waiting_for"] == json!("")).then_some(())
    })
    .await;
    let wins = votes(&platform, "chat", 80).await.iter().filter(|winner| *winner == "picked_v1").count();
    println!("it won {wins} of 80");
    assert!(wins >= 48, "{wins}");
    let unknown = platform.command(&["submit", model.name(), "--reward-model", "trained:0"]).output().await.unwrap();
    assert!(stderr(&unknown).contains("trained no such model"));
}
