#!/usr/bin/env python3
"""Record what `transformers` computes in float32, for the tests that compare the engine with it.

pip install torch transformers
python tests/reference/record.py > tests/data/transformers.json
"""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REWARD_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
CONVERSATIONS = Path(__file__).parents[2] / "libs/chat/data/conversations.jsonl"
REWARD_CONTEXT_TOKENS = 256
CANDIDATES = ["Let the dough rise for longer, and use fresh yeast.", "Nous changerons de cap, 船长!", ""]

Json = dict[str, Any]


def transcript(turns: list[Json]) -> str:
    return "\n".join(f"{turn['sender']}: {turn['message']}" for turn in turns)


def rounded(values: torch.Tensor) -> list[float]:
    return [round(value, 5) for value in values.tolist()]


def record_chat_model(chat: Json, long_text: str) -> Json:
    tokenizer = AutoTokenizer.from_pretrained(CHAT_MODEL)
    model = AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32)
    messages = [{"role": "system", "content": f"{chat['memory']}\n\n{chat['prompt']}"}]
    for turn in chat["chat_history"]:
        messages.append(
            {"role": "assistant" if turn["sender"] == chat["bot_name"] else "user", "content": turn["message"]}
        )
    rendered = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)

    prompts = []
    for text in ["The capital of France is Paris.", "def f(x):\n    return x ** 2  # 歪 café 😀", rendered, long_text]:
        ids = tokenizer(text, return_tensors="pt").input_ids
        logprobs = model(ids).logits[0, :-1].log_softmax(-1)
        prompts.append(
            {
                "text": text,
                "ids": ids[0].tolist(),
                "logprobs": rounded(logprobs.gather(1, ids[0, 1:, None])[:, 0]),
                "highest_logprobs": rounded(logprobs.max(-1).values),
            }
        )
    ids = tokenizer(rendered, return_tensors="pt").input_ids
    greedy = model.generate(ids, do_sample=False, max_new_tokens=32)[0, ids.shape[1] :]
    reply = tokenizer.decode(greedy, skip_special_tokens=True).strip()
    return {"model": CHAT_MODEL, "prompts": prompts, "chat": {"request": chat, "model_input": rendered, "reply": reply}}


def record_reward_model(histories: list[list[Json]]) -> Json:
    tokenizer = AutoTokenizer.from_pretrained(REWARD_MODEL)
    model = AutoModelForSequenceClassification.from_pretrained(REWARD_MODEL, dtype=torch.float32)

    def score(history: list[Json], candidate: str) -> float:
        context = tokenizer(transcript(history), add_special_tokens=False).input_ids[-REWARD_CONTEXT_TOKENS:]
        first = [tokenizer.cls_token_id, *context, tokenizer.sep_token_id]
        second = [*tokenizer(candidate, add_special_tokens=False).input_ids, tokenizer.sep_token_id]
        segments = torch.tensor([[0] * len(first) + [1] * len(second)])
        return rounded(model(torch.tensor([first + second]), token_type_ids=segments).logits[0])[0]

    cases = [
        {"request": {"chat_history": turns, "candidates": CANDIDATES}, "scores": [score(turns, c) for c in CANDIDATES]}
        for turns in histories
    ]
    return {"model": REWARD_MODEL, "cases": cases}


def main() -> None:
    chats = [json.loads(line) for line in CONVERSATIONS.read_text().splitlines()]
    long_history = [turn for chat in chats[:22] for turn in chat["chat_history"]]
    with torch.no_grad():
        recorded = {
            "transformers": transformers.__version__,
            "chat_model": record_chat_model(chats[1], transcript(long_history)),
            "reward_model": record_reward_model([chats[0]["chat_history"], chats[1]["chat_history"], long_history]),
        }
    print(json.dumps(recorded))


if __name__ == "__main__":
    main()
