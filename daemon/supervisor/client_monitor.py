"""Log the clients that come and go, and free the counters of names that have long been idle."""

import time
from typing import Final

from ngramd.shm.admin.counters import free_counters, name_of, read_counters
from ngramd.shm.limits import CLIENTS_MAX
from ngramd.shm.log import events
from ngramd.shm.segment.client_slots import vacate_abandoned_client_slots
from ngramd.shm.segment.mapping import Segment
from ngramd.shm.wire.layout import NAMED_COUNTERS_MAX, CounterTable

_IDLE_S: Final = 3600.0


class ClientMonitor:
    def __init__(self, segment: Segment) -> None:
        self._segment, self._control = segment, segment.control
        self._attaches = [0] * CLIENTS_MAX
        self._present: dict[int, tuple[int, str]] = {}  # Each client slot's pid and engine name.
        self._steps: dict[str, dict[str, int]] = {"engines": {}, "namespaces": {}}
        self._next_check_s = time.monotonic() + _IDLE_S

    def poll(self) -> None:
        dead = vacate_abandoned_client_slots(self._segment)
        for number, client_slot in enumerate(self._control.clients):
            if client_slot.attaches != self._attaches[number]:
                self._note_leaving(number, dead)
                self._attaches[number] = client_slot.attaches
                name = name_of(self._control.engines.items[client_slot.engine % NAMED_COUNTERS_MAX])
                self._present[number] = client_slot.last_pid, name
                events.info("client %d of the engine %r attached", client_slot.last_pid, name)
            if not client_slot.pid:
                self._note_leaving(number, dead)
        if time.monotonic() > self._next_check_s:
            self._next_check_s = time.monotonic() + _IDLE_S
            self._free_idle("engines", {name for _, name in self._present.values()})
            self._free_idle("namespaces", set())

    def _note_leaving(self, number: int, dead: list[int]) -> None:
        if number in self._present:
            pid, name = self._present.pop(number)
            how = "died; its requests are freed" if pid in dead else "detached"
            events.info("client %d of the engine %r %s", pid, name, how)

    def _free_idle(self, kind: str, kept: set[str]) -> None:
        table: CounterTable = getattr(self._control, kind)
        steps = {name: usage.steps for name, usage in read_counters(table).items()}
        idle = {name for name, _ in steps.items() & self._steps[kind].items()} - kept
        free_counters(table, idle.__contains__)
        self._steps[kind] = steps
