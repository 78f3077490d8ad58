"""Log the clients that come and go, age their speed-ups, and free the counters of idle names."""

import time
from typing import Final

from ngramd.shm.admin.counters import age_speedup, free_counters, name_of, read_counters, read_mode
from ngramd.shm.admin.switches import read_switches
from ngramd.shm.limits import CLIENTS_MAX
from ngramd.shm.log import events
from ngramd.shm.segment.client_slots import vacate_abandoned_client_slots
from ngramd.shm.segment.mapping import Segment
from ngramd.shm.wire.layout import NAMED_COUNTERS_MAX, CounterTable

_IDLE_S: Final = 3600.0
_AGING_S: Final = 5.0
_RECENT_NS: Final = 60 * 10**9  # A speed-up covers about this much of the latest busy time.


class ClientMonitor:
    def __init__(self, segment: Segment) -> None:
        self._segment, self._control = segment, segment.control
        self._attaches = [0] * CLIENTS_MAX
        self._present: dict[int, tuple[int, str]] = {}  # Each client slot's pid and engine name.
        self._steps: dict[str, dict[str, int]] = {"engines": {}, "namespaces": {}}
        self._next_check_s = time.monotonic() + _IDLE_S
        self._next_aging_s, self._switches_serial = 0.0, 0
        self._modes: dict[str, str] = {}

    def poll(self) -> None:
        dead = vacate_abandoned_client_slots(self._segment)
        for number, client_slot in enumerate(self._control.clients):
            if client_slot.attaches != self._attaches[number]:
                self._note_leaving(number, dead)
                self._attaches[number] = client_slot.attaches
                name = name_of(self._control.engines.items[client_slot.engine % NAMED_COUNTERS_MAX])
                self._present[number] = client_slot.last_pid, name
                self._next_aging_s = 0  # That notes its mode.
                events.info("client %d of the engine %r attached", client_slot.last_pid, name)
            if not client_slot.pid:
                self._note_leaving(number, dead)
        if (
            time.monotonic() > self._next_aging_s
            or self._switches_serial != self._control.switches.serial
        ):
            self._age_speedups()
        if time.monotonic() > self._next_check_s:
            self._next_check_s = time.monotonic() + _IDLE_S
            self._free_idle("engines", {name for _, name in self._present.values()})
            self._free_idle("namespaces", set())

    def _age_speedups(self) -> None:
        """Let old steps fade, and start over for an engine whose mode has changed."""
        control, before = self._control, self._modes
        self._next_aging_s = time.monotonic() + _AGING_S
        self._switches_serial = control.switches.serial
        switches, self._modes = read_switches(control.switches), {}
        for counters in control.engines.items:
            if counters.name_size:
                mode = self._modes[name_of(counters)] = read_mode(counters, switches).mode
                is_same = before.get(name_of(counters), mode) == mode
                age_speedup(counters, _RECENT_NS if is_same else 0)
        for counters in control.namespaces.items:
            age_speedup(counters, _RECENT_NS)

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
