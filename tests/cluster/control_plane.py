"""A real etcd, API server and controller manager on loopback. There is no scheduler and no kubelet: see node.py."""

import http.client
import json
import secrets
import ssl
import subprocess
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from servers import eventually, free_port, program

NAMESPACE = "gauntlet"
GROUPS = {"deployments": "apis/apps/v1", "statefulsets": "apis/apps/v1", "jobs": "apis/batch/v1"}
CONTROLLERS = "deployment,replicaset,statefulset,serviceaccount,garbagecollector,job,resourcequota"

type Json = dict[str, Any]


class Refusal(Exception):
    def __init__(self, status: Json) -> None:
        super().__init__(status["message"])
        self.code = status["code"]


def certify(folder: Path, names: str) -> None:
    """Writes ca.crt, and tls.crt and tls.key for the subject's alternative `names`."""
    folder.mkdir()
    new = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc", "-days", "2"]
    authority = ["-subj", "/CN=authority", "-keyout", "ca.key", "-out", "ca.crt", "-addext", "keyUsage=keyCertSign"]
    leaf = ["-subj", "/CN=server", "-keyout", "tls.key", "-out", "tls.crt", "-CA", "ca.crt", "-CAkey", "ca.key"]
    leaf += ["-addext", f"subjectAltName={names}", "-addext", "basicConstraints=CA:false"]
    for arguments in [authority, leaf]:
        subprocess.run([*new, *arguments], cwd=folder, check=True, capture_output=True)


class ControlPlane:
    def __init__(self, folder: Path) -> None:
        self.folder, self.port, self.token = folder, free_port(), secrets.token_hex()
        self.processes: list[subprocess.Popen[bytes]] = []
        certify(folder, "IP:127.0.0.1")
        self.tls = ssl.create_default_context(cafile=folder / "ca.crt")
        (folder / "tokens.csv").write_text(f"{self.token},admin,1,system:masters\n")
        self.admin = self.write_config(folder / "admin.json", self.token)

    def write_config(self, path: Path, token: str) -> Path:
        server = {"server": f"https://127.0.0.1:{self.port}", "certificate-authority": str(self.folder / "ca.crt")}
        context = {"cluster": "test", "user": "test", "namespace": NAMESPACE}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": context}],
            "current-context": "test",
        }
        path.write_text(json.dumps(config))
        return path

    def run(self, name: str, flags: dict[str, object]) -> None:
        command = [program(name), *(f"--{flag}={value}" for flag, value in flags.items())]
        with (self.folder / f"{name}.log").open("w") as log:
            self.processes.append(subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log))

    def start(self) -> None:
        clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        etcd: dict[str, object] = {"listen-client-urls": clients, "advertise-client-urls": clients}
        etcd |= {"listen-peer-urls": peers, "initial-advertise-peer-urls": peers, "initial-cluster": f"default={peers}"}
        self.run("etcd", etcd | {"data-dir": "etcd", "unsafe-no-fsync": "true"})
        server: dict[str, object] = {"bind-address": "127.0.0.1", "advertise-address": "127.0.0.1"}
        server |= {"secure-port": self.port, "tls-cert-file": "tls.crt", "tls-private-key-file": "tls.key"}
        server |= {"etcd-servers": clients, "token-auth-file": "tokens.csv", "authorization-mode": "RBAC"}
        server |= {"service-account-key-file": "tls.crt", "service-account-signing-key-file": "tls.key"}
        server |= {"service-account-issuer": "https://localhost", "service-cluster-ip-range": "10.96.0.0/24"}
        self.run("kube-apiserver", server | {"endpoint-reconciler-type": "none"})
        eventually("the API server was ready", self.is_ready)
        manager = {"kubeconfig": self.admin, "secure-port": 0, "leader-elect": "false", "controllers": CONTROLLERS}
        self.run("kube-controller-manager", manager)

    def is_ready(self) -> bool:
        if any(process.poll() is not None for process in self.processes):
            raise RuntimeError(f"the control plane has ended: its logs are in {self.folder}")
        try:
            return bool(self.kubectl("get", "--raw=/readyz"))
        except RuntimeError:
            return False

    def kubectl(self, *args: str | Path) -> str:
        command = [program("kubectl"), f"--kubeconfig={self.admin}", f"--cache-dir={self.folder}/cache", *args]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        if done.returncode != 0:
            raise RuntimeError(done.stderr or done.stdout)
        return done.stdout

    def request(self, method: str, path: str, body: Json | None = None, token: str | None = None) -> Json:
        """`path` is within the namespace, such as `pods/NAME`."""
        group = GROUPS.get(path.split("/")[0].split("?")[0], "api/v1")
        kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"authorization": f"Bearer {token or self.token}", "content-type": kind}
        content = None if body is None else json.dumps(body)
        with closing(http.client.HTTPSConnection("127.0.0.1", self.port, context=self.tls, timeout=60)) as connection:
            connection.request(method, f"/{group}/namespaces/{NAMESPACE}/{path}", content, headers)
            response = connection.getresponse()
            answer: Json = json.load(response)
        if response.status >= 400:
            raise Refusal(answer)
        return answer

    def find(self, path: str) -> Json | None:
        try:
            return self.request("GET", path)
        except Refusal as refusal:
            if refusal.code != 404:
                raise
            return None

    def token_of(self, account: str) -> str:
        return str(self.request("POST", f"serviceaccounts/{account}/token", {"spec": {}})["status"]["token"])


@contextmanager
def running(folder: Path) -> Iterator[ControlPlane]:
    plane = ControlPlane(folder)
    try:
        plane.start()
        yield plane
    finally:
        for process in plane.processes:
            process.kill()
            process.wait()
