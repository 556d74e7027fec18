//! Decide and Score: what they share, what they report, and what they refuse.

use gauntlet_proto::json::from_value;
use gauntlet_proto::v1::*;
use gauntlet_testkit::{TinyModel, recorded_model};
use serde_json::{Value, json};
use tonic::{Code, Status};

use crate::support::*;

pub async fn decide(server: &Server, request: Value) -> Result<DecideResponse, Status> {
    Ok(server.channel.inference().decide(from_value::<DecideRequest>(&request).unwrap()).await?.into_inner())
}

async fn serve_recorded(name: &str) -> Server {
    Server::serve(&[recorded_model(name).to_str().unwrap()]).await
}

fn question(number: usize) -> Value {
    let text = format!("{number}?");
    match number % 3 {
        0 => json!({"text": text, "yes_no": {}}),
        1 => json!({"text": text, "choice": {"options": ["ab", "ac", "b"]}}),
        _ => json!({"text": text, "score": {"min": -1, "max": 2}}),
    }
}

#[tokio::test]
async fn many_questions_compute_their_state_once_in_a_small_cache_and_answer_as_they_do_alone() {
    let (model, state) = (TinyModel::llama(1), "The state. ".repeat(47));
    let server =
        Server::serve(&[model.name(), "--profile", "int8", "--kv-cache-mib", "1", "--max-requests", "1"]).await;
    let all =
        decide(&server, json!({"state": state, "questions": (0..512).map(question).collect::<Value>()})).await.unwrap();
    assert_eq!(all.first_model_input, format!("<s><|user|>{state}\n\n0?\nAnswer Yes or No.</s><|assistant|>"));
    let usage = all.usage.unwrap();
    assert!(usage.input_tokens - usage.cached_tokens < 517 + 512 * 60, "{usage:?}");

    let alone = Server::serve(&[model.name(), "--profile", "int8", "--threads", "1"]).await;
    for number in (0..512).rev().step_by(37) {
        let one = decide(&alone, json!({"state": state, "questions": [question(number)]})).await.unwrap();
        assert_eq!(one.decisions, all.decisions[number..=number]);
    }
    let Decision { label, options, expected_score } = &all.decisions[2];
    let weighted = options.iter().map(|option| option.label.parse::<f64>().unwrap() * option.probability);
    assert_eq!(*expected_score, Some(weighted.sum()));
    assert_eq!(*label, options.iter().max_by(|a, b| a.probability.total_cmp(&b.probability)).unwrap().label);
}

#[tokio::test]
async fn a_bad_question_is_named() {
    let server = Server::serve(&[TinyModel::llama(1).name()]).await;
    let second = |question: Value| json!({"questions": [{"yes_no": {}}, question]});
    for (request, expected) in [
        (json!({}), "questions: "),
        (json!({"questions": vec![question(0); 2049]}), "questions: "),
        (json!({"questions": vec![json!({"score": {"max": 255}}); 129]}), "questions: total number of options"),
        (second(json!({"text": "Why?"})), "questions[1].kind: "),
        (second(json!({"choice": {"options": ["a"]}})), "questions[1].choice.options: "),
        (second(json!({"choice": {"options": ["a", " "]}})), "questions[1].choice.options: "),
        (second(json!({"choice": {"options": ["a", "a "]}})), "questions[1].choice.options: \"a\" is there twice"),
        (second(json!({"score": {"min": 3, "max": 3}})), "questions[1].score.max: "),
        (second(json!({"score": {"min": i32::MAX, "max": i32::MIN}})), "questions[1].score.min: "),
        (
            second(json!({"text": "x".repeat(2040), "yes_no": {}})),
            "state: with questions[1], it has more than the 2048",
        ),
        (json!({"state": "x".repeat(3 << 20), "questions": [question(0)]}), "state: with questions[0]"),
    ] {
        let status = decide(&server, request).await.unwrap_err();
        assert!(status.code() == Code::InvalidArgument && status.message().starts_with(expected), "{status}");
    }
    let status = decide(&server, json!({"questions": [question(0)], "use_reward_model": true})).await.unwrap_err();
    assert_eq!(status.code(), Code::FailedPrecondition);
}

