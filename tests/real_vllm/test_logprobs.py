"""At drafted positions, vLLM reports the logprobs of plain decoding, and samples from them.

These engines report `processed_logprobs`. test_suffix.py has the same for the raw ones.
"""

import pytest

from tests.real_vllm.conftest import (
    GENERATIONS,
    OTHER_V1_RELEASES,
    SHORT,
    WORKLOADS,
    assert_right_logprobs,
)

pytestmark = pytest.mark.timeout(3600)

generations = pytest.mark.parametrize("version", GENERATIONS)


@generations
def test_plain_decoding_agrees_with_the_oracle(run_engine, version):
    result = run_engine(version, None)["logprobs"]
    assert_right_logprobs(result)
    assert result["counts"]["drafted"] == 0


@generations
def test_so_do_accepted_and_rejected_drafts(run_engine, version):
    result = run_engine(version, "ngramd", 1, WORKLOADS)["logprobs"]
    assert_right_logprobs(result)
    assert result["counts"]["drafted"] > result["counts"]["accepted"] >= 12


@pytest.mark.parametrize("release", OTHER_V1_RELEASES)
def test_and_in_the_other_releases(run_engine, release):
    result = run_engine(release, "ngramd", 1, SHORT)["logprobs"]
    assert_right_logprobs(result)
    assert result["counts"]["drafted"] > result["counts"]["accepted"] >= 12
