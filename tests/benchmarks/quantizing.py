#!/usr/bin/env python3
"""Measure the speed and memory of `gauntlet quantize` on a synthetic sharded checkpoint of 8 GB.

pip install numpy
python tests/benchmarks/quantizing.py --gauntlet target/release/gauntlet --layers 17 --layers 34

Each result is a line of JSON. The source goes to the temporary folder, and the artifact to a memory file system.
"""

import argparse
import json
import math
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

TOKENIZER = Path(__file__).parents[1] / "data/tiny/llama-3"
# Mistral 7B's sizes: 17 such layers make 8 GB.
HIDDEN, WIDE, KEYS, VOCABULARY = 4096, 14336, 1024, 32768
LAYER = {
    "input_layernorm": [HIDDEN],
    "post_attention_layernorm": [HIDDEN],
    "self_attn.q_proj": [HIDDEN, HIDDEN],
    "self_attn.k_proj": [KEYS, HIDDEN],
    "self_attn.v_proj": [KEYS, HIDDEN],
    "self_attn.o_proj": [HIDDEN, HIDDEN],
    "mlp.gate_proj": [WIDE, HIDDEN],
    "mlp.up_proj": [WIDE, HIDDEN],
    "mlp.down_proj": [HIDDEN, WIDE],
}
OUTER = {"model.embed_tokens": [VOCABULARY, HIDDEN], "model.norm": [HIDDEN], "lm_head": [VOCABULARY, HIDDEN]}


def write_checkpoint(folder: Path, layers: int) -> None:
    """Each tensor is another window on one run of random bf16 numbers."""
    rng = np.random.default_rng(1)
    noise = ((0.01 * rng.standard_normal(VOCABULARY * HIDDEN + WIDE, np.float32)).view(np.uint32) >> 16).astype("<u2")
    ones = np.full(HIDDEN, 0x3F80, "<u2")
    shards = [OUTER] + [{f"model.layers.{at}.{name}": shape for name, shape in LAYER.items()} for at in range(layers)]
    index = {}
    for number, shapes in enumerate(shards):
        file, header, end = f"model-{number}.safetensors", {}, 0
        for module, shape in shapes.items():
            start, end = end, end + 2 * math.prod(shape)
            header[f"{module}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
            index[f"{module}.weight"] = file
        text = json.dumps(header).encode()
        with (folder / file).open("wb") as out:
            out.write(len(text).to_bytes(8, "little") + text)
            for shape in shapes.values():
                out.write((ones if len(shape) == 1 else noise[rng.integers(WIDE) :][: math.prod(shape)]).tobytes())
    sizes = {"hidden_size": HIDDEN, "intermediate_size": WIDE, "vocab_size": VOCABULARY, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    (folder / "config.json").write_text(json.dumps({"architectures": ["MistralForCausalLM"], **sizes, **heads}))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    for file in ["tokenizer.json", "tokenizer_config.json"]:
        shutil.copy(TOKENIZER / file, folder)


def heap_bytes(process_id: int) -> int:
    """Resident memory that no file backs."""
    lines = Path(f"/proc/{process_id}/status").read_text().splitlines()
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith("RssAnon"))


def measure(gauntlet: Path, source: Path, profile: str) -> dict[str, object]:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as out:
        command = [str(gauntlet), "quantize", str(source), "--profile", profile, "--out", f"{out}/artifact", "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            peak = 0
            while process.poll() is None:
                peak = max(peak, heap_bytes(process.pid))
                time.sleep(0.02)
            seconds = json.loads(process.communicate()[0])["seconds"]
    size = sum(file.stat().st_size for file in source.glob("*.safetensors")) / 1e9
    return {
        "source_gb": round(size, 2),
        "gb_per_second": round(size / (seconds["hash"] + seconds["write"]), 2),
        "peak_heap_mib": peak >> 20,
        "seconds": {part: round(value, 1) for part, value in seconds.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gauntlet", type=lambda path: Path(path).resolve(), required=True)
    parser.add_argument("--layers", type=int, action="append")
    parser.add_argument("--profile", action="append")
    args = parser.parse_args()
    for layers in args.layers or [17]:
        with tempfile.TemporaryDirectory() as source:
            write_checkpoint(Path(source), layers)
            for profile in args.profile or ["int8"]:
                row = {"layers": layers, "profile": profile, **measure(args.gauntlet, Path(source), profile)}
                print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
