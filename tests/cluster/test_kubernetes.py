"""The manifests on a real control plane. The test is the node, and runs every pod, the services' own included."""

import json
import random
import re
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import control_plane
import pytest
from cluster import SERVICES, TINY
from control_plane import Refusal
from endpoint import serving
from installation import MANIFESTS, Installation, deployment_of
from node import COMPONENT, Node, playing
from servers import eventually

MODEL = {
    "model": str(TINY / "llama-3"),
    "reward_model": str(TINY / "bert-reward"),
    "quantization": "none",
    "generation_params": {"best_of": 2, "max_input_tokens": 400, "max_output_tokens": 4},
}
ENDPOINT_KEY = "sk-only-for-its-own-relay"
MANAGED = {"app.kubernetes.io/managed-by": "gauntlet-deployer"}


@pytest.fixture(scope="module")
def endpoint():
    with serving() as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def installed(tmp_path_factory, endpoint, shared_servers):
    folder = tmp_path_factory.mktemp("kubernetes")
    shared_servers.reset()
    with (
        control_plane.running(folder / "plane") as plane,
        playing(Node(plane, folder / "pods", SERVICES)) as node,
    ):
        settings = shared_servers.settings() | {"GAUNTLET_ENDPOINT_HOSTS": endpoint.host}
        installed = Installation(plane, node, folder / "overlay", settings)
        installed.install("tls")
        installed.put_secret("gauntlet-endpoint-keys", {f"{endpoint.host.replace(':', '_')}.ours": ENDPOINT_KEY})
        yield installed


@pytest.fixture
def platform(installed, endpoint):
    """Each test ends with a teardown, after which nothing of its submissions may be left."""
    yield installed
    endpoint.release()
    installed.node.name_for = lambda _: "node"
    installed.node.refusal, installed.node.runs_out_of_memory = lambda _: None, lambda _: False
    statuses = [f"SUBMISSION_STATUS_{name}" for name in ["PENDING", "DEPLOYED", "INACTIVE"]]
    submissions = installed.call("IntakeService/ListSubmissions", statuses=statuses)["submissions"]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda it: installed.call("IntakeService/TeardownSubmission", id=it["id"]), submissions))

    def left():
        kinds = ["deployments", "statefulsets", "services", "jobs", "pods"]
        return [it for kind in kinds for it in installed.plane.request("GET", kind)["items"] if deployment_of(it)]

    for borrowed in installed.call("DeployerService/ListDeployments")["deployments"]:
        installed.call("DeployerService/DeleteDeployment", id=borrowed["id"])
    eventually("nothing was left", lambda: not left())


def submit(platform, name, spec):
    spec = {"name": name, "latency_budget_seconds": 0.001, "scale_to_zero": False} | spec
    return platform.call("IntakeService/CreateSubmission", spec=spec)["id"]


def once_live(platform, id):
    submission = platform.call("IntakeService/WatchSubmission", id=id)
    assert {stage["state"] for stage in submission["timeline"]} == {"STAGE_STATE_SUCCEEDED"}, submission
    return submission


def relay(platform, endpoint, name, **spec):
    return once_live(platform, submit(platform, name, {"model": "parrot", "endpoint": {"url": endpoint.url}} | spec))[
        "id"
    ]


def pool_of(platform, id):
    return "pool+" + deployment(platform, id)["spec"]["pool"]


def chat(platform, id, *messages, gateway=None, method="Chat"):
    turns = [{"sender": ["User", "Bot"][place % 2], "message": text} for place, text in enumerate(messages)]
    return platform.call(f"InferenceService/{method}", gateway, submission_id=id, chat_history=turns)


def deployment(platform, id):
    return platform.call("DeployerService/GetDeployment", id=id)


def stated_cause(platform, id, stage, words):
    def line():
        [found] = [it for it in platform.call("IntakeService/GetSubmission", id=id)["timeline"] if it["name"] == stage]
        return next((line for line in found["log"] if words in line), None)

    return eventually(f"{stage} said {words}", line)


def component(pod):
    return pod["metadata"]["labels"][COMPONENT]


def jobs_so_far(platform):
    return [pod for pod in platform.node.pods.values() if component(pod) == "quantize-job"]


