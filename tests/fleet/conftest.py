import contextlib
import os

import pytest
import redis

from benchmarks.support.fleet_servers import Valkey, leave_the_network
from ngramd.shm.admin.config import DaemonConfig
from ngramd.shm.admin.launch import launch, terminate
from tests.support.forking import forking
from tests.support.processes import unique_name


@pytest.fixture(scope="session", autouse=True)
def _only_loopback(_own_host):
    leave_the_network()
    with forking():  # The run's own fork server would stay in the host's network.
        yield


@pytest.fixture
def valkey():
    with contextlib.closing(Valkey()) as server, redis.Redis("127.0.0.1", server.port) as client:
        server.client = client
        yield server


@pytest.fixture
def host():
    """Yield a function that starts a daemon in a fleet, and returns its name."""
    with contextlib.ExitStack() as running:

        def start(url, **settings):
            settings = {"corpus_bytes": 32 << 20, "fleet": url} | settings
            config = DaemonConfig(unique_name(), 1, owner_pid=os.getpid(), **settings)
            running.callback(terminate, launch(config), config.name)
            return config.name

        yield start
