"""A fleet's log in a Ray actor, which the first host to need it starts."""

import bisect
import collections
import logging
import os
import sys
import time
from pathlib import Path
from typing import Any, Final

from ngramd.daemon.fleet.address import FleetAddress
from ngramd.daemon.fleet.log import TIMEOUT_S, Entry, LogError, Orders

NAMESPACE: Final = "ngramd"  # Ray's, for its actors' names.
_START_TIMEOUT_S: Final = 10.0


class Topics:
    """The actor. Its cursors are times, so those of an earlier actor lie before all of its own."""

    def __init__(self) -> None:
        self._topics: dict[str, list[Entry]] = collections.defaultdict(list)
        self._cursor = 0

    def carry_out(self, orders: Orders) -> list[list[Entry]]:
        for topic, cursor in orders.deletions:
            del self._topics[topic][self._end_of(topic, cursor - 1) : self._end_of(topic, cursor)]
        for topic, cursor in orders.trims:
            del self._topics[topic][: self._end_of(topic, cursor)]
        for topic, data in orders.appends:
            self._cursor = max(self._cursor + 1, time.time_ns())
            self._topics[topic].append(Entry(self._cursor, data))
        pages = []
        for topic, cursor, count in orders.reads:
            start = self._end_of(topic, cursor or 0)
            pages.append(self._topics[topic][start : start + count])
        return pages

    def _end_of(self, topic: str, cursor: int) -> int:
        return bisect.bisect(self._topics[topic], cursor, key=lambda entry: entry.cursor)


class RayLog:
    """Ray starts threads, so it is imported only by the process that uses this."""

    def __init__(self, address: FleetAddress) -> None:
        self._address = address
        self._actor: Any = None

    def carry_out(self, orders: Orders) -> list[list[Entry]]:
        import ray

        try:
            timeout_s = TIMEOUT_S if self._actor else _START_TIMEOUT_S
            self._actor = self._actor or self._find_actor()
            pages: list[list[Entry]] = ray.get(
                self._actor.carry_out.remote(orders), timeout=timeout_s
            )
        except (ray.exceptions.RayError, OSError, RuntimeError, ValueError) as error:
            self._actor = None
            raise LogError(str(error).strip().partition("\n")[0] or repr(error)) from None
        return pages

    def _find_actor(self) -> Any:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        if not ray.is_initialized():
            # Ray's workers import from the folder that we are in, where another ngramd may lie.
            folder = Path.cwd()
            os.chdir(sys.prefix)
            try:
                ray.init(
                    self._address.server,
                    namespace=NAMESPACE,
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                )
            finally:
                os.chdir(folder)
        # This node has ngramd installed, and a head node may not.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        actor_class = ray.remote(num_cpus=0, scheduling_strategy=here)(Topics)
        name = f"fleet-{self._address.name}"
        return actor_class.options(name=name, lifetime="detached", get_if_exists=True).remote()
