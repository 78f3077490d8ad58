"""The V2 shim's tests on a GPU, and what only a device that runs behind its host can show."""

import pytest
import torch

from ngramd.integration.transfers import Download, Upload
from tests.integration.vllm.test_v2_shim import *  # noqa: F403

BUSY_CYCLES = 500_000_000  # A few tenths of a second.


@pytest.fixture
def device():
    return torch.device("cuda")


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
