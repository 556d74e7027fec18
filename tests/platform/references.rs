//! Every architecture against what `tests/reference/record.py` recorded from `transformers`.

use std::sync::LazyLock;

use gauntlet_proto::json::from_value;
use gauntlet_proto::v1::{ChatRequest, DecideRequest, GenerationParams, ScoreRequest};
use gauntlet_testkit::{TinyModel, recorded_model};
use serde_json::{Value, json};

use crate::support::*;

static RECORDED: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(include_str!("../data/transformers.json")).unwrap());

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn differences(ours: impl IntoIterator<Item = f64>, theirs: &Value) -> Vec<f64> {
    let ours: Vec<_> = ours.into_iter().collect();
    assert_eq!(ours.len(), list(theirs).len());
    ours.iter().zip(list(theirs)).map(|(ours, theirs)| (ours - theirs.as_f64().unwrap()).abs()).collect()
}

/// How far each log-probability or reward is from the recorded one.
pub async fn output_errors(server: &Server, recorded: &Value) -> Vec<f64> {
    output_errors_of("", server, recorded).await
}

/// The same, for one of the models that a server has.
pub async fn output_errors_of(model: &str, server: &Server, recorded: &Value) -> Vec<f64> {
    let mut errors = Vec::new();
    for prompt in list(&recorded["prompts"]) {
        let body = json!({"model": model, "prompt": prompt["text"], "max_tokens": 0, "echo": true, "logprobs": 1, "return_tokens_as_token_ids": true});
        let ours = server.complete(body).await["choices"][0]["logprobs"].take();
        assert_eq!(ours["tokens"], list(&prompt["ids"]).iter().map(|id| format!("token_id:{id}")).collect::<Value>());
        let number = |value: &Value| value.as_f64().unwrap();
        let highest = |top: &Value| top.as_object().unwrap().values().map(number).fold(f64::MIN, f64::max);
        errors.extend(differences(list(&ours["token_logprobs"])[1..].iter().map(number), &prompt["logprobs"]));
        errors.extend(differences(list(&ours["top_logprobs"])[1..].iter().map(highest), &prompt["highest"]));
    }
    for (history, rewards) in list(&RECORDED["histories"]).iter().zip(list(&recorded["rewards"])) {
        let request: ScoreRequest =
            from_value(&json!({"chat_history": history, "candidates": recorded["candidates"]})).unwrap();
        errors
            .extend(differences(server.channel.inference().score(request).await.unwrap().into_inner().scores, rewards));
    }
    errors
}

async fn decision_errors(server: &Server, recorded: &Value) -> Vec<f64> {
    let Some(request) = recorded.get("decide") else { return Vec::new() };
    let request: DecideRequest = from_value(request).unwrap();
    let decisions = server.channel.inference().decide(request).await.unwrap().into_inner().decisions;
    assert_eq!(decisions.len(), list(&recorded["probabilities"]).len());
    let pairs = decisions.into_iter().zip(list(&recorded["probabilities"]));
    pairs.flat_map(|(ours, theirs)| differences(ours.options.iter().map(|option| option.probability), theirs)).collect()
}

pub async fn matches_unquantized(model: &str, name: &str, tolerance: f64) {
    let (server, recorded) = (Server::serve(&[model, "--profile", "none"]).await, &RECORDED["models"][name]);
    let errors = [output_errors(&server, recorded).await, decision_errors(&server, recorded).await];
    let [outputs, decisions] = errors.map(|errors| errors.into_iter().fold(0.0, f64::max));
    println!("{name}: outputs are at most {outputs:.6} away, and decisions {decisions:.6}");
    assert!(outputs <= tolerance && decisions <= tolerance, "{name}");

    if let Some(chat) = recorded.get("chat") {
        let params = GenerationParams {
            temperature: Some(0.0),
            max_output_tokens: Some(32),
            max_input_tokens: Some(900),
            ..Default::default()
        };
        let request = ChatRequest { generation_params: Some(params), ..from_value(&RECORDED["chat"]).unwrap() };
        let ours = server.channel.inference().chat(request).await.unwrap().into_inner();
        assert_eq!(&json!({"model_input": ours.model_input, "reply": ours.reply}), chat, "{name}");
    }
}

pub async fn stays_close_as_an_artifact(model: &str, name: &str, tolerance: f64) {
    let folder = tempfile::tempdir().unwrap();
    let artifact = folder.path().to_str().unwrap();
    succeed(&mut gauntlet(&["quantize", model, "--out", artifact])).await;
    stays_close(artifact, name, tolerance).await;
}

