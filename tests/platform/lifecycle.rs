//! Replicas that die or hang, and submissions that are torn down at awkward moments.

use gauntlet_proto::v1::*;
use gauntlet_testkit::TinyModel;
use tonic::Code;

use crate::support::*;

const ID: &str = "tiny-1_v1";

#[tokio::test]
async fn a_replica_that_dies_or_hangs_is_replaced() {
    let (platform, model) = (Platform::start(&[]).await, TinyModel::llama(1));
    platform.deploy(model.name()).await;
    for (name, cause) in [("KILL", "SIGKILL"), ("STOP", "did not answer 3 health checks")] {
        let old = platform.deployments().await[0].process_id;
        signal(old, name).await;
        let replaced = async || {
            platform.deployments().await.pop().filter(|now| now.process_id != old && now.state() == ReplicaState::Ready)
        };
        let new = eventually("it was replaced", replaced).await;
        assert!(new.last_error.contains(cause), "{}", new.last_error);
        assert_eq!(replicas_of(platform.data.path()), 1);
        platform.server.channel.inference().chat(chat_request(ID)).await.unwrap();
    }
}

#[tokio::test]
async fn a_restarted_platform_serves_its_live_submissions_again() {
    let (mut platform, model) = (Platform::start(&[]).await, TinyModel::llama(1));
    platform.deploy(model.name()).await;
    let before = platform.server.channel.inference().chat(chat_request(ID)).await.unwrap().into_inner();
    platform.server.child.kill().await.unwrap();
    eventually("the replica ended", async || (replicas_of(platform.data.path()) == 0).then_some(())).await;

    platform.server = Platform::up(platform.data.path(), &platform.reward, &[]).await;
    assert_eq!(
        platform.server.channel.inference().chat(chat_request(ID)).await.unwrap().into_inner().candidates,
        before.candidates
    );
    assert_eq!(replicas_of(platform.data.path()), 1);
}

#[tokio::test]
async fn a_teardown_during_start_up_leaves_nothing_and_a_late_deployment_is_reaped() {
    let (platform, model) = (Platform::start(&[]).await, TinyModel::llama(1));
    let mut submit = platform.submit_command(model.name());
    let tear_down = async {
        let deployment = eventually("it was deployed", async || platform.deployments().await.pop()).await;
        platform
            .server
            .channel
            .intake()
            .teardown_submission(TeardownSubmissionRequest { id: ID.into(), cause: "a test".into() })
            .await
            .unwrap();
        deployment
    };
    let (_, deployment) = tokio::join!(succeed(&mut submit), tear_down);
    let submission = platform.submission(ID).await;
    assert_eq!(
        (submission.status(), submission.status_changes.last().unwrap().cause.as_str()),
        (SubmissionStatus::TornDown, "a test")
    );

    // Simulate a worker's call that was already in flight when the teardown happened.
    let late = CreateDeploymentRequest { id: deployment.id, spec: deployment.spec, lifetime_seconds: 0 };
    platform.server.channel.deployer().create_deployment(late).await.unwrap();
    let gone =
        async || (platform.deployments().await.is_empty() && replicas_of(platform.data.path()) == 0).then_some(());
    eventually("the orphan was reaped", gone).await;
    assert_eq!(platform.submission(ID).await, submission);
}

#[tokio::test]
async fn tearing_down_twice_with_the_replica_and_artifact_gone_ends_as_torn_down() {
    let (platform, model) = (Platform::start(&[]).await, TinyModel::llama(1));
    platform.deploy(model.name()).await;
    std::fs::remove_dir_all(platform.data.path().join("artifacts")).unwrap();
    signal(platform.deployments().await[0].process_id, "KILL").await;
    for _ in 0..2 {
        assert_eq!(json_of(&succeed(&mut platform.command(&["teardown", ID, "--json"])).await)["status"], "torn_down");
    }
    assert!(platform.deployments().await.is_empty());
    let changes = platform.submission(ID).await.status_changes;
    assert_eq!(changes.iter().filter(|change| change.status() == SubmissionStatus::TornDown).count(), 1);
    assert_eq!(
        platform.server.channel.inference().chat(chat_request(ID)).await.unwrap_err().code(),
        Code::FailedPrecondition
    );
}

#[tokio::test]
async fn a_teardown_waits_for_no_stopped_replica_and_leaves_only_its_logs() {
    let (platform, model) = (Platform::start(&[("GAUNTLET_DRAIN_SECONDS", "86400")]).await, TinyModel::llama(1));
    platform.deploy(model.name()).await;
    signal(platform.deployments().await[0].process_id, "STOP").await;
    let mut teardown = platform.command(&["teardown", ID]).spawn().unwrap();
    assert!(eventually("the teardown ended", async || teardown.try_wait().unwrap()).await.success());
    assert_eq!(replicas_of(platform.data.path()), 0);
    let left = std::fs::read_dir(platform.data.path().join("replicas")).unwrap().map(|it| it.unwrap().file_name());
    assert_eq!(Vec::from_iter(left), ["ended"]);
}

