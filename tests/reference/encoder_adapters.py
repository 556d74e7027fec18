"""LoRA adapters with random weights, which make a reward model of a masked language model."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

# Each has its base and its options. The second lets real weights be compared with only a few kilobytes of our own.
TINY: dict[str, Any] = {"r": 2, "target_modules": ["Wqkv", "Wi", "Wo"], "modules_to_save": ["head"]}
ADAPTERS: dict[str, tuple[str, dict[str, Any]]] = {
    "tiny": ("tiny/modernbert-base", TINY),
    "real": ("answerdotai/ModernBERT-base", {"r": 1, "target_modules": r".*layers\.20\.attn\.Wo"}),
}


@contextmanager
def merged(data: Path, name: str) -> Iterator[str]:
    """Writes the adapter, and gives a temporary folder with the whole model that `peft` makes of it."""
    (base, options), folder = ADAPTERS[name], data / "encoder-adapters" / name
    source = data / base if name == "tiny" else base
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(source, dtype=torch.float32, num_labels=1)
    tuned: Any = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", lora_alpha=2, **options)).eval()
    for parameter in tuned.parameters():
        parameter.add_(parameter.requires_grad * 0.05 * torch.randn_like(parameter))
    tuned.save_pretrained(str(folder))
    (folder / "README.md").unlink()
    config = json.loads((folder / "adapter_config.json").read_text())
    config |= {"base_model_name_or_path": base, "target_modules": options["target_modules"]}
    (folder / "adapter_config.json").write_text(json.dumps(config, sort_keys=True) + "\n")
    with tempfile.TemporaryDirectory() as whole:
        tuned.merge_and_unload().save_pretrained(whole)
        AutoTokenizer.from_pretrained(source).save_pretrained(whole)
        yield whole