def loads(platform, id, field="requests"):
    addresses = deployment(platform, id)["addresses"]
    return {at: int(platform.call("InferenceService/GetReplica", at)[field]) for at in addresses}


@contextmanager
def holding(platform, endpoint, id, count, **how):
    """Keeps requests of one conversation open, and then checks that each is answered."""
    with ThreadPoolExecutor(count) as pool:
        before = len(endpoint.held)
        replies = [pool.submit(chat, platform, id, "Hi", "Yes?", "hold", **how) for _ in range(count)]
        try:
            eventually("they arrived", lambda: len(endpoint.held) == before + count)
            yield
        finally:
            endpoint.release()
        assert all("hold" in json.dumps(reply.result()["reply"]) for reply in replies)


def test_the_example_is_valid(tmp_path):
    subprocess.run(["kustomize", "build", MANIFESTS / "example", "--output", tmp_path / "all.yaml"], check=True)
    subprocess.run(["kubernetes-validate", "-k", "1.34", "--strict", tmp_path / "all.yaml"], check=True)
    images = [line.split()[-1] for line in (tmp_path / "all.yaml").read_text().splitlines() if " image: " in line]
    assert len(images) == 11 and all(image.startswith("registry.example.com/") for image in images)


def test_only_the_deployer_has_a_token_and_it_may_not_read_secrets_or_make_pods(platform):
    mounts = {name: json.dumps(platform.pods(name)[0]["spec"]["volumes"]) for name in SERVICES}
    assert [name for name in SERVICES if "serviceAccountToken" in mounts[name]] == ["deployer"]
    token = platform.plane.token_of("deployer")
    for method, path in [("GET", "secrets/gauntlet"), ("POST", "pods"), ("PUT", "podtemplates/gauntlet-replica")]:
        with pytest.raises(Refusal, match="is forbidden"):
            platform.plane.request(method, path, {"metadata": {}}, token)


def test_a_submission_goes_through_jobs_and_a_deployment_to_a_chat(platform):
    submission = once_live(platform, submit(platform, "Tiny_Model.A", MODEL | {"max_replicas": 3}))
    assert len(chat(platform, submission["id"], "Hello")["candidates"]) == 2
    assert submission["artifact"]["report"]["tokens"] > 0 and submission["latencyProfile"]["levels"]
    jobs = jobs_so_far(platform)
    assert [job["metadata"]["ownerReferences"][0]["kind"] for job in jobs] == ["Job", "Job"]
    assert sum(".profile-" in deployment_of(pod) for pod in platform.node.pods.values()) == 1

    [pod], [service] = (platform.objects(kind, pool_of(platform, submission["id"])) for kind in ["pods", "services"])
    assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    resources = pod["spec"]["containers"][0]["resources"]
    assert (resources["requests"]["memory"], resources["limits"]["memory"]) == ("1025Mi", "5121Mi")
    assert not [it for it in platform.secret.values() if len(it) > 20 and it in json.dumps(platform.node.pods)]
    assert "GAUNTLET_DATABASE_URL" not in json.dumps([pod, *jobs])

    changes = {"generation_params": {"temperature": 0.5}}
    again = platform.call("IntakeService/ResubmitSubmission", id=submission["id"], changes=changes)
    artifact = once_live(platform, again["id"])["artifact"]
    assert (artifact["key"], artifact["reused"]) == (submission["artifact"]["key"], True)
    assert len(jobs_so_far(platform)) == 2
    assert deployment(platform, again["id"])["addresses"] == [f"{pod['status']['podIP']}:8000"]


