#!/usr/bin/env python3
"""Measure a release binary through its gRPC API: start-up, the cache, rewards, the gateway, load and Decide.

pip install grpcio grpcio-reflection
python tests/benchmarks/serving.py --gauntlet target/production/gauntlet [--only gateway]

Each result is a line of JSON. Run it while the machine does nothing else.
"""

import argparse
import asyncio
import itertools
import json
import os
import random
import secrets
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import grpc
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.json_format import ParseDict
from google.protobuf.message_factory import GetMessageClass
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

Json = dict[str, Any]

CONVERSATIONS = Path(__file__).parents[2] / "libs/platform/requests/data/conversations.jsonl"
MESSAGES = [turn["message"] for row in CONVERSATIONS.open() for turn in json.loads(row)["chat_history"]]
# Each is one token in the usual tokenizers, so a prompt of them has an exact length.
WORDS = "time year people way day man thing woman life child world school state family group country".split()
QUESTIONS: list[Json] = [
    {"yes_no": {}},
    {"choice": {"options": ["cooking", "travel", "something else"]}},
    {"score": {"min": 1, "max": 5}},
]
MIB = 1 << 20
NO_PROXY = [("grpc.enable_http_proxy", 0)]


class Client:
    """Knows the contracts only from the server's reflection."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.channel = grpc.insecure_channel(address, NO_PROXY)
        self.contracts = DescriptorPool(ProtoReflectionDescriptorDatabase(self.channel))

    def prepare(self, name: str, service: str = "InferenceService", /, **fields: object) -> Callable[..., Any]:
        method = self.contracts.FindServiceByName(f"gauntlet.v1.{service}").methods_by_name[name]
        request = ParseDict(fields, GetMessageClass(method.input_type)()).SerializeToString()
        kind = self.channel.unary_stream if method.server_streaming else self.channel.unary_unary
        parse = GetMessageClass(method.output_type).FromString
        return partial(kind(f"/gauntlet.v1.{service}/{name}", response_deserializer=parse), request)


@dataclass
class Bench:
    gauntlet: Path
    work: Path
    model: str
    reward_model: str
    processes: dict[str, int] = field(default_factory=dict, kw_only=True)

    @contextmanager
    def started(self, *args: str, **settings: str) -> Iterator[str]:
        command = [str(self.gauntlet), *args, "--json", "--listen", "127.0.0.1:0"]
        environment = os.environ | settings
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment) as process:
            try:
                assert process.stdout
                address = json.loads(process.stdout.readline())["address"]
                self.processes[address] = process.pid
                yield address
            finally:
                process.terminate()

    @contextmanager
    def replica(self) -> Iterator[Client]:
        with self.started("serve", self.model, "--reward-model", self.reward_model) as address:
            yield Client(address)


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def to_the_end(generate: Callable[[], Any]) -> tuple[int, int]:
    """The tokens that went in and came out."""
    usage = list(generate())[-1].usage
    return usage.input_tokens, usage.output_tokens


def words(count: int) -> str:
    return "".join(f" {word}" for word in random.choices(WORDS, k=count))


def history(turns: int) -> list[Json]:
    """Short questions, and answers of about 64 tokens."""
    return [
        {"sender": ["User", "Bot"][turn % 2], "message": " ".join(random.sample(MESSAGES, 1 + 3 * (turn % 2)))}
        for turn in range(turns)
    ]


def start_up(bench: Bench) -> Iterator[Json]:
    def seconds(*flags: str) -> float:
        start = time.perf_counter()
        with bench.started("serve", bench.model, *flags):
            return time.perf_counter() - start

    alone, both = (median(seconds(*flags) for _ in range(7)) for flags in [[], ["--reward-model", bench.reward_model]])
    yield {"ready_seconds": alone, "with_reward_model_seconds": both}


def next_turn(bench: Bench) -> Iterator[Json]:
    """The time to a chat's first token, over 16 turns of a conversation that is already longer than the window."""
    with bench.replica() as client:
        for step in [1, 8]:
            turns = history(73)
            cold: list[tuple[float, int]] = []
            warm: list[tuple[float, int]] = []
            for length in range(41, 73, 2):
                params = {"truncation_step": step, "max_output_tokens": 1}
                chat = client.prepare("StreamChat", chat_history=turns[:length], generation_params=params)
                start, events = time.perf_counter(), chat()
                next(events)
                seconds, usage = time.perf_counter() - start, list(events)[-1].reply.usage
                (warm if 2 * usage.cached_tokens > usage.input_tokens else cold).append((seconds, usage.input_tokens))
            row: Json = {"truncation_step": step}
            for name, times in [("cold", cold), ("warm", warm)]:
                if times:
                    seconds, tokens = map(median, zip(*times, strict=True))
                    row[name] = {"turns": len(times), "seconds": seconds, "input_tokens": tokens}
            yield row


