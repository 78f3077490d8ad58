"""Which worker gets a new request."""

from typing import Final

# Waking a worker costs about as much as drafting for this many requests.
REQUESTS_BEFORE_SPILL: Final = 64


class Placement:
    """Packs a small batch onto one worker, and spreads a large one over all."""

    def __init__(self, workers: int, first_worker: int) -> None:
        self._open_requests = [0] * workers
        self._order = [(first_worker + offset) % workers for offset in range(workers)]

    def place(self) -> int:
        counts = self._open_requests
        worker = next((w for w in self._order if counts[w] < REQUESTS_BEFORE_SPILL), None)
        if worker is None:
            worker = min(self._order, key=counts.__getitem__)
        counts[worker] += 1
        return worker

    def remove(self, worker: int) -> None:
        self._open_requests[worker] -= 1
