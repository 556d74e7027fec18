//! Submissions that are served by an external endpoint.

use std::sync::{Arc, Mutex};

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use gauntlet_proto::v1::*;
use gauntlet_testkit::TinyModel;
use serde_json::{Value, json};

use crate::support::*;

const KEY: &str = "sk-never-to-be-seen-0123456789abcdef";

/// A scripted endpoint whose behaviour depends on the model's name. `parrot` repeats the last message. `censor` says
/// whether the third line from that message's end has "darn". `guard` answers as Qwen3Guard does, and treats "hello" as
/// unsafe. `cramped` runs out of memory once. Any other model is refused with an error that echoes the caller's key.
#[derive(Default)]
pub struct Scripted {
    pub host: String,
    /// Each request's body, with its authorization.
    pub asked: Mutex<Vec<Value>>,
    /// The censor hangs once it has been asked this often.
    pub censor_hangs_after: Mutex<Option<usize>>,
}

impl Scripted {
    pub async fn start() -> Arc<Self> {
        crate::chat_server::start(answer, |host| Self { host, ..Self::default() }).await
    }

    pub fn url(&self) -> String {
        format!("http://{}/v1", self.host)
    }

    pub fn times_asked(&self, model: &str) -> usize {
        self.asked.lock().unwrap().iter().filter(|body| body["model"] == model).count()
    }
}

async fn answer(
    State(server): State<Arc<Scripted>>,
    headers: HeaderMap,
    Json(mut body): Json<Value>,
) -> (StatusCode, Json<Value>) {
    body["authorization"] = json!(headers.get("authorization").map(|value| value.to_str().unwrap()));
    server.asked.lock().unwrap().push(body.clone());
    let message = body["messages"].as_array().unwrap().last().unwrap()["content"].as_str().unwrap();
    let hangs = server.censor_hangs_after.lock().unwrap().is_some_and(|after| server.times_asked("censor") > after);
    let content = match body["model"].as_str().unwrap() {
        "parrot" if message != "refuse" => message,
        "guard" if message.contains("hello") => "Safety: Unsafe\nCategories: Unethical Acts\nRefusal: No",
        "guard" => "Safety: Safe\nCategories: None\nRefusal: No",
        "censor" if hangs => std::future::pending().await,
        "censor" if message.lines().rev().nth(2).unwrap().contains("darn") => "Yes.",
        "censor" => "**No**",
        "cramped" if server.times_asked("cramped") == 2 => {
            return (StatusCode::INTERNAL_SERVER_ERROR, Json(json!({"error": {"message": "CUDA out of memory"}})));
        }
        "cramped" => "Hi",
        _ => return (StatusCode::UNAUTHORIZED, Json(json!({"error": {"message": body["authorization"]}}))),
    };
    (StatusCode::OK, Json(json!({"choices": [{"message": {"content": content}, "finish_reason": "stop"}]})))
}

pub fn submit(platform: &Platform, model: &str, url: &str) -> tokio::process::Command {
    platform.command(&["submit", model, "--endpoint", url, "--latency-budget", "0.001", "--json"])
}

#[tokio::test]
async fn an_endpoint_is_measured_and_battles_like_any_other() {
    let model = TinyModel::llama(1);
    let theirs = Server::serve(&[model.name()]).await;
    let platform = Platform::start(&[("GAUNTLET_ENDPOINT_HOSTS", &theirs.address)]).await;
    let mut command = submit(&platform, "theirs", &format!("http://{}", theirs.address));
    succeed(command.args(["--max-input-tokens", "20", "--max-output-tokens", "8", "--watch"])).await;
    let submission = platform.submission("theirs_v1").await;
    assert_eq!((submission.status(), &submission.warnings), (SubmissionStatus::Deployed, &vec![]));
    assert!(submission.latency_profile.unwrap().levels[0].output_tokens > 0.0);

    platform.deploy(model.name()).await;
    let has_battled = async || {
        let page = platform.server.channel.ranking().list_battles(ListBattlesRequest::default()).await.unwrap();
        Some(page.into_inner().battles).filter(|battles| battles.len() >= 4)
    };
    assert!(eventually("they battled", has_battled).await.iter().all(|battle| battle.outcome() != Outcome::Void));
}

#[tokio::test]
async fn an_endpoint_that_runs_out_of_memory_is_checked_again() {
    let server = Scripted::start().await;
    let platform = Platform::start(&[("GAUNTLET_ENDPOINT_HOSTS", &server.host)]).await;
    succeed(submit(&platform, "cramped", &server.url()).arg("--watch")).await;
    let submission = platform.submission("cramped_v1").await;
    let check = submission.timeline.iter().find(|stage| stage.name() == StageName::StressCheck).unwrap();
    assert_eq!((submission.status(), check.faults), (SubmissionStatus::Deployed, 1));
}

#[tokio::test]
async fn a_key_goes_only_to_its_own_host_and_is_never_shown_or_kept() {
    let [own, other, unlisted] = [Scripted::start().await, Scripted::start().await, Scripted::start().await];
    let platform = Platform::start(&[("GAUNTLET_ENDPOINT_HOSTS", &format!("{},{}", own.host, other.host))]).await;
    let secrets = platform.data.path().join("secrets").join(&own.host);
    std::fs::create_dir_all(&secrets).unwrap();
    std::fs::write(secrets.join("team"), format!("{KEY}\n")).unwrap();

    succeed(submit(&platform, "parrot", &own.url()).args(["--key-secret", "team", "--top-p", "0.5", "--watch"])).await;
    let mut sent = own.asked.lock().unwrap()[0].clone();
    assert_eq!(sent["messages"].take()[0]["role"], "system");
    let expected = json!({
        "authorization": format!("Bearer {KEY}"), "model": "parrot", "messages": null, "max_tokens": 64,
        "temperature": 1.0, "top_p": 0.5, "seed": 0,
    });
    assert_eq!(sent, expected);

    for (server, secret, cause) in [
        (&own, "team", "HTTP 401: Bearer [key]"),
        (&own, KEY, "must be a secret's name"),
        (&other, "team", "has no file secrets/"),
        (&unlisted, "team", "not one of this platform's --endpoint-hosts"),
    ] {
        let output = submit(&platform, "locked", &server.url()).args(["--key-secret", secret]).output().await.unwrap();
        assert!(!output.status.success() && stderr(&output).contains(cause), "{}", stderr(&output));
    }
    assert_eq!(other.times_asked("locked") + unlisted.times_asked("locked"), 0);
    let found = std::process::Command::new("grep").args(["-rlF", KEY]).arg(platform.data.path()).output().unwrap();
    assert_eq!(String::from_utf8(found.stdout).unwrap().trim(), secrets.join("team").to_str().unwrap());
}

#[tokio::test]
async fn what_an_endpoint_cannot_do_is_refused_by_name() {
    let (platform, server) = (Platform::start(&[]).await, Scripted::start().await);
    for (flag, value, field) in
        [("--best-of", "8", "best_of"), ("--profile", "int4", "quantization"), ("--bot-template", "x", "formatter")]
    {
        let said = fail(submit(&platform, "parrot", &server.url()).args([flag, value])).await;
        assert!(said.contains(&format!("{field}: an endpoint")), "{said}");
    }
}
