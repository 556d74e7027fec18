"""`gauntlet up` from the debug build, for tests that take submissions on to other projects' code."""

import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import openai
from replica import GAUNTLET, ROOT, serving

REWARD = ROOT / "tests/data/tiny/bert-reward"
# The budget ends the latency profile at its first level.
QUICK = ["--max-input-tokens", "200", "--max-output-tokens", "8", "--best-of", "2", "--latency-budget", "0.001"]


def gauntlet(*args: str | Path) -> Any:  # noqa: ANN401
    """The command's JSON. If it fails, a RuntimeError has what it said."""
    done = subprocess.run([GAUNTLET, "--json", *args], capture_output=True, text=True, timeout=900)
    if done.returncode != 0:
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout)


@dataclass
class Platform:
    client: openai.OpenAI
    address: str

    def gauntlet(self, *args: str | Path) -> Any:  # noqa: ANN401
        return gauntlet(*args, "--server", self.address)

    def submit(self, model: str | Path, *flags: str | Path) -> str:
        return str(self.gauntlet("submit", model, "--reward-model", REWARD, *QUICK, *flags)["id"])

    def export(self, model: Path, out: Path, *flags: str | Path) -> str:
        """Takes a model through the pipeline, exports it, and returns its id."""
        made = str(self.gauntlet("watch", self.submit(model, *flags))["id"])
        self.gauntlet("export", made, "--out", out)
        return made


@contextmanager
def running(data: Path, *flags: str | Path, **environment: str) -> Iterator[Platform]:
    usual = {"GAUNTLET_QUIET_WAIT": "0", "GAUNTLET_SAFETY_MODEL": "none", "GAUNTLET_BATTLES": "0"}
    with serving(
        "up", "--data", data, "--judge", REWARD, *flags, environment=os.environ | usual | environment
    ) as client:
        yield Platform(client, f"{client.base_url.host}:{client.base_url.port}")
