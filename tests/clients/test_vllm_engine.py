"""Submissions on real vLLM, through the whole platform.

cargo build && infra/scripts/with-servers pytest -s tests/clients/test_vllm_engine.py
"""

import json
import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import openai
import pytest
import torch
from artifacts import SMOL, TEXT, TINY, tokens, write_wide
from local_platform import running
from peft import LoraConfig, get_peft_model
from replica import serving
from transformers import AutoModelForCausalLM, Olmo2Config
from vllm_environment import PROGRAMS, SETTINGS

torch.set_grad_enabled(False)

QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]
SCHEMA = {"type": "object", "properties": {"sure": {"type": "boolean"}}, "required": ["sure"]}


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("vllm")


@pytest.fixture(scope="module")
def platform(work):
    (work / "chats.txt").write_text("prompt\nHello\nWhat is seven and five?\n")
    flags = ["--vllm-command", PROGRAMS / "vllm", "--vllm-flags", "--enforce-eager --dtype float32"]
    flags += [
        "--safety-model",
        TINY / "distilbert",
        "--unsafe-labels",
        "LABEL_0",
        "--safety-conversations",
        work / "chats.txt",
    ]
    with running(work / "data", *flags, GAUNTLET_KV_CACHE_MIB="256", **SETTINGS) as platform:
        yield platform
    eventually(lambda: not processes_with(work / "data"))


@pytest.fixture(scope="module")
def smol(platform):
    return platform.gauntlet("watch", platform.submit(SMOL, "--engine", "vllm", "--scale-to-zero=false"))


@pytest.fixture(scope="module")
def ours():
    with serving("serve", SMOL) as client:
        yield client


def eventually(condition):
    deadline = time.monotonic() + 400
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.5)
    return found


def processes_with(*words):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            command = (process / "cmdline").read_text(errors="replace")
            found += [int(process.name)] * all(str(word) in command for word in words)
    return found


def call(address, method, **request):
    command = ["grpcurl", "-plaintext", "-emit-defaults", "-d", json.dumps(request), address, f"gauntlet.v1.{method}"]
    return json.loads(subprocess.check_output(command))


def echoed(client, model, ids):
    reply = client.completions.create(model=model, prompt=ids.tolist(), max_tokens=0, echo=True, logprobs=1)
    return torch.tensor(reply.choices[0].logprobs.token_logprobs[1:])


def greedy(client, model, **more):
    request = {"messages": QUESTION, "temperature": 0, "max_tokens": 24, "extra_body": {"best_of": 1}} | more
    return client.chat.completions.create(model=model, **request)


def test_a_submission_passes_every_stage_and_is_profiled_before_it_goes_live(smol):
    assert {stage["state"] for stage in smol["timeline"]} == {"succeeded"}
    assert smol["hardware"]["kernels"].startswith("vLLM 0.32") and smol["artifact"]["quantization"] == "none"
    assert smol["timeline"][4]["detail"]["profiled"] and smol["latency_profile"]["peak_throughput"] > 0
    assert smol["safety"]["num_replies"] == 2


def test_its_greedy_reply_and_probabilities_are_our_engines(platform, smol, ours):
    clients, id = [platform.client, ours], smol["id"]
    theirs, own = (greedy(client, id, logprobs=True, top_logprobs=3).choices[0] for client in clients)
    assert theirs.message.content == own.message.content and len(own.logprobs.content) == 24
    for their_token, own_token in zip(theirs.logprobs.content, own.logprobs.content, strict=True):
        expected = {it.token: pytest.approx(it.logprob, abs=1e-3) for it in own_token.top_logprobs}
        assert {it.token: it.logprob for it in their_token.top_logprobs} == expected
    assert torch.allclose(*(echoed(client, id, tokens(SMOL)) for client in clients), atol=1e-3)

    word = own.message.content.split()[5]
    theirs, own = (greedy(client, id, stop=[word]) for client in clients)
    assert theirs.choices == own.choices and theirs.usage.completion_tokens == own.usage.completion_tokens < 24

    question = {
        "type": "choice",
        "instructions": "Who is it?",
        "criteria": {"keeper": "A lighthouse keeper", "cook": "A cook"},
    }
    body = {"model": id, "state": TEXT, "questions": {"who": question}}
    theirs, own = (
        it.post("/systemone", body=body, cast_to=object)["answers"]["who"]["probabilities"] for it in clients
    )
    assert theirs == pytest.approx(own, abs=1e-3)


