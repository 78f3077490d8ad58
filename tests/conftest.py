import contextlib
import logging
import os
import secrets
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from ngramd.shm import Client, DraftOptions
from ngramd.shm.admin.config import DaemonConfig
from ngramd.shm.admin.launch import launch
from ngramd.shm.admin.private_daemon import PrivateDaemon
from ngramd.shm.segment.file import remove_if_dead
from tests.support.forking import REAL_POPEN, forking, restoring_variables
from tests.support.processes import RUN_MARKER, unique_name, wait_until
from tests.support.traffic import SUFFIX


@pytest.fixture(scope="session", autouse=True)
def _own_host(tmp_path_factory):
    """Keep the run apart from the host's daemons and the user's settings, and leave nothing."""
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
        pytest.MonkeyPatch.context() as patches,
    ):
        os.chmod(folder, 0o1777)  # As /dev/shm is, since some tests act as other users.
        for variable in [one for one in os.environ if one.startswith("NGRAMD_")]:
            patches.delenv(variable)
        patches.setenv("NGRAMD_SHM_DIR", folder)
        patches.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("logs")))
        # Every process that a test starts inherits the marker, even one that leaves its parent.
        patches.setenv(RUN_MARKER, marker := secrets.token_hex(8))
        with forking():
            yield
        _check_no_process_is_left(marker)
        assert os.listdir(folder) == []


def _check_no_process_is_left(marker):
    def survivors():
        everyone = psutil.process_iter(["environ", "cmdline"])
        return [p.info["cmdline"] for p in everyone if marker in (p.info["environ"] or {}).values()]

    with contextlib.suppress(AssertionError):
        wait_until(lambda: not survivors(), timeout_s=5)
    assert survivors() == []


@pytest.fixture(autouse=True)
def _variables_are_restored():
    with restoring_variables():
        yield


@pytest.fixture
def new_interpreters(monkeypatch):
    """Start daemons and commands as users do, and not as forks, for a test of how they start."""
    monkeypatch.setattr(subprocess, "Popen", REAL_POPEN)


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
def checkout_at_the_root(tmp_path_factory, monkeypatch, new_interpreters):
    """A daemon works in /, where a container may well have another ngramd."""
    root = tmp_path_factory.mktemp("root")
    for path in (root / "ngramd/daemon/__init__.py", root / "runpy.py"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("raise ImportError('not the installed one')")
    monkeypatch.setattr("ngramd.shm.admin.launch._WORKING_DIR", str(root))


@pytest.fixture(params=["ngram", "suffix"])
def drafter(request):
    return request.param


@pytest.fixture
def options(drafter):
    """They draft from any match, and for `suffix` with a corpus, as an engine's would."""
    return SUFFIX if drafter == "suffix" else DraftOptions(prompt_lookup_min=1, prompt_lookup_max=8)


@pytest.fixture
def two_cpus():
    """Run the test on one CPU, and give it and another."""
    allowed = sorted(os.sched_getaffinity(0))
    if len(allowed) < 2:
        pytest.skip("this needs two CPUs")
    os.sched_setaffinity(0, allowed[:1])
    yield allowed[:2]
    os.sched_setaffinity(0, allowed)


@pytest.fixture
def name():
    """A name that no daemon has."""
    unused = unique_name()
    yield unused
    wait_until(lambda: remove_if_dead(unused))


@pytest.fixture
def shm_dir(monkeypatch):
    """A folder of segments for this test alone, which may have its own `default` daemon there."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        monkeypatch.setenv("NGRAMD_SHM_DIR", folder)
        yield Path(folder)


@pytest.fixture
def start_daemon(name):
    """Starts daemons called `name`, which the test may break."""
    supervisors = []

    def start(workers, corpus_bytes=32 << 20, **settings):
        config = DaemonConfig(
            name, workers, corpus_bytes=corpus_bytes, owner_pid=os.getpid(), **settings
        )
        supervisors.append(launch(config))
        return supervisors[-1]

    yield start
    for supervisor in supervisors:
        supervisor.terminate()
        supervisor.wait()


@pytest.fixture(autouse=True)
def _logs_start_unlimited():
    """Or a test that looks for a message would depend on how often earlier ones caused it."""
    for logger in map(logging.getLogger, ("ngramd", "vllm.ngramd")):
        for limit in logger.filters:
            limit._windows.clear()


def pytest_sessionfinish(session):
    if hasattr(session.config, "workerinput"):  # One of several processes, and others still run.
        return
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if reporter.stats.get("skipped") and os.environ.get("CI"):
        reporter.write_line("\nFAILED: a test was skipped, and every test can run in CI", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
