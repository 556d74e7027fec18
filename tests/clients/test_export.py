"""An export gives the submission's replies, in `transformers` and through its own script.

cargo build && pytest tests/clients/test_export.py
"""

import json
import os
import subprocess

import openai
import pytest
import torch
from artifacts import TINY, our_logprobs, tokens, write_wide
from local_platform import QUICK, REWARD, gauntlet, running
from peft import AutoPeftModelForCausalLM
from replica import GAUNTLET
from transformers import AutoModelForCausalLM, AutoTokenizer

torch.set_grad_enabled(False)

MESSAGES = [
    {"role": "system", "content": "Be {kind}."},
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi {{ there }}", "name": "Ann"},
    {"role": "assistant", "content": "Hello"},
    {"role": "system", "content": "It rains."},
    {"role": "user", "content": "And now?"},
]


@pytest.fixture(scope="module")
def platform(tmp_path_factory):
    with running(tmp_path_factory.mktemp("data")) as platform:
        yield platform


def logprobs_in(model, ids):
    return model(ids[None]).logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]


def served_logprobs(platform, id, ids):
    reply = platform.client.completions.create(model=id, prompt=ids.tolist(), max_tokens=0, echo=True, logprobs=0)
    return torch.tensor(reply.choices[0].logprobs.token_logprobs[1:])


@pytest.mark.parametrize(
    "formatter", [[], ["--user-template", ' {% raise %}"{user_name}" \\\\ {{ 7 }}: {message} \\n']]
)
def test_transformers_writes_the_submissions_reply_from_the_exports_defaults(platform, tmp_path, formatter):
    flags = ["--profile", "none", "--temperature", "0", "--repetition-penalty", "1.3", "--stop", "", *formatter]
    id = platform.export(TINY / "llama-3", tmp_path / "export", *flags)
    # Only Gauntlet joins the opening system messages for a model's own template.
    messages = MESSAGES if formatter else MESSAGES[1:]
    ours = platform.client.chat.completions.create(model=id, messages=messages)

    tokenizer, model = (it.from_pretrained(tmp_path / "export") for it in [AutoTokenizer, AutoModelForCausalLM])
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").input_ids
    assert ids.shape[1] == ours.usage.prompt_tokens
    reply = tokenizer.decode(model.float().generate(ids)[0, ids.shape[1] :], skip_special_tokens=True)
    assert reply.strip() == ours.choices[0].message.content.strip() != ""


def test_what_run_left_is_exported_and_its_script_serves_the_same_replies(platform, tmp_path, monkeypatch):
    data, export = ["--data", tmp_path / "data"], tmp_path / "the export"
    flags = ["--reward-model", REWARD, "--judge", REWARD, "--safety-model", "none", "--quiet-wait", "0", *QUICK]
    [row] = gauntlet("run", TINY / "llama-3", "--top-k", "7", "--bot-template", "{message}|", *flags, *data)[
        "leaderboard"
    ]
    # An empty folder keeps its permissions, and --data wins over the environment's platform.
    export.mkdir(mode=0o700)
    monkeypatch.setenv("GAUNTLET_SERVER", platform.address)
    assert '"stop"' in gauntlet("export", id := row["submission_id"], "--out", export, *data)["warnings"][0]
    assert export.stat().st_mode & 0o777 == 0o700 and not list(export.glob(".*"))
    config = json.loads((export / "generation_config.json").read_text())
    assert (config["top_k"], config["max_new_tokens"], config["stop_strings"]) == (7, 8, ["\n"])
    assert "Mean KL" in (card := (export / "README.md").read_text()) and "Requests/s" in card
    with pytest.raises(RuntimeError, match="not an empty folder"):
        gauntlet("export", id, "--out", export, *data)

    def reply(client):
        return client.chat.completions.create(model=id, messages=MESSAGES, seed=3).choices[0].message.content

    path = {"PATH": f"{GAUNTLET.parent}:{os.environ['PATH']}"}
    command = [export / "serve.sh", "--json", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | path) as script:
        try:
            address, direct = (
                json.loads(script.stdout.readline())["address"],
                openai.DefaultHttpxClient(trust_env=False),
            )
            exported = reply(openai.OpenAI(base_url=f"http://{address}/v1", api_key="unused", http_client=direct))
        finally:
            script.terminate()
    with running(tmp_path / "data") as resumed:
        assert exported == reply(resumed.client) != ""


def test_peft_loads_an_exported_adapter_with_its_base(platform, tmp_path):
    flags = ["--base", TINY / "llama-3", "--profile", "none"]
    id, ids = platform.export(TINY.parent / "adapters/patterns", tmp_path / "export", *flags), tokens(TINY / "llama-3")
    theirs = logprobs_in(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "export", dtype=torch.float32), ids)
    assert torch.allclose(theirs, served_logprobs(platform, id, ids), atol=1e-3)
    assert not torch.allclose(theirs, our_logprobs(tmp_path / "export/base", ids), atol=0.05)


@pytest.mark.parametrize("source", ["format-1", "format-2", "granite-moe none", "granite-moe int8"])
def test_what_other_engines_cannot_read_as_it_is_stored_is_exported_so_that_they_can(platform, tmp_path, source):
    name, *profile = source.split()
    model = tmp_path / "source" if profile else TINY.parent / name
    if profile:
        write_wide(model, name, wide=128)
    id = platform.export(
        model, tmp_path / "export", *(["--profile", *profile, "--max-mean-kl", "1"] if profile else [])
    )
    loaded, found = AutoModelForCausalLM.from_pretrained(
        tmp_path / "export", dtype=torch.float32, output_loading_info=True
    )
    assert not found["missing_keys"] and not found["unexpected_keys"]
    assert loaded.get_input_embeddings().weight.is_floating_point()
    ids = tokens(model)
    for logprobs in [logprobs_in(loaded, ids), our_logprobs(tmp_path / "export", ids)]:
        assert float((logprobs - served_logprobs(platform, id, ids)).abs().mean()) < 0.005
