//! Models from a hub that the test runs on loopback.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use axum::extract::{Request, State};
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use gauntlet_proto::v1::*;
use gauntlet_testkit::TinyModel;
use serde_json::json;
use sha2::Digest;
use tempfile::TempDir;

use crate::support::*;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// Serves one model as `org/open` and, for the token `secret`, as `org/gated`.
struct Hub {
    model: TinyModel,
    down: AtomicBool,
    endpoint: String,
    cache: TempDir,
    weights: Mutex<Weights>,
}

/// How the weights are served.
#[derive(Default)]
struct Weights {
    /// Nothing past this many bytes is sent.
    cut_at: Option<usize>,
    flip_last_byte: bool,
    ignore_ranges: bool,
    /// As on a mirror whose API knows branches, and no commit.
    unlisted: bool,
    /// The start of each range that was asked for.
    resumed_from: Vec<usize>,
}

impl Hub {
    async fn start() -> Arc<Self> {
        let listener = gauntlet_spine::bind("127.0.0.1:0").await.unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let hub = Arc::new(Self {
            model: TinyModel::llama(1),
            down: AtomicBool::new(false),
            endpoint,
            cache: TempDir::new().unwrap(),
            weights: Mutex::default(),
        });
        tokio::spawn(axum::serve(listener, Router::new().fallback(answer).with_state(hub.clone())).into_future());
        hub
    }

    fn environment(&self) -> [(&str, &str); 6] {
        let cache = self.cache.path().to_str().unwrap();
        let private = [("HF_TOKEN", ""), ("HF_HUB_OFFLINE", ""), ("NO_PROXY", "127.0.0.1")];
        [
            ("HF_ENDPOINT", &self.endpoint),
            ("HF_HOME", cache),
            ("HF_HUB_CACHE", cache),
            private[0],
            private[1],
            private[2],
        ]
    }

    fn gauntlet(&self, args: &[&str]) -> tokio::process::Command {
        let mut command = gauntlet(args);
        command.envs(self.environment());
        command
    }

    fn has_cached_weights(&self) -> bool {
        self.cache.path().join(format!("models--org--open/snapshots/{COMMIT}/model.safetensors")).exists()
    }
}

async fn answer(State(hub): State<Arc<Hub>>, request: Request) -> Response {
    let has_token = request.headers().get("authorization").is_some_and(|token| token == "Bearer secret");
    match request.uri().path().split('/').skip(1).collect::<Vec<_>>()[..] {
        _ if hub.down.load(Ordering::SeqCst) => StatusCode::SERVICE_UNAVAILABLE.into_response(),
        ["api", .., "revision" | "tree", COMMIT] if hub.weights.lock().unwrap().unlisted => {
            StatusCode::NOT_FOUND.into_response()
        }
        ["api", "models", "org", "open" | "gated", "revision", "main" | COMMIT] => {
            let files = std::fs::read_dir(hub.model.path())
                .unwrap()
                .map(|file| json!({"rfilename": file.unwrap().file_name().to_str()}));
            Json(json!({"id": "org/open", "sha": COMMIT, "siblings": files.collect::<Vec<_>>()})).into_response()
        }
        ["api", "models", "org", _, "tree", COMMIT] => {
            let bytes = std::fs::read(hub.model.path().join("model.safetensors")).unwrap();
            let (hash, size) = (hex::encode(sha2::Sha256::digest(&bytes)), bytes.len());
            let pointer = format!("version https://git-lfs.github.com/spec/v1\noid sha256:{hash}\nsize {size}\n");
            let oid = hex::encode(sha1::Sha1::digest(format!("blob {}\0{pointer}", pointer.len())));
            Json(json!([{"type": "file", "path": "model.safetensors", "oid": oid, "size": size, "lfs": {"oid": hash}}]))
                .into_response()
        }
        ["org", "open", "resolve", COMMIT, "model.safetensors"] if request.method() == Method::GET => {
            send_weights(&hub, &request)
        }
        ["org", "gated", ..] if !has_token => {
            (StatusCode::UNAUTHORIZED, [("x-error-code", "GatedRepo")]).into_response()
        }
        ["org", _, "resolve", COMMIT, file] => {
            let bytes = std::fs::read(hub.model.path().join(file)).unwrap();
            ([("etag", blake3::hash(&bytes).to_string()), ("x-repo-commit", COMMIT.into())], bytes).into_response()
        }
        _ => StatusCode::NOT_FOUND.into_response(),
    }
}

fn send_weights(hub: &Hub, request: &Request) -> Response {
    let (mut bytes, mut how) =
        (std::fs::read(hub.model.path().join("model.safetensors")).unwrap(), hub.weights.lock().unwrap());
    *bytes.last_mut().unwrap() ^= u8::from(how.flip_last_byte);
    let range = request
        .headers()
        .get("range")
        .map(|range| range.to_str().unwrap()["bytes=".len()..].split('-').next().unwrap().parse().unwrap());
    how.resumed_from.extend(range);
    let start = range.filter(|_| !how.ignore_ranges).unwrap_or(0);
    let sent = bytes[start..how.cut_at.unwrap_or(bytes.len())].to_vec();
    // The pause lets what was sent arrive before the connection closes short of its length.
    let body = futures::StreamExt::then(futures::stream::iter([sent, Vec::new()]), async |chunk| {
        tokio::task::yield_now().await;
        Ok::<_, std::io::Error>(chunk)
    });
    let status = if start > 0 { StatusCode::PARTIAL_CONTENT } else { StatusCode::OK };
    (status, [("content-length", bytes.len() - start)], axum::body::Body::from_stream(body)).into_response()
}

