from contextlib import suppress

from cluster import SERVICES, TINY
from servers import eventually

BATTLES = 120
FLAGS = "--best-of 1 --max-input-tokens 64 --max-output-tokens 8 --latency-budget 0.001 --profile none --watch".split()


def test_two_copies_hold_each_battle_once_and_blame_no_entry_when_postgres_crashes(replicated, servers):
    reward, token = TINY / "bert-reward", replicated.environment["GAUNTLET_SERVICE_TOKEN"]
    replicated.environment |= {"GAUNTLET_JUDGE": str(reward), "GAUNTLET_BATTLES": str(BATTLES)}
    # With no margin, two alike entries are never settled, and so have all their battles.
    replicated.environment["GAUNTLET_EQUAL_MARGIN"] = "0"
    replicated.start(*SERVICES)
    for _ in range(2):
        replicated.gauntlet("submit", TINY / "llama-3", "--reward-model", reward, *FLAGS)

    def ask(copy, *args):
        with suppress(RuntimeError):
            return replicated.gauntlet(*args, GAUNTLET_SERVER=replicated.addresses[copy], GAUNTLET_API_KEY=token)

    def rows(copy, board):
        found = eventually("it answered", lambda: ask(copy, "leaderboard", "--board", board))["leaderboard"]
        return [(row["num_battles"], row["num_failures"]) for row in found]

    battle = eventually("a battle was held", lambda: ask("ranking", "battle", "Hello"))
    eventually("the judge began", lambda: rows("ranking", "judge")[0][0])
    servers.crash("postgres")
    assert ask("ranking", "battle", "Hello") is None
    servers.start("postgres")

    for copy in replicated.copies["ranking"]:
        eventually("the vote was taken", lambda copy=copy: ask(copy, "vote", battle["id"], "left"))
    eventually("the judge was done", lambda: rows("ranking", "judge")[0][0] >= BATTLES)
    for copy in replicated.copies["ranking"]:
        assert rows(copy, "judge") == [(BATTLES, 0)] * 2
        assert rows(copy, "human") == [(1, 0)] * 2