def test_adapters_join_and_leave_a_running_pod_and_outlive_it(platform):
    names = ["lora", "patterns"]
    specs = [MODEL | {"model": str(TINY.parent / "adapters" / name), "base": MODEL["model"]} for name in names]

    def reply(id):
        request = {"model": id, "prompt": "Hello", "max_tokens": 8, "temperature": 0, "logprobs": 0}
        return platform.post(platform.gateways()[0], "/v1/completions", **request)["choices"][0]["logprobs"]

    first = once_live(platform, submit(platform, names[0], specs[0]))["id"]
    [pod] = platform.objects("pods", pool := pool_of(platform, first))
    second = once_live(platform, submit(platform, names[1], specs[1]))["id"]
    before = reply(second)
    assert before != reply(first)
    platform.call("IntakeService/TeardownSubmission", id=first)
    assert [it["metadata"]["uid"] for it in platform.objects("pods", pool)] == [pod["metadata"]["uid"]]

    platform.plane.request("DELETE", f"pods/{pod['metadata']['name']}")
    old = [f"{pod['status']['podIP']}:8000"]
    eventually("another served it", lambda: deployment(platform, second)["addresses"] not in [old, []])
    assert reply(second) == before


def test_the_gates_refusal_comes_back_from_the_job(platform):
    id = submit(platform, "lossy", MODEL | {"quantization": "int8", "quantization_settings": {"max_mean_kl": 0}})
    failure = platform.call("IntakeService/WatchSubmission", id=id)["failure"]
    assert failure["fault"] == "FAULT_SUBMISSION" and "mean KL" in failure["cause"]


def test_a_relay_gets_its_own_key_and_a_submitters_text_stays_text(platform, endpoint):
    model, with_key = "$(GAUNTLET_SERVICE_TOKEN) $$", {"url": endpoint.url, "key_secret": "ours"}
    id = once_live(platform, submit(platform, "keyed", {"model": model, "endpoint": with_key}))["id"]
    assert chat(platform, id, "Hello")["reply"] == "Hello"
    assert endpoint.asked[-1] == (model, f"Bearer {ENDPOINT_KEY}")
    id = submit(platform, "keyless", {"model": "parrot", "endpoint": with_key | {"key_secret": "absent"}})
    assert "its key cannot be read" in platform.call("IntakeService/WatchSubmission", id=id)["failure"]["cause"]


def test_drift_is_repaired_and_orphans_are_reaped(platform, endpoint):
    id, plane = relay(platform, endpoint, "drifting"), platform.plane
    [before] = platform.objects("deployments", id)
    name = before["metadata"]["name"]

    def is_as_before():
        return (plane.find(f"deployments/{name}") or {}).get("spec") == before["spec"] and plane.find(
            f"services/{name}"
        )

    added = {"spec": {"containers": [{"name": "main", "env": [{"name": "ADDED", "value": "1"}]}]}}
    plane.request("PATCH", f"deployments/{name}", {"spec": {"replicas": 0, "template": added}})
    eventually("the change was undone", is_as_before)
    for kind in ["deployments", "services"]:
        plane.request("DELETE", f"{kind}/{name}")
    eventually("they were made again", is_as_before)
    assert chat(platform, id, "Hello")["reply"] == "Hello"

    pod = {"metadata": {"labels": {"of": "nobody"}}, "spec": before["spec"]["template"]["spec"]}
    specs = {
        "deployments": {"replicas": 0, "selector": {"matchLabels": {"of": "nobody"}}, "template": pod},
        "jobs": {"suspend": True, "template": {"spec": pod["spec"] | {"restartPolicy": "Never"}}},
        "services": {"clusterIP": "None"},
    }
    for kind, spec in specs.items():
        plane.request("POST", kind, {"metadata": {"name": "stranger"}, "spec": spec})
        plane.request("POST", kind, {"metadata": {"name": "orphan", "labels": MANAGED}, "spec": spec})
    eventually("they were reaped", lambda: not any(plane.find(f"{kind}/orphan") for kind in specs))
    assert all(plane.find(f"{kind}/stranger") for kind in specs) and is_as_before()