#[tokio::test]
async fn a_replica_that_cannot_start_gives_its_own_cause() {
    let (platform, model) = (Platform::start(&[("GAUNTLET_KERNELS", "abacus")]).await, TinyModel::llama(1));
    succeed(&mut platform.submit_command(model.name())).await;
    let logged =
        eventually("the deploy stage failed", async || platform.submission(ID).await.timeline[3].log.pop()).await;
    assert!(logged.contains("cannot start: invalid value 'abacus'"), "{logged}");
}

#[tokio::test]
async fn a_deployment_that_nobody_renews_is_removed() {
    let (platform, model) = (Platform::start(&[]).await, TinyModel::llama(1));
    platform.deploy(model.name()).await;
    let spec = platform.deployments().await.remove(0).spec;
    platform
        .server
        .channel
        .deployer()
        .create_deployment(CreateDeploymentRequest { id: "copy".into(), spec, lifetime_seconds: 1 })
        .await
        .unwrap();
    eventually("it expired", async || {
        (platform.deployments().await.len() == 1 && replicas_of(platform.data.path()) == 1).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_deactivated_submission_is_torn_down_after_its_grace_and_can_come_back() {
    let (platform, model) = (Platform::start(&[("GAUNTLET_TEARDOWN_GRACE", "1")]).await, TinyModel::llama(1));
    let first = platform.deploy(model.name()).await;
    let change = async |args: &[&str]| {
        json_of(&succeed(platform.command(args).args([ID, "--json"]).env("USER", "ada")).await)["status"].clone()
    };
    let chat =
        async || platform.server.channel.inference().chat(chat_request(ID)).await.unwrap().into_inner().candidates;
    let before = chat().await;
    change(&["pin"]).await;
    assert_eq!(change(&["deactivate", "--cause", "too dull"]).await, "inactive");
    assert_eq!(chat().await, before);
    assert_eq!(change(&["redeploy"]).await, "deployed");
    change(&["unpin"]).await;
    change(&["deactivate"]).await;
    eventually("its replica ended", async || (replicas_of(platform.data.path()) == 0).then_some(())).await;
    assert!(fail(&mut platform.command(&["deactivate", ID])).await.contains("torn down"));

    succeed(&mut platform.command(&["collect", "--min-age", "0"])).await;
    assert_eq!(change(&["redeploy", "--watch"]).await, "deployed");
    assert_eq!(chat().await, before);
    let last = platform.submission(ID).await;
    assert_eq!(last.latency_profile, first.latency_profile);
    let changes = Vec::from_iter(last.status_changes[2..].iter().map(|it| format!("{}: {}", it.status(), it.cause)));
    let expected = [
        "deployed: pinned: pin was requested by ada",
        "inactive: deactivate was requested by ada: too dull",
        "deployed: redeploy was requested by ada",
        "deployed: unpinned: unpin was requested by ada",
        "inactive: deactivate was requested by ada",
        "torn down: its grace period ended",
        "pending: redeploy was requested by ada",
        "deployed: passed the stress check",
    ];
    assert_eq!(changes, expected);
}

#[tokio::test]
async fn a_resubmission_changes_only_what_is_given_and_a_developer_keeps_to_the_quota() {
    let (platform, model) = (Platform::start(&[("GAUNTLET_QUOTA", "2")]).await, TinyModel::llama(1));
    succeed(platform.submit_command(model.name()).args(["--developer", "Ada", "--top-k", "7", "--watch"])).await;
    let resubmit = || platform.command(&["resubmit", ID, "--temperature", "0", "--watch"]);
    let outputs = futures::future::join_all([(); 3].map(async |()| resubmit().output().await.unwrap())).await;
    let refused = outputs.iter().filter(|output| stderr(output).contains("quota of 2"));
    assert_eq!(refused.count(), 2);

    let (mut expected, second) = (platform.submission(ID).await.spec.unwrap(), platform.submission("tiny-1_v2").await);
    expected.generation_params.as_mut().unwrap().temperature = Some(0.0);
    assert_eq!((second.spec.unwrap(), second.artifact.unwrap().reused), (expected, true));
    assert!(second.status_changes[0].cause.starts_with("follows tiny-1_v1"));

    succeed(&mut platform.command(&["deactivate", ID])).await;
    succeed(resubmit().args(["--developer", "ada"])).await;
    assert!(fail(&mut platform.command(&["redeploy", ID])).await.contains("quota"));
    succeed(resubmit().args(["--developer", "Bo"])).await;
}
