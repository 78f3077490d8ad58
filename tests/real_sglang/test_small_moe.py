"""Samples and routed experts against transformers, under overlap and with pages of 16 tokens."""

import json

import pytest

from ngramd.integration.sglang.flags import environment
from tests.real_sglang import rig

pytestmark = pytest.mark.timeout(1800)

SAMPLINGS = [
    {"temperature": 0.7},
    {"temperature": 1.5, "top_k": 3},
    {"temperature": 1.0, "top_p": 0.7},
    {"temperature": 1.0, "min_p": 0.3},
    {"temperature": 0.7, "frequency_penalty": 1.0, "presence_penalty": 1.0},
]


@pytest.fixture(scope="module")
def found():
    engine = rig.ON_A_CPU | {"speculative_algorithm": "NGRAMD", "speculative_num_draft_tokens": 4}
    engine |= {"dtype": "float32", "skip_tokenizer_init": True, "max_total_tokens": 16384}
    engine |= {"enable_return_routed_experts": True, "page_size": 16, "random_seed": 0}
    variables = environment({"namespace": "samples", "deadline_ms": None}) | {"RIG_OVERLAP": "1"}
    job = json.dumps({"engine": engine, "samplings": SAMPLINGS})
    return rig.run_module("small_moe", job, variables=variables)


@pytest.mark.parametrize("seeds", ["seeded", "unseeded"])
@pytest.mark.parametrize("sampling", SAMPLINGS, ids=str)
def test_responses_have_the_models_distribution(found, seeds, sampling):
    result = found[seeds][SAMPLINGS.index(sampling)]
    assert result["impossible"] == 0
    assert result["cells"] >= 5
    assert result["p"] > 1e-7
    # All drafts are accepted, some, or none. Where the width changes, few steps have room for all.
    assert min(result["by steps"][seeds == "unseeded" :]) > 0


def test_routed_experts_are_the_models_at_every_token(found):
    assert not any(found["experts"]["misrouted"])
    assert sum(found["experts"]["accepted"]) > 0
