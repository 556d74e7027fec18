//! Submissions that share a replica: settings of one model, and adapters of one base.

use gauntlet_proto::v1::*;
use gauntlet_testkit::TinyModel;
use serde_json::json;
use tonic::Code;

use crate::support::*;

async fn deploy(platform: &Platform, model: &str, name: &str, flags: &[&str]) -> Submission {
    let mut command = platform.command(&["submit", model, "--name", name, "--json", "--watch"]);
    command.args(["--reward-model", platform.reward.name(), "--latency-budget", "0.001", "--max-output-tokens", "12"]);
    platform.submission(json_of(&succeed(command.args(flags)).await)["id"].as_str().unwrap()).await
}

async fn chat(platform: &Platform, id: &str) -> ChatResponse {
    platform.server.channel.inference().chat(chat_request(id)).await.unwrap().into_inner()
}

async fn deployment(platform: &Platform, id: &str) -> Deployment {
    platform.deployments().await.into_iter().find(|deployment| deployment.id == id).unwrap()
}

#[tokio::test]
async fn settings_of_one_model_share_a_process_and_each_keeps_its_own_life() {
    let (platform, model) = (Platform::start(&[("GAUNTLET_MAX_REQUESTS", "8")]).await, TinyModel::llama(1));
    deploy(&platform, model.name(), "two", &["--best-of", "2"]).await;
    deploy(&platform, model.name(), "plain", &["--best-of", "3", "--response-template", "Reply:"]).await;
    let (two, plain) = (deployment(&platform, "two_v1").await, deployment(&platform, "plain_v1").await);
    assert_eq!(two.process_id, plain.process_id);
    let replies = [chat(&platform, "two_v1").await, chat(&platform, "plain_v1").await];
    assert_eq!(
        replies.each_ref().map(|it| (it.candidates.len(), it.model_input.ends_with("Reply:"))),
        [(2, false), (3, true)]
    );

    // One's full queue refuses only its own requests.
    let params = GenerationParams { max_output_tokens: Some(1500), best_of: Some(8), ..Default::default() };
    let long = ChatRequest { generation_params: Some(params), ignore_eos: true, ..chat_request("two_v1") };
    let flood = (0..12).map(async |_| platform.server.channel.inference().stream_chat(long.clone()).await);
    let flood = futures::future::join_all(flood).await;
    assert!(flood.iter().any(|call| call.as_ref().is_err_and(|status| status.code() == Code::ResourceExhausted)));
    assert_eq!(chat(&platform, "plain_v1").await.candidates, replies[1].candidates);
    drop(flood);

    // The replica outlives its first member, and starts again after that one's artifact has been collected.
    succeed(&mut platform.command(&["teardown", "two_v1"])).await;
    let refusal = platform.server.channel.inference().chat(chat_request("two_v1")).await.unwrap_err();
    assert_eq!(refusal.code(), Code::FailedPrecondition);
    assert_eq!(deployment(&platform, "plain_v1").await.process_id, plain.process_id);
    let collect = CollectArtifactsRequest { min_age_seconds: Some(0), dry_run: false };
    let collected = platform.server.channel.intake().collect_artifacts(collect).await.unwrap().into_inner();
    assert!(collected.keys.contains(&two.spec.unwrap().model_artifact));
    signal(plain.process_id, "KILL").await;
    let is_back = async || {
        let now = deployment(&platform, "plain_v1").await;
        (now.process_id != plain.process_id && now.state() == ReplicaState::Ready).then_some(())
    };
    eventually("it was served again", is_back).await;
    assert_eq!(chat(&platform, "plain_v1").await.candidates, replies[1].candidates);

    succeed(&mut platform.command(&["teardown", "plain_v1"])).await;
    let left = Vec::from_iter(platform.deployments().await.into_iter().map(|it| it.id));
    assert!(left.iter().all(|id| id.starts_with("judge-")), "{left:?}");
}

