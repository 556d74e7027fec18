"""What one model says in `transformers`, to inputs put together as the docs describe them."""

from typing import Any

import torch
import transformers
from templates import NO_SYSTEM
from transformers import AutoConfig, AutoTokenizer

Json = dict[str, Any]

REWARD_CONTEXT_TOKENS = 256
ENDS_OF_TURN = ["<|im_end|>", "<|eot_id|>", "<end_of_turn>"]
CANDIDATES = ["Let the dough rise for longer, and use fresh yeast.", "Nous changerons de cap, 船长!", ""]
STATE = (
    "Order 4471 came nine days late, and the box was crushed. I wrote twice and nobody answered. "
    "The Café mugs inside were fine, but I want my shipping fee back."
)
QUESTIONS: list[Json] = [
    {"text": "Was the order late?", "yes_no": {}},
    {"text": "What does the customer want?", "choice": {"options": ["a refund", "a replacement", "nothing"]}},
    {"text": "How angry is the customer?", "score": {"min": 1, "max": 10}},
]


def transcript(turns: list[Json]) -> str:
    return "\n".join(f"{turn['sender']}: {turn['message']}" for turn in turns)


def rounded(values: torch.Tensor) -> list[float]:
    return [round(value, 5) for value in values.tolist()]


def options(question: Json) -> list[str]:
    if "yes_no" in question:
        return ["Yes", "No"]
    if "choice" in question:
        return list(question["choice"]["options"])
    return [str(score) for score in range(question["score"]["min"], question["score"]["max"] + 1)]


class Reader:
    def __init__(self, name: str, loader: type[transformers.PreTrainedModel]) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        # Only this attention applies Gemma 2's cap on scores.
        self.model: Any = loader.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")

    def run(self, **batch_of_one: list[list[int]]) -> torch.Tensor:
        logits: torch.Tensor = self.model(**{name: torch.tensor(rows) for name, rows in batch_of_one.items()}).logits
        return logits[0]

    def bare(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False).input_ids)

    def templated(self, messages: list[tuple[str, str]], ask: bool) -> str:
        rows = [{"role": role, "content": content} for role, content in messages]
        if self.tokenizer.chat_template == NO_SYSTEM and messages[0][0] == "system":
            rows[:2] = [{"role": "user", "content": f"{messages[0][1]}\n\n{messages[1][1]}"}]
        return str(
            self.tokenizer.apply_chat_template(rows, tokenize=False, add_generation_prompt=ask, enable_thinking=False)
        )


class LanguageModel(Reader):
    def logprobs(self, ids: list[int]) -> torch.Tensor:
        """After each token but the last. Ids that only pad the vocabulary are left out."""
        return self.run(input_ids=[ids])[:-1, : len(self.tokenizer)].log_softmax(-1)

    def prompt(self, text: str) -> Json:
        ids = self.tokenizer(text).input_ids
        logprobs = self.logprobs(ids)
        own = logprobs[range(len(ids) - 1), ids[1:]]
        return {"text": text, "ids": ids, "logprobs": rounded(own), "highest": rounded(logprobs.max(-1).values)}

    def chat(self, chat: Json) -> Json:
        turns = [
            ("assistant" if turn["sender"] == chat["bot_name"] else "user", turn["message"])
            for turn in chat["chat_history"]
        ]
        text = self.templated([("system", f"{chat['memory']}\n\n{chat['prompt']}"), *turns], ask=True)
        ids = torch.tensor([self.bare(text)])
        padding = list(range(len(self.tokenizer), self.model.config.get_text_config().vocab_size)) or None
        added = self.tokenizer.get_added_vocab()
        ends = [self.tokenizer.eos_token_id, *(added[token] for token in ENDS_OF_TURN if token in added)]
        greedy = self.model.generate(
            ids, do_sample=False, max_new_tokens=32, suppress_tokens=padding, eos_token_id=ends
        )
        reply = self.tokenizer.decode(greedy[0, ids.shape[1] :], skip_special_tokens=True)
        return {"model_input": text, "reply": str(reply).strip()}

    def decide(self, question: Json) -> list[float]:
        answers = options(question)
        if "yes_no" in question:
            instruction = "Answer Yes or No."
        elif "choice" in question:
            instruction = f"Answer with one of: {', '.join(answers)}."
        else:
            instruction = f"Answer with a number from {answers[0]} to {answers[-1]}."
        if self.tokenizer.chat_template:
            text = self.templated([("user", f"{STATE}\n\n{question['text']}\n{instruction}")], ask=True)
            start, *wholes = (self.bare(text + answer) for answer in ["", *answers])
        else:
            text = f"{STATE}\n\nQuestion: {question['text']}\n{instruction}\nAnswer:"
            start, *wholes = self.tokenizer([text, *(f"{text} {answer}" for answer in answers)]).input_ids

        def likelihood(ids: list[int]) -> float:
            return float(
                self.logprobs(ids)[range(len(start) - 1, len(ids) - 1), ids[len(start) :]].sum().double().exp()
            )

        totals = [likelihood(ids) for ids in wholes]
        own = torch.tensor(totals, dtype=torch.float64)
        for index, ids in enumerate(wholes):
            own[index] -= sum(
                total for total, other in zip(totals, wholes, strict=True) if other != ids == other[: len(ids)]
            )
        return rounded(own / own.sum())


