//! The CUDA back end's real kernels and host code, on the emulator in `tests/emulator`.

use std::path::Path;
use std::sync::LazyLock;

use gauntlet_proto::v1::*;
use gauntlet_testkit::{TinyModel, recorded_model};
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tokio::process::Command;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use crate::support::*;

/// The barrier before attention fetches its next keys, and the same code without it.
const BARRIER: &str = "__syncthreads();\n        if (first + SharedKv";
const NO_BARRIER: &str = "if (first + SharedKv";

static LIBRARIES: LazyLock<String> = LazyLock::new(|| {
    let build = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/emulator/build");
    let output = std::process::Command::new(build).arg(env!("CARGO_TARGET_TMPDIR")).output().unwrap();
    assert!(output.status.success(), "{}", stderr(&output));
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
});

/// `settings` become the emulator's `EMULATOR_*` variables.
fn emulated(args: &[&str], settings: &[(&str, &str)]) -> Command {
    let mut command = gauntlet(args);
    command.envs([("LD_LIBRARY_PATH", LIBRARIES.as_str()), ("GAUNTLET_DEVICE", "cuda"), ("GAUNTLET_LOG", "warn")]);
    command.envs(settings.iter().map(|(name, value)| (format!("EMULATOR_{name}"), value)));
    command
}

/// The names of the checks that passed, and of those that failed.
async fn selftest(only: &str, settings: &[(&str, &str)]) -> (Vec<String>, Vec<String>) {
    let output = emulated(&["selftest", "--json", "--only", only], settings).output().await.unwrap();
    let report = json_of(&output);
    let names = |passed: bool| {
        let checks = report["checks"].as_array().unwrap().iter().filter(|check| check["passed"] == passed);
        Vec::from_iter(checks.map(|check| check["name"].as_str().unwrap().to_owned()))
    };
    assert_eq!(output.status.success(), names(false).is_empty());
    (names(true), names(false))
}

async fn replica(server: &Server) -> Replica {
    server.channel.inference().get_replica(GetReplicaRequest::default()).await.unwrap().into_inner()
}

#[tokio::test]
async fn every_operation_and_architecture_agrees_with_the_cpu() {
    // These are an H100 with driver 580, and a small card with driver 550.
    for (capability, multiprocessors, driver, only, least) in
        [("90", "132", "13000", "", 270), ("80", "4", "12040", "fp8", 40)]
    {
        let settings = [("CAPABILITY", capability), ("MULTIPROCESSORS", multiprocessors), ("DRIVER", driver)];
        let (passed, failed) = selftest(only, &settings).await;
        assert!(failed.is_empty() && passed.len() >= least, "{} passed, and not {failed:?}", passed.len());
    }
}

#[tokio::test]
async fn each_planted_bug_is_caught_and_the_checks_after_it_still_run() {
    let bugs = [
        ("a missing barrier", "attention causal", BARRIER, NO_BARRIER),
        ("a token that sees the next", "attention causal", "min(tile.end, visible)", "min(tile.end, visible + 1)"),
        (
            "stale values not hidden",
            "attention causal",
            "min(first + row, tile.end - 1), side);\n        copy_later(&stage.sides[side][row][column], from + column, first + row < tile.end",
            "min(first + row, (tile.end - 1) | 15), side);\n        copy_later(&stage.sides[side][row][column], from + column, true",
        ),
        ("a window with one side", "attention local", "p.first_visible[token]", "0"),
        ("another group's scale", "linear int4", "0x2222 * group", "0x2222 * (group / 2)"),
        (
            "fp8 inputs 8% too large",
            "linear fp8",
            "p.input_scales[this_row()] :",
            "1.08f * p.input_scales[this_row()] :",
        ),
        ("a router that is ignored", "MoeForCausalLM none", "= id_of(chosen)", "= rank"),
        ("a fork with the wrong history", "delta net 2x6", "state_in(p, run.from)", "state_in(p, run.to)"),
        (
            "a stage that is read too early",
            "gated int4 70",
            "await_copies();\n                __syncthreads();\n                if (part",
            "await_copies();\n                if (part",
        ),
        ("a split left out", "linear int8", "split < p.splits", "split < 1"),
        (
            "a read past the end",
            "linear int8",
            "min(first_token + 8 * tile + lane() / 4, p.tokens - 1)",
            "first_token + 8 * tile + lane() / 4",
        ),
        (
            "top-k off by one",
            "draws from",
            "floor = reach(radix, tokens, KEY_BITS, top_k,",
            "floor = reach(radix, tokens, KEY_BITS, top_k + (top_k == 40) * 9,",
        ),
    ];
    for (bug, only, right, wrong) in bugs {
        let (passed, failed) = selftest(only, &[("RIGHT", right), ("WRONG", wrong)]).await;
        let (all, _) = selftest(only, &[]).await;
        assert!(!failed.is_empty() && passed.len() + failed.len() == all.len(), "{bug}: {passed:?} {failed:?}");
    }
}

