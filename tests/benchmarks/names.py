#!/usr/bin/env python3
"""Measure what a stable name adds to a request, against calling its champion by its id.

cargo build --release --workspace --bins
GAUNTLET_BINARIES=$PWD/target/release infra/scripts/with-servers python tests/benchmarks/names.py

Each service is a process of its own, and the model is tiny, so that the platform's own time shows. The ways of calling
take turns, in a random order. The result is a line of JSON. Run it while the machine does nothing else.
"""

import json
import random
import tempfile
import time
from http.client import HTTPConnection
from pathlib import Path
from statistics import quantiles

import tiny
from cluster import SERVICES, Cluster
from servers import eventually

ROUNDS, USERS = 3000, 1000
MODELS = {"id": "a_v1", "name": "plain", "name_with_a_challenger": "contested"}


def milliseconds(connection: HTTPConnection, model: str) -> float:
    request = {"model": model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
    # A request by id has no user, so that it does none of the work that names bring.
    body = json.dumps(request | ({} if model == MODELS["id"] else {"user": str(random.randrange(USERS))}))
    start = time.perf_counter()
    connection.request("POST", "/v1/chat/completions", body, {"content-type": "application/json"})
    answer = json.loads(connection.getresponse().read())
    if "choices" not in answer:
        raise RuntimeError(answer)
    return 1000 * (time.perf_counter() - start)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        cluster.environment |= {"GAUNTLET_JUDGE": tiny.REWARD, "GAUNTLET_BATTLES": "0"}
        cluster.start(*SERVICES)
        champion, challenger = (tiny.deploy(cluster, name) for name in "ab")
        for name in ["plain", "contested"]:
            cluster.gauntlet("promote", champion, "--as", name)
        cluster.gauntlet("challenge", "contested", challenger)
        eventually("it served", lambda: not cluster.gauntlet("names", "contested")["challengers"][0]["waiting_for"])
        connection = HTTPConnection(cluster.addresses["gateway"])
        times: dict[str, list[float]] = {way: [] for way in MODELS}
        for _ in range(ROUNDS):
            for way in random.sample(list(MODELS), len(MODELS)):
                times[way].append(milliseconds(connection, MODELS[way]))
    cuts = {way: quantiles(taken, n=100) for way, taken in times.items()}
    print(json.dumps({way: {"p50_ms": round(at[49], 3), "p99_ms": round(at[98], 3)} for way, at in cuts.items()}))


if __name__ == "__main__":
    main()