def test_why_a_pod_cannot_run_is_the_stages_cause_and_the_submission_outlasts_it(platform):
    def use_image(image):
        containers = [{"name": "main", "image": image}]
        platform.plane.request(
            "PATCH", "podtemplates/gauntlet-replica", {"template": {"spec": {"containers": containers}}}
        )

    node, quantize, deploy = platform.node, "STAGE_NAME_QUANTIZE", "STAGE_NAME_DEPLOY"
    node.refusal = lambda pod: "Insufficient memory"
    id = submit(platform, "unlucky", MODEL | {"model": str(TINY / "qwen2")})
    assert "1 Insufficient memory" in stated_cause(platform, id, quantize, "its pod cannot be scheduled")

    use_image("gauntlet-inference:absent")
    node.runs_out_of_memory = lambda pod: component(pod) == "quantize-job"
    node.refusal = lambda pod: None
    assert "1025Mi" in stated_cause(platform, id, quantize, "OOMKilled")

    node.runs_out_of_memory = lambda pod: component(pod) == "replica"
    assert "manifest unknown" in stated_cause(platform, id, deploy, "gauntlet-inference:absent cannot be pulled")
    use_image("gauntlet-inference")
    stated_cause(platform, id, deploy, "OOMKilled")
    node.runs_out_of_memory = lambda pod: False
    once_live(platform, id)


def test_a_full_quota_and_a_kill_during_the_stress_check_are_stated_too(platform, endpoint):
    platform.plane.request("POST", "resourcequotas", {"metadata": {"name": "full"}, "spec": {"hard": {"pods": "1"}}})
    try:
        eventually("the quota was counted", lambda: platform.plane.find("resourcequotas/full")["status"].get("used"))
        id = submit(platform, "greedy", {"model": "hold", "endpoint": {"url": endpoint.url}})
        stated_cause(platform, id, "STAGE_NAME_DEPLOY", "exceeded quota: full")
    finally:
        platform.plane.request("DELETE", "resourcequotas/full")
    eventually("the stress check began", lambda: endpoint.held)
    platform.node.runs_out_of_memory = lambda pod: deployment_of(pod) == id
    assert "the replica was lost" in stated_cause(platform, id, "STAGE_NAME_STRESS_CHECK", "OOMKilled")


def test_replicas_follow_the_queue_and_gateways_spare_one_that_is_overloaded(platform, endpoint):
    id, (first, second) = relay(platform, endpoint, "busy", max_replicas=2), platform.gateways()
    with holding(platform, endpoint, id, 4, gateway=first):
        eventually("there were two", lambda: sorted(loads(platform, id).values()) == [0, 4])
        assert deployment(platform, id)["wantedReplicas"] == 2
        [idle] = [at for at, load in loads(platform, id).items() if load == 0]

        # The other gateway has nothing open, so only Redis can tell it which replica is busy.
        def all_go_to_the_idle_one():
            before = loads(platform, id, "requestsSeen")[idle]
            for conversation in range(12):
                chat(platform, id, f"Conversation {conversation}", gateway=second)
            return loads(platform, id, "requestsSeen")[idle] == before + 12

        eventually("the busy one was spared", all_go_to_the_idle_one)
    eventually("one ended", lambda: len(platform.objects("pods", id)) == 1)


def test_an_idle_submission_sleeps_if_it_may_and_a_request_wakes_it(platform, endpoint):
    live, id = (relay(platform, endpoint, name, scale_to_zero=name == "sleepy") for name in ["live", "sleepy"])
    chat(platform, id, "The gateway now has a route, which must not keep it awake")
    eventually("it slept", lambda: not platform.objects("pods", id))
    assert [deployment(platform, it)["state"] for it in [live, id]] == ["REPLICA_STATE_READY", "REPLICA_STATE_ASLEEP"]
    assert chat(platform, id, "Wake up")["reply"] == "Wake up"


