#!/usr/bin/env python3
"""Write a checkpoint of Qwen3.5-0.8B's shape with random weights, for timing where the real one cannot be had.

pip install torch transformers
python tests/benchmarks/random_qwen3_5.py FOLDER
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

VOCABULARY = 248_320
SHAPE: dict[str, Any] = {
    "vocab_size": VOCABULARY,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "max_position_embeddings": 262_144,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def write_tokenizer(folder: Path) -> None:
    """SmolLM2's, filled up with unused tokens, so that the sampler reads as many logits as in the real model."""
    transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {f"unused{index}": index for index in range(len(vocabulary), VOCABULARY)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def main() -> None:
    folder = Path(sys.argv[1])
    torch.manual_seed(0)
    transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**SHAPE)).bfloat16().save_pretrained(folder)
    write_tokenizer(folder)


if __name__ == "__main__":
    main()
