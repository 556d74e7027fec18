//! A test platform whose submissions and judge are endpoints on one scripted server, so that tests control their
//! replies.

use std::sync::{Arc, Mutex};

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::post;
use axum::{Json, Router};
use futures::future::join_all;
use gauntlet_proto::v1::*;
use gauntlet_spine::client::{Channel, Ranking};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;
use tonic::Status;

use crate::support::*;

/// Each request's body.
type Asked = Arc<Mutex<Vec<Value>>>;

/// The scripted server. A model `says:TEXT` replies with TEXT, unless the message is an order such as `TEXT, fail`,
/// `TEXT, hang`, `TEXT, keep silent` or `TEXT, say MORE`.
/// Of the judges, `first` always picks the first reply, `fair` picks the one that says "good", and `mute` picks
/// neither. `thinker` agrees with `fair`, but needs 2000 tokens to think first.
async fn answer(State(asked): State<Asked>, Json(body): Json<Value>) -> (StatusCode, Json<Value>) {
    asked.lock().unwrap().push(body.clone());
    let model = body["model"].as_str().unwrap();
    let message = body["messages"].as_array().unwrap().last().unwrap()["content"].as_str().unwrap();
    let text = model.trim_start_matches("says:");
    let content = match (model, message.strip_prefix(&format!("{text}, ")).or(message.strip_prefix("all, "))) {
        ("first", _) => "A",
        ("fair", _) if message.contains("Reply A: \"good") => "A",
        ("fair", _) => "B",
        ("thinker", _) if body["max_tokens"].as_u64() < Some(2000) => {
            let choice = json!({"message": {"content": "<think>\nB"}, "finish_reason": "length"});
            return (StatusCode::OK, Json(json!({"choices": [choice]})));
        }
        ("thinker", _) if message.contains("Reply A: \"good") => "<think>\nB\n</think>Reply B is poor.\n\nVerdict: A",
        ("thinker", _) => "<think>\nA\n</think>Reply A is poor.\n\nVerdict: B",
        ("mute", _) => "I would rather not say",
        (_, Some("fail")) => {
            return (StatusCode::INTERNAL_SERVER_ERROR, Json(json!({"error": format!("{model} broke")})));
        }
        (_, Some("keep silent")) => "",
        (_, Some("hang")) => std::future::pending().await,
        (_, Some(order)) => order.trim_start_matches("say "),
        (_, None) => text,
    };
    (StatusCode::OK, Json(json!({"choices": [{"message": {"content": content}}]})))
}

pub struct Troupe {
    pub server: Server,
    pub data: TempDir,
    host: String,
    asked: Asked,
}

impl Troupe {
    /// Starts a platform, and submits one entry for each of `texts`. The entry for `good` has the id `entry-good_v1`.
    pub async fn start(judge: &str, flags: &[&str], texts: &[&str]) -> Self {
        let listener = gauntlet_spine::bind("127.0.0.1:0").await.unwrap();
        let (host, data) = (listener.local_addr().unwrap().to_string(), TempDir::new().unwrap());
        let (asked, routes) = (Asked::default(), Router::new().route("/v1/chat/completions", post(answer)));
        tokio::spawn(axum::serve(listener, routes.with_state(asked.clone())).into_future());
        let mut server = Server::start(Self::own_platform("up", &data, &host, judge).args(flags)).await;
        server.channel = Channel::public(&server.address, Some(OPERATOR)).unwrap();
        let troupe = Self { server, data, host, asked };
        join_all(texts.iter().map(|text| troupe.submit(text))).await;
        troupe
    }

    pub async fn submit(&self, text: &str) {
        self.submit_for("ann", text).await;
    }

    /// Makes a key on a platform that was started with `--admin-key` [`OPERATOR`].
    pub async fn key(&self, name: &str, role: &str) -> String {
        self.text(&["keys", "create", name, "--role", role]).await.trim().into()
    }

    pub async fn submit_for(&self, developer: &str, text: &str) {
        let mut submit =
            self.command(&["submit", &format!("says:{text}"), "--name", &format!("entry-{text}"), "--watch"]);
        submit.args([
            "--endpoint",
            &format!("http://{}", self.host),
            "--developer",
            developer,
            "--latency-budget",
            "0.001",
        ]);
        succeed(&mut submit).await;
    }