#[tokio::test]
async fn adapters_come_and_go_on_a_running_base_and_answer_as_their_merged_forms_do() {
    let (platform, base) = (Platform::start(&[]).await, TinyModel::llama(1));
    let adapters = [1, 2].map(|seed| TinyModel::lora(base.path(), seed, 4));
    let flags = ["--best-of", "2", "--profile", "none"];
    let first = deploy(&platform, adapters[0].name(), "first", &flags).await;
    let (process, alone) = (deployment(&platform, "first_v1").await.process_id, chat(&platform, "first_v1").await);
    let second = deploy(&platform, adapters[1].name(), "second", &flags).await;
    let merged = deploy(&platform, adapters[1].name(), "merged", &[&flags[..], &["--merge-adapter"]].concat()).await;
    let [first, second, merged] = [first, second, merged].map(|submission| submission.artifact.unwrap());
    assert!(first.base_key == second.base_key && first.key != second.key && merged.base_key.is_empty());
    assert!(second.report.unwrap().mean_kl() < 1e-6);
    assert_eq!(deployment(&platform, "second_v1").await.process_id, process);
    assert_ne!(deployment(&platform, "merged_v1").await.process_id, process);

    let replies = futures::future::join_all(["first_v1", "second_v1", "merged_v1"].map(|id| chat(&platform, id))).await;
    assert_eq!(replies[0].candidates, alone.candidates);
    assert!(replies[1].reply == replies[2].reply && replies[0].reply != replies[1].reply);
    let body = json!({"model": "second_v1", "messages": [{"role": "user", "content": "Hello"}], "seed": 1});
    let over_http = platform.server.request(reqwest::Method::POST, "/v1/chat/completions").json(&body).send().await;
    let over_http: serde_json::Value = over_http.unwrap().json().await.unwrap();
    assert_eq!(over_http["choices"][0]["message"]["content"].as_str().unwrap().trim(), replies[1].reply);

    succeed(&mut platform.command(&["teardown", "second_v1"])).await;
    let collect = CollectArtifactsRequest { min_age_seconds: Some(0), dry_run: false };
    let collected = platform.server.channel.intake().collect_artifacts(collect).await.unwrap().into_inner();
    assert!(collected.keys.contains(&second.key) && !collected.keys.contains(&first.base_key));
    assert_eq!(deployment(&platform, "first_v1").await.process_id, process);
    assert_eq!(chat(&platform, "first_v1").await.candidates, alone.candidates);
}

#[tokio::test]
async fn the_gate_holds_the_served_adapter_to_its_limit_and_a_damaged_one_is_made_again() {
    let (platform, base) = (Platform::start(&[]).await, TinyModel::llama(1));
    let adapter = TinyModel::lora(base.path(), 1, 4);
    let live = deploy(&platform, adapter.name(), "live", &[]).await.artifact.unwrap();
    let mean_kl = live.report.as_ref().unwrap().mean_kl();
    assert!(mean_kl > 0.0 && mean_kl < 0.01, "{mean_kl}");
    let mut strict = platform.submit_command(adapter.name());
    let output = strict.args(["--watch", "--max-mean-kl", &(mean_kl / 2.0).to_string()]).output().await.unwrap();
    assert_eq!(json_of(&output)["failure"]["stage"], "quantize");

    let before = chat(&platform, "live_v1").await;
    let weights = platform.data.path().join("artifacts").join(&live.key).join("adapter_model.safetensors");
    std::fs::write(
        weights,
        std::fs::read(TinyModel::lora(base.path(), 2, 4).path().join("adapter_model.safetensors")).unwrap(),
    )
    .unwrap();
    signal(deployment(&platform, "live_v1").await.process_id, "KILL").await;
    let is_remade = async || {
        let now = platform.submission("live_v1").await;
        (now.status_changes.len() > 2 && now.status() == SubmissionStatus::Deployed).then_some(())
    };
    eventually("it was made again", is_remade).await;
    assert_eq!(chat(&platform, "live_v1").await.candidates, before.candidates);
}

#[tokio::test]
async fn what_does_not_fit_the_shared_replica_gets_one_of_its_own() {
    let environment = [("GAUNTLET_KV_CACHE_MIB", "1"), ("GAUNTLET_ADAPTER_MEMORY_MIB", "0")];
    let (platform, base) = (Platform::start(&environment).await, TinyModel::llama(1));
    let adapter = TinyModel::lora(base.path(), 1, 4);
    deploy(&platform, base.name(), "small", &["--best-of", "2"]).await;
    deploy(&platform, adapter.name(), "adapter", &["--best-of", "2"]).await;
    deploy(&platform, base.name(), "large", &["--best-of", "8", "--thinking-token-budget", "1000"]).await;
    let submitted = platform.deployments().await.into_iter().filter(|it| it.id.ends_with("_v1"));
    let pools = submitted.map(|it| (it.id, !it.spec.unwrap().pool.is_empty()));
    assert!(
        pools
            .eq([("adapter_v1", false), ("large_v1", false), ("small_v1", true)]
                .map(|(id, shares)| (id.into(), shares)))
    );
    assert_ne!(chat(&platform, "adapter_v1").await.reply, chat(&platform, "small_v1").await.reply);
}

#[tokio::test]
async fn a_live_tenant_that_no_longer_fits_moves_to_its_own_replica_and_shows_why() {
    let (mut platform, base) = (Platform::start(&[]).await, TinyModel::llama(1));
    let adapter = TinyModel::lora(base.path(), 1, 4);
    deploy(&platform, adapter.name(), "adapter", &["--best-of", "2"]).await;
    let before = chat(&platform, "adapter_v1").await;
    platform.server.child.kill().await.unwrap();
    platform.server =
        Platform::up(platform.data.path(), &platform.reward, &[("GAUNTLET_ADAPTER_MEMORY_MIB", "0")]).await;
    let has_moved = async || {
        let now = platform.submission("adapter_v1").await;
        (now.status_changes.len() > 2 && now.status() == SubmissionStatus::Deployed).then_some(())
    };
    eventually("it moved", has_moved).await;
    assert_eq!(chat(&platform, "adapter_v1").await.candidates, before.candidates);
    let shown = succeed(&mut platform.command(&["show", "adapter_v1"])).await;
    assert!(String::from_utf8_lossy(&shown.stdout).contains("not_shared"));
}

