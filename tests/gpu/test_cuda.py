"""The V2 adapter's tests on a GPU, and what only a device that runs behind its host can show."""

import contextlib

import pytest
import torch

from ngramd.integration.distributed.transfers import Download, Upload
from tests.integration.vllm.test_v2_adapter import *  # noqa: F403
from tests.support.async_engines import decode
from tests.support.stand_in_engines import LOOKUP, HybridEngine, V2Engine, has_drafts, new_config

BUSY_CYCLES = 500_000_000  # A few tenths of a second.


@pytest.fixture
def device():
    return torch.device("cuda")


class UnreadEngine(V2Engine):
    """This engine reads no drafts until the end, and keeps the device behind the host."""

    def __init__(self, config, device):
        super().__init__(config, device)
        self._kept = []

    def queue(self, k=None, busy_cycles=1_000_000, **sampled):
        planned = self.plan_step(sampled)
        self.sample(planned)
        torch.cuda._sleep(busy_cycles)
        drafts = self.propose(planned, num_speculative_tokens=k)
        self._kept.append(drafts.clone() if has_drafts(k, sampled) else drafts[:0])

    def drain(self):
        self.drafts = [drafts.tolist() for drafts in self._kept]


def test_the_stream_passes_its_self_test_and_a_step_returns_while_it_is_busy(device, daemon):
    with contextlib.closing(UnreadEngine(new_config(name=daemon.name, **LOOKUP), device)) as engine:
        assert engine.speculator._async_steps._launch is not None
        engine.add("a", [1, 2, 3])
        engine.queue(a=[1])  # It loads the kernels.
        engine.queue(busy_cycles=BUSY_CYCLES, a=[2])
        assert not torch.cuda.current_stream().query()
        engine.drain()
    assert engine.drafts == [[[2, 3, 1, 1, 1]], [[3, 1, 2, 2, 2]]]


def test_the_streams_drafts_are_the_blocking_paths(device, daemon):
    found = []
    for is_on_stream in (True, False):
        config = new_config(name=daemon.name, stream_ordered=is_on_stream, min_confidence=0)
        with contextlib.closing(UnreadEngine(config, device)) as engine:
            found.append(decode(engine, 5000))
    assert found[0] == found[1]


def test_an_upload_returns_at_once_and_is_not_written_over_in_flight(device):
    target = torch.zeros(4, dtype=torch.int32, device=device)
    received = torch.zeros((2, 4), dtype=torch.int32, device=device)
    upload = Upload(target, device)
    for step in range(2):
        upload.wait()
        upload.array[:] = step + 1
        torch.cuda._sleep(BUSY_CYCLES)
        upload.send()
        assert not torch.cuda.current_stream().query()
        received[step].copy_(target)
    assert received.tolist() == [[1] * 4, [2] * 4]


def test_a_download_waits_for_the_work_before_it(device):
    source = torch.zeros(4, dtype=torch.int64, device=device)
    download = Download(source.nbytes, device)
    torch.cuda._sleep(BUSY_CYCLES)
    assert download.read(source.fill_(7)).tolist() == [7] * 4


def test_the_look_up_runs_beside_the_head_and_the_host_waits_for_neither(device, daemon):
    config, text = new_config(name=daemon.name, min_confidence=0), list(range(100, 140))
    head = torch.tensor([text[21:23]], device=device)

    def run_head():
        torch.cuda._sleep(BUSY_CYCLES)
        return head, None

    with contextlib.closing(HybridEngine(config, device)) as engine:
        engine.add("a", text + text[:19])
        engine.step([text[20:22]], a=text[19:20])  # It loads the kernels.
        engine.sample(planned := engine.plan_step({"a": text[20:21]}))
        drafts, ring = engine.propose_beside(planned, run_head), engine.speculator._async_steps
        ring.retire_all()
        assert not torch.cuda.current_stream().query()
        assert drafts.tolist() == [text[21:26]]
        engine.step([text[22:24]], a=text[21:22])
        assert ring._stopwatch.last_ns > 10_000_000
