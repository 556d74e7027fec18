"""Makes models and artifacts, for tests in which another engine reads them."""

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

import torch
from replica import GAUNTLET, ROOT, serving
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedModel,
)

Loader = type[AutoModelForCausalLM] | type[AutoModelForSequenceClassification]

TINY = ROOT / "tests/data/tiny"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The lighthouse keeper read the letter twice, then climbed the stairs and lit the lamp as he had for 30 years."


@torch.no_grad()
def write_wide(
    folder: Path, like: str, loader: Loader = AutoModelForCausalLM, wide: int = 160, **changes: object
) -> PreTrainedModel:
    """A tiny model whose rows divide into groups."""
    config = AutoConfig.from_pretrained(TINY / like, hidden_size=128, intermediate_size=wide, **changes)
    config.head_dim = 64
    for width in ["moe_intermediate_size", "shared_expert_intermediate_size"]:
        if hasattr(config, width):
            setattr(config, width, wide)
    torch.manual_seed(1)
    model: PreTrainedModel = loader.from_config(config, dtype=torch.float32)  # type: ignore[no-untyped-call]
    for parameter in model.parameters():
        parameter.normal_(float((parameter == 1).all()), 0.1)
    # Only we round the embedding and the head to int8 as they load. Weights that are whole codes lose nothing by it.
    for name, weights in model.named_parameters():
        if name.endswith(("embed_tokens.weight", "lm_head.weight")):
            weights.copy_((weights * 512).round().clamp(-127, 127) / 512)
            weights[:, ::64] = 127 / 512
    shutil.copytree(TINY / like, folder, ignore=shutil.ignore_patterns("model*"))
    model.save_pretrained(folder)
    return model


def quantize(model: str | Path, out: Path, *flags: str | Path) -> dict[str, Any]:
    return dict(json.loads(subprocess.check_output([GAUNTLET, "quantize", model, "--out", out, "--json", *flags])))


def tokens(model: str | Path) -> torch.Tensor:
    return torch.tensor(AutoTokenizer.from_pretrained(model)(TEXT).input_ids)


def our_logprobs(folder: Path, ids: torch.Tensor) -> torch.Tensor:
    """Returns the log-probability of each token after the first."""
    with serving("serve", folder) as client:
        reply = client.completions.create(model="any", prompt=ids.tolist(), max_tokens=0, echo=True, logprobs=1)
    logprobs = reply.choices[0].logprobs
    assert logprobs and logprobs.token_logprobs
    return torch.tensor(logprobs.token_logprobs[1:])
