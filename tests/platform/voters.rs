//! Voters: how much say each has, who reads their text, and what an admin can do about them.

use gauntlet_proto::v1::*;
use serde_json::{Value, json};

use crate::support::*;
use crate::troupe::Troupe;

async fn with_keys(entries: &[(&str, &str)]) -> Troupe {
    let troupe = Troupe::start("first", &["--admin-key", OPERATOR], &[]).await;
    futures::future::join_all(entries.iter().map(|(developer, text)| troupe.submit_for(developer, text))).await;
    troupe
}

#[tokio::test]
async fn one_key_settles_nothing_and_a_products_users_do() {
    let troupe = with_keys(&[("ann", "a"), ("bob", "b"), ("Eve", "e")]).await;
    let (eve, shop) = (troupe.key("eve", "developer").await, troupe.key("shop", "voter").await);
    let mut counted = 0;
    for number in 0..90 {
        let answer = troupe.user_votes(&eve, "*", &format!("made-up-{number}"), &["e", "a", "b"]).await;
        assert_eq!(answer["left_out"].is_null(), !answer["models"].to_string().contains("entry-e"), "{answer}");
        counted += u32::from(answer["left_out"].is_null());
    }
    // A prompt that breaks a rival is no better than a vote.
    for _ in 0..30 {
        troupe.complete(&eve, "*", "b, fail", json!({"battle": true})).await;
    }
    let (own, rival) = (troupe.standing("e", "human").await, troupe.standing("b", "human").await);
    assert_eq!((own.num_battles, rival.num_voters, rival.rank, rival.paused), (0, 1, Some(1), false));
    assert!(counted > 0 && rival.num_battles >= counted && rival.provisional);
    let listed = &troupe.json(&["voters", "list", "--key", "EVE", "--user", "made-up-7"]).await["voters"];
    assert_eq!(json!([listed[0]["key_name"], listed[0]["num_votes"], listed[1]]), json!(["eve", 1, null]));

    troupe.text(&["deactivate", "entry-e_v1"]).await;
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    for number in 0..40 {
        troupe.user_votes(&shop, "*", ["one", "two"][number % 2], &["a", "b"]).await;
    }
    let verdict = troupe.ranking().get_verdict(GetVerdictRequest { board: "human".into(), ..Default::default() }).await;
    let comparison = verdict.unwrap().into_inner().comparisons.remove(0);
    assert_eq!((comparison.outcome(), comparison.num_voters), (ComparisonOutcome::Undecided, 3));
    for number in 0..12 {
        troupe.user_votes(&shop, "*", &number.to_string(), &["a", "b"]).await;
    }
    let retired = async || Some(troupe.standing("b", "").await).filter(|it| it.status() == SubmissionStatus::Inactive);
    assert_eq!(eventually("fifteen voters had retired it", retired).await.num_voters, 15);
}

