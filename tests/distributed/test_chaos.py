"""Four ranks decode while rank 0 kills, freezes and delays its daemon at random.

torchrun --nproc-per-node=4 -m tests.distributed.test_chaos suffix 200000
"""

import collections
import contextlib
import itertools
import os
import random
import signal
import sys
import threading
import time
import zlib

import psutil
import pytest
import torch.distributed as dist

from ngramd.integration import GroupProposer
from ngramd.shm import DaemonError, DraftOptions
from ngramd.shm.admin.control import read_status
from ngramd.shm.client.pacing import LOAD_BEFORE_SPILL
from ngramd.shm.options import DRAFTERS
from tests.distributed.ranks import gather, join_group
from tests.support.processes import LOOPBACK, kill, run_ranks, thaw

K = 6
BATCH = 4
STEPS_PER_COMPARISON = 1000
FAULT_WEIGHTS = {"kill": 80, "delay": 200, "freeze": 1, "kill supervisor": 2}
# These come first, so that a short run has every kind. They wait for the daemon to be ready.
FIRST_FAULTS = ["delay", "kill", "freeze", "delay", "kill supervisor", "kill"]
COMMON_TOKENS = range(6)


class NgramRequest:
    """Each draft is the oracle's, or empty."""

    LOOKUP_MAX = 4

    def __init__(self, rng):
        self.options = DraftOptions(prompt_lookup_min=1, prompt_lookup_max=self.LOOKUP_MAX)
        self.tokens = COMMON_TOKENS
        self.history = bytearray(rng.choices(self.tokens, k=rng.choice([10, 300, 3000])))

    def judge(self, draft):
        right = self.quick_oracle()
        assert draft in ([], right), "a wrong draft"
        return "right" if draft == right else "lost"

    def quick_oracle(self):
        """Apply the rule of tests/support/oracle.py, faster, to tokens that are bytes."""
        history = self.history
        for n in range(self.LOOKUP_MAX, 0, -1):
            start = history.find(history[-n:], 0, len(history) - 1)
            if start >= 0:
                return list(history[start + n : start + n + K])
        return []


class SuffixRequest:
    """Tenants share most tokens, so their contexts collide. The rest show whose a draft is."""

    TENANTS = 3

    def __init__(self, rng):
        tenant = rng.randrange(self.TENANTS)
        self.options = DraftOptions(drafter="suffix", namespace=f"t{tenant}", min_confidence=0)
        self.tokens = [*COMMON_TOKENS, *range(10 + 10 * tenant, 14 + 10 * tenant)]
        # The tenant's own tokens are not in the prompt, so at first only the corpus has them.
        prompt = rng.choices(COMMON_TOKENS, k=rng.choice([10, 300, 3000]))
        self.history = bytearray([*COMMON_TOKENS, *prompt])

    def judge(self, draft):
        assert set(draft) <= set(self.tokens), "a token from another namespace"
        if any(token not in self.history for token in draft):
            return "from the corpus"
        is_due = self.history[-1] in self.history[:-1]
        return "lost" if is_due and not draft else "right"


REQUESTS = {"ngram": NgramRequest, "suffix": SuffixRequest}


def inflict_faults(name, stop, faults):
    rng = random.Random(1)
    at_random = iter(lambda: rng.choices(list(FAULT_WEIGHTS), FAULT_WEIGHTS.values())[0], None)
    for fault in itertools.chain(FIRST_FAULTS, at_random):
        while not try_to_inflict(fault, name, rng):
            if stop.wait(0.01):
                return
        faults[fault] += 1
        if stop.wait(rng.uniform(0.01, 0.2)):
            return


def try_to_inflict(fault, name, rng):
    with contextlib.suppress(DaemonError, psutil.NoSuchProcess):
        status = read_status(name)
        pid = status.pid if fault == "kill supervisor" else rng.choice(status.workers).pid
        if pid and status.ready:
            kill(pid, signal.SIGKILL if "kill" in fault else signal.SIGSTOP)
            if fault == "delay":  # Its replies come around the deadline, or well after.
                time.sleep(rng.uniform(0.001, 0.03))
                thaw(pid)
            return True
    return False


class Decoder:
    """Decode from the same seed on every rank. New tokens depend on drafts, as in an engine."""

    def __init__(self, proposer, new_request):
        self.proposer = proposer
        self.new_request = new_request
        self.rng = random.Random(0)
        self.requests = {}
        self.new_tokens = {}
        self.digest = 0
        self.steps = 0
        self.drafts = collections.Counter()

    def open(self):
        request = self.new_request(self.rng)
        return self.proposer.open(list(request.history), request.options), request

    def step(self):
        """Return whether every draft came."""
        rng, lost_before = self.rng, self.drafts["lost"]
        while len(self.requests) < BATCH:
            handle, request = self.open()
            self.requests[handle], self.new_tokens[handle] = request, []
        handles = list(self.requests)
        drafts = self.proposer.propose(handles, list(self.new_tokens.values()), K).tolist()
        self.digest = zlib.crc32(repr(drafts).encode(), self.digest)
        self.steps += 1
        for handle, draft in zip(handles, drafts, strict=True):
            request = self.requests[handle]
            self.drafts[request.judge(draft)] += 1
            self.new_tokens[handle] = [*draft[: rng.randrange(3)], rng.choice(request.tokens)]
            request.history += bytes(self.new_tokens[handle])
            if rng.random() < 0.005:
                self.proposer.finish(handle)
                del self.requests[handle], self.new_tokens[handle]
        return self.drafts["lost"] == lost_before

    def compare_ranks(self):
        assert len(set(gather(self.digest))) == 1, "the ranks disagree"


def main(drafter, steps):
    os.environ.update(LOOPBACK)
    join_group()
    stop, faults = threading.Event(), collections.Counter()
    with GroupProposer(batch_max=BATCH, k_max=K) as proposer:
        decoder = Decoder(proposer, REQUESTS[drafter])
        for _ in range(LOAD_BEFORE_SPILL // DRAFTERS[drafter].load - 1):
            decoder.open()  # And left unused, so that the batch spans both workers.
        chaos = threading.Thread(target=inflict_faults, args=(proposer.daemon_name, stop, faults))
        if proposer.daemon_name:
            chaos.start()
        try:
            while decoder.steps < steps or gather(faults.total())[0] < len(FIRST_FAULTS):
                assert decoder.steps < steps + 200_000, "the faults have stopped"
                for _ in range(STEPS_PER_COMPARISON):
                    decoder.step()
                decoder.compare_ranks()
        finally:
            stop.set()
        assert any(decoder.step() for _ in range(200_000)), "drafting never came back"
        decoder.compare_ranks()
        if proposer.daemon_name:
            chaos.join()
            assert faults.keys() == FAULT_WEIGHTS.keys()
            assert min(decoder.drafts["right"], decoder.drafts["lost"]) > 0
            assert bool(decoder.drafts["from the corpus"]) == (drafter == "suffix")
            print(f"chaos passed: {decoder.steps} steps, {dict(faults)}, {dict(decoder.drafts)}")
    dist.destroy_process_group()


@pytest.mark.parametrize("drafter", ["suffix", pytest.param("ngram", marks=pytest.mark.long)])
def test_no_hang_no_disagreement_and_no_wrong_draft(drafter):
    assert "chaos passed" in run_ranks(4, "tests.distributed.test_chaos", drafter, 4000).stdout


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
