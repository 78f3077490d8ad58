"""A daemon for one process alone."""

import os
import secrets
import threading
import weakref
from typing import Final

from ngramd.shm.admin.config import DaemonConfig
from ngramd.shm.admin.launch import await_ready, launch, spawn, terminate
from ngramd.shm.errors import DaemonError
from ngramd.shm.log import logger

PRIVATE_WORKERS: Final = 2
_RESTART_DELAY_S: Final = 1.0


class PrivateDaemon:
    """It ends when this process does, however that dies, and is replaced if it dies first."""

    def __init__(self, workers: int = PRIVATE_WORKERS) -> None:
        self.name = f"private-{os.getpid()}-{secrets.token_hex(4)}"
        restarter = _Restarter(
            DaemonConfig(self.name, workers, owner_pid=os.getpid(), is_private=True)
        )
        self._close = weakref.finalize(self, restarter.close)

    def close(self) -> None:
        self._close()

    def __enter__(self) -> "PrivateDaemon":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()


class _Restarter:
    def __init__(self, config: DaemonConfig) -> None:
        self._config = config
        self._process = launch(config)
        self._closed = threading.Event()
        self._spawning = threading.Lock()
        threading.Thread(target=self._keep_running, name="ngramd-restarter", daemon=True).start()

    def close(self) -> None:
        if os.getpid() == self._config.owner_pid:  # A forked child must not end its parent's.
            with self._spawning:
                self._closed.set()
            terminate(self._process, self._config.name)

    def _keep_running(self) -> None:
        # An exit code of 0 means that someone asked it to stop.
        while self._process.wait() != 0 and not self._closed.wait(_RESTART_DELAY_S):
            logger.warning("the private daemon ended with code %d", self._process.returncode)
            try:
                with self._spawning:
                    if self._closed.is_set():
                        return
                    self._process = spawn(self._config)
                await_ready(self._process, self._config.name)
            except (DaemonError, OSError) as error:
                if not self._closed.is_set():
                    logger.error("the private daemon cannot start again: %s", error)
                return
