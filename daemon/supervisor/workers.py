"""One worker process, as the supervisor sees it."""

import ctypes
from collections.abc import Callable
from typing import Final

from ngramd.daemon.corpus.layout import CorpusMemory
from ngramd.daemon.supervisor.children import Child
from ngramd.daemon.worker.state import Limits, new_worker_state
from ngramd.shm.log import logger
from ngramd.shm.segment.mapping import Segment

SILENCE_S_MAX: Final = 5.0

# The compiled loop cannot log, so it counts, and the supervisor logs for it.
_COMPLAINTS: Final = {
    "memory_refusals": "%s is out of memory (see --memory-limit): %d history or index refused",
    "malformed_records": "%s read %d malformed record(s), and closed the lane of each",
}


class Worker(Child):
    def __init__(
        self,
        segment: Segment,
        corpus: CorpusMemory,
        number: int,
        loop: Callable[[int], None],
        limits: Limits,
    ) -> None:
        super().__init__(f"worker {number}")
        self._segment = segment
        self._corpus = corpus
        self._number = number
        self._loop = loop
        self._limits = limits
        self._station = segment.control.workers[number]
        self._heartbeat_at_start = 0
        self._last_heartbeat = 0
        self._silent_s = 0.0
        self._complaints_logged = dict.fromkeys(_COMPLAINTS, 0)

    def serve(self) -> None:
        self._segment.prefault()
        state = new_worker_state(self._segment, self._corpus, self._number, self._limits)
        self._loop(ctypes.addressof(state))

    def has_booted(self) -> bool:
        return self._station.counters.heartbeat != self._heartbeat_at_start

    def start(self) -> None:
        self._heartbeat_at_start = self._last_heartbeat = self._station.counters.heartbeat
        self._silent_s = 0.0
        super().start()
        self._station.pid = self.pid

    def note_end(self, exit_code: int) -> None:
        """Not before the reap: until then the counters are the worker's to write."""
        counters = self._station.counters
        counters.requests = counters.memory_bytes = counters.unindexed_requests = 0
        self._station.pid = 0
        self._station.restarts += 1
        super().note_end(exit_code)

    def kill_if_stalled(self, elapsed_s: float) -> None:
        heartbeat = self._station.counters.heartbeat
        self._silent_s = self._silent_s + elapsed_s if heartbeat == self._last_heartbeat else 0.0
        self._last_heartbeat = heartbeat
        if self._silent_s > SILENCE_S_MAX:
            logger.warning("%s has shown no heartbeat for %g s", self.title, SILENCE_S_MAX)
            self._silent_s = 0.0
            self.kill()

    def log_complaints(self) -> None:
        for counter, message in _COMPLAINTS.items():
            count = getattr(self._station.counters, counter)
            if count > self._complaints_logged[counter]:
                logger.warning(message, self.title, count - self._complaints_logged[counter])
            self._complaints_logged[counter] = count
