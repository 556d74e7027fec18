"""What the engine track refuses before a race: patches, builds and campaigns."""

import base64
import hashlib
import subprocess

import pytest
from arena import FASTER, GENERATOR, SERVER, Arena
from cluster import BINARIES, ROOT, SERVICES, WITH_ENGINE_TRACK, Cluster

PRINT = "print([1, 2, 3, 23])"


@pytest.fixture
def arena(tmp_path):
    with Cluster(tmp_path, services=WITH_ENGINE_TRACK) as cluster:
        yield Arena(cluster, is_timed=False)


def rejection(entry):
    assert entry["status"] == "rejected", entry
    return next(stage["name"] for stage in entry["timeline"] if stage["state"] == "failed"), entry["cause"]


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
        ({"= 5000": "= 1"}, "p99 gap"),
        ({'["engine", "tests"]': '["src"]'}, "allowed_paths"),
        ({"= 5000": '= 5000\n[[probes]]\npath = "/v1/models"\nsame = ["/typo"]'}, "has no /typo"),
    ]:
        text = good
        for old, new in edits.items():
            text = text.replace(old, new)
        arena.file.write_text(text)
        with pytest.raises(RuntimeError, match=cause):
            cluster.gauntlet("campaign", "create", arena.file)


def test_the_threads_that_relay_requests_do_not_count_against_an_engines_cap(arena):
    # The engine has a thread for each of the 32 requests, within its cap of 64. The relay has two for each.
    server = arena.repository / SERVER
    server.write_text(server.read_text().replace("STEPS:", "ThreadingHTTPServer.request_queue_size = 64\nSTEPS:"))
    arena.commit()
    arena.file.write_text(arena.file.read_text().replace("concurrency = 4", "concurrency = 32"))
    assert arena.open()["status"] == "open"


def test_a_void_race_gets_new_prompts_and_a_lost_round_costs_its_entry_nothing(arena):
    # The baseline repeats one letter for as long as this file exists.
    (faults := arena.cluster.folder / "faults").mkdir()
    fault, server = faults / "loops", arena.repository / SERVER
    server.write_text(server.read_text().replace("yield letter", f"yield 'a' if Path('{fault}').exists() else letter"))
    arena.commit()
    text = arena.file.read_text().replace("toolchains = [", f'toolchains = ["{faults}", ')
    arena.file.write_text(text.replace("duel_seconds = 8", "duel_seconds = 1"))
    arena.open()
    made = arena.submit(arena.patch("faster", FASTER))["id"]

    fault.touch()
    begun = arena.cluster.call("CampaignService/StartRound", campaign="letters")
    with pytest.raises(RuntimeError, match="no valid race"):
        arena.cluster.gauntlet("campaign", "show", begun["id"], "--watch")
    fault.unlink()
    lost = arena.entry(begun["id"])
    assert lost["timeline"][1]["detail"]["void_races"] == "3" and lost["seed"] != begun["seed"]
    entry = arena.cluster.gauntlet("campaign", "show", made, "--watch")
    assert (entry["status"], entry["lost_rounds"], entry["round_id"]) == ("scored", 1, "letters_r2")


def test_a_platform_with_no_engine_track_says_how_to_add_one(cluster):
    cluster.start(*SERVICES)
    with pytest.raises(RuntimeError, match="--campaigns"):
        cluster.gauntlet("campaign", "create", Arena(cluster).file)


def test_the_examples_patches_still_apply():
    patches = list((ROOT / "examples/engine-track").glob("*.patch"))
    assert len(patches) == 2
    for patch in patches:
        subprocess.run(["git", "apply", "--check", patch], cwd=ROOT, check=True)
