"""PostgreSQL, Redis and MinIO on loopback. As a program, it runs a command with them, and then deletes them."""

import os
import pwd
import random
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

SERVERS = ["postgres", "redis", "minio"]
PATIENCE_SECONDS = 120
# It takes no proxy. Making one reads every root certificate, which costs more than a request does.
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# Below the ports of outgoing connections, so that none takes one while its server restarts. Each is given out once,
# because a port looks free until its server has started. For the same reason, each of pytest's workers has its own.
WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
PORTS = range(10_000 + WORKER, 32_000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")))
UNUSED_PORTS = iter(random.sample(PORTS, len(PORTS)))


def eventually[T](what: str, probe: Callable[[], T | None], seconds: float = PATIENCE_SECONDS) -> T:
    start = time.monotonic()
    while not (found := probe()):
        if (waited := time.monotonic() - start) > seconds:
            raise TimeoutError(f"it never came that {what}")
        # Most probes start a process, so a long wait asks less often.
        time.sleep(min(0.05 + waited / 10, 1))
    return found


def free_port() -> int:
    for port in UNUSED_PORTS:
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return port
    raise OSError("no port is free")


def unprivileged() -> list[str]:
    """PostgreSQL refuses to be root. In a user namespace it is not, and can still read root's own folders."""
    nobody = pwd.getpwnam("nobody").pw_uid
    return ["unshare", f"--map-user={nobody}"] if os.geteuid() == 0 else []


def program(name: str) -> str:
    if not (found := shutil.which(name)):
        raise FileNotFoundError(f"{name} is not on the PATH: use infra/scripts/with-servers")
    return os.path.realpath(found)


class Servers:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.ports = {name: free_port() for name in SERVERS}
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.postgres = f"postgres://gauntlet@127.0.0.1:{self.ports['postgres']}"
        self.redis = f"redis://127.0.0.1:{self.ports['redis']}"
        self.s3 = f"http://127.0.0.1:{self.ports['minio']}"
        self.s3_secret = secrets.token_hex()
        # MinIO takes a folder for a bucket.
        self.bucket = folder / "minio" / "gauntlet"
        self.bucket.mkdir(parents=True)
        initdb = [
            program("initdb"),
            "--auth=trust",
            "--no-sync",
            "--username=gauntlet",
            "--encoding=UTF8",
            "--no-locale",
        ]
        subprocess.run([*unprivileged(), *initdb, folder / "postgres"], check=True, stdout=subprocess.DEVNULL)

    def command(self, name: str) -> list[str]:
        port, data = str(self.ports[name]), str(self.folder / name)
        match name:
            case "postgres":
                return [
                    *unprivileged(),
                    program("postgres"),
                    "-D",
                    data,
                    "-h",
                    "127.0.0.1",
                    "-p",
                    port,
                    "-k",
                    "",
                    "-N",
                    "300",
                ]
            case "redis":
                return [program("redis-server"), "--bind", "127.0.0.1", "--port", port, "--save", ""]
            case _:
                return [program("minio"), "server", "--address", f"127.0.0.1:{port}", data]

    def is_ready(self, name: str) -> bool:
        if self.processes[name].poll() is not None:
            raise RuntimeError((self.folder / f"{name}.log").read_text())
        if name == "postgres":
            return subprocess.run([program("pg_isready"), "--quiet", "-d", f"{self.postgres}/postgres"]).returncode == 0
        try:
            if name == "redis":
                socket.create_connection(("127.0.0.1", self.ports[name])).close()
            else:
                DIRECT.open(f"{self.s3}/minio/health/cluster").close()
        except OSError:
            return False
        return True

    def start(self, *names: str) -> None:
        environment = {**os.environ, "MINIO_ROOT_USER": "gauntlet", "MINIO_ROOT_PASSWORD": self.s3_secret}
        environment |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
        for name in names:
            with (self.folder / f"{name}.log").open("a") as log:
                self.processes[name] = subprocess.Popen(self.command(name), stdout=log, stderr=log, env=environment)
        for name in names:
            eventually(f"{name} was ready", lambda name=name: self.is_ready(name))  # type: ignore[misc]

    def crash(self, *names: str) -> None:
        """At SIGQUIT, PostgreSQL also ends its workers, and has to recover from its log."""
        for name in names:
            process = self.processes.pop(name)
            process.send_signal(signal.SIGQUIT if name == "postgres" else signal.SIGKILL)
            process.wait()

    def reset(self) -> None:
        """Restarts the servers that a test left crashed, and empties Redis, which has no prefix for each test."""
        self.start(*(name for name in SERVERS if name not in self.processes))
        subprocess.run([program("redis-cli"), "-u", self.redis, "FLUSHALL"], check=True, stdout=subprocess.DEVNULL)

    def new_database(self) -> str:
        name = f"test_{secrets.token_hex(6)}"
        subprocess.run(
            [program("psql"), "-qX", f"{self.postgres}/postgres", "-c", f"CREATE DATABASE {name}"], check=True
        )
        return f"{self.postgres}/{name}"

    def settings(self) -> dict[str, str]:
        """For a new platform. The keys are explicit, so that no client looks for a cloud's metadata server."""
        return {
            "GAUNTLET_DATABASE_URL": self.new_database(),
            "GAUNTLET_REDIS_URL": self.redis,
            "GAUNTLET_ARTIFACTS": f"s3://gauntlet/{secrets.token_hex(6)}",
            "AWS_ENDPOINT": self.s3,
            "AWS_ALLOW_HTTP": "true",
            "AWS_ACCESS_KEY_ID": "gauntlet",
            "AWS_SECRET_ACCESS_KEY": self.s3_secret,
        }


@contextmanager
def running() -> Iterator[Servers]:
    with tempfile.TemporaryDirectory() as folder:
        servers = Servers(Path(folder))
        try:
            servers.start(*SERVERS)
            yield servers
        finally:
            servers.crash(*servers.processes)


def main(command: list[str]) -> int:
    with running() as servers:
        found = {"POSTGRES": servers.postgres, "REDIS": servers.redis, "S3": servers.s3, "S3_SECRET": servers.s3_secret}
        return subprocess.call(command, env=os.environ | {f"GAUNTLET_TEST_{name}": at for name, at in found.items()})


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
