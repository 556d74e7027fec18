//! PEFT adapters, against what `tests/reference/adapters.py` recorded from `peft`.

use std::sync::LazyLock;

use gauntlet_proto::json::from_value;
use gauntlet_testkit::{TinyModel, Weights, recorded_model};
use serde_json::{Value, json};

use crate::mock_hub::Hub;
use crate::references::{output_errors, output_errors_of};
use crate::support::*;

const WEIGHTS: &str = "adapter_model.safetensors";
const CONFIG: &str = "adapter_config.json";

static RECORDED: LazyLock<Value> = LazyLock::new(|| serde_json::from_str(include_str!("../data/peft.json")).unwrap());

fn adapter(name: &str) -> String {
    recorded_model(&format!("../adapters/{name}")).to_str().unwrap().into()
}

async fn worst_error(server: &Server, name: &str) -> f64 {
    let recorded = &RECORDED[name];
    let Some(reward) = recorded["reward"][0].as_f64() else {
        return output_errors(server, recorded).await.into_iter().reduce(f64::max).unwrap();
    };
    let request =
        json!({"chat_history": [{"sender": "User", "message": "Hello"}], "candidates": [recorded["candidate"]]});
    let request: gauntlet_proto::v1::ScoreRequest = from_value(&request).unwrap();
    (server.channel.inference().score(request).await.unwrap().into_inner().scores[0] - reward).abs()
}

#[tokio::test]
async fn every_kind_of_adapter_gives_what_peft_does_when_served_and_as_an_artifact() {
    assert_eq!(RECORDED.as_object().unwrap().len(), 23);
    for name in RECORDED.as_object().unwrap().keys() {
        let (adapter, folder) = (adapter(name), tempfile::tempdir().unwrap());
        let error = worst_error(&Server::serve(&[&adapter]).await, name).await;
        assert!(error < 1e-4, "{name}: {error}");
        // With random weights, rounding can flip a router's choice or a DeltaNet's output for some token.
        let profiles = if name.starts_with("experts") || name.starts_with("hybrid") { 1 } else { 2 };
        for (profile, tolerance) in [("none", 1e-4), ("int8", 0.3)].into_iter().take(profiles) {
            let artifact = folder.path().join(profile);
            succeed(gauntlet(&["quantize", &adapter, "--profile", profile, "--out"]).arg(&artifact)).await;
            let error = worst_error(&Server::serve(&[artifact.to_str().unwrap()]).await, name).await;
            assert!(error < tolerance, "{name} as {profile}: {error}");
        }
    }
}

#[tokio::test]
async fn plain_lora_gives_what_peft_does_beside_its_base_and_any_other_kind_is_refused() {
    let mut shared = Vec::new();
    for (name, recorded) in RECORDED.as_object().unwrap().iter().filter(|(name, _)| !name.ends_with("reward")) {
        let config: Value =
            serde_json::from_slice(&std::fs::read(format!("{}/{CONFIG}", adapter(name))).unwrap()).unwrap();
        let base = recorded_model(config["base_model_name_or_path"].as_str().unwrap().rsplit('/').next().unwrap());
        let args = [base.to_str().unwrap(), "--adapter", &format!("it={}", adapter(name))];
        if !["gpt2", "lora", "patterns"].contains(&name.as_str()) {
            let output = gauntlet(&["serve", "--listen", "127.0.0.1:0"]).args(args).output().await.unwrap();
            assert!(stderr(&output).contains("cannot share"), "{name}: {}", stderr(&output));
            continue;
        }
        let server = Server::serve(&args).await;
        let worst = async |model| output_errors_of(model, &server, recorded).await.into_iter().fold(0.0, f64::max);
        assert!(worst("it").await < 1e-4 && worst("").await > 0.01, "{name}");
        assert_eq!(server.post_completion(&json!({"model": "typo", "prompt": "a"})).await.status(), 404);
        shared.push(name);
    }
    assert_eq!(shared.len(), 3);
}

#[tokio::test]
async fn an_adapter_beside_any_family_scores_a_prompt_as_its_merged_form_does() {
    for family in ["gemma3", "granite-moe", "qwen3-moe", "qwen3.5", "qwen3.5-moe", "smollm3"] {
        let base = recorded_model(family);
        let adapter = TinyModel::lora(&base, 1, 4);
        let merged = Server::serve(&[adapter.name()]).await;
        let shared = Server::serve(&[base.to_str().unwrap(), "--adapter", &format!("it={}", adapter.name())]).await;
        let logprobs = async |server: &Server, model: &str| {
            let body =
                json!({"model": model, "prompt": "Hello there, you", "max_tokens": 0, "echo": true, "logprobs": 0});
            let all = server.complete(body).await["choices"][0]["logprobs"]["token_logprobs"].take();
            Vec::from_iter(all.as_array().unwrap().iter().filter_map(Value::as_f64))
        };
        let expected = logprobs(&merged, "").await;
        let worst = |found: Vec<f64>| found.iter().zip(&expected).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max);
        let (with, without) = (worst(logprobs(&shared, "it").await), worst(logprobs(&shared, "").await));
        assert!(with < 1e-3 && without > 0.01, "{family}: {with} {without}");
    }
}

