"""Run the background daemon that `ngramd.shm.admin.launch` starts. People use `ngramd start`.

It reads its settings as JSON from standard input. It then writes one line to standard output:
either "ready" and a JSON list of warnings, or the reason why it could not start.
"""

import contextlib
import json
import os
import sys

from ngramd.daemon.supervisor.log_output import log_to, logging_fatal_error
from ngramd.daemon.supervisor.supervisor import Supervisor
from ngramd.shm.admin.config import DaemonConfig
from ngramd.shm.admin.launch import READY
from ngramd.shm.errors import DaemonError


def _report(message: str) -> None:
    with contextlib.suppress(BrokenPipeError):  # The launcher stops listening after one line.
        os.write(sys.stdout.fileno(), f"{message}\n".encode())


def main(config: DaemonConfig) -> int:
    log_to(sys.stderr.fileno() if config.log_file else None, config)
    try:
        with logging_fatal_error():
            Supervisor(config).run(on_ready=lambda warnings: _report(READY + json.dumps(warnings)))
    except DaemonError as error:
        _report(str(error))
        return 1
    except Exception as error:
        _report(f"daemon {config.name!r} failed: {error!r:.300}")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(DaemonConfig(**json.load(sys.stdin))))
