"""Plays the scheduler and the kubelet of one node: it runs each pod on a loopback address, and reports its status.

It enforces no limit, no security context and no network policy. Once a pod is ready, it is not probed again.
"""

import secrets
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from container import Container
from control_plane import ControlPlane, Json, Refusal

POLL_SECONDS = 0.2
COMPONENT = "app.kubernetes.io/component"
# Two copies, and as many again while they roll.
ADDRESSES_FOR_A_SERVICE = 4


class Node:
    def __init__(self, plane: ControlPlane, folder: Path, services: list[str]) -> None:
        self.plane, self.folder = plane, folder
        # Such as "Insufficient memory", for a pod that it has no room for.
        self.refusal: Callable[[Json], str | None] = lambda _: None
        # The name under which a pod is bound, so that one node can play several.
        self.name_for: Callable[[Json], str] = lambda _: "node"
        self.runs_out_of_memory: Callable[[Json], bool] = lambda _: False
        # Every pod that there has been, as it was last seen, by its name.
        self.pods: dict[str, Json] = {}
        self.present: set[str] = set()
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.is_closing = threading.Event()
        network = f"127.{1 + secrets.randbelow(250)}"
        self.free = {"": [f"{network}.0.{host}" for host in range(1, 250)]}
        for number, name in enumerate(services, 1):
            self.free[name] = [f"{network}.{number}.{host + 1}" for host in range(ADDRESSES_FOR_A_SERVICE)]
        self.services = {f"{name}:7070": ",".join(f"{it}:7070" for it in self.free[name]) for name in services}

    def run(self) -> None:
        lives: list[Future[None]] = []
        with ThreadPoolExecutor(max_workers=256) as pool:
            try:
                while not self.is_closing.wait(POLL_SECONDS):
                    listed = {pod["metadata"]["name"]: pod for pod in self.plane.request("GET", "pods")["items"]}
                    new = listed.keys() - self.pods.keys()
                    self.pods, self.present = self.pods | listed, set(listed)
                    lives += [pool.submit(self.live, name) for name in new]
            finally:
                self.is_closing.set()
        for life in lives:
            life.result()

    def goes_on(self, name: str) -> bool:
        """Waits a moment, and says whether the pod is still wanted."""
        is_open = not self.is_closing.wait(POLL_SECONDS)
        return is_open and name in self.present and "deletionTimestamp" not in self.pods[name]["metadata"]

    def tell(self, method: str, path: str, body: Json) -> None:
        # The pod may have gone.
        with suppress(Refusal):
            self.plane.request(method, f"pods/{path}", body)

    def live(self, name: str) -> None:
        while refusal := self.refusal(self.pods[name]):
            why = {"reason": "Unschedulable", "message": f"0/1 nodes are available: 1 {refusal}."}
            conditions = [{"type": "PodScheduled", "status": "False", **why}]
            self.tell("PATCH", f"{name}/status", {"status": {"conditions": conditions}})
            if not self.goes_on(name):
                return
        target = {"name": self.name_for(self.pods[name])}
        self.tell("POST", f"{name}/binding", {"metadata": {"name": name}, "target": target})
        free = self.free.get(self.pods[name]["metadata"]["labels"][COMPONENT], self.free[""])
        container = Container(self.plane, self.pods[name], free.pop(0), self.folder / name)
        try:
            self.keep_running(name, container)
            while self.goes_on(name):
                pass
            self.end(name, container)
        finally:
            if process := self.processes.pop(name, None):
                process.kill()
                process.wait()
        free.append(container.address)
        self.tell("DELETE", name, {"gracePeriodSeconds": 0})

    def report(self, name: str, container: Container, phase: str, state: Json, **status: object) -> None:
        status = {"name": container.spec["name"], "image": container.spec["image"], "state": state, **status}
        conditions = [{"type": "Ready", "status": str(status.setdefault("ready", False))}]
        whole = {"phase": phase, "podIP": container.address, "conditions": conditions, "containerStatuses": [status]}
        self.tell("PATCH", f"{name}/status", {"status": whole})

    def keep_running(self, name: str, container: Container) -> None:
        if container.program() is None:
            waiting = {"reason": "ErrImagePull", "message": "manifest unknown"}
            return self.report(name, container, "Pending", {"waiting": waiting})
        restarts, last = 0, dict[str, Json]()
        while ending := self.run_once(name, container, restarts, last):
            last = {"terminated": ending}
            if container.pod["spec"]["restartPolicy"] == "Never":
                return self.report(name, container, "Failed" if ending["exitCode"] else "Succeeded", last)
            if restarts > 0:
                backing_off = {"waiting": {"reason": "CrashLoopBackOff"}}
                self.report(name, container, "Running", backing_off, restartCount=restarts, lastState=last)
                if not all(self.goes_on(name) for _ in range(10)):
                    return None
            restarts += 1
        return None

    def run_once(self, name: str, container: Container, restarts: int, last: Json) -> Json | None:
        """How it ended, or nothing once the pod is to end."""
        self.processes[name] = container.start(self.services)
        with container.with_sidecars():
            return self.watch(name, container, restarts, last)

    def watch(self, name: str, container: Container, restarts: int, last: Json) -> Json | None:
        process, is_ready = self.processes[name], False
        self.report(name, container, "Running", {"running": {}}, restartCount=restarts, lastState=last)
        while process.poll() is None:
            if self.runs_out_of_memory(self.pods[name]):
                process.kill()
                process.wait()
                return {"exitCode": 137, "reason": "OOMKilled"}
            if not is_ready and (is_ready := container.passes("startupProbe") and container.passes("readinessProbe")):
                self.report(
                    name, container, "Running", {"running": {}}, restartCount=restarts, lastState=last, ready=True
                )
            if not self.goes_on(name):
                return None
        if process.returncode == 0:
            return {"exitCode": 0, "reason": "Completed"}
        return {"exitCode": abs(process.returncode), "reason": "Error", "message": container.log.read_text()[-2048:]}

    def end(self, name: str, container: Container) -> None:
        if (process := self.processes.get(name)) is None or process.poll() is not None:
            return
        deadline = time.monotonic() + container.pod["spec"]["terminationGracePeriodSeconds"]
        self.is_closing.wait(
            container.spec["lifecycle"]["preStop"]["sleep"]["seconds"] if "lifecycle" in container.spec else 0
        )
        process.terminate()
        while process.poll() is None and time.monotonic() < deadline and not self.is_closing.wait(POLL_SECONDS):
            pass


@contextmanager
def playing(node: Node) -> Iterator[Node]:
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(node.run)
        try:
            yield node
        finally:
            node.is_closing.set()
            running.result()
