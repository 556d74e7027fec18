"""The official `openai` client against a replica, and against a submission through the gateway.

cargo build && pytest tests/clients/test_openai.py
"""

import json
import subprocess
import time

import openai
import pytest
from replica import GAUNTLET, ROOT, serving

CHAT_MODEL = str(ROOT / "tests/data/tiny/llama-3")
REWARD_MODEL = str(ROOT / "tests/data/tiny/bert-reward")
HELLO = [{"role": "user", "content": "Hello"}]
SUBMISSION = "tiny_v1"


def command(client, *args):
    server = f"{client.base_url.host}:{client.base_url.port}"
    return json.loads(
        subprocess.check_output([GAUNTLET, *args, "--json", "--server", server], stderr=subprocess.DEVNULL)
    )


def submit(client, name):
    formatter = ["--user-template", "{user_name}: {message}\\n", "--stop", ""]
    params = ["--best-of", "4", "--max-output-tokens", "12", "--max-input-tokens", "100", "--latency-budget", "0.001"]
    command(
        client, "submit", CHAT_MODEL, "--name", name, "--reward-model", REWARD_MODEL, *formatter, *params, "--watch"
    )


@pytest.fixture(scope="module")
def replica():
    with serving("serve", CHAT_MODEL) as client:
        yield client


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    flags = ["--judge", REWARD_MODEL, "--safety-model=none", "--quiet-wait=0"]
    with serving("up", "--data", tmp_path_factory.mktemp("data"), *flags) as client:
        submit(client, "tiny")
        yield client


@pytest.fixture(params=["replica", "gateway"])
def client(request):
    return request.getfixturevalue(request.param)


def chat(client, messages=HELLO, **fields):
    fields = {"seed": 1, "max_tokens": 20, "extra_body": {"ignore_eos": True}, **fields}
    return client.chat.completions.create(model=SUBMISSION, messages=messages, **fields)


def contents(reply):
    return [choice.message.content for choice in reply.choices]


def test_a_chat_has_n_seeded_choices_usage_and_timings(client):
    reply = chat(client, n=5)
    assert [(choice.index, choice.message.role, choice.finish_reason) for choice in reply.choices] == [
        (index, "assistant", "length") for index in range(5)
    ]
    assert (reply.object, reply.model, reply.usage.completion_tokens) == ("chat.completion", SUBMISSION, 100)
    assert reply.timings["compute_seconds"] > 0
    again = chat(client, n=5)
    assert contents(again) == contents(reply) != contents(chat(client, n=5, seed=2))
    assert again.usage.prompt_tokens_details.cached_tokens == again.usage.prompt_tokens - 1


@pytest.mark.parametrize("n", [1, 4])
def test_a_streamed_chat_adds_up_to_the_plain_one(client, n):
    fields = {"n": n, "seed": 3, "max_tokens": 40, "stop": ["a", "X"], "logprobs": True, "top_logprobs": 2}
    plain = client.chat.completions.create(model=SUBMISSION, messages=HELLO, **fields)
    chunks = list(
        client.chat.completions.create(
            model=SUBMISSION, messages=HELLO, stream=True, stream_options={"include_usage": True}, **fields
        )
    )
    assert (chunks[-1].choices, chunks[-1].usage.total_tokens) == ([], plain.usage.total_tokens)
    assert chunks[-2].timings["compute_seconds"] > 0
    for choice in plain.choices:
        pieces = [piece for chunk in chunks for piece in chunk.choices if piece.index == choice.index]
        assert [piece.delta.role for piece in pieces] == ["assistant"] + [None] * (len(pieces) - 1)
        assert "".join(piece.delta.content for piece in pieces) == choice.message.content
        assert [entry for piece in pieces for entry in piece.logprobs.content] == choice.logprobs.content
        assert pieces[-1].finish_reason == choice.finish_reason
        assert not set("aX") & set(choice.message.content)