def reward(bench: Bench) -> Iterator[Json]:
    """Generating 8 candidates of 64 tokens after 1024, and then scoring them."""
    with bench.replica() as client:
        rounds = []
        for _ in range(6):
            prompt, candidates = words(1024), [words(64) for _ in range(8)]
            params: Json = {"stopping_words": {}}
            generate = client.prepare("Generate", prompt=prompt, ignore_eos=True, generation_params=params)
            score = client.prepare("Score", chat_history=[{"sender": "User", "message": prompt}], candidates=candidates)
            rounds.append((timed(partial(to_the_end, generate))[0], timed(score)[0]))
        generating, scoring = map(median, zip(*rounds[1:], strict=True))
        yield {"generate_seconds": generating, "score_seconds": scoring, "share": scoring / generating}


def gateway(bench: Bench) -> Iterator[Json]:
    """The same calls through the gateway and straight to the replica, in turns."""
    token = secrets.token_hex()
    up = ["up", "--data", str(bench.work / "data"), "--judge", bench.reward_model, "--safety-model=none"]
    with bench.started(*up, GAUNTLET_SERVICE_TOKEN=token) as address:
        submit = [str(bench.gauntlet), "submit", bench.model, "--reward-model", bench.reward_model, "--json", "--watch"]
        quick = ["--server", address, "--max-input-tokens", "100", "--latency-budget", "0.001"]
        submission = json.loads(subprocess.check_output(submit + quick, stderr=subprocess.DEVNULL))["id"]
        public = Client(address)
        direct = Client(public.prepare("GetDeployment", "DeployerService", id=submission)().address)
        # A replica's port answers nothing without the token, reflection included.
        direct.contracts = public.contracts
        chat = {"chat_history": history(21), "candidates": []}
        calls: list[tuple[str, str, Json]] = [("GetReplica", "no body", {}), ("Score", "refused by the replica", chat)]
        for name, note, fields in calls:
            both = [client.prepare(name, submission_id=submission, **fields) for client in [public, direct]]
            both[1] = partial(both[1], metadata=[("authorization", f"Bearer {token}")])
            times = [[timed(partial(whatever_comes, call))[0] for call in both] for _ in range(2000)]
            through, straight = (1000 * median(column) for column in zip(*times, strict=True))
            yield {
                "call": f"{name}, {note}",
                "gateway_ms": through,
                "direct_ms": straight,
                "added_ms": through - straight,
            }


def whatever_comes(call: Callable[[], Any]) -> None:
    try:
        call()
    except grpc.RpcError as error:
        if error.code() != grpc.StatusCode.INVALID_ARGUMENT:
            raise


async def closed_loop(address: str, level: int, requests: list[Json]) -> None:
    """The users share one thread: 512 waiting threads would each wake ten times a second on our cores."""
    client = Client(address)
    # Reflection blocks, and the replica may be waiting for its turn.
    await asyncio.to_thread(client.prepare, "Generate")
    async with grpc.aio.insecure_channel(address, NO_PROXY) as client.channel:
        calls = iter([client.prepare("Generate", **fields) for fields in requests])

        async def user() -> None:
            for call in calls:
                usage = [event async for event in call()][-1].usage
                assert (usage.input_tokens, usage.output_tokens) == (128, 16)

        await asyncio.gather(*(user() for _ in range(level)))


async def in_turns(loads: dict[int, Coroutine[None, None, None]]) -> list[float]:
    """The seconds that each load takes, when only its process, given by id, runs for a quarter of a second at a time.

    A shared machine's speed drifts by more than loads differ. This way the drift falls on all of them.
    """
    for process in loads:
        os.kill(process, signal.SIGSTOP)
    tasks = {process: asyncio.create_task(load) for process, load in loads.items()}
    seconds = dict.fromkeys(tasks, 0.0)
    try:
        while waiting := [process for process, task in tasks.items() if not task.done()]:
            for process in waiting:
                start = time.perf_counter()
                os.kill(process, signal.SIGCONT)
                await asyncio.wait([tasks[process]], timeout=0.25)
                os.kill(process, signal.SIGSTOP)
                seconds[process] += time.perf_counter() - start
    finally:
        for process in loads:
            os.kill(process, signal.SIGCONT)
    await asyncio.gather(*tasks.values())
    return list(seconds.values())