class Classifier(Reader):
    @property
    def causal(self) -> bool:
        return hasattr(self.model, "score")

    def logits(self, first: str, second: str | None = None) -> torch.Tensor:
        if not self.causal:
            return self.run(**self.tokenizer([first], None if second is None else [second]))
        ids = self.tokenizer(first).input_ids + ([] if second is None else self.bare(f"\n{second}"))
        return self.run(input_ids=[ids])

    def reward(self, history: list[Json], candidate: str) -> torch.Tensor:
        if self.causal and self.tokenizer.chat_template:
            turns = [
                ("user" if turn["sender"] == history[-1]["sender"] else "assistant", turn["message"])
                for turn in history
            ]
            ids = self.bare(self.templated([*turns, ("assistant", candidate)], ask=False))
            logits = self.run(input_ids=[ids])
        else:
            logits = self.after_context(self.bare(transcript(history))[-REWARD_CONTEXT_TOKENS:], candidate)
        return logits[0] if len(logits) == 1 else logits[1] - logits[0]

    def after_context(self, context: list[int], candidate: str) -> torch.Tensor:
        if self.causal:
            ids = self.tokenizer("").input_ids + context + self.bare(f"\n{candidate}")
            return self.run(input_ids=[ids])
        # The context takes the place of a first text of one token.
        framed = self.tokenizer(["a"], [candidate])
        inputs = {name: rows[0][:1] + rows[0][1:2] * len(context) + rows[0][2:] for name, rows in framed.items()}
        inputs["input_ids"][1 : 1 + len(context)] = context
        return self.run(**{name: [row] for name, row in inputs.items()})

    def decide(self, question: Json) -> list[float]:
        text, config = question["text"], self.model.config
        if (config.num_labels or 1) > 1:
            logits = self.logits(STATE, text or None)
            return rounded(
                logits.sigmoid() if config.problem_type == "multi_label_classification" else logits.softmax(0)
            )
        if "yes_no" in question:
            return rounded((self.logits(STATE, text) * torch.tensor([1, -1])).sigmoid())
        return rounded(torch.cat([self.logits(STATE, f"{text} {option}") for option in options(question)]).softmax(0))


def record(name: str, texts: list[str], chat: Json, histories: list[list[Json]]) -> Json:
    config = AutoConfig.from_pretrained(name)
    loader = getattr(transformers, config.architectures[0])
    model: LanguageModel | Classifier
    recorded: Json = {}
    questions = QUESTIONS
    if config.architectures[0].endswith("ForSequenceClassification"):
        model = Classifier(name, loader)
        if (config.num_labels or 1) > 1:
            questions = [{"text": text, "choice": {}} for text in ["", "It was late."]]
        if config.num_labels <= 2:
            # Through a chat template, a long history is cut by characters, which has tests of its own.
            fitting = histories[:1] if model.causal and model.tokenizer.chat_template else histories
            rewards = [torch.stack([model.reward(turns, reply) for reply in CANDIDATES]) for turns in fitting]
            recorded |= {"candidates": CANDIDATES, "rewards": [rounded(row) for row in rewards]}
    else:
        model = LanguageModel(name, loader)
        recorded["prompts"] = [model.prompt(text) for text in texts]
        if model.tokenizer.chat_template:
            recorded["chat"] = model.chat(chat)
        # Such a template puts today's date before a question, so the answers would differ tomorrow.
        if "strftime_now" in (model.tokenizer.chat_template or ""):
            return recorded
    probabilities = [model.decide(question) for question in questions]
    return {**recorded, "decide": {"state": STATE, "questions": questions}, "probabilities": probabilities}
