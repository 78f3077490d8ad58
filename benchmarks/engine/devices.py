"""Simulated devices, each a formula for a step's time. Their figures are only estimates."""

import math
import random
from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

_HEAD_TOKEN_SHARE: Final = 0.06  # Of a plain decoding step.


class Step(NamedTuple):
    batch: int
    verified: int  # Draft positions, in all rows.
    gained: int  # Tokens that reached a response.
    prefill_tokens: int = 0
    context_tokens: int = 0  # In all rows.
    has_graph: bool = True  # It replays a full CUDA graph.
    drafting_ms: float = 0.0  # The device idles or drafts for this long after it.
    head_len: int = 0  # A draft head then drafts this many tokens.
    beside_ms: float = 0.0  # Work that runs beside the head takes this long.


class Device(NamedTuple):
    weights_ms: float  # The time to read the weights, under which a small step's compute hides.
    token_ms: float  # The compute for one token.
    context_ms: float  # The time to read the KV cache, per 1,000 tokens.
    sampler_ms: float  # What rejection sampling adds to a step with any draft.
    launch_ms: float  # A step with no full graph takes at least this long, to launch its kernels.

    def step_ms(self, step: Step) -> float:
        """Return a step's time, given a host that prepares the next step meanwhile."""
        sampled = step.batch + step.verified
        # A sampled token needs logits. A prefill token attends to more, the longer the context is.
        tokens = math.ceil(1.1 * sampled + 1.2 * step.prefill_tokens)
        if self.launch_ms:  # Graphs are captured at multiples of 8.
            tokens += -tokens % 8
        device_ms = (self.weights_ms**3 + (self.token_ms * tokens) ** 3) ** (1 / 3)
        device_ms += self.context_ms * step.context_tokens / 1000
        device_ms += self.sampler_ms * (step.verified > 0)
        if not step.has_graph:
            device_ms = max(device_ms + 0.03 * self.launch_ms, self.launch_ms)
        device_ms += step.drafting_ms + max(self.head_ms(step), step.beside_ms)
        return max(device_ms, 0.5 + 0.008 * step.batch)

    def head_ms(self, step: Step) -> float:
        plain = Step(step.batch, 0, 0, context_tokens=step.context_tokens)
        return _HEAD_TOKEN_SHARE * step.head_len * self.step_ms(plain) if step.head_len else 0.0

    def tokens_per_second(self, steps: Sequence[Step]) -> float:
        return 1000 * sum(step.gained for step in steps) / sum(map(self.step_ms, steps))


DEVICES: Final = {
    "memory-bound": Device(6, 0.022, 0.04, 0.1, 7),  # About an 8B model on an H100.
    "launch-bound": Device(1.5, 0.005, 0.01, 0.1, 4),  # About a 1.5B model on an H100.
    "in between": Device(16, 0.25, 0.1, 0.2, 12),  # About a 32B model in 4 bits on an A100.
    "compute-bound": Device(20, 2, 0.5, 0.2, 0),  # About a small model on a CPU.
}


def ngramd_wait_ms(batch: int) -> float:
    """Return about what a paced step takes in `benchmarks.latency.suffix_step`."""
    return 0.02 + 0.003 * batch


def noise(seed: int, deviation: float = 0.1) -> Iterator[float]:
    """Yield factors for a step's time: jitter, a speed that wanders, and a pause now and then."""
    rng, drift = random.Random(seed), 0.0
    while True:
        drift = 0.995 * drift + rng.gauss(0, 0.02)
        yield math.exp(drift + rng.gauss(0, deviation)) * (5 if rng.random() < 0.01 else 1)
