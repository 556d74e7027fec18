//! ModernBERT beyond its tiny classifiers, which `references.rs` compares with `transformers`.

use gauntlet_proto::v1::ScoreRequest;
use gauntlet_testkit::{TinyModel, recorded_model};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::references::{matches_unquantized, stays_close, stays_close_as_an_artifact};
use crate::support::*;
use crate::training::{scores, trained};

const CONFIG: &str = "config.json";

fn adapter(name: &str) -> String {
    recorded_model(&format!("../encoder-adapters/{name}")).to_str().unwrap().into()
}

#[tokio::test]
async fn a_config_as_transformers_4_wrote_it_means_the_same() {
    let model = TinyModel::recorded("modernbert-reward");
    for (field, value) in [
        ("layer_types", Value::Null),
        ("rope_parameters", Value::Null),
        ("global_attn_every_n_layers", json!(2)),
        ("global_rope_theta", json!(900.0)),
        ("local_rope_theta", json!(30.0)),
        ("position_embedding_type", json!("absolute")),
    ] {
        model.set(CONFIG, field, value);
    }
    matches_unquantized(model.name(), "tiny/modernbert-reward", 1e-4).await;
}

#[tokio::test]
async fn a_config_that_would_give_other_results_is_refused_by_its_field() {
    for (field, value) in [
        ("classifier_pooling", json!("max")),
        ("layer_types", json!(["full_attention"])),
        ("global_rope_theta", json!(-1)),
        ("local_attention", json!(-1)),
        ("rope_scaling", json!({"rope_type": "linear", "factor": 2})),
        ("is_causal", json!(true)),
    ] {
        let model = TinyModel::recorded("modernbert-reward");
        model.set(CONFIG, field, value);
        let said = fail(&mut gauntlet(&["check", model.name()])).await;
        assert!(said.contains(field), "{said}");
    }
}

#[tokio::test]
async fn every_profile_is_measured_by_its_gate_and_served() {
    let (model, mut losses) = (TinyModel::recorded("modernbert-reward"), Vec::new());
    for (profile, tolerance) in [("int8", 0.04), ("fp8", 0.1), ("int4", 0.2)] {
        let out = TempDir::new().unwrap();
        let artifact = out.path().to_str().unwrap();
        let made =
            succeed(&mut gauntlet(&["quantize", model.name(), "--profile", profile, "--json", "--out", artifact]))
                .await;
        losses.push(json_of(&made)["report"]["mean_kl"].as_f64().unwrap());
        stays_close(artifact, "tiny/modernbert-reward", tolerance).await;
    }
    assert!(losses[0] < losses[2], "{losses:?}");
}

#[tokio::test]
async fn an_adapter_makes_a_reward_model_of_a_masked_language_model() {
    matches_unquantized(&adapter("tiny"), "encoder-adapters/tiny", 1e-4).await;
    stays_close_as_an_artifact(&adapter("tiny"), "encoder-adapters/tiny", 0.06).await;
}

#[tokio::test]
#[ignore = "downloads 600 MB"]
async fn real_modernbert_base_matches_under_a_random_head() {
    matches_unquantized(&adapter("real"), "encoder-adapters/real", 0.002).await;
    stays_close_as_an_artifact(&adapter("real"), "encoder-adapters/real", 0.06).await;
}

#[tokio::test]
async fn a_masked_language_model_is_only_a_backbone() {
    let (base, chat, out) = (TinyModel::recorded("modernbert-base"), TinyModel::llama(1), TempDir::new().unwrap());
    for args in [
        &["check", base.name()][..],
        &["check", chat.name(), "--reward-model", base.name()],
        &["serve", base.name()],
        &["quantize", base.name(), "--out", out.path().to_str().unwrap()],
    ] {
        let said = fail(&mut gauntlet(args)).await;
        assert!(said.contains("ModernBertForMaskedLM") && said.contains("train-reward"), "{said}");
    }
}

#[tokio::test]
async fn a_scorer_trained_on_an_encoder_scores_the_same_alone_in_a_batch_and_as_an_artifact() {
    for backbone in [TinyModel::recorded("modernbert-base"), TinyModel::cross_encoder(9)] {
        let folder = trained(&backbone).await;
        let [head, artifact] = ["head", "artifact"].map(|name| folder.path().join(name).display().to_string());
        let served = scores(&Server::serve(&[&head, "--profile", "int8"]).await).await;
        assert!(served[0] > served[1], "{served:?}");

        succeed(&mut gauntlet(&["quantize", &head, "--out", &artifact])).await;
        let server = Server::serve(&[&artifact]).await;
        assert_eq!(scores(&server).await, served);
        // These are too many for one batch, and the last is the reply that was served second.
        let mut candidates = vec!["the ".repeat(40); 15];
        candidates.push("NO WAY 12345 NEVER".into());
        let request = ScoreRequest::of(&chat_request(""), candidates);
        assert_eq!(server.channel.inference().score(request).await.unwrap().into_inner().scores[15], served[1]);
    }
}
