"""Every rank holds the oracle's drafts, and only rank 0 attaches.

VLLM_TEST_SAME_HOST=1 torchrun --nproc-per-node=2 -m tests.distributed.test_ngram

With the argument `cuda`, the ranks use NCCL and a GPU each.
"""

import os
import sys
from pathlib import Path

import torch.distributed as dist

from ngramd.integration import GroupProposer
from ngramd.shm.admin.control import read_status
from tests.distributed.ranks import gather, join_group
from tests.support.processes import LOOPBACK, mapped_segments, segments, torchrun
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


def main(device="cpu"):
    same_host = os.environ.get("VLLM_TEST_SAME_HOST")
    if same_host == "1":
        os.environ.update(LOOPBACK)
    join_group(device)
    if same_host is not None:
        assert (len(set(gather_hosts())) == 1) == (same_host == "1"), "VLLM_TEST_SAME_HOST is wrong"
    check_drafts()
    dist.barrier()  # No rank gets past this if another has failed.
    if dist.get_rank() == 0:
        print(f"ngram test successfully passed! ({dist.get_world_size()} ranks, {STEPS} steps)")
    dist.destroy_process_group()


def test_three_ranks_hold_the_oracles_drafts():
    result = torchrun(3, "tests.distributed.test_ngram", env={"VLLM_TEST_SAME_HOST": "1"})
    assert "successfully passed!" in result.stdout


if __name__ == "__main__":
    main(*sys.argv[1:])
