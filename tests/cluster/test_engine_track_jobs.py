"""The engine track's manifests on a real control plane. The test is the node, so no limit of a pod is enforced."""

import copy
import sys

import control_plane
import pytest
from arena import FASTER, Arena
from cluster import WITH_ENGINE_TRACK, Cluster
from control_plane import Refusal
from installation import SETTINGS, Installation
from node import COMPONENT, Node, playing
from servers import eventually


@pytest.fixture(scope="module")
def track(tmp_path_factory, shared_servers):
    folder = tmp_path_factory.mktemp("jobs")
    shared_servers.reset()
    with (
        Cluster(folder) as outside,
        control_plane.running(folder / "plane") as plane,
        playing(Node(plane, folder / "pods", WITH_ENGINE_TRACK)) as node,
    ):
        arena = Arena(outside, is_timed=False)
        arena.start_registry()
        settings = shared_servers.settings() | {"GAUNTLET_REGISTRY": outside.environment["GAUNTLET_REGISTRY"]}
        settings["GAUNTLET_MODEL_FOLDERS"] = f"{SETTINGS['GAUNTLET_MODEL_FOLDERS']},{folder},{sys.prefix}"
        installed = Installation(plane, node, folder / "overlay", settings)
        installed.install("engine-track")
        outside.environment["GAUNTLET_SERVER"] = installed.gateways()[0]
        outside.environment["GAUNTLET_API_KEY"] = installed.secret["GAUNTLET_ADMIN_KEY"]
        yield installed, arena


def kill_a_job(installed, component, is_at_work):
    """Returns the pod whose process it killed."""
    eventually("the job was at work", is_at_work)
    [pod] = installed.pods(component)
    installed.node.processes[pod["metadata"]["name"]].kill()
    return pod


def test_an_entry_is_built_and_raced_by_jobs_and_survives_a_kill_of_each(track):
    installed, arena = track
    gauntlet = arena.cluster.gauntlet
    gauntlet("campaign", "create", arena.file)

    def stage(id, name):
        return next(it for it in arena.entry(id)["timeline"] if it["name"] == name)

    def is_doing(id, name, activity):
        return lambda: (stage(id, name)["progress"] or {}).get("activity", "").startswith(activity)

    (arena.repository / "engine/steps.py").write_text("__import__('time').sleep(3)\nprint([1, 2, 3, 23])\n")
    made = gauntlet("campaign", "submit", "letters", arena.patch("faster", FASTER))["id"]
    build = kill_a_job(installed, "build-job", is_doing(made, "building", "building"))
    eventually("it was built", lambda: arena.entry(made)["status"] == "queued")
    gauntlet("campaign", "close", "letters")
    eventually("it was seated", lambda: arena.entry(made)["round_id"])
    race = kill_a_job(installed, "race-job", is_doing("letters_r1", "racing", "racing"))

    entry = gauntlet("campaign", "show", made, "--watch")
    assert (entry["status"], entry["lost_rounds"], entry["result"]["bouts"] >= 3) == ("scored", 0, True)
    for killed in [stage(made, "building"), stage("letters_r1", "racing")]:
        assert killed["attempts"] == 2 and "the job was lost" in killed["log"][0]
    for pod, memory in [(build, "1408Mi"), (race, "1792Mi")]:
        assert pod["metadata"]["ownerReferences"][0]["kind"] == "Job" and pod["spec"]["hostUsers"] is False
        assert pod["spec"]["containers"][0]["resources"]["limits"] == {"cpu": "4", "memory": memory}
        assert "GAUNTLET_DATABASE_URL" not in str(pod)
    jobs = [pod["metadata"]["labels"][COMPONENT] for pod in installed.node.pods.values()]
    assert (jobs.count("build-job"), jobs.count("race-job")) == (3, 3)
    eventually("no job was left", lambda: not installed.plane.request("GET", "jobs")["items"])


def test_the_namespace_admits_a_sandboxs_pod_and_nothing_more_privileged(track):
    plane = track[0].plane
    template = plane.request("GET", "podtemplates/gauntlet-race-job")["template"]["spec"]

    def admit(pod, context):
        spec = copy.deepcopy(template) | pod
        spec["containers"][0]["securityContext"] |= context
        plane.request("POST", "pods?dryRun=All", {"metadata": {"name": "tried"}, "spec": spec})

    admit({}, {})
    on_node, masked = {"hostUsers": True}, {"procMount": "Default"}
    confined = masked | {"seccompProfile": None, "appArmorProfile": None}
    admit(on_node, confined)
    for pod, context, cause in [
        (on_node, masked, "unconfined only"),
        (on_node | {"hostPID": True}, confined, "the node's namespaces"),
        ({"volumes": [*template["volumes"], {"name": "root", "hostPath": {"path": "/"}}]}, {}, "kind of volume"),
        ({}, {"privileged": True, "allowPrivilegeEscalation": True}, "privilege"),
        ({}, {"capabilities": {"drop": ["ALL"], "add": ["SYS_PTRACE"]}}, "capabilities"),
        ({}, {"runAsNonRoot": False}, "as root"),
        ({"initContainers": [{"name": "first", "image": "any"}]}, {}, "capabilities"),
    ]:
        with pytest.raises(Refusal, match=cause):
            admit(pod, context)
