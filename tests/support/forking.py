"""Start real daemons in a fraction of a second, as forks of a process that has compiled them."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import threading

from ngramd.shm import DaemonError
from ngramd.shm.admin.launch import READY
from tests.support.processes import ROOT, has_ended, wait_until


class Forker(contextlib.AbstractContextManager):
    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        variables = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
        command = [sys.executable, "-m", __name__]
        self.process = subprocess.Popen(command, cwd=ROOT, env=variables, **pipes)
        self._lock = threading.Lock()

    def start(self, config, log):
        """Return the supervisor's pid once it is ready. It ends with the forker, if not before."""
        report = log.with_suffix(".report")
        report.write_text("")
        settings = dataclasses.asdict(config) | {"owner_pid": self.process.pid}
        with self._lock:
            print(json.dumps([settings, str(report), str(log)]), file=self.process.stdin)
            pid = int(self.process.stdout.readline())
        wait_until(lambda: report.read_text() or has_ended(pid), 120)
        if not report.read_text().startswith(READY):
            wait_until(lambda: has_ended(pid))
            raise DaemonError(report.read_text())
        return pid

    def __exit__(self, *_exception):
        self.process.communicate()


def serve():
    import ngramd.daemon.fleet.redis_log  # noqa: F401
    from ngramd.daemon.__main__ import main
    from ngramd.daemon.supervisor import supervisor
    from ngramd.shm.admin.config import DaemonConfig

    supervisor.compile_unpack()
    supervisor.compile_loop()
    supervisor.compile_entries()
    supervisor.compile_editor()
    supervisor.compile_readers()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # So that no daemon stays as a zombie.
    for settings, report, log in map(json.loads, sys.stdin):
        if pid := os.fork():
            print(pid, flush=True)
            continue
        try:
            os.dup2(os.open(report, os.O_WRONLY), 1)
            os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
            main(DaemonConfig(**settings))
        finally:
            os._exit(0)


if __name__ == "__main__":
    serve()
