"""Kills each copy and crashes each server, in a seeded order, while submissions and votes go through.

GAUNTLET_TEST_SUBMISSIONS=50 is the long form, and GAUNTLET_TEST_SEED gives another order.
"""

import json
import os
import random
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tiny
from cluster import SERVICES, eventually
from servers import SERVERS

SUBMISSIONS = int(os.environ.get("GAUNTLET_TEST_SUBMISSIONS", 10))
SEED = int(os.environ.get("GAUNTLET_TEST_SEED", 1))
SECONDS_BETWEEN_FAULTS = 2
SECONDS_TO_SETTLE = 400
# What a caller may be told during a fault. ABORTED is a void battle, and FAILED_PRECONDITION too few sides for one.
PASSING = ["Unavailable", "Failed to dial", "failed to query for service"]
NO_BATTLE = ["Aborted", "FailedPrecondition"]


def attempt(cluster, method, tolerated=(), **request):
    gateway = cluster.addresses[random.choice(cluster.copies["gateway"])]
    key = f"authorization: Bearer {cluster.environment['GAUNTLET_API_KEY']}"
    command = ["grpcurl", "-plaintext", "-H", key, "-d", json.dumps(request), gateway, f"gauntlet.v1.{method}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 or any(it in done.stderr for it in [*PASSING, *tolerated]), (method, done.stderr)
    return [json.loads(done.stdout)] if done.returncode == 0 else None


def insist(cluster, method, **request):
    return eventually(f"{method} was answered", lambda: attempt(cluster, method, **request))[0]


def every(cluster, method, field, **request):
    found, token = [], ""
    while token is not None:
        page = insist(cluster, method, page_size=1000, page_token=token, **request)
        found, token = found + page.get(field, []), page.get("nextPageToken")
    return found


def submit(cluster, number, dice):
    """Returns its id, and the status that it must end in."""
    fate = dice.choices(["DEPLOYED", "FAILED", "TORN_DOWN"], [6, 1, 2])[0] if number > 1 else "DEPLOYED"
    model = "bert" if fate == "FAILED" else dice.choice(["llama-3", "qwen3", "mistral", "gemma2", "qwen2"])
    # The conversation goes into an artifact's key, so that most have one of their own to upload.
    own = {"max_mean_kl": 100, "conversations": [{"chat_history": [{"sender": "A", "message": "a " * (number + 1)}]}]}
    spec = tiny.spec("entry", model, quantization="int8", quantization_settings=own)
    made = insist(cluster, "IntakeService/CreateSubmission", spec=spec, request_id=str(number))["id"]
    if fate == "TORN_DOWN":
        time.sleep(dice.uniform(0, 10))
        insist(cluster, "IntakeService/TeardownSubmission", id=made)
    return made, f"SUBMISSION_STATUS_{fate}"


def keep_voting(cluster, dice, calm):
    votes = {}
    while not calm.wait(0.1):
        if battle := attempt(
            cluster, "RankingService/CreateBattle", NO_BATTLE, conversation={"chat_history": tiny.HELLO}
        ):
            vote = {
                "battle_id": battle[0]["id"],
                "outcome": dice.choice(["OUTCOME_LEFT", "OUTCOME_RIGHT", "OUTCOME_TIE"]),
            }
            for _ in range(dice.choice([1, 2])):
                insist(cluster, "RankingService/CastVote", **vote)
            votes[vote["battle_id"]] = vote["outcome"]
    return votes


def restart_the_dead(cluster):
    for copy in cluster.addresses:
        if cluster.processes[copy].poll() is not None:
            cluster.launch(copy)


def strike(cluster, servers, victim, dice):
    if victim in SERVERS:
        servers.crash(victim)
    else:
        cluster.processes[victim].kill()
    time.sleep(dice.uniform(0, SECONDS_BETWEEN_FAULTS))
    if victim in SERVERS:
        servers.start(victim)
    restart_the_dead(cluster)
    time.sleep(dice.uniform(0, SECONDS_BETWEEN_FAULTS))


def running_replicas(cluster):
    def is_ours(process):
        try:
            command = (process / "cmdline").read_text(errors="replace")
        except OSError:
            return False
        return "gauntlet-inference" in command and str(cluster.folder) in command

    return {int(process.name) for process in Path("/proc").glob("[0-9]*") if is_ours(process)}


def owners_once_settled(cluster):
    def settled():
        deployments = every(cluster, "DeployerService/ListDeployments", "deployments")
        owners = Counter(it["spec"]["submissionId"] for it in deployments if "submissionId" in it["spec"])
        is_ready = all(it["state"] == "REPLICA_STATE_READY" for it in deployments)
        return is_ready and {it["processId"] for it in deployments} == running_replicas(cluster) and [owners]

    return eventually("each deployment had one replica, and no other ran", settled)[0]


def test_nothing_that_was_acknowledged_is_lost_doubled_or_left_running(replicated, servers):
    cluster, dice, calm = replicated, random.Random(SEED), threading.Event()
    cluster.environment |= {"GAUNTLET_QUOTA": "1000", "GAUNTLET_RETIRE_BY": "none", "GAUNTLET_THREADS": "1"}
    cluster.environment |= {"GAUNTLET_JUDGE": tiny.REWARD, "GAUNTLET_BATTLES": "2"}
    cluster.start(*SERVICES)
    rounds = max(1, SUBMISSIONS // 15)
    victims = [
        it for _ in range(rounds) for it in dice.sample([*cluster.addresses, *SERVERS], len(cluster.addresses) + 3)
    ]

    with ThreadPoolExecutor(SUBMISSIONS + 3) as pool:
        voters = [pool.submit(keep_voting, cluster, random.Random(dice.random()), calm) for _ in range(3)]
        submitters = []
        try:
            for done, victim in enumerate(victims):
                while len(submitters) < min(SUBMISSIONS, 2 + SUBMISSIONS * done / (len(victims) - 1)):
                    submitters.append(pool.submit(submit, cluster, len(submitters), random.Random(dice.random())))
                strike(cluster, servers, victim, dice)
            fates = dict(submitter.result() for submitter in submitters)

            def finished():
                restart_the_dead(cluster)
                found = every(cluster, "IntakeService/ListSubmissions", "submissions")
                states = {stage["state"].removeprefix("STAGE_STATE_") for it in found for stage in it["timeline"]}
                return states <= {"SUCCEEDED", "FAILED", "CANCELLED"} and found

            submissions = eventually("every stage had ended", finished, SECONDS_TO_SETTLE)
        finally:
            calm.set()
        votes = {battle: outcome for voter in voters for battle, outcome in voter.result().items()}

    assert len(submissions) == SUBMISSIONS
    for submission in submissions:
        assert submission["status"] == fates[submission["id"]], submission
        assert submission.get("failure", {}).get("stage") in [None, "STAGE_NAME_VALIDATE"], submission
        assert submission["status"] != "SUBMISSION_STATUS_DEPLOYED" or "latencyProfile" in submission, submission

    battles = [
        it
        for it in every(cluster, "RankingService/ListBattles", "battles", board="human")
        if it["outcome"] != "OUTCOME_VOID"
    ]
    assert sorted((battle["id"], battle["outcome"]) for battle in battles) == sorted(votes.items())
    assert len(votes) > SUBMISSIONS
    counted = Counter(it[side]["submissionId"] for it in battles if "leftOut" not in it for side in ["left", "right"])
    for copy, other in [cluster.copies["ranking"], reversed(cluster.copies["ranking"])]:
        cluster.stop(other)
        rows = every(cluster, "RankingService/GetLeaderboard", "standings", board="human")
        assert Counter({row["submissionId"]: row.get("numBattles", 0) for row in rows}) == counted, copy
        cluster.launch(other)
        cluster.await_service(other)

    live = [made for made, fate in fates.items() if fate == "SUBMISSION_STATUS_DEPLOYED"]
    eventually("only the live had replicas", lambda: owners_once_settled(cluster) == Counter(live), SECONDS_TO_SETTLE)
    assert all(tiny.reply(cluster, made) for made in live)
    for made in live:
        insist(cluster, "IntakeService/TeardownSubmission", id=made)
    assert not owners_once_settled(cluster)
    print(f"{SUBMISSIONS} submissions, {len(votes)} votes, {len(victims)} faults")
