//! The gate and the artifacts, as a user meets them.

use std::path::Path;

use gauntlet_proto::v1::*;
use gauntlet_testkit::{TinyModel, scale_tensor};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;

use crate::support::*;

fn name(path: &Path) -> &str {
    path.to_str().unwrap()
}

async fn text(command: &mut Command) -> String {
    String::from_utf8(succeed(command).await.stdout).unwrap()
}

async fn logprobs(args: &[&str]) -> Value {
    let body = json!({"prompt": "Hello there", "max_tokens": 0, "echo": true, "logprobs": 1});
    Server::serve(args).await.complete(body).await["choices"][0]["logprobs"].take()
}

#[tokio::test]
async fn serving_an_artifact_is_the_same_as_quantizing_while_loading() {
    let (model, mut seen) = (TinyModel::wide_llama(1), Vec::new());
    for profile in ["int8", "fp8", "int4"] {
        let out = TempDir::new().unwrap();
        let said =
            text(&mut gauntlet(&["quantize", model.name(), "--profile", profile, "--out", name(out.path())])).await;
        for expected in ["Mean KL", "p99 KL", "Top-1 agreement", "Perplexity", "Bits a weight", "model.layers."] {
            assert!(said.contains(expected), "{said}");
        }
        let served = logprobs(&[name(out.path())]).await;
        assert!(served == logprobs(&[model.name(), "--profile", profile]).await && !seen.contains(&served));
        seen.push(served);
    }
}

#[tokio::test]
async fn the_gate_stops_a_submission_and_its_report_is_shown() {
    let (platform, model) = (Platform::start(&[]).await, TinyModel::wide_llama(1));
    let strict = ["--profile", "int4", "--max-mean-kl", "0.001", "--name", "strict", "--watch"];
    let said = stderr(&platform.submit_command(model.name()).args(strict).output().await.unwrap());
    assert!(said.contains("quantize: int4") && said.contains("mean KL 0."), "{said}");
    assert_eq!(platform.submission("strict_v1").await.failure.unwrap().fault(), Fault::Submission);
    assert!(platform.deployments().await.is_empty());

    succeed(platform.submit_command(model.name()).args(["--profile", "auto", "--max-mean-kl", "1", "--watch"])).await;
    let live = platform.submission("tiny-1_v1").await;
    let (artifact, reward) = (live.artifact.unwrap(), live.reward_artifact.unwrap());
    assert_eq!((artifact.quantization.as_str(), artifact.reused, reward.quantization.as_str()), ("int4", true, "int8"));
    let mean_kl = artifact.report.unwrap().mean_kl.unwrap();
    assert!(
        text(&mut platform.command(&["show", "tiny-1_v1"]))
            .await
            .contains(&format!("{mean_kl}, within the limit of 1"))
    );
    assert!(text(&mut platform.command(&["leaderboard"])).await.contains(&format!("int4, KL {mean_kl:.4}")));
}

#[tokio::test]
async fn an_artifact_can_be_submitted_but_a_damaged_copy_is_not_deployed() {
    let (platform, model, out) = (Platform::start(&[]).await, TinyModel::wide_llama(1), TempDir::new().unwrap());
    let artifact = name(out.path());
    let made = json_of(
        &succeed(&mut gauntlet(&["quantize", model.name(), "--profile", "fp8", "--json", "--out", artifact])).await,
    );
    let live = platform.deploy(artifact).await;
    assert_eq!(live.spec.unwrap().quantization, "fp8");
    assert_eq!(live.artifact.unwrap().report.unwrap().mean_kl, made["report"]["mean_kl"].as_f64());

    scale_tensor(out.path(), "model.layers.0.mlp.down_proj.weight_scale", 10.0);
    let refused = async |flags: &[&str]| {
        stderr(&platform.submit_command(artifact).arg("--watch").args(flags).output().await.unwrap())
    };
    assert!(refused(&[]).await.contains("quantize: model.safetensors"));
    assert!(fail(&mut gauntlet(&["serve", artifact, "--listen", "127.0.0.1:0"])).await.contains("hash"));
    std::fs::remove_file(out.path().join("gauntlet.json")).unwrap();
    assert!(refused(&["--reference-model", model.name()]).await.contains("worst layer model.layers.0.mlp.down_proj"));
    assert_eq!(platform.deployments().await.len(), 1);
}

