//! Decision 2.0 packages through the whole chain, against what `tests/reference/decision.py` recorded.

use std::os::unix::fs::symlink;
use std::sync::LazyLock;

use gauntlet_proto::v1::*;
use gauntlet_testkit::{TinyModel, Weights, scale_tensor};
use serde_json::{Value, json};
use tempfile::TempDir;
use tonic::Code;

use crate::decide::decide;
use crate::mock_hub::Hub;
use crate::support::*;
use crate::system_one::{answered, post};

const MANIFEST: &str = "MODEL_MANIFEST.json";
const DECISION_CONFIG: &str = "decision_config.json";
const HEAD: &str = "decision_head.safetensors";

static RECORDED: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(include_str!("../data/decision.json")).unwrap());

/// The largest difference between two numbers in the same place. Anything else that differs counts as 1.
fn distance(ours: &Value, theirs: &Value) -> f64 {
    match (ours, theirs) {
        (Value::Number(_), Value::Number(_)) => (ours.as_f64().unwrap() - theirs.as_f64().unwrap()).abs(),
        (Value::Object(ours), Value::Object(theirs)) if ours.len() == theirs.len() => {
            theirs.iter().map(|(key, theirs)| distance(&ours[key], theirs)).fold(0.0, f64::max)
        }
        _ => f64::from(ours != theirs),
    }
}

/// Each recorded answer, with the server's.
async fn answers(server: &Server, package: &str) -> Vec<(Value, &'static Value)> {
    let mut pairs = Vec::new();
    for (index, body) in RECORDED["bodies"].as_array().unwrap().iter().enumerate() {
        let (ours, theirs) = (answered(server, body.as_str().unwrap()).await, &RECORDED["responses"][package][index]);
        assert_eq!(ours["usage"]["input_tokens"], theirs["input_tokens"]);
        let [our_names, names] =
            [&ours, theirs].map(|it| Vec::from_iter(it["answers"].as_object().unwrap().keys().cloned()));
        assert_eq!(our_names, names);
        pairs.extend(names.iter().map(|name| (ours["answers"][name].clone(), &theirs["answers"][name])));
    }
    pairs
}

async fn assert_matches(server: &Server, package: &str) {
    for (ours, theirs) in answers(server, package).await {
        assert!(distance(&ours, theirs) < 1e-4, "{package}: {ours} is not {theirs}");
    }
}

#[tokio::test]
async fn each_package_answers_as_the_reference_does() {
    let base = TinyModel::decision("base");
    for (name, flags) in [("qwen3", &[][..]), ("qwen3.5", &[]), ("adapter", &["--base", base.name()])] {
        let package = TinyModel::decision(name);
        assert_matches(&Server::serve(&[&[package.name()], flags].concat()).await, name).await;
    }
}

#[tokio::test]
async fn a_package_on_the_hub_is_checked_without_its_weights_and_then_served() {
    let (hub, adapter) = (Hub::start().await, TinyModel::decision("adapter"));
    let commit = hub.push("base", TinyModel::decision("base").path());
    adapter.set(MANIFEST, "base", json!({"repo_id": "org/base", "revision": commit}));
    hub.push("adapter", adapter.path());
    hub.push("qwen3", TinyModel::decision("qwen3").path());
    hub.push("qwen3.5", TinyModel::decision("qwen3.5").path());

    let report = json_of(&succeed(&mut hub.gauntlet(&["check", "org/qwen3", "--json"])).await);
    assert_eq!([&report["role"], &report["model_info"]["architecture"]], ["decision model", "Decision2Model"]);
    assert_eq!((&report["model_info"]["context_tokens"], &report["warnings"]), (&json!(1024), &json!([])));
    assert!(!hub.cached("qwen3", "backbone/model.safetensors").exists());
    let report = json_of(&succeed(&mut hub.gauntlet(&["check", "org/adapter", "--json"])).await);
    assert_eq!(report["model_info"]["base"], format!("org/base@{commit}"));
    for name in ["qwen3", "qwen3.5", "adapter"] {
        let mut serve = hub.gauntlet(&["serve", &format!("org/{name}")]);
        assert_matches(&Server::start(serve.env("GAUNTLET_LOG", "error")).await, name).await;
    }
}

