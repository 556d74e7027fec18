"""An engine with no model. Each token is a letter, a few steps along the alphabet from the last."""

import json
import math
import random
import string
import sys
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

STEPS: list[int] = json.loads(Path(__file__).with_name("steps.json").read_text())
WORK_SECONDS = 0.003
NEEDLESS_SECONDS = 0.001


def after(letter: str, step: int) -> str:
    return string.ascii_lowercase[(ord(letter) - ord("a") + step) % 26]


def write(prompt: str, count: int, candidate: int = 0) -> Iterator[str]:
    dice, letter, due = random.Random(f"{prompt}{candidate}"), prompt[-1], time.monotonic()
    for _ in range(count):
        due += WORK_SECONDS + NEEDLESS_SECONDS
        time.sleep(max(0, due - time.monotonic()))
        letter = after(letter, dice.choice(STEPS))
        yield letter


def logprobs(text: str) -> dict[str, Any]:
    likely = [letter in [after(last, step) for step in STEPS] for last, letter in zip(text, text[1:], strict=False)]
    best = -math.log(len(STEPS))
    own = [best if is_likely else -15 for is_likely in likely]
    return {"token_logprobs": own, "top_logprobs": [{after(last, STEPS[0]): best} for last in text[:-1]]}


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def answer(self, status: int, body: dict[str, Any] | None = None) -> None:
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode() if body else b"")

    def do_GET(self) -> None:
        self.answer(200, {"data": []})

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        prompt, count = request["prompt"], request["max_tokens"]
        if count < 0:
            self.answer(400, {"error": {"message": "max_tokens"}})
        elif request.get("stream"):
            self.answer(200)
            for letters in zip(*[write(prompt, count, index) for index in range(request.get("n", 1))], strict=True):
                choices = [{"index": index, "text": letter} for index, letter in enumerate(letters)]
                self.wfile.write(f"data: {json.dumps({'choices': choices})}\n\n".encode())
            self.wfile.write(b"data: [DONE]\n\n")
        else:
            choice = {"text": "".join(write(prompt, count)), "logprobs": logprobs(prompt)}
            self.answer(200, {"choices": [choice], "usage": {"prompt_tokens": len(prompt), "completion_tokens": count}})


ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
