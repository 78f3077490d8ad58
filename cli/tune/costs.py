"""What an engine's steps cost, and so how many tokens a second a drafter would give."""

from dataclasses import dataclass
from typing import Final

ASSUMED_STEP_MS: Final = 20.0


@dataclass(frozen=True)
class Costs:
    concurrency: int
    verify_cost: float  # Of one more token for each request, as a share of a step with no drafts.
    step_ms: float = ASSUMED_STEP_MS  # With no drafts.
    prefill_ms: float = 0.0  # For 1,000 tokens.
    prompt_ratio: float = 0.0  # The log's prompt tokens that are not cached, over its responses'.

    def steps_of(self, batch: int, drafted: int) -> float:
        """A step's time, in full ones with no drafts. A row costs as a drafted token does."""
        row_cost = min(self.verify_cost, 1)
        return 1 - row_cost + (row_cost * batch + self.verify_cost * drafted) / self.concurrency

    def tokens_per_second(self, tokens_per_step: float = 1, verified: float = 0) -> float:
        step_ms = self.step_ms * (1 + self.verify_cost * verified)
        token_ms = step_ms / self.concurrency / tokens_per_step
        return 1000 / (token_ms + self.prefill_ms / 1000 * self.prompt_ratio)

    def speedup(self, tokens_per_step: float, verified: float) -> float:
        return self.tokens_per_second(tokens_per_step, verified) / self.tokens_per_second()

    def flags(self) -> str:
        times = f"--step-ms {self.step_ms:.3g} --prefill-ms {self.prefill_ms:.4g}"
        return f"--concurrency {self.concurrency} --verify-cost {self.verify_cost:.3g} {times}"