def test_each_turn_finds_its_conversations_prefix_through_either_gateway(platform):
    id, gateways = once_live(platform, submit(platform, "warm", MODEL | {"max_replicas": 2}))["id"], platform.gateways()
    is_done, letters = threading.Event(), random.Random(1)

    # Enough for a second replica, and too little to overload either.
    def keep_busy():
        while not is_done.is_set():
            platform.post(gateways[0], "/v1/completions", model=id, prompt="a", n=8, max_tokens=500, ignore_eos=True)

    def by_grpc(gateway, messages):
        usage = chat(platform, id, *messages, gateway=gateway)["usage"]
        return usage["inputTokens"], usage["cachedTokens"]

    def by_openai(gateway, messages):
        turns = [{"role": ["user", "assistant"][place % 2], "content": text} for place, text in enumerate(messages)]
        usage = platform.post(gateway, "/v1/chat/completions", model=id, messages=turns, max_tokens=1)["usage"]
        return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]

    def every_second_turn_is_cached():
        before, found = loads(platform, id, "requestsSeen"), []
        for send in [by_grpc, by_openai] * 8:
            opening = "".join(letters.choices("abcdefghi ", k=150))
            first, cached = send(gateways[0], [opening])
            assert cached < first * 0.5
            found.append(send(gateways[1], [opening, "Yes", "And?"])[1] > first * 0.8)
        after = loads(platform, id, "requestsSeen")
        return all(found) and len(after) == 2 and all(after[at] > before.get(at, 0) for at in after)

    with ThreadPoolExecutor(2) as pool:
        workers = [pool.submit(keep_busy) for _ in range(2)]
        try:
            eventually("there were two", lambda: len(deployment(platform, id)["addresses"]) == 2)
            # Each gateway hears of the second replica within a second.
            assert any(every_second_turn_is_cached() for _ in range(3))
        finally:
            is_done.set()
        for worker in workers:
            worker.result()


def test_a_deleted_pod_finishes_its_stream_while_another_takes_over(platform, endpoint):
    id = relay(platform, endpoint, "draining")
    [pod] = platform.objects("pods", id)

    def refuses_connections():
        with socket.socket() as connection:
            return connection.connect_ex((pod["status"]["podIP"], 8000)) != 0

    with holding(platform, endpoint, id, 1, method="StreamChat"):
        platform.plane.request("DELETE", f"pods/{pod['metadata']['name']}")
        eventually("it was draining", lambda: chat(platform, id, "Meanwhile") and refuses_connections())
        # A service would give up on it after 5 s.
        with pytest.raises(subprocess.TimeoutExpired):
            platform.node.processes[pod["metadata"]["name"]].wait(7)
    eventually("it ended", lambda: len(platform.objects("pods", id)) == 1)


def test_replicas_outlive_the_deployers(platform, endpoint):
    id = relay(platform, endpoint, "lasting")
    [pod] = platform.objects("pods", id)
    for deployer in platform.pods("deployer"):
        platform.node.processes[deployer["metadata"]["name"]].kill()
    platform.plane.request("DELETE", f"services/{platform.objects('services', id)[0]['metadata']['name']}")
    eventually("a deployer was at work again", lambda: platform.objects("services", id))
    assert [it["metadata"]["uid"] for it in platform.objects("pods", id)] == [pod["metadata"]["uid"]]
    assert chat(platform, id, "Hello")["reply"] == "Hello"


def test_a_profile_on_one_pool_of_hardware_does_not_hold_up_the_other(platform):
    def submit_to(node, name):
        platform.node.name_for = lambda pod: "a" if deployment_of(pod).startswith("judge-") else node
        return submit(platform, name, MODEL | {"model": str(TINY / name)})

    def profile_of(id):
        return platform.call("IntakeService/GetSubmission", id=id)["timeline"][5]

    def battles(id, against):
        return platform.call("RankingService/ListBattles", submission_id=id, opponent_id=against)["battles"]

    platform.settings |= {"GAUNTLET_BATTLES": "4", "GAUNTLET_QUIET_WAIT": "600"}
    platform.apply("tls")
    first, busy = (once_live(platform, submit_to(*place))["id"] for place in [("a", "llama-3"), ("b", "qwen2")])
    # A profile waits, with its lease, while a neighbour has a request. Nobody reads this one, so it stays open.
    request = {"model": busy, "prompt": ["a"] * 32, "n": 4, "max_tokens": 500, "ignore_eos": True, "stream": True}
    with platform.posting(platform.gateways()[0], "/v1/completions", **request), ThreadPoolExecutor() as pool:
        timed = submit_to("b", "qwen3")
        eventually("it waited", lambda: "quiet" in (profile_of(timed)["progress"] or {}).get("activity", ""))
        chats = [{"chat_history": [{"sender": "User", "message": "Is the machine free?"}]}]
        on_b = pool.submit(platform.call, "IntakeService/AnswerConversations", submission_id=busy, conversations=chats)

        second = once_live(platform, submit_to("a", "mistral"))["id"]
        eventually("the two on the other pool had met", lambda: len(battles(first, second)) == 4)
        assert [deployment(platform, id)["hardwareLeased"] for id in [first, busy]] == [False, True]
        assert profile_of(timed)["state"] == "STAGE_STATE_RUNNING" and not on_b.done()
        platform.call("IntakeService/TeardownSubmission", id=timed)
        assert on_b.result()["answers"]