#[tokio::test]
async fn a_classifier_answers_in_its_own_labels_and_says_when_it_read_only_the_start() {
    let server = serve_recorded("distilbert").await;
    let questions = json!([{"choice": {}}, {"choice": {"options": ["label_1", "LABEL_0"]}}, {"yes_no": {}}, {"score": {"min": 4, "max": 5}}]);
    let short = decide(&server, json!({"state": "a b", "questions": questions})).await.unwrap();
    let probabilities: Vec<Vec<_>> = short
        .decisions
        .iter()
        .map(|decision| decision.options.iter().map(|option| option.probability).collect())
        .collect();
    let [first, second] = probabilities[0][..] else { panic!("{probabilities:?}") };
    assert_eq!(probabilities, [[first, second], [second, first], [second, first], [first, second]]);

    for (words, truncated) in [(398, false), (399, true), (500_000, true)] {
        let response =
            decide(&server, json!({"state": "a ".repeat(words), "questions": [{"choice": {}}]})).await.unwrap();
        assert_eq!((response.truncated, response.usage.unwrap().input_tokens), (truncated, 400));
    }
    let status = decide(&server, json!({"questions": [{"text": "a ".repeat(400), "choice": {}}]})).await.unwrap_err();
    assert!(status.message().starts_with("questions: "), "{status}");
    let status = decide(&server, json!({"questions": [{"choice": {"options": ["good", "bad"]}}]})).await.unwrap_err();
    assert!(status.message().ends_with("2 labels are LABEL_0, LABEL_1"), "{status}");
}

fn score_request(candidates: &[&str]) -> ScoreRequest {
    let chat_history = vec![Turn { sender: "User".into(), message: "Hello. ".repeat(100) }];
    ScoreRequest {
        chat_history,
        candidates: candidates.iter().map(|&text| text.into()).collect(),
        ..Default::default()
    }
}

#[tokio::test]
async fn a_decoder_reads_the_context_once_for_all_candidates() {
    let candidates = ["a", "b", "c", "d", "e", "f", "g", "h", "i", "j"];
    for name in ["qwen3-reward", "gpt2-reward", "qwen3.5-reward", "qwen3-moe-reward", "gemma3-reward"] {
        let all = serve_recorded(name)
            .await
            .channel
            .inference()
            .score(score_request(&candidates))
            .await
            .unwrap()
            .into_inner();
        let usage = all.usage.unwrap();
        assert!(
            usage.input_tokens > 10 * 250
                && usage.input_tokens - usage.cached_tokens <= usage.input_tokens / 10 + 10 * 4,
            "{usage:?}"
        );
        let alone =
            serve_recorded(name).await.channel.inference().score(score_request(&["j"])).await.unwrap().into_inner();
        assert_eq!(alone.scores, all.scores[9..]);
    }
}

#[tokio::test]
async fn a_classifier_with_three_labels_is_no_reward_model() {
    let (classifier, chat) = (recorded_model("mistral-classifier"), TinyModel::llama(1));
    let classifier = classifier.to_str().unwrap();
    let report = json_of(&succeed(&mut gauntlet(&["check", classifier, "--json"])).await);
    assert_eq!((&report["role"], &report["labels"][2]), (&json!("classifier"), &json!("LABEL_2")));
    for command in [&["check"][..], &["serve", "--listen", "127.0.0.1:0"]] {
        let said = fail(gauntlet(command).args([chat.name(), "--reward-model", classifier])).await;
        assert!(said.contains("3 labels"), "{said}");
    }
    let status = Server::serve(&[classifier]).await.channel.inference().score(score_request(&["a"])).await.unwrap_err();
    assert_eq!(status.code(), Code::FailedPrecondition);
}
