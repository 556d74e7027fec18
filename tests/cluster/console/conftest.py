import sys
from collections.abc import Iterator

import pytest
import tiny
from browser import Console, console_at
from cluster import TINY, Cluster
from endpoint import Endpoint, serving
from stored import platform


@pytest.fixture(scope="package")
def endpoint() -> Iterator[Endpoint]:
    with serving() as endpoint:
        yield endpoint


@pytest.fixture(scope="package")
def up(tmp_path_factory: pytest.TempPathFactory, endpoint: Endpoint) -> Iterator[Cluster]:
    """A platform with keys, on which a_v1 and b_v1 are live. A test leaves them so, and nothing else live."""
    folder = tmp_path_factory.mktemp("console")
    settings = {"GAUNTLET_JUDGE": tiny.REWARD, "GAUNTLET_BATTLES": "4", "GAUNTLET_ENDPOINT_HOSTS": endpoint.host}
    with platform(folder, GAUNTLET_MODEL_FOLDERS=f"{TINY},{folder},{sys.prefix}", **settings) as cluster:
        cluster.environment["GAUNTLET_API_KEY"] = cluster.gauntlet("keys", "create", "ops", "--role", "admin")["secret"]
        tiny.deploy(cluster, "a")
        tiny.deploy(cluster, "b", "qwen3")
        yield cluster


@pytest.fixture
def console(up: Cluster) -> Iterator[Console]:
    with console_at(up.addresses["gateway"], up.environment["GAUNTLET_API_KEY"]) as console:
        yield console
