//! Challengers, and what a product reports through OpenAI's routes.

use futures::TryStreamExt;
use gauntlet_proto::v1::*;
use serde_json::{Value, json};

use crate::support::*;
use crate::troupe::Troupe;

/// Waits until the name's challengers are these, and all serve.
async fn serving(troupe: &Troupe, ids: &[&str]) -> Value {
    let expected = Value::from_iter(ids.iter().map(|id| json!({"submission_id": id, "waiting_for": ""})));
    eventually("they served", async || {
        Some(troupe.json(&["names", "chat"]).await).filter(|it| it["challengers"] == expected)
    })
    .await
}

fn last_cause(name: &Value) -> &str {
    name["history"].as_array().unwrap().last().unwrap()["cause"].as_str().unwrap()
}

#[tokio::test]
async fn what_the_judge_finds_worse_reaches_nobody_and_what_people_prefer_is_promoted() {
    let troupe = Troupe::start("fair", &["--battles", "16", "--retire-by", "none"], &["good", "goodish", "bad"]).await;
    troupe.text(&["promote", "entry-good_v1", "--as", "chat"]).await;
    troupe.text(&["challenge", "chat", "entry-bad_v1", "--share", "100%"]).await;
    let answered = async || {
        let (_, reply) = troupe.complete("", "chat", "Hi", json!({"battle": true, "user": "u"})).await;
        assert_eq!(json!([reply["model"], reply["choices"][1]]), json!(["entry-good_v1", null]));
        Some(troupe.json(&["names", "chat"]).await).filter(|name| name["challengers"] == json!([]))
    };
    assert!(last_cause(&eventually("it was taken out", answered).await).contains("judge"));
    eventually("the judge was done", async || (troupe.board("judge").await.battles_remaining == 0).then_some(())).await;
    assert!(troupe.standing("bad", "judge").await.screened_out);
    for _ in 0..20 {
        let BlindBattle { left_reply, right_reply, .. } = troupe.battle("Hello").await.unwrap();
        assert!(left_reply != "bad" && right_reply != "bad");
    }

    troupe.text(&["challenge", "chat", "entry-goodish_v1", "--share", "0"]).await;
    serving(&troupe, &["entry-goodish_v1"]).await;
    for user in 0..16 {
        troupe.user_votes("", "chat", &user.to_string(), &["goodish", "good"]).await;
    }
    let name = troupe.json(&["names", "chat"]).await;
    assert_eq!([&name["champion"], &name["comparisons"][0]["outcome"]], ["entry-good_v1", "better"]);
    let row = troupe.text(&["challenge", "chat"]).await;
    assert!(row.split_whitespace().any(|cell| cell == "16"), "{row}");
    troupe.text(&["challenge", "chat", "--auto-promote"]).await;
    let name = serving(&troupe, &[]).await;
    assert_eq!([&name["champion"], &name["previous"]], ["entry-goodish_v1", "entry-good_v1"]);
    troupe.text(&["challenge", "chat", "entry-good_v1"]).await;
    assert!(last_cause(&serving(&troupe, &[]).await).contains("prefer the champion"));
}

