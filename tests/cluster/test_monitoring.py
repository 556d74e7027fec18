"""Traces to a real collector, logs, and metrics in a real Prometheus."""

import functools
import json
import os
import re
import signal
import subprocess
import sys
import sysconfig
import urllib.parse
from pathlib import Path

import pytest
import tiny
from cluster import ROOT, SERVICES, eventually, free_address
from servers import DIRECT

PRIVATE = "pineapple"


def submit(cluster):
    return cluster.call("IntakeService/CreateSubmission", spec=tiny.spec("tiny"))["traceId"]


def chat_once_live(cluster):
    submission = cluster.call("IntakeService/WatchSubmission", id="tiny_v1")
    assert submission["status"] == "SUBMISSION_STATUS_DEPLOYED", submission
    cluster.call("InferenceService/Chat", submission_id="tiny_v1", chat_history=[{"sender": "A", "message": PRIVATE}])


def start_collector(cluster):
    agent, address = Path(sysconfig.get_path("purelib")) / "rotel/rotel-agent", free_address()
    ports = ["--otlp-grpc-endpoint", address, "--otlp-http-endpoint", free_address()]
    printing = ["--exporter", "blackhole", "--debug-log", "traces", "--debug-log-verbosity", "detailed"]
    cluster.run("collector", [agent, "start", *ports, *printing], LD_LIBRARY_PATH=f"{sys.prefix}/lib")
    eventually("the collector started", lambda: "Starting Rotel" in cluster.log("collector").read_text())
    cluster.environment["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://{address}"


def collected(cluster):
    """Each span as its service, trace, parent, id and name."""
    span = r"Trace ID *: (\w+)\s+Parent ID *: ?(\w*)\s+ID *: (\w+)\s+Name *: (.*)"
    resources = cluster.log("collector").read_text().split("ResourceSpans #")[1:]
    service = r"service\.name: \w+\(gauntlet-(\w+)\)"
    return [(re.search(service, text)[1], *found) for text in resources for found in re.findall(span, text)]


def test_a_submission_is_one_trace_across_processes_and_a_restart(cluster):
    start_collector(cluster)
    cluster.environment |= {"GAUNTLET_LOG_FORMAT": "json", "GAUNTLET_JUDGE": tiny.REWARD, "GAUNTLET_BATTLES": "2"}
    cluster.start(*SERVICES)
    # It cannot pass its stress check until intake has been restarted.
    cluster.stop("stress")
    trace = submit(cluster)
    eventually("the stress check failed", lambda: "the stage failed" in cluster.log("intake").read_text())
    cluster.stop("intake", "deployer")
    cluster.start("deployer", "stress", "intake")
    chat_once_live(cluster)
    tiny.deploy(cluster, "rival", "qwen3")
    eventually("they had battled", lambda: "battlesRemaining" not in cluster.call("RankingService/GetLeaderboard"))
    cluster.stop(*reversed(SERVICES))
    cluster.stop("collector")

    spans = collected(cluster)
    own = [span for span in spans if span[1] == trace]
    assert {span[0] for span in own} == {*SERVICES, "inference"}
    assert {"stage validate", "stage latency profile"} <= {span[4] for span in own}
    ids = {span[3] for span in own}
    assert [span[4] for span in own if span[2] not in ids] == ["/gauntlet.v1.IntakeService/CreateSubmission"]
    assert {span[4].split("/")[-1] for span in spans if not span[2]} == {"CreateSubmission", "WatchSubmission", "Chat"}

    for service in ["gateway", "intake", "quantizer", "deployer", "stress", "replicas/tiny_v1"]:
        lines = [json.loads(line) for line in cluster.log(service).read_text().splitlines()]
        assert any(line.get("span", {}).get("trace_id") == trace for line in lines), service
    assert not [log for log in cluster.folder.rglob("*.log") if PRIVATE in log.read_text()]


def test_the_dashboard_and_alerts_ask_for_metrics_that_exist(cluster):
    # A collector that is down must stop nothing.
    cluster.environment["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://{free_address()}"
    cluster.start(*SERVICES)
    job = {"job_name": "gauntlet", "static_configs": [{"targets": list(cluster.addresses.values())}]}
    config, address = cluster.folder / "prometheus.yml", free_address()
    config.write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}))
    flags = [f"--config.file={config}", f"--storage.tsdb.path={cluster.folder}/tsdb", f"--web.listen-address={address}"]
    cluster.run("prometheus", ["prometheus", *flags])
    eventually("Prometheus started", lambda: "ready to receive" in cluster.log("prometheus").read_text())

    submit(cluster)
    chat_once_live(cluster)
    os.kill(cluster.call("DeployerService/GetDeployment", id="tiny_v1")["processId"], signal.SIGKILL)
    cluster.stop("ranking")
    with pytest.raises(subprocess.CalledProcessError):
        cluster.call("RankingService/GetLeaderboard")

    def answer(query):
        url = f"http://{address}/api/v1/query?" + urllib.parse.urlencode({"query": query})
        return json.load(DIRECT.open(url))["data"]["result"]

    panels = json.loads((ROOT / "infra/monitoring/dashboard.json").read_text())["panels"]
    queries = [target["expr"].replace("$__rate_interval", "5m") for panel in panels for target in panel["targets"]]
    for query in queries + re.findall(r"gauntlet_\w+", (ROOT / "infra/monitoring/alerts.yml").read_text()):
        eventually(f"{query} had an answer", functools.partial(answer, query))
    assert not [one for one in answer('{__name__=~"gauntlet_.*"}') if "tiny" in str(one["metric"])]
