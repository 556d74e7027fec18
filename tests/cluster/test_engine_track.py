import base64
import hashlib
import os
import socket
import subprocess
from pathlib import Path

import pytest
from arena import FASTER, GENERATOR, Arena
from cluster import BINARIES, ROOT, SERVICES, TINY, WITH_ENGINE_TRACK, Cluster, eventually

pytestmark = pytest.mark.alone
STEP = "letter = after(letter, dice.choice(STEPS))"
PRINT = "print([1, 2, 3, 23])"


@pytest.fixture
def arena(tmp_path):
    with Cluster(tmp_path, services=WITH_ENGINE_TRACK) as cluster:
        yield Arena(cluster)


@pytest.fixture
def own_server():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield server.getsockname()
        with pytest.raises(BlockingIOError):
            server.accept()


def rejection(entry):
    assert entry["status"] == "rejected", entry
    return next(stage["name"] for stage in entry["timeline"] if stage["state"] == "failed"), entry["cause"]


def sandboxes(arena):
    commands = [Path(f"/proc/{name}/cmdline") for name in os.listdir("/proc") if name.isdigit()]
    found = subprocess.run(["cat", *commands], capture_output=True).stdout
    return found.count(b"--ro-bind\0" + str(ROOT / "tests/data/tiny/llama-3/config.json").encode())


def test_each_gate_rejects_with_its_reason(arena):
    arena.open()
    cluster, engine = arena.cluster, arena.repository / "engine"
    first = arena.submit(arena.patch("first", FASTER))
    assert first["status"] == "queued"

    def check(patch, stage, cause):
        found = rejection(arena.submit(patch))
        assert found[0] == stage and cause in found[1], found

    copy = arena.patch(
        "copy", (FASTER[0], "# All mine.\n\n        due+=WORK_SECONDS  # Yes."), ("import sys", "import sys # Mine.")
    )
    check(copy, "verified", "a copy of letters_e1")
    (engine / "large.py").write_text("# padding\n" * 600_000)
    check(arena.patch("large"), "fetched", "the limit is 5 MiB")
    (stale := arena.patch("stale", ("0.003", "0.002"))).write_text(stale.read_text().replace("0.003", "0.004"))
    check(stale, "applied", "patch does not apply")
    stale.write_bytes(arena.patch("windows", ("0.003", "0.005")).read_bytes().replace(b"\n", b"\r\n"))
    check(stale, "applied", "CRLF")
    stale.write_text("no patch at all\n")
    check(stale, "applied", "No valid patches")
    (engine / "test_speed.py").write_text("pass\n")
    check(arena.patch("test"), "surface_ok", "which is a test")
    (engine / "link").symlink_to("steps.py")
    check(arena.patch("link"), "surface_ok", "which is a link")
    (engine / "blob").write_bytes(b"\0\1")
    check(arena.patch("blob"), "surface_ok", "which is a binary file")
    (arena.repository / "README").write_text("hello\n")
    check(arena.patch("other"), "surface_ok", "allowed_paths")
    stale.write_text("--- /dev/null\n+++ b/engine/../../escaped\n@@ -0,0 +1 @@\n+out\n")
    check(stale, "surface_ok", "outside the repository")
    assert not list(cluster.folder.rglob("escaped"))

    made = cluster.call("CampaignService/CommitEntry", campaign="letters", sha256=hashlib.sha256(b"a").hexdigest())[
        "id"
    ]
    cluster.call("CampaignService/UploadPatch", id=made, content=base64.b64encode(b"b").decode())
    stage, cause = rejection(cluster.gauntlet("campaign", "show", made, "--watch"))
    assert stage == "verified" and "was committed" in cause

    original = arena.patch("original", ("0.003", "0.0025"))
    cluster.gauntlet("campaign", "submit", "letters", original, "--commit-only")
    between = arena.submit(arena.patch("between", ("0.003", "0.0025  # Mine.")))
    assert [between["status"], arena.submit(original)["status"]] == ["queued"] * 2
    assert "a copy of" in rejection(arena.entry(between["id"]))[1]

    late = arena.patch("late", ("0.003", "0.001"))
    cluster.gauntlet("campaign", "submit", "letters", late, "--commit-only")
    cluster.gauntlet("campaign", "close", "letters")
    check(late, "verified", "the campaign is closed")
    assert cluster.gauntlet("campaign", "show", first["id"], "--watch")["status"] == "scored"


