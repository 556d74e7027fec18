"""The flake, on a stand-in for nixpkgs."""

import json
import subprocess
from pathlib import Path

from cluster import BINARIES, ROOT, SERVICES


def evaluate(store, **settings):
    command = ["nix-instantiate", "--eval", "--strict", "--json", "--readonly-mode", "--store", store / "nix"]
    arguments = [ROOT / "tests/nix/evaluate.nix", "--argstr", "settings", json.dumps(settings)]
    return json.loads(subprocess.check_output([*command, *arguments]))


def test_each_service_has_a_package_and_an_image_and_only_the_deployer_gets_the_gpu(tmp_path):
    flake = evaluate(tmp_path, enable=True, gpu=True)
    wanted = {service + kind for service in [*SERVICES, "inference"] for kind in ["", "-image"]}
    assert set(flake["packages"]["aarch64-linux"]) >= wanted | {"default", "inference-cuda-image"}
    units = flake["config"]["systemd"]["services"]
    assert [name for name, unit in units.items() if not unit["serviceConfig"]["PrivateDevices"]] == [
        "gauntlet-deployer"
    ]


def test_the_modules_units_find_one_another(cluster):
    ports = {service: int(address.split(":")[1]) for service, address in cluster.addresses.items()}
    data = {"GAUNTLET_DATA": str(cluster.folder)}
    config = evaluate(cluster.folder, enable=True, ports=ports, environment=data)["config"]
    cluster.environment = {}
    for name, unit in config["systemd"]["services"].items():
        program = BINARIES / Path(unit["serviceConfig"]["ExecStart"]).name
        cluster.run(name.removeprefix("gauntlet-"), [program], **unit["environment"])
    for service in SERVICES:
        cluster.await_service(service)
    assert cluster.call("IntakeService/CollectArtifacts") == {}
    assert cluster.call("RankingService/GetLeaderboard").get("standings") is None