#[tokio::test]
async fn without_a_gpu_auto_says_that_it_took_the_cpu_and_cuda_fails_with_the_cause() {
    let model = TinyModel::llama(1);
    let real = |args: &[&str], device: &str| {
        let mut command = gauntlet(args);
        command.args(["--device", device]).env("CUDA_VISIBLE_DEVICES", "");
        command
    };
    assert!(fail(&mut real(&["serve", model.name()], "cuda")).await.contains("--device: "));
    let said = stderr(&succeed(&mut real(&["selftest", "--only", "norm"], "auto")).await);
    assert!(said.contains("--device auto") && said.contains("CPU"), "{said}");

    for (device, setting, cause) in [
        ("cuda", ("GPUS", ""), "no CUDA-capable device"),
        ("cuda:1", ("GPUS", "8192"), "GPU 1"),
        ("cuda", ("CAPABILITY", "75"), "sm_75"),
        ("auto", ("CAPABILITY", "75"), "--device cpu"),
        ("auto", ("DRIVER", "12020"), "CUDA 12.2"),
        ("auto", ("NVRTC", "12010"), "12.1"),
    ] {
        let said = fail(&mut emulated(&["serve", model.name(), "--device", device], &[setting])).await;
        assert!(said.contains(cause), "{said}");
    }
    let data = tempfile::tempdir().unwrap();
    let mut up = emulated(&["up", "--device", "auto", "--data", data.path().to_str().unwrap()], &[("DRIVER", "12020")]);
    assert!(fail(&mut up).await.contains("CUDA 12.2"));
}

#[tokio::test]
async fn a_product_that_cublas_declines_is_right_and_is_warned_of() {
    let (declines, model) = ([("DECLINES", "64")], TinyModel::llama(1));
    succeed(&mut emulated(&["selftest", "--only", "linear bf16 3x131x37"], &declines)).await;
    // A replica runs that check too, before it finds that this cache is too large.
    let said =
        stderr(&emulated(&["serve", model.name(), "--kv-cache-mib", "99999"], &declines).output().await.unwrap());
    assert!(said.contains("declines") && said.contains("rows=64"), "{said}");
}

#[tokio::test]
async fn a_replica_draws_what_its_logits_say_replays_graphs_and_scores() {
    let (model, reward, replays) =
        (TinyModel::wide_llama(1), TinyModel::cross_encoder(2), NamedTempFile::new().unwrap());
    let args = ["serve", model.name(), "--profile", "int8", "--reward-model", reward.name()];
    let server = Server::start(&mut emulated(&args, &[("REPLAYS", replays.path().to_str().unwrap())])).await;
    std::fs::write(&replays, "").unwrap();

    let mut request = json!({"model": "any", "prompt": Vec::from_iter(20..59), "n": 4, "max_tokens": 24, "seed": 5, "top_k": 8, "frequency_penalty": 0.5, "ignore_eos": true});
    let texts = |reply: Value| Vec::from_iter(reply["choices"].as_array().unwrap().iter().map(|it| it["text"].clone()));
    // A prompt that is computed takes other kernels than one that is cached, so only later requests are alike.
    server.complete(request.clone()).await;
    let on_device = texts(server.complete(request.clone()).await);
    // Each of the two layers is ten launches. Then come a norm, the head, its epilogue and the sampler.
    let launches = std::fs::read_to_string(&replays).unwrap();
    assert!(launches.lines().filter(|&count| count == "24").count() >= 18, "{launches}");
    request["logprobs"] = 0.into();
    assert_eq!(texts(server.complete(request.clone()).await), on_device);
    request["repetition_penalty"] = 3.into();
    let on_host = texts(server.complete(request.clone()).await);
    request["logprobs"].take();
    assert_eq!(texts(server.complete(request).await), on_host);
    assert_ne!(on_host, on_device);
    assert_ne!(on_device[0], on_device[1]);

    let params = GenerationParams { best_of: Some(3), max_output_tokens: Some(4), ..GenerationParams::default() };
    let chat = ChatRequest { generation_params: Some(params), ..chat_request("") };
    let reply = server.channel.inference().chat(chat).await.unwrap().into_inner();
    assert_eq!(reply.candidates.iter().filter(|candidate| candidate.reward.is_some_and(f64::is_finite)).count(), 3);
}

