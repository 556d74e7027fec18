"""The platform as infra/kubernetes installs it, and what a test asks of it."""

import http.client
import json
import os
import secrets
import socket
import ssl
import subprocess
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from cluster import ROOT, TINY
from control_plane import ControlPlane, Json, certify
from node import COMPONENT, Node
from servers import eventually

MANIFESTS = ROOT / "infra/kubernetes"
TLS_NAME = "gauntlet.internal"
IN_THE_SECRET = ["GAUNTLET_DATABASE_URL", "GAUNTLET_REDIS_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]
SETTINGS = {
    "GAUNTLET_ALLOWED_HOSTS": TLS_NAME,
    "GAUNTLET_MODEL_FOLDERS": str(TINY.parent),
    "GAUNTLET_JUDGE": str(TINY / "bert-reward"),
    "GAUNTLET_BATTLES": "0",
    "GAUNTLET_SAFETY_MODEL": "none",
    "GAUNTLET_QUIET_WAIT": "0",
    "GAUNTLET_TEARDOWN_GRACE": "2",
    "GAUNTLET_THREADS": "1",
    "GAUNTLET_QUEUE_TARGET": "1",
    "GAUNTLET_SCALE_DOWN_AFTER": "6",
    "GAUNTLET_SCHEDULING_PATIENCE": "1",
    "HF_HUB_OFFLINE": "1",
}


class Installation:
    def __init__(self, plane: ControlPlane, node: Node, folder: Path, settings: dict[str, str]) -> None:
        self.plane, self.node, self.folder, self.settings = plane, node, folder, SETTINGS | settings
        self.secret = {name: self.settings.pop(name) for name in IN_THE_SECRET}
        self.secret |= {"GAUNTLET_SERVICE_TOKEN": secrets.token_hex(), "GAUNTLET_ADMIN_KEY": secrets.token_hex()}
        certify(folder, f"DNS:{TLS_NAME}")

    def install(self, *components: str) -> None:
        self.plane.kubectl("apply", "-f", MANIFESTS / "base/namespace.yaml")
        self.put_secret("gauntlet", self.secret)
        self.put_secret("gauntlet-tls", {it: (self.folder / it).read_text() for it in ["tls.crt", "tls.key", "ca.crt"]})
        self.apply(*components)

    def put_secret(self, name: str, data: dict[str, str]) -> None:
        self.plane.request("POST", "secrets", {"metadata": {"name": name}, "stringData": data})

    def apply(self, *components: str) -> None:
        """Returns when every service has rolled."""
        base, literals = Path(os.path.relpath(MANIFESTS, self.folder)), [f"{k}={v}" for k, v in self.settings.items()]
        overlay = {
            "namespace": "gauntlet",
            "resources": [str(base / "base")],
            "components": [str(base / name) for name in components],
            "configMapGenerator": [{"name": "settings", "behavior": "merge", "literals": literals}],
        }
        (self.folder / "kustomization.yaml").write_text(json.dumps(overlay))
        self.plane.kubectl("apply", "-k", self.folder)
        services = [address.split(":")[0] for address in self.node.services]
        for name in services:
            self.plane.kubectl("rollout", "status", f"deployment/{name}")
        eventually("the old pods ended", lambda: all(len(self.pods(name)) == 2 for name in services))

    def pods(self, component: str) -> list[Json]:
        return list(self.plane.request("GET", f"pods?labelSelector={COMPONENT}%3D{component}")["items"])

    def objects(self, kind: str, deployment: str) -> list[Json]:
        found = self.plane.request("GET", kind)["items"]
        return [it for it in found if deployment_of(it) == deployment]

    def gateways(self) -> list[str]:
        return sorted(f"{pod['status']['podIP']}:7070" for pod in self.pods("gateway"))

    def call(self, method: str, at: str | None = None, /, **request: object) -> Json:
        """The last message of a gateway, or of the replica `at`."""
        at = at or self.gateways()[0]
        key = self.secret["GAUNTLET_ADMIN_KEY" if at.endswith(":7070") else "GAUNTLET_SERVICE_TOKEN"]
        flags = ["-cacert", str(self.folder / "ca.crt"), "-servername", TLS_NAME, "-H", f"authorization: Bearer {key}"]
        command = ["grpcurl", *flags, "-max-time", "120", "-emit-defaults", "-d", json.dumps(request)]
        done = subprocess.run([*command, at, f"gauntlet.v1.{method}"], capture_output=True, text=True)
        if done.returncode != 0:
            raise RuntimeError(done.stderr)
        return dict(json.loads(done.stdout[done.stdout.rfind("\n{") + 1 :]))

    @contextmanager
    def posting(self, gateway: str, route: str, **body: object) -> Iterator[http.client.HTTPResponse]:
        host, port = gateway.split(":")
        tls = ssl.create_default_context(cafile=self.folder / "ca.crt")
        with closing(http.client.HTTPConnection(gateway)) as connection:
            connection.sock = tls.wrap_socket(socket.create_connection((host, port), 120), server_hostname=TLS_NAME)
            headers = {"authorization": f"Bearer {self.secret['GAUNTLET_ADMIN_KEY']}"}
            connection.request("POST", route, json.dumps(body), headers)
            yield connection.getresponse()

    def post(self, gateway: str, route: str, **body: object) -> Json:
        with self.posting(gateway, route, **body) as response:
            answer: Json = json.load(response)
        if "error" in answer:
            raise RuntimeError(answer)
        return answer


def deployment_of(found: Json) -> str:
    return str(found["metadata"].get("annotations", {}).get("gauntlet/deployment", ""))
