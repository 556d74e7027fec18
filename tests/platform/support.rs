use std::path::Path;
use std::process::{Output, Stdio};
use std::time::{Duration, Instant};

use gauntlet_proto::v1::*;
use gauntlet_spine::client::{self, Channel};
use gauntlet_testkit::TinyModel;
use serde_json::Value;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

/// A small input, and a budget that ends the latency profile at its first level.
pub const QUICK: [&str; 8] =
    ["--max-input-tokens", "200", "--max-output-tokens", "8", "--best-of", "2", "--latency-budget", "0.001"];
pub const KEY: &str = "GAUNTLET_API_KEY";
pub const OPERATOR: &str = "the-operators-own-key-0123456789";
const PATIENCE: Duration = Duration::from_secs(90);

pub fn gauntlet(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_gauntlet"));
    command.args(args).stdin(Stdio::null()).kill_on_drop(true);
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("GAUNTLET_")) {
        command.env_remove(name);
    }
    // Tests run side by side, so the machine is never quiet.
    command.env("GAUNTLET_DEVICE", "cpu").env("GAUNTLET_QUIET_WAIT", "0").env("GAUNTLET_SAFETY_MODEL", "none");
    command
}

pub fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

pub fn json_of(output: &Output) -> Value {
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("no JSON; it said: {}", stderr(output)))
}

pub async fn succeed(command: &mut Command) -> Output {
    let output = command.output().await.unwrap();
    assert!(output.status.success(), "{}", stderr(&output));
    output
}

/// Runs a command that must fail with exactly one line on standard error, and returns that line.
pub async fn fail(command: &mut Command) -> String {
    let output = command.output().await.unwrap();
    let said = stderr(&output);
    assert!(!output.status.success() && said.lines().count() == 1, "{said}");
    said
}

/// Polls until `probe` returns `Some`, and panics after `PATIENCE`.
pub async fn eventually<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = probe().await {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "it never came that {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

pub async fn signal(process_id: u32, name: &str) {
    succeed(Command::new("sh").args(["-c", &format!("kill -s {name} {process_id}")])).await;
}

/// Counts the running replicas: processes whose command line names an artifact of this data folder.
pub fn replicas_of(data: &Path) -> usize {
    let artifacts = data.join("artifacts").display().to_string();
    let commands =
        std::fs::read_dir("/proc").unwrap().filter_map(|entry| std::fs::read(entry.ok()?.path().join("cmdline")).ok());
    commands.filter(|command| String::from_utf8_lossy(command).contains(&artifacts)).count()
}

/// A running `gauntlet up` or `gauntlet serve`, on a free port.
pub struct Server {
    pub child: Child,
    pub address: String,
    pub channel: Channel,
    http: reqwest::Client,
}

impl Server {
    pub async fn start(command: &mut Command) -> Self {
        let mut child = command.args(["--json", "--listen", "127.0.0.1:0"]).stdout(Stdio::piped()).spawn().unwrap();
        let line =
            BufReader::new(child.stdout.take().unwrap()).lines().next_line().await.unwrap().expect("it did not start");
        let address = serde_json::from_str::<Value>(&line).unwrap()["address"].as_str().unwrap().to_owned();
        let http = reqwest::Client::builder().no_proxy().build().unwrap();
        Self { child, channel: Channel::new(&address).unwrap(), http, address }
    }

    pub async fn serve(args: &[&str]) -> Self {
        Self::start(gauntlet(&["serve"]).args(args).env("GAUNTLET_LOG", "error")).await
    }

    pub fn request(&self, method: reqwest::Method, path: &str) -> reqwest::RequestBuilder {
        self.http.request(method, format!("http://{}{path}", self.address))
    }

    /// Posts JSON with an API key, which a platform with no keys ignores. Returns the status and the body.
    pub async fn post(&self, key: &str, path: &str, body: Value) -> (u16, Value) {
        let response = self.request(reqwest::Method::POST, path).bearer_auth(key).json(&body).send().await.unwrap();
        (response.status().as_u16(), response.json().await.unwrap())
    }

    pub async fn post_completion(&self, body: &Value) -> reqwest::Response {
        self.request(reqwest::Method::POST, "/v1/completions").json(body).send().await.unwrap()
    }

    pub async fn complete(&self, body: Value) -> Value {
        let reply: Value = self.post_completion(&body).await.json().await.unwrap();
        assert!(reply["error"].is_null(), "{reply}");
        reply
    }
}

/// `gauntlet up`, with a tiny reward model as the judge.
pub struct Platform {
    pub server: Server,
    pub data: TempDir,
    pub reward: TinyModel,
}

impl Platform {
    pub async fn start(environment: &[(&str, &str)]) -> Self {
        let (data, reward) = (TempDir::new().unwrap(), TinyModel::cross_encoder(9));
        Self { server: Self::up(data.path(), &reward, environment).await, data, reward }
    }

    pub async fn up(data: &Path, judge: &TinyModel, environment: &[(&str, &str)]) -> Server {
        let log = std::fs::File::create(data.join("up.log")).unwrap();
        let mut command = gauntlet(&["up", "--battles", "4", "--judge", judge.name()]);
        Server::start(command.arg("--data").arg(data).envs(environment.iter().copied()).stderr(log)).await
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = gauntlet(args);
        command.args(["--server", &self.server.address]);
        command
    }

    pub fn submit_command(&self, model: &str) -> Command {
        let mut command = self.command(&["submit", model, "--json", "--reward-model", self.reward.name()]);
        command.args(QUICK);
        command
    }

    /// Submits a model, and returns when its stages are done.
    pub async fn deploy(&self, model: &str) -> Submission {
        let output = succeed(self.submit_command(model).arg("--watch")).await;
        self.submission(json_of(&output)["id"].as_str().unwrap()).await
    }

    pub async fn submission(&self, id: &str) -> Submission {
        self.server.channel.intake().get_submission(GetSubmissionRequest { id: id.into() }).await.unwrap().into_inner()
    }

    pub async fn deployments(&self) -> Vec<Deployment> {
        client::deployments(&self.server.channel.deployer()).await.unwrap()
    }
}

pub fn chat_request(submission_id: &str) -> ChatRequest {
    let chat_history = vec![Turn { sender: "User".into(), message: "Hello".into() }];
    ChatRequest { submission_id: submission_id.into(), chat_history, seed: Some(1), ..ChatRequest::default() }
}