#[tokio::test]
async fn a_hybrid_with_experts_and_a_windowed_model_replay_graphs_and_agree_with_the_cpu() {
    for name in ["qwen3.5-moe", "gemma3"] {
        let (model, replays) = (recorded_model(name), NamedTempFile::new().unwrap());
        let args = [model.to_str().unwrap(), "--profile", "none", "--kv-cache-mib", "16"];
        let mut command = emulated(&["serve"], &[("REPLAYS", replays.path().to_str().unwrap())]);
        let (server, on_cpu) = (Server::start(command.args(args)).await, Server::serve(&args).await);
        std::fs::write(&replays, "").unwrap();

        // The candidates fork within a block, and go on until a block has left Gemma's window of 21.
        let prompt = Vec::from_iter(20..49);
        let mut request = json!({"prompt": prompt, "n": 3, "max_tokens": 14, "seed": 5, "ignore_eos": true, "return_tokens_as_token_ids": true});
        let sampled_on_device = server.complete(request.clone()).await;
        let launches = std::fs::read_to_string(&replays).unwrap();
        assert!(launches.lines().count() >= 9, "{name}: {launches}");

        request["logprobs"] = 0.into();
        let (reply, mut errors) = (server.complete(request).await, Vec::new());
        assert_ne!(reply["choices"][0]["text"], reply["choices"][1]["text"]);
        for (index, choice) in reply["choices"].as_array().unwrap().iter().enumerate() {
            assert_eq!(choice["text"], sampled_on_device["choices"][index]["text"], "{name}");
            let id = |token: &Value| token.as_str().unwrap()["token_id:".len()..].parse::<u32>().unwrap();
            let ids = prompt.iter().copied().chain(choice["logprobs"]["tokens"].as_array().unwrap().iter().map(id));
            let echo = json!({"prompt": Vec::from_iter(ids), "max_tokens": 0, "echo": true, "logprobs": 0});
            let expected = on_cpu.complete(echo).await["choices"][0]["logprobs"].take();
            let at = |logprobs: &Value, at: usize| logprobs["token_logprobs"][at].as_f64().unwrap();
            errors.extend((0..14).map(|new| (at(&choice["logprobs"], new) - at(&expected, prompt.len() + new)).abs()));
        }
        assert!(errors.iter().all(|&error| error < 0.08), "{name}: {errors:?}");
    }
}

#[tokio::test]
async fn a_batch_that_mixes_adapters_agrees_with_the_cpu() {
    let base = TinyModel::llama(1);
    let adapters = [(1, 3), (2, 16)].map(|(seed, rank)| TinyModel::lora(base.path(), seed, rank));
    let [a, b] = [("a", 0), ("b", 1)].map(|(name, index)| format!("--adapter={name}={}", adapters[index].name()));
    let args = [base.name(), "--kv-cache-mib", "16", &a, &b];
    let (server, on_cpu) = (Server::start(emulated(&["serve"], &[]).args(args)).await, Server::serve(&args).await);
    let logprobs = async |server: &Server, model: &str| {
        let echo =
            json!({"model": model, "prompt": Vec::from_iter(20..31), "max_tokens": 0, "echo": true, "logprobs": 0});
        let all = server.complete(echo).await["choices"][0]["logprobs"]["token_logprobs"].take();
        Vec::from_iter(all.as_array().unwrap().iter().filter_map(Value::as_f64))
    };
    let names = ["a", "", "b"];
    let mixed = futures::future::join_all(names.map(|name| logprobs(&server, name))).await;
    for (own, found) in names.iter().zip(mixed) {
        for name in names {
            let worst =
                logprobs(&on_cpu, name).await.iter().zip(&found).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max);
            assert_eq!(worst < 0.1, *own == name, "{own} against {name}: {worst}");
        }
    }
}

