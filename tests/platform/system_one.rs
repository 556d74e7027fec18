//! `POST /v1/systemone` on chat models and classifiers, and `gauntlet stress` against servers of that API.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Json, Router, routing};
use gauntlet_testkit::{TinyModel, recorded_model};
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::decide::decide;
use crate::stress::{report, stress};
use crate::support::*;

pub async fn post(server: &Server, body: impl ToString) -> (u16, Value) {
    let response = server.request(reqwest::Method::POST, "/v1/systemone").body(body.to_string()).send().await.unwrap();
    (response.status().as_u16(), response.json().await.unwrap())
}

pub async fn answered(server: &Server, body: impl ToString) -> Value {
    let (status, response) = post(server, body).await;
    assert_eq!(status, 200, "{response}");
    response
}

fn is_near(ours: &Value, expected: f64) -> bool {
    (ours.as_f64().unwrap() - expected).abs() < 1e-9
}

#[tokio::test]
async fn a_submission_answers_through_the_gateway_as_its_decide_does() {
    let (platform, model) = (Platform::start(&[]).await, TinyModel::llama(1));
    let (id, server) = (platform.deploy(model.name()).await.id, &platform.server);
    let questions = json!({
        "team": {"type": "choice", "instructions": "Who?", "criteria": {"b": "Bills", "a": null}},
        "late": {"type": "noul", "instructions": "Late?"},
        "urgency": {"type": "score", "criteria": ["Low", "High"]},
    });
    let ours = answered(server, json!({"model": id, "state": {"z": 1, "a": "é"}, "questions": questions})).await;
    let questions = json!([
        {"text": "Who?", "choice": {"options": ["b", "a"], "descriptions": ["Bills", ""]}},
        {"text": "Late?", "yes_no": {}},
        {"score": {"max": 1, "descriptions": ["Low", "High"]}},
    ]);
    let state = r#"{"a":"é","z":1}"#;
    let theirs = decide(server, json!({"submission_id": id, "state": state, "questions": questions})).await.unwrap();
    assert!(theirs.first_model_input.contains("\n\nWho?\nb: Bills\nAnswer with one of: b, a."), "{theirs:?}");
    let (answers, [team, late, urgency]) = (&ours["answers"], &theirs.decisions[..]) else { panic!("{theirs:?}") };
    assert_eq!([&ours["model"], &answers["team"]["choice"]], [&id, &team.label]);
    assert!(is_near(&answers["team"]["probabilities"]["a"], team.options[1].probability));
    assert!(is_near(&answers["late"]["noul"], late.options[0].probability));
    assert!(is_near(&answers["urgency"]["score"], urgency.expected_score()));

    let (status, response) = post(server, json!({"model": "absent", "state": "", "questions": {}})).await;
    assert_eq!((status, &response["error"]["code"]), (404, &json!("model_not_found")));
}

#[tokio::test]
async fn a_classifier_answers_in_its_labels_and_never_about_part_of_a_state() {
    let server = Server::serve(&[recorded_model("bert").to_str().unwrap()]).await;
    let ask = |state: &str, second: &str| json!({"state": state, "questions": {"q": {"type": "choice", "criteria": {"LABEL_2": null, second: null}}}});
    let theirs = decide(&server, json!({"state": "a b", "questions": [{"choice": {}}]})).await.unwrap();
    let [first, _, third] = [0, 1, 2].map(|label| theirs.decisions[0].options[label].probability);
    let ours = answered(&server, ask("a b", "LABEL_0")).await;
    assert!(is_near(&ours["answers"]["q"]["probabilities"]["LABEL_2"], third / (first + third)), "{ours}");
    for (body, param) in [(ask("a b", "other"), "questions.q"), (ask(&"a ".repeat(500), "LABEL_0"), "state")] {
        let (status, response) = post(&server, body).await;
        assert_eq!((status, &response["error"]["param"]), (400, &json!(param)));
    }
}

#[tokio::test]
async fn a_bad_request_is_refused_with_its_field() {
    let server = Server::serve(&[TinyModel::llama(1).name()]).await;
    let with = |question: Value| json!({"state": "", "questions": {"q": question}});
    let good = json!({"q": {"type": "noul", "instructions": "Is it?"}});
    for (body, param) in [
        (json!({"questions": good}), "state"),
        (json!({"state": 1, "questions": good}), "state"),
        (json!({"state": "x".repeat(2040), "questions": good}), "state"),
        (json!({"state": "", "questions": good, "images": ["a"]}), "images"),
        (json!({"state": "", "questions": good, "model": 1}), "model"),
        (json!({"state": "", "questions": {}}), "questions"),
        (json!({"state": "", "questions": [good]}), "questions"),
        (with(json!("Is it?")), "questions.q"),
        (with(json!({"type": "span"})), "questions.q.type"),
        (with(json!({"type": "noul", "threshold": 0.5})), "questions.q.threshold"),
        (with(json!({"type": "noul", "instructions": " "})), "questions.q.instructions"),
        (with(json!({"type": "noul", "criteria": {"maybe": "So"}})), "questions.q.criteria"),
        (with(json!({"type": "choice", "criteria": {"a": null}})), "questions.q.criteria"),
        (with(json!({"type": "choice", "criteria": {"a": 1, "b": 2}})), "questions.q.criteria"),
        (with(json!({"type": "choice", "choices": [{"key": "a"}, {"key": "a"}]})), "questions.q.choices"),
        (with(json!({"type": "score", "criteria": vec!["a"; 11]})), "questions.q.criteria"),
        (with(json!({"type": "score", "criteria": ["a", "b"], "levels": ["a", "b"]})), "questions.q.levels"),
    ] {
        let (status, response) = post(&server, body).await;
        assert_eq!((status, &response["error"]["param"]), (400, &json!(param)), "{response}");
    }
    assert_eq!(post(&server, "[".repeat(100_000)).await.0, 400);
}