def concurrency(bench: Bench) -> Iterator[Json]:
    """A closed loop of 128 tokens in and 16 out, on a replica for each level. The last one's memory is read then."""
    fields: Json = {
        "ignore_eos": True,
        "generation_params": {"best_of": 1, "max_output_tokens": 16, "stopping_words": {}},
    }
    counts = {1: 192, 8: 448, 32: 512, 128: 512, 512: 512}
    with ExitStack() as stack:
        loads = {}
        for level, count in counts.items():
            client = stack.enter_context(bench.replica())
            requests = [{"prompt": words(128), **fields} for _ in range(count)]
            loads[bench.processes[client.address]] = closed_loop(client.address, level, requests)
        for (level, count), seconds in zip(counts.items(), asyncio.run(in_turns(loads)), strict=True):
            yield {"concurrency": level, "requests": count, "requests_per_second": count / seconds}

        request = partial(client.prepare, "Generate", **fields)
        held = [request(prompt=words(128))() for _ in range(512)]
        while client.prepare("GetReplica")().requests < 512:
            held.append(request(prompt=words(128))())
        seconds, code = timed(request(prompt=words(128))().code)
        yield {"past_the_queue": code.name, "answered_ms": 1000 * seconds}
        replica = client.prepare("GetReplica")()
        sizes = {"weights": replica.weight_bytes, "kv_cache": replica.kv_cache_bytes, "peak": replica.peak_memory_bytes}
        yield {f"{name}_mib": size / MIB for name, size in sizes.items()}


def many_questions() -> list[Json]:
    topics = itertools.product(WORDS, WORDS, ["Is", "Was"])
    return [
        {"text": f"{verb} the text about the {first} of a {second}?", **kind}
        for (first, second, verb), kind in zip(topics, itertools.cycle(QUESTIONS), strict=False)
    ]


def decide_memory(bench: Bench) -> Iterator[Json]:
    """The peak memory of a new replica that has answered 32 questions on one state, or 512."""
    for count in [32, 512]:
        with bench.started("serve", bench.model) as address:
            client = Client(address)
            client.prepare("Decide", state=words(512), questions=many_questions()[:count])()
            yield {"questions": count, "peak_mib": client.prepare("GetReplica")().peak_memory_bytes / MIB}


def decide(bench: Bench) -> Iterator[Json]:
    """512 questions on one state of 512 tokens, and a sample of them alone, each on a state of its own."""
    questions = many_questions()
    with bench.replica() as client:
        state, sample = words(512), range(0, 512, 17)
        separate = [client.prepare("Decide", state=words(512), questions=[questions[at]]) for at in sample]
        before = [timed(call)[0] for call in separate[::2]]
        seconds, together = timed(client.prepare("Decide", state=state, questions=questions))
        each = before + [timed(call)[0] for call in separate[1::2]]
        alone = [client.prepare("Decide", state=state, questions=[questions[at]])().decisions[0] for at in sample]
        yield {
            "together_seconds": seconds,
            "computed_tokens": together.usage.input_tokens - together.usage.cached_tokens,
            "separate_sample": len(each),
            "separate_seconds_each": sum(each) / len(each),
            "times_as_fast": len(questions) * sum(each) / len(each) / seconds,
            "changed_by_batching": sum(one != together.decisions[at] for one, at in zip(alone, sample, strict=True)),
        }


def main() -> None:
    benchmarks = {
        run.__name__: run for run in [start_up, next_turn, reward, gateway, concurrency, decide, decide_memory]
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gauntlet", type=lambda path: Path(path).resolve(), required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--reward-model", default="builtin:picker-1")
    parser.add_argument("--only", choices=benchmarks, action="append")
    args = parser.parse_args()

    random.seed(1)
    with tempfile.TemporaryDirectory() as work:
        artifacts = [f"{work}/model", f"{work}/reward"]
        for model, artifact in zip([args.model, args.reward_model], artifacts, strict=True):
            subprocess.run([args.gauntlet, "quantize", model, "--out", artifact], check=True, stdout=2)
        for name in args.only or benchmarks:
            for row in benchmarks[name](Bench(args.gauntlet, Path(work), *artifacts)):
                rounded = json.loads(json.dumps(row), parse_float=lambda text: round(float(text), 3))
                print(json.dumps({"benchmark": name, **rounded}), flush=True)


if __name__ == "__main__":
    main()
