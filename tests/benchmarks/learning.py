#!/usr/bin/env python3
"""Measure what a real reward model learns from simulated users whose taste the default judge lacks.

cargo build --release && pip install openai
python tests/benchmarks/learning.py persona-chats.jsonl

The users like a reply that speaks of them more than of itself, and one vote in ten is cast at random. They vote on two
entries of one model through OpenAI's routes, and the platform trains on those votes. Then two best-of-8 entries meet on
other conversations, one with the trained model and one with the default picker. The result is JSON Lines.
"""

import argparse
import json
import random
import re
import subprocess
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import openai

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
USERS, AT_ONCE, CARELESS_SHARE = 200, 8, 0.1


def taste(reply: str) -> int:
    words = Counter(re.findall(r"[a-z]+", reply.lower()))
    return words["you"] + words["your"] - words["i"] - words["my"]


def conversations(file: Path) -> list[list[Any]]:
    """Each of a user's turns, with the two before it."""
    found = {}
    for chat in map(json.loads, file.read_text().splitlines()):
        roles = {chat["user_name"]: "user", chat["bot_name"]: "assistant"}
        turns = [{"role": roles[turn["sender"]], "content": turn["message"]} for turn in chat["chat_history"]]
        for end in range(3, len(turns) + 1):
            if turns[end - 1]["role"] == "user":
                found[turns[end - 1]["content"]] = turns[end - 3 : end]
    return random.Random(1).sample(list(found.values()), len(found))


@dataclass
class Platform:
    program: Path
    address: str

    def gauntlet(self, *args: str) -> Any:  # noqa: ANN401
        return json.loads(subprocess.check_output([self.program, *args, "--json", "--server", self.address]))

    def submit(self, name: str, *flags: str) -> None:
        short = ["--max-output-tokens", "32", "--latency-budget", "0.001", "--watch"]
        self.gauntlet("submit", MODEL, "--name", name, *short, *flags)

    def vote(self, chats: list[list[Any]]) -> Counter[str]:
        """Returns each entry's wins, and the ties."""
        client = openai.OpenAI(base_url=f"http://{self.address}/v1", api_key="none")

        def battle(number: int) -> str:
            user, chance = str(number % USERS), random.Random(number)
            made = client.chat.completions.create(
                model="*", messages=chats[number], user=user, extra_body={"battle": True}
            )
            left, right = (taste(choice.message.content or "") for choice in made.choices)
            side = chance.randrange(2) if chance.random() < CARELESS_SHARE else None if left == right else right > left
            body = {"reply_id": made.id, "choice": "tie" if side is None else int(side)}
            answer: Any = client.post("/feedback", body=body, cast_to=object)
            return "tie" if side is None else str(answer["models"][side])

        with ThreadPoolExecutor(AT_ONCE) as pool:
            return Counter(pool.map(battle, range(len(chats))))


def measure(platform: Platform, chats: list[list[Any]], votes: int, battles: int) -> None:
    def report(**figures: object) -> None:
        print(json.dumps(figures), flush=True)

    if len(chats) < votes + battles:
        raise SystemExit(f"the file has only {len(chats)} different turns")
    for seed, name in enumerate("ab"):
        platform.submit(name, "--best-of", "1", "--seed", str(seed))
    report(votes=platform.vote(chats[:votes]))
    start = time.perf_counter()
    training = platform.gauntlet("trainings", "start", "--watch")
    report(training_seconds=round(time.perf_counter() - start), conclusion=training["conclusion"])
    if training["status"] != "offered":
        return
    platform.submit("trained", "--reward-model", training["reward_model"])
    platform.submit("default")
    for name in ["a_v1", "b_v1"]:
        platform.gauntlet("teardown", name)
    report(best_of_8=platform.vote(chats[votes : votes + battles]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("chats", type=Path, help="JSON Lines of chat requests")
    parser.add_argument("--gauntlet", type=Path, default=Path("target/release/gauntlet"))
    parser.add_argument("--votes", type=int, default=1000)
    parser.add_argument("--battles", type=int, default=100)
    args = parser.parse_args()
    flags = "--json --listen 127.0.0.1:0 --battles 0 --retire-by none --safety-model none --quiet-wait 0".split()
    with (
        tempfile.TemporaryDirectory() as data,
        subprocess.Popen([args.gauntlet, "up", "--data", data, *flags], stdout=subprocess.PIPE) as process,
    ):
        try:
            assert process.stdout
            platform = Platform(args.gauntlet, json.loads(process.stdout.readline())["address"])
            measure(platform, conversations(args.chats), args.votes, args.battles)
        finally:
            process.terminate()


if __name__ == "__main__":
    main()
