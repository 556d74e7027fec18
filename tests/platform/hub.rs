//! Models from a hub that the test runs on loopback.

use std::fs;
use std::sync::Arc;

use axum::http::StatusCode;
use gauntlet_proto::v1::*;
use gauntlet_testkit::TinyModel;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;

use crate::mock_hub::{Behaviour, Hub};
use crate::support::*;

const WEIGHTS: &str = "model.safetensors";
const LIMIT: &str = "GAUNTLET_DOWNLOAD_CACHE_GIB";

/// Starts a hub that has a model at `org/open`. Returns the hub, the model and its commit.
async fn hub() -> (Arc<Hub>, TinyModel, String) {
    let (hub, model) = (Hub::start().await, TinyModel::llama(1));
    let commit = hub.push("open", model.path());
    (hub, model, commit)
}

fn quantize(hub: &Hub, repo: &str) -> Command {
    let out = TempDir::new_in(hub.cache.path()).unwrap().keep();
    let mut command = hub.gauntlet(&["quantize", &format!("org/{repo}"), "--profile", "none", "--json", "--out"]);
    command.arg(out);
    command
}

async fn key(command: &mut Command) -> Value {
    json_of(&succeed(command).await)["key"].clone()
}

fn is_cached_whole(hub: &Hub, model: &TinyModel, file: &str) -> bool {
    fs::read(hub.cached("open", file)).is_ok_and(|bytes| bytes == fs::read(model.path().join(file)).unwrap())
}

#[tokio::test]
async fn a_broken_download_resumes_and_a_corrupt_one_is_discarded() {
    for (ignore_ranges, unlisted) in [(false, false), (true, true)] {
        let (hub, model, commit) = hub().await;
        *hub.behaviour() = Behaviour { flip_last_byte: true, unlisted, ..Behaviour::default() };
        assert!(fail(&mut quantize(&hub, "open")).await.contains("hash"));
        *hub.behaviour() = Behaviour { cut_at: Some(50_000), unlisted, ..Behaviour::default() };
        assert!(fail(&mut quantize(&hub, "open")).await.contains("cannot fetch"));
        assert!(!hub.cached("open", WEIGHTS).exists());
        *hub.behaviour() = Behaviour { ignore_ranges, unlisted, ..Behaviour::default() };
        let out = TempDir::new().unwrap();
        succeed(hub.gauntlet(&["quantize", "org/open", "--out"]).arg(out.path())).await;
        assert_eq!(hub.behaviour().resumed_from, [50_000]);
        assert!(is_cached_whole(&hub, &model, WEIGHTS));
        let manifest = fs::read_to_string(out.path().join("gauntlet.json")).unwrap();
        assert!(manifest.contains(&format!("org/open@{commit}")), "{manifest}");
    }
}

#[tokio::test]
async fn a_tekken_tokenizer_and_a_processors_template_reach_the_artifact() {
    let (hub, model, out) = (Hub::start().await, TinyModel::recorded("mistral"), TempDir::new().unwrap());
    let recorded: Value = serde_json::from_str(include_str!("../data/text.json")).unwrap();
    ["tokenizer.json", "tokenizer_config.json"].iter().for_each(|it| fs::remove_file(model.path().join(it)).unwrap());
    model.write("tekken.json", recorded["forms"]["tekken ranks"]["tekken.json"].as_str().unwrap());
    hub.push("bare", model.path());
    let report = json_of(&succeed(&mut hub.gauntlet(&["check", "org/bare", "--json"])).await);
    assert!(
        report["model_info"]["has_chat_template"] == true && report["warnings"].to_string().contains("tekken.json")
    );

    let template = "{{ bos_token }}{% for m in messages %}[INST]{{ m.content }}[/INST]{% endfor %}";
    model.write("chat_template.json", json!({"chat_template": template}).to_string());
    hub.push("open", model.path());
    succeed(hub.gauntlet(&["quantize", "org/open", "--out"]).arg(out.path())).await;
    let server = Server::serve(&[out.path().to_str().unwrap()]).await;
    let request = json!({"chat_history": [{"sender": "User", "message": "the user"}]});
    let request: ChatRequest = gauntlet_proto::json::from_value(&request).unwrap();
    let reply = server.channel.inference().chat(request).await.unwrap().into_inner();
    assert_eq!((reply.model_input.as_str(), reply.usage.unwrap().input_tokens), ("<s>[INST]the user[/INST]", 5));
}

