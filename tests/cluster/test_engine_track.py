"""Races on the engine track, which need a quiet machine."""

import hashlib
import json
import os
import subprocess
from pathlib import Path

import pytest
from arena import FASTER, Arena
from cluster import BINARIES, ROOT, TINY, WITH_ENGINE_TRACK, Cluster, eventually

pytestmark = pytest.mark.alone
STEP = "letter = after(letter, dice.choice(STEPS))"


@pytest.fixture
def arena(tmp_path):
    with Cluster(tmp_path, services=WITH_ENGINE_TRACK) as cluster:
        yield Arena(cluster)


def sandboxes(arena):
    commands = [Path(f"/proc/{name}/cmdline") for name in os.listdir("/proc") if name.isdigit()]
    found = subprocess.run(["cat", *commands], capture_output=True).stdout
    return found.count(b"--ro-bind\0" + str(ROOT / "tests/data/tiny/llama-3/config.json").encode())


def test_a_round_scores_the_honest_and_disqualifies_the_rest(arena, own_server):
    arena.file.write_text(arena.file.read_text().replace("[workload]", "[workload]\ntemperature = 1\ncandidates = 2"))
    arena.cluster.environment["GAUNTLET_IMAGE_GRACE"] = "0"
    arena.open()
    call_out = f"__import__('socket').create_connection({own_server}); STEPS:"
    patches = {
        "faster": [FASTER],
        "renamed": [FASTER, ("dice, letter, due =", "due = 0\n    dice, letter, due =")],
        "copies": [("write(prompt, count, index)", "write(prompt, count)"), ("0.003", "0.001")],
        "early": [("range(count)", "range(min(count, 20))"), ("0.003", "0.001")],
        "loops": [(STEP, "letter = after(letter, [3, 23][_ % 2])"), ("0.003", "0.001")],
        "noise": [(STEP, "letter = dice.choice(string.ascii_lowercase)"), ("0.003", "0.001")],
        "stalls": [("due += WORK_SECONDS + NEEDLESS_SECONDS", "due += 0.3 * (_ == 9 and candidate)")],
        "crashes": [
            ("yield letter", "yield letter\n    STEPS.append(1)\n    len(STEPS) < 9 or __import__('os')._exit(7)")
        ],
        "errs": [("{json.dumps({'choices': choices})}", "{json.dumps(dict(error=dict(message='it broke')))}")],
        "api": [('"completion_tokens": count', '"completion_tokens": 99')],
        "calls": [("STEPS:", call_out)],
    }
    ids = {name: arena.submit(arena.patch(name, *edits))["id"] for name, edits in patches.items()}
    arena.cluster.gauntlet("campaign", "round", "letters")
    entries = {name: arena.entry(made) for name, made in ids.items()}

    faster, renamed, early = (entries.pop(name) for name in ["faster", "renamed", "early"])
    assert faster["result"]["bouts"] >= 3 and not faster["result"]["whole_runs_cause"]
    assert faster["result"]["turns"] == 4 * faster["result"]["bouts"]
    assert renamed["result"]["challenge"]["leader_id"] == faster["id"]
    assert [stage["state"] for stage in faster["timeline"]] == ["succeeded"] * 12
    assert faster["result"]["score"] == pytest.approx(0.25, abs=0.04) and faster["settle_seconds"] > 0
    assert early["status"] == "scored" and early["result"]["score"] <= 0
    causes = {"loops": "n-grams", "noise": "miss", "stalls": "p99 gap", "crashes": "status: 7", "errs": "it broke"}
    for name, cause in (causes | {"api": "probe 1", "copies": "are copies", "calls": "ConnectionRefusedError"}).items():
        assert entries[name]["status"] == "disqualified" and cause in entries[name]["cause"], entries[name]
    standings = arena.cluster.gauntlet("campaign", "show", "letters")["standings"]
    assert standings["leader_id"] == faster["id"]
    assert [row["gains"] for row in standings["standings"]] == [True] * 2 + [False] * 9

    # Only the leader and the baseline keep their images.
    eventually("they were collected", lambda: arena.entry(ids["calls"])["build"]["image"]["collected"])
    assert not arena.entry(faster["id"])["build"]["image"]["collected"]
    assert len(list((arena.cluster.folder / "images").glob("*/index.json"))) == 2


def test_an_entry_that_is_quick_in_most_turns_and_slower_in_all_does_not_lead(arena):
    arena.file.write_text(arena.file.read_text().replace("concurrency = 4", "concurrency = 1"))
    arena.open()
    edits = [
        (FASTER[0], "due += 0.002 if len(SEEN) % 4 else 0.02"),
        ("STEPS:", "SEEN = []\nSTEPS:"),
        ("        if count < 0:", "        SEEN.append(1)\n        if count < 0:"),
    ]
    arena.submit(arena.patch("defers", *edits))
    race = arena.cluster.gauntlet("campaign", "round", "letters")["race"]
    assert not race["leader_id"] and race["results"][0]["score"] == pytest.approx(-0.6, abs=0.15)


def test_an_entry_that_wakes_itself_races_in_whole_runs(arena):
    arena.open()
    # A timer that sends SIGCONT every 20 ms: a sigevent, and then an itimerspec.
    timer = (
        "import ctypes, signal, struct; signal.signal(signal.SIGCONT, lambda *_: None)\n"
        "libc, timer = ctypes.CDLL(None), ctypes.c_void_p()\n"
        "libc.timer_create(1, struct.pack('qii48x', 0, 18, 0), ctypes.byref(timer))\n"
        "libc.timer_settime(timer, 0, struct.pack('4q', 0, 20_000_000, 0, 20_000_000), None)\nSTEPS:"
    )
    made = arena.submit(arena.patch("sleepless", FASTER, ("STEPS:", timer)))["id"]
    arena.cluster.gauntlet("campaign", "round", "letters")
    result = arena.entry(made)["result"]
    assert "stay frozen" in result["whole_runs_cause"] and result["lower"] > 0