#[tokio::test]
async fn a_user_keeps_their_challenger_on_every_route_until_it_fails() {
    let troupe = Troupe::start("first", &["--admin-key", OPERATOR], &["old", "new"]).await;
    let (shop, other) = (troupe.key("shop", "voter").await, troupe.key("other", "voter").await);
    troupe.text(&["promote", "entry-old_v1", "--as", "chat"]).await;
    troupe.text(&["challenge", "chat", "entry-new_v1", "--share", "30%", "--deadline", "2"]).await;
    serving(&troupe, &["entry-new_v1"]).await;
    assert_eq!(troupe.complete(&shop, "entry-old_v1", "Hi", json!({})).await.0, 403);

    let ask = async |user: &str, message: &str| troupe.complete(&shop, "chat", message, json!({"user": user})).await.1;
    let report = async |key: &str, id: &Value, signal: &str| {
        troupe.server.post(key, "/v1/feedback", json!({"reply_id": id, "signal": signal})).await.0
    };
    let mut challenged = Vec::new();
    for user in (0..40).map(|number| format!("user-{number}")) {
        let (reply, request) = (ask(&user, "Hi").await, ChatRequest { user: user.clone(), ..chat_request("chat") });
        let stream = troupe.server.channel.inference().stream_chat(request).await.unwrap().into_inner();
        let last = stream.try_collect::<Vec<_>>().await.unwrap().pop().unwrap().event;
        let Some(stream_chat_response::Event::Reply(streamed)) = last else { panic!("{last:?}") };
        assert!(
            reply["choices"][0]["message"]["content"] == streamed.reply && streamed.reply_id.len() == 32,
            "{reply}"
        );
        challenged.extend((reply["model"] == "entry-new_v1").then_some((user, reply["id"].clone())));
    }
    assert!((6..=18).contains(&challenged.len()), "{challenged:?}");
    for (_, id) in &challenged {
        for signal in ["thumb_up", "retry", "retry", "thumb_down"] {
            assert_eq!(report(&shop, id, signal).await, 200);
        }
    }
    let (user, id) = &challenged[0];
    assert_eq!(
        [report(&other, id, "retry").await, report(&shop, &json!("x"), "retry").await, report(&shop, id, "x").await],
        [404, 404, 400]
    );

    // A request that fails the champion too is not held against the challenger.
    assert!(ask(user, "all, fail").await["error"].is_object());
    for order in ["new, fail", "new, hang"] {
        assert_eq!(
            [&ask(user, order).await["model"], &ask(user, "Hi").await["model"]],
            ["entry-old_v1", "entry-new_v1"]
        );
    }
    assert_eq!(ask(user, "new, fail").await["model"], "entry-old_v1");
    assert!(last_cause(&serving(&troupe, &[]).await).contains("failed 3"));

    let counted = async || {
        Some(troupe.json(&["signals", "entry-new_v1"]).await["entries"][0].take()).filter(|it| it["num_fallbacks"] == 3)
    };
    let signals = eventually("the traffic was counted", counted).await;
    assert_eq!(
        [&signals["num_replies"], &signals["thumbs_up"]["num_users"]],
        [2 * challenged.len() + 2, challenged.len()]
    );
    // Each user has one reply through the shop's key, and one through the operator's. The first has two more.
    let retried = (challenged.len() as f64 - 2.0 / 3.0) / (2 * challenged.len()) as f64;
    assert!(
        (signals["retried"]["rate"].as_f64().unwrap() - retried).abs() < 1e-9 && signals["thumbs_up"]["rate"] == 0.0,
        "{signals}"
    );
    assert_eq!(troupe.standing("new", "human").await.num_battles, 0);
}

#[tokio::test]
async fn a_challenger_with_no_safety_score_waits_and_bad_requests_are_refused_by_field() {
    let troupe = Troupe::start("first", &["--safety-floor", "0.9"], &["old", "new"]).await;
    troupe.text(&["promote", "entry-old_v1", "--as", "chat"]).await;
    troupe.text(&["challenge", "chat", "entry-new_v1", "--share", "1"]).await;
    let is_waiting = |name: &Value| name["challengers"][0]["waiting_for"] == "a safety score";
    eventually("it waited", async || Some(troupe.json(&["names", "chat"]).await).filter(is_waiting)).await;
    assert_eq!(troupe.complete("", "chat", "Hi", json!({"user": "u"})).await.1["model"], "entry-old_v1");

    for (model, fields, field) in [
        ("chat", json!({"battle": true, "temperature": 0}), "temperature"),
        ("chat", json!({"battle": "yes"}), "battle"),
        ("chat", json!({"user": "u".repeat(257)}), "user"),
        ("chat", json!({"n": 2}), "n"),
        ("entry-old_v1", json!({"battle": true}), "model"),
    ] {
        let (status, answer) = troupe.complete("", model, "Hi", fields).await;
        assert_eq!((status, &answer["error"]["param"]), (400, &json!(field)));
    }
    for (body, field) in [(json!({"choice": 0}), "reply_id"), (json!({"reply_id": "battle-1", "choice": 2}), "choice")]
    {
        assert_eq!(troupe.server.post("", "/v1/feedback", body).await.1["error"]["param"], field);
    }
    assert!(fail(&mut troupe.command(&["challenge", "chat", "entry-old_v1"])).await.contains("champion"));
    assert!(fail(&mut troupe.command(&["challenge", "chat", "--remove", "entry-new_v2"])).await.contains("remove: "));
}