def test_formatters_best_of_n_and_seeds_work_and_a_client_that_leaves_frees_the_replica(platform, smol):
    history, formatter = [{"sender": "User", "message": "Hello"}], {"response_template": "{bot_name} says:"}
    request = {"submission_id": smol["id"], "chat_history": history, "formatter": formatter, "seed": 1}
    first, again = (
        call(platform.address, "InferenceService/Chat", **request, generation_params={"best_of": 4}) for _ in "12"
    )
    assert first["modelInput"].endswith("User: Hello\nBot says:")
    assert first["reply"] == max(first["candidates"], key=lambda it: it["reward"])["text"]
    texts = [it["text"] for it in first["candidates"]]
    assert len(set(texts)) > 1 and texts == [it["text"] for it in again["candidates"]]

    def open_requests():
        return call(platform.address, "InferenceService/GetReplica", submission_id=smol["id"])["requests"]

    long = {"max_tokens": 3000, "extra_body": {"best_of": 1, "ignore_eos": True}}
    with greedy(platform.client, smol["id"], stream=True, **long) as stream:
        assert next(stream).choices[0].delta.role == "assistant" and open_requests() == 1
    eventually(lambda: open_requests() == 0)


def test_a_response_format_and_tools_reach_vllm(platform, smol, ours):
    id, response_format = smol["id"], {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
    assert "sure" in greedy(platform.client, id, response_format=response_format).choices[0].message.content

    tools = {
        "tools": [{"type": "function", "function": {"name": "answer", "strict": True, "parameters": SCHEMA}}],
        "extra_body": None,
    }
    reply = greedy(
        platform.client, id, **tools, max_tokens=80, tool_choice={"type": "function", "function": {"name": "answer"}}
    )
    assert (reply.model, reply.choices[0].message.tool_calls[0].function.name) == (id, "answer")
    assert list(greedy(platform.client, id, **tools, stream=True))[-1].choices[0].finish_reason

    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    with pytest.raises(openai.BadRequestError, match="only text"):
        greedy(platform.client, id, **tools, messages=image)
    for more in [tools, {"response_format": response_format}]:
        with pytest.raises(openai.BadRequestError, match="--engine vllm"):
            greedy(ours, id, **more)


def test_it_survives_a_kill_of_vllm(platform, smol, work):
    before, [server] = greedy(platform.client, smol["id"]), processes_with("--served-model-name", work / "data")
    with greedy(
        platform.client, smol["id"], stream=True, max_tokens=3000, extra_body={"best_of": 1, "ignore_eos": True}
    ) as stream:
        next(stream)
        os.kill(server, signal.SIGKILL)
        with pytest.raises(openai.APIError):
            list(stream)

    def replaced():
        deployment = call(platform.address, "DeployerService/GetDeployment", id=smol["id"])
        return deployment["restarts"] and deployment["addresses"] and deployment

    assert "vLLM has stopped: it was killed by signal 9" in eventually(replaced)["lastError"]
    assert greedy(platform.client, smol["id"]).choices == before.choices
    platform.gauntlet("teardown", smol["id"])


def test_an_adapter_and_an_architecture_that_only_vllm_knows_agree_with_transformers(platform, work):
    base = write_wide(work / "base", "llama-3")
    config = LoraConfig(r=4, target_modules="all-linear", rank_pattern={"v_proj": 9}, init_lora_weights=False)
    adapted = get_peft_model(base, config).eval()
    adapted.save_pretrained(work / "adapter")

    write_wide(work / "foreign", "llama-3")
    sizes = {"hidden_size": 128, "intermediate_size": 160, "num_hidden_layers": 2, "num_attention_heads": 2}
    foreign = AutoModelForCausalLM.from_config(
        Olmo2Config(vocab_size=84, eos_token_id=2, initializer_range=0.1, **sizes)
    )
    foreign.save_pretrained(work / "foreign")
    with pytest.raises(RuntimeError, match="Olmo2ForCausalLM is not supported"):
        platform.submit(work / "foreign")
    with pytest.raises(RuntimeError, match="cannot be made int8"):
        platform.submit(work / "foreign", "--engine", "vllm", "--profile", "int8")

    made = [platform.submit(work / "adapter", "--engine", "vllm", "--base", work / "base")]
    made.append(platform.submit(work / "foreign", "--engine", "vllm"))
    submissions, ids = [platform.gauntlet("watch", id) for id in made], tokens(work / "base")
    assert submissions[0]["artifact"]["base_key"] and "neither quantized" in submissions[1]["warnings"][0]
    for id, model in zip(made, [adapted, foreign.eval()], strict=True):
        expected = model(ids[None]).logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        assert torch.allclose(echoed(platform.client, id, ids), expected, atol=2e-3)
    platform.gauntlet("export", made[1], "--out", work / "export")
    assert type(AutoModelForCausalLM.from_pretrained(work / "export")) is type(foreign)
