"""Prove, before the daemon says "ready", that a real client gets a draft from every worker."""

from typing import Final

from ngramd.shm.admin.counters import free_counters
from ngramd.shm.client.client import Client
from ngramd.shm.client.pacing import LOAD_BEFORE_SPILL
from ngramd.shm.errors import DaemonError
from ngramd.shm.options import DraftOptions
from ngramd.shm.segment.mapping import Segment
from ngramd.shm.wire.layout import TrafficCounters

_PROMPT: Final = [1, 2, 3, 1]
_DRAFT: Final = [2, 3]
_OPTIONS: Final = DraftOptions(prompt_lookup_min=1, prompt_lookup_max=1)
_DEADLINE_MS: Final = 100


class Probe:
    def __init__(self, name: str) -> None:
        self._segment = segment = Segment.attach(name, ready=False)
        self._client = Client(segment, _DEADLINE_MS)
        batch = LOAD_BEFORE_SPILL * (segment.workers - 1) + 1  # It reaches the last worker.
        self._requests = [self._client.open(_PROMPT, _OPTIONS) for _ in range(batch)]
        self._unanswered = self._requests

    def try_round_trip(self) -> bool:
        """Return whether every worker has answered by now, in this step or an earlier one."""
        requests = self._unanswered
        drafts = self._client.propose(requests, [[]] * len(requests), k=len(_DRAFT)).tolist()
        if wrong := [draft for draft in drafts if draft not in ([], _DRAFT)]:
            raise DaemonError(f"a worker drafted {wrong[0]} where {_DRAFT} is right")
        self._unanswered = [one for one, draft in zip(requests, drafts, strict=True) if not draft]
        return not self._unanswered

    def close(self) -> None:
        for request in self._requests:
            self._client.finish(request)
        # Reset the counters, so that the probe does not count as traffic. It is the only client.
        control = self._segment.control
        for client_slot in control.clients:
            client_slot.traffic = TrafficCounters()
            client_slot.latency_sum_ns = client_slot.attaches = 0
            client_slot.latency_buckets[:] = [0] * len(client_slot.latency_buckets)
        for worker in control.workers:
            worker.counters.drafts = 0
        self._client.close()
        free_counters(control.engines, bool)
