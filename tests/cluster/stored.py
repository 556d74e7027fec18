"""Records what today's build stores, for every later one to open: `with-servers python tests/cluster/stored.py`."""

import json
import os
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from shutil import copytree
from typing import Any

import tiny
from arena import FASTER, Arena
from cluster import BINARIES, ROOT, TINY, Cluster
from servers import eventually, program, running

ARCHIVES = ROOT / "tests/data/stored"
IDS = ["a_v1", "b_v1", "gone_v1"]
READINGS = [["list"], ["leaderboard", "--board", "human"], ["leaderboard", "--board", "judge"], ["feedback", IDS[0]]]


@contextmanager
def platform(folder: Path, **settings: str) -> Iterator[Cluster]:
    """`gauntlet up` on the data folder inside `folder`."""
    with Cluster(folder) as cluster:
        cluster.environment |= {"GAUNTLET_DATA": str(folder / "data"), **settings}
        cluster.run("gateway", [BINARIES / "gauntlet", "up", "--listen", cluster.addresses["gateway"]])
        eventually(
            "it was up",
            lambda: "is listening" in cluster.log("gateway").read_text() or cluster.processes["gateway"].poll(),
        )
        cluster.await_service("gateway")
        yield cluster


def read(cluster: Cluster, commands: list[list[str]]) -> list[Any]:
    return [cluster.gauntlet(*command) for command in commands]


def fill(folder: Path, **settings: str) -> None:
    models = copytree(TINY, folder / "models")
    copytree(TINY.parent / "adapters/lora", models / "lora")
    judge = {"GAUNTLET_JUDGE": str(models / "bert-reward"), "GAUNTLET_BATTLES": "4"}
    with platform(folder, **judge, **settings) as cluster:
        for made, model in zip(IDS, ["llama-3", "lora", "absent"], strict=True):
            spec = tiny.spec(made.removesuffix("_v1"), str(models / model), reward_model=judge["GAUNTLET_JUDGE"])
            spec |= {"base": str(models / "llama-3")} if model == "lora" else {}
            cluster.call("IntakeService/CreateSubmission", spec=spec)
            cluster.call("IntakeService/WatchSubmission", id=made)
        for user in ["", "ann", "ann", "bob", "eve"]:
            tiny.vote(cluster, "It is kept.", user)
        cluster.gauntlet("voters", "void", "--user", "eve")
        cluster.gauntlet("voters", "erase", "--user", "bob")
        eventually("the battles ended", lambda: cluster.gauntlet(*READINGS[2])["battles_remaining"] == 0)
        cluster.gauntlet("pin", IDS[0])
        cluster.gauntlet("promote", IDS[1], "--as", "chat")
        reply = cluster.call("InferenceService/Chat", submission_id="chat", chat_history=tiny.HELLO, user="ann")
        cluster.call("SignalService/ReportSignal", reply_id=reply["replyId"], signal="SIGNAL_THUMB_UP")
        cluster.gauntlet("challenge", "chat", IDS[0], "--share", "5%")
        eventually("it served", lambda: not cluster.gauntlet("names", "chat")["challengers"][0]["waiting_for"])
        cluster.gauntlet("trainings", "cancel", cluster.gauntlet("trainings", "start")["id"])
        # With the system's Python, so that the record holds no path of this machine's own.
        arena = Arena(cluster)
        spec_text = arena.file.read_text().replace(str(TINY), str(models)).replace('"$PYTHON_PREFIX"', "")
        arena.file.write_text(spec_text)
        cluster.gauntlet("campaign", "create", arena.file)
        arena.submit(arena.patch("faster", FASTER))
        cluster.gauntlet("campaign", "round", "letters")
        key = cluster.environment["GAUNTLET_API_KEY"] = cluster.gauntlet("keys", "create", "ops", "--role", "admin")[
            "secret"
        ]
        commands = [*READINGS, ["keys", "list"], ["audit"], ["campaign", "show", "letters"], ["names", "chat"]]
        commands += [["voters", "list"], ["signals", "chat"], ["trainings", "list"]]
        expected = {
            "settings": judge | {"GAUNTLET_API_KEY": key},
            "commands": commands,
            "answers": read(cluster, commands),
        }
    (folder / "expected.json").write_text(json.dumps(expected))


def pack(folder: Path, name: str, *more: str) -> None:
    def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        is_cache = {"replicas", "builds", "repositories", "leases"} & set(Path(member.name).parts)
        return None if is_cache else member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(ARCHIVES / f"{name}.tar.xz", "x:xz") as archive:
        for part in ["data", "expected.json", *more]:
            archive.add(folder / part, part, filter=anonymous)


def main() -> None:
    version = len(list(ARCHIVES.glob("*-sqlite.tar.xz"))) + 1
    with tempfile.TemporaryDirectory() as folder:
        fill(Path(folder))
        pack(Path(folder), f"{version}-sqlite")
    with tempfile.TemporaryDirectory() as folder, running() as servers:
        fill(Path(folder), GAUNTLET_DATABASE_URL=(database := servers.new_database()))
        subprocess.run(
            [program("pg_dump"), "--no-owner", "--file", os.path.join(folder, "dump.sql"), database], check=True
        )
        pack(Path(folder), f"{version}-postgres", "dump.sql")


if __name__ == "__main__":
    main()
