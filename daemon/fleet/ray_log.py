"""A fleet's log in a Ray actor, which the first host to need it starts."""

import bisect
import collections
import logging
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Final

from ngramd.daemon.fleet.address import FleetAddress
from ngramd.daemon.fleet.log import TIMEOUT_S, Entry, LogError, Orders

NAMESPACE: Final = "ngramd"  # The Ray namespace in which the actors are named.
_START_TIMEOUT_S: Final = 10.0


class Topics:
    """This is the actor. Its cursors are times, so an earlier actor's lie before all of its own.

    It runs in the cluster's own Python, which lacks ngramd if that came with a job's environment.
    So this class is pickled by value, and may use nothing but the standard library.
    """

    def __init__(self) -> None:
        self._topics: dict[str, list[tuple[int, bytes]]] = collections.defaultdict(list)
        self._cursor = 0

    def carry_out(self, orders: SimpleNamespace) -> list[list[tuple[int, bytes]]]:
        for topic, cursor in orders.deletions:
            del self._topics[topic][self._end_of(topic, cursor - 1) : self._end_of(topic, cursor)]
        for topic, cursor in orders.trims:
            del self._topics[topic][: self._end_of(topic, cursor)]
        for topic, data in orders.appends:
            self._cursor = max(self._cursor + 1, time.time_ns())
            self._topics[topic].append((self._cursor, data))
        pages = []
        for topic, cursor, count in orders.reads:
            start = self._end_of(topic, cursor or 0)
            pages.append(self._topics[topic][start : start + count])
        return pages

    def _end_of(self, topic: str, cursor: int) -> int:
        return bisect.bisect(self._topics[topic], cursor, key=lambda entry: entry[0])


def start_log_actor(fleet_name: str, *, detached: bool = False) -> Any:
    """Return the actor that keeps the log of the fleet `fleet_name`, and start it if need be.

    If a job calls this before it starts its daemons, the actor is the job's: Ray ends it when the
    job ends or drops the handle. Otherwise the first daemon starts one that is `detached`.
    """
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    node_id = ray.get_runtime_context().get_node_id()
    actor_class = ray.remote(Topics).options(
        name=f"fleet-{fleet_name}",
        namespace=NAMESPACE,
        get_if_exists=True,
        lifetime="detached" if detached else None,
        num_cpus=0,
        scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=True),
        # Tens of calls per second from each host would push jobs' tasks out of Ray's history.
        enable_task_events=False,
    )
    return actor_class.remote()


class RayLog:
    """Call the actor. Ray starts threads, so it is imported only after the fork."""

    def __init__(self, address: FleetAddress) -> None:
        self._address = address
        self._actor: Any = None

    def carry_out(self, orders: Orders) -> list[list[Entry]]:
        # Below a `uv run`, Ray would try to ship our working folder to the cluster as a uv project.
        # It reads this when it is imported.
        os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
        import ray

        try:
            timeout_s = TIMEOUT_S if self._actor else _START_TIMEOUT_S
            self._actor = self._actor or self._find_actor()
            call = self._actor.carry_out.remote(SimpleNamespace(**vars(orders)))
            pages = ray.get(call, timeout=timeout_s)
        except (ray.exceptions.RayError, OSError, RuntimeError, ValueError) as error:
            self._actor = None
            raise LogError(str(error).strip().partition("\n")[0] or repr(error)) from None
        return [[Entry(*entry) for entry in page] for page in pages]

    def _find_actor(self) -> Any:
        import ray

        if not ray.is_initialized():
            # Ray's workers import from the folder that we are in, where any module may lie.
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
        return start_log_actor(self._address.name, detached=True)
