"""What a company puts around the platform: a connection pooler, a collector behind TLS, and a disk that fills."""

import json
import socket
import ssl
import subprocess
import sys
import urllib.error
from pathlib import Path

import tiny
from cluster import BINARIES, SERVICES, eventually, free_address, grpcurl
from control_plane import certify
from servers import DIRECT, free_port, program, unprivileged

DEBIAN = Path(sys.prefix) / "debian/usr"


def test_the_services_run_behind_pgbouncer_as_it_comes(cluster, servers):
    database, port = servers.new_database().rsplit("/", 1)[1], free_port()
    (cluster.folder / "users.txt").write_text('"gauntlet" ""\n')
    config = cluster.folder / "pgbouncer.ini"
    config.write_text(
        f"[databases]\n* = host=127.0.0.1 port={servers.ports['postgres']}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\npool_mode = session\n"
        f"auth_type = trust\nauth_file = {cluster.folder}/users.txt\n"
    )
    libraries = ":".join(map(str, DEBIAN.glob("lib/*-linux-gnu")))
    cluster.run("pgbouncer", [*unprivileged(), DEBIAN / "sbin/pgbouncer", config], LD_LIBRARY_PATH=libraries)
    url = cluster.environment["GAUNTLET_DATABASE_URL"] = f"postgres://gauntlet@127.0.0.1:{port}/{database}"
    eventually("PgBouncer started", lambda: subprocess.run([program("pg_isready"), "-qd", url]).returncode == 0)
    cluster.start(*SERVICES)

    assert len(tiny.reply(cluster, tiny.deploy(cluster, "pooled"))) == 2
    stored = subprocess.check_output([program("psql"), "-XAt", url, "-c", "SELECT id FROM submissions"], text=True)
    assert stored == "pooled_v1\n"


def test_spans_go_to_a_collector_behind_tls(cluster):
    folder = cluster.folder / "tls"
    certify(folder, "IP:127.0.0.1")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "tls.crt", folder / "tls.key")
    tls.set_alpn_protocols(["h2"])
    # The authority is first the collector's own, and then one of the system's.
    for trust in ["OTEL_EXPORTER_OTLP_CERTIFICATE", "SSL_CERT_FILE"]:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.settimeout(120)
            endpoint, address = f"https://127.0.0.1:{listener.getsockname()[1]}", free_address()
            settings = {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_BSP_SCHEDULE_DELAY": "50"}
            command = [BINARIES / "gauntlet-quantizer", "--listen", address]
            cluster.addresses["quantizer"] = address
            cluster.run("quantizer", command, **settings, **{trust: str(folder / "ca.crt")})
            cluster.await_service("quantizer")
            grpcurl("-d", json.dumps({"key": "0" * 64}), address, "gauntlet.v1.QuantizerService/CheckArtifact")

            connection, received = listener.accept()[0], b""
            connection.settimeout(120)
            with tls.wrap_socket(connection, server_side=True) as collector:
                while b"QuantizerService/CheckArtifact" not in received:
                    assert (more := collector.recv(1 << 16))
                    received += more
            assert b"gauntlet-quantizer" in received
        cluster.stop("quantizer")


def test_a_platform_is_not_healthy_while_its_disk_is_full(cluster):
    address, data = cluster.addresses["gateway"], cluster.folder / "data"
    data.mkdir()
    small_disk = ["bwrap", "--die-with-parent", "--dev-bind", "/", "/", "--size", str(32 << 20), "--tmpfs", data]
    # The shell shares the platform's disk, and fills or frees it whenever a file outside says so.
    script = """
        "$0" up --listen "$1" --data "$2" &
        until [ -e "$2/../fill" ]; do sleep 0.05; done; cat /dev/zero >"$2/filler"
        until [ -e "$2/../free" ]; do sleep 0.05; done; rm "$2/filler"; wait
    """
    cluster.run("gateway", [*small_disk, "--unshare-pid", "sh", "-c", script, BINARIES / "gauntlet", address, data])
    cluster.await_service("gateway")

    def health():
        status = json.loads(grpcurl(address, "grpc.health.v1.Health/Check"))["status"]
        try:
            return DIRECT.open(f"http://{address}/health").status, status
        except urllib.error.HTTPError as error:
            return error.code, status

    assert health() == (200, "SERVING")
    # The gateway answers before the other services have made their databases, and they cannot on a full disk.
    for call in ["DeployerService/ListDeployments", "CampaignService/ListCampaigns", "RankingService/GetLeaderboard"]:
        cluster.call(call)
    (cluster.folder / "fill").touch()
    eventually("it was not healthy", lambda: health() == (503, "NOT_SERVING"))
    (cluster.folder / "free").touch()
    eventually("it was healthy again", lambda: health() == (200, "SERVING"))
