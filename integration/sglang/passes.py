"""Tell the governor which of SGLang's forward passes took the time between two steps."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ngramd.shm.client.engine_client import EngineClient


class Pass(NamedTuple):
    """A pass is either a prefill or a decode step, which has a batch."""

    prefill_tokens: int = 0
    batch: int = 0
    verified: int = 0
    missed_graph: bool = False


class PassLog:
    def __init__(self) -> None:
        self._running = Pass()
        self._ended_steps: list[Pass] = []
        self._ended_prefill_tokens = 0

    def add(self, launched: Pass) -> None:
        """Record a launch. The pass before it ends before the next step is drafted."""
        self._ended_prefill_tokens += self._running.prefill_tokens
        if self._running.batch:
            self._ended_steps.append(self._running)
        self._running = launched

    def describe(self, client: "EngineClient", is_ahead: bool) -> None:
        """Describe the passes that have ended. If the host `is_ahead`, the last one has not."""
        if not is_ahead:
            self.add(Pass())
        # The governor counts a rest's steps by these calls, so there is always at least one.
        for step in self._ended_steps or [Pass()]:
            prefill_tokens = self._ended_prefill_tokens
            client.describe_step(step.batch, step.verified, prefill_tokens, step.missed_graph)
        self._ended_steps, self._ended_prefill_tokens = [], 0
