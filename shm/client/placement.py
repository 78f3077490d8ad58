"""Which worker gets a new request."""

from typing import Final

LOADS: Final = {"ngram": 1, "suffix": 4}
# Waking a worker costs about as much as drafting for this much.
LOAD_BEFORE_SPILL: Final = 64


class Placement:
    """Packs a small batch onto one worker, and spreads a large one over all."""

    def __init__(self, workers: int, first_worker: int) -> None:
        self._loads = [0] * workers
        self._order = [(first_worker + offset) % workers for offset in range(workers)]

    def place(self, load: int) -> int:
        loads = self._loads
        worker = next((w for w in self._order if loads[w] < LOAD_BEFORE_SPILL), None)
        if worker is None:
            worker = min(self._order, key=loads.__getitem__)
        loads[worker] += load
        return worker

    def remove(self, worker: int, load: int) -> None:
        self._loads[worker] -= load
