"""Two copies of the deployer on one PostgreSQL, with replicas as their child processes."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cluster import SERVICES, grpcurl
from endpoint import serving
from servers import eventually

ID = "parrot_v1"
DEPLOYERS = ["deployer", "deployer-2"]


@pytest.fixture
def endpoint():
    with serving() as endpoint:
        yield endpoint


@pytest.fixture
def platform(replicated, endpoint):
    replicated.environment |= {"GAUNTLET_ENDPOINT_HOSTS": endpoint.host, "GAUNTLET_BATTLES": "0"}
    replicated.environment |= {"GAUNTLET_QUEUE_TARGET": "1", "GAUNTLET_SCALE_DOWN_AFTER": "8"}
    replicated.start(*SERVICES)
    spec = {"name": "parrot", "model": "parrot", "endpoint": {"url": endpoint.url}, "latency_budget_seconds": 0.001}
    replicated.call("IntakeService/CreateSubmission", spec=spec | {"max_replicas": 2})
    assert replicated.call("IntakeService/WatchSubmission", id=ID)["status"] == "SUBMISSION_STATUS_DEPLOYED"
    yield replicated
    endpoint.release()


def ask(platform, copy, method):
    token = f"authorization: Bearer {platform.environment['GAUNTLET_SERVICE_TOKEN']}"
    call = [platform.addresses[copy], f"gauntlet.v1.DeployerService/{method}"]
    return json.loads(grpcurl("-H", token, "-d", json.dumps({"id": ID}), *call))


def replicas(endpoint):
    """The parent of each process that relays to it, by the process's id."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if f"--endpoint\0{endpoint.url}" in (process / "cmdline").read_text(errors="replace"):
                found[int(process.name)] = int((process / "stat").read_text().rpartition(")")[2].split()[1])
        except OSError:
            continue
    return found


def holder_and_other(platform, endpoint):
    [parent] = replicas(endpoint).values()
    return sorted(DEPLOYERS, key=lambda copy: platform.processes[copy].pid != parent)


def chat(platform, message):
    turns = [{"sender": "User", "message": message}]
    return platform.call("InferenceService/Chat", submission_id=ID, chat_history=turns)["reply"]


def test_a_replica_outlasts_the_database_and_is_replaced_when_its_deployer_is_killed(platform, servers, endpoint):
    (holder, other), before = holder_and_other(platform, endpoint), replicas(endpoint)
    assert ask(platform, other, "GetDeployment") == ask(platform, holder, "GetDeployment")
    chat(platform, "a route is now known")

    def failed_renewals():
        return min(platform.log(copy).read_text().count("cannot renew the lease") for copy in DEPLOYERS)

    servers.crash("postgres")
    # By then it has been away for longer than a lease takes to lapse, or an idle replica to fall asleep.
    eventually("both missed their renewals", lambda: failed_renewals() >= 3)
    assert chat(platform, "still there") == "still there"
    servers.start("postgres")
    assert ask(platform, other, "GetDeployment")["processId"] in before

    assert replicas(endpoint) == before
    platform.processes[holder].kill()
    eventually("the replica ended with it", lambda: not replicas(endpoint).keys() & before.keys())
    assert chat(platform, "taken over") == "taken over"
    assert list(replicas(endpoint).values()) == [platform.processes[other].pid]
    assert "taking over" not in platform.log(holder).read_text()


def test_any_copy_deletes_and_returns_once_the_open_request_is_answered(platform, endpoint):
    _, other = holder_and_other(platform, endpoint)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(chat, platform, "hold")
        eventually("the request arrived", lambda: endpoint.held)
        deletion = pool.submit(ask, platform, other, "DeleteDeployment")
        eventually("it was unlisted", lambda: not platform.call("DeployerService/ListDeployments"))
        was_waiting = not deletion.done()
        endpoint.release()
        deletion.result()
        assert was_waiting and not replicas(endpoint)
        assert reply.result() == "hold"


def test_processes_follow_the_queue_sleep_and_wake_without_redis(platform, servers, endpoint):
    servers.crash("redis")
    with ThreadPoolExecutor(3) as pool:
        replies = pool.map(chat, [platform] * 3, ["hold"] * 3)
        try:
            eventually("a second started", lambda: len(ask(platform, "deployer", "GetDeployment")["addresses"]) == 2)
        finally:
            endpoint.release()
        assert list(replies) == ["hold"] * 3
    eventually("both ended", lambda: not replicas(endpoint))
    assert ask(platform, "deployer-2", "GetDeployment")["state"] == "REPLICA_STATE_ASLEEP"
    assert chat(platform, "wake up") == "wake up"