#[tokio::test]
async fn calibration_takes_the_users_conversations_in_any_order() {
    let (platform, model) = (Platform::start(&[]).await, TinyModel::wide_llama(1));
    let mut rows: Vec<_> = (0..30)
        .map(|at| json!({"chat_history": [{"sender": "U", "message": format!("Order {at} is late")}]}).to_string())
        .collect();
    let mut keys = Vec::new();
    for template in ["{message}", "{message}", "You: {message}"] {
        rows.rotate_left(7);
        let file = platform.data.path().join("chats.jsonl");
        std::fs::write(&file, rows.join("\n")).unwrap();
        let flags = ["--profile", "int4", "--calibration", name(&file), "--user-template", template, "--watch"];
        let artifact = json_of(&succeed(platform.submit_command(model.name()).args(flags)).await)["artifact"].take();
        assert!(artifact["report"]["notes"].to_string().contains("calibration tokens"));
        keys.push(artifact["key"].clone());
    }
    assert!(keys[0] == keys[1] && keys[1] != keys[2]);
}

#[tokio::test]
async fn collecting_deletes_only_what_nothing_uses() {
    let (platform, models) = (Platform::start(&[]).await, [1, 2].map(TinyModel::llama));
    let ended = platform.deploy(models[0].name()).await;
    succeed(&mut platform.command(&["teardown", &ended.id])).await;
    let live = platform.deploy(models[1].name()).await;
    let collect = async |flags: &[&str]| {
        json_of(&succeed(platform.command(&["collect", "--json"]).args(flags)).await)["keys"].take()
    };
    let unused = json!([ended.artifact.unwrap().key]);
    assert_eq!(collect(&[]).await, json!([]));
    assert_eq!(collect(&["--min-age", "0", "--dry-run"]).await, unused);
    assert_eq!(collect(&["--min-age", "0"]).await, unused);
    assert_eq!(std::fs::read_dir(platform.data.path().join("artifacts")).unwrap().count(), 2);
    platform.server.channel.inference().chat(chat_request(&live.id)).await.unwrap();
    assert!(!platform.deploy(models[0].name()).await.artifact.unwrap().reused);
}

#[tokio::test]
async fn a_kill_or_a_failed_write_leaves_nothing_that_looks_finished() {
    let (model, parent) = (TinyModel::wide_llama(1), TempDir::new().unwrap());
    let out = parent.path().join("out");
    let args = ["quantize", model.name(), "--out", name(&out)];
    // A process that exceeds the file size limit is killed or, if it ignores SIGXFSZ, gets a write error.
    let limited = |trap: &str| {
        let mut command = Command::new("sh");
        command
            .args([
                "-c",
                &format!("{trap} ulimit -c 0; ulimit -f 40; exec \"$@\""),
                "sh",
                env!("CARGO_BIN_EXE_gauntlet"),
            ])
            .args(args);
        command
    };
    assert_eq!(limited("").output().await.unwrap().status.code(), None);
    assert!(!out.exists() && parent.path().join(".out.partial").exists());
    assert!(fail(&mut limited("trap '' XFSZ;")).await.contains("cannot write the artifact"));
    assert_eq!(std::fs::read_dir(parent.path()).unwrap().count(), 0);
    succeed(&mut gauntlet(&args)).await;
}

#[tokio::test]
async fn a_model_too_narrow_for_any_group_is_still_served_as_int4() {
    let model = TinyModel::recorded("gemma2");
    let server = Server::serve(&[model.name(), "--profile", "int4"]).await;
    let reply = server.complete(json!({"prompt": "a", "max_tokens": 2, "ignore_eos": true})).await;
    assert_eq!(reply["usage"]["completion_tokens"], 2);
}
