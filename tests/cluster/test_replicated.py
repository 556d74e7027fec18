"""Two copies of each service, on PostgreSQL, Redis and MinIO."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
from cluster import BINARIES, ROOT, SERVICES, Cluster, eventually

MANUAL = ROOT / "docs/deploy.md"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def make_certificate(folder, name):
    cert, key = folder / f"{name}.crt", folder / f"{name}.key"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=gauntlet"
    extensions = [
        "-addext",
        "subjectAltName=DNS:gauntlet.internal,IP:127.0.0.1",
        "-addext",
        "basicConstraints=CA:FALSE",
    ]
    subprocess.run([*command.split(), *extensions, "-out", cert, "-keyout", key], check=True, capture_output=True)
    return {"GAUNTLET_TLS_CERT": str(cert), "GAUNTLET_TLS_KEY": str(key), "GAUNTLET_TLS_CA": str(cert)}


def test_the_main_job_with_real_models_and_tls_on_every_port(replicated):
    cluster = replicated
    cluster.environment |= make_certificate(cluster.folder, "ours") | {
        "GAUNTLET_BATTLES": "4",
        "GAUNTLET_JUDGE": tiny.REWARD,
    }
    cluster.environment["GAUNTLET_SERVER"] = server = "https://" + cluster.address_of("gateway")
    cluster.start(*SERVICES)
    quick = "--max-input-tokens 128 --max-output-tokens 16 --best-of 2 --latency-budget 0.01".split()
    board = cluster.gauntlet("run", SMOL, "HuggingFaceTB/SmolLM2-135M", "--server", server, *quick)["leaderboard"]
    assert [(row["status"], row["num_battles"]) for row in board] == [("deployed", 4)] * 2
    question = ["What is the capital of France?", "--temperature", "0"]
    assert "Paris" in cluster.gauntlet("chat", "smollm2-135m-instruct_v1", *question)["reply"]

    def ask(address, *flags):
        command = ["grpcurl", "-connect-timeout", "2", *flags, address, "gauntlet.v1.DeployerService/ListDeployments"]
        return subprocess.run(command, capture_output=True, text=True)

    trust = ["-cacert", cluster.environment["GAUNTLET_TLS_CA"]]
    token = ["-H", f"authorization: Bearer {cluster.environment['GAUNTLET_SERVICE_TOKEN']}"]
    assert "Unauthenticated" in ask(cluster.addresses["deployer"], *trust).stderr
    assert ask(cluster.addresses["deployer"], "-plaintext", *token).returncode != 0
    deployments = json.loads(ask(cluster.addresses["deployer"], *trust, *token).stdout)["deployments"]
    for address in [*cluster.addresses.values(), *(deployment["address"] for deployment in deployments)]:
        assert b"SERVING" in subprocess.check_output(["grpcurl", *trust, address, "grpc.health.v1.Health/Check"])

    # A service that cannot show the platform's certificate is told nothing.
    cluster.stop(*cluster.copies["intake"])
    cluster.environment |= make_certificate(cluster.folder, "other") | {"GAUNTLET_TLS_CA": trust[1]}
    cluster.start("intake")
    with pytest.raises(RuntimeError, match="certificate"):
        cluster.gauntlet("list")

    secrets = [
        cluster.environment[name] for name in ["GAUNTLET_SERVICE_TOKEN", "GAUNTLET_API_KEY", "AWS_SECRET_ACCESS_KEY"]
    ]
    assert not [log for log in cluster.folder.rglob("*.log") if any(it in log.read_text() for it in secrets)]


def test_limits_and_keys_hold_across_copies_and_without_redis(replicated, servers):
    cluster = replicated
    cluster.environment |= {"GAUNTLET_RATE_LIMIT": "10", "GAUNTLET_MAX_PENDING": "3"}
    # With no quantizer, a submission stays pending.
    cluster.start("intake", "gateway")
    gateways = [cluster.addresses[copy] for copy in cluster.copies["gateway"]]

    def refusals(key, count, *command):
        def one(turn):
            try:
                cluster.gauntlet(*command, "--server", gateways[turn % 2], GAUNTLET_API_KEY=key["secret"])
            except RuntimeError as error:
                return str(error)

        with ThreadPoolExecutor(count) as pool:
            return [refusal for refusal in pool.map(one, range(count)) if refusal]

    def new_key(role):
        return cluster.gauntlet("keys", "create", role, "--role", role)

    file = cluster.folder / "spec.json"
    file.write_text(json.dumps(tiny.spec("a")))
    full = refusals(new_key("developer"), 5, "submit", "--file", file)
    assert len(full) == 2 and all("the queue is full" in refusal for refusal in full), full

    # Each copy sees only 8, so neither would refuse by itself. A new minute may spoil one try.
    assert any(len(refusals(new_key("reader"), 16, "list")) == 6 for _ in range(2))

    servers.crash("redis")
    key = new_key("reader")
    assert refusals(key, 4, "list") == []
    cluster.gauntlet("keys", "revoke", key["id"])
    eventually("both copies refused it", lambda: sum("revoked" in it for it in refusals(key, 2, "list")) == 2)


def test_a_slip_in_the_settings_is_named_and_leaves_nothing_open(replicated):
    cluster = replicated
    for service, slip, cause in [
        ("gateway", {"GAUNTLET_DATABASE_URL": ""}, "--database-url"),
        ("gateway", {"GAUNTLET_ADMIN_KEY": ""}, "GAUNTLET_ADMIN_KEY"),
        (
            "intake",
            {"GAUNTLET_DATABASE_URL": cluster.environment["GAUNTLET_DATABASE_URL"] + "x"},
            "cannot open PostgreSQL at",
        ),
        ("quantizer", {"AWS_ALLOW_HTTP": "false"}, "AWS_ALLOW_HTTP"),
    ]:
        cluster.run("slip", [BINARIES / f"gauntlet-{service}", "--listen", "127.0.0.1:0"], **slip)
        assert cluster.processes["slip"].wait(60) == 1 and cause in cluster.log("slip").read_text().splitlines()[-1]
    cluster.start("intake")
    cluster.environment["GAUNTLET_SERVICE_TOKEN"] += "x"
    cluster.start("gateway")
    with pytest.raises(RuntimeError, match="GAUNTLET_SERVICE_TOKEN"):
        cluster.gauntlet("list")
    assert all("listening" in cluster.log(copy).read_text() for copy in cluster.copies["gateway"])


def test_a_backup_brings_back_everything_on_new_servers(replicated, servers, tmp_path):
    old = replicated
    old.environment |= {"GAUNTLET_JUDGE": tiny.REWARD, "GAUNTLET_BATTLES": "0"}
    old.start(*SERVICES)
    ids = [tiny.deploy(old, "a"), tiny.deploy(old, "b", "qwen3")]
    tiny.vote(old, "kept")
    key = old.gauntlet("keys", "create", "ann", "--role", "admin")["secret"]

    def state(cluster):
        asked = [["list"], ["keys", "list"], ["audit"], ["feedback", ids[0]]]
        board = [(row["submission_id"], row["rating"]) for row in cluster.gauntlet("leaderboard")["leaderboard"]]
        answers = [cluster.gauntlet(*command, GAUNTLET_API_KEY=key) for command in asked]
        return board, answers, [tiny.reply(cluster, one) for one in ids]

    def follow_the_manual(cluster, heading):
        script = MANUAL.read_text().split(f"# {heading}\n")[1].split("\n\n")[0].split("```")[0]
        remote = {"TYPE": "s3", "PROVIDER": "Minio", "ENDPOINT": servers.s3}
        remote |= {"ACCESS_KEY_ID": "gauntlet", "SECRET_ACCESS_KEY": servers.s3_secret}
        environment = cluster.environment | {f"RCLONE_CONFIG_S3_{name}": value for name, value in remote.items()}
        subprocess.run(["bash", "-euc", script], env=environment, cwd=tmp_path, check=True)

    before = state(old)
    follow_the_manual(old, "Back up, while it runs")
    old.stop(*reversed(old.processes))

    (tmp_path / "new").mkdir()
    with Cluster.replicated(tmp_path / "new", servers.settings()) as new:
        new.environment |= {"GAUNTLET_JUDGE": tiny.REWARD, "GAUNTLET_BATTLES": "0"}
        follow_the_manual(new, "Restore, into an empty database, before any service starts")
        new.start(*SERVICES)
        assert state(new) == before
        assert tiny.deploy(new, "a") == "a_v2"
