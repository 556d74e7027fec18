//! Keys, roles, the audit and the limits.

use gauntlet_proto::v1::*;
use gauntlet_spine::client::Channel;
use gauntlet_testkit::TinyModel;
use reqwest::Method;
use serde_json::json;
use tonic::Code;

use crate::support::*;

async fn new_key(platform: &Platform, admin: &str, name: &str, role: &str) -> String {
    let output = succeed(platform.command(&["keys", "create", name, "--role", role]).env(KEY, admin)).await;
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

fn holder(platform: &Platform, key: &str) -> Channel {
    Channel::public(&platform.server.address, Some(key)).unwrap()
}

async fn with_operator(more: &[(&str, &str)]) -> Platform {
    let folders = std::env::temp_dir().display().to_string();
    Platform::start(&[&[("GAUNTLET_ADMIN_KEY", OPERATOR), ("GAUNTLET_MODEL_FOLDERS", &folders)], more].concat()).await
}

#[tokio::test]
async fn the_first_key_closes_the_platform_for_good_and_no_secret_is_stored() {
    let (mut platform, model) = (Platform::start(&[]).await, TinyModel::llama(1));
    let said = fail(&mut platform.command(&["keys", "create", "ann", "--role", "Developer"])).await;
    assert!(said.contains("first key") && said.contains("admin"), "{said}");
    let admin = new_key(&platform, "", "ops", "admin").await;
    let said = fail(&mut platform.command(&["list"])).await;
    assert!(said.contains(KEY), "{said}");
    let said = stderr(&platform.submit_command(model.name()).env(KEY, &admin).output().await.unwrap());
    assert!(said.contains("--model-folders"), "{said}");

    succeed(platform.command(&["keys", "revoke", &admin]).env(KEY, &admin)).await;
    platform.server.child.kill().await.unwrap();
    let digits = admin.rsplit('_').next().unwrap();
    for file in std::fs::read_dir(platform.data.path()).unwrap() {
        let content = std::fs::read(file.unwrap().path()).unwrap_or_default();
        assert!(!String::from_utf8_lossy(&content).contains(digits));
    }
    platform.server = Platform::up(platform.data.path(), &platform.reward, &[]).await;
    for (key, expected) in [(admin.as_str(), "revoked"), ("guess", "no such API key"), ("", "only calls with")] {
        let said = fail(platform.command(&["list"]).env(KEY, key)).await;
        assert!(said.contains(expected), "{said}");
    }
}

#[tokio::test]
async fn each_role_may_call_what_the_manual_says_and_no_more() {
    let platform = with_operator(&[]).await;
    let mut keys = vec![String::new()];
    for role in ["reader", "voter", "developer", "admin"] {
        keys.push(new_key(&platform, OPERATOR, role, role).await);
    }
    let [reader, voter, developer, admin] = [1, 2, 3, 4];
    for (rpc, least) in [
        ("IntakeService/ListSubmissions", reader),
        ("IntakeService/WatchSubmission", reader),
        ("RankingService/GetLeaderboard", reader),
        ("RankingService/CreateBattle", voter),
        ("RankingService/CastVote", voter),
        ("SignalService/ReportSignal", voter),
        ("SignalService/GetSignals", reader),
        ("SignalService/RecordTraffic", admin),
        ("VoterService/ListVoters", admin),
        ("VoterService/VoidVotes", admin),
        ("VoterService/EraseConversations", admin),
        ("TrainingService/ListTrainings", reader),
        ("TrainingService/CancelTraining", admin),
        ("QuantizerService/GetTrainedHead", admin),
        ("IntakeService/UpdateChallengers", developer),
        ("IntakeService/SettleChallenger", admin),
        ("InferenceService/Chat", developer),
        ("InferenceService/Score", developer),
        ("IntakeService/CreateSubmission", developer),
        ("IntakeService/TeardownSubmission", developer),
        ("IntakeService/ReadSubmissionArtifact", developer),
        ("IntakeService/GetName", reader),
        ("IntakeService/Promote", developer),
        ("IntakeService/Rollback", developer),
        ("IntakeService/DeleteName", developer),
        ("IntakeService/PinSubmission", admin),
        ("QuantizerService/ReadArtifact", admin),
        ("DeployerService/LeaseHardware", admin),
        ("IntakeService/CollectArtifacts", admin),
        ("QuantizerService/CheckArtifact", admin),
        ("QuantizerService/SweepArtifacts", admin),
        ("DeployerService/GetDeployment", admin),
        ("StressService/RunStress", admin),
        ("AccessService/CreateKey", admin),
        ("AccessService/ListAuditEntries", admin),
    ] {
        for (role, key) in keys.iter().enumerate() {
            let call = platform.server.request(Method::POST, &format!("/gauntlet.v1.{rpc}")).bearer_auth(key);
            let reply = call.header("content-type", "application/grpc").body(vec![0; 5]).send().await.unwrap();
            let code = reply.headers().get("grpc-status").map(|code| Code::from_bytes(code.as_bytes()));
            let refusal = code.filter(|code| matches!(code, Code::Unauthenticated | Code::PermissionDenied));
            let expected =
                if role == 0 { Some(Code::Unauthenticated) } else { (role < least).then_some(Code::PermissionDenied) };
            assert_eq!(refusal, expected, "{rpc} {role}");
        }
    }
    for (role, models, completion) in [(0, 401, 401), (voter, 200, 403), (developer, 200, 404)] {
        let ask = |method, path| platform.server.request(method, path).bearer_auth(&keys[role]);
        assert_eq!(ask(Method::GET, "/v1/models").send().await.unwrap().status(), models);
        for path in ["/v1/completions", "/v1/systemone"] {
            assert_eq!(ask(Method::POST, path).json(&json!({"model": "a"})).send().await.unwrap().status(), completion);
        }
    }
}

#[tokio::test]
async fn a_developer_changes_only_their_own_and_the_audit_has_each_try() {
    let (platform, model) = (with_operator(&[]).await, TinyModel::llama(1));
    let (ann, bob) = (
        new_key(&platform, OPERATOR, "Ánn", "developer").await,
        new_key(&platform, OPERATOR, "bob", "developer").await,
    );
    let mut submit = platform.submit_command(model.name());
    let made = json_of(&succeed(submit.args(["--name", "a", "--developer", "bob", "--watch"]).env(KEY, &ann)).await);
    assert_eq!(made["spec"]["developer"], "Ánn");

    for command in ["deactivate", "redeploy", "resubmit", "teardown"] {
        let said = fail(platform.command(&[command, "a_v1"]).env(KEY, &bob)).await;
        assert!(said.contains("a_v1 is Ánn's"), "{said}");
    }
    let mut forged = tonic::Request::new(TeardownSubmissionRequest { id: "a_v1".into(), ..Default::default() });
    forged
        .metadata_mut()
        .insert_bin("gauntlet-developer-bin", tonic::metadata::MetadataValue::from_bytes("Ánn".as_bytes()));
    assert_eq!(
        holder(&platform, &bob).intake().teardown_submission(forged).await.unwrap_err().code(),
        Code::PermissionDenied
    );

    // An API key must not let its holder call a replica directly, bypassing the gateway.
    let deployment =
        holder(&platform, OPERATOR).deployer().get_deployment(GetDeploymentRequest { id: "a_v1".into() }).await;
    let replica = Channel::public(&deployment.unwrap().into_inner().address, Some(OPERATOR)).unwrap();
    assert_eq!(replica.inference().chat(chat_request("a_v1")).await.unwrap_err().code(), Code::Unauthenticated);
    holder(&platform, &bob).inference().chat(chat_request("a_v1")).await.unwrap();

    succeed(platform.command(&["teardown", "a_v1"]).env(KEY, &ann)).await;
    let audit = json_of(&succeed(platform.command(&["audit", "a_v1", "--json"]).env(KEY, OPERATOR)).await);
    let entries = audit["entries"].as_array().unwrap();
    let lines = Vec::from_iter(
        entries.iter().map(|entry| ["caller", "method", "outcome"].map(|it| entry[it].as_str().unwrap())),
    );
    assert_eq!(lines.len(), 7);
    assert_eq!(lines[0], ["Ánn", "TeardownSubmission", "Ok"]);
    assert_eq!(lines[5], ["bob", "DeactivateSubmission", "PermissionDenied"]);
    assert_eq!((lines[6], &entries[6]["trace_id"]), (["Ánn", "CreateSubmission", "Ok"], &made["trace_id"]));
}

#[tokio::test]
async fn a_developer_exports_and_promotes_only_their_own() {
    let (platform, out) = (with_operator(&[]).await, tempfile::tempdir().unwrap());
    let mut made = Vec::new();
    for (seed, name) in [(1, "ann"), (2, "bob")] {
        let (key, model) = (new_key(&platform, OPERATOR, name, "developer").await, TinyModel::llama(seed));
        let mut submit = platform.submit_command(model.name());
        let submission = json_of(&succeed(submit.args(["--name", name, "--watch"]).env(KEY, &key)).await);
        made.push((key, submission["artifact"]["key"].as_str().unwrap().to_owned()));
    }
    let [(ann, artifact), (bob, _)] = <[_; 2]>::try_from(made).unwrap();
    let mut export = platform.command(&["export", "ann_v1", "--out", out.path().to_str().unwrap()]);
    assert!(fail(export.env(KEY, &bob)).await.contains("ann_v1 is ann's"));
    let through_own = ReadSubmissionArtifactRequest { id: "bob_v1".into(), key: artifact };
    assert!(holder(&platform, &bob).intake().read_submission_artifact(through_own).await.is_err());
    succeed(export.env(KEY, &ann)).await;
    assert!(out.path().join("serve.sh").exists());

    for (key, command, refusal) in [
        (ann.as_str(), "promote ann_v1 --as chat", None),
        (&bob, "promote ann_v1 --as other", Some("ann_v1 is ann's")),
        (&bob, "promote bob_v1 --as CHAT", Some("chat is ann's")),
        (OPERATOR, "promote bob_v1 --as chat", None),
        (&bob, "challenge chat --share 100%", Some("chat is ann's")),
        (&ann, "challenge chat bob_v1", Some("bob_v1 is bob's")),
        (&bob, "rollback chat", Some("chat is ann's")),
        (&bob, "names chat --delete", Some("chat is ann's")),
        (&ann, "rollback chat", None),
        (OPERATOR, "promote bob_v1 --as main", None),
        (&bob, "names main --delete", Some("main is the admins'")),
    ] {
        let mut command = platform.command(&Vec::from_iter(command.split(' ')));
        match refusal {
            Some(refusal) => assert!(fail(command.env(KEY, key)).await.contains(refusal), "{refusal}"),
            None => _ = succeed(command.env(KEY, key)).await,
        }
    }
    let audit = json_of(&succeed(platform.command(&["audit", "chat", "--json"]).env(KEY, OPERATOR)).await);
    assert_eq!(["caller", "method", "outcome"].map(|it| &audit["entries"][0][it]), ["ann", "Rollback", "Ok"]);
}

#[tokio::test]
async fn a_developer_takes_no_name_of_anothers_and_undoes_no_stop_of_an_admins() {
    let (platform, model) = (with_operator(&[]).await, TinyModel::llama(1));
    let (ann, bob) = (
        new_key(&platform, OPERATOR, "ann", "developer").await,
        new_key(&platform, OPERATOR, "Bob", "developer").await,
    );
    let by = |key: &str, args: &[&str]| {
        let mut command = platform.command(args);
        command.env(KEY, key);
        command
    };
    for (key, id) in [(&ann, "tiny-1_v1"), (&bob, "bob-tiny-1_v1")] {
        assert_eq!(
            json_of(&succeed(platform.submit_command(model.name()).arg("--watch").env(KEY, key)).await)["id"],
            id
        );
    }
    for args in [["submit", model.name(), "--name", "TINY-1"], ["resubmit", "bob-tiny-1_v1", "--name", "tiny-1"]] {
        let said = fail(&mut by(&bob, &args)).await;
        assert!(said.starts_with("error: name: ") && said.contains("ann's"), "{said}");
    }

    succeed(&mut by(&bob, &["deactivate", "bob-tiny-1_v1"])).await;
    succeed(&mut by(&bob, &["redeploy", "bob-tiny-1_v1"])).await;
    for stop in ["deactivate", "teardown"] {
        succeed(&mut by(OPERATOR, &[stop, "bob-tiny-1_v1"])).await;
        let request = RedeploySubmissionRequest { id: "bob-tiny-1_v1".into(), ..Default::default() };
        let refusal = holder(&platform, &bob).intake().redeploy_submission(request).await.unwrap_err();
        assert_eq!(refusal.code(), Code::PermissionDenied);
        succeed(&mut by(OPERATOR, &["redeploy", "bob-tiny-1_v1", "--watch"])).await;
    }
}

#[tokio::test]
async fn a_replica_answers_only_for_its_own_deployment() {
    let (platform, model) = (Platform::start(&[("GAUNTLET_SERVICE_TOKEN", OPERATOR)]).await, TinyModel::llama(1));
    let id = platform.deploy(model.name()).await.id;
    let replica = Channel::public(&platform.deployments().await[0].address, Some(OPERATOR)).unwrap();
    replica.only_to(&id).inference().chat(chat_request("")).await.unwrap();
    assert_eq!(
        replica.only_to("other_v1").inference().chat(chat_request("")).await.unwrap_err().code(),
        Code::Unavailable
    );
}

#[tokio::test]
async fn no_port_opens_beyond_loopback_without_a_secret() {
    let (data, model) = (tempfile::tempdir().unwrap(), TinyModel::llama(1));
    let mut up = gauntlet(&["up", "--listen", "0.0.0.0:0", "--data"]);
    let said = fail(up.arg(data.path()).env("GAUNTLET_LOG", "error")).await;
    assert!(said.contains("GAUNTLET_ADMIN_KEY"), "{said}");
    let said = fail(&mut gauntlet(&["serve", model.name(), "--listen", "0.0.0.0:0"])).await;
    assert!(said.contains("GAUNTLET_SERVICE_TOKEN"), "{said}");
    let said =
        fail(gauntlet(&["serve", model.name(), "--listen", "127.0.0.1:0"]).env("GAUNTLET_SERVICE_TOKEN", "short"))
            .await;
    assert!(said.contains("at least 24 characters"), "{said}");
}

#[tokio::test]
async fn each_limit_has_its_own_refusal() {
    let platform = with_operator(&[("GAUNTLET_RATE_LIMIT", "20"), ("GAUNTLET_MAX_MODEL_MIB", "0")]).await;
    let model = TinyModel::llama(1);
    let said = stderr(&platform.submit_command(model.name()).env(KEY, OPERATOR).output().await.unwrap());
    assert!(said.contains("1 MiB") && said.contains("--max-model-mib"), "{said}");

    let huge = CreateSubmissionRequest { request_id: "x".repeat(5 << 20), ..Default::default() };
    assert_eq!(
        holder(&platform, OPERATOR).intake().create_submission(huge).await.unwrap_err().code(),
        Code::OutOfRange
    );

    // The rate limit's minute may roll over once during these calls, so between 20 and 40 succeed.
    let busy = holder(&platform, &new_key(&platform, OPERATOR, "busy", "reader").await);
    let list = async |caller: Channel| caller.intake().list_submissions(ListSubmissionsRequest::default()).await;
    let answers = futures::future::join_all(vec![busy; 50].into_iter().map(list)).await;
    let refusals = Vec::from_iter(answers.into_iter().filter_map(Result::err));
    assert!((10..=30).contains(&refusals.len()), "{}", refusals.len());
    assert!(
        refusals.iter().all(|it| it.code() == Code::ResourceExhausted && it.message().contains("20 requests a minute"))
    );
    list(holder(&platform, OPERATOR)).await.unwrap();
}
