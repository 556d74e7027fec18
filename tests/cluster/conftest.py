import socket
from collections.abc import Iterator
from pathlib import Path

import pytest
from cluster import Cluster
from servers import Servers, running


@pytest.fixture(scope="session")
def shared_servers() -> Iterator[Servers]:
    with running() as servers:
        yield servers


@pytest.fixture
def servers(shared_servers: Servers) -> Servers:
    """Tests share the servers, and each takes a database and a prefix of the bucket for itself."""
    shared_servers.reset()
    return shared_servers


@pytest.fixture
def cluster(tmp_path: Path) -> Iterator[Cluster]:
    with Cluster(tmp_path) as cluster:
        yield cluster


@pytest.fixture
def replicated(tmp_path: Path, servers: Servers) -> Iterator[Cluster]:
    with Cluster.replicated(tmp_path, servers.settings()) as cluster:
        yield cluster


@pytest.fixture
def own_server() -> Iterator[tuple[str, int]]:
    """The address of a socket that nothing may connect to."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield server.getsockname()
        with pytest.raises(BlockingIOError):
            server.accept()