#[tokio::test]
async fn stress_measures_our_replica_with_synthetic_questions_and_with_a_file() {
    let (package, folder) = (TinyModel::decision("qwen3.5"), TempDir::new().unwrap());
    let server = Server::serve(&[package.name()]).await;
    let url = format!("http://{}/v1/systemone", server.address);
    let found = report(&mut stress(&url, "--kind questions --questions 1,8 --requests 2 --input-tokens 16")).await;
    let level = &found["levels"][1];
    assert_eq!([&found["capacity"]["most_questions"], &level["consistency"]["decisions"]], [8, 16], "{found}");
    assert_eq!(level["consistency"]["max_probability_difference"], 0.0);
    assert!(level["peak_memory_bytes"].is_number() && level["cache_hit_rate"].as_f64() > Some(0.0), "{level}");
    assert_eq!(
        [&found["setup"]["transport"], &found["setup"]["plan"]["model"]],
        ["HTTP/1.1, /v1/systemone", package.name()]
    );

    let named = json!({"a": {"type": "score", "criteria": ["Low", "High"]}, "b": {"type": "choice", "criteria": {"x": "An x", "y": null}}});
    let listed = json!([{"text": "Stars?", "score": {"min": 1, "max": 5}}, {"yes_no": {"no": "It is dry"}}]);
    let rows = [json!({"state": {"a": 1}, "questions": named}), json!({"state": "Rain.", "questions": listed})];
    std::fs::write(folder.path().join("rows.jsonl"), format!("{}\n{}\n", rows[0], rows[1])).unwrap();
    for url in [url, format!("grpc://{}", server.address)] {
        let found =
            report(stress(&url, "--workload rows.jsonl --concurrency 2 --requests 4").current_dir(&folder)).await;
        assert_eq!([&found["levels"][0]["failed"], &found["levels"][0]["consistency"]["decisions"]], [0, 8]);
    }
}

/// Starts a server that behaves as the publisher's does. Its answers move with the batch, and it runs out of memory
/// with over 8 questions. The model's name chooses another way to fail, for every second request.
async fn public_server() -> String {
    let seen = Arc::new(AtomicUsize::new(0));
    let respond = async move |Json(body): Json<Value>| -> Response {
        let (questions, is_faulty) =
            (body["questions"].as_object().unwrap(), seen.fetch_add(1, Ordering::Relaxed) % 2 == 1);
        let refusal = |status, body: Value| (StatusCode::from_u16(status).unwrap(), Json(body)).into_response();
        let is_valid =
            |it: &Value| it["type"] == "noul" && it["instructions"].is_string() && it.as_object().unwrap().len() == 2;
        if body.as_object().unwrap().len() != 3 || !body["state"].is_string() || !questions.values().all(is_valid) {
            return refusal(422, json!({"detail": [{"msg": "invalid"}]}));
        }
        let answer = match body["model"].as_str().filter(|_| is_faulty) {
            _ if questions.len() > 8 => {
                return refusal(500, json!({"error": {"code": "internal_error", "message": "CUDA out of memory."}}));
            }
            Some("overloaded") => return refusal(529, json!({"detail": "the queue is full", "code": "overloaded"})),
            Some("rejected") => json!({"type": "noul", "error": "max_length_exceeded"}),
            Some("malformed") => Value::Null,
            _ => json!({"type": "noul", "noul": if questions.len() > 1 { 0.5625 } else { 0.4375 }}),
        };
        let answers = Map::from_iter(questions.keys().map(|name| (name.clone(), answer.clone())));
        let timing = [("server-timing", "parse;dur=0.021, queue;dur=2, forward;dur=4, total;dur=7")];
        let usage = json!({"input_tokens": 100, "output_tokens": 0});
        (timing, Json(json!({"model": body["model"], "answers": answers, "usage": usage}))).into_response()
    };
    let models = async || Json(json!({"object": "list", "data": [{"id": "Decision-2.0-Eos-0.8B"}]}));
    let routes = Router::new().route("/v1/systemone", routing::post(respond)).route("/v1/models", routing::get(models));
    let listener = gauntlet_spine::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, routes).into_future());
    url
}

#[tokio::test]
async fn stress_finds_another_servers_label_flips_and_its_most_questions() {
    let found = report(&mut stress(&public_server().await, "--kind questions --requests 2")).await;
    let [one, eight, too_many] = &found["levels"].as_array().unwrap()[..] else { panic!("{found}") };
    assert_eq!([&one["consistency"]["label_flips"], &eight["consistency"]["label_flips"]], [0, 16]);
    assert_eq!(eight["consistency"]["max_probability_difference"], 0.125);
    assert_eq!(
        [&eight["queue_ms"]["mean"], &eight["compute_ms"]["mean"], &eight["input_tokens"]["mean"]],
        [2.0, 4.0, 100.0]
    );
    assert_eq!(
        (&too_many["failures"][0]["kind"], &found["capacity"]["most_questions"]),
        (&json!("out_of_memory"), &json!(8))
    );
    assert_eq!(found["setup"]["plan"]["model"], "Decision-2.0-Eos-0.8B");
}

#[tokio::test]
async fn stress_counts_a_request_with_an_unanswered_question_as_failed() {
    for kind in ["overloaded", "rejected", "malformed"] {
        let url = public_server().await + "/v1/systemone";
        let found = report(&mut stress(&url, &format!("--model {kind} --concurrency 1 --requests 6"))).await;
        let level = &found["levels"][0];
        assert_eq!((&level["failures"][0]["kind"], &level["failed"]), (&json!(kind), &json!(3)), "{level}");
    }
}
