"""How a replay is run."""

from dataclasses import dataclass, replace

from ngramd.shm import DraftOptions


@dataclass(frozen=True)
class ReplaySettings:
    options: DraftOptions
    k: int
    concurrency: int
    sampled: frozenset[int] = frozenset()  # The numbers of the requests to keep a `Sample` of.

    def with_namespace(self, namespace: str) -> "ReplaySettings":
        return replace(self, options=replace(self.options, namespace=namespace))
