"""A step's copies, broadcasts, waits and allocations, counted on each of two real ranks.

torchrun --nproc-per-node=2 -m tests.distributed.test_transfers DEVICE
"""

import functools
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from benchmarks.engine.gpu_runner import StandInV2Runner
from benchmarks.support.stand_in_runner import new_vllm_config
from ngramd.integration import GroupProposer
from ngramd.integration.vllm.v2_proposer import V2Proposer
from ngramd.shm import DraftOptions
from tests.distributed.ranks import gather, run_scenarios
from tests.support.device_calls import STAND_IN, DeviceCalls
from tests.support.processes import run_ranks

LOOKUP = {"prompt_lookup_min": 1, "prompt_lookup_max": 8}

V2_READ = {"kernel": 3, "download": 2}  # One copy has the tokens, and one their counts.


def device():
    return torch.device(sys.argv[1])


def expected_calls(has_draft):
    on_rank_0 = {"download": 1} | ({"upload": 1} if has_draft else {})
    broadcast = {"broadcast": 1} if dist.get_world_size() > 1 else {}
    return broadcast | (on_rank_0 if dist.get_rank() == 0 else {})


def a_group_step_copies_once_each_way_and_up_only_for_a_draft():
    calls = DeviceCalls(device())
    with calls.noting_pinned_memory():
        proposer = GroupProposer(batch_max=4, k_max=3, deadline_ms=None, device=device())
    with proposer:
        requests = [proposer.open(prompt, DraftOptions(**LOOKUP)) for prompt in ([1, 2], [5, 6])]
        for sampled, dtype, expected in [
            ([[3, -1], [7, 8]], torch.int32, [[], []]),
            ([[1], [9]], torch.int64, [[2, 3], []]),
            ([[4, -1, -1, -1]] * 2, torch.int64, [[], []]),  # The last drafts must be gone.
            ([[6], [5]], torch.int32, [[], [6, 7]]),
        ]:
            new_tokens = torch.tensor(sampled, dtype=dtype, device=device())
            with calls.counting() as counts:
                drafts = proposer.propose(requests, new_tokens, 2)
            del counts["kernel"]
            assert counts == expected_calls(has_draft=any(expected))
            assert drafts.tolist() == expected
            assert drafts.tokens.device.type == device().type


def new_v2_runner(calls, options, is_adaptive=False):
    config = new_vllm_config({"deadline_ms": None, **options}, 2, 4, 32)
    config.speculative_config.enable_adaptive_verification = is_adaptive
    with calls.noting_pinned_memory():
        build = functools.partial(V2Proposer, group=dist.group.WORLD)
        return StandInV2Runner(config, device(), build)


def a_v2_step_runs_three_kernels_on_rank_0_and_uploads_only_drafts():
    calls = DeviceCalls(device())
    runner = new_v2_runner(calls, LOOKUP)
    runner.add("a", [1, 2])
    runner.add("b", [5, 6])
    runner.add("c", [8, 8])
    download = V2_READ if dist.get_rank() == 0 else {}
    whole = expected_calls(True) | download
    for sampled, k, expected_counts, expected in [
        ({"a": [3], "b": [7, 8]}, 2, whole, [[3, 3], [8, 8]]),
        ({"b": [9], "a": [1]}, 2, whole, [[9, 9], [2, 3]]),
        ({"c": []}, 2, {}, None),
        ({"a": [4], "c": []}, 0, download, None),
        ({"c": [8], "b": [6], "a": [5]}, 2, whole, [[8, 8], [7, 8], [5, 5]]),
    ]:
        step = runner.plan_step(sampled)
        runner.sample(step)
        with calls.counting() as counts:
            drafts = runner.propose(step, num_speculative_tokens=k)
        assert counts == expected_counts, counts
        assert expected in (None, drafts.tolist())
    with calls.counting() as counts:
        runner.propose(step, dummy_run=True)
    assert counts == {}
    runner.speculator.shutdown()


