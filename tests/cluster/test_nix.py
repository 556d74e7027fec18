"""The flake, on a stand-in for nixpkgs."""

import json
import subprocess
from pathlib import Path

import pytest
from cluster import BINARIES, ROOT, WITH_ENGINE_TRACK, Cluster


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path, services=WITH_ENGINE_TRACK) as cluster:
        yield cluster


def evaluate(store, **settings):
    command = ["nix-instantiate", "--eval", "--strict", "--json", "--readonly-mode", "--store", store / "nix"]
    arguments = [ROOT / "tests/nix/evaluate.nix", "--argstr", "settings", json.dumps(settings)]
    return json.loads(subprocess.check_output([*command, *arguments]))


def test_each_service_has_a_package_and_an_image_and_only_the_deployer_gets_the_gpu(tmp_path):
    flake = evaluate(tmp_path, enable=True, gpu=True)
    wanted = {service + kind for service in [*WITH_ENGINE_TRACK, "inference"] for kind in ["", "-image"]}
    assert set(flake["packages"]["aarch64-linux"]) >= wanted | {"default", "inference-cuda-image"}
    units = flake["config"]["systemd"]["services"]
    assert [name for name, unit in units.items() if not unit["serviceConfig"]["PrivateDevices"]] == [
        "gauntlet-deployer"
    ]


def test_the_modules_units_find_one_another(cluster):
    ports = {service: int(address.split(":")[1]) for service, address in cluster.addresses.items()}
    data = {"GAUNTLET_DATA": str(cluster.folder)}
    config = evaluate(cluster.folder, enable=True, engineTrack=True, ports=ports, environment=data)["config"]
    cluster.environment = {}
    for name, unit in config["systemd"]["services"].items():
        program = BINARIES / Path(unit["serviceConfig"]["ExecStart"]).name
        cluster.run(name.removeprefix("gauntlet-"), [program], **unit["environment"])
    for service in WITH_ENGINE_TRACK:
        cluster.await_service(service)
    assert cluster.call("IntakeService/CollectArtifacts") == {}
    assert cluster.call("RankingService/GetLeaderboard").get("standings") is None
    assert cluster.call("CampaignService/ListCampaigns") == {}
    units = config["systemd"]["services"].items()
    may_sandbox = [name for name, unit in units if not unit["serviceConfig"]["RestrictNamespaces"]]
    assert may_sandbox == ["gauntlet-builder", "gauntlet-stress"]
