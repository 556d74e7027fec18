"""Stable names under load and kills, with two copies of each service."""

import itertools
import json
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import tiny
from cluster import SERVICES, eventually
from servers import DIRECT

REQUESTS_A_SECOND = 50


def served_by(cluster, gateway):
    body = json.dumps({"model": "chat", "prompt": "Hi", "max_tokens": 2}).encode()
    headers = {"authorization": f"Bearer {cluster.environment['GAUNTLET_API_KEY']}", "content-type": "application/json"}
    request = urllib.request.Request(f"http://{cluster.addresses[gateway]}/v1/completions", body, headers)
    with DIRECT.open(request, timeout=60) as reply:
        return json.load(reply)["model"]


@contextmanager
def steady_load(cluster):
    """Requests keep to their rate, however slow the replies. Any that fails raises when the block ends."""
    replies, stop, start = [], threading.Event(), time.monotonic()

    def send(pool):
        for gateway in itertools.cycle(cluster.copies["gateway"]):
            if stop.wait(start + len(replies) / REQUESTS_A_SECOND - time.monotonic()):
                return
            replies.append(pool.submit(served_by, cluster, gateway))

    with ThreadPoolExecutor(128) as pool:
        sending = pool.submit(send, pool)
        try:
            yield
        finally:
            stop.set()
            sending.result()
    assert len({reply.result() for reply in replies}) == 2
    print(f"{len(replies)} requests in {time.monotonic() - start:.0f} s")


def test_no_request_fails_while_a_name_moves_and_a_kill_leaves_it_on_one_side(replicated):
    cluster = replicated
    cluster.environment["GAUNTLET_BATTLES"] = "0"
    cluster.start(*SERVICES)
    with ThreadPoolExecutor() as pool:
        old, new = pool.map(lambda it: tiny.deploy(cluster, it, it), ["llama-3", "qwen2"])
    cluster.gauntlet("promote", old, "--as", "chat")

    def champions():
        return {served_by(cluster, gateway) for gateway in cluster.copies["gateway"]}

    with steady_load(cluster):
        for _ in range(50):
            cluster.gauntlet("promote", new, "--as", "chat")
            assert champions() == {new}
            cluster.gauntlet("rollback", "chat")
            assert champions() == {old}

        for delay in [0.02, 0.08, 0.15]:
            with ThreadPoolExecutor(1) as pool, suppress(RuntimeError):
                promoting = pool.submit(cluster.gauntlet, "promote", new, "--as", "chat")
                time.sleep(delay)
                for copy in cluster.copies["intake"]:
                    cluster.processes[copy].kill()
                promoting.result()
            cluster.stop(*cluster.copies["intake"])
            assert champions() <= {old, new}
            cluster.start("intake")
            name = eventually_answered(lambda: cluster.gauntlet("names", "chat"))
            assert (name["champion"], name["previous"]) in [(old, ""), (new, old)]
            eventually("the gateways agreed", lambda name=name: champions() == {name["champion"]})
            if name["previous"]:
                eventually_answered(lambda: cluster.gauntlet("rollback", "chat", "--from", new))


def eventually_answered(call):
    def attempt():
        with suppress(RuntimeError):
            return call()

    return eventually("intake answered", attempt)
