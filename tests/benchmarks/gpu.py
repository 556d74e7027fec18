#!/usr/bin/env python3
"""Time a best-of-8 reply on one GPU, in Gauntlet and in `transformers`, on random weights of the same shape.

pip install torch "transformers<6"
python tests/benchmarks/gpu.py --gauntlet target/release/gauntlet

Each result is a line of JSON. It needs no network. `transformers` runs in bf16, and reads the prompt once for all
its candidates.
"""

import argparse
import json
import statistics
import subprocess
import time
from pathlib import Path
from typing import Any

import torch
import transformers

CANDIDATES, REPLY, ROUNDS = 8, 64, 3
LATENCY_BUDGET = 3.7
FIELDS = (
    "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim vocab_size"
).split()
SHAPES = {"mistral-24b": [40, 5120, 32768, 32, 8, 128, 131072], "mistral-tiny": [1, 64, 128, 2, 1, 32, 256]}


def bench(binary: Path, shape: str, profile: str, flags: list[str]) -> dict[str, Any]:
    command = [str(binary), "bench", "--json", "--device", "cuda", "--synthetic", shape, "--profile", profile, *flags]
    report: dict[str, Any] = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return report


def time_reply(model: transformers.MistralForCausalLM, prompt: torch.Tensor) -> float:
    start = time.perf_counter()
    cache = model(prompt[:, :-1], logits_to_keep=1).past_key_values
    cache.batch_repeat_interleave(CANDIDATES)
    prompts = prompt.repeat(CANDIDATES, 1)
    tokens = model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        past_key_values=cache,
        do_sample=True,
        top_k=40,
        max_new_tokens=REPLY,
    ).cpu()
    if tokens.shape != (CANDIDATES, prompt.shape[1] + REPLY):
        raise RuntimeError(f"transformers did not generate every token: {tokens.shape}")
    return time.perf_counter() - start


def time_transformers(shape: str, prompt_tokens: int, device: str) -> float:
    sizes: dict[str, Any] = dict(zip(FIELDS, SHAPES[shape], strict=True))
    config = transformers.AutoConfig.for_model("mistral", **sizes, sliding_window=None, eos_token_id=None)
    factory: Any = transformers.AutoModelForCausalLM
    with torch.device(device), torch.inference_mode():
        model = factory.from_config(config, dtype=torch.bfloat16).eval()
        seconds = [time_reply(model, torch.randint(config.vocab_size, (1, prompt_tokens))) for _ in range(ROUNDS + 1)]
    return statistics.median(seconds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gauntlet", type=lambda path: Path(path).resolve(), required=True)
    parser.add_argument("--shape", choices=SHAPES, default="mistral-24b")
    parser.add_argument("--profile", action="append", help="fp8 and int4, if not given")
    parser.add_argument("--torch-device", default="cuda")
    parser.add_argument("flags", nargs="*", help="after --, more flags for `gauntlet bench`")
    args = parser.parse_args()

    alone = {}
    for profile in args.profile or ["fp8", "int4"]:
        report = bench(args.gauntlet, args.shape, profile, args.flags)
        phases = {phase["name"]: phase for phase in report["phases"]}
        alone[profile] = phases["best-of-8"]["seconds"]
        rates = [level["requests_per_second"] for level in report["levels"] if level["mean_seconds"] <= LATENCY_BUDGET]
        row = {"profile": profile, "requests_per_second_within_budget": max(rates, default=None), **report}
        print(json.dumps(row), flush=True)

    seconds = time_transformers(args.shape, phases["prefill"]["tokens"], args.torch_device)
    ratios = {profile: seconds / own for profile, own in alone.items()}
    print(json.dumps({"transformers": transformers.__version__, "seconds": seconds, "times_its_speed": ratios}))


if __name__ == "__main__":
    main()