#[tokio::test]
async fn every_profile_makes_an_artifact_that_keeps_the_head_and_passes_a_gate_on_its_answers() {
    let (base, out) = (TinyModel::decision("base"), TempDir::new().unwrap());
    let mut losses = Vec::new();
    for (name, profile, tolerance) in
        [("qwen3", "none", 1e-4), ("qwen3", "int8", 0.03), ("adapter", "fp8", 0.1), ("adapter", "int4", 0.25)]
    {
        let (package, artifact) = (TinyModel::decision(name), out.path().join(profile));
        let mut quantize =
            gauntlet(&["quantize", package.name(), "--profile", profile, "--max-mean-kl", "1", "--json", "--out"]);
        quantize.arg(&artifact).args(["--base", base.name()].iter().filter(|_| name == "adapter"));
        let report = json_of(&succeed(&mut quantize).await)["report"].take();
        losses.push(report["mean_kl"].as_f64().unwrap());
        for file in [HEAD, DECISION_CONFIG] {
            assert_eq!(std::fs::read(artifact.join(file)).unwrap(), std::fs::read(package.path().join(file)).unwrap());
        }
        drop(package);
        let pairs = answers(&Server::serve(&[artifact.to_str().unwrap()]).await, name).await;
        let field = |it: &Value| if it["type"] == "noul" { "noul" } else { "probabilities" };
        let total: f64 = pairs.iter().map(|(ours, theirs)| distance(&ours[field(ours)], &theirs[field(ours)])).sum();
        assert!(total / (pairs.len() as f64) < tolerance, "{profile}: {total}");
    }
    assert!(losses[0] < 1e-6 && losses[1] > 1e-6 && losses.is_sorted(), "{losses:?}");

    let (artifact, package) = (out.path().join("int8"), TinyModel::decision("qwen3"));
    std::fs::copy(TinyModel::decision("qwen3.5").path().join(HEAD), artifact.join(HEAD)).unwrap();
    let said = fail(gauntlet(&["serve", "--listen", "127.0.0.1:0"]).arg(&artifact)).await;
    assert!(said.contains("decision_head.safetensors does not match its hash"), "{said}");

    // The backbone is as it was, so only a gate that reads the head can see the loss.
    std::fs::remove_file(artifact.join("gauntlet.json")).unwrap();
    let mut measure = gauntlet(&["quantize", artifact.to_str().unwrap(), "--reference-model", package.name(), "--out"]);
    let output = measure.arg(out.path().join("refused")).output().await.unwrap();
    assert!(!output.status.success() && stderr(&output).contains("int8 loses too much"), "{}", stderr(&output));
}

#[tokio::test]
async fn many_questions_compute_their_state_once_and_another_client_gets_a_turn() {
    let question = |number: usize| json!({"text": format!("{number}?"), "yes_no": {}});
    for name in ["qwen3", "qwen3.5"] {
        let (package, state) = (TinyModel::decision(name), "zq ".repeat(170));
        let server = Server::serve(&[package.name(), "--kv-cache-mib", "1"]).await;
        let many = decide(&server, json!({"state": state, "questions": (0..512).map(question).collect::<Value>()}));
        let other = async {
            let running = async || {
                let load =
                    server.channel.inference().get_replica(GetReplicaRequest::default()).await.unwrap().into_inner();
                (load.kv_blocks_used > 0).then_some(())
            };
            eventually("the questions ran", running).await;
            decide(&server, json!({"state": "Another.", "questions": [question(0)]})).await.unwrap().usage.unwrap()
        };
        let (all, other) = tokio::join!(many, other);
        let (all, alone) = (all.unwrap(), Server::serve(&[package.name()]).await);
        let usage = all.usage.unwrap();
        assert!(other.queue_seconds + other.compute_seconds < usage.compute_seconds / 2.0, "{other:?} {usage:?}");
        let one = decide(&alone, json!({"questions": [question(511)]})).await.unwrap().usage.unwrap().input_tokens;
        assert!(usage.input_tokens - usage.cached_tokens < 520 + 512 * one, "{name}: {usage:?}");
        for number in [511, 100, 0] {
            let one = decide(&alone, json!({"state": state, "questions": [question(number)]})).await.unwrap();
            assert_eq!(one.decisions, all.decisions[number..=number]);
        }
    }
}

#[tokio::test]
async fn decide_asks_what_system_one_does_and_refuses_what_the_model_was_not_trained_on() {
    let package = TinyModel::decision("qwen3");
    let (server, recorded) = (Server::serve(&[package.name()]).await, &RECORDED["responses"]["qwen3"][0]["answers"]);
    let questions = json!([{"yes_no": {"yes": "The customer is angry"}}, {"text": "How many stars?", "score": {"min": 1, "max": 5}}]);
    let DecideResponse { decisions, first_model_input, .. } =
        decide(&server, json!({"questions": questions})).await.unwrap();
    assert!(distance(&decisions[0].options[0].probability.into(), &recorded["angry"]["noul"]) < 1e-4);
    assert!(distance(&(decisions[1].expected_score() - 1.0).into(), &recorded["stars"]["score"]) < 1e-4);
    assert!(first_model_input.contains("\n<option>\n{\"description\":\"No\",\"key\":\"false\"}\n</option>\n<option>"));

    for (state, question, expected) in [
        ("", json!({"yes_no": {}}), "questions[0]: "),
        ("", json!({"score": {"max": 10}}), "questions[0]: "),
        ("", json!({"score": {"max": 2, "descriptions": ["Low"]}}), "questions[0].score.descriptions: "),
        (&"z".repeat(1000), json!({"score": {"max": 2}}), "state: with questions[0], it has more than the 1024"),
        (&"z".repeat(3 << 20), json!({"score": {"max": 2}}), "state: with questions[0], it has more than the 1024"),
    ] {
        let status = decide(&server, json!({"state": state, "questions": [question]})).await.unwrap_err();
        assert!(status.code() == Code::InvalidArgument && status.message().starts_with(expected), "{status}");
    }
    assert_eq!(server.channel.inference().chat(chat_request("")).await.unwrap_err().code(), Code::FailedPrecondition);
}

