"""What becomes of the flag on a GPU, in SGLang's real argument pipeline."""

import json

import pytest

from ngramd.integration.sglang.flags import environment
from tests.real_sglang import rig

pytestmark = pytest.mark.timeout(900)

TREES = [
    {},
    {"gpu": "B200"},
    {"model": "mla"},
    {"attention_backend": "triton"},
    {"attention_backend": "flashinfer", "page_size": 16},
    {"prefill_attention_backend": "fa3", "decode_attention_backend": "flashinfer"},
]
SPLIT = {"gpu": "B200", "attention_backend": "flashinfer", "decode_attention_backend": "trtllm_mha"}
CHAINS = [
    ({"model": "mla", "attention_backend": "flashinfer"}, "flashinfer attention backend is not"),
    ({"model": "mla", "prefill_attention_backend": "flashinfer"}, "mask for an MLA model"),
    ({"model": "mla", "gpu": "B200"}, "the trtllm_mla attention backend"),
    ({"model": "mla", "attention_backend": "flashmla"}, "the flashmla attention backend"),
    ({"gpu": "B200", "attention_backend": "trtllm_mha"}, "the trtllm_mha attention backend"),
    (SPLIT | {"speculative_attention_mode": "decode"}, "the trtllm_mha attention backend"),
    ({"gpu": "MI300"}, "the aiter attention backend"),
    ({"page_size": 16}, "a page size of 16"),
    ({"model": "windowed"}, "sliding-window"),
    ({"model": "recurrent"}, "recurrent layers"),
    ({"enable_return_routed_experts": True}, "--enable-return-routed-experts"),
    ({"speculative_ngram_max_bfs_breadth": 1}, "--speculative-ngram-max-bfs-breadth is 1"),
    ({"page_size": 16, "variables": environment({"tree": True})}, "a page size of 16"),
]
ASKED_FOR_CHAINS = [
    {"variables": environment(options)} | setup
    for options in ({"tree": False}, {"drafter": "ngram"})
    for setup in ({}, {"page_size": 16})
]
REFUSED = [
    ({"tp_size": 2, "attn_dp_size": 2}, "cannot run with DP attention"),
    ({"pp_size": 2}, "cannot run with pipeline parallelism"),
    (
        {"disaggregation_mode": "decode", "disaggregation_decode_enable_radix_cache": True},
        "--disaggregation-decode-enable-radix-cache",
    ),
    ({"attention_backend": "torch_native"}, "the torch_native attention backend: it cannot verify"),
    ({"speculative_accept_threshold_acc": 0.5}, "--speculative-accept-threshold-*"),
    ({"variables": {"SGLANG_SIMULATE_ACC_LEN": "3"}}, "SGLANG_SIMULATE_ACC_LEN"),
    ({"speculative_use_rejection_sampling": True}, "--speculative-use-rejection-sampling"),
    ({"rl_on_policy_target": "fsdp"}, "--rl-on-policy-target"),
    ({"enable_return_indexer_topk": True}, "--enable-return-indexer-topk"),
    ({"json_model_override_args": '{"engram_layer_ids": [1]}'}, "n-gram embeddings"),
    ({"speculative_ngram_external_corpus_path": "a.jsonl"}, "`ngramd corpus import`"),
    ({"speculative_num_draft_tokens": 1}, "from 2 to 257, not 1"),
    ({"speculative_num_draft_tokens": 258}, "from 2 to 257, not 258"),
]
LIMITS = {
    "undrafted": {"speculative_algorithm": None},
    "stock": {"speculative_algorithm": "NGRAM"},
    "default": {},
    "roomy": {"speculative_num_draft_tokens": 2, "mem_fraction_static": 0.7},
    "wide": {"speculative_num_draft_tokens": 48},
    "given": {"max_running_requests": 1000},
    "capped": {"max_running_requests_cap": 900},
    "recurrent": {"model": "recurrent"},
    "fixed states": {"model": "recurrent", "disable_radix_cache": True},
}


@pytest.fixture(scope="module")
def resolve():
    cases = [*TREES, *ASKED_FOR_CHAINS, *LIMITS.values(), *(case for case, _ in CHAINS + REFUSED)]
    results = rig.run_module("resolving", json.dumps(cases))
    return lambda case: results[cases.index(case)]


@pytest.mark.parametrize("case", TREES, ids=str)
def test_trees_are_drafted_where_attention_applies_their_mask(resolve, case):
    assert resolve(case)["trees"]
    assert "chains" not in resolve(case)["log"]


@pytest.mark.parametrize(("case", "cause"), CHAINS, ids=str)
def test_elsewhere_the_engine_starts_with_chains_and_says_why(resolve, case, cause):
    assert not resolve(case)["trees"]
    assert cause in resolve(case)["log"].partition("ngramd drafts chains and not trees")[2]


@pytest.mark.parametrize("case", ASKED_FOR_CHAINS, ids=str)
def test_sglang_is_set_up_for_chains_if_the_options_ask_for_them(resolve, case):
    assert not resolve(case)["trees"]
    assert "chains" not in resolve(case)["log"]


@pytest.mark.parametrize(("case", "cause"), REFUSED, ids=str)
def test_what_cannot_be_exact_is_refused_by_name(resolve, case, cause):
    assert cause in resolve(case)["refusal"]


def test_the_number_of_requests_is_left_to_sglang_as_without_speculation(resolve):
    undrafted, stock, default = (resolve(LIMITS[n]) for n in ("undrafted", "stock", "default"))
    assert stock["requests"] == 48
    assert "reset to 48" in stock["log"]
    assert "reset to 48" not in default["log"]
    for setting in ("requests", "largest graph", "static memory"):
        assert default[setting] == undrafted[setting]
    roomy = resolve(LIMITS["roomy"])
    assert roomy["requests"] is roomy["cap"] is None


@pytest.mark.parametrize(("name", "nodes"), [("default", 12), ("wide", 48)])
def test_no_more_requests_run_than_the_gpu_has_room_for_logits(resolve, name, nodes):
    found = resolve(LIMITS[name])
    spare_bytes = (80 << 30) * (1 - found["static memory"])
    assert 0.2 < found["cap"] * nodes * 128_000 * 4 / spare_bytes <= 0.25
    assert found["largest graph"] == min(found["cap"], 256)
    assert f"at most {found['cap']} requests" in found["log"]


def test_the_users_own_limit_holds(resolve):
    given, capped = resolve(LIMITS["given"]), resolve(LIMITS["capped"])
    assert (given["requests"], given["cap"]) == (1000, None)
    assert (capped["requests"], capped["cap"]) == (None, 900)


def test_a_recurrent_model_gets_the_number_that_sglang_needs(resolve):
    assert resolve(LIMITS["recurrent"])["requests"] > 256
    fixed = resolve(LIMITS["fixed states"])
    assert fixed["requests"] == 48
    assert "at most 48 requests" in fixed["log"]