def an_engines_own_way_to_send_is_the_only_one_that_a_step_uses():
    sent = []

    def send(tensor):
        assert len(tensor) == 1  # Of the four rows, only the batch's.
        sent.append(tensor.shape)
        dist.broadcast(tensor, 0)

    with mock.patch.object(dist, "broadcast", wraps=dist.broadcast) as broadcast:
        group = dist.new_group(backend="gloo")
        config = new_vllm_config({"deadline_ms": None, **LOOKUP}, 2, 4, 32)
        build = functools.partial(V2Proposer, group=group, send=send)
        runner = StandInV2Runner(config, device(), build)
        assert all(call.args[0].device == torch.device("cpu") for call in broadcast.call_args_list)
        broadcast.reset_mock()
        runner.add("a", [1, 2, 3])
        runner.sample(step := runner.plan_step({"a": [1]}))
        assert runner.propose(step).tolist() == [[2, 3]]
    assert len(sent) == broadcast.call_count == (dist.get_world_size() > 1)
    runner.speculator.shutdown()


def confidences_reach_every_rank_in_the_same_copy_and_broadcast():
    calls = DeviceCalls(device())
    runner = new_v2_runner(calls, {}, is_adaptive=True)
    runner.add("a", [1, 2, 3, 4])
    step = runner.plan_step({"a": [1]})
    runner.sample(step)
    with calls.counting() as counts:
        drafts = runner.propose(step)
    assert counts == expected_calls(has_draft=True) | (V2_READ if dist.get_rank() == 0 else {})
    assert drafts.tolist() == [[2, 3]]
    confidences = runner.speculator.draft_token_confidence_probs[0].tolist()
    assert all(0 < confidence < 1 for confidence in confidences)
    assert all(other == confidences for other in gather(confidences))
    runner.speculator.shutdown()


def rank_0_waits_for_its_last_upload_before_it_writes_over_it():
    """With tokens from the host, nothing else makes it wait for the device."""
    event = torch.get_device_module(device()).Event
    seen = []
    with GroupProposer(batch_max=1, k_max=1, deadline_ms=None, device=device()) as proposer:
        request = proposer.open([1, 2, 3], DraftOptions(**LOOKUP))

        def note_array():
            seen.append(proposer._broadcast._upload.array[0].item())

        with (
            mock.patch.object(event, "record", side_effect=lambda _: seen.append("record")),
            mock.patch.object(event, "synchronize", side_effect=note_array),
        ):
            drafts = [proposer.propose([request], [[token]], 1).tolist() for token in (1, 2)]
    assert drafts == [[[2]], [[3]]]
    assert seen == ([0, "record", 2, "record"] if dist.get_rank() == 0 else [])


def tensors_that_the_pinned_memory_cannot_take_are_still_read_or_refused():
    with GroupProposer(batch_max=1, k_max=1, deadline_ms=None, device=device()) as proposer:
        request = proposer.open(torch.tensor([1, 2, 3], device=device()), DraftOptions(**LOOKUP))
        wide = torch.tensor([[7, 8, 9, 10, 1]], device=device())
        assert proposer.propose([request], wide, 1).tolist() == [[2]]
        assert proposer.propose([request], wide[:, :1].to(torch.int16), 1).tolist() == [[8]]
        assert proposer.propose([request], wide[:, 1::2], 1).tolist() == [[1]]
        if dist.get_rank() == 0:
            with pytest.raises(TypeError, match="must hold integers"):
                proposer.propose([request], wide.float(), 1)
        else:
            assert proposer.propose([request], None, 1).tolist() == [[]]


SCENARIOS = [
    a_group_step_copies_once_each_way_and_up_only_for_a_draft,
    a_v2_step_runs_three_kernels_on_rank_0_and_uploads_only_drafts,
    an_engines_own_way_to_send_is_the_only_one_that_a_step_uses,
    confidences_reach_every_rank_in_the_same_copy_and_broadcast,
    rank_0_waits_for_its_last_upload_before_it_writes_over_it,
    tensors_that_the_pinned_memory_cannot_take_are_still_read_or_refused,
]


def check_scenarios(ranks, device):
    passed = run_ranks(ranks, "tests.distributed.test_transfers", device).stdout.split()
    assert {scenario.__name__ for scenario in SCENARIOS} <= set(passed)


def test_the_counts_with_a_stand_in_for_the_device():
    check_scenarios(2, STAND_IN)


if __name__ == "__main__":
    run_scenarios(SCENARIOS, sys.argv[1])