#[tokio::test]
async fn a_backbone_that_computes_nan_fails_the_request() {
    let package = TinyModel::decision("qwen3");
    scale_tensor(&package.path().join("backbone"), "norm.weight", f32::NAN);
    let (status, _) = post(&Server::serve(&[package.name()]).await, RECORDED["bodies"][0].as_str().unwrap()).await;
    assert_eq!(status, 500);
}

#[tokio::test]
async fn a_package_that_we_would_misread_is_refused_by_name() {
    let refusal = async |package: &TinyModel| fail(&mut gauntlet(&["check", package.name()])).await;
    for (file, field, value, expected) in [
        ("config.json", "format_version", json!(3), "format_version"),
        (MANIFEST, "profile", json!("encoder-marker"), "profile"),
        (MANIFEST, "profile", json!("qwen-adapter"), "checkpoint_format"),
        (MANIFEST, "max_input_tokens", json!(0), "max_input_tokens"),
        (MANIFEST, "score_bias", json!({"offsets": {"3": [0.1]}}), "3 levels"),
        (MANIFEST, "calibration", json!({"file": "../calibration.json"}), "../calibration.json is missing"),
        ("calibration.json", "model_sha256", json!("b"), "model_sha256"),
        ("calibration.json", "temperature_by_type", json!({"choice": 1, "noul": 0, "score": 1}), "noul"),
        (DECISION_CONFIG, "prompt_version", json!("v2"), "prompt_version"),
        (DECISION_CONFIG, "architecture", json!("qwen3.5-text-endpoints-global-query-shared-bilinear-mlp"), "backbone"),
        (DECISION_CONFIG, "head_variant", json!("per_type"), "head_variant"),
        (DECISION_CONFIG, "dec_residual", json!({}), "dec_residual"),
        (DECISION_CONFIG, "readout", json!("label_token"), "readout"),
        (DECISION_CONFIG, "head_dim", json!(13), "key.weight"),
        ("backbone/config.json", "model_type", json!("llama"), "model_type"),
    ] {
        let package = TinyModel::decision("qwen3");
        package.set(file, field, value);
        let said = refusal(&package).await;
        assert!(said.contains(expected), "{said}");
    }
    let package = TinyModel::decision("qwen3");
    let mut head = package.tensors_in(HEAD);
    head.insert("gate.weight".into(), Weights { shape: vec![1], values: vec![1.0] });
    package.write_tensors(HEAD, &head);
    assert!(refusal(&package).await.contains("gate.weight"));
}

#[tokio::test]
async fn a_package_is_no_submission_and_its_subfolders_keep_to_the_allowed_folders() {
    let [package, linked, outside] = ["qwen3"; 3].map(TinyModel::decision);
    let (weights, chat) = ("backbone/model.safetensors", TinyModel::llama(1));
    std::fs::remove_file(linked.path().join(weights)).unwrap();
    symlink(outside.path().join(weights), linked.path().join(weights)).unwrap();
    let folders = [&package, &linked, &chat].map(TinyModel::name).join(",");
    let platform = Platform::start(&[("GAUNTLET_MODEL_FOLDERS", &folders)]).await;
    for (model, expected) in [
        (&package, "it is a decision model, not a chat model"),
        (&chat, "it is a decision model, not a reward model"),
        (&linked, "its model.safetensors is a link"),
    ] {
        let spec =
            SubmissionSpec { model: model.name().into(), reward_model: package.name().into(), ..Default::default() };
        let request = CreateSubmissionRequest { spec: Some(spec), ..Default::default() };
        let id = platform.server.channel.intake().create_submission(request).await.unwrap().into_inner().id;
        let cause = eventually("it failed", async || platform.submission(&id).await.failure).await.cause;
        assert!(cause.contains(expected), "{cause}");
    }
}

#[tokio::test]
async fn a_package_has_another_revision_once_its_backbone_changes() {
    let package = TinyModel::decision("qwen3");
    let revision = async || {
        json_of(&succeed(&mut gauntlet(&["check", package.name(), "--json"])).await)["model_info"]["revision"].take()
    };
    let before = revision().await;
    package.set("backbone/config.json", "rms_norm_eps", json!(0.001));
    assert_ne!(revision().await, before);
}
