"""Remove a private daemon's segment even if the daemon is killed.

A named daemon's is removed by the next of that name, but a private name is never used again. And
vLLM kills its whole process tree when it shuts down, so the janitor stands outside that tree.
"""

import os
import signal

from ngramd.shm.segment.file import remove_when_dead


def start_janitor(name: str) -> None:
    if middle := os.fork():
        os.waitpid(middle, 0)
        return
    try:
        if os.fork() == 0:  # An orphan from here on.
            os.setsid()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.closerange(0, 3)  # Or whoever reads the daemon's output would wait for us.
            remove_when_dead(name)
    finally:
        os._exit(0)
