"""What a replay counts, and the figures that follow from the counts."""

from collections import Counter
from dataclasses import astuple, dataclass, field
from typing import Any, Final, NamedTuple

from ngramd.cli.replay.settings import ReplaySettings

_LATENCY_BITS: Final = 10  # Latencies are rounded to 0.2%, so that their histogram is bounded.


@dataclass
class Counts:
    """Counts that depend only on the trace and the drafter. Steps are per request."""

    accepted_by_position: list[int]
    requests: int = 0
    steps: int = 0
    tokens: int = 0
    drafts: int = 0  # Empty drafts are not counted.
    drafted_tokens: int = 0

    def add_step(self, drafted: int, accepted: int, gained: int) -> None:
        self.steps += 1
        self.tokens += gained
        self.drafts += drafted > 0
        self.drafted_tokens += drafted
        for position in range(accepted):
            self.accepted_by_position[position] += 1


class Sample(NamedTuple):
    number: int  # The request's index in the log.
    response: list[int]
    was_drafted: list[bool]  # It has a flag for each token of the response.


@dataclass
class Outcome:
    settings: ReplaySettings
    samples: list[Sample] = field(default_factory=list)
    tenants: dict[str | None, Counts] = field(default_factory=dict)
    latencies_ns: Counter[int] = field(default_factory=Counter)  # It counts whole batches.

    @property
    def counts(self) -> Counts:
        """Return the sum of the tenants' counts."""
        rows = map(astuple, [Counts([0] * self.settings.k), *self.tenants.values()])
        by_position, *others = zip(*rows, strict=True)
        accepted = [sum(column) for column in zip(*by_position, strict=True)]
        return Counts(accepted, *(sum(column) for column in others))

    def add_latency(self, latency_ns: int) -> None:
        dropped_bits = max(0, latency_ns.bit_length() - _LATENCY_BITS)
        self.latencies_ns[latency_ns >> dropped_bits << dropped_bits] += 1

    def figures(self) -> dict[str, Any]:
        counts = self.counts
        accepted = sum(counts.accepted_by_position)
        return {
            "requests": counts.requests,
            "steps": counts.steps,
            "tokens": counts.tokens,
            "drafts": counts.drafts,
            "drafted_tokens": counts.drafted_tokens,
            "accepted_tokens": accepted,
            "tokens_per_step": _ratio(counts.tokens, counts.steps),
            "drafted_per_step": _ratio(counts.drafted_tokens, counts.steps),
            "acceptance_length": 1 + _ratio(accepted, counts.drafts),
            "acceptance_by_position": [
                _ratio(count, counts.drafts) for count in counts.accepted_by_position
            ],
            "step_latency_us": {
                "median": round(_quantile(self.latencies_ns, 0.5) / 1000, 2),
                "p99": round(_quantile(self.latencies_ns, 0.99) / 1000, 2),
            },
        }


def _quantile(histogram: Counter[int], share: float) -> int:
    remaining = share * histogram.total()
    for value in sorted(histogram):
        remaining -= histogram[value]
        if remaining <= 0:
            return value
    return 0


def _ratio(count: int, total: int) -> float:
    return count / total if total else 0.0
