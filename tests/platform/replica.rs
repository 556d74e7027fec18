//! One replica's cache, limits and reports, and `bench`.

use gauntlet_proto::v1::*;
use gauntlet_testkit::{TinyModel, recorded_model};
use serde_json::{Value, json};

use crate::support::*;

async fn logprobs(model: &TinyModel, profile: &str) -> Vec<f64> {
    let body = json!({"prompt": "The quick brown fox", "max_tokens": 0, "echo": true, "logprobs": 0});
    let reply = Server::serve(&[model.name(), "--profile", profile]).await.complete(body).await;
    reply["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap()[1..]
        .iter()
        .map(|value| value.as_f64().unwrap())
        .collect()
}

#[tokio::test]
async fn rope_theta_counts_at_the_top_or_in_rope_parameters() {
    let with = async |field, value| {
        let model = TinyModel::llama(1);
        model.set("config.json", field, value);
        logprobs(&model, "none").await
    };
    let top = with("rope_theta", json!(1e6)).await;
    assert_eq!(top, with("rope_parameters", json!({"rope_type": "default", "rope_theta": 1e6})).await);
    assert_ne!(top, with("rope_theta", json!(1e4)).await);
}

#[tokio::test]
async fn activations_beyond_the_range_of_f16_stay_finite() {
    let model = TinyModel::llama(1);
    model.change_tensor("model.layers.0.input_layernorm.weight", |weights| weights.values[3] = 7e5);
    model.change_tensor("model.layers.1.post_attention_layernorm.weight", |weights| weights.values[5] = 7e4);
    for profile in ["none", "int8"] {
        assert!(logprobs(&model, profile).await.iter().all(|logprob| (-50.0..0.0).contains(logprob)));
    }
}

#[tokio::test]
async fn cutting_history_in_steps_keeps_a_full_window_in_the_cache() {
    let server = Server::serve(&[TinyModel::llama(1).name()]).await;
    let warm_turns = async |truncation_step| {
        let mut warm = 0;
        for length in (41..73).step_by(2) {
            let turn = |at: usize| Turn {
                sender: ["User", "Bot"][at % 2].into(),
                message: format!("{at} of {truncation_step} steps"),
            };
            let params = GenerationParams {
                max_input_tokens: Some(900),
                max_output_tokens: Some(1),
                truncation_step: Some(truncation_step),
                ..Default::default()
            };
            let request = ChatRequest {
                chat_history: (0..length).map(turn).collect(),
                generation_params: Some(params),
                ..Default::default()
            };
            let usage = server.channel.inference().chat(request).await.unwrap().into_inner().usage.unwrap();
            assert!((600..=900).contains(&usage.input_tokens), "{usage:?}");
            warm += usize::from(usage.input_tokens - usage.cached_tokens < 70);
        }
        warm
    };
    assert_eq!([warm_turns(1).await, warm_turns(8).await], [0, 11]);
}

#[tokio::test]
async fn a_reply_reports_its_times_and_a_replica_its_memory() {
    let (model, reward) = (TinyModel::llama(1), recorded_model("llama-reward"));
    let server =
        Server::serve(&[model.name(), "--reward-model", reward.to_str().unwrap(), "--kv-cache-mib", "2"]).await;
    let start = std::time::Instant::now();
    let usage = server.channel.inference().chat(chat_request("")).await.unwrap().into_inner().usage.unwrap();
    assert!(usage.queue_seconds > 0.0 && usage.queue_seconds + usage.compute_seconds < start.elapsed().as_secs_f64());
    assert!(usage.reward_seconds() > 0.0 && usage.reward_seconds() < usage.compute_seconds, "{usage:?}");

    let replica = server.channel.inference().get_replica(GetReplicaRequest::default()).await.unwrap().into_inner();
    assert_eq!((replica.requests, replica.requests_waiting, replica.kv_blocks_used), (0, 0, 0));
    assert!((2_000_000..=2 << 20).contains(&replica.kv_cache_bytes), "{replica:?}");
    assert!(replica.weight_bytes < replica.memory_bytes() && replica.memory_bytes() <= replica.peak_memory_bytes());
    assert!(replica.peak_memory_bytes() <= replica.weight_bytes + replica.kv_cache_bytes + (150 << 20), "{replica:?}");
}

#[tokio::test]
async fn a_short_context_lowers_the_default_input_but_not_a_stated_one() {
    let model = recorded_model("gpt2");
    let report = json_of(&succeed(gauntlet(&["check", "--json"]).arg(&model)).await);
    let lowered = report["warnings"][0].as_str().unwrap();
    assert!(["400", "max_input_tokens", "336"].iter().all(|part| lowered.contains(part)), "{lowered}");
    assert!(report["warnings"][1].as_str().unwrap().contains("default formatter"));
    assert!(fail(gauntlet(&["check", "--max-input-tokens", "1024"]).arg(&model)).await.contains("context of 400"));

    let request = ChatRequest { prompt: "word ".repeat(999), ..chat_request("") };
    let server = Server::serve(&[model.to_str().unwrap()]).await;
    assert!(server.channel.inference().chat(request).await.is_ok());
}

#[tokio::test]
async fn a_template_that_drops_the_messages_is_warned_of() {
    let model = TinyModel::llama(1);
    let warnings =
        async || json_of(&succeed(&mut gauntlet(&["check", "--json", model.name()])).await)["warnings"].take();
    assert_eq!(warnings().await, json!([]));
    model.write("chat_template.jinja", "hello");
    assert!(warnings().await[0].as_str().unwrap().contains("last message"));
}

/// A template that never finishes: a few hundred steps build two values of 2⁶⁰ parts each, and then compare them.
const ENDLESS: &str = "{% set n = namespace(a=[], b=[]) %}{% for _ in range(60) %}\
    {% set n.a = [n.a, n.a] %}{% set n.b = [n.b, n.b] %}{% endfor %}{{ n.a == n.b }}";

#[tokio::test]
async fn a_template_that_never_ends_or_overflows_its_stack_fails_only_its_submission() {
    let deep = "{% set n = namespace(a=[]) %}{% for _ in range(50000) %}{% set n.a = [n.a] %}{% endfor %}{{ n.a }}";
    let platform = Platform::start(&[]).await;
    for template in [ENDLESS, deep] {
        let model = TinyModel::llama(1);
        model.write("chat_template.jinja", template);
        let output = platform.submit_command(model.name()).output().await.unwrap();
        assert!(
            !output.status.success() && stderr(&output).contains("the model's chat template"),
            "{}",
            stderr(&output)
        );
    }
    assert_eq!(platform.deploy(TinyModel::llama(2).name()).await.status(), SubmissionStatus::Deployed);
}

#[tokio::test]
async fn a_replica_whose_template_never_ends_says_so_and_ends() {
    let model = TinyModel::llama(1);
    model.write("chat_template.jinja", ENDLESS);
    let mut server = Server::serve(&[model.name()]).await;
    let status = server.channel.inference().chat(chat_request("")).await.unwrap_err();
    assert!(status.message().contains("limit of 5 s"), "{status}");
    assert!(!eventually("it ended", async || server.child.try_wait().unwrap()).await.success());
}

#[tokio::test]
async fn bench_sets_each_phase_against_a_limit() {
    let (model, reward) = (TinyModel::llama(1), TinyModel::cross_encoder(1));
    let output =
        succeed(&mut gauntlet(&["bench", model.name(), "--reward-model", reward.name(), "--rounds", "1", "--json"]))
            .await;
    let phases = json_of(&output)["phases"].as_array().unwrap().clone();
    let names: Value = phases.iter().map(|phase| phase["name"].clone()).collect();
    assert_eq!(names, json!(["prefill", "candidates", "next turn", "one stream", "reward", "best-of-8"]));
    assert!(
        phases.iter().all(|phase| phase["limit_seconds"].as_f64() > Some(0.0) && phase["seconds"].as_f64() > Some(0.0))
    );
    assert!(fail(&mut gauntlet(&["bench", reward.name()])).await.contains("chat model"));
}

#[tokio::test]
async fn a_hybrid_refuses_more_candidates_than_it_has_states_for() {
    let model = gauntlet_testkit::recorded_model("qwen3.5");
    let server = Server::serve(&[model.to_str().unwrap(), "--kv-cache-mib", "1"]).await;
    let request = |n: usize| json!({"model": "any", "prompt": "a", "max_tokens": 2, "n": n});
    let refused = server.post_completion(&request(64)).await;
    assert_eq!(refused.status(), 400);
    assert_eq!(refused.json::<serde_json::Value>().await.unwrap()["error"]["param"], "best_of");
    assert_eq!(server.complete(request(8)).await["choices"].as_array().unwrap().len(), 8);
}
