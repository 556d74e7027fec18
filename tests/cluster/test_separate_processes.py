from cluster import SERVICES, grpcurl


def test_a_real_model_goes_from_submission_to_chat(cluster):
    cluster.start(*SERVICES)
    assert all("gauntlet.v1." in grpcurl(address, "list") for address in cluster.addresses.values())
    assert "The bot's persona." in grpcurl(cluster.addresses["gateway"], "describe", "gauntlet.v1.ChatRequest")

    params = {"temperature": 0, "best_of": 2, "max_input_tokens": 128, "max_output_tokens": 16}
    spec = {"name": "smol", "model": "HuggingFaceTB/SmolLM2-135M-Instruct", "generation_params": params}
    assert (
        cluster.call("IntakeService/CreateSubmission", spec=spec | {"latency_budget_seconds": 0.01})["id"] == "smol_v1"
    )
    assert cluster.call("IntakeService/WatchSubmission", id="smol_v1")["latencyProfile"]["overBudget"]
    question = [{"sender": "User", "message": "What is the capital of France?"}]
    assert "Paris" in cluster.call("InferenceService/Chat", submission_id="smol_v1", chat_history=question)["reply"]
    assert cluster.call("RankingService/GetLeaderboard")["standings"][0]["status"] == "SUBMISSION_STATUS_DEPLOYED"
