"""Adapters of the tiny checkpoints, as `peft` saves them, and what it computes with each."""

import json
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from outputs import Json, rounded
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

TEXT = "The new <tool> said: No, the answer is 1."
ATTENTION = ["q_proj", "v_proj"]
TABLES = ["embed_tokens", "lm_head"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def store_experts_apart(folder: Path) -> None:
    """Rewrites an adapter of Mixtral as `transformers` 4 had it, with a linear layer for each expert's matrices."""
    config = json.loads((folder / "adapter_config.json").read_text())
    config |= {"target_modules": [*ATTENTION, "gate", "w1", "w2", "w3"], "target_parameters": None}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    shapes = {"gate": (5, 20)}
    for expert in range(5):
        shapes |= {f"experts.{expert}.w{index}": (20, 36) if index == 2 else (36, 20) for index in [1, 2, 3]}
    tensors = load_file(folder / "adapter_model.safetensors")
    for layer in range(2):
        for module, (rows, columns) in shapes.items():
            name = f"base_model.model.model.layers.{layer}.block_sparse_moe.{module}"
            tensors[f"{name}.lora_A.weight"] = 0.2 * torch.randn(config["r"], columns)
            tensors[f"{name}.lora_B.weight"] = 0.2 * torch.randn(rows, config["r"])
    save_file(tensors, folder / "adapter_model.safetensors")


@dataclass
class Tuning:
    base: str
    options: dict[str, Any] = field(default_factory=dict)
    adds_token: bool = False
    # The class that is trained, if it is not the usual one for the task.
    architecture: str | None = None
    # Changes the saved files, which `peft` then loads.
    rewrite: Callable[[Path], None] | None = None


# llama-3 and gpt2 tie their heads to their embeddings, and llama-linear has biases and a head of its own.
ADAPTERS = {
    "lora": Tuning("llama-3", {"target_modules": "all-linear"}),
    "patterns": Tuning(
        "llama-3",
        {"target_modules": ["q_proj", "v_proj", "up_proj"], "use_rslora": True}
        | {"rank_pattern": {"layers.1.self_attn.q_proj": 5, "v_proj": 1}, "alpha_pattern": {r"^model\.layers\.0.*": 1}},
    ),
    "dora": Tuning("llama-linear", {"target_modules": "all-linear", "use_dora": True}),
    "biases-and-norms": Tuning("llama-linear", {"bias": "all", "modules_to_save": ["input_layernorm", "model.norm"]}),
    "gpt2": Tuning("gpt2", {"target_modules": ["c_attn", "c_fc", "c_proj"], "fan_in_fan_out": True}),
    "tables": Tuning("llama-3", {"target_modules": TABLES}),
    "tied-tables": Tuning("llama-3", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved-head": Tuning("llama-3", {"modules_to_save": ["lm_head"]}),
    "saved-embedding": Tuning("llama-3", {"modules_to_save": ["embed_tokens"]}),
    "saved-tied": Tuning("llama-3", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "resized": Tuning("llama-3", adds_token=True),
    "resized-saved": Tuning("llama-3", {"modules_to_save": TABLES}, adds_token=True),
    "resized-tables": Tuning("llama-linear", {"target_modules": TABLES}, adds_token=True),
    "token-rows": Tuning("llama-3", {"trainable_token_indices": [-1, 20]}, adds_token=True),
    "token-rows-saved-head": Tuning(
        "llama-linear", {"trainable_token_indices": {"embed_tokens": [-1]}, "modules_to_save": ["lm_head"]}, True
    ),
    "reward": Tuning("llama-linear", {"task_type": "SEQ_CLS"}),
    "hybrid": Tuning(
        "qwen3.5",
        {"target_modules": "all-linear", "rank_pattern": {"language_model.layers.1.self_attn.q_proj": 2}}
        | {"alpha_pattern": {r"^model\.language_model\.layers\.0.*": 9}}
        | {"trainable_token_indices": {"language_model.embed_tokens": [7, 20]}},
        architecture="Qwen3_5ForConditionalGeneration",
    ),
    "hybrid-reward": Tuning("qwen3.5", {"task_type": "SEQ_CLS", "target_modules": ["in_proj_qkv", "q_proj"]}),
    "multimodal-saved": Tuning(
        "gemma3-multimodal", {"modules_to_save": ["language_model.embed_tokens", "language_model.norm"]}
    ),
    "experts": Tuning(
        "qwen3.5-moe",
        {"target_modules": ["shared_expert_gate", "up_proj"], "target_parameters": [*EXPERTS, "mlp.gate.weight"]}
        | {"rank_pattern": {"experts.down_proj": 2}, "alpha_pattern": {"gate.weight": 2}},
    ),
    "experts-apart": Tuning("mixtral", rewrite=store_experts_apart),
    "experts-granite": Tuning("granite-moe", {"target_parameters": [*EXPERTS, "router.weight"], "r": 2}),
    "experts-reward": Tuning("mixtral", {"task_type": "SEQ_CLS", "target_modules": ["gate", "w1", "w3"], "r": 2}),
}


def load(base: Path, tuning: Tuning) -> transformers.PreTrainedModel:
    config, loader = transformers.AutoConfig.from_pretrained(base), tuning.architecture or "AutoModelForCausalLM"
    if tuning.options.get("task_type") == "SEQ_CLS":
        config.num_labels, loader = 1, "AutoModelForSequenceClassification"
    model: transformers.PreTrainedModel = getattr(transformers, loader).from_pretrained(
        base, dtype=torch.float32, config=config
    )
    return model


def write(folder: Path, tuning: Tuning) -> Json:
    base = folder.parents[1] / "tiny" / tuning.base
    tokenizer, is_reward = AutoTokenizer.from_pretrained(base), tuning.options.get("task_type") == "SEQ_CLS"
    model = load(base, tuning)
    if tuning.adds_token:
        tokenizer.add_tokens(["<tool>"])
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    # The new token's id stands as -1 in the table above.
    options = json.loads(json.dumps(tuning.options).replace("[-1", f"[{len(tokenizer) - 1}"))
    config = peft.LoraConfig(
        **{"r": 3, "lora_alpha": 5, "target_modules": ATTENTION, "task_type": "CAUSAL_LM", **options}
    )
    tuned: peft.PeftModel = peft.get_peft_model(model, config).eval()
    for parameter in tuned.parameters():
        parameter.add_(parameter.requires_grad * 0.15 * torch.randn_like(parameter))
    tuned.save_pretrained(str(folder))
    (folder / "README.md").unlink()
    if tuning.rewrite:
        tuning.rewrite(folder)
        tuned = peft.PeftModel.from_pretrained(load(base, tuning), folder).eval()
    if tuning.adds_token:
        tokenizer.save_pretrained(folder)
    saved = json.loads((folder / "adapter_config.json").read_text())
    saved |= {"base_model_name_or_path": f"tiny/{tuning.base}"}
    for targets in [saved["target_modules"], saved["target_parameters"]]:
        if isinstance(targets, list):
            targets.sort()
    (folder / "adapter_config.json").write_text(json.dumps(saved, sort_keys=True) + "\n")

    if is_reward:
        messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": TEXT}]
        ids = tokenizer.apply_chat_template(messages, return_dict=False)
        return {"candidate": TEXT, "reward": rounded(tuned(torch.tensor([ids])).logits[0])}
    ids = tokenizer(TEXT).input_ids
    logprobs = tuned(torch.tensor([ids])).logits[0, :-1, : len(tokenizer)].log_softmax(-1)
    own = logprobs[range(len(ids) - 1), ids[1:]]
    return {
        "prompts": [{"text": TEXT, "ids": ids, "logprobs": rounded(own), "highest": rounded(logprobs.max(-1).values)}]
    }


def write_all(root: Path) -> Iterator[tuple[str, Json]]:
    shutil.rmtree(root, ignore_errors=True)
    for seed, (name, tuning) in enumerate(ADAPTERS.items()):
        torch.manual_seed(seed)
        yield name, write(root / name, tuning)
