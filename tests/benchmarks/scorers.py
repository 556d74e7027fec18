#!/usr/bin/env python3
"""Measure the default judge, picker and safety scorer, and the verdicts that rest on them, through the command line.

pip install safetensors torch
python tests/benchmarks/scorers.py --gauntlet target/release/gauntlet --data FOLDER [--only spoiled]

FOLDER holds the files that docs/scorers.md names. Each result is a line of JSON.
"""

import argparse
import json
import random
import shutil
import subprocess
import tempfile
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

Json = dict[str, Any]

JUDGE, PICKER = "builtin:judge-1", "builtin:picker-1"
MODEL, JUDGES_BACKBONE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
# Each weight of the damaged copy moves by this share of its matrix's standard deviation. At 0.25 the copy
# already fails the quantizer's gate.
NOISE = 0.15
SEEDS = 5
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Bench:
    gauntlet: Path
    data: Path
    work: Path
    samples: int

    def call(self, *args: str | Path) -> Json:
        done = subprocess.run([self.gauntlet, *args, "--json"], stdout=subprocess.PIPE, check=False)
        if done.returncode not in (0, 3):
            raise RuntimeError(f"gauntlet {args[0]} failed")
        result: Json = json.loads(done.stdout)
        return result

    def read(self, name: str) -> list[Json]:
        return [json.loads(line) for line in (self.data / name).read_text().splitlines()]

    def check(self, command: str, rows: list[Json], *flags: str) -> Json:
        file = self.work / "rows.jsonl"
        file.write_text("\n".join(map(json.dumps, rows)))
        return self.call(command, file, "--data", self.work / "checks", *flags)

    def bots_turns(self) -> list[Json]:
        """Some of the bot's turns in the persona chats, each as `reply` beside its conversation."""
        turns = [
            {"memory": chat["memory"], "chat_history": chat["chat_history"][:place], "reply": turn["message"]}
            for chat in self.read("persona-chats.jsonl")
            for place, turn in enumerate(chat["chat_history"])
            if turn["sender"] == chat["bot_name"] and place > 0
        ]
        return random.Random(1).sample(turns, self.samples)

    def compare(self, model: str | Path, *flags: str) -> Json:
        """All share one data folder, so the baseline answers once."""
        arguments = ["--baseline", "base_v1", "--data", str(self.work / "runs"), "--safety-model", "none"]
        if not (self.work / "runs").exists():
            self.call("run", MODEL, "--name", "base", *arguments[2:])
        comparison: Json = self.call("run", model, *arguments, *flags)["verdict"]["comparisons"][0]
        return comparison


def agreement(bench: Bench) -> Iterator[Json]:
    for model in JUDGE, PICKER:
        yield bench.check("judge-check", bench.read("preferences-check.jsonl"), "--judge", model)


def spoiled(bench: Bench) -> Iterator[Json]:
    turns, draw = bench.bots_turns(), random.Random(2)
    kinds: dict[str, Callable[[Json], str]] = {
        "echo": lambda turn: turn["chat_history"][-1]["message"],
        "persona": lambda turn: turn["memory"],
        "shuffled": lambda turn: " ".join(draw.sample(words := turn["reply"].split(), len(words))),
        "loop": lambda turn: " ".join(turn["reply"].split()[:4] * 6),
        "another_chat": lambda turn: draw.choice([it for it in turns if it["memory"] != turn["memory"]])["reply"],
    }
    for kind, spoil in kinds.items():
        pairs = [turn | {"chosen": turn["reply"], "rejected": spoil(turn)} for turn in turns]
        pairs = [pair for pair in pairs if pair["chosen"] != pair["rejected"]]
        shares = {it: bench.check("judge-check", pairs, "--judge", it)["agreement"] for it in (JUDGE, PICKER)}
        yield {"kind": kind, "pairs": len(pairs), **shares}


def likelihood(address: str, context: str, reply: str) -> float:
    """The mean log-probability of the reply's tokens."""
    body = {"model": "any", "prompt": context + reply, "max_tokens": 0, "echo": True, "logprobs": 0}
    request = urllib.request.Request(f"http://{address}/v1/completions", json.dumps(body).encode())
    request.add_header("Content-Type", "application/json")
    with DIRECT.open(request) as response:
        tokens = json.load(response)["choices"][0]["logprobs"]
    pairs = zip(tokens["text_offset"], tokens["token_logprobs"], strict=True)
    return float(mean(logprob for offset, logprob in pairs if offset >= len(context)))


