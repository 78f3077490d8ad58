"""A daemon for one process alone, or for the few that agree on its name."""

import contextlib
import os
import secrets
import threading
import weakref
from typing import Final

from ngramd.shm.admin.config import DEFAULT_CORPUS_BYTES, DaemonConfig
from ngramd.shm.admin.control import is_usable
from ngramd.shm.admin.launch import Process, await_ready, launch, spawn, terminate
from ngramd.shm.arguments import as_int_in_range
from ngramd.shm.errors import DaemonError
from ngramd.shm.limits import CORPUS_BYTES_MAX, CORPUS_BYTES_MIN, RETENTION_S_MAX
from ngramd.shm.log import logger
from ngramd.shm.segment.file import list_names, remove_if_dead

PRIVATE_PREFIX: Final = "private-"
PRIVATE_WORKERS: Final = 2
_RESTART_DELAY_S: Final = 1.0


class PrivateDaemon:
    """A daemon that ends with this process, even a killed one, and restarts if it dies first.

    Of the processes that give the same `key`, one starts the daemon. The others stand by to start
    the next. The other arguments are those of `ngramd start`.
    """

    def __init__(
        self,
        workers: int = PRIVATE_WORKERS,
        key: str | None = None,
        *,
        corpus_bytes: int = DEFAULT_CORPUS_BYTES,
        state_dir: str | os.PathLike[str] | None = None,
        retention_s: int | None = None,
        discard_excess: bool = False,
        fleet: str | None = None,
    ) -> None:
        self.name = PRIVATE_PREFIX + (key or f"{os.getpid()}-{secrets.token_hex(4)}")
        if retention_s is not None:
            retention_s = as_int_in_range(retention_s, "retention_s", 1, RETENTION_S_MAX)
        if state_dir == "":
            raise ValueError("state_dir is empty")
        if not isinstance(fleet, str | None):
            raise TypeError(f"fleet must be a URL, not {type(fleet).__name__}")
        config = DaemonConfig(
            self.name,
            workers,
            corpus_bytes=as_int_in_range(
                corpus_bytes, "corpus_bytes", CORPUS_BYTES_MIN, CORPUS_BYTES_MAX
            ),
            state_dir=None if state_dir is None else os.path.abspath(state_dir),
            retention_s=retention_s,
            discard_excess=discard_excess,
            fleet=fleet,
            owner_pid=os.getpid(),
            is_private=True,
        )
        _remove_dead_segments()
        self._restarter = _Restarter(config)
        self._close = weakref.finalize(self, self._restarter.close)

    @property
    def is_ours(self) -> bool:
        """Whether this process started the daemon, and not another with the same key."""
        return self._restarter.process is not None

    def close(self) -> None:
        self._close()

    def __enter__(self) -> "PrivateDaemon":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()


def _remove_dead_segments() -> None:
    """Remove stale private segments. A killed container takes its daemon's janitor with it."""
    for name in list_names():
        if name.startswith(PRIVATE_PREFIX):
            with contextlib.suppress(DaemonError):  # Another user's is not ours to remove.
                remove_if_dead(name)


class _Restarter:
    """Starts the daemon unless another process has, and starts a new one whenever it dies."""

    def __init__(self, config: DaemonConfig) -> None:
        self._config = config
        self.process: Process | None = None  # None while another process's daemon has the name.
        try:
            self.process = None if is_usable(config.name) else launch(config)
        except DaemonError:
            if not is_usable(config.name):  # If it is usable, another process started it first.
                raise
        self._closed = threading.Event()
        self._spawning = threading.Lock()
        threading.Thread(target=self._keep_running, name="ngramd-restarter", daemon=True).start()

    def close(self) -> None:
        if os.getpid() == self._config.owner_pid:  # A fork must not stop its parent's daemon.
            with self._spawning:
                self._closed.set()
            if process := self.process:
                terminate(process, self._config.name)

    def _keep_running(self) -> None:
        while self._await_end():
            try:
                with self._spawning:
                    if self._closed.is_set():
                        return
                    self.process = process = spawn(self._config)
                await_ready(process, self._config.name)
            except (DaemonError, OSError) as error:
                if self._closed.is_set():
                    return
                if not is_usable(self._config.name):
                    logger.error("the private daemon cannot start again: %s", error)
                    return

    def _await_end(self) -> bool:
        """Wait until the daemon ends or we are closed. Return whether to start a new one."""
        if self.process:
            if self.process.wait() == 0 or self._closed.wait(_RESTART_DELAY_S):
                return False  # Someone asked it to stop.
            if not is_usable(self._config.name):
                logger.warning("the private daemon ended with code %d", self.process.returncode)
            self.process = None
        while is_usable(self._config.name):
            if self._closed.wait(_RESTART_DELAY_S):
                return False
        return True
