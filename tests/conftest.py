import contextlib
import os
import secrets

import psutil
import pytest

from ngramd.shm import Client
from ngramd.shm.admin.config import DaemonConfig
from ngramd.shm.admin.launch import launch
from ngramd.shm.admin.private_daemon import PrivateDaemon
from ngramd.shm.segment.file import remove_if_dead
from tests.support.processes import RUN_MARKER, segments, unique_name, wait_until


@pytest.fixture(scope="session", autouse=True)
def _nothing_is_left_behind():
    """Every process that a test starts inherits the marker, even one that leaves its parent."""
    os.environ[RUN_MARKER] = marker = secrets.token_hex(8)
    segments_before = segments()
    yield

    def survivors():
        everyone = psutil.process_iter(["environ", "cmdline"])
        return [p.info["cmdline"] for p in everyone if marker in (p.info["environ"] or {}).values()]

    with contextlib.suppress(AssertionError):
        wait_until(lambda: not survivors(), timeout_s=5)
    assert survivors() == []
    assert segments() <= segments_before


@pytest.fixture(scope="session")
def daemon():
    """Shared by the tests that do it no harm."""
    with PrivateDaemon(workers=3) as running:
        yield running


@pytest.fixture
def client(daemon):
    with Client.connect(daemon.name, deadline_ms=None) as connected:
        yield connected


@pytest.fixture
def name():
    """A name that no daemon has."""
    unused = unique_name()
    yield unused
    wait_until(lambda: remove_if_dead(unused))


@pytest.fixture
def start_daemon(name):
    """Starts daemons called `name`, which the test may break."""
    supervisors = []

    def start(workers, **settings):
        supervisors.append(launch(DaemonConfig(name, workers, owner_pid=os.getpid(), **settings)))
        return supervisors[-1]

    yield start
    for supervisor in supervisors:
        supervisor.terminate()
        supervisor.wait()


def pytest_sessionfinish(session):
    skipped = session.config.pluginmanager.get_plugin("terminalreporter").stats.get("skipped")
    if skipped and os.environ.get("CI"):  # Every test here can run there.
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
