#!/usr/bin/env python3
"""Write the tiny checkpoints, and record what `transformers` computes in float32 for them and for real models.

pip install torch transformers peft
python tests/reference/record.py [tiny] [real | ONE_REAL_MODEL] [text] [adapters] [decision]
"""

import json
import sys
from pathlib import Path

import adapters
import decision
import encoder_adapters
import text
import tiny
import torch
import transformers
from outputs import Json, record, transcript

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests/data"
REAL_MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "HuggingFaceTB/SmolLM2-135M",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "openai-community/gpt2",
    "distilbert/distilgpt2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
]


def record_models(parts: list[str]) -> None:
    chats = [
        json.loads(line) for line in (ROOT / "libs/platform/requests/data/conversations.jsonl").read_text().splitlines()
    ]
    long_history = [turn for chat in chats[:22] for turn in chat["chat_history"]]
    histories = [chats[0]["chat_history"], chats[1]["chat_history"], long_history]
    texts = ["The capital of France is Paris.", "def f(x):\n    return x ** 2  # 歪 café 😀", transcript(long_history)]

    models: Json = json.loads((DATA / "transformers.json").read_text())["models"]
    with torch.no_grad():
        for folder in tiny.write_all(DATA / "tiny") if "tiny" in parts else []:
            if not tiny.CHECKPOINTS[folder.name].architecture.endswith("ForMaskedLM"):
                models[f"tiny/{folder.name}"] = record(str(folder), [texts[2][:90]], chats[1], histories)
        for name in [name for name in encoder_adapters.ADAPTERS if name in parts]:
            with encoder_adapters.merged(DATA, name) as whole:
                models[f"encoder-adapters/{name}"] = record(whole, texts, chats[1], histories)
        for name in (name for name in REAL_MODELS if "real" in parts or name in parts):
            models[name] = record(name, texts, chats[1], histories)
    inputs = {"transformers": transformers.__version__, "chat": chats[1], "histories": histories}
    (DATA / "transformers.json").write_text(json.dumps({**inputs, "models": models}) + "\n")


def main() -> None:
    parts = sys.argv[1:] or ["tiny", "real", "text", "adapters", "decision"]
    record_models(parts)
    if "adapters" in parts:
        with torch.no_grad():
            (DATA / "peft.json").write_text(json.dumps(dict(adapters.write_all(DATA / "adapters"))) + "\n")
    if "decision" in parts:
        with torch.no_grad():
            (DATA / "decision.json").write_text(json.dumps(decision.record(DATA / "decision")) + "\n")
    if "text" in parts:
        (DATA / "text.json").write_text(json.dumps(text.record(), ensure_ascii=False) + "\n")


if __name__ == "__main__":
    main()
