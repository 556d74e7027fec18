//! The engine against what `tests/reference/record.py` recorded from `transformers`. These download two models
//! (360 MB) from the hub on their first run.

use gauntlet_proto::json::from_value;
use gauntlet_proto::v1::{ChatRequest, GenerationParams};
use serde_json::{Value, json};

use crate::support::*;

fn recorded() -> Value {
    serde_json::from_str(include_str!("../data/transformers.json")).unwrap()
}

async fn replica(recorded: &Value, profile: &str) -> Server {
    let [chat, reward] = ["chat_model", "reward_model"].map(|kind| recorded[kind]["model"].as_str().unwrap());
    Server::serve(&[chat, "--reward-model", reward, "--profile", profile]).await
}

fn differences(ours: impl IntoIterator<Item = f64>, theirs: &Value) -> Vec<f64> {
    let (ours, theirs): (Vec<_>, _) = (ours.into_iter().collect(), theirs.as_array().unwrap());
    assert_eq!(ours.len(), theirs.len());
    ours.iter().zip(theirs).map(|(ours, theirs)| (ours - theirs.as_f64().unwrap()).abs()).collect()
}

/// How far each log-probability, and each reward, is from the recorded one.
async fn errors(server: &Server, recorded: &Value) -> [Vec<f64>; 2] {
    let (mut logprobs, mut rewards) = (Vec::new(), Vec::new());
    for prompt in recorded["chat_model"]["prompts"].as_array().unwrap() {
        let body = json!({"prompt": prompt["text"], "max_tokens": 0, "echo": true, "logprobs": 1, "return_tokens_as_token_ids": true});
        let ours = server.complete(body).await["choices"][0]["logprobs"].take();
        assert_eq!(
            ours["tokens"],
            prompt["ids"].as_array().unwrap().iter().map(|id| format!("token_id:{id}")).collect::<Value>()
        );
        let after_first = |field: &str| ours[field].as_array().unwrap()[1..].iter();
        let highest = |top: &Value| {
            top.as_object().unwrap().values().map(|logprob| logprob.as_f64().unwrap()).fold(f64::MIN, f64::max)
        };
        logprobs.extend(differences(
            after_first("token_logprobs").map(|logprob| logprob.as_f64().unwrap()),
            &prompt["logprobs"],
        ));
        logprobs.extend(differences(after_first("top_logprobs").map(highest), &prompt["highest_logprobs"]));
    }
    for case in recorded["reward_model"]["cases"].as_array().unwrap() {
        let request: gauntlet_proto::v1::ScoreRequest = from_value(&case["request"]).unwrap();
        rewards.extend(differences(
            server.channel.inference().score(request).await.unwrap().into_inner().scores,
            &case["scores"],
        ));
    }
    [logprobs, rewards]
}

#[tokio::test]
async fn unquantized_log_probabilities_rewards_and_a_greedy_chat_match_transformers() {
    let recorded = recorded();
    let server = replica(&recorded, "none").await;
    for errors in errors(&server, &recorded).await {
        let largest = errors.iter().copied().fold(0.0, f64::max);
        println!("the largest of {} differences is {largest}", errors.len());
        assert!(largest <= 0.01);
    }

    let chat = &recorded["chat_model"]["chat"];
    let params = GenerationParams {
        temperature: Some(0.0),
        max_output_tokens: Some(32),
        best_of: Some(2),
        ..Default::default()
    };
    let request = ChatRequest { generation_params: Some(params), ..from_value(&chat["request"]).unwrap() };
    let response = server.channel.inference().chat(request).await.unwrap().into_inner();
    assert_eq!((&json!(response.model_input), &json!(response.reply)), (&chat["model_input"], &chat["reply"]));
}

#[tokio::test]
async fn int8_stays_close_to_transformers() {
    let recorded = recorded();
    for errors in errors(&replica(&recorded, "int8").await, &recorded).await {
        let mean = errors.iter().sum::<f64>() / errors.len() as f64;
        println!("the mean of {} differences is {mean}", errors.len());
        assert!(mean > 0.0 && mean < 0.06);
    }
}