#[tokio::test]
async fn a_mirror_may_know_a_commit_only_as_the_head_of_main() {
    let (hub, _, commit) = hub().await;
    hub.behaviour().unlisted = true;
    succeed(&mut hub.gauntlet(&["check", &format!("org/open@{commit}")])).await;
    let said = fail(&mut hub.gauntlet(&["check", &format!("org/open@{}", "f".repeat(40))])).await;
    assert!(said.contains("revision"), "{said}");
}

#[tokio::test]
async fn no_error_page_enters_the_cache_and_the_hubs_waits_are_kept() {
    let (throttled, none) = (StatusCode::TOO_MANY_REQUESTS, [("x-note", "none")]);
    let (hub, model, _) = hub().await;
    for (errors, cause) in [
        (vec![(throttled, none); 4], "429"),
        (vec![(throttled, [("retry-after", "Fri, 01 Jan 2100 00:00:00 GMT")])], "takes no more for"),
        (vec![(StatusCode::OK, none)], "config.json does not match its hash"),
    ] {
        *hub.behaviour() = Behaviour { errors, file: "config.json", ..Behaviour::default() };
        let said = fail(&mut hub.gauntlet(&["check", "org/open"])).await;
        assert!(said.contains(cause) && !hub.cached("open", "config.json").exists(), "{said}");
    }

    let errors = vec![(throttled, [("retry-after", "1")]), (throttled, [("ratelimit", "\"resolvers\";r=0;t=1")])];
    *hub.behaviour() = Behaviour { errors, file: "config.json", ..Behaviour::default() };
    succeed(&mut hub.gauntlet(&["check", "org/open"])).await;
    let requests = std::mem::take(&mut hub.behaviour().requests);
    let times = Vec::from_iter(requests.iter().filter(|it| it.1.ends_with("/config.json")).map(|it| it.0));
    assert_eq!(Vec::from_iter(times.windows(2).map(|pair| (pair[1] - pair[0]).as_secs() >= 1)), [true, true]);
    assert!(is_cached_whole(&hub, &model, "config.json"));

    // The branch may have moved, so a hub that is only throttling must not cause a fallback to the cache.
    hub.behaviour().refusal = Some(throttled);
    assert!(fail(&mut hub.gauntlet(&["check", "org/open"])).await.contains("429"));
}

#[tokio::test]
async fn a_damaged_file_in_the_cache_is_fetched_again_and_never_served() {
    let (hub, model, _) = hub().await;
    let template = "additional_chat_templates/tools.jinja";
    fs::create_dir(model.path().join("additional_chat_templates")).unwrap();
    model.write(template, "{{ messages[-1].content }}");
    hub.push("open", model.path());
    let whole = key(&mut quantize(&hub, "open")).await;
    for (file, is_cut) in [("tokenizer_config.json", true), (template, false), (WEIGHTS, false), (WEIGHTS, true)] {
        let mut bytes = fs::read(hub.cached("open", file)).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        fs::write(hub.cached("open", file), if is_cut { b"Too Many Requests" } else { &bytes[..] }).unwrap();
        let said = fail(quantize(&hub, "open").env("HF_HUB_OFFLINE", "1")).await;
        assert!(said.contains("in the hub's cache"), "{said}");
        assert_eq!(key(&mut quantize(&hub, "open")).await, whole);
        assert!(is_cached_whole(&hub, &model, file), "{file}");
    }
}

