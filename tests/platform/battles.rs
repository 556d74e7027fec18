//! Battles that people decide.

use std::collections::BTreeSet;
use std::process::Stdio;

use futures::future::join_all;
use futures::{StreamExt, stream};
use gauntlet_proto::paging;
use gauntlet_proto::v1::*;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tonic::Code;

use crate::support::*;
use crate::troupe::Troupe;

async fn ended_battles(troupe: &Troupe) -> Vec<Battle> {
    let page = async |page_token| {
        let request = ListBattlesRequest { board: "human".into(), page_token, ..Default::default() };
        let page = troupe.ranking().list_battles(request).await?.into_inner();
        Ok((page.battles, page.next_page_token))
    };
    paging::all(&page).await.unwrap()
}

#[tokio::test]
async fn sides_are_random_and_peoples_votes_make_a_board_of_their_own() {
    let troupe = Troupe::start("first", &["--battles", "4", "--retire-by", "none"], &["good", "bad"]).await;
    eventually("the judge was done", async || (troupe.standing("good", "").await.num_battles == 4).then_some(())).await;
    let mut good_on_left = 0;
    for votes in 0..40 {
        assert_eq!(troupe.board("").await.board == "human", votes >= 8, "{votes}");
        good_on_left += u32::from(troupe.battle_and_vote().await.unwrap().sides()[0].submission_id == "entry-good_v1");
    }
    assert!((3..=37).contains(&good_on_left), "{good_on_left}");
    let (human, judged) = (troupe.standing("good", "").await, troupe.standing("good", "judge").await);
    assert_eq!([human.num_battles, human.num_wins, judged.num_battles, judged.num_wins], [40, 40, 4, 0]);

    let board = troupe.json(&["leaderboard", "--anchor", "entry-bad_v1", "--matrix", "--group", "says:good"]).await;
    assert_eq!((&board["board"], board["leaderboard"].as_array().unwrap().len()), (&json!("human"), 1));
    assert!(board["leaderboard"][0]["lower"].as_f64().unwrap() > 1000.0);
    let meeting =
        json!({"submission_id": "entry-good_v1", "opponent_id": "entry-bad_v1", "num_battles": 40, "win_rate": 1.0});
    assert_eq!(board["win_matrix"], json!([meeting]));
    // The winner is always the longer, so length takes some of the credit.
    let controlled = troupe.json(&["leaderboard", "--control", "length", "--since", "2020-01-01"]).await;
    assert!(controlled["style_points"]["length"].as_f64().unwrap() > 0.0);
    assert!(controlled["leaderboard"][0]["rating"].as_f64().unwrap() < human.rating());
    let history = troupe.json(&["history", "entry-good_v1"]).await;
    assert_eq!(history["ratings"][0]["num_battles"], 2);
    let file = tempfile::NamedTempFile::with_suffix(".csv").unwrap();
    succeed(troupe.command(&["export-votes"]).arg(file.path())).await;
    let rated = json_of(&succeed(gauntlet(&["rate", "--json", "--control", "length"]).arg(file.path())).await);
    let [own, boards] = [&rated["ratings"], &controlled["leaderboard"]].map(|rows| rows[0]["rating"].as_f64().unwrap());
    assert!((own - boards).abs() < 1e-3, "{own} {boards}");
    assert!(fail(gauntlet(&["rate"]).arg(file.path()).arg("--export").arg(file.path())).await.contains("--export: "));
    assert!((history["ratings"][19]["rating"].as_f64().unwrap() - human.rating()).abs() < 1e-6);
    assert!(fail(&mut troupe.command(&["leaderboard", "--board", "humans"])).await.contains("human, judge"));
}

