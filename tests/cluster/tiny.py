"""Submissions that take a moment, and what the tests do with them."""

from typing import Any

from cluster import TINY, Cluster

REWARD = str(TINY / "bert-reward")
HELLO = [{"sender": "User", "message": "Hello"}]


def spec(name: str, model: str = "llama-3", **more: object) -> dict[str, Any]:
    return {
        "name": name,
        "model": str(TINY / model),
        "reward_model": REWARD,
        "quantization": "none",
        "latency_budget_seconds": 0.001,
        "generation_params": {"best_of": 2, "max_input_tokens": 48, "max_output_tokens": 4},
        **more,
    }


def deploy(cluster: Cluster, name: str, model: str = "llama-3") -> str:
    made: str = cluster.call("IntakeService/CreateSubmission", spec=spec(name, model))["id"]
    if (submission := cluster.gauntlet("watch", made))["status"] != "deployed":
        raise RuntimeError(submission)
    return made


def reply(cluster: Cluster, submission_id: str) -> list[str]:
    """Every candidate, from a fixed seed."""
    answer = cluster.call("InferenceService/Chat", submission_id=submission_id, chat_history=HELLO, seed=1)
    return [candidate.get("text", "") for candidate in answer["candidates"]]


def vote(cluster: Cluster, feedback: str = "", user: str = "") -> str:
    battle: str = cluster.call("RankingService/CreateBattle", conversation={"chat_history": HELLO}, user=user)["id"]
    cluster.call("RankingService/CastVote", battle_id=battle, outcome="OUTCOME_LEFT", feedback=feedback)
    return battle
