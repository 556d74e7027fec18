"""A pod's container as a local process: its image, variables, volumes and probes, read as a kubelet reads them."""

import base64
import http.client
import os
import re
import signal
import ssl
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from cluster import BINARIES
from control_plane import ControlPlane, Json

# What infra/nix/oci-image sets.
IMAGE_ENVIRONMENT = {"HOME": "/data", "GAUNTLET_DATA": "/data", "GAUNTLET_LOG_FORMAT": "json"}
# This machine's git, bubblewrap and skopeo stand in for those of the engine track's images.
IMAGE_ENVIRONMENT["PATH"] = os.environ["PATH"]


class Container:
    def __init__(self, plane: ControlPlane, pod: Json, address: str, folder: Path, index: int = 0) -> None:
        self.plane, self.pod, self.address, self.folder = plane, pod, address, folder
        self.spec = pod["spec"]["containers"][index]
        self.log = folder / "log"

    def program(self) -> Path | None:
        """Nothing for an image that infra/nix does not build."""
        path = BINARIES / self.spec["image"].removesuffix("-cuda")
        return path if path.is_file() else None

    def start(self, services: dict[str, str]) -> subprocess.Popen[bytes]:
        """`services` stands in for DNS. With no network of its own, the pod's every address is its loopback one."""
        self.write_volumes()
        given = IMAGE_ENVIRONMENT | self.variables()
        environment = {name: self.localize(services.get(value, value)) for name, value in given.items()}
        if self.has_token():
            token = self.plane.token_of(self.pod["spec"]["serviceAccountName"])
            environment["KUBECONFIG"] = str(self.plane.write_config(self.folder / "kubeconfig", token))
        arguments = [self.localize(expand(argument, given)) for argument in self.spec.get("args", [])]
        with self.log.open("a") as log:
            return subprocess.Popen([str(self.program()), *arguments], env=environment, stdout=log, stderr=log)

    @contextmanager
    def with_sidecars(self) -> Iterator[None]:
        """Runs the commands of the pod's other containers meanwhile, with this machine's programs as their image."""
        with ExitStack() as running, self.log.open("a") as log:
            for index in range(1, len(self.pod["spec"]["containers"])):
                other = Container(self.plane, self.pod, self.address, self.folder, index)
                environment, folder = other.variables() | {"PATH": os.defpath}, other.localize(other.spec["workingDir"])
                command = other.spec["command"]
                process = subprocess.Popen(
                    command, env=environment, cwd=folder, stdout=log, stderr=log, process_group=0
                )
                running.enter_context(process)
                running.callback(os.killpg, process.pid, signal.SIGKILL)
            yield

    def has_token(self) -> bool:
        return any(mount["mountPath"].endswith("/serviceaccount") for mount in self.spec["volumeMounts"])

    def localize(self, text: str) -> str:
        for mount in self.spec["volumeMounts"]:
            if mount["name"] != "tmp":
                text = re.sub(rf"(^|=){mount['mountPath']}(?=/|$)", rf"\g<1>{self.folder / mount['name']}", text)
        return text.replace("0.0.0.0:", f"{self.address}:")

    def secret(self, name: str) -> dict[str, str]:
        data = (self.plane.find(f"secrets/{name}") or {}).get("data", {})
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def field(self, path: str) -> str:
        if path == "status.podIP":
            return self.address
        if path == "metadata.name":
            return str(self.pod["metadata"]["name"])
        return str(self.pod["metadata"]["annotations"][path.removeprefix("metadata.annotations['")[:-2]])

    def variables(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for source in self.spec.get("envFrom", []):
            found |= self.plane.request("GET", f"configmaps/{source['configMapRef']['name']}")["data"]
        for variable in self.spec["env"]:
            match variable.get("valueFrom"):
                case {"fieldRef": field}:
                    found[variable["name"]] = self.field(field["fieldPath"])
                case {"secretKeyRef": key}:
                    if key["key"] in (secret := self.secret(key["name"])) or not key.get("optional"):
                        found[variable["name"]] = secret[key["key"]]
                case _:
                    found[variable["name"]] = expand(variable.get("value", ""), found)
        return found

    def files(self, source: Json) -> dict[str, str]:
        match source:
            case {"projected": {"sources": sources}}:
                return {path: text for one in sources for path, text in self.files(one).items()}
            case {"downwardAPI": {"items": items}}:
                return {item["path"]: self.field(item["fieldRef"]["fieldPath"]) for item in items}
            case {"secret": {"secretName": name}}:
                return self.secret(name)
            case {"secret": {"name": name, "items": items, "optional": True}}:
                return {item["path"]: text for item in items if (text := self.secret(name).get(item["key"]))}
            case {"emptyDir": _}:
                return {}
        raise NotImplementedError(source)

    def write_volumes(self) -> None:
        for volume in self.pod["spec"]["volumes"]:
            if not volume["name"].startswith("kube-api-access-"):
                (self.folder / volume["name"]).mkdir(parents=True, exist_ok=True)
                for path, text in self.files(volume).items():
                    (self.folder / volume["name"] / path).write_text(text)

    def passes(self, probe: str) -> bool:
        get = self.spec[probe]["httpGet"]
        [port] = [port["containerPort"] for port in self.spec["ports"] if port["name"] == get["port"]]
        # A kubelet does not check a pod's certificate.
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        secure = http.client.HTTPSConnection(self.address, port, timeout=5, context=tls)
        plain = http.client.HTTPConnection(self.address, port, timeout=5)
        try:
            with closing(secure if get["scheme"] == "HTTPS" else plain) as connection:
                connection.request("GET", get["path"])
                return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False


def expand(text: str, variables: dict[str, str]) -> str:
    return re.sub(r"\$\$|\$\((\w+)\)", lambda it: variables.get(it[1], it[0]) if it[1] else "$", text)
