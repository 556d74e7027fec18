"""Starts the debug binary, for tests that use other projects' Python packages."""

import json
import os
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import openai

ROOT = Path(__file__).parents[2]
GAUNTLET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "debug/gauntlet"


@contextmanager
def serving(*args: str | Path, environment: Mapping[str, str] | None = None) -> Iterator[openai.OpenAI]:
    command = [GAUNTLET, *args, "--json", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment) as process:
        try:
            assert process.stdout
            address = json.loads(process.stdout.readline())["address"]
            direct = openai.DefaultHttpxClient(trust_env=False)
            yield openai.OpenAI(base_url=f"http://{address}/v1", api_key="unused", max_retries=0, http_client=direct)
        finally:
            process.terminate()