pub async fn stays_close(artifact: &str, name: &str, tolerance: f64) {
    let (server, recorded) = (Server::serve(&[artifact]).await, &RECORDED["models"][name]);
    let errors = [output_errors(&server, recorded).await, decision_errors(&server, recorded).await].concat();
    let mean = errors.iter().sum::<f64>() / errors.len() as f64;
    println!("{name}: int8 is {mean:.4} away on average");
    assert!(mean > 0.0 && mean < tolerance, "{name}");
}

#[tokio::test]
async fn a_tiny_checkpoint_of_every_family_matches() {
    let names: Vec<_> =
        RECORDED["models"].as_object().unwrap().keys().filter(|name| name.starts_with("tiny/")).collect();
    assert_eq!(names.len(), 40);
    for name in names {
        let folder = recorded_model(&name["tiny/".len()..]);
        matches_unquantized(folder.to_str().unwrap(), name, 1e-4).await;
        stays_close_as_an_artifact(folder.to_str().unwrap(), name, 0.06).await;
    }
}

#[tokio::test]
async fn a_config_as_transformers_4_wrote_it_means_the_same() {
    for name in ["llama-3", "llama-linear", "llama-yarn", "qwen2", "gemma2"] {
        let model = TinyModel::recorded(name);
        let mut config: Value =
            serde_json::from_slice(&std::fs::read(model.path().join("config.json")).unwrap()).unwrap();
        let fields = config.as_object_mut().unwrap();
        fields.remove("layer_types");
        let mut rope = fields.remove("rope_parameters").unwrap();
        config["rope_theta"] = rope.as_object_mut().unwrap().remove("rope_theta").unwrap();
        rope["type"] = rope.as_object_mut().unwrap().remove("rope_type").unwrap();
        config["rope_scaling"] = if rope["type"] == "default" { Value::Null } else { rope };
        model.write("config.json", config.to_string());
        matches_unquantized(model.name(), &format!("tiny/{name}"), 1e-4).await;
    }
}

#[tokio::test]
async fn an_unquantized_artifact_keeps_gpt2s_transposed_weights() {
    let (source, folder) = (recorded_model("gpt2"), tempfile::tempdir().unwrap());
    let artifact = folder.path().to_str().unwrap();
    succeed(&mut gauntlet(&["quantize", source.to_str().unwrap(), "--profile", "none", "--out", artifact])).await;
    matches_unquantized(artifact, "tiny/gpt2", 1e-4).await;
}

#[tokio::test]
async fn an_artifact_of_each_earlier_format_version_is_served_and_can_be_a_source() {
    for old in ["../format-1", "../format-2"].map(recorded_model) {
        stays_close(old.to_str().unwrap(), "tiny/llama-3", 0.06).await;
        stays_close_as_an_artifact(old.to_str().unwrap(), "tiny/llama-3", 0.06).await;
    }
}

#[tokio::test]
#[ignore = "downloads 2.7 GB"]
async fn real_granite_with_experts_matches() {
    const GRANITE: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";
    matches_unquantized(GRANITE, GRANITE, 0.002).await;
}

macro_rules! real_models {
    ($($(#[$attribute:meta])* $test:ident: $name:literal,)*) => {$(
        #[tokio::test]
        $(#[$attribute])*
        async fn $test() {
            matches_unquantized($name, $name, 0.002).await;
            stays_close_as_an_artifact($name, $name, 0.06).await;
        }
    )*};
}

real_models! {
    real_smollm2_135m_instruct_matches: "HuggingFaceTB/SmolLM2-135M-Instruct",
    real_minilm_matches: "cross-encoder/ms-marco-MiniLM-L6-v2",
    #[ignore = "downloads 720 MB"]
    real_smollm2_360m_instruct_matches: "HuggingFaceTB/SmolLM2-360M-Instruct",
    #[ignore = "downloads 270 MB"]
    real_smollm2_135m_matches: "HuggingFaceTB/SmolLM2-135M",
    #[ignore = "downloads 550 MB"]
    real_gpt2_matches: "openai-community/gpt2",
    #[ignore = "downloads 350 MB"]
    real_distilgpt2_matches: "distilbert/distilgpt2",
    #[ignore = "downloads 270 MB"]
    real_distilbert_matches: "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}