@pytest.fixture(scope="module")
def with_gpus(installed):
    """No vLLM runs here. Its command only says what it was given, and fails."""
    command = """sh -c 'echo "ValueError: $*"; exit 1' vllm"""
    installed.settings |= {"GAUNTLET_BATTLES": "0", "GAUNTLET_QUIET_WAIT": "0", "GAUNTLET_VLLM_COMMAND": command}
    installed.settings["GAUNTLET_SCORER_GPU_RESOURCE"] = "nvidia.com/gpu.shared"
    installed.apply("tls", "gpu")


def test_with_gpus_a_replica_asks_for_one_that_its_model_fits(platform, with_gpus):
    platform.node.refusal = lambda pod: "Insufficient nvidia.com/gpu" if "nvidia.com/gpu" in json.dumps(pod) else None
    id = submit(platform, "hungry", MODEL)
    stated_cause(platform, id, "STAGE_NAME_DEPLOY", "Insufficient nvidia.com/gpu")
    [pod] = platform.objects("pods", pool_of(platform, id))
    [container] = pod["spec"]["containers"]
    assert container["resources"]["limits"]["nvidia.com/gpu"] == "1" and "--device=cuda" in container["args"]
    [term] = pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"][
        "nodeSelectorTerms"
    ]
    assert term["matchExpressions"] == [{"key": "nvidia.com/gpu.memory", "operator": "Gt", "values": ["1792"]}]

    spec = {"reward_artifact": deployment(platform, id)["spec"]["rewardArtifact"]}
    platform.call("DeployerService/CreateDeployment", id="scorer", spec=spec)
    [pod] = eventually("a scorer had a pod", lambda: platform.objects("pods", "scorer"))
    assert pod["spec"]["containers"][0]["resources"]["limits"].keys() == {"cpu", "memory", "nvidia.com/gpu.shared"}
    assert pod["spec"]["affinity"]["podAffinity"]


@pytest.mark.parametrize(("gpus", "kind", "pods"), [(4, "deployments", 1), (16, "statefulsets", 2)])
def test_vllm_gets_its_gpus_in_a_second_container_and_its_failure_is_the_cause(platform, with_gpus, gpus, kind, pods):
    id = submit(platform, f"wide-{gpus}", MODEL | {"engine": "vllm", "gpus": gpus})
    stated_cause(platform, id, "STAGE_NAME_DEPLOY", "ValueError: serve ")
    [owner], found = (platform.objects(it, pool_of(platform, id)) for it in [kind, "pods"])
    name = owner["metadata"]["name"]
    assert len(found) == pods
    for rank, pod in enumerate(found):
        main, engine = pod["spec"]["containers"]
        assert engine["resources"]["limits"] == {"nvidia.com/gpu": str(gpus // pods)}
        assert "nvidia.com/gpu" not in main["resources"]["limits"] and "GAUNTLET" not in json.dumps(engine)

        log = platform.node.folder / pod["metadata"]["name"] / "log"
        said = eventually("it was started", lambda log=log: re.search("^ValueError: (.*)", log.read_text(), re.M))
        flags = set(said[1].split())
        assert {f"--tensor-parallel-size={gpus}", "--gpu-memory-utilization=0.900"} <= flags
        spanning = {"--nnodes=2", f"--node-rank={rank}", f"--master-addr={name}-0.{name}"}
        assert (spanning <= flags, "--headless" in flags) == (pods > 1, rank > 0)


def test_gpus_that_cannot_be_split_over_nodes_are_refused(platform, with_gpus):
    id = submit(platform, "odd", MODEL | {"engine": "vllm", "gpus": 9})
    assert platform.call("IntakeService/WatchSubmission", id=id)["failure"]["cause"].startswith("gpus: 9")
