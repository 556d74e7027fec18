"""`transformers` with `compressed-tensors` reads our artifacts, and we read its checkpoints.

cargo build && pytest -s tests/clients/test_compressed_tensors.py
"""

import json
import shutil

import pytest
import torch
from artifacts import SMOL, TEXT, our_logprobs, quantize, tokens, write_wide
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

torch.set_grad_enabled(False)


def their_logprobs(model, ids):
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)(ids[None]).logits[0, :-1].log_softmax(-1)


def distance(folder, ids, expected):
    """The mean difference in the log-probabilities of the text's tokens."""
    return float((our_logprobs(folder, ids) - expected[range(len(ids) - 1), ids[1:]]).abs().mean())


@pytest.mark.parametrize("flags", ["int8", "fp8", "int4", "int4 --layer-bits 6 --group-size 64"])
@pytest.mark.parametrize("tied", [True, False])
def test_transformers_agrees_on_a_tiny_artifact(tmp_path, flags, tied):
    source, artifact = tmp_path / "source", tmp_path / "artifact"
    write_wide(source, "llama-3", tie_word_embeddings=tied)
    quantize(source, artifact, "--profile", *flags.split())
    ids = tokens(source)
    apart = distance(artifact, ids, their_logprobs(artifact, ids))
    assert apart < 0.002 < distance(artifact, ids, their_logprobs(source, ids))


@pytest.mark.parametrize(("like", "profile"), [("mixtral", "int8"), ("qwen3-moe", "int4"), ("qwen3.5-moe", "fp8")])
def test_transformers_agrees_on_the_artifact_of_a_mixture(tmp_path, like, profile):
    source, artifact = tmp_path / "source", tmp_path / "artifact"
    write_wide(source, like, wide=128)
    quantize(source, artifact, "--profile", profile, "--max-mean-kl", "1")
    ids = tokens(source)
    apart, from_source = (distance(artifact, ids, their_logprobs(model, ids)) for model in [artifact, source])
    assert apart < min(0.01, from_source / 3)


@pytest.mark.parametrize("profile", ["int8", "fp8", "int4"])
def test_transformers_agrees_on_a_real_artifact(tmp_path, profile):
    # This is about the format, so two conversations are enough to calibrate on.
    calibration, artifact = tmp_path / "chats.json", tmp_path / "artifact"
    turns = [{"role": "user", "content": "Tell me a story."}, {"role": "assistant", "content": TEXT}]
    calibration.write_text(
        json.dumps([{"messages": [*turns, {"role": "user", "content": it}]} for it in ["Go on.", "Why?"]])
    )
    quantize(SMOL, artifact, "--profile", profile, "--calibration", calibration, "--max-mean-kl", "1")
    ids, config = tokens(artifact), json.loads((artifact / "config.json").read_text())
    assert distance(artifact, ids, their_logprobs(artifact, ids)) < 0.05
    # That difference is all from the embedding, which only we round.
    assert config["quantization_config"].pop("rounded_on_load") == ["model.embed_tokens"]
    (artifact / "config.json").write_text(json.dumps(config))
    (artifact / "gauntlet.json").unlink()
    apart, from_source = (distance(artifact, ids, their_logprobs(model, ids)) for model in [artifact, SMOL])
    print(f"{profile}: {apart:.4f} from transformers on the artifact, and {from_source:.4f} on the source")
    assert apart < min(0.01, from_source / 3)


def test_transformers_loads_a_reward_models_artifact(tmp_path):
    source, artifact = tmp_path / "source", tmp_path / "artifact"
    model = write_wide(source, "bert-reward", AutoModelForSequenceClassification).eval()
    assert quantize(source, artifact, "--profile", "int4")["report"]["calibration_tokens"] > 0
    ids = tokens(source)[None]
    loaded = AutoModelForSequenceClassification.from_pretrained(artifact, dtype=torch.float32)
    assert 0 < float((loaded(ids).logits - model(ids).logits).abs()) < 0.2


def compress(model, folder, weights):
    """Rounds every linear layer but the head, and saves it as `llm-compressor` does."""
    config = QuantizationConfig(
        config_groups={"group_0": {"targets": ["Linear"], "weights": weights}}, ignore=["lm_head"]
    )
    apply_quantization_config(model, config)
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            rows, groups = module.weight_scale.shape if module.weight_scale.ndim == 2 else (1, 1)
            blocks = module.weight.view(rows, module.weight.shape[0] // rows, groups, -1)
            scale, zero_point = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights)
            module.weight_scale.copy_(scale.view_as(module.weight_scale))
            module.weight_zero_point.copy_(zero_point.view_as(module.weight_zero_point))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


KEPT = {
    "int4 in groups": {"num_bits": 4, "strategy": "group", "group_size": 128},
    "int4 by row": {"num_bits": 4, "strategy": "channel"},
    "int8 by row": {"num_bits": 8, "strategy": "channel"},
    "fp8 by row": {"num_bits": 8, "type": "float", "strategy": "channel"},
    "fp8 by tensor": {"num_bits": 8, "type": "float", "strategy": "tensor"},
}
ROUNDED_AGAIN = {
    "int4 with zero points": {"num_bits": 4, "strategy": "group", "group_size": 64, "symmetric": False},
    "int8 in small groups": {"num_bits": 8, "strategy": "group", "group_size": 32},
    "fp8 in blocks": {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [64, 64]},
}


@pytest.mark.parametrize("name", KEPT | ROUNDED_AGAIN)
def test_we_agree_on_a_checkpoint_that_it_wrote(tmp_path, name):
    source, theirs, artifact = tmp_path / "source", tmp_path / "theirs", tmp_path / "artifact"
    model = write_wide(source, "llama-3", wide=256)
    shutil.copytree(source, theirs)
    compress(model, theirs, (KEPT | ROUNDED_AGAIN)[name])
    report = quantize(theirs, artifact, "--reference-model", source, "--max-mean-kl", "1")["report"]
    notes = [note for note in report["notes"] if "fp8 activations" not in note]
    assert report["mean_kl"] > 0 and bool(notes) == (name in ROUNDED_AGAIN)
    ids = tokens(source)
    expected = their_logprobs(theirs, ids)
    assert torch.allclose(their_logprobs(artifact, ids), expected, atol=1e-5 if name in KEPT else 0.4)
    for folder in [theirs, artifact]:
        assert distance(folder, ids, expected) < (0.002 if name in KEPT else 0.04)


def test_groups_in_activation_order_are_followed(tmp_path):
    folder = tmp_path / "model"
    compress(write_wide(folder, "llama-3", wide=256), folder, {"num_bits": 4, "strategy": "group", "group_size": 32})
    ids = tokens(folder)
    expected, tensors = their_logprobs(folder, ids), load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("weight_scale")]:
        tensors[name] = tensors[name].flip(1)
        groups = torch.arange(tensors[name].shape[1], dtype=torch.int32)
        tensors[name.replace("scale", "g_idx")] = groups.flip(0).repeat_interleave(32)
    save_file(tensors, folder / "model.safetensors")
    assert distance(folder, ids, expected) < 0.04
