"""Four ranks decode while rank 0 kills, freezes and delays its daemon at random.

torchrun --nproc-per-node=4 -m tests.distributed.test_chaos 1000000
"""

import collections
import contextlib
import os
import random
import signal
import sys
import threading
import time
import zlib

import psutil
import torch.distributed as dist

from ngramd.integration import GroupProposer
from ngramd.shm import DaemonError, DraftOptions
from ngramd.shm.admin.control import read_status
from tests.distributed.ranks import gather, join_group
from tests.support.processes import LOOPBACK, torchrun

K = 6
BATCH = 4
PARKED = 63  # Open and unused, so that the batch spans both workers.
STEPS_PER_COMPARISON = 1000
LOOKUP_MAX = 4
OPTIONS = DraftOptions(prompt_lookup_min=1, prompt_lookup_max=LOOKUP_MAX)
FAULT_WEIGHTS = {"kill": 80, "delay": 200, "freeze": 1, "kill supervisor": 2}


def quick_oracle(history):
    """The oracle of tests/oracle.py for tokens that are bytes, fast enough for a million steps."""
    for n in range(LOOKUP_MAX, 0, -1):
        start = history.find(history[-n:], 0, len(history) - 1)
        if start >= 0:
            return list(history[start + n : start + n + K])
    return []


def inflict_faults(name, stop, faults):
    rng = random.Random(1)
    daemon = psutil.Process().children
    while not stop.wait(rng.uniform(0.01, 0.2)):
        (fault,) = rng.choices(list(FAULT_WEIGHTS), FAULT_WEIGHTS.values())
        with contextlib.suppress(DaemonError, psutil.NoSuchProcess):
            status = read_status(name)
            pid = status.pid if fault == "kill supervisor" else rng.choice(status.workers).pid
            for victim in daemon(recursive=True):
                if victim.pid == pid and status.ready:
                    victim.send_signal(signal.SIGKILL if "kill" in fault else signal.SIGSTOP)
                    faults[fault] += 1
                    if fault == "delay":  # Its replies come around the deadline, or well after.
                        time.sleep(rng.uniform(0.001, 0.03))
                        victim.resume()


class Decoder:
    """The same seed on every rank, and new tokens that depend on the drafts, as in an engine."""

    def __init__(self, proposer):
        self.proposer = proposer
        self.rng = random.Random(0)
        self.histories = {}
        self.new_tokens = {}
        self.digest = 0
        self.drafts = collections.Counter()

    def step(self):
        """Return whether every draft came."""
        rng = self.rng
        while len(self.histories) < BATCH:
            prompt = rng.choices(range(6), k=rng.choice([10, 300, 3000]))
            request = self.proposer.open(prompt, OPTIONS)
            self.histories[request], self.new_tokens[request] = bytearray(prompt), []
        requests = list(self.histories)
        drafts = self.proposer.propose(requests, list(self.new_tokens.values()), K).tolist()
        self.digest = zlib.crc32(repr(drafts).encode(), self.digest)
        is_whole = True
        for request, draft in zip(requests, drafts, strict=True):
            right = quick_oracle(self.histories[request])
            assert draft in ([], right), "a wrong draft"
            self.drafts["right" if draft == right else "lost"] += 1
            is_whole &= draft == right
            self.new_tokens[request] = [*draft[: rng.randrange(3)], rng.randrange(6)]
            self.histories[request] += bytes(self.new_tokens[request])
            if rng.random() < 0.005:
                self.proposer.finish(request)
                del self.histories[request], self.new_tokens[request]
        return is_whole

    def compare_ranks(self):
        assert len(set(gather(self.digest))) == 1, "the ranks disagree"


def main(steps):
    os.environ.update(LOOPBACK)
    join_group()
    stop, faults = threading.Event(), collections.Counter()
    with GroupProposer(batch_max=BATCH, k_max=K) as proposer:
        for _ in range(PARKED):
            proposer.open([0], OPTIONS)
        decoder = Decoder(proposer)
        chaos = threading.Thread(target=inflict_faults, args=(proposer.daemon_name, stop, faults))
        if proposer.daemon_name:
            chaos.start()
        try:
            for step in range(steps):
                decoder.step()
                if step % STEPS_PER_COMPARISON == 0:
                    decoder.compare_ranks()
        finally:
            stop.set()
        assert any(decoder.step() for _ in range(200_000)), "drafting never came back"
        decoder.compare_ranks()
        if proposer.daemon_name:
            chaos.join()
            assert min(faults["kill"], faults["delay"], *decoder.drafts.values()) > 0
            print(f"chaos passed: {steps} steps, {dict(faults)}, drafts {dict(decoder.drafts)}")
    dist.destroy_process_group()


def test_no_hang_no_disagreement_and_no_wrong_draft():
    assert "chaos passed" in torchrun(4, "tests.distributed.test_chaos", 6000).stdout


if __name__ == "__main__":
    main(int(sys.argv[1]))
