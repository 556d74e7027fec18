"""Decision 2.0 in PyTorch, written from the description of its public runtime, and tiny random packages of it.

The backbones are those of `transformers`. Each question runs alone and whole, with no cache.
"""

import json
import math
import shutil
from collections.abc import Iterator
from pathlib import Path

import peft
import torch
import transformers
from outputs import Json
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

Model = transformers.PreTrainedModel

# Rows of 32 can be quantized to int4.
WIDTH, HEAD_SIZE, VOCABULARY, LIMIT = 32, 12, 420, 1024
SIZES: Json = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 4096,
}
HYBRID: Json = {
    **SIZES,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5}
    | {"mrope_section": [2, 1, 1]},
}
VISION: Json = {"depth": 1, "hidden_size": 4, "intermediate_size": 4, "num_heads": 1, "out_hidden_size": WIDTH}
VISION |= {"patch_size": 2, "num_position_embeddings": 4}
QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CLOSING = "\n\nSelect the single option best supported by the context and instructions.\nDecision:"
TEMPERATURES = {"choice": 1.7, "noul": 0.6, "score": 2.5}
OFFSETS = {"3": [0.4, -0.3, 0.1]}

QUESTIONS: dict[str, Json] = {
    "late": {"type": "noul", "instructions": "Was it late?"},
    "angry": {"type": "noul", "criteria": {"true": "The customer is angry"}},
    "team": {
        "type": "choice",
        "instructions": "Which team should reply?",
        "criteria": {"shipping": 'Parcels, "lost" or late', "billing": None, "歪": {"z": [1.0, 1e-5], "a": True}},
    },
    "tag": {"type": "choice", "choices": [{"key": f"tag {number}"} for number in range(20)]},
    "urgency": {"type": "score", "instructions": {"ask": "How urgent?"}, "criteria": ["Low", ["Medium"], "High"]},
    "stars": {"type": "score", "instructions": "How many stars?", "levels": ["1", "2", "3", "4", "5"]},
}
STATES = [
    "",
    {"note": "café\n😀 <|endoftext|>", "days": 0.30000000000000004, "id": 10**25, "Items": [1e16, None]},
    # This crosses a step of the engine, and several chunks of the recurrence.
    "The parcel came nine days late, and the box was wet. " * 14 + " \n",
]


def spelled(value: object) -> str:
    return json.dumps(value, sort_keys=True, ensure_ascii=False, separators=(",", ":"))


def as_text(value: object) -> str:
    return value if isinstance(value, str) else spelled(value)


def options_of(question: Json) -> Json:
    criteria = question.get("criteria") or question.get("levels") or {}
    if question["type"] == "score":
        return {str(level): description for level, description in enumerate(criteria)}
    if question["type"] == "noul":
        return {"false": criteria.get("false") or "No", "true": criteria.get("true") or "Yes"}
    return dict(criteria) or {choice["key"]: choice.get("description") for choice in question["choices"]}


def segments_of(state: object, question: Json) -> list[str]:
    instructions = as_text(question.get("instructions", "Choose the best matching option."))
    start = f"Context:\n{as_text(state)}\n\nTask type: {question['type']}\nQuestion:\n{instructions}\nOptions:"
    options = [spelled({"key": key, "description": text}) for key, text in options_of(question).items()]
    return [start, *(f"\n<option>\n{option}\n</option>" for option in options), CLOSING]


