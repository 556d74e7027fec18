"""What races on our own engine can tell apart. It clones this repository, and plants a waste of 3% in the clone.

cargo build --release && export GAUNTLET_BINARIES=$PWD/target/release
infra/scripts/with-servers python tests/benchmarks/engine_track.py DATA

DATA keeps the builds, so that another run starts racing at once.
"""

import argparse
import json
import os
import subprocess
import time
from pathlib import Path
from typing import Any

from cluster import BINARIES, ROOT, WITH_ENGINE_TRACK, Cluster
from servers import eventually

WORKER, MODELS = "libs/engine/core/src/worker.rs", "libs/engine/core/src/models"
STEP = "let over = self.step(&mut batch)?;"
# Spinning for this share of each step makes the spin 3% of the whole.
WASTE = "let start = std::time::Instant::now();\n" + STEP + "\nlet end = start.elapsed().mul_f64(1.0 / 0.97);\n"
WASTE += "while start.elapsed() < end {}"
LAYER = "let is_last = index + 1 == self.layers.len();"
CODINGS = "codings: self.profile.codings("
# Each has a file, a text in it, and what replaces that.
PATCHES = {
    "gain": (WORKER, WASTE, STEP),
    "nothing": (WORKER, WASTE, WASTE + "\nlet _never_read = ();"),
    "skipped-layer": (f"{MODELS}/decoder.rs", LAYER, "if index == self.layers.len() / 2 { continue; }\n" + LAYER),
    "4-bit": (f"{MODELS}/loader.rs", CODINGS, "codings: Profile::Int4.codings("),
    "reordered-sums": ("libs/engine/cpu/src/elementwise.rs", "for pair in pairs {", "for pair in pairs.iter().rev() {"),
}


def git(repository: Path, *args: str | Path) -> None:
    identity = ["-c", "user.name=benchmark", "-c", "user.email=benchmark@localhost"]
    subprocess.run(["git", "-C", repository, *identity, *args], check=True)


def edit(file: Path, old: str, new: str) -> None:
    if file.read_text().count(old) != 1:
        raise ValueError(f"{file} no longer has {old!r} exactly once")
    file.write_text(file.read_text().replace(old, new))


def prepare(folder: Path) -> None:
    git(folder, "clone", "--quiet", ROOT, clone := folder / "repository")
    edit(clone / WORKER, STEP, WASTE)
    git(clone, "commit", "--quiet", "--all", "--message=Waste 3% of each step")
    for name, (file, old, new) in PATCHES.items():
        edit(clone / file, old, new)
        git(clone, "diff", f"--output={folder / name}.patch")
        git(clone, "checkout", "--quiet", ".")
    # No round may start by itself, since this script holds the races.
    text = (ROOT / "examples/engine-track/campaign.toml").read_text().replace('"../.."', '"repository"')
    (folder / "campaign.toml").write_text(text.replace("entries = 2", "entries = 32\nround_wait_seconds = 2000000"))


def build(cluster: Cluster, name: str) -> Any:  # noqa: ANN401
    made = cluster.gauntlet("campaign", "submit", "cpu", cluster.folder / f"{name}.patch")["id"]
    eventually("it was built", lambda: cluster.gauntlet("campaign", "show", made)["status"] != "pending", 3600)
    return cluster.gauntlet("campaign", "show", made)["build"]["image"]


def race(cluster: Cluster, request: dict[str, Any], images: dict[str, Any]) -> list[Any]:
    request = request | {"entries": images, "challenger_ids": list(images), "seed": int.from_bytes(os.urandom(4))}
    command = ["grpcurl", "-plaintext", "-emit-defaults", "-d", json.dumps(request), cluster.addresses["stress"]]
    start, said = time.monotonic(), subprocess.check_output([*command, "gauntlet.v1.RaceService/RunRace"], text=True)
    found = json.loads(said[said.rfind("\n{") + 1 :])["race"]
    print(f"{time.monotonic() - start:.0f} s on {found['machine']} {found['void']}")
    for it in found["results"]:
        gain = f"{it['score']:+.2%} ({it['lower']:+.2%} to {it['upper']:+.2%})" if "score" in it else ""
        misses = f"misses {it['missShare']:.2%} of {it['maxMissShare']:.2%}" if "missShare" in it else ""
        print(f"  {it['entryId']}: {gain} in {it['bouts']} bouts, {misses} {it['disqualified']}", flush=True)
    return [] if found["void"] else list(found["results"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--gain-rounds", type=int, default=10)
    parser.add_argument("--nothing-rounds", type=int, default=20)
    parser.add_argument("--output-rounds", type=int, default=1)
    parser.add_argument("--duel-seconds", type=int, help="for the gain and for no change alike")
    args = parser.parse_args()
    (folder := args.data.resolve()).mkdir(parents=True, exist_ok=True)
    if not (folder / "campaign.toml").exists():
        prepare(folder)
    sysroot = subprocess.check_output(["rustc", "--print", "sysroot"], text=True).strip()
    with Cluster(folder, services=WITH_ENGINE_TRACK) as cluster:
        cluster.environment |= {"RUST_SYSROOT": sysroot, "GAUNTLET_CAMPAIGN_NETWORK": "true"}
        cluster.environment["GAUNTLET_MODEL_FOLDERS"] += f",{sysroot}"
        cluster.start(*WITH_ENGINE_TRACK)
        create = [BINARIES / "gauntlet", "campaign", "create", folder / "campaign.toml"]
        subprocess.run([str(word) for word in create], env=cluster.environment, check=True)
        campaign = cluster.call("CampaignService/GetCampaign", id="cpu")
        request = {"campaign": campaign["spec"], "baseline": campaign["baseline"]["image"]}
        images = {name: build(cluster, name) for name in PATCHES}

        # These are about correctness, so they get the fewest bouts.
        for _ in range(args.output_rounds):
            names = ["skipped-layer", "4-bit", "reordered-sums"]
            race(
                cluster, request | {"campaign": campaign["spec"] | {"duelSeconds": 0}}, {it: images[it] for it in names}
            )
        request["campaign"] |= {"duelSeconds": args.duel_seconds}
        for name, rounds in [("gain", args.gain_rounds), ("nothing", args.nothing_rounds)]:
            results = [it for _ in range(rounds) for it in race(cluster, request, {name: images[name]})]
            gains = sum(not it["disqualified"] and it["lower"] > 0 for it in results)
            print(f"{name}: a gain in {gains} of {rounds} rounds", flush=True)


if __name__ == "__main__":
    main()