#[tokio::test]
async fn check_pins_the_commit_and_fetches_no_weights_and_the_cache_then_serves_with_no_hub() {
    let (hub, _, commit) = hub().await;
    let checked = json_of(&succeed(&mut hub.gauntlet(&["check", "org/open", "--json"])).await);
    assert_eq!((&checked["servable"], &checked["model_info"]["revision"]), (&json!(true), &json!(commit)));
    assert!(!hub.cached("open", WEIGHTS).exists());

    let online = key(&mut quantize(&hub, "open")).await;
    hub.behaviour().refusal = Some(StatusCode::SERVICE_UNAVAILABLE);
    assert_eq!(key(&mut quantize(&hub, "open")).await, online);
    // Without our own metadata, this is a cache as Python's `huggingface_hub` writes it.
    fs::remove_dir_all(hub.cache.path().join("models--org--open/.gauntlet")).unwrap();
    assert_eq!(key(quantize(&hub, "open").env("HF_HUB_OFFLINE", "1")).await, online);
}

#[tokio::test]
async fn no_command_calls_the_hub_while_it_is_offline() {
    let ((hub, ..), server) = (hub().await, format!("http://{}", gauntlet_mock::start().unwrap()));
    let stress =
        ["stress", &server, "--tokenizer", "org/open", "--concurrency", "1", "--requests", "1", "--rechecks", "0"];
    let serve = ["serve", "org/open", "--listen", "127.0.0.1:0"];
    for mut command in
        [hub.gauntlet(&stress), hub.gauntlet(&["check", "org/open"]), hub.gauntlet(&serve), quantize(&hub, "open")]
    {
        let said = fail(command.env("HF_HUB_OFFLINE", "1")).await;
        assert!(said.contains("HF_HUB_OFFLINE"), "{said}");
    }
    assert!(hub.behaviour().requests.is_empty());

    succeed(&mut hub.gauntlet(&["check", "org/open"])).await;
    hub.behaviour().requests.clear();
    succeed(hub.gauntlet(&stress).env("HF_HUB_OFFLINE", "1")).await;
    assert!(hub.behaviour().requests.is_empty());
}

#[tokio::test]
async fn downloads_keep_to_their_limit_but_for_what_is_in_use_or_is_not_ours() {
    let (hub, repos) = (Hub::start().await, ["theirs", "served", "older", "newer", "latest"]);
    let models = [1, 2, 3, 4, 5].map(TinyModel::llama);
    repos.iter().zip(&models).for_each(|(repo, model)| _ = hub.push(repo, model.path()));
    let cached = || Vec::from_iter(repos.into_iter().filter(|repo| hub.cached(repo, WEIGHTS).is_symlink()));
    let size = fs::metadata(models[0].path().join(WEIGHTS)).unwrap().len() as f64 / f64::from(1 << 30);

    succeed(&mut quantize(&hub, "theirs")).await;
    fs::remove_dir_all(hub.cache.path().join("models--org--theirs/.gauntlet")).unwrap();
    succeed(&mut quantize(&hub, "theirs")).await;
    let _server = Server::start(hub.gauntlet(&["serve", "org/served"]).env("GAUNTLET_LOG", "error")).await;
    for repo in ["older", "newer", "older", "latest"] {
        succeed(quantize(&hub, repo).env(LIMIT, (3.5 * size).to_string())).await;
    }
    assert_eq!(cached(), ["theirs", "served", "older", "latest"]);

    // A platform releases a model's downloaded weights once it has quantized them.
    let platform = Platform::start(&[&hub.environment()[..], &[(LIMIT, "0")]].concat()).await;
    platform.deploy("org/newer").await;
    platform.deploy("org/older").await;
    assert_eq!(cached(), ["theirs", "served", "older"]);
}