def head_logits(head: dict[str, torch.Tensor], options: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    options, query = (
        torch.nn.functional.layer_norm(states, [WIDTH], head[f"{side}_norm.weight"], head[f"{side}_norm.bias"])
        for side, states in [("candidate", options), ("query", query)]
    )
    products = (options @ head["key.weight"].T) @ (head["query.weight"] @ query) / math.sqrt(HEAD_SIZE)
    hidden = options @ head["candidate_mlp.weight"].T + head["candidate_mlp.bias"] + head["query_mlp.weight"] @ query
    return products + torch.nn.functional.gelu(hidden) @ head["scalar.weight"][0]


def answer(question: Json, logits: torch.Tensor) -> Json:
    options, chances = options_of(question), logits.double().softmax(0)
    if question["type"] == "noul":
        return {"type": "noul", "noul": chances[1].item()}
    count, best = len(options), int(chances.argmax())
    listed = {"type": question["type"], "probabilities": dict(zip(options, chances.tolist(), strict=True))}
    if question["type"] == "choice":
        confidence = (chances[best].item() - 1 / count) / (1 - 1 / count)
        return {**listed, "choice": list(options)[best], "confidence": confidence}
    levels = torch.arange(count).double()
    spread = (chances @ (levels - best).abs() / (levels - levels.mean()).abs().mean()).item()
    legend = {key: as_text(description) for key, description in options.items()}
    return {**listed, "score": (chances @ levels).item(), "confidence": max(0.0, 1 - spread), "legend": legend}


def respond(
    backbone: torch.nn.Module, head: dict[str, torch.Tensor], tokenizer: Tokenizer, state: object, calibrated: bool
) -> Json:
    answers, input_tokens = {}, 0
    for name, question in QUESTIONS.items():
        parts = [tokenizer.encode(text, add_special_tokens=False).ids for text in segments_of(state, question)]
        ends = torch.tensor([len(part) for part in parts]).cumsum(0) - 1
        tokens = torch.tensor([[token for part in parts for token in part]])
        states = backbone(input_ids=tokens, use_cache=False).last_hidden_state[0]
        logits = head_logits(head, states[ends[1:-1]], states[-1])
        if calibrated and question["type"] == "score" and str(len(logits)) in OFFSETS:
            logits += torch.tensor(OFFSETS[str(len(logits))])
        answers[name] = answer(question, logits / TEMPERATURES[question["type"]] if calibrated else logits)
        input_tokens += tokens.numel()
    return {"answers": answers, "input_tokens": input_tokens}


def trained_tokenizer() -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    steps = [pre_tokenizers.Split(Regex(QWEN_SPLIT), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=["<|endoftext|>"], initial_alphabet=alphabet, show_progress=False
    )
    # Trained on whole prompts, it has tokens that would span two segments.
    tokenizer.train_from_iterator(["".join(segments_of("A parcel.", it)) for it in QUESTIONS.values()], trainer)
    return tokenizer


def randomised(model: Model) -> Model:
    """The usual start has zero biases and unit norms, which would hide a fault in either."""
    for parameter in model.parameters():
        parameter.normal_(float(bool((parameter == 1).all())), 0.25)
    return model


def saved(model: Model, folder: Path, shard_size: str = "1GB") -> Model:
    """Saves the weights in bfloat16, and returns the model as it is read back in float32."""
    model.bfloat16().save_pretrained(folder, max_shard_size=shard_size)
    return type(model).from_pretrained(folder, dtype=torch.float32)


def backbones(root: Path) -> Iterator[tuple[str, str, torch.nn.Module]]:
    """Writes each package's backbone or adapter, and yields its name, its family and the model."""
    dense = transformers.Qwen3Model(transformers.Qwen3Config(**SIZES, num_hidden_layers=2, tie_word_embeddings=False))
    yield "qwen3", "qwen3", saved(randomised(dense), root / "qwen3/backbone")
    hybrid = transformers.Qwen3_5TextModel(transformers.Qwen3_5TextConfig(**HYBRID))
    yield "qwen3.5", "qwen3.5", saved(randomised(hybrid), root / "qwen3.5/backbone", "50KB")

    config = transformers.Qwen3_5Config(text_config=HYBRID, vision_config=VISION)
    base = saved(randomised(transformers.Qwen3_5ForConditionalGeneration(config)), root / "base")
    lora = peft.LoraConfig(r=2, lora_alpha=4, target_modules=["q_proj", "in_proj_qkv", "out_proj", "down_proj"])
    tuned = peft.get_peft_model(base.model.language_model, lora).eval()
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.normal_(0, 0.2)
    tuned.peft_config["default"].base_model_name_or_path = None
    tuned.save_pretrained(str(root / "adapter/adapter"), save_embedding_layers=False)
    (root / "adapter/adapter/README.md").unlink()
    yield "adapter", "qwen3.5", tuned


def random_head() -> dict[str, torch.Tensor]:
    norms = {f"{side}_norm.{part}": [WIDTH] for side in ["candidate", "query"] for part in ["weight", "bias"]}
    matrices = {f"{name}.weight": [HEAD_SIZE, WIDTH] for name in ["key", "query", "candidate_mlp", "query_mlp"]}
    shapes = norms | matrices | {"candidate_mlp.bias": [HEAD_SIZE], "scalar.weight": [1, HEAD_SIZE]}
    return {name: 0.2 * torch.randn(shape) + name.endswith("norm.weight") for name, shape in shapes.items()}


def small_files(name: str, family: str, calibrated: bool) -> dict[str, Json]:
    manifest: Json = {"schema": "dev2-package-manifest/1", "profile": "qwen-full", "max_input_tokens": LIMIT}
    manifest |= {"identity": {"model_sha256": "a" * 64}, "calibration": None}
    files: dict[str, Json] = {
        "config.json": {"decision_format": "vllm-sr-decision", "format_version": 2, "package_schema": "dev2-package/1"}
        | {"model_type": "decision2", "architectures": ["Decision2Model"]}
        | {"auto_map": {"AutoModel": "modeling_decision2.Decision2Model"}},
        "decision_config.json": {
            "architecture": f"{family}-text-endpoints-global-query-shared-bilinear-mlp",
            "prompt_version": "decision2-segmented-options-global-query-v1",
            "head_variant": "shared",
            "head_dim": HEAD_SIZE,
            "checkpoint_format": "peft-lora/1" if name == "adapter" else "full",
        },
        "tokenizer_config.json": {"eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>"},
        "MODEL_MANIFEST.json": manifest,
    }
    if name == "adapter":
        manifest |= {"profile": "qwen-adapter", "base": {"repo_id": "org/base", "revision": "0" * 40}}
    if calibrated:
        manifest |= {"calibration": {"file": "calibration.json"}, "score_bias": {"offsets": OFFSETS}}
        files["calibration.json"] = {"calibration_version": "decision2-per-type-temperature/1"}
        files["calibration.json"] |= {"model_sha256": "a" * 64, "temperature_by_type": TEMPERATURES}
    return files


def record(root: Path) -> Json:
    shutil.rmtree(root, ignore_errors=True)
    torch.manual_seed(0)
    tokenizer, responses = trained_tokenizer(), {}
    for name, family, backbone in backbones(root):
        head, calibrated = random_head(), name == "qwen3"
        save_file(head, root / name / "decision_head.safetensors")
        tokenizer.save(str(root / name / "tokenizer.json"), pretty=False)
        for file, content in small_files(name, family, calibrated).items():
            (root / name / file).write_text(json.dumps(content) + "\n")
        responses[name] = [respond(backbone, head, tokenizer, state, calibrated) for state in STATES]
    # The bodies are kept as text, since reading and writing their JSON again could change its numbers.
    bodies = [json.dumps({"state": state, "questions": QUESTIONS}) for state in STATES]
    return {"bodies": bodies, "responses": responses}
