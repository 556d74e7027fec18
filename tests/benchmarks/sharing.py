#!/usr/bin/env python3
"""Measure what sharing a replica saves: a sweep of nine settings, and a hundred adapters on one base.

pip install gguf huggingface_hub numpy safetensors
python tests/benchmarks/sharing.py --gauntlet target/release/gauntlet sweep [--unshared OLDER_GAUNTLET]
python tests/benchmarks/sharing.py --gauntlet target/release/gauntlet adapters [--llama-server PROGRAM --gguf FILE]

Each result is a line of JSON. Run it while the machine does nothing else.
"""

import argparse
import itertools
import json
import os
import random
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file

Json = dict[str, Any]

MIB = 1 << 20
SWEPT = {"temperature": ["0.3", "0.7", "1"], "best-of": ["1", "4", "8"]}
ADAPTERS, MIXED, RANK = 100, 16, 16
# A shape is the tokens in, the tokens out and the candidates of one request. A short one needs more rounds.
ROUNDS = {(128, 128, 1): 11, (256, 64, 8): 3}
PEER_ROUNDS = 2
GGUF_NAMES = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def started(gauntlet: Path, *args: str) -> Iterator[tuple[str, int]]:
    """Yields the server's address and its process id."""
    command = [str(gauntlet), *args, "--json", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            assert process.stdout
            yield json.loads(process.stdout.readline())["address"], process.pid
        finally:
            process.terminate()


def resident_mib(process: int) -> float:
    status = Path(f"/proc/{process}/status").read_text()
    return int(status.split("VmRSS:")[1].split()[0]) / 1024


def children(process: int) -> list[int]:
    listed = subprocess.run(["pgrep", "--parent", str(process)], check=False, capture_output=True)
    return [int(id) for id in listed.stdout.split()]


def on_new_platform(gauntlet: Path, work: Callable[[Callable[..., Json]], Json]) -> Json:
    """Times `work`, which gets a function that runs a command, and then reads the memory of the live replicas."""
    with tempfile.TemporaryDirectory() as data, started(gauntlet, "up", "--data", data) as (address, process):

        def run(*args: str) -> Json:
            command = [str(gauntlet), *args, "--json", "--server", address]
            return dict(json.loads(subprocess.run(command, check=True, capture_output=True).stdout))

        start = time.perf_counter()
        verdict = work(run)
        seconds = time.perf_counter() - start
        # The judge and the scorer have no reward model, and are the same for any number of submissions.
        replicas = [id for id in children(process) if b"--reward-model" in Path(f"/proc/{id}/cmdline").read_bytes()]
        return {
            "seconds": round(seconds, 1),
            "replicas": len(replicas),
            "replicas_mib": round(sum(map(resident_mib, replicas))),
            "recommended": verdict.get("verdict", verdict)["recommended"],
        }


def sweep(args: argparse.Namespace) -> Iterator[Json]:
    def separately(run: Callable[..., Json]) -> Json:
        ids = []
        for values in itertools.product(*SWEPT.values()):
            flags = [f"--{name}={value}" for name, value in zip(SWEPT, values, strict=True)]
            ids.append(run("submit", args.model, "--name", "-".join(["m", *values]), *flags)["id"])
        for id in ids:
            run("watch", id)
        return run("compare", *ids)

    flags = [f"--sweep={name}={','.join(values)}" for name, values in SWEPT.items()]
    yield {"run": "one setting"} | on_new_platform(args.gauntlet, lambda run: run("run", args.model))
    yield {"run": "sweep"} | on_new_platform(args.gauntlet, lambda run: run("run", args.model, *flags))
    if args.unshared:
        yield {"run": "nine unshared submissions"} | on_new_platform(args.unshared, separately)


def write_adapter(folder: Path, config: Json, seed: int) -> None:
    """Writes random factors for every projection, in f32 as `peft` saves them."""
    hidden, wide = config["hidden_size"], config["intermediate_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    sizes = [(hidden, hidden), (keys, hidden), (keys, hidden), (hidden, hidden), (wide, hidden), (wide, hidden)]
    generator, tensors = np.random.default_rng(seed), {}
    for layer in range(config["num_hidden_layers"]):
        for module, (rows, columns) in zip(GGUF_NAMES, [*sizes, (hidden, wide)], strict=True):
            for side, shape in [("A", (RANK, columns)), ("B", (rows, RANK))]:
                values = generator.standard_normal(shape, np.float32) * np.float32(0.01)
                tensors[f"base_model.model.model.layers.{layer}.{module}.lora_{side}.weight"] = values
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK}))


