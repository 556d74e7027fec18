"""Each service as a process of its own, from the debug build, called with grpcurl alone."""

import json
import os
import re
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
BINARIES = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "debug"
# Each finds those before it through GAUNTLET_<NAME>.
SERVICES = ["quantizer", "deployer", "stress", "intake", "ranking", "gateway"]
PATIENCE_SECONDS = 120


def eventually[T](what: str, probe: Callable[[], T | None]) -> T:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (found := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"it never came that {what}")
        time.sleep(0.05)
    return found


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def grpcurl(*args: str) -> str:
    return subprocess.check_output(["grpcurl", "-plaintext", "-max-time", "600", *args], text=True)


class Cluster:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.addresses: dict[str, str] = {}
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.environment = {name: value for name, value in os.environ.items() if not re.match("GAUNTLET_|OTEL_", name)}
        self.environment |= {
            "GAUNTLET_DATA": str(folder),
            "GAUNTLET_DEVICE": "cpu",
            "GAUNTLET_QUIET_WAIT": "0",
            "GAUNTLET_SAFETY_MODEL": "none",
            "GAUNTLET_REPLICA_PROGRAM": str(BINARIES / "gauntlet-inference"),
        }

    def log(self, name: str) -> Path:
        return self.folder / f"{name}.log"

    def run(self, name: str, command: Sequence[str | Path], **environment: str) -> None:
        environment = {**self.environment, **environment}
        with self.log(name).open("a") as log:
            self.processes[name] = subprocess.Popen(command, stdout=log, stderr=log, env=environment)

    def start(self, *services: str) -> None:
        """A service that has run before takes the same port."""
        for name in services:
            self.run(name, [BINARIES / f"gauntlet-{name}", "--listen", self.addresses.get(name, "127.0.0.1:0")])
            self.addresses[name] = self.environment[f"GAUNTLET_{name.upper()}"] = self.await_service(name)

    def await_service(self, name: str) -> str:
        def address() -> str | None:
            said = self.log(name).read_text()
            if self.processes[name].poll() is not None:
                raise RuntimeError(said)
            found = re.search(r"127\.0\.0\.1:\d+", said)
            check = ["grpcurl", "-plaintext", found[0] if found else "", "grpc.health.v1.Health/Check"]
            return found[0] if found and b'"SERVING"' in subprocess.run(check, capture_output=True).stdout else None

        return eventually(f"{name} served", address)

    def stop(self, *names: str) -> None:
        for name in names:
            process = self.processes.pop(name)
            process.terminate()
            process.wait()

    def call(self, method: str, **request: object) -> Any:  # noqa: ANN401
        """The gateway's last message."""
        said = grpcurl("-d", json.dumps(request), self.addresses["gateway"], f"gauntlet.v1.{method}")
        return json.loads(said[said.rfind("\n{") + 1 :])
