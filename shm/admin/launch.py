"""Start and stop a daemon as a subprocess, without importing any of the daemon's code."""

import contextlib
import dataclasses
import json
import os
import select
import subprocess
import sys
from collections.abc import Callable
from typing import IO, Final, TypeAlias

from ngramd.shm.admin.config import DaemonConfig
from ngramd.shm.arguments import as_int_in_range
from ngramd.shm.errors import DaemonError
from ngramd.shm.limits import WORKERS_MAX
from ngramd.shm.log import logger
from ngramd.shm.segment.file import check_name, remove_if_dead
from ngramd.shm.segment.mapping import Segment, Watchdog

Process: TypeAlias = "subprocess.Popen[bytes]"

READY: Final = "ready"
_EXIT_TIMEOUT_S: Final = 5.0  # This is enough for a daemon that has nothing to save.
_SAVE_SILENCE_S_MAX: Final = 60.0
_PROGRESS_POLL_MS: Final = 500
_WORKING_DIR: Final = "/"
# This is `python -P -m`, which Python 3.10 lacks. Plain -m would run a checkout at /ngramd.
_RUN_MODULE: Final = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "import runpy; runpy.run_module(sys.argv[1], run_name='__main__')"
)


def launch(
    config: DaemonConfig,
    log: IO[str] | int | None = None,
    on_warning: Callable[[str], None] = lambda _warning: None,
) -> Process:
    """Start a daemon, and return its supervisor once ready. It logs to `log`, or to our stderr."""
    process = spawn(config, log)
    try:
        for warning in await_ready(process, config.name):
            on_warning(warning)
    except BaseException:
        terminate(process, config.name)
        raise
    return process


def spawn(config: DaemonConfig, log: IO[str] | int | None = None) -> Process:
    check_name(config.name)
    as_int_in_range(config.workers, "workers", 1, WORKERS_MAX)
    settings = json.dumps(dataclasses.asdict(config), default=int)
    variables = {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "OPENBLAS_NUM_THREADS": "1",  # The supervisor forks, so it should have no threads.
    }
    process = subprocess.Popen(
        [sys.executable, "-c", _RUN_MODULE, "ngramd.daemon", config.name],  # The name is for `ps`.
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=log,
        cwd=_WORKING_DIR,
        env=os.environ | variables,
        # If our whole process group is killed, the daemon lives to remove its segment.
        start_new_session=True,
    )
    assert process.stdin is not None
    with contextlib.suppress(BrokenPipeError), process.stdin:  # `ps` would show arguments.
        process.stdin.write(settings.encode())
    return process


def await_ready(process: Process, name: str) -> list[str]:
    """Wait until the daemon reports that it is ready, and return its start-up warnings."""
    assert process.stdout is not None
    with process.stdout as reports:
        poller = select.poll()  # An engine may have more descriptors than select() takes.
        poller.register(reports, select.POLLIN)
        watchdog = Watchdog.of_start(name)
        while not poller.poll(_PROGRESS_POLL_MS):
            watchdog.check(_read_progress(name))
        report = reports.readline().decode(errors="replace").strip()
    if not report.startswith(READY):
        raise DaemonError(report or f"daemon {name!r} ended with code {process.wait()} at start")
    return list(json.loads(report.removeprefix(READY)))


def terminate(process: Process, name: str) -> None:
    """Stop the daemon, and wait for its last save for as long as that makes progress."""
    process.terminate()
    try:
        process.wait(_EXIT_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        _await_last_save(process, name)
    process.kill()
    process.wait()
    with contextlib.suppress(DaemonError):  # Another user's segment is not ours to remove.
        remove_if_dead(name)


def _await_last_save(process: Process, name: str) -> None:
    try:
        segment = Segment.attach(name, timeout_s=0)
    except DaemonError:  # It is still starting, or has saved already.
        return
    with contextlib.closing(segment):
        header, watchdog = segment.control.header, Watchdog(name, "saving", _SAVE_SILENCE_S_MAX)
        if header.pid != process.pid or not segment.control.corpus.has_state_dir:
            return
        while process.returncode is None:
            try:
                watchdog.check(header.progress)
            except DaemonError:
                message = "daemon %r is killed: its last save has made no progress for %g s"
                logger.error(message, name, _SAVE_SILENCE_S_MAX)
                return
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_PROGRESS_POLL_MS / 1000)


def _read_progress(name: str) -> int:
    try:
        with contextlib.closing(Segment.attach(name, ready=False, timeout_s=0)) as segment:
            return segment.control.header.progress
    except DaemonError:
        return 0