#[tokio::test]
async fn exported_votes_keep_their_whole_conversations_in_both_forms() {
    let troupe = Troupe::start("first", &[], &["good", "bad"]).await;
    let turns = [("Theo", "=1+1, \"é\"\n"), ("Mara", "Two"), ("Theo", "Why?")];
    let chat = ChatRequest {
        bot_name: "Mara".into(),
        user_name: "Theo".into(),
        memory: "Mara bakes.".into(),
        chat_history: turns.map(|(sender, message)| Turn { sender: sender.into(), message: message.into() }).into(),
        ..ChatRequest::default()
    };
    let mut preferred = Vec::new();
    for outcome in [Outcome::Left, Outcome::Right, Outcome::Tie] {
        let request = CreateBattleRequest { conversation: Some(chat.clone()), ..Default::default() };
        let blind = troupe.ranking().create_battle(request).await.unwrap().into_inner();
        troupe.vote(&blind, outcome).await.unwrap();
        preferred.push(if outcome == Outcome::Left { blind.left_reply } else { blind.right_reply });
    }

    let folder = tempfile::tempdir().unwrap();
    let [sheet, lines] = ["votes.csv", "dpo.jsonl"].map(|name| folder.path().join(name));
    succeed(troupe.command(&["export-votes"]).arg(&sheet)).await;
    succeed(troupe.command(&["export-votes", "--trl"]).arg(&lines)).await;
    let text = std::fs::read_to_string(&lines).unwrap();
    let rows = Vec::from_iter(text.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap()));
    assert_eq!(Vec::from_iter(rows.iter().map(|row| row["chosen"][0]["content"].as_str().unwrap())), preferred[..2]);
    let roles = rows[0]["prompt"].as_array().unwrap().iter().map(|message| message["role"].as_str().unwrap());
    assert!(roles.eq(["system", "user", "assistant", "user"]));
    for file in [sheet, lines] {
        let files = gauntlet_datafiles::votes::Files { votes: &file, pairs: None };
        let read = gauntlet_datafiles::pairs::read(files).unwrap().content.remove(0).conversation.unwrap();
        assert!(read.chat_history.iter().map(|turn| &turn.message).eq(turns.map(|turn| turn.1)), "{read:?}");
        assert_eq!(read.memory, chat.memory);
        succeed(gauntlet(&["rate", "--control", "length"]).arg(&file)).await;
    }
}

#[tokio::test]
async fn of_repeated_votes_one_counts_and_bad_requests_are_refused_by_name() {
    let troupe = Troupe::start("first", &[], &["good", "bad"]).await;
    let blind = troupe.battle("Hello").await.unwrap();
    assert!(ended_battles(&troupe).await.is_empty());
    let answers = join_all([(); 5].map(|()| troupe.vote(&blind, Outcome::BothBad))).await;
    assert!(answers.iter().all(|answer| answer.as_ref().unwrap() == answers[0].as_ref().unwrap()));
    assert_eq!(troupe.vote(&blind, Outcome::Left).await.unwrap_err().code(), Code::AlreadyExists);
    let contested = troupe.battle("Hello").await.unwrap();
    let answers = join_all([Outcome::Left, Outcome::Right, Outcome::Tie].map(|it| troupe.vote(&contested, it))).await;
    assert_eq!(answers.iter().flatten().count(), 1);
    assert_eq!((troupe.standing("good", "human").await.num_battles, ended_battles(&troupe).await.len()), (2, 2));

    let unknown = BlindBattle { id: "' OR 1=1 --".into(), ..blind.clone() };
    assert_eq!(troupe.vote(&unknown, Outcome::Tie).await.unwrap_err().code(), Code::NotFound);
    let wordy =
        CastVoteRequest { battle_id: blind.id.clone(), outcome: 1, feedback: "x".repeat(4097), ..Default::default() };
    let (mut ranking, seeded) = (troupe.ranking(), Some(chat_request("")));
    for (status, expected) in [
        (troupe.vote(&blind, Outcome::Void).await.unwrap_err(), "outcome: "),
        (ranking.cast_vote(wordy).await.unwrap_err(), "feedback: "),
        (ranking.create_battle(CreateBattleRequest::default()).await.unwrap_err(), "conversation.chat_history: "),
        (
            ranking
                .create_battle(CreateBattleRequest { conversation: seeded, ..Default::default() })
                .await
                .unwrap_err(),
            "conversation.seed: ",
        ),
    ] {
        assert!(status.code() == Code::InvalidArgument && status.message().starts_with(expected), "{status}");
    }
}

#[tokio::test]
async fn a_voter_sees_neither_a_models_name_nor_its_reasoning_and_the_vote_counts() {
    let troupe = Troupe::start("first", &[], &["good", "bad"]).await;
    let blind = troupe.battle("good, say <think>Who am I?</think> I am Entry Good.").await.unwrap();
    assert_eq!(BTreeSet::from([blind.left_reply.as_str(), &blind.right_reply]), ["I am [name].", "bad"].into());
    troupe.vote(&blind, if blind.left_reply == "bad" { Outcome::Left } else { Outcome::Right }).await.unwrap();
    let standing = troupe.standing("good", "human").await;
    assert_eq!([standing.num_battles, standing.num_wins, standing.num_left_out], [1, 0, 0]);
    let shown = troupe.json(&["battles", "--lost-by", "entry-good_v1"]).await["battles"].take();
    assert!(shown[0]["chat"]["chat_history"][0]["message"].as_str().unwrap().starts_with("good, say"), "{shown}");
}