#[tokio::test]
async fn run_takes_a_repo_or_folder_as_it_is_now() {
    let ((hub, first, _), data) = (hub().await, TempDir::new().unwrap());
    let (second, reward) = (TinyModel::llama(2), TinyModel::cross_encoder(9));
    let latest = async |model: &str| {
        let mut run =
            hub.gauntlet(&["run", model, "--name", "m", "--json", "--battles", "2", "--judge", reward.name()]);
        succeed(run.args(["--reward-model", reward.name(), "--data"]).arg(data.path()).args(QUICK)).await;
        let server = Platform::up(data.path(), &reward, &[]).await;
        let last = gauntlet_spine::client::submissions(&server.channel.intake(), &[]).await.unwrap().pop().unwrap();
        let Server { mut child, .. } = server;
        signal(child.id().unwrap(), "TERM").await;
        child.wait().await.unwrap();
        (last.id, last.artifact.unwrap().key)
    };
    let old = latest("org/open").await;
    assert_eq!(latest("org/open").await, old);
    hub.push("open", second.path());
    let new = latest("org/open").await;
    assert!(new.0 == "m_v2" && new.1 != old.1, "{new:?}");

    // Give the new weights the old ones' size and modification time, as `cp -p` or `rsync -t` can.
    assert_eq!(latest(first.name()).await, ("m_v3".into(), old.1));
    let time = fs::metadata(first.path().join(WEIGHTS)).unwrap().modified().unwrap();
    first.write(WEIGHTS, fs::read(second.path().join(WEIGHTS)).unwrap());
    fs::File::open(first.path().join(WEIGHTS)).unwrap().set_modified(time).unwrap();
    assert_eq!(latest(first.name()).await, ("m_v4".into(), new.1));
}

#[tokio::test]
async fn a_missing_gated_or_truncated_model_is_one_line_with_the_cause() {
    let (hub, model, _) = hub().await;
    hub.push("gated", model.path());
    for (model, expected) in [
        ("org/absent", "no such repo"),
        ("org/open@v9", "no such repo or revision"),
        ("org/gated", "the repo is gated"),
    ] {
        let said = fail(&mut hub.gauntlet(&["check", model])).await;
        assert!(said.starts_with(&format!("error: {model}: ")) && said.contains(expected), "{said}");
    }
    succeed(hub.gauntlet(&["check", "org/gated"]).env("HF_TOKEN", "secret")).await;

    let weights = fs::read(model.path().join(WEIGHTS)).unwrap();
    model.write(WEIGHTS, &weights[..weights.len() - 1]);
    hub.push("open", model.path());
    assert!(fail(&mut hub.gauntlet(&["check", "org/open"])).await.contains("model.safetensors is truncated"));
    assert!(!hub.cached("open", WEIGHTS).exists());
}

#[tokio::test]
async fn a_hub_that_is_down_is_retried_and_a_malformed_config_is_not() {
    let (hub, ..) = hub().await;
    hub.behaviour().refusal = Some(StatusCode::SERVICE_UNAVAILABLE);
    let platform = Platform::start(&hub.environment()).await;
    let waiting = json_of(&succeed(&mut platform.submit_command("org/open")).await);
    assert_eq!((&waiting["status"], &waiting["timeline"][0]["state"]), (&json!("pending"), &json!("retrying")));
    hub.behaviour().refusal = None;
    succeed(&mut platform.command(&["watch", "open_v1"])).await;
    let live = platform.submission("open_v1").await;
    assert_eq!((live.status(), &live.failure), (SubmissionStatus::Deployed, &None));
    assert!(live.timeline[0].attempts > 1 && live.timeline[0].log[0].contains("503"), "{:?}", live.timeline[0]);

    let malformed = TinyModel::llama(2);
    malformed.write("config.json", "{\"hidden_size\": ");
    let said = fail(&mut platform.submit_command(malformed.name())).await;
    assert!(said.starts_with("error: tiny-2_v1 failed at validate: config.json: "), "{said}");
    let failed = platform.submission("tiny-2_v1").await;
    assert_eq!((failed.failure.unwrap().fault(), failed.timeline[0].attempts), (Fault::Submission, 1));
}