def to_gguf(folder: Path) -> Path:
    """The factors are random, so the order of the query's and the key's rows, which GGUF changes, does not matter."""
    writer = gguf.GGUFWriter(path := folder / "adapter.gguf", "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 2 * RANK)
    for name, values in load_file(folder / "adapter_model.safetensors").items():
        *_, layer, block, projection, side, _ = name.split(".")
        name = f"blk.{layer}.{GGUF_NAMES[f'{block}.{projection}']}.weight.{side.lower()}"
        writer.add_tensor(name, values.astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@contextmanager
def llama_server(program: Path, model: Path, adapters: list[Path]) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        str(program),
        "-m",
        str(model),
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--threads",
        str(os.cpu_count()),
    ]
    command += ["--parallel", str(MIXED), "--ctx-size", str(512 * MIXED), "--lora-init-without-apply"]
    command += ["--lora", ",".join(str(to_gguf(folder)) for folder in adapters)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                try:
                    HTTP.open(f"http://127.0.0.1:{port}/health").close()
                    break
                except OSError:
                    time.sleep(0.2)
            yield f"127.0.0.1:{port}"
        finally:
            process.terminate()


def time_batch(address: str, bodies: list[Json], shape: tuple[int, int, int]) -> float:
    """Sends the requests at once, each with a prompt that no engine has seen, and returns the seconds that all took."""
    tokens_in, tokens_out, candidates = shape

    def send(body: Json) -> None:
        prompt = [random.randrange(100, 40_000) for _ in range(tokens_in)]
        body = body | {"prompt": prompt, "max_tokens": tokens_out, "n": candidates, "ignore_eos": True, "top_k": 40}
        request = urllib.request.Request(
            f"http://{address}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        with HTTP.open(request) as response:
            assert json.load(response)["usage"]["completion_tokens"] == tokens_out * candidates

    start = time.perf_counter()
    with ThreadPoolExecutor(len(bodies)) as pool:
        list(pool.map(send, bodies))
    return time.perf_counter() - start


def adapters(args: argparse.Namespace) -> Iterator[Json]:
    config = json.loads(Path(hf_hub_download(args.model, "config.json")).read_text())
    with ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folders = [work / str(index) for index in range(ADAPTERS)]
        for seed, folder in enumerate(folders):
            write_adapter(folder, config, seed)
        serve = ["serve", args.model, "--profile", "int8"]
        named = [f"--adapter={folder.name}={folder}" for folder in folders]
        base, base_process = stack.enter_context(started(args.gauntlet, *serve))
        shared, shared_process = stack.enter_context(started(args.gauntlet, *serve, *named))

        # Both get the same number of requests first, so that their caches are as full and every adapter is used.
        time_batch(base, [{}] * ADAPTERS, (32, 4, 1))
        time_batch(shared, [{"model": folder.name} for folder in folders], (32, 4, 1))
        alone, together = resident_mib(base_process), resident_mib(shared_process)
        files = sum((folder / "adapter_model.safetensors").stat().st_size for folder in folders) / MIB
        yield {"base_mib": round(alone), "with_adapters_mib": round(together), "adapter_files_mib": round(files)}

        mixed = [{"model": folder.name} for folder in folders[:MIXED]]
        for shape, count in ROUNDS.items():
            rounds = [(time_batch(base, [{}] * MIXED, shape), time_batch(shared, mixed, shape)) for _ in range(count)]
            base_seconds, mixed_seconds = (round(median(times), 2) for times in zip(*rounds, strict=True))
            shares = sorted(round(plain / adapted, 3) for plain, adapted in rounds)
            yield {"shape": shape, "base": base_seconds, "mixed": mixed_seconds, "shares_of_base": shares}
        if args.llama_server:
            # Its slots are all taken by one candidate of each request, so it races only the first shape.
            peer = stack.enter_context(llama_server(args.llama_server, args.gguf, folders[:MIXED]))
            shape, bodies = next(iter(ROUNDS)), [{"lora": [{"id": id, "scale": 1.0}]} for id in range(MIXED)]
            ratios = [time_batch(peer, bodies, shape) / time_batch(shared, mixed, shape) for _ in range(PEER_ROUNDS)]
            yield {"shape": shape, "times_llama_cpp": round(median(ratios), 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gauntlet", type=Path, required=True)
    benchmarks = parser.add_subparsers(required=True)
    of_sweep, of_adapters = benchmarks.add_parser("sweep"), benchmarks.add_parser("adapters")
    of_sweep.set_defaults(measure=sweep, model="HuggingFaceTB/SmolLM2-135M-Instruct")
    of_sweep.add_argument("--unshared", type=Path, help="a build that gives each submission its own replica")
    of_adapters.set_defaults(measure=adapters, model="HuggingFaceTB/SmolLM2-360M-Instruct")
    of_adapters.add_argument("--llama-server", type=Path)
    of_adapters.add_argument("--gguf", type=Path, help="the base in Q8_0")
    args = parser.parse_args()
    for result in args.measure(args):
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