#[tokio::test]
async fn text_is_for_owners_and_admins_and_an_admin_voids_and_erases() {
    let troupe = with_keys(&[("ann", "a"), ("bob", "b")]).await;
    let mut keys = Vec::new();
    for (name, role) in
        [("shop", "voter"), ("ANN", "developer"), ("carl", "developer"), ("anyone", "reader"), ("bob", "voter")]
    {
        keys.push(troupe.key(name, role).await);
    }
    for user in ["Secret-Sam", "Secret-Sam", "kept"] {
        troupe.user_votes(&keys[0], "*", user, &["a", "b"]).await;
    }
    let (_, open) =
        troupe.complete(&keys[0], "*", "I am Secret-Sam", json!({"battle": true, "user": "Secret-Sam"})).await;
    let seen = async |key: &str| {
        let output = succeed(troupe.command(&["battles", "--board", "human", "--json"]).env(KEY, key)).await;
        json_of(&output)["battles"].take()
    };
    let shows = |battles: &Value| {
        ["I am Secret-Sam", "Why not?", "\"user\":\"Secret-Sam"].map(|it| battles.to_string().contains(it))
    };
    assert_eq!([shows(&seen(OPERATOR).await), shows(&seen(&keys[1]).await)], [[true; 3], [true, true, false]]);
    for key in [&keys[0], &keys[2], &keys[3], &keys[4]] {
        assert_eq!(shows(&seen(key).await), [false; 3]);
    }
    let battle = &seen(&keys[2]).await[1];
    let repeated = json!({"battle_id": battle["id"], "outcome": battle["outcome"]});
    let cast = async |key: &str, vote| troupe.server.post(key, "/gauntlet.v1.RankingService/CastVote", vote).await;
    assert_eq!(cast(&keys[0], repeated.clone()).await.0, 200);
    let (status, answer) = cast(&keys[2], repeated).await;
    assert_eq!((status, shows(&answer)), (403, [false; 3]));
    let late = json!({"battle_id": battle["id"], "outcome": battle["outcome"], "feedback": "One more thing"});
    assert_eq!(cast(&keys[0], late).await.0, 409);
    for (key, user, refusal) in [(&keys[2], "", 403), (&keys[0], "another", 400)] {
        let vote = json!({"reply_id": open["id"], "choice": 0, "user": user});
        assert_eq!(troupe.server.post(key, "/v1/feedback", vote).await.0, refusal);
    }
    assert!(fail(troupe.command(&["battles", "--user", "kept"]).env(KEY, &keys[1])).await.contains("admin"));
    assert!(fail(troupe.command(&["feedback", "entry-a_v1"]).env(KEY, &keys[2])).await.contains("its developer"));

    let file = tempfile::NamedTempFile::with_suffix(".csv").unwrap();
    for (command, battles, voters) in [
        ("voters void --user Secret-Sam", 1, 1),
        ("voters restore --user Secret-Sam", 3, 2),
        ("voters void --key Shop", 0, 0),
        ("voters restore --key shop", 3, 2),
    ] {
        troupe.text(&Vec::from_iter(command.split(' '))).await;
        for control in [&[][..], &["--control", "length"]] {
            let row = &troupe.json(&[&["leaderboard", "--board", "human"], control].concat()).await["leaderboard"][0];
            assert_eq!([&row["num_battles"], &row["num_voters"]], [battles, voters], "{command}");
        }
        assert_eq!(troupe.json(&["export-votes", file.path().to_str().unwrap()]).await["votes"], battles);
    }
    assert_eq!(json_of(&succeed(gauntlet(&["rate", "--json"]).arg(file.path())).await)["ratings"][0]["num_voters"], 2);

    troupe.text(&["voters", "void", "--key", "shop", "--user", "kept"]).await;
    assert_eq!(troupe.json(&["voters", "restore", "--key", "shop"]).await["num_battles"], 2);
    assert_eq!(troupe.json(&["voters", "restore", "--key", "shop", "--user", "kept"]).await["num_battles"], 1);
    let unset = troupe.command(&["voters", "erase", "--key", "shop", "--user", ""]).output().await.unwrap();
    assert_eq!(unset.status.code(), Some(2));
    assert!(fail(&mut troupe.command(&["voters", "erase"])).await.contains("user: "));
    assert_eq!(troupe.json(&["voters", "erase", "--user", "Secret-Sam"]).await["num_battles"], 3);
    troupe.server.post(&keys[0], "/v1/feedback", json!({"reply_id": open["id"], "choice": "tie"})).await;
    assert_eq!(troupe.standing("a", "human").await.num_battles, 4);
    let files = std::fs::read_dir(troupe.data.path()).unwrap().map(|file| std::fs::read(file.unwrap().path()));
    let stored = String::from_utf8_lossy(&Vec::from_iter(files.flatten()).concat()).into_owned();
    assert_eq!([stored.contains("I am Secret-Sam"), stored.contains("I am kept")], [false, true]);
    assert_eq!(troupe.json(&["audit", "user Secret-Sam"]).await["entries"][0]["method"], "EraseConversations");
}
