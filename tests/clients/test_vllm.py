"""vLLM loads our artifacts, and agrees with us.

cargo build && infra/scripts/with-servers pytest -s tests/clients/test_vllm.py
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from artifacts import our_logprobs, quantize, tokens, write_wide

PYTHON = Path(sys.prefix) / "vllm/bin/python"
# With these, vLLM runs in one process, and talks to no other host.
SETTINGS = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_TARGET_DEVICE": "cpu",
}
# Each has the quantizer's flags, whether the head is tied, and whether vLLM's own kernels multiply.
CASES = {
    "int8": ("--profile int8", True, False),
    "fp8": ("--profile fp8", False, False),
    "int4 with int8": ("--profile int4 --layer-bits 6", False, False),
    "int4 on its own kernel": ("--profile int4", True, True),
}


def can_run(own_kernels):
    return not own_kernels or torch.backends.cpu.get_cpu_capability() == "AVX512"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """vLLM takes long to start, so it loads all the cases in one go."""
    work, cases = tmp_path_factory.mktemp("vllm"), {}
    for name, (flags, tied, own_kernels) in CASES.items():
        if can_run(own_kernels):
            source, artifact = work / name / "source", work / name / "artifact"
            write_wide(source, "llama-3", tie_word_embeddings=tied)
            quantize(source, artifact, *flags.split())
            cases[name] = {"folder": str(artifact), "ids": tokens(source).tolist(), "own_kernels": own_kernels}
    (work / "cases.json").write_text(json.dumps(list(cases.values())))
    command = [PYTHON, Path(__file__).with_name("in_vllm.py"), work / "cases.json", work / "results.json"]
    subprocess.run(command, env=os.environ | SETTINGS, check=True)
    outcomes = json.loads((work / "results.json").read_text())
    return {name: case | outcome for (name, case), outcome in zip(cases.items(), outcomes, strict=True)}


@pytest.mark.parametrize("name", CASES)
def test_vllm_agrees_on_an_artifact(results, name):
    if not can_run(own_kernels := CASES[name][2]):
        pytest.skip("vLLM's int4 kernel has been tried only with AVX-512")
    result = results[name]
    assert "error" not in result, result["error"]
    artifact, ids, theirs = Path(result["folder"]), torch.tensor(result["ids"]), torch.tensor(result["logprobs"])
    apart, from_source = (
        float((our_logprobs(folder, ids) - theirs).abs().mean()) for folder in [artifact, artifact.with_name("source")]
    )
    print(f"{name}: vLLM is {apart:.4f} from us on the artifact, and {from_source:.4f} from us on the source")
    assert apart < min(0.03 if own_kernels else 0.002, from_source / 2)
