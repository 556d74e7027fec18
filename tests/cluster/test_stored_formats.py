"""What earlier versions stored, opened by this one."""

import json
import sqlite3
import subprocess
import tarfile
from contextlib import closing

import pytest
import tiny
from stored import ARCHIVES, IDS, platform, read

VERSIONS = sorted(ARCHIVES.glob("*.tar.xz"), key=lambda path: int(path.name.split("-")[0]))
# These are conclusions, which a later version may draw otherwise from the same records.
DERIVED = {"pareto_optimal", "notes"}


def assert_kept(then, now, place):
    """A later version may add fields."""
    if isinstance(then, dict):
        for field in then.keys() - DERIVED:
            assert_kept(then[field], now[field], f"{place}.{field}")
    elif isinstance(then, list):
        for index, pair in enumerate(zip(then, now, strict=True)):
            assert_kept(*pair, f"{place}[{index}]")
    else:
        assert now == (pytest.approx(then) if isinstance(then, float) else then), place


def people_battles(cluster):
    return cluster.gauntlet("leaderboard", "--board", "human")["leaderboard"][0]["num_battles"]


def unpack(path, folder):
    with tarfile.open(path) as archive:
        archive.extractall(folder, filter="data")
    return json.loads((folder / "expected.json").read_text())


@pytest.mark.parametrize("path", VERSIONS, ids=lambda path: path.name)
def test_it_opens_whole_and_its_submissions_serve(path, tmp_path, request):
    expected = unpack(path, tmp_path)
    if (dump := tmp_path / "dump.sql").exists():
        database = expected["settings"]["GAUNTLET_DATABASE_URL"] = request.getfixturevalue("servers").new_database()
        subprocess.run(["psql", "-qX", "-v", "ON_ERROR_STOP=1", "-f", dump, database], check=True)
    with platform(tmp_path, **expected["settings"]) as cluster:
        assert_kept(expected["answers"], read(cluster, expected["commands"]), "")
        replies = [tiny.reply(cluster, id) for id in IDS[:2]]
        assert [len(candidates) for candidates in replies] == [2, 2] and replies[0] != replies[1]
        before = people_battles(cluster)
        tiny.vote(cluster)
        assert people_battles(cluster) == before + 1 > 3

        for command in ["teardown", "redeploy", "watch"]:
            cluster.gauntlet(command, IDS[0])
        assert cluster.call("DeployerService/GetDeployment", id=IDS[0])["spec"]["pool"]
        assert tiny.reply(cluster, IDS[0]) == replies[0]


def test_the_present_format_is_on_record(tmp_path):
    def formats():
        migrations = []
        for file in sorted((tmp_path / "data").glob("*.sqlite")):
            with closing(sqlite3.connect(file)) as database:
                migrations += database.execute(f"SELECT version FROM {file.stem}_migrations").fetchall()
        return migrations

    unpack([path for path in VERSIONS if "sqlite" in path.name][-1], tmp_path)
    recorded = formats()
    with platform(tmp_path):
        assert formats() == recorded, "there is a new migration: run tests/cluster/stored.py"