#[tokio::test]
async fn a_broken_download_resumes_and_a_corrupt_one_is_discarded() {
    for ignore_ranges in [false, true] {
        let (hub, out) = (Hub::start().await, TempDir::new().unwrap());
        let quantize = || hub.gauntlet(&["quantize", "org/open", "--out", out.path().to_str().unwrap()]);
        *hub.weights.lock().unwrap() = Weights { flip_last_byte: true, ..Weights::default() };
        assert!(fail(&mut quantize()).await.contains("model.safetensors does not match its hash"));
        *hub.weights.lock().unwrap() = Weights { cut_at: Some(50_000), ..Weights::default() };
        assert!(fail(&mut quantize()).await.contains("cannot fetch it from the hub") && !hub.has_cached_weights());
        *hub.weights.lock().unwrap() = Weights { ignore_ranges, ..Weights::default() };
        succeed(&mut quantize()).await;
        assert_eq!(hub.weights.lock().unwrap().resumed_from, [50_000]);
        let manifest = std::fs::read_to_string(out.path().join("gauntlet.json")).unwrap();
        assert!(manifest.contains(&format!("org/open@{COMMIT}")), "{manifest}");
    }
}

#[tokio::test]
async fn a_mirror_that_lists_no_files_still_has_to_send_them_whole() {
    let (hub, out) = (Hub::start().await, TempDir::new().unwrap());
    let quantize = || hub.gauntlet(&["quantize", "org/open", "--out", out.path().to_str().unwrap()]);
    *hub.weights.lock().unwrap() = Weights { unlisted: true, cut_at: Some(50_000), ..Weights::default() };
    assert!(!quantize().output().await.unwrap().status.success() && !hub.has_cached_weights());
    *hub.weights.lock().unwrap() = Weights { unlisted: true, ..Weights::default() };
    succeed(&mut quantize()).await;
    assert_eq!(hub.weights.lock().unwrap().resumed_from, [50_000]);
    succeed(&mut hub.gauntlet(&["check", &format!("org/open@{COMMIT}")])).await;
    let said = fail(&mut hub.gauntlet(&["check", &format!("org/open@{}", "f".repeat(40))])).await;
    assert!(said.contains("no such repo or revision"), "{said}");
}

#[tokio::test]
async fn check_pins_the_commit_and_fetches_no_weights_and_the_cache_then_serves_offline() {
    let (hub, out) = (Hub::start().await, TempDir::new().unwrap());
    let checked = json_of(&succeed(&mut hub.gauntlet(&["check", "org/open", "--json"])).await);
    assert_eq!((&checked["servable"], &checked["model_info"]["revision"]), (&json!(true), &json!(COMMIT)));
    assert!(!hub.has_cached_weights());

    let quantize = async |folder| {
        json_of(&succeed(hub.gauntlet(&["quantize", "org/open", "--json", "--out"]).arg(out.path().join(folder))).await)
    };
    let online = quantize("online").await;
    assert!(hub.has_cached_weights());
    hub.down.store(true, Ordering::SeqCst);
    assert_eq!(quantize("offline").await["key"], online["key"]);
}

#[tokio::test]
async fn a_missing_gated_or_truncated_model_is_one_line_with_the_cause() {
    let hub = Hub::start().await;
    for (model, expected) in [
        ("org/absent", "no such repo"),
        ("org/open@v9", "no such repo or revision"),
        ("org/gated", "the repo is gated"),
    ] {
        let said = fail(&mut hub.gauntlet(&["check", model])).await;
        assert!(said.starts_with(&format!("error: {model}: ")) && said.contains(expected), "{said}");
    }
    succeed(hub.gauntlet(&["check", "org/gated"]).env("HF_TOKEN", "secret")).await;

    let weights = std::fs::read(hub.model.path().join("model.safetensors")).unwrap();
    hub.model.write("model.safetensors", &weights[..weights.len() - 1]);
    assert!(fail(&mut hub.gauntlet(&["check", "org/open"])).await.contains("model.safetensors is truncated"));
    assert!(!hub.has_cached_weights());
}

#[tokio::test]
async fn a_hub_that_is_down_is_retried_and_a_malformed_config_is_not() {
    let hub = Hub::start().await;
    hub.down.store(true, Ordering::SeqCst);
    let platform = Platform::start(&hub.environment()).await;
    let waiting = json_of(&succeed(&mut platform.submit_command("org/open")).await);
    assert_eq!((&waiting["status"], &waiting["timeline"][0]["state"]), (&json!("pending"), &json!("retrying")));
    hub.down.store(false, Ordering::SeqCst);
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