def test_a_build_is_held_to_its_caps_and_reaches_nothing(arena, own_server):
    arena.cluster.environment["PLATFORM_SECRET"] = "pineapple"
    arena.open()
    (secret := arena.cluster.folder / "secret").write_text("pineapple")
    look = "import glob, sys; sys.exit(str([open(file).read() for file in glob.glob('/proc/*/environ')]))"
    for name, (code, cause, logged) in {
        "broken": ("print(", "exit status: 1", "SyntaxError"),
        "endless": ("while True: __import__('time').sleep(1)", "within 10 s", ""),
        "network": (f"__import__('socket').create_connection({own_server})", "exit status", "ConnectionRefusedError"),
        "reads": (f"print(open('{secret}').read())", "exit status", "FileNotFoundError"),
        "writes": (f"open('{arena.cluster.folder}/escaped', 'w')", "exit status", "FileNotFoundError"),
        "toolchain": ("open(__import__('sys').prefix + '/escaped', 'w')", "exit status", "Read-only file system"),
        "variables": (look, "exit status", "SOURCE_DATE_EPOCH"),
        "memory": ("held = b'a' * (300 << 20); __import__('time').sleep(9)", "256 MiB of memory", ""),
        "processes": ("__import__('os').system('for i in $(seq 80); do sleep 9 & done; wait')", "64 processes", ""),
        "log": ("__import__('sys').stderr.write('a' * (2 << 20))", "printed more than 1 MiB", "aaa"),
        "disk": ("open('big', 'w').write('a' * (20 << 20)); __import__('time').sleep(9)", "more than 16 MiB", ""),
    }.items():
        entry = arena.submit(arena.patch(name, (PRINT, code), file=GENERATOR))
        stage, said = rejection(entry)
        assert stage == "building" and cause in said and logged in entry["build"]["log"], (name, said, entry["build"])
        assert "pineapple" not in entry["build"]["log"]

    link = f"{PRINT}; __import__('os').symlink('{secret}', 'engine/loot')"
    assert arena.submit(arena.patch("loot", (PRINT, link), file=GENERATOR))["status"] == "queued"
    assert not [
        blob for blob in (arena.cluster.folder / "images").glob("*/blobs/*/*") if b"pineapple" in blob.read_bytes()
    ]
    assert not list(arena.cluster.folder.rglob("escaped"))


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
        "api": [('"completion_tokens": count', '"completion_tokens": 99')],
        "calls": [("STEPS:", call_out)],
    }
    ids = {name: arena.submit(arena.patch(name, *edits))["id"] for name, edits in patches.items()}
    arena.cluster.gauntlet("campaign", "round", "letters")
    entries = {name: arena.entry(made) for name, made in ids.items()}

    faster, renamed, early = (entries.pop(name) for name in ["faster", "renamed", "early"])
    assert faster["result"]["bouts"] >= 3 and not faster["result"]["whole_runs_cause"]
    assert renamed["result"]["challenge"]["leader_id"] == faster["id"]
    assert [stage["state"] for stage in faster["timeline"]] == ["succeeded"] * 12
    assert faster["result"]["score"] == pytest.approx(0.25, abs=0.04) and faster["settle_seconds"] > 0
    assert early["status"] == "scored" and early["result"]["score"] <= 0
    causes = {"loops": "n-grams", "noise": "miss", "stalls": "p99 gap", "crashes": "status: 7"}
    for name, cause in (causes | {"api": "probe 1", "copies": "are copies", "calls": "ConnectionRefusedError"}).items():
        assert entries[name]["status"] == "disqualified" and cause in entries[name]["cause"], entries[name]
    standings = arena.cluster.gauntlet("campaign", "show", "letters")["standings"]
    assert standings["leader_id"] == faster["id"]
    assert [row["gains"] for row in standings["standings"]] == [True] * 2 + [False] * 8

    # Only the leader and the baseline keep their images.
    eventually("they were collected", lambda: arena.entry(ids["calls"])["build"]["image"]["collected"])
    assert not arena.entry(faster["id"])["build"]["image"]["collected"]
    assert len(list((arena.cluster.folder / "images").glob("*/index.json"))) == 2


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
    arena.git("add", "--all")
    arena.git("-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "--quiet", "--message=ours")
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


def test_a_campaign_that_cannot_run_says_why(arena):
    cluster, good = arena.cluster, arena.file.read_text()
    cluster.start(*SERVICES, "campaigns")
    cluster.run("builder", [BINARIES / "gauntlet-builder", "--listen", cluster.addresses["builder"]], PATH="/nowhere")
    with pytest.raises(RuntimeError, match="install bubblewrap"):
        cluster.gauntlet("campaign", "create", arena.file)
    cluster.stop("builder")
    cluster.start("builder")

    # A compiled program starts from its image alone.
    alone = {
        "true": "false",
        '"python3", "engine/server.py"': '"/engine/engine/sleep", "--wrong"',
        "&& python3": "&& cp /bin/sleep engine && python3",
    }
    for edits, cause in [
        ({"steps.py": "absent.py"}, "the baseline does not build"),
        (alone, "sleep --help"),
        ({"= 250": "= 1"}, "p99 gap"),
        ({'["engine", "tests"]': '["src"]'}, "allowed_paths"),
        ({"= 250": '= 250\n[[probes]]\npath = "/v1/models"\nsame = ["/typo"]'}, "has no /typo"),
    ]:
        text = good
        for old, new in edits.items():
            text = text.replace(old, new)
        arena.file.write_text(text)
        with pytest.raises(RuntimeError, match=cause):
            cluster.gauntlet("campaign", "create", arena.file)


def test_a_platform_with_no_engine_track_says_how_to_add_one(cluster):
    cluster.start(*SERVICES)
    with pytest.raises(RuntimeError, match="--campaigns"):
        cluster.gauntlet("campaign", "create", Arena(cluster).file)


def test_the_examples_patches_still_apply():
    patches = list((ROOT / "examples/engine-track").glob("*.patch"))
    assert len(patches) == 2
    for patch in patches:
        subprocess.run(["git", "apply", "--check", patch], cwd=ROOT, check=True)
