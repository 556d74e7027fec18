"""vLLM loads the export of each profile, and agrees with us.

cargo build && infra/scripts/with-servers pytest -s tests/clients/test_vllm.py
"""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
from artifacts import our_logprobs, tokens, write_wide
from local_platform import running
from vllm_environment import PROGRAMS, SETTINGS

# Each has the family, the submission's flags, whether the head is tied, and whether vLLM's own kernels multiply.
CASES = {
    "none": ("llama-3", "--profile none", True, False),
    "int8": ("llama-3", "--profile int8", True, False),
    "fp8": ("llama-3", "--profile fp8", False, False),
    "int4 with int8": ("llama-3", "--profile int4 --layer-bits 6", False, False),
    "int4 on its own kernel": ("llama-3", "--profile int4", True, True),
}


def can_run(own_kernels):
    return not own_kernels or torch.backends.cpu.get_cpu_capability() == "AVX512"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """vLLM takes long to start, so it loads all the cases in one go."""
    work, cases = tmp_path_factory.mktemp("vllm"), {}
    with running(work / "data") as platform:
        for name, (family, flags, tied, own_kernels) in CASES.items():
            if can_run(own_kernels):
                source, export = work / name / "source", work / name / "export"
                write_wide(source, family, tie_word_embeddings=tied)
                platform.export(source, export, *flags.split())
                cases[name] = {"folder": str(export), "ids": tokens(source).tolist(), "own_kernels": own_kernels}
    (work / "cases.json").write_text(json.dumps(list(cases.values())))
    command = [PROGRAMS / "python", Path(__file__).with_name("in_vllm.py"), work / "cases.json", work / "results.json"]
    environment = os.environ | SETTINGS | {"HF_HUB_OFFLINE": "1", "VLLM_CPU_KVCACHE_SPACE": "1"}
    subprocess.run(command, env=environment, check=True)
    outcomes = json.loads((work / "results.json").read_text())
    return {name: case | outcome for (name, case), outcome in zip(cases.items(), outcomes, strict=True)}


@pytest.mark.parametrize("name", CASES)
def test_vllm_agrees_on_an_export(results, name):
    if not can_run(own_kernels := CASES[name][3]):
        pytest.skip("vLLM's int4 kernel has been tried only with AVX-512")
    result = results[name]
    assert "error" not in result, result["error"]
    artifact, ids, theirs = Path(result["folder"]), torch.tensor(result["ids"]), torch.tensor(result["logprobs"])
    apart, from_source = (
        float((our_logprobs(folder, ids) - theirs).abs().mean()) for folder in [artifact, artifact.with_name("source")]
    )
    print(f"{name}: vLLM is {apart:.4f} from us on the export, and {from_source:.4f} from us on the source")
    assert apart < (0.03 if own_kernels else 0.002)
    assert apart < from_source / 2 or "--profile none" in CASES[name][1]