#[tokio::test]
async fn a_replica_leaves_out_a_fast_path_that_fails_its_test_and_does_not_start_if_all_do() {
    let model = TinyModel::llama(1);
    for (settings, left_out) in [
        (&[("BROKEN", "fp8")][..], "cublas-fp8"),
        (&[("BROKEN", "graphs")], "graphs"),
        (&[("RIGHT", BARRIER), ("WRONG", NO_BARRIER)], "tensor-attention"),
    ] {
        let server = Server::start(&mut emulated(&["serve", model.name()], settings)).await;
        let kernels = replica(&server).await.hardware.unwrap().kernels;
        assert!(!kernels.contains(left_out) && kernels.split(' ').count() == 5, "{kernels}");
        server.complete(json!({"model": "any", "prompt": "a", "max_tokens": 5})).await;
    }
    let bug = [("RIGHT", "min(tile.end, visible)"), ("WRONG", "min(tile.end, visible + 1)")];
    let said = fail(&mut emulated(&["serve", model.name()], &bug)).await;
    assert!(said.contains("no fast path") && said.contains("attention causal"), "{said}");
}

#[tokio::test]
async fn the_cache_takes_its_share_and_a_model_that_does_not_fit_is_refused_with_both_sizes() {
    let model = TinyModel::llama(1);
    let server =
        Server::start(&mut emulated(&["serve", model.name(), "--kv-cache-percent", "50"], &[("GPUS", "1000")])).await;
    let mib = replica(&server).await.kv_cache_bytes >> 20;
    assert!((470..485).contains(&mib), "{mib}");

    // Emulating the measurement of a whole card's peak arithmetic would take many minutes.
    let card = [("GPUS", "24000"), ("MULTIPROCESSORS", "4")];
    let said = fail(&mut emulated(&["bench", "--synthetic", "mistral-24b", "--profile", "fp8"], &card)).await;
    assert!(said.contains("it needs 27") && said.contains("has 239") && said.contains("weights take 226"), "{said}");

    let args = ["bench", "--synthetic", "qwen3.5-35b-a3b", "--profile", "int8"];
    let said = fail(&mut emulated(&args, &card)).await;
    // Ten states of 63 MiB are three quarters of the cache, besides the reward model's 36 MiB.
    assert!(said.contains("weights take 342") && said.contains("space 56") && said.contains("cache 874"), "{said}");
}

#[tokio::test]
async fn out_of_memory_fails_a_request_and_a_lost_device_the_replica() {
    let (model, control) = (TinyModel::llama(1), NamedTempFile::new().unwrap());
    let server =
        Server::start(&mut emulated(&["serve", model.name()], &[("CONTROL", control.path().to_str().unwrap())])).await;
    let mut health = HealthClient::new(server.channel.clone());
    let mut status = async || health.check(HealthCheckRequest::default()).await.unwrap().into_inner().status();
    let request = json!({"model": "any", "prompt": Vec::from_iter(20..90), "max_tokens": 6, "temperature": 0});

    std::fs::write(&control, "full").unwrap();
    let refused = server.post_completion(&request).await;
    assert_eq!(refused.status(), 429);
    assert!(refused.text().await.unwrap().contains("memory"));
    std::fs::write(&control, "").unwrap();
    assert_eq!(server.complete(request.clone()).await["usage"]["prompt_tokens_details"]["cached_tokens"], 0);
    assert_eq!(status().await, ServingStatus::Serving);

    std::fs::write(&control, "lost").unwrap();
    assert_eq!(server.post_completion(&request).await.status(), 503);
    eventually("it is not serving", async || (status().await == ServingStatus::NotServing).then_some(())).await;
}

#[tokio::test]
async fn the_platform_places_replicas_by_memory_and_records_the_gpu() {
    let environment =
        [("LD_LIBRARY_PATH", LIBRARIES.as_str()), ("GAUNTLET_DEVICE", "auto"), ("EMULATOR_GPUS", "500 4000")];
    let (platform, model) = (Platform::start(&environment).await, TinyModel::llama(1));
    let submission = platform.deploy(model.name()).await;
    let hardware = submission.latency_profile.unwrap().hardware.unwrap();
    assert_eq!(
        (hardware.gpu_name.as_str(), hardware.gpu_count, hardware.gpu_memory_bytes),
        ("Emulated GPU", 1, 4000 << 20)
    );
    let shown = succeed(&mut platform.command(&["show", &submission.id])).await.stdout;
    assert!(String::from_utf8(shown).unwrap().contains("1 x Emulated GPU with 4.2 GB"));
}

