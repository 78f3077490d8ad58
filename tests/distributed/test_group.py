"""No rank waits alone, whatever goes wrong on rank 0. The scenarios run in three real ranks."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ngramd.integration import GroupProposer
from ngramd.shm import DaemonError, DraftOptions
from ngramd.shm.admin.control import read_status
from tests.distributed.ranks import run_scenarios
from tests.support.processes import has_ended, kill, mapped_segments, run_ranks, wait_until

ANY_MATCH = DraftOptions(prompt_lookup_min=1, prompt_lookup_max=8)


def is_leader():
    return dist.get_rank() == 0


def each_step_is_one_broadcast_of_the_same_integer_tensor():
    with GroupProposer(batch_max=4, k_max=6, deadline_ms=None) as proposer:
        prompt, tokens = (
            (torch.tensor([1, 2, 3]), torch.tensor([[1, -1]])) if is_leader() else (None, None)
        )
        request = proposer.open(prompt, ANY_MATCH)
        with mock.patch.object(dist, "broadcast", wraps=dist.broadcast) as broadcast:
            assert proposer.propose([request], tokens, 5).tokens.tolist() == [[2, 3, 1, -1, -1]]
            assert proposer.propose([request], [[2]], 2).tolist() == [[3, 1]]
            assert proposer.propose([], [], 3).tolist() == []
        tensors = [call.args[0] for call in broadcast.call_args_list]
        assert [(tensor.shape, tensor.dtype) for tensor in tensors] == [((5, 6), torch.int32)] * 3
        assert len({tensor.data_ptr() for tensor in tensors}) == 1


def a_call_that_raises_on_rank_0_gives_the_others_empty_drafts():
    with GroupProposer(deadline_ms=None) as proposer:
        request = proposer.open([1, 2, 3, 1], ANY_MATCH)
        for bad_call in (([request], [["x"]], 2), ([99], [[]], 2), ([request], [[]], 999)):
            assert proposer.propose([request], [[]], 2).tolist() == [[2, 3]]
            if is_leader():
                with pytest.raises((TypeError, ValueError)):
                    proposer.propose(*bad_call)
            else:
                assert proposer.propose([request], [[]], 2).tolist() == [[]]


def a_refused_prompt_is_raised_after_the_broadcast_and_costs_only_its_own_drafts():
    with GroupProposer(deadline_ms=None) as proposer:
        requests = [proposer.open("text"), proposer.open([1, 2, 3], ANY_MATCH)]
        if is_leader():
            with pytest.raises(TypeError, match="prompt_tokens"):
                proposer.propose(requests, [[1], [1]], 2)
        else:
            assert proposer.propose(requests, [[1], [1]], 2).tolist() == [[], [2, 3]]
        assert proposer.propose(requests, [[2], [2]], 2).tolist() == [[], [3, 1]]
        for request in requests:
            proposer.finish(request)


def a_killed_daemon_gives_every_rank_empty_drafts():
    with GroupProposer(deadline_ms=500) as proposer:
        request = proposer.open([1, 2, 3], ANY_MATCH)
        assert proposer.propose([request], [[1]], 2).tolist() == [[2, 3]]
        if is_leader():
            status = read_status(proposer.daemon_name)
            kill(status.pid)
            wait_until(lambda: all(has_ended(worker.pid) for worker in status.workers))
        assert proposer.propose([request], [[2]], 2).tolist() == [[]]


def with_no_number_of_workers_the_daemon_fits_the_cpus_that_the_ranks_leave():
    cpus = mock.patch(
        "ngramd.integration.distributed.group.usable_cpus", return_value=dist.get_world_size() + 3
    )
    with cpus, GroupProposer(batch_max=4096, workers=None) as proposer:
        assert not is_leader() or len(read_status(proposer.daemon_name).workers) == 3


def a_missing_daemon_stops_every_rank_with_the_reason():
    with pytest.raises(DaemonError, match="no daemon named 'test-absent'"):
        GroupProposer(name="test-absent")


def a_subgroups_own_rank_0_attaches():
    group = dist.new_group([1, 2])
    if is_leader():
        with pytest.raises(ValueError, match="not a member"):
            GroupProposer(group)
        return
    with GroupProposer(group, deadline_ms=None) as proposer:
        request = proposer.open([1, 2, 3], ANY_MATCH)
        assert proposer.propose([request], [[1]], 2).tolist() == [[2, 3]]
        assert (f"ngramd-{proposer.daemon_name}" in mapped_segments()) == (dist.get_rank() == 1)


SCENARIOS = [
    each_step_is_one_broadcast_of_the_same_integer_tensor,
    a_call_that_raises_on_rank_0_gives_the_others_empty_drafts,
    a_refused_prompt_is_raised_after_the_broadcast_and_costs_only_its_own_drafts,
    a_killed_daemon_gives_every_rank_empty_drafts,
    with_no_number_of_workers_the_daemon_fits_the_cpus_that_the_ranks_leave,
    a_missing_daemon_stops_every_rank_with_the_reason,
    a_subgroups_own_rank_0_attaches,
]


@pytest.fixture(scope="module")
def passed():
    return run_ranks(3, "tests.distributed.test_group").stdout.split()


@pytest.mark.parametrize("scenario", [scenario.__name__ for scenario in SCENARIOS])
def test_scenario(passed, scenario):
    assert scenario in passed


if __name__ == "__main__":
    run_scenarios(SCENARIOS)