#[tokio::test]
async fn the_baseline_of_a_sweep_differs_from_its_rows_only_in_what_is_swept() {
    let (platform, model) = (Platform::start(&[]).await, TinyModel::llama(1));
    let mut run = platform.command(&["run", model.name(), "--baseline", model.name(), "--sweep", "seed=1,2"]);
    run.args(["--reward-model", platform.reward.name(), "--best-of", "2", "--latency-budget", "0.001"]);
    succeed(run.args(["--max-output-tokens", "4"])).await;
    let [baseline, row] = ["tiny-1_v1", "tiny-1-seed-2_v1"].map(async |id| platform.submission(id).await.spec.unwrap());
    let (baseline, row) = (baseline.await, row.await);
    assert_eq!((baseline.seed(), row.seed()), (0, 2));
    assert_eq!((baseline.generation_params, baseline.reward_model), (row.generation_params, row.reward_model));
}

#[tokio::test]
async fn an_idle_replica_sleeps_unless_a_member_forbids_it_and_the_next_request_wakes_it() {
    let (platform, base) = (Platform::start(&[("GAUNTLET_SCALE_DOWN_AFTER", "1")]).await, TinyModel::llama(1));
    let adapter = TinyModel::lora(base.path(), 1, 4);
    deploy(&platform, adapter.name(), "sleepy", &["--best-of", "2"]).await;
    let before = chat(&platform, "sleepy_v1").await;
    let is_asleep = async || {
        let is_asleep = deployment(&platform, "sleepy_v1").await.state() == ReplicaState::Asleep;
        (is_asleep && replicas_of(platform.data.path()) == 0).then_some(())
    };
    eventually("it slept", is_asleep).await;
    assert_eq!(chat(&platform, "sleepy_v1").await.candidates, before.candidates);

    deploy(&platform, base.name(), "wakeful", &["--best-of", "2", "--scale-to-zero=false"]).await;
    let process = deployment(&platform, "wakeful_v1").await.process_id;
    tokio::time::sleep(std::time::Duration::from_secs(6)).await;
    let sleepy = deployment(&platform, "sleepy_v1").await;
    assert_eq!((sleepy.state(), sleepy.process_id), (ReplicaState::Ready, process));
}

#[tokio::test]
async fn a_sweep_gives_one_verdict_and_a_smaller_best_of_reads_what_it_would_have_written() {
    let (platform, model) = (Platform::start(&[]).await, TinyModel::llama(1));
    let mut run = platform.command(&["run", model.name(), "--json", "--reward-model", platform.reward.name()]);
    run.args(["--max-input-tokens", "200", "--max-output-tokens", "6", "--latency-budget", "1"]);
    let found = json_of(&succeed(run.args(["--sweep", "temperature=0.5,1", "--sweep", "best_of=2,5"])).await);
    assert_eq!(found["verdict"]["comparisons"].as_array().unwrap().len(), 6);
    let entrants = platform.deployments().await.into_iter().filter(|it| it.id.starts_with("tiny-1-"));
    let processes = std::collections::HashSet::<_>::from_iter(entrants.map(|it| it.process_id));
    assert_eq!(processes.len(), 1);

    // Sides are drawn by a hash, and among this many battles both orders occur.
    let battles = platform.server.channel.ranking().list_battles(ListBattlesRequest::default()).await.unwrap();
    let ids =
        battles.into_inner().battles.into_iter().map(|it| [it.left, it.right].map(|it| it.unwrap().submission_id));
    let orders = Vec::from_iter(ids.map(|[left, right]| left < right));
    assert!(orders.len() >= 20 && orders.contains(&true) && orders.contains(&false), "{orders:?}");

    let id = "tiny-1-temperature-0.5-best_of-2_v1";
    let request = ListAnswersRequest { submission_id: id.into(), ..ListAnswersRequest::default() };
    let answers = platform.server.channel.intake().list_answers(request).await.unwrap().into_inner().answers;
    assert!(!answers.is_empty());
    for answer in answers {
        assert_eq!(answer.read_from, "tiny-1-temperature-0.5-best_of-5_v1");
        let chat = ChatRequest { submission_id: id.into(), ..answer.conversation.unwrap() };
        let own = platform.server.channel.inference().chat(chat).await.unwrap().into_inner();
        assert_eq!((own.reply, own.candidates, own.model_input), (answer.reply, answer.candidates, answer.model_input));
    }
}