#[tokio::test]
async fn a_side_that_fails_or_is_late_loses_unnamed_and_is_paused_in_the_end() {
    let troupe = Troupe::start("first", &["--reply-deadline", "3"], &["good", "bad"]).await;
    troupe.battle("Hello").await.unwrap();
    let orders = ["all, fail"; 6].into_iter().chain(["bad, hang"]).chain(["bad, fail"; 4]);
    for order in orders {
        let status = troupe.battle(order).await.unwrap_err();
        assert_eq!(status.code(), Code::Aborted, "{status}");
        assert!(["entry", "says", "bad"].iter().all(|name| !format!("{status:?}").contains(name)), "{status:?}");
    }
    let (good, bad) = (troupe.standing("good", "human").await, troupe.standing("bad", "human").await);
    assert_eq!((good.failure_rate, good.paused), (Some(0.5), false));
    assert_eq!((bad.failure_rate, bad.paused, bad.num_battles, good.num_wins), (Some(11.0 / 12.0), true, 5, 5));
    assert_eq!(troupe.battle("Hello").await.unwrap_err().code(), Code::FailedPrecondition);
    let text = troupe.text(&["leaderboard", "--board", "human"]).await;
    assert!(text.contains("91.7%") && text.contains("entry-bad_v1 is paused"), "{text}");
}

#[tokio::test]
async fn a_terminal_votes_and_its_feedback_stays_text() {
    let troupe = Troupe::start("first", &[], &["good", "bad"]).await;
    let mut child = troupe.command(&["battle"]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"+Hello\nboth bad, =HYPERLINK(1) \x1b[2J\n\nAgain\nL\n").await.unwrap();
    let shown = String::from_utf8(child.wait_with_output().await.unwrap().stdout).unwrap();
    assert!(shown.starts_with("Left\n  | ") && shown.matches("Left was entry-").count() == 2, "{shown}");
    let blind = troupe.json(&["battle", "Later"]).await;
    troupe.text(&["vote", blind["id"].as_str().unwrap(), "right", "--feedback", "-1, too short"]).await;

    let export = troupe.data.path().join("feedback.csv");
    let text = troupe.text(&["feedback", "entry-good_v1", "--export", export.to_str().unwrap()]).await;
    assert!(text.contains("  | =HYPERLINK(1)") && !text.contains('\x1b'), "{text}");
    let sheet = std::fs::read_to_string(export).unwrap();
    assert!(
        ["\"'=HYPERLINK(1)", "\"'+Hello\"", "\"'-1, too short\""].iter().all(|cell| sheet.contains(cell)),
        "{sheet}"
    );
    let rows = troupe.json(&["feedback", "entry-good_v1"]).await["feedback"].take();
    let results: Vec<&Value> = rows.as_array().unwrap().iter().map(|row| &row["result"]).collect();
    assert_eq!(results, ["both_bad", if blind["right_reply"] == "good" { "won" } else { "lost" }]);
}

#[tokio::test]
async fn no_acknowledged_vote_is_lost_when_the_platform_is_killed() {
    let mut troupe = Troupe::start("first", &[], &["good", "bad"]).await;
    let battles: Vec<_> =
        stream::iter(0..300).map(|_| troupe.battle("Hello")).buffered(8).map(Result::unwrap).collect().await;
    let ranking = troupe.ranking();
    let cast = async |battle: &BlindBattle| {
        let vote = CastVoteRequest { battle_id: battle.id.clone(), outcome: Outcome::Tie.into(), ..Default::default() };
        ranking.clone().cast_vote(vote).await
    };
    let (mut answers, mut acknowledged) =
        (stream::iter(&battles[1..]).map(&cast).buffer_unordered(32), BTreeSet::new());
    while let Some(answer) = answers.next().await {
        acknowledged.extend(answer.map(|battle| battle.into_inner().id));
        if acknowledged.len() == 120 {
            troupe.server.child.kill().await.ok();
        }
    }
    assert!((120..299).contains(&acknowledged.len()), "{}", acknowledged.len());

    troupe.server = Server::start(&mut troupe.again("up", "first")).await;
    let kept: BTreeSet<_> = ended_battles(&troupe).await.into_iter().map(|battle| battle.id).collect();
    assert!(kept.is_superset(&acknowledged));
    troupe.vote(&battles[0], Outcome::Tie).await.unwrap();
    assert_eq!(troupe.standing("good", "human").await.num_ties as usize, kept.len() + 1);
}

#[tokio::test]
async fn with_a_safety_floor_people_see_no_entry_that_lacks_a_score() {
    let troupe = Troupe::start("first", &["--safety-floor", "0.9"], &["good", "bad"]).await;
    assert!(troupe.battle("Hello").await.unwrap_err().message().contains("safety score"));
    assert!(troupe.standing("good", "human").await.below_safety_floor);
}
