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
BY_HEADER = environment({"namespace_header": "X-Tenant"})
REFUSED = [
    ({"tp_size": 2, "attn_dp_size": 2}, "cannot run with DP attention"),
    ({"variables": environment({"wrokers": 1})}, "Did you mean 'workers'?"),
    ({"variables": BY_HEADER | {"SGLANG_RUST_SERVER": "1"}}, "with SGLANG_RUST_SERVER"),
    ({"variables": BY_HEADER}, "Set the option before SGLang loads its plug-ins"),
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
UNGOVERNED = {"variables": environment({"min_confidence": 0.1})}
ONE_SIZE = [
    ({"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": ["all"]}, "--enable-lora"),
    ({"enable_torch_compile": True}, "--enable-torch-compile"),
    ({"model": "mamba"}, "recurrent layers other than"),
    ({"variables": {"SGLANG_ENABLE_POST_CAPTURE_KV_SIZING": "1"}}, "POST_CAPTURE_KV_SIZING"),
]
CEILINGS = [
    ({}, 33),
    ({"model": "mla"}, 33),
    ({"model": "windowed"}, 33),
    ({"model": "recurrent"}, 12),
    ({"model": "mla", "gpu": "B200"}, 12),
    ({"speculative_num_draft_tokens": 48}, 48),
    (UNGOVERNED, 12),
]
HEAD = {"speculative_algorithm": "EAGLE", "speculative_eagle_topk": 1, "speculative_num_steps": 3}


def hybrid(variables=(), options=(), **arguments):
    variables = environment({"hybrid": True} | dict(options)) | dict(variables)
    return HEAD | {"speculative_num_draft_tokens": 4, "variables": variables} | arguments


SEVEN = {"num_speculative_tokens": 7}
DP_ATTENTION = {"tp_size": 2, "attn_dp_size": 2}
REFUSED += [
    (hybrid(speculative_algorithm="NGRAMD"), "needs --speculative-algorithm EAGLE or"),
    (hybrid(speculative_algorithm=None), "this engine has none"),
    (hybrid(speculative_algorithm="STANDALONE"), "this engine has STANDALONE"),
    (hybrid(speculative_eagle_topk=4), "a top-k of 4"),
    (hybrid(speculative_use_rejection_sampling=True), "--speculative-use-rejection-sampling"),
    (hybrid(speculative_use_block_verification=True), "--speculative-use-block-verification"),
    (hybrid(gpu="MI300"), "on ROCm"),
    (hybrid(enable_multi_layer_eagle=True), "--enable-multi-layer-eagle"),
    (hybrid(pp_size=2), "beside a head with pipeline parallelism"),
    (hybrid(speculative_accept_threshold_acc=0.5), "--speculative-accept-threshold-*"),
    (hybrid(options={"num_speculative_tokens": 2}), "under the head's 3"),
    (hybrid(options=SEVEN, **DP_ATTENTION), "cannot draft past this head, since the replicas"),
    (hybrid(options={"namespace_header": "X-Tenant"}), "Set the option before SGLang loads"),
    ({"variables": environment(SEVEN)}, "num_speculative_tokens is for the hybrid"),
]
HYBRID_CEILINGS = [
    (hybrid(), 33),
    (hybrid(speculative_algorithm="nextn", model="mla"), 33),
    (hybrid(speculative_algorithm="EAGLE3", gpu="MI300"), 12),
    (hybrid(model="mla", gpu="B200"), 12),
    (hybrid(options=SEVEN), 8),
    (hybrid(options=SEVEN, model="recurrent"), 8),
    (hybrid(options={"hybrid": False}), 4),
]
WITHIN_THE_HEAD = [
    (hybrid(**DP_ATTENTION), "DP attention"),
    (hybrid(model="recurrent"), "a recurrent state"),
    (hybrid(enable_torch_compile=True), "--enable-torch-compile"),
    (hybrid(speculative_draft_attention_backend="cutedsl_mla"), "the cutedsl_mla attention"),
]
LIMITS = {
    "undrafted": {"speculative_algorithm": None},
    "stock": {"speculative_algorithm": "NGRAM"},
    "default": {},
    "wide": {"speculative_num_draft_tokens": 48},
    "one size": UNGOVERNED,
    "one wide size": UNGOVERNED | {"speculative_num_draft_tokens": 48},
    "roomy": UNGOVERNED | {"speculative_num_draft_tokens": 2, "mem_fraction_static": 0.7},
    "given": UNGOVERNED | {"max_running_requests": 1000},
    "capped": UNGOVERNED | {"max_running_requests_cap": 900},
    "recurrent": {"model": "recurrent"},
    "fixed states": {"model": "recurrent", "disable_radix_cache": True},
}


@pytest.fixture(scope="module")
def resolve():
    pairs = CHAINS + REFUSED + ONE_SIZE + CEILINGS + HYBRID_CEILINGS + WITHIN_THE_HEAD
    cases = [*TREES, *ASKED_FOR_CHAINS, *LIMITS.values(), *(case for case, _ in pairs)]
    cases = [case for number, case in enumerate(cases) if case not in cases[:number]]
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


@pytest.mark.parametrize(("case", "cause"), ONE_SIZE, ids=str)
def test_where_the_size_cannot_change_it_is_sglangs_and_the_log_says_why(resolve, case, cause):
    assert resolve(case)["nodes"] == 12
    assert cause in resolve(case)["log"].partition("ngramd verifies all nodes in every step")[2]


@pytest.mark.parametrize(("case", "nodes"), CEILINGS, ids=str)
def test_the_ceiling_is_high_where_that_costs_little(resolve, case, nodes):
    assert resolve(case)["nodes"] == nodes
    assert "verifies all nodes" not in resolve(case)["log"]


@pytest.mark.parametrize(("case", "nodes"), HYBRID_CEILINGS, ids=str)
def test_a_hybrid_keeps_the_heads_settings_and_reserves_room_for_its_ceiling(resolve, case, nodes):
    found = resolve(case)
    assert (found["nodes"], found["requests"], found["reserved nodes"]) == (4, 48, nodes)


@pytest.mark.parametrize(("case", "cause"), WITHIN_THE_HEAD, ids=str)
def test_where_widths_are_costly_a_hybrid_stays_within_the_head_and_says_why(resolve, case, cause):
    assert resolve(case)["reserved nodes"] == 4
    assert cause in resolve(case)["log"].partition("only within the head's 3 tokens")[2]


@pytest.mark.parametrize("name", ["default", "wide", "roomy"])
def test_the_number_of_requests_is_left_to_sglang_as_without_speculation(resolve, name):
    undrafted, stock, found = (resolve(LIMITS[n]) for n in ("undrafted", "stock", name))
    assert stock["requests"] == 48
    assert "reset to 48" in stock["log"]
    assert "reset to 48" not in found["log"]
    for setting in ("requests", "cap", "largest graph"):
        assert found[setting] == undrafted[setting]
    assert found["static memory"] == undrafted["static memory"] or name == "roomy"


@pytest.mark.parametrize("name", ["one size", "one wide size"])
def test_with_one_size_no_more_requests_run_than_the_gpu_has_room_for_logits(resolve, name):
    found = resolve(LIMITS[name])
    spare_bytes = (80 << 30) * (1 - found["static memory"])
    assert 0.2 < found["requests"] * found["nodes"] * 128_000 * 4 / spare_bytes <= 0.25
    assert found["largest graph"] == min(found["requests"], 256)
    assert f"at most {found['requests']} requests" in found["log"]


def test_the_users_own_limit_holds(resolve):
    given, capped = resolve(LIMITS["given"]), resolve(LIMITS["capped"])
    assert (given["requests"], given["cap"]) == (1000, None)
    assert (capped["requests"], capped["cap"]) == (900, 900)


def test_a_recurrent_model_gets_the_number_that_sglang_needs(resolve):
    assert resolve(LIMITS["recurrent"])["requests"] > 256
    fixed = resolve(LIMITS["fixed states"])
    assert fixed["requests"] == 48
    assert "at most 48 requests" in fixed["log"]
