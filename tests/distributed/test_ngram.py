"""Every rank holds the oracle's drafts, and rank 0's trees. Only rank 0 attaches.

VLLM_TEST_SAME_HOST=1 torchrun --nproc-per-node=2 -m tests.distributed.test_ngram

With the argument `cuda`, the ranks use NCCL and a GPU each.
"""

import os
import random
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

from ngramd.integration import GroupProposer
from ngramd.shm import Client
from ngramd.shm.admin.control import read_status
from tests.distributed.ranks import gather, join_group
from tests.support.processes import LOOPBACK, mapped_segments, run_ranks, segments
from tests.support.suffix_traffic import forked_text, paths_of, suffix
from tests.support.traffic import Traffic

STEPS = 300
OPEN_REQUESTS = 12


def gather_hosts():
    """Ranks share a host if they run on one kernel and see one /dev/shm."""
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
    return gather((boot_id, os.stat("/dev/shm").st_dev))


def check_drafts():
    with GroupProposer(batch_max=OPEN_REQUESTS, deadline_ms=None) as proposer:
        traffic = Traffic(proposer, seed=0, open_requests=OPEN_REQUESTS)
        traffic.check_steps(STEPS)
        assert traffic.finished > OPEN_REQUESTS

        name = proposer.daemon_name
        if dist.get_rank() == 0:
            assert mapped_segments() == {f"ngramd-{name}"}
            clients = read_status(name).clients
            assert [(client.pid, client.steps) for client in clients] == [(os.getpid(), STEPS)]
        else:
            assert name is None
            assert mapped_segments() == set()
        hosts, leaders_name = gather_hosts(), gather(name)[0]
        assert bool(segments(leaders_name)) == (hosts[dist.get_rank()] == hosts[0])
        dist.barrier()  # The daemon must outlive that check.
    assert name is None or segments(name) == set()


def check_trees():
    """Only rank 0 knows the options. Its trees must be those that a client of its own gets."""
    rng, is_leader = random.Random(0), dist.get_rank() == 0
    with GroupProposer(batch_max=5, k_max=70, deadline_ms=None) as proposer:
        reference = Client.connect(proposer.daemon_name, None) if is_leader else None
        branched = 0
        for step in range(30):
            prompts = [forked_text(rng, 200) for _ in range(rng.randint(1, 5))]
            options = [suffix(tree=step > 2 and rng.random() < 0.7) for _ in prompts]
            k, new_tokens = rng.choice([1, 8, 70]), [[1]] * len(prompts)
            given = options if is_leader else [None] * len(prompts)
            drafts = proposer.propose(list(map(proposer.open, prompts, given)), new_tokens, k)
            held = [drafts.tolist(), drafts.parents.tolist()]
            assert gather(held) == [held] * dist.get_world_size()
            if reference:
                own = reference.propose(list(map(reference.open, prompts, options)), new_tokens, k)
                assert held == [own.tolist(), own.parents.tolist()]
            branched += any(len(set(map(len, row))) < len(row) for row in paths_of(drafts))
        assert branched > 5
        if reference:
            reference.close()


def main(device="cpu"):
    same_host = os.environ.get("VLLM_TEST_SAME_HOST")
    if same_host == "1":
        os.environ.update(LOOPBACK)
    join_group(device)
    if same_host is not None:
        assert (len(set(gather_hosts())) == 1) == (same_host == "1"), "VLLM_TEST_SAME_HOST is wrong"
    check_drafts()
    check_trees()
    dist.barrier()  # No rank gets past this if another has failed.
    if dist.get_rank() == 0:
        print(f"ngram test successfully passed! ({dist.get_world_size()} ranks, {STEPS} steps)")
    dist.destroy_process_group()


@pytest.mark.long  # `make test` ends with two ranks under torchrun.
def test_three_ranks_hold_the_oracles_drafts():
    result = run_ranks(3, "tests.distributed.test_ngram", env={"VLLM_TEST_SAME_HOST": "1"})
    assert "successfully passed!" in result.stdout


if __name__ == "__main__":
    main(*sys.argv[1:])