    /// How often the entry that says `text` has been sent `message`.
    pub fn times_asked(&self, text: &str, message: &str) -> usize {
        let is_it = |body: &&Value| {
            body["model"] == format!("says:{text}")
                && body["messages"].as_array().unwrap().last().unwrap()["content"] == message
        };
        self.asked.lock().unwrap().iter().filter(is_it).count()
    }

    fn own_platform(command: &str, data: &TempDir, host: &str, judge: &str) -> Command {
        let mut command = gauntlet(&[command, "--endpoint-hosts", host, "--judge", judge]);
        command.args(["--judge-endpoint", &format!("http://{host}"), "--data"]).arg(data.path());
        command.env("GAUNTLET_LOG", "error").env("GAUNTLET_BATTLES", "0");
        command
    }

    /// Builds a command that starts a platform on the same data, to run after this one has stopped.
    pub fn again(&self, command: &str, judge: &str) -> Command {
        Self::own_platform(command, &self.data, &self.host, judge)
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = gauntlet(args);
        command.args(["--server", &self.server.address]).env(KEY, OPERATOR);
        command
    }

    pub async fn text(&self, args: &[&str]) -> String {
        String::from_utf8(succeed(&mut self.command(args)).await.stdout).unwrap()
    }

    pub async fn json(&self, args: &[&str]) -> Value {
        json_of(&succeed(self.command(args).arg("--json")).await)
    }

    pub fn ranking(&self) -> Ranking {
        self.server.channel.ranking()
    }

    pub async fn board(&self, name: &str) -> Leaderboard {
        self.ranking()
            .get_leaderboard(GetLeaderboardRequest { board: name.into(), ..Default::default() })
            .await
            .unwrap()
            .into_inner()
    }

    pub async fn standing(&self, text: &str, board: &str) -> Standing {
        let request = GetStandingRequest { submission_id: format!("entry-{text}_v1"), board: board.into() };
        self.ranking().get_standing(request).await.unwrap().into_inner()
    }

    pub async fn battle(&self, message: &str) -> Result<BlindBattle, Status> {
        let chat_history = vec![Turn { sender: "User".into(), message: message.into() }];
        let conversation = Some(ChatRequest { chat_history, ..ChatRequest::default() });
        Ok(self.ranking().create_battle(CreateBattleRequest { conversation, ..Default::default() }).await?.into_inner())
    }

    pub async fn vote(&self, battle: &BlindBattle, outcome: Outcome) -> Result<Battle, Status> {
        let vote = CastVoteRequest { battle_id: battle.id.clone(), outcome: outcome.into(), ..Default::default() };
        Ok(self.ranking().cast_vote(vote).await?.into_inner())
    }

    /// Asks for a chat completion, with more `fields`.
    pub async fn complete(&self, key: &str, model: &str, message: &str, mut fields: Value) -> (u16, Value) {
        (fields["model"], fields["messages"]) = (model.into(), json!([{"role": "user", "content": message}]));
        self.server.post(key, "/v1/chat/completions", fields).await
    }

    /// Has a user vote for the reply that comes first in `preferred`, through OpenAI's routes. Returns the vote's answer.
    pub async fn user_votes(&self, key: &str, model: &str, user: &str, preferred: &[&str]) -> Value {
        let (_, battle) =
            self.complete(key, model, &format!("I am {user}"), json!({"battle": true, "user": user})).await;
        let place =
            |index: usize| preferred.iter().position(|text| battle["choices"][index]["message"]["content"] == *text);
        let vote = json!({"reply_id": battle["id"], "choice": u8::from(place(1) < place(0)), "feedback": "Why not?"});
        let (status, answer) = self.server.post(key, "/v1/feedback", vote).await;
        assert_eq!(status, 200, "{battle} {answer}");
        answer
    }

    /// Votes for the reply that comes later in the alphabet.
    pub async fn battle_and_vote(&self) -> Result<Battle, Status> {
        let blind = self.battle("Hello").await?;
        self.vote(&blind, if blind.left_reply > blind.right_reply { Outcome::Left } else { Outcome::Right }).await
    }
}
