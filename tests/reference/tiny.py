"""Tiny random checkpoints of every supported family, as `transformers` saves them."""

import copy
import json
import shutil
import string
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import templates
import text
import torch
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}[{{ message.role }}]\n{{ message.content | trim }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{% endif %}"
)
LETTERS = [*string.ascii_letters, *string.digits, *".,:!?'[]"]
PAD = 1


def merges(space: str) -> list[tuple[str, str]]:
    return [(space, "t"), ("h", "e"), (space + "t", "he"), (space, "a"), ("e", "r"), (space, "1"), ("N", "o")]


def vocabulary(space: str, newline: str) -> dict[str, int]:
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", space, newline, *LETTERS, *map("".join, merges(space))]
    return {token: index for index, token in enumerate(tokens)}


def sentence_pieces(folder: Path, template: str | None = TEMPLATE, markers: Sequence[str] = ()) -> None:
    tokenizer = Tokenizer(models.BPE(vocabulary("▁", "\n"), merges("▁"), unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.add_special_tokens(["<s>", "<pad>", "</s>", *markers])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps({**config, "chat_template": template}))


def byte_pairs(folder: Path, **config: str) -> None:
    """Only `vocab.json` and `merges.txt`, as older GPT-2 and RoBERTa checkpoints have."""
    (folder / "vocab.json").write_text(json.dumps(vocabulary("Ġ", "Ċ")))
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *map(" ".join, merges("Ġ"))]) + "\n")
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def gpt2_pairs(folder: Path) -> None:
    byte_pairs(folder, bos_token="</s>", eos_token="</s>", unk_token="</s>")


def qwen_pairs(folder: Path, template: str = templates.CHATML) -> None:
    """As in Qwen3, the tags of a thought are added tokens, but not special ones."""
    byte_pairs(folder, eos_token="</s>", unk_token="</s>", pad_token="<pad>", bos_token="<s>", chat_template=template)
    tokenizer = transformers.Qwen2Tokenizer.from_pretrained(folder).backend_tokenizer
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in ["<think>", "</think>"]])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)


def thinking_pairs(folder: Path) -> None:
    qwen_pairs(folder, templates.THINKING)


def header_pieces(folder: Path) -> None:
    sentence_pieces(folder, templates.HEADERS, ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"])


def gemma_pieces(folder: Path) -> None:
    sentence_pieces(folder, templates.NO_SYSTEM, ["<start_of_turn>", "<end_of_turn>"])


def mistral_pieces(folder: Path) -> None:
    tokenizer = text.byte_fallback()
    tokenizer.add_special_tokens(["[INST]", "[/INST]"])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    config = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps({**config, "chat_template": templates.LAST_INSTRUCTION}))


def word_pieces(folder: Path, lower: bool = True) -> None:
    """Only `vocab.txt`."""
    letters = [*string.ascii_lowercase, *"1479"]
    tokens = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "the", "The", *".,:?", *letters]
    (folder / "vocab.txt").write_text("\n".join([*tokens, *(f"##{letter}" for letter in letters)]) + "\n")
    (folder / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": lower}))


def framed_pairs(folder: Path) -> None:
    """As in ModernBERT, a byte-level tokenizer frames its texts as BERT's does, and gives no token types."""
    tokenizer = Tokenizer(models.BPE(vocabulary("Ġ", "Ċ"), merges("Ġ"), unk_token="<unk>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    tokenizer.add_special_tokens(["<s>", "<pad>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


@dataclass
class Tiny:
    architecture: str
    config: dict[str, Any]
    tokenizer: Callable[[Path], None] = sentence_pieces
    dtype: torch.dtype = torch.bfloat16
    shard_size: str = "1GB"
    # Whether tensors keep the names that they have in memory, where experts are fused.
    as_in_memory: bool = False


# No size is a multiple of a kernel's tile, and `head_dim` is not `hidden_size / heads`.
SIZES = {"hidden_size": 20, "intermediate_size": 36, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = {**SIZES, "num_key_value_heads": 1, "head_dim": 12, "max_position_embeddings": 1024}
GPT2 = {"n_embd": 20, "n_inner": 36, "n_layer": 2, "n_head": 2, "n_positions": 400}
ENCODER = {**SIZES, "max_position_embeddings": 400}
# The layers are global, local, global and local, and the sizes divide into int4's groups.
MODERNBERT: dict[str, Any] = {
    **ENCODER,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 4,
    "local_attention": 42,
}
MODERNBERT |= {"global_attn_every_n_layers": 2, "global_rope_theta": 900.0, "local_rope_theta": 30.0}
MODERNBERT |= {"cls_token_id": 0, "sep_token_id": 2}
BIASES = {"norm_bias": True, "attention_bias": True, "mlp_bias": True, "classifier_bias": True}
DISTILBERT = {"dim": 20, "hidden_dim": 36, "n_layers": 2, "n_heads": 2, "max_position_embeddings": 400}
ROOMY = {"vocab_size": len(vocabulary(" ", "\n")) + 4}
GEMMA2 = {**DECODER, "sliding_window": 21, "query_pre_attn_scalar": 5, "attn_logit_softcapping": 2.0}


def rope(kind: str, **parameters: float) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, **parameters}}


LLAMA3 = rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64)
YARN = rope("yarn", original_max_position_embeddings=256)
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
GRANITE = {**DECODER, "embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.2}
GRANITE |= {"logits_scaling": 1.5, "rms_norm_eps": 0.01}
QWEN3_MOE = {**DECODER, **ROOMY, **EXPERTS, "moe_intermediate_size": 12}
QWEN3_5 = {
    **DECODER,
    **ROOMY,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [1, 1, 1]},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 6, "linear_value_head_dim": 34},
}
QWEN3_5_MOE = {**QWEN3_5, "num_experts": 5, "num_experts_per_tok": 3}
QWEN3_5_MOE |= {"moe_intermediate_size": 12, "shared_expert_intermediate_size": 18}
GEMMA3 = {
    **DECODER,
    **ROOMY,
    **{"num_hidden_layers": 3, "sliding_window_pattern": 3, "sliding_window": 21, "query_pre_attn_scalar": 5},
    "rope_parameters": {
        "full_attention": rope("linear")["rope_parameters"],
        "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
    },
}
MINISTRAL3 = {**DECODER, **rope("yarn", factor=32.0, original_max_position_embeddings=32, llama_4_scaling_beta=0.3)}
TOKENS = {"vocab_size": len(vocabulary(" ", "\n")), "bos_token_id": 0, "pad_token_id": PAD, "eos_token_id": 2}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
TOWER |= {"image_size": 4, "patch_size": 2}
QWEN_TOWER = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "patch_size": 2}
QWEN_TOWER |= {"out_hidden_size": 20, "num_position_embeddings": 4}