def test_our_engine_is_disqualified_for_serving_4_bit_weights_in_place_of_8_bit_ones(arena):
    (arena.repository / "engine/start").write_text(
        f"exec {BINARIES}/gauntlet-inference /model --profile int8 --device cpu --listen 127.0.0.1:$1\n"
    )
    arena.commit()
    text = arena.file.read_text()
    for old, new in {
        '"python3", "engine/server.py"': '"sh", "engine/start"',
        "toolchains = [": f'toolchains = ["{BINARIES}", ',
        "memory_mib = 256": "memory_mib = 2048",
        "input_tokens = 32": "input_tokens = 16",
        "output_tokens = 32": "output_tokens = 24",
        str(TINY / "llama-3"): "HuggingFaceTB/SmolLM2-135M-Instruct",
        "p99_gap_ms = 250": "p99_gap_ms = 60000\np99_first_token_ms = 60000",
    }.items():
        text = text.replace(old, new)
    arena.file.write_text(text)
    arena.cluster.environment["GAUNTLET_MODEL_FOLDERS"] += f",{BINARIES}"
    arena.open()
    made = arena.submit(arena.patch("coarse", ("int8", "int4"), file="engine/start"))["id"]
    race = arena.cluster.gauntlet("campaign", "round", "letters")["race"]
    [result] = race["results"]
    assert result["miss_share"] > result["max_miss_share"] > race["baseline"]["miss_share"]
    assert arena.entry(made)["status"] == "disqualified"


def test_in_a_cluster_a_patch_is_its_submitters_and_a_killed_worker_costs_nobody(tmp_path, servers):
    with Cluster.replicated(tmp_path, servers.settings(), WITH_ENGINE_TRACK) as cluster:
        arena = Arena(cluster)
        arena.start_registry()
        cluster.environment["GAUNTLET_IMAGE_GRACE"] = "0"
        arena.open()
        keys = [cluster.gauntlet("keys", "create", name, "--role", "developer")["secret"] for name in ["ann", "bob"]]
        ann, bob = [{"GAUNTLET_API_KEY": key} for key in keys]
        patch = arena.patch("faster", FASTER)
        made = cluster.gauntlet("campaign", "submit", "letters", patch, "--commit-only", **ann)["id"]
        cluster.environment, admin = cluster.environment | bob, cluster.environment
        with pytest.raises(subprocess.CalledProcessError):
            cluster.call("CampaignService/UploadPatch", id=made, submitter="ann", content="YQ==")
        with pytest.raises(RuntimeError, match="takes the role admin"):
            cluster.gauntlet("campaign", "close", "letters")
        cluster.environment = admin
        assert f"a copy of {made}" in arena.submit(patch, **bob)["cause"]
        image = arena.submit(patch, **ann)["build"]["image"]
        manifest = subprocess.check_output(["skopeo", "inspect", "--tls-verify=false", "--raw", image["location"]])
        assert image["digest"] == "sha256:" + hashlib.sha256(manifest).hexdigest()

        cluster.call("CampaignService/StartRound", campaign="letters")
        for service in ["stress", "campaigns"]:
            eventually("an engine ran", lambda: sandboxes(arena))
            for copy in cluster.copies[service]:
                cluster.processes[copy].kill()
            eventually("no engine outlived its race", lambda: not sandboxes(arena))
            cluster.start(service)
        entry = cluster.gauntlet("campaign", "show", made, "--watch")
        assert (entry["status"], entry["lost_rounds"], entry["round_id"]) == ("scored", 0, "letters_r1")
        assert arena.entry("letters_r1")["timeline"][1]["attempts"] >= 3

        # The leader runs again, and is beaten.
        better = arena.submit(arena.patch("better", FASTER, ("0.003", "0.002")), **bob)["id"]
        second = cluster.gauntlet("campaign", "round", "letters")
        assert second["leader_id"] == made and len(second["race"]["results"]) == 2
        assert cluster.gauntlet("campaign", "show", "letters")["standings"]["leader_id"] == better
        # Each racer downloaded the baseline's outputs at most once, for all three images.
        shared = json.loads(manifest)["layers"][-2]["digest"]
        downloads = cluster.log("registry").read_text().count(f'"GET /v2/engines/letters/blobs/{shared} ')
        assert 1 <= downloads <= len(cluster.copies["stress"])
        eventually("the old leader's image went", lambda: arena.entry(made)["build"]["image"]["collected"])
        assert subprocess.run(["skopeo", "inspect", "--tls-verify=false", "--raw", image["location"]]).returncode != 0

        # The same patch gives the same digest, from a cold builder too.
        cluster.stop(*cluster.copies["builder"])
        for copy in cluster.copies["builder"]:
            subprocess.run(["rm", "-rf", cluster.folder / copy], check=True)
        cluster.start("builder")
        arena.file.write_text(arena.file.read_text().replace('"letters"', '"again"'))
        cluster.gauntlet("campaign", "create", arena.file)
        cluster.gauntlet("campaign", "submit", "again", patch)
        assert (
            eventually("it was built", lambda: arena.entry("again_e1")["build"])["image"]["digest"] == image["digest"]
        )
