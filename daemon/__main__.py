"""The background daemon that `ngramd.shm.launch` starts. People use `ngramd start`.

It reports on standard output, once: "ready", or why it is not.
"""

import contextlib
import logging
import os
import sys

from ngramd.daemon.supervisor import Supervisor, log_to
from ngramd.shm.errors import DaemonError
from ngramd.shm.launch import READY


def _report(message: str) -> None:
    with contextlib.suppress(BrokenPipeError):  # The launcher stops listening after one line.
        os.write(sys.stdout.fileno(), f"{message}\n".encode())


def main(name: str, workers: int, owner_pid: int | None) -> int:
    log_to(None, name)
    try:
        Supervisor(name, workers, owner_pid).run(on_ready=lambda: _report(READY))
    except DaemonError as error:
        logging.getLogger("ngramd").error("%s", error)
        _report(str(error))
        return 1
    except Exception as error:
        _report(f"daemon {name!r} failed: {error!r:.300}")
        raise
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]) or None))
