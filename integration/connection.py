"""Rank 0's client, with the private daemon if it had to start one."""

import contextlib

import ngramd.shm
from ngramd.shm.admin.private_daemon import PrivateDaemon


class Connection:
    def __init__(self, name: str | None, workers: int, deadline_ms: float | None) -> None:
        with contextlib.ExitStack() as resources:
            if name is None:
                name = resources.enter_context(PrivateDaemon(workers)).name
            # `Client` loads numba on first use, which spares the other ranks.
            self.client = resources.enter_context(ngramd.shm.Client.connect(name, deadline_ms))
            self._resources = resources.pop_all()
        self.daemon_name = name

    def close(self) -> None:
        self._resources.close()
