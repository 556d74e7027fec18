"""A campaign on the stand-in engine, with a real repository, sandbox and registry."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from cluster import ROOT, TINY, WITH_ENGINE_TRACK, Cluster, free_address
from servers import eventually

SERVER = "engine/server.py"
GENERATOR = "engine/steps.py"
FASTER = ("due += WORK_SECONDS + NEEDLESS_SECONDS", "due += WORK_SECONDS")
CAMPAIGN = """
name = "letters"
model = "{model}"
allowed_paths = ["engine", "tests"]
round_entries = 32
duel_seconds = 8

[engine]
repository = "repository"
toolchains = ["$PYTHON_PREFIX"]
build = "python3 engine/steps.py > engine/steps.json && python3 -m compileall -q engine"
outputs = ["engine"]
start = ["python3", "engine/server.py", "{{port}}"]
runs_on_toolchains = true
caps = {{ build_seconds = 10, memory_mib = 256, processes = 64, log_mib = 1, disk_mib = 16 }}

[workload]
prompts = 4
concurrency = 4
input_tokens = 32
output_tokens = 32

[thresholds]
p99_gap_ms = {p99_gap_ms}
"""


class Arena:
    def __init__(self, cluster: Cluster, is_timed: bool = True) -> None:
        """Unless it `is_timed`, a busy machine breaks no ceiling."""
        self.cluster, self.repository = cluster, cluster.folder / "repository"
        self.file = cluster.folder / "campaign.toml"
        self.file.write_text(CAMPAIGN.format(model=TINY / "llama-3", p99_gap_ms=250 if is_timed else 5000))
        shutil.copytree(ROOT / "tests/data/stand-in", self.repository)
        self.git("init", "--quiet")
        self.commit()
        cluster.environment["PYTHON_PREFIX"] = sys.prefix
        cluster.environment["GAUNTLET_MODEL_FOLDERS"] += f",{sys.prefix}"

    def start_registry(self) -> None:
        address, config = free_address(), self.cluster.folder / "registry.json"
        folder = str(self.cluster.folder / "registry")
        storage = {"filesystem": {"rootdirectory": folder}, "delete": {"enabled": True}}
        config.write_text(json.dumps({"version": "0.1", "storage": storage, "http": {"addr": address}}))
        self.cluster.run("registry", ["docker-registry", "serve", config])
        eventually("the registry listened", lambda: "listening" in self.cluster.log("registry").read_text())
        self.cluster.environment["GAUNTLET_REGISTRY"] = f"http://{address}/engines"

    def open(self) -> Any:  # noqa: ANN401
        self.cluster.start(*WITH_ENGINE_TRACK)
        return self.cluster.gauntlet("campaign", "create", self.file)

    def git(self, *args: str) -> bytes:
        return subprocess.check_output(["git", "-C", self.repository, *args])

    def commit(self) -> None:
        """Makes the repository's files the baseline."""
        self.git("add", "--all")
        self.git("-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "--quiet", "--message=baseline")

    def patch(self, name: str, *edits: tuple[str, str], file: str = SERVER) -> Path:
        """Of these edits and whatever else has changed in the repository, which is then as it was."""
        for old, new in edits:
            text = (self.repository / file).read_text()
            if old not in text:
                raise ValueError(old)
            (self.repository / file).write_text(text.replace(old, new))
        self.git("add", "--all")
        (patch := self.cluster.folder / f"{name}.patch").write_bytes(self.git("diff", "--cached", "--binary"))
        self.git("reset", "--quiet", "--hard")
        return patch

    def entry(self, entry_id: str) -> Any:  # noqa: ANN401
        return self.cluster.gauntlet("campaign", "show", entry_id)

    def submit(self, patch: Path, **environment: str) -> Any:  # noqa: ANN401
        """The entry once it is queued or rejected."""
        made = self.cluster.gauntlet("campaign", "submit", "letters", patch, "--commit-only", **environment)["id"]
        try:
            self.cluster.gauntlet("campaign", "submit", "letters", patch, **environment)
        except RuntimeError as error:
            if "rejected" not in str(error):
                raise
        return eventually("it was built", lambda: (entry := self.entry(made))["status"] != "pending" and entry)