#[tokio::test]
async fn a_submission_with_no_room_for_a_second_replica_is_profiled_before_it_goes_live() {
    let environment = [("LD_LIBRARY_PATH", LIBRARIES.as_str()), ("GAUNTLET_DEVICE", "cuda"), ("EMULATOR_GPUS", "1200")];
    let (platform, model) = (Platform::start(&environment).await, TinyModel::llama(1));
    let Submission { timeline, latency_profile, warnings, .. } = platform.deploy(model.name()).await;
    assert!(timeline[4].detail.contains_key("profiled") && warnings.is_empty(), "{warnings:?}");
    assert!(latency_profile.unwrap().peak_throughput > 0.0);
}

/// The command stands in for vLLM only to say what it was given.
#[tokio::test]
async fn vllm_is_given_its_own_gpus_and_none_of_the_platforms_secrets() {
    let command = r#"sh -c 'echo "ValueError: [$CUDA_VISIBLE_DEVICES] [$GAUNTLET_SERVICE_TOKEN] $*"; exit 1' vllm"#;
    let environment = [
        ("LD_LIBRARY_PATH", LIBRARIES.as_str()),
        ("GAUNTLET_DEVICE", "cuda"),
        ("EMULATOR_GPUS", "40000 500 40000"),
        ("GAUNTLET_VLLM_COMMAND", command),
    ];
    let (platform, model) = (Platform::start(&environment).await, TinyModel::llama(1));
    succeed(platform.submit_command(model.name()).args(["--engine", "vllm", "--gpus", "2"])).await;
    let cause = async || platform.deployments().await.into_iter().map(|it| it.last_error).find(|it| !it.is_empty());
    let cause = eventually("it failed", cause).await;
    assert!(cause.contains("ValueError: [0,2] [] serve") && cause.contains("--tensor-parallel-size=2"), "{cause}");

    let output =
        platform.submit_command(model.name()).args(["--engine", "vllm", "--gpus", "4", "--watch"]).output().await;
    assert!(stderr(&output.unwrap()).contains("gpus: it needs 4"));
}

#[tokio::test]
async fn a_submission_that_no_gpu_has_room_for_says_so() {
    let environment = [("LD_LIBRARY_PATH", LIBRARIES.as_str()), ("GAUNTLET_DEVICE", "cuda"), ("EMULATOR_GPUS", "500")];
    let (platform, model) = (Platform::start(&environment).await, TinyModel::llama(1));
    succeed(&mut platform.submit_command(model.name())).await;
    let has_the_cause =
        |it: &Deployment| it.last_error.contains("no GPU has room") && it.last_error.contains("500 MiB");
    eventually("it is refused", async || platform.deployments().await.into_iter().find(has_the_cause)).await;
}

#[tokio::test]
async fn bench_times_a_synthetic_model_alone_and_under_load() {
    let args =
        ["bench", "--json", "--synthetic", "mistral-tiny", "--profile", "fp8", "--rounds", "1", "--concurrency", "1"];
    let report = json_of(&succeed(&mut emulated(&args, &[("MULTIPROCESSORS", "4")])).await);
    let is_positive = |value: &Value| value.as_f64().is_some_and(|value| value > 0.0);
    let phases = report["phases"].as_array().unwrap();
    assert!(
        phases.len() == 6 && phases.iter().all(|it| is_positive(&it["seconds"]) && is_positive(&it["limit_seconds"]))
    );
    assert!(
        is_positive(&report["fp8_multiply_adds_per_second"])
            && is_positive(&report["levels"][0]["requests_per_second"])
    );
}

#[tokio::test]
async fn a_trained_scorer_gives_the_cpus_scores() {
    let backbone = TinyModel::llama(1);
    let folder = crate::training::trained(&backbone).await;
    let head = folder.path().join("head").display().to_string();
    let on_device = crate::training::scores(&Server::start(&mut emulated(&["serve", &head], &[])).await).await;
    let on_cpu = crate::training::scores(&Server::serve(&[&head]).await).await;
    assert!(
        on_cpu.iter().zip(&on_device).all(|(a, b)| (a - b).abs() < 0.05 * (on_cpu[0] - on_cpu[1])),
        "{on_cpu:?} {on_device:?}"
    );
}