def test_a_chats_log_probabilities_are_those_of_its_templated_prompt(replica):
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hello"}]},
        chat(replica, max_tokens=1).choices[0].message.model_copy(update={"content": "Hi"}).model_dump(),
        {"role": "system", "content": "Go on."},
    ]
    prompt = "<s>[system]\nBe brief.</s>[user]\nHello</s>[assistant]\nHi</s>[system]\nGo on.</s>[assistant]\n"
    entries = chat(replica, messages, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    raw = replica.completions.create(
        model="any", prompt=prompt, seed=1, max_tokens=20, logprobs=3, extra_body={"ignore_eos": True}
    )
    assert [(entry.token, entry.logprob) for entry in entries] == list(
        zip(raw.choices[0].logprobs.tokens, raw.choices[0].logprobs.token_logprobs, strict=True)
    )
    assert all(bytes(entry.bytes).decode() == entry.token and len(entry.top_logprobs) == 3 for entry in entries)
    assert (
        " the"
        in replica.completions.create(model="any", prompt="a the", echo=True, logprobs=0).choices[0].logprobs.tokens
    )


def test_a_replica_alone_writes_to_the_end_of_its_context_and_refuses_to_cut(replica):
    reply = chat(replica, max_tokens=None)
    assert reply.usage.total_tokens == 1024
    with pytest.raises(openai.BadRequestError, match=r"messages: .*\b1024\b"):
        chat(replica, [{"role": "system", "content": "x" * 1100}, *HELLO])


def test_the_gateway_applies_the_submissions_formatter_parameters_and_best_of_n(gateway):
    theirs = command(gateway, "chat", SUBMISSION, "Hello", "--seed", "5")
    ranked = sorted(theirs["candidates"], key=lambda candidate: -candidate["reward"])
    assert len(ranked) == 4 and ranked != theirs["candidates"]
    ours = gateway.chat.completions.create(model=SUBMISSION, messages=HELLO, seed=5, n=2)
    assert [text.rstrip() for text in contents(ours)] == [candidate["text"] for candidate in ranked[:2]]
    assert ours.usage.completion_tokens == theirs["usage"]["output_tokens"]
    assert chat(gateway, [{"role": "user", "content": "x" * 5000}]).usage.prompt_tokens == 100
    assert chat(gateway, extra_body={"best_of": 1, "ignore_eos": True}).usage.completion_tokens == 20


def test_a_completion_streams_and_stops(client):
    fields = {"model": SUBMISSION, "prompt": "Hello", "seed": 1, "max_tokens": 50, "extra_body": {"ignore_eos": True}}
    whole = client.completions.create(**fields).choices[0].text
    chunks = list(client.completions.create(stop=whole[20:24], stream=True, **fields))
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole[:20]
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_what_asks_for_nothing_changes_nothing(client):
    said = [*HELLO, {"role": "assistant", "content": "Hi"}, *HELLO]
    sent_back = [*HELLO, {**said[1], "reasoning_content": "Hm.", "refusal": None, "tool_calls": []}, *HELLO]
    idle = {"metadata": {"run": "7"}, "store": True, "service_tier": "auto", "prompt_cache_key": "a"}
    no_tools = {"tool_choice": "auto", "parallel_tool_calls": False}
    assert contents(chat(client, sent_back, **idle, **no_tools)) == contents(chat(client, said))
    others = {"stop": "", "top_k": 40.0, "repeat_penalty": 1.0, "enable_thinking": False}
    assert contents(chat(client, said, extra_body=others)) == contents(chat(client, said, extra_body={"top_k": 40}))


@pytest.mark.parametrize(
    ("param", "fields"),
    [
        ("tools", {"tools": [{"type": "function", "function": {"name": "f"}}]}),
        ("tool_choice", {"tool_choice": "required"}),
        ("metadata", {"metadata": "text"}),
        ("response_format", {"response_format": {"type": "json_object"}}),
        ("logit_bias", {"logit_bias": {"5": 1}}),
        ("reasoning_effort", {"reasoning_effort": "low"}),
        ("top_logprobs", {"top_logprobs": 2}),
        ("top_logprobs", {"logprobs": True, "top_logprobs": 21}),
        ("logprobs", {"logprobs": True, "top_logprobs": 20, "n": 64, "max_tokens": 400}),
        ("max_tokens", {"max_tokens": 0}),
        ("max_tokens", {"max_completion_tokens": 5}),
        ("temperature", {"temperature": -1}),
        ("stop", {"stop": [""]}),
        ("n", {"n": 65}),
        ("best_of", {"n": 3, "extra_body": {"best_of": 2}}),
        ("stream_options.pace", {"stream": True, "stream_options": {"pace": 1}}),
        ("stream_options", {"stream_options": {"include_usage": True}}),
        ("messages", {"max_tokens": 5000}),
        ("messages", {"messages": []}),
        ("messages[1].role", {"messages": [*HELLO, {"role": "tool", "content": "4"}]}),
        ("messages[0].content", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(client, param, fields):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(client, **fields)
    assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")


def test_a_replica_lists_its_model(replica):
    assert [model.id for model in replica.models.list()] == [CHAT_MODEL]
    assert replica.models.retrieve("org/name").id == "org/name"


def test_the_gateways_models_are_its_live_submissions(gateway):
    submit(gateway, "other")
    assert [model.id for model in gateway.models.list()] == [SUBMISSION, "other_v1"]
    assert abs(gateway.models.retrieve("other_v1").created - time.time()) < 600
    gateway.completions.create(model="other_v1", prompt="Hi")

    command(gateway, "teardown", "other_v1")
    assert [model.id for model in gateway.models.list()] == [SUBMISSION]
    for model in ["other_v1", "absent_v1"]:
        with pytest.raises(openai.NotFoundError) as refusal:
            gateway.completions.create(model=model, prompt="Hi")
        assert refusal.value.code == "model_not_found"


def test_a_full_queue_is_a_rate_limit():
    with serving("serve", CHAT_MODEL, "--max-requests", "1") as client:
        # Far more than the connection's buffers hold, so it stays open for as long as it is not read.
        held = chat(client, n=64, max_tokens=380, logprobs=True, top_logprobs=20, stream=True)
        with held, pytest.raises(openai.RateLimitError):
            chat(client)
