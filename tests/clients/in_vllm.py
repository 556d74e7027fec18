"""Loads checkpoints in vLLM, and writes the log-probabilities that each gives a text. It runs in vLLM's environment.

python in_vllm.py CASES.json RESULTS.json

Each case has a folder, token ids, and whether to use vLLM's own kernels. Its result has the log-probabilities, or the
error that vLLM raised.

vLLM's CPU build has no kernel for weight-only int8 or fp8, and that for int4 takes only 16-bit inputs. So a case may
run in float32 on a kernel from here, which multiplies by the weights that vLLM's config parser and loader put in place.
"""

import json
import sys
import traceback
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from compressed_tensors.compressors import unpack_from_int32
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
    compressed_tensors_w8a16_fp8,
    compressed_tensors_wNa16,
)

Json = dict[str, Any]


class DequantizingKernel:
    def __init__(self, config: object = None, **_: object) -> None:
        self.config: Any = config

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        if self.config:
            shape = torch.Size(reversed(self.config.partition_weight_shape))
            packed = layer.get_parameter("weight_packed").data
            codes = unpack_from_int32(packed, self.config.weight_type.size_bits, shape)
        else:
            codes = layer.get_parameter("weight").t()
        scales = layer.get_parameter("weight_scale").data
        self.weights = codes.float() * scales.repeat_interleave(codes.shape[1] // scales.shape[1], dim=1)

    def apply_weights(self, _: torch.nn.Module, inputs: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return torch.nn.functional.linear(inputs, self.weights, bias)


def score(folder: str, ids: list[int], own_kernels: bool) -> list[float]:
    with ExitStack() as patches:
        if not own_kernels:
            integers, floats = compressed_tensors_wNa16, compressed_tensors_w8a16_fp8
            patches.enter_context(patch.object(integers, "choose_mp_linear_kernel", lambda _: DequantizingKernel))
            patches.enter_context(patch.object(floats, "init_wfp8_a16_linear_kernel", DequantizingKernel))
        dtype = "bfloat16" if own_kernels else "float32"
        engine = LLM(folder, dtype=dtype, enforce_eager=True, max_model_len=len(ids) + 1, max_num_seqs=1)
    [output] = engine.generate({"prompt_token_ids": ids}, SamplingParams(max_tokens=1, prompt_logprobs=0))
    return [scores[id].logprob for id, scores in zip(ids[1:], output.prompt_logprobs[1:], strict=True)]


def main() -> None:
    results: list[Json] = []
    for case in json.loads(Path(sys.argv[1]).read_text()):
        try:
            results.append({"logprobs": score(**case)})
        except Exception:
            results.append({"error": traceback.format_exc()})
        cleanup_dist_env_and_memory()
    Path(sys.argv[2]).write_text(json.dumps(results))


if __name__ == "__main__":
    main()
