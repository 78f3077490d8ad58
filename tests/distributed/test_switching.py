"""Two ranks decode while their engine's mode is switched. Each rank runs this as a module."""

import contextlib
import itertools
import random
import sys
import threading

import torch.distributed as dist

from ngramd.shm.admin.switches import Switch, set_switch
from tests.distributed.ranks import gather, join_group
from tests.support.processes import run_ranks
from tests.support.stand_in_engines import HybridEngine, V2Engine, new_config

SWITCHES = 1000
TEXT = list(range(100, 140))
SETTINGS = [Switch("on"), Switch("shadow"), Switch("on", 2), Switch("off"), Switch("on")]


def test_1000_switches_cause_no_disagreement_and_no_hang(name, start_daemon):
    start_daemon(2)
    assert run_ranks(2, __name__, name).stdout.count("agreed") == 2


def switch(daemon, has_stepped, is_done):
    """Switch at any point of a step, and let at least one step begin before the next switch."""
    rng = random.Random(0)
    try:
        for _ in range(SWITCHES):
            set_switch(daemon, "e", rng.choice(SETTINGS))
            has_stepped.clear()
            assert has_stepped.wait(100)
    finally:
        is_done.set()


def main(daemon):
    join_group()
    group, has_stepped, is_done = dist.group.WORLD, threading.Event(), threading.Event()
    plain, hybrid = (
        kind(new_config(name=daemon, engine_name="e", namespace="n"), group=group)
        for kind in (V2Engine, HybridEngine)
    )
    if dist.get_rank() == 0:
        threading.Thread(target=switch, args=(daemon, has_stepped, is_done)).start()
    drafted = []
    with contextlib.closing(plain), contextlib.closing(hybrid):
        for step in itertools.count():
            for engine in (plain, hybrid) if step % len(TEXT) == 0 else ():
                engine.finish("a")
                engine.add("a", TEXT * 2)
            token = TEXT[step % len(TEXT)]
            drafts = plain.step(a=[token]), hybrid.step([[7, 8]], a=[token])
            has_stepped.set()
            seen = gather((drafts, is_done.is_set()))
            assert seen[0][0] == seen[1][0], step
            drafted.append([own[0][0] == TEXT[(step + 1) % len(TEXT)] for own in drafts])
            if seen[0][1]:
                break
    assert len(drafted) >= SWITCHES
    for own in zip(*drafted, strict=True):  # Both engines were sometimes on, and sometimes not.
        assert 0.05 < sum(own) / len(own) < 0.9
    print("agreed")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