def multimodal(text_config: dict[str, Any], tower: dict[str, int], **outer: int) -> dict[str, Any]:
    return {"text_config": {**TOKENS, **text_config}, "vision_config": dict(tower), **outer}


CHECKPOINTS = {
    "llama-3": Tiny("LlamaForCausalLM", {**DECODER, **LLAMA3, "tie_word_embeddings": True}),
    "llama-linear": Tiny(
        "LlamaForCausalLM", {**DECODER, **rope("linear"), "attention_bias": True, "mlp_bias": True}, dtype=torch.float16
    ),
    "llama-yarn": Tiny("LlamaForCausalLM", {**DECODER, **YARN, **ROOMY}, header_pieces),
    "mistral": Tiny(
        "MistralForCausalLM",
        {**DECODER, "hidden_size": 40, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
        | {"sliding_window": 21, "vocab_size": text.byte_fallback().get_vocab_size() + 2},
        mistral_pieces,
        shard_size="50KB",
    ),
    "qwen2": Tiny(
        "Qwen2ForCausalLM",
        {**DECODER, "vocab_size": 100, "use_sliding_window": True, "sliding_window": 32, "max_window_layers": 1},
        qwen_pairs,
    ),
    "qwen3": Tiny("Qwen3ForCausalLM", {**DECODER, **ROOMY, "tie_word_embeddings": True}, thinking_pairs, torch.float32),
    "gemma2": Tiny("Gemma2ForCausalLM", {**GEMMA2, **ROOMY, "final_logit_softcapping": 3.0}, gemma_pieces),
    "gpt2": Tiny("GPT2LMHeadModel", {**GPT2, "scale_attn_by_inverse_layer_idx": True}, gpt2_pairs),
    "llama-reward": Tiny("LlamaForSequenceClassification", {**DECODER, "num_labels": 1, "pad_token_id": 2}),
    "mistral-classifier": Tiny("MistralForSequenceClassification", {**DECODER, "num_labels": 3}),
    "qwen2-reward": Tiny("Qwen2ForSequenceClassification", {**DECODER, **ROOMY, "num_labels": 2}, qwen_pairs),
    "qwen3-reward": Tiny("Qwen3ForSequenceClassification", {**DECODER, **ROOMY, "num_labels": 1}, thinking_pairs),
    "gemma2-reward": Tiny(
        "Gemma2ForSequenceClassification", {**GEMMA2, "num_labels": 1}, lambda folder: sentence_pieces(folder, None)
    ),
    "gpt2-reward": Tiny("GPT2ForSequenceClassification", {**GPT2, "num_labels": 2}, gpt2_pairs),
    "bert": Tiny(
        "BertForSequenceClassification",
        {**ENCODER, "num_labels": 3, "problem_type": "multi_label_classification"},
        lambda folder: word_pieces(folder, lower=False),
    ),
    "bert-reward": Tiny("BertForSequenceClassification", {**ENCODER, "num_labels": 1}, word_pieces, torch.float16),
    "distilbert": Tiny("DistilBertForSequenceClassification", {**DISTILBERT, "num_labels": 2}, word_pieces),
    "roberta": Tiny("RobertaForSequenceClassification", {**ENCODER, "num_labels": 1, "type_vocab_size": 1}, byte_pairs),
    "llama-dynamic": Tiny("LlamaForCausalLM", {**DECODER, **rope("dynamic")}),
    "ministral": Tiny(
        "MinistralForCausalLM",
        {**DECODER, "sliding_window": 21, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "smollm3": Tiny("SmolLM3ForCausalLM", {**DECODER, "no_rope_layer_interval": 2}),
    "smollm3-reward": Tiny("SmolLM3ForSequenceClassification", {**DECODER, "no_rope_layers": [0, 1], "num_labels": 1}),
    "mistral-small-3": Tiny(
        "Mistral3ForConditionalGeneration",
        multimodal({**DECODER, "model_type": "mistral", "sliding_window": None}, TOWER, tie_word_embeddings=False),
    ),
    "ministral3": Tiny(
        "Mistral3ForConditionalGeneration", multimodal({**MINISTRAL3, "model_type": "ministral3"}, TOWER)
    ),
    "ministral3-reward": Tiny("Ministral3ForSequenceClassification", {**MINISTRAL3, "num_labels": 1}),
    "gemma3": Tiny("Gemma3ForCausalLM", GEMMA3, gemma_pieces),
    "gemma3-multimodal": Tiny(
        "Gemma3ForConditionalGeneration", multimodal(GEMMA3, TOWER, mm_tokens_per_image=4), gemma_pieces
    ),
    "gemma3-reward": Tiny("Gemma3TextForSequenceClassification", {**GEMMA3, "num_labels": 1}),
    "mixtral": Tiny("MixtralForCausalLM", {**DECODER, **EXPERTS}),
    "mixtral-reward": Tiny(
        "MixtralForSequenceClassification", {**DECODER, **EXPERTS, "num_labels": 1}, as_in_memory=True
    ),
    "qwen3-moe": Tiny("Qwen3MoeForCausalLM", {**QWEN3_MOE, "mlp_only_layers": [0]}, thinking_pairs),
    "qwen3-moe-reward": Tiny(
        "Qwen3MoeForSequenceClassification", {**QWEN3_MOE, "norm_topk_prob": True, "num_labels": 1}, thinking_pairs
    ),
    "granite": Tiny("GraniteForCausalLM", GRANITE),
    "granite-moe": Tiny("GraniteMoeForCausalLM", {**GRANITE, **EXPERTS, "tie_word_embeddings": True}),
    "granite-moe-shared": Tiny(
        "GraniteMoeSharedForCausalLM", {**GRANITE, **EXPERTS, "shared_intermediate_size": 18}, as_in_memory=True
    ),
    "qwen3.5": Tiny("Qwen3_5ForConditionalGeneration", multimodal(QWEN3_5, QWEN_TOWER), thinking_pairs),
    "qwen3.5-moe": Tiny("Qwen3_5MoeForCausalLM", QWEN3_5_MOE, thinking_pairs, as_in_memory=True),
    "qwen3.5-reward": Tiny(
        "Qwen3_5ForSequenceClassification", multimodal(QWEN3_5, QWEN_TOWER, num_labels=1), thinking_pairs
    ),
    "modernbert-reward": Tiny(
        "ModernBertForSequenceClassification",
        {**MODERNBERT, "num_labels": 1, "classifier_pooling": "mean"},
        framed_pairs,
    ),
    "modernbert": Tiny(
        "ModernBertForSequenceClassification",
        {**MODERNBERT, **BIASES, **SIZES, "num_labels": 3, "classifier_activation": "silu"},
        framed_pairs,
    ),
    "modernbert-base": Tiny("ModernBertForMaskedLM", {**MODERNBERT, "classifier_pooling": "mean"}, framed_pairs),
}


def write_all(root: Path) -> Iterator[Path]:
    shutil.rmtree(root, ignore_errors=True)
    for seed, (name, tiny) in enumerate(CHECKPOINTS.items()):
        architecture = getattr(transformers, tiny.architecture)
        config = tiny.config if "text_config" in tiny.config else {**TOKENS, **tiny.config}
        model = architecture(architecture.config_class(**copy.deepcopy(config)))
        # The usual start has zero biases and unit norms, which would hide a fault in either.
        torch.manual_seed(seed)
        for parameter in model.parameters():
            starts_at_one = bool((parameter == 1).all())
            parameter.normal_(float(starts_at_one), 0.25)
        # A quick decay would hide what a recurrent state carries from one step to the next.
        for tensor, parameter in model.named_parameters():
            if tensor.endswith("A_log"):
                parameter.sub_(torch.linspace(0, 6, len(parameter)))
        model.to(tiny.dtype).save_pretrained(
            root / name, max_shard_size=tiny.shard_size, save_original_format=not tiny.as_in_memory
        )
        tiny.tokenizer(root / name)
        yield root / name