#[tokio::test]
async fn tensor_names_as_other_trainers_write_them_mean_the_same() {
    let renames: [fn(&str) -> Option<String>; 5] = [
        |name| Some(name.replace("A.weight", "A.default.weight").replace("save.weight", "save.default.weight")),
        |name| (!name.ends_with("tokens.weight") && !name.ends_with("head.weight")).then(|| name.into()),
        |name| (!name.contains("module")).then(|| name.replace("base_model.model.", "")),
        |name| Some(name.replace("base_model.model.", "_orig_mod.base_model.model._orig_mod.")),
        |name| {
            Some(
                name.replace(".self_attn", "._checkpoint_wrapped_module.self_attn").replace(".model.model.", ".model."),
            )
        },
    ];
    let base = recorded_model("llama-3");
    for (index, rename) in renames.into_iter().enumerate() {
        let model = TinyModel::adapter("resized-saved");
        let renamed = model.tensors_in(WEIGHTS).into_iter().filter_map(|(name, values)| Some((rename(&name)?, values)));
        model.write_tensors(WEIGHTS, &renamed.collect());
        let server = Server::serve(&[model.name(), "--base", base.to_str().unwrap()]).await;
        assert!(worst_error(&server, "resized-saved").await < 1e-4, "{index}");
    }
}

/// Rewrites the factors of five fused experts as `peft` stored the same update before 0.19.1.
fn transposed([a, b]: [&Weights; 2]) -> [Weights; 2] {
    let (outputs, ranks, inputs) = (b.shape[0], a.shape[0], a.shape[1]);
    let (column_of, row_of) = (|row| row % (ranks / 5) * 5 + row / (ranks / 5), |at| at % 5 * (ranks / 5) + at / 5);
    let new_a = (0..ranks * outputs).map(|at| b.values[at % outputs * ranks + column_of(at / outputs)]);
    let new_b = (0..inputs * ranks).map(|at| a.values[row_of(at % ranks) * inputs + at / ranks]);
    [
        Weights { shape: vec![ranks, outputs], values: new_a.collect() },
        Weights { shape: vec![inputs, ranks], values: new_b.collect() },
    ]
}

#[tokio::test]
async fn fused_experts_as_older_releases_saved_them_mean_the_same() {
    let model = TinyModel::adapter("experts-granite");
    let mut tensors = model.tensors_in(WEIGHTS);
    for layer in 0..2 {
        let name = |module: &str, side| {
            format!("base_model.model.model.layers.{layer}.block_sparse_moe.{module}.lora_{side}.weight")
        };
        for (now, then) in
            [("experts.base_layer", "input_linear"), ("experts", "output_linear"), ("router", "router.layer")]
        {
            let factors = ["A", "B"].map(|side| tensors.remove(&name(now, side)).unwrap());
            let factors = if now == "router" { factors } else { transposed(factors.each_ref()) };
            tensors.extend(["A", "B"].map(|side| name(then, side)).into_iter().zip(factors));
        }
    }
    model.write_tensors(WEIGHTS, &tensors);
    model.set(CONFIG, "target_parameters", json!(["input_linear.weight", "output_linear.weight"]));
    model.set(CONFIG, "peft_version", Value::Null);
    let server = Server::serve(&[model.name(), "--base", recorded_model("granite-moe").to_str().unwrap()]).await;
    assert!(worst_error(&server, "experts-granite").await < 1e-4);
}

#[tokio::test]
async fn fused_experts_that_cannot_be_told_apart_are_refused_by_name() {
    for (field, value, named) in [
        ("target_parameters", json!(["router.weight"]), "experts.lora_A"),
        ("target_parameters", json!(["down_proj"]), "experts.base_layer.lora_A"),
        ("target_parameters", json!(["gate_up_proj"]), "experts.lora_A"),
        ("rank_pattern", json!({"down_proj": 3}), "experts.lora_A"),
        ("lora_B_layout", json!("grouped_by_expert"), "lora_B_layout"),
        ("auto_mapping", json!({"unsloth_fixed": true}), "lora_B_layout"),
    ] {
        let model = TinyModel::adapter("experts-granite");
        model.set(CONFIG, field, value);
        let said = fail(gauntlet(&["check", model.name(), "--base"]).arg(recorded_model("granite-moe"))).await;
        assert!(said.contains(named), "{field}: {said}");
    }
}

