"""V2 engines that record their drafts, and irregular traffic to compare them on."""

import collections
import random

from tests.support.device_calls import STAND_IN
from tests.support.stand_in_engines import MAX_MODEL_LEN, ROWS, K, V2Engine, has_drafts


class AheadEngine(V2Engine):
    """Mimic vLLM's async scheduling: a step's tokens are sampled only after the next is queued."""

    def __init__(self, config, stream):
        super().__init__(config, STAND_IN)
        self.drafts = []
        self._stream, self._in_flight = stream, collections.deque()

    def queue(self, k=None, **sampled):
        planned = self.plan_step(sampled)
        release = self._stream.hold()
        self._stream.call(self.sample, planned)
        try:
            drafts = self.propose(planned, num_speculative_tokens=k)  # A wait fails the test.
            is_used = has_drafts(k, sampled)
            self._stream.call(lambda: self.drafts.append(drafts.tolist() if is_used else None))
        finally:
            self._in_flight.append((release, self._stream.mark()))
        self.drain(keep=1)

    def drain(self, keep=0):
        while len(self._in_flight) > keep:
            release, wait = self._in_flight.popleft()
            release()
            wait()

    def step(self, k=None, **sampled):
        """Run a step in which the adapter may wait."""
        self.drain()
        planned = self.plan_step(sampled)
        self._stream.call(self.sample, planned)
        return self.propose(planned, num_speculative_tokens=k).tolist()

    def close(self):
        self.drain()
        super().close()


class BlockingEngine(V2Engine):
    def __init__(self, config):
        super().__init__(config, STAND_IN)
        self.drafts = []

    def queue(self, k=None, **sampled):
        self.drafts.append(self.step(k, **sampled))

    def drain(self):
        pass


def decode(engine, steps, on_step=lambda _step: None):
    """Return the drafts for requests that end, are preempted, lose a step, and prefill in chunks.

    No row has a namespace. A worker may store one row's tokens before it drafts for the next, or
    after, and that moves the corpus's scores even in another namespace.
    """
    rng = random.Random(0)
    phrases = [rng.choices(range(50), k=rng.randint(2, 9)) for _ in range(40)]
    histories, prompt_lens, upcoming, batch = {}, {}, collections.defaultdict(list), ["a"]
    for step in range(steps):
        on_step(step)
        if rng.random() < 0.2:
            batch = rng.sample("abcdef", rng.randint(1, ROWS // 2))
        sampled = {}
        for name in batch:
            history, event = histories.get(name), rng.random()
            own = {"extra_args": {"ngramd_namespace": ""}}
            if history is None or len(history) > MAX_MODEL_LEN - K - 1 or event < 0.01:
                engine.finish(name)
                histories[name] = rng.choice(phrases) + rng.choice(phrases)
                prompt_lens[name] = len(histories[name])
                sampling = {"eos_token_id": rng.randrange(500)}
                engine.add(name, histories[name], sampling=sampling, **own)
            elif event < 0.03:
                del history[max(prompt_lens[name], len(history) - rng.randrange(3)) :]
                engine.add(name, history, prompt_lens[name], **own)
            while len(upcoming[name]) <= K:
                upcoming[name] += rng.choice(phrases)
            count = rng.choice([0, 1, 1, 1, 2, 3, K + 1])
            sampled[name], upcoming[name] = upcoming[name][:count], upcoming[name][count:]
            histories[name] += sampled[name]
        engine.queue(rng.choice([K] * 8 + [2, 0]), **sampled)
    engine.drain()
    return engine.drafts
