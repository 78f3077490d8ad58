"""Stock SGLang on CUDA, with its own kernels and overlap. This has never run.

`make test-gpu` installs it, and names this file.
"""

import pytest

from tests.real_sglang import rig
from tests.real_sglang.test_engine import FEW, GREEDY, tokens_of
from tests.support.processes import ROOT

PYTHON = ROOT / "build" / "gpu" / "sglang" / "bin" / "python"


@pytest.mark.timeout(1800)
def test_greedy_output_equals_plain_decoding_and_responses_are_shared(tmp_path):
    # Batch-invariant kernels, so that a verified token is the one that decoding would give.
    settings = {"dtype": "bfloat16", "enable_deterministic_inference": True}
    settings |= {"attention_backend": "triton", "chunked_prefill_size": None}
    undrafted, drafted = (
        rig.run_engine(tmp_path / "results", [*GREEDY, "shared"], options, {}, PYTHON, **settings)
        for options in (None, {})
    )
    for workload in GREEDY:
        assert tokens_of(drafted[workload]) == tokens_of(undrafted[workload])
    assert drafted["shared"]["after a weight update"]["steps"] < FEW
