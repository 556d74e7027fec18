"""What `transformers` makes of tokenizer files of each kind, and of chat templates."""

import base64
import itertools
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import templates
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

Json = dict[str, Any]

CORPUS = ["Hello there, the user said. It's 2024!\n\n1. the end\n", "The system and the assistant say hello."] * 9
TEXTS = [
    "Hello there, it's the 2024 user!",
    " the end\n\n1. The  system ",
    "뷔ア歪Hello 😀\n\ncafe\u0301 café",
    "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n",
    "<s>[INST] Hello [/INST] there</s> the [PAD] <extra> end<b>",
    "helloWorld there the other\u0301 e\u0301\u0301<SPECIAL_11>",
]
MESSAGES = [
    {"role": "user", "content": " The café 歪 is\nhere, see. \n"},
    {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nYes."},
    {"role": "user", "content": "Why?"},
]
TEKKEN_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
KWARGS = {"mood": "calm", "limits": {"low": 1, "high": [2.5, None]}}


def byte_level() -> Tokenizer:
    """Its saved steps split digits apart, which those of `GPT2Tokenizer` do not."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<|endoftext|>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, special_tokens=special, max_token_length=4)
    tokenizer.train_from_iterator([*CORPUS, *["\n\n"] * 99], trainer)
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    return tokenizer


def byte_fallback() -> Tokenizer:
    """As Llama 2 and Mistral 7B saved theirs, with a normalizer that puts a space after each special token."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "H"), ("e", "r"), ("▁", "▁"), ("▁", "u"), ("▁", "[")]
    letters = sorted(set("".join(CORPUS).replace(" ", "▁") + "[]歪") - {"\n"})
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *letters, *map("".join, merges)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(tokens[:3])
    return tokenizer


def word_piece() -> Tokenizer:
    letters = sorted(set("".join(TEXTS[:5])) - set(" \n"))
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "The", *letters, *(f"##{it}" for it in letters)]
    tokenizer = Tokenizer(models.WordPiece({token: index for index, token in enumerate(tokens)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(tokens[:5])
    return tokenizer


def tekken() -> str:
    """No merge leads to ` user`, two lead to ` the`, and the last token is beyond the model's vocabulary."""
    words = ["he", " t", "th", "er", " the", "the", "ll", "re", " user", "\n\n", "e\u0301", "oW", "en", " en", " end"]
    ranked = [bytes([byte]) for byte in range(256)] + ["歪".encode()[:2], *(word.encode() for word in words)]
    special = "<unk> <s> </s> [INST] [/INST] <pad> [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [THINK] [/THINK]".split()
    sizes = {"default_vocab_size": 12 + len(ranked) - 1, "default_num_special_tokens": 12}
    encoded = [base64.b64encode(token).decode() for token in ranked]
    return json.dumps(
        {
            "config": {"pattern": TEKKEN_WORDS, "num_vocab_tokens": len(ranked), **sizes, "version": "v13"},
            "vocab": [{"rank": rank, "token_bytes": token, "token_str": None} for rank, token in enumerate(encoded)],
            "special_tokens": [{"rank": rank, "token_str": it, "is_control": True} for rank, it in enumerate(special)],
        }
    )


def saved_forms() -> dict[str, dict[str, str]]:
    """Each kind of tokenizer, whole and as an older checkpoint has it."""
    kinds = {"byte-level": byte_level(), "byte-fallback": byte_fallback(), "word-piece": word_piece()}
    forms = {kind: {"tokenizer.json": tokenizer.to_str()} for kind, tokenizer in kinds.items()}
    for kind in ["byte-level", "word-piece"]:
        with tempfile.TemporaryDirectory() as folder:
            forms[f"{kind} vocabulary"] = {Path(it).name: Path(it).read_text() for it in kinds[kind].model.save(folder)}
    forms["tekken ranks"] = {"tekken.json": tekken()}
    converted = load(forms["tekken ranks"] | {"config.json": json.dumps({"model_type": "mistral"})})
    forms["tekken"] = {"tokenizer.json": converted.backend_tokenizer.to_str()}
    return forms


# The saved form, the model's type, and the tokenizer's config.
CLASSES: list[tuple[str, str, Json]] = [
    ("byte-level", "llama", {"tokenizer_class": "PreTrainedTokenizerFast"}),
    ("byte-level", "llama", {"tokenizer_class": "GPT2Tokenizer"}),
    ("byte-level", "llama", {"tokenizer_class": "LlamaTokenizerFast"}),
    ("byte-level", "qwen2", {"tokenizer_class": "LlamaTokenizerFast"}),
    ("byte-level", "qwen3", {"unk_token": None}),
    ("byte-level", "gpt2", {"add_prefix_space": True, "add_bos_token": True}),
    ("byte-level vocabulary", "gpt2", {"add_bos_token": True}),
    ("byte-level vocabulary", "qwen2", {"tokenizer_class": "Qwen2Tokenizer"}),
    ("byte-level vocabulary", "roberta", {}),
    ("byte-fallback", "llama", {}),
    ("byte-fallback", "llama", {"tokenizer_class": "LlamaTokenizer", "legacy": False, "add_eos_token": True}),
    ("byte-fallback", "llama", {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}),
    ("byte-fallback", "llama", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
    ("byte-fallback", "mistral", {"tokenizer_class": "LlamaTokenizer", "legacy": False, "add_bos_token": False}),
    ("byte-fallback", "gemma2", {"tokenizer_class": "GemmaTokenizer"}),
    ("word-piece", "bert", {"do_lower_case": False}),
    ("word-piece vocabulary", "distilbert", {"tokenizer_class": "DistilBertTokenizer", "strip_accents": False}),
    ("byte-level", "granitemoe", {"tokenizer_class": "GPT2Tokenizer"}),
    ("byte-level", "modernbert", {"tokenizer_class": "GPT2Tokenizer"}),
    ("byte-level", "qwen3_moe", {}),
    ("tekken", "qwen3_5", {"tokenizer_class": "Qwen2Tokenizer"}),
    ("byte-fallback", "gemma3_text", {}),
    ("byte-fallback", "mixtral", {"tokenizer_class": "LlamaTokenizer"}),
    ("tekken", "mistral3", {"tokenizer_class": "LlamaTokenizerFast"}),
    ("tekken ranks", "ministral3", {"add_bos_token": True, "bos_token": "<s>", "eos_token": "</s>"}),
]


def additions(saved: Tokenizer) -> Iterator[tuple[Json, Json]]:
    """Each way of listing a fine-tune's tokens: fields for the tokenizer's config, and other files."""
    size = saved.get_vocab_size()
    own = {str(index): token.__getstate__() for index, token in saved.get_added_tokens_decoder().items()}
    chatml = ["<|im_start|>", "<|im_end|>"]
    older = {"added_tokens.json": {"<|im_end|>": size + 1, "<|im_start|>": size, "<b>": size + 2}}
    described = {
        str(size + 1): {"content": "<|im_end|>", "special": True, "normalized": False, "rstrip": True},
        str(size): {"content": "<|im_start|>", "special": False, "normalized": False},
        str(size + 2): {"content": "<extra>", "lstrip": True},
    }
    token_map = {"eos_token": {"content": "<|im_end|>", "normalized": False}, "additional_special_tokens": chatml[:1]}
    yield {}, {}
    yield {"added_tokens_decoder": own | described, "eos_token": "<|im_end|>"}, {}
    yield {}, older
    yield {"eos_token": "</s>"}, {**older, "special_tokens_map.json": token_map}
    yield {"added_tokens_decoder": own, "eos_token": "</s>"}, {**older, "special_tokens_map.json": token_map}
    yield {"additional_special_tokens": chatml, "pad_token": "[PAD]"}, {}
    yield {"extra_special_tokens": {"turn_token": "<|im_start|>"}, "end_token": "<|im_end|>"}, {}


def load(files: dict[str, str]) -> transformers.PreTrainedTokenizerBase:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            (Path(folder) / name).write_text(content)
        tokenizer: transformers.PreTrainedTokenizerBase = transformers.AutoTokenizer.from_pretrained(folder)
        return tokenizer


def record_tokenizers(forms: dict[str, dict[str, str]]) -> Iterator[Json]:
    for form, model_type, config in CLASSES:
        for fields, others in additions(Tokenizer.from_str(forms[form.split()[0]]["tokenizer.json"])):
            files = {"config.json": {"model_type": model_type}, "tokenizer_config.json": config | fields, **others}
            tokenizer = load(forms[form] | {name: json.dumps(content) for name, content in files.items()})
            ids = [tokenizer(text, add_special_tokens=False).input_ids for text in TEXTS]
            yield {
                "form": form,
                "files": files,
                "ids": [" ".join(map(str, row)) for row in ids],
                "framed": tokenizer("a").input_ids,
                "eos": tokenizer.eos_token_id,
                "decoded": tokenizer.decode(sum(ids[2:4], []), skip_special_tokens=True),
            }


def record_templates(files: dict[str, str], messages: list[Json]) -> Iterator[Json]:
    """A template that `transformers` refuses has no text."""
    tokenizer = load(files)
    cases: list[tuple[str, Json]] = [(template, KWARGS) for template in templates.idioms() + templates.FAMILIES]
    for template, kwargs in [*cases, (templates.THINKING, {"enable_thinking": True})]:
        variables: Json = {"enable_thinking": False, **kwargs}
        try:
            text = tokenizer.apply_chat_template(
                messages, chat_template=template, tokenize=False, add_generation_prompt=True, **variables
            )
        except Exception:  # noqa: BLE001
            text = None
        yield {"template": template, "kwargs": kwargs, "text": text}


def record_families(files: dict[str, str]) -> Iterator[Json]:
    """Each family's template with and without a persona, with either speaker last, and with thinking on and off."""
    tokenizer, today = load(files), time.strftime("%d %B %Y")
    personas = [[], *([{"role": "system", "content": text}] for text in ["Be Mara. ", "Be Mara. /think"])]
    for name, template in templates.NEWER_FAMILIES.items():
        cases = []
        for persona, turns, thinks in itertools.product(personas, [MESSAGES, MESSAGES[:2]], [False, True]):
            messages = persona + turns
            given: list[Json] = messages
            if template == templates.ONLY_PARTS:
                given = [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in messages]
            text = tokenizer.apply_chat_template(
                given, chat_template=template, tokenize=False, add_generation_prompt=True, enable_thinking=thinks
            )
            cases.append({"messages": messages, "thinks": thinks, "text": str(text).replace(today, "<today>")})
        yield {"name": name, "template": template, "cases": cases}


def record() -> Json:
    forms = saved_forms()
    config = {"tokenizer_class": "LlamaTokenizer", "sep_token": "<sep>", "image_token": "<image>"}
    return {
        "forms": forms,
        "texts": TEXTS,
        "tokenizers": list(record_tokenizers(forms)),
        "template_config": config,
        "messages": MESSAGES,
        "families": list(record_families(forms["byte-fallback"] | {"tokenizer_config.json": json.dumps(config)})),
        "templates": list(
            record_templates(forms["byte-fallback"] | {"tokenizer_config.json": json.dumps(config)}, MESSAGES)
        ),
    }