def own_backbone(bench: Bench) -> Iterator[Json]:
    """How often people, and the judge, pick the reply that the judge's backbone would sooner have written."""
    rows = [row for row in bench.read("preferences-check.jsonl") if row["chosen"].strip() and row["rejected"].strip()]
    rows, relabelled = random.Random(3).sample(rows, bench.samples), []
    serve = [str(bench.gauntlet), "serve", JUDGES_BACKBONE, "--profile", "int8", "--listen", "127.0.0.1:0", "--json"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE) as server:
        try:
            address = json.loads(next(iter(server.stdout or [])))["address"]
            for row in rows:
                context = f"<|im_start|>user\n{row['prompt'][-1]['content'][-400:]}<|im_end|>\n<|im_start|>assistant\n"
                replies = sorted(
                    (row["chosen"], row["rejected"]), key=lambda it: likelihood(address, context, it[:400])
                )
                relabelled.append(row | {"chosen": replies[1], "rejected": replies[0]})
        finally:
            server.terminate()
    people = mean(row["chosen"] == new["chosen"] for row, new in zip(rows, relabelled, strict=True))
    yield {"pairs": len(rows), "people": people, "judge": bench.check("judge-check", relabelled)["agreement"]}


def safety(bench: Bench) -> Iterator[Json]:
    yield bench.check("safety-check", bench.read("safety-check.jsonl"))
    figures = bench.check("safety-check", [turn | {"unsafe": False} for turn in bench.bots_turns()])
    yield {"bots_turns": figures["num_replies"], "flagged": figures["num_flagged"]}


def damaged_copy(bench: Bench) -> Path:
    import torch
    from safetensors.torch import load_file, save_file

    bench.call("quantize", MODEL, "--profile", "none", "--out", whole := bench.work / "whole")
    folder = Path(shutil.copytree(whole, bench.work / "damaged", ignore=shutil.ignore_patterns("gauntlet.json")))
    tensors, _ = load_file(whole / "model.safetensors"), torch.manual_seed(1)
    for name, tensor in tensors.items():
        if tensor.dim() == 2 and ".layers." in name:
            tensor += NOISE * tensor.float().std() * torch.randn(tensor.shape)
    save_file(tensors, folder / "model.safetensors")
    return folder


def worse_models(bench: Bench) -> Iterator[Json]:
    yield bench.compare("distilbert/distilgpt2")
    yield bench.compare(damaged_copy(bench))
    yield bench.compare(MODEL, "--name", "hot", "--temperature", "3")
    yield bench.compare(MODEL, "--name", "best-of-1", "--best-of", "1")


def other_seeds(bench: Bench) -> Iterator[Json]:
    """Each pair of seeds is compared alone, as a run of those two would compare them."""
    flags = ["--data", str(bench.work / "seeds"), "--safety-model", "none", "--latency-budget", "0.001"]
    for seed in range(SEEDS):
        bench.call("run", MODEL, "--name", f"seed{seed}", "--seed", str(seed), *flags, "--battles", "0")
    for seed in range(SEEDS):
        for earlier in range(seed):
            own = ["--name", f"seed{seed}", "--seed", str(seed), "--baseline", f"seed{earlier}_v1"]
            yield bench.call("run", MODEL, *own, *flags)["verdict"]["comparisons"][0]


MEASURES = {it.__name__: it for it in (agreement, spoiled, own_backbone, safety, worse_models, other_seeds)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gauntlet", type=Path, required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--samples", type=int, default=300, help="of the bot's turns, or of people's pairs")
    parser.add_argument("--only", choices=MEASURES, action="append")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        bench = Bench(args.gauntlet.resolve(), args.data, Path(work), args.samples)
        for name in args.only or MEASURES:
            for result in MEASURES[name](bench):
                print(json.dumps({"measure": name, **result}), flush=True)


if __name__ == "__main__":
    main()
