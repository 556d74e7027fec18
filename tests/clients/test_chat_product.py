"""The example chat product, with the official `openai` client, against a platform."""

import subprocess
import sys

from local_platform import running
from replica import ROOT
from servers import eventually


def test_its_user_is_served_by_a_name_and_their_signals_and_votes_arrive(tmp_path):
    with running(tmp_path) as platform:

        def chat(*lines, share):
            command = [sys.executable, ROOT / "examples/chat-product/chat.py", "chat", "--user", "ann"]
            flags = ["--url", str(platform.client.base_url), "--battle-share", share]
            return subprocess.check_output([*command, *flags], input="\n".join(lines), text=True)

        champion, rival = (platform.submit(ROOT / "tests/data/tiny/llama-3", "--watch") for _ in "ab")
        platform.gauntlet("promote", champion, "--as", "chat")
        # With no challenger, a battle is an ordinary reply.
        assert chat("/up", "Hello", "/retry", "/up", "And then?", share="1").count("bot> ") == 3
        (entry,) = eventually(
            "it was counted",
            lambda: [it for it in platform.gauntlet("signals", "chat")["entries"] if it["num_replies"] == 3],
        )
        assert [entry[it]["rate"] for it in ["retried", "continued", "thumbs_up"]] == [1 / 3, 1 / 3, 1]

        platform.gauntlet("challenge", "chat", rival)
        eventually("it served", lambda: not platform.gauntlet("names", "chat")["challengers"][0]["waiting_for"])
        assert "not stored" not in chat("Hello", "b", "And then?", "", share="1")
        (battle,) = platform.gauntlet("battles", "--board", "human")["battles"]
        assert (battle["outcome"], battle["voter"]["user"], battle["name"]) == ("right", "ann", "chat")