#[tokio::test]
async fn changes_to_a_vision_tower_are_left_out_with_a_warning_and_are_not_enough() {
    let (model, base) = (TinyModel::adapter("hybrid"), recorded_model("qwen3.5"));
    let check = || gauntlet(&["check", model.name(), "--json", "--base", base.to_str().unwrap()]);
    let warnings = json_of(&succeed(&mut check()).await)["warnings"].to_string();
    assert!(warnings.contains("model.visual.blocks.0.attn.proj.lora_A"), "{warnings}");
    let mut tensors = model.tensors_in(WEIGHTS);
    tensors.retain(|name, _| name.contains("visual"));
    model.write_tensors(WEIGHTS, &tensors);
    assert!(fail(&mut check()).await.contains(WEIGHTS));
}

#[tokio::test]
async fn what_cannot_be_merged_is_refused_by_name() {
    let base = recorded_model("llama-3");
    let refusal = async |model: &TinyModel| fail(gauntlet(&["check", model.name(), "--base"]).arg(&base)).await;
    for (field, value, named) in [
        ("peft_type", json!("IA3"), "IA3"),
        ("init_lora_weights", json!("pissa_niter_4"), "pissa"),
        ("layer_replication", json!([[0, 2], [1, 2]]), "layer_replication"),
        ("alora_invocation_tokens", json!([5]), "alora_invocation_tokens"),
        ("use_newlora", json!(true), "use_newlora"),
        ("lora_bias", json!(true), "lora_bias"),
        ("use_dora", json!(true), "lora_magnitude_vector"),
        ("r", json!(4), "lora_B"),
        ("rank_pattern", json!({"(": 2}), "rank_pattern"),
    ] {
        let model = TinyModel::adapter("lora");
        model.set(CONFIG, field, value);
        let said = refusal(&model).await;
        assert!(said.contains(named), "{said}");
    }

    let (model, tensors) = (TinyModel::adapter("lora"), TinyModel::adapter("lora").tensors_in(WEIGHTS));
    let deeper = tensors.iter().map(|(name, values)| (name.replace("layers.1", "layers.7"), values.clone()));
    model.write_tensors(WEIGHTS, &deeper.collect());
    assert!(refusal(&model).await.contains("layers.7"));
    model.write_tensors(WEIGHTS, &Default::default());
    assert!(refusal(&model).await.contains(WEIGHTS));
    std::fs::rename(model.path().join(WEIGHTS), model.path().join("adapter_model.bin")).unwrap();
    assert!(refusal(&model).await.contains("pickle"));

    let model = TinyModel::adapter("lora");
    model.set(CONFIG, "base_model_name_or_path", json!("/another/machine/base"));
    assert!(fail(&mut gauntlet(&["check", model.name()])).await.contains("--base"));
    let quantized = fail(gauntlet(&["check", model.name(), "--base"]).arg(recorded_model("../format-1"))).await;
    assert!(quantized.contains("quantized"), "{quantized}");
}

#[tokio::test]
async fn an_adapter_beside_whole_weights_needs_its_base_named() {
    let (model, adapter) = (TinyModel::recorded("llama-3"), TinyModel::adapter("lora"));
    [CONFIG, WEIGHTS].iter().for_each(|file| model.write(file, std::fs::read(adapter.path().join(file)).unwrap()));
    assert!(fail(&mut gauntlet(&["check", model.name()])).await.contains("--base"));
    let server = Server::serve(&[model.name(), "--base", recorded_model("llama-3").to_str().unwrap()]).await;
    assert!(worst_error(&server, "lora").await < 1e-4);
}

#[tokio::test]
async fn an_adapter_and_its_base_come_from_the_hub_and_both_are_pinned() {
    let (hub, adapter) = (Hub::start().await, TinyModel::adapter("lora"));
    adapter.set(CONFIG, "base_model_name_or_path", json!("org/base"));
    let [own, base] = [("lora", adapter.path()), ("base", &recorded_model("llama-3"))].map(|it| hub.push(it.0, it.1));
    let info = json_of(&succeed(&mut hub.gauntlet(&["check", "org/lora", "--json"])).await)["model_info"].take();
    assert_eq!([&info["revision"], &info["base"]], [&format!("{own}+{base}+{base}"), &format!("org/base@{base}")]);
    assert!(!hub.cached("lora", WEIGHTS).exists());
    assert!(worst_error(&Server::start(&mut hub.gauntlet(&["serve", "org/lora"])).await, "lora").await < 1e-4);
}
