import collections
import contextlib
import functools
import json

import pytest

from ngramd.integration.vllm.flags import engine_arguments
from ngramd.integration.vllm.generations import Generation
from tests.real_vllm import rig
from tests.support.processes import TORCHRUN_ON_LOOPBACK, run

K = 4
LOOKUP = {"prompt_lookup_min": 2, "prompt_lookup_max": 4}
WORKLOADS = ("plain", "crowded", "chunked", "to_the_limit", "samples", "aborted", "embedded")
SHORT = ("plain", "crowded")
LONG = pytest.mark.long
# V2's kernels are slow on Triton's interpreter, so CI runs it only with the default drafter.
GENERATIONS = ["0.32.0", pytest.param("0.36.0", marks=LONG)]
OTHER_V1_RELEASES = ["0.24.0", *(pytest.param(one, marks=LONG) for one in ("0.27.1", "0.33.0"))]
ENGINE = {
    "model": rig.MODEL,
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 128,
    "max_num_seqs": 3,
    "max_num_batched_tokens": 48,
    "block_size": 32,
    "num_gpu_blocks_override": 6,
    "enable_prefix_caching": False,
    "enable_prompt_embeds": True,
}


def assert_right_logprobs(result):
    requests = result["outputs"]
    assert {name: one["error"] for name, one in requests.items() if one["error"] > 0.002} == {}
    assert all({7, 50256} < set(ids) for ids in requests["logprob_token_ids"]["ids"])


def assert_right_distribution(responses, probabilities):
    """A response is classed by where it leaves the likeliest, and whether for the runner-up."""
    expected, remaining = {}, len(responses)
    for place, ((_, best), (_, second)) in enumerate(probabilities):
        expected[place, True] = remaining * second
        expected[place, False] = remaining * (1 - best - second)
        remaining *= best
    expected[None] = remaining

    def classify(response):
        for place, (token, ((best, _), (second, _))) in enumerate(
            zip(response, probabilities, strict=True)
        ):
            if token != best:
                return place, token == second
        return None

    found = collections.Counter(map(classify, responses))
    chi_square = sum((found[one] - count) ** 2 / count for one, count in expected.items())
    assert chi_square < 31.8  # With 8 degrees of freedom, chance passes this once in 10,000.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A process for each generation, so that the tests that share an engine stay together."""
    for item in items:
        version = item.callspec.params.get("version") if hasattr(item, "callspec") else None
        item.add_marker(pytest.mark.xdist_group("v2" if version and rig.is_v2(version) else "v1"))


@pytest.fixture(scope="session")
def run_engine(daemon, tmp_path_factory):
    """Engines are slow to start, so each runs all its workloads once, for many tests."""

    @functools.cache
    def run_once(
        version, method, tp=1, workloads=WORKLOADS, dynamic_k=False, torchrun=False, k=K, **options
    ):
        """`method` is None, vLLM's "ngram", or "ngramd" with `options`, by default for n-grams."""
        mode = "raw_logprobs" if options else "processed_logprobs"
        if tp == 1 and method != "ngram" and not dynamic_k and k == K:
            workloads = (*workloads, "logprobs")
        if tp == 1 and method == "ngramd":
            workloads = (*workloads, "refusals")
        # No deadline: here the model keeps every core busy, and counts must be exact.
        options = {"name": daemon.name, "deadline_ms": None, **(options or LOOKUP)}
        engine = ENGINE | {"tensor_parallel_size": tp, "logprobs_mode": mode}
        if method == "ngram":
            engine["speculative_config"] = {"method": method, "num_speculative_tokens": K, **LOOKUP}
        elif method == "ngramd":
            generation = Generation.V2 if rig.is_v2(version) else Generation.V1
            engine |= engine_arguments(generation, k, options)
        if dynamic_k:
            schedule = [(1, 1, K), (2, 2, 1), (3, 3, 0)]
            engine["speculative_config"]["num_speculative_tokens_per_batch_size"] = schedule
        launcher = []
        if torchrun:
            engine |= {"distributed_executor_backend": "external_launcher", "seed": 0}
            launcher = [*TORCHRUN_ON_LOOPBACK, f"--nproc-per-node={tp}"]
        out = tmp_path_factory.mktemp("engine") / "results"
        job = {
            "engine": engine,
            "workloads": workloads,
            "daemon": options["name"] if method == "ngramd" else None,
            "shares": "namespace" in options,
            "out": str(out),
        }
        command = [rig.PROGRAMS / "python", *launcher, "-m", "tests.real_vllm.engine"]
        with rig.sweeping_vllms_segments() if tp > 1 else contextlib.nullcontext():
            run(*command, json.dumps(job), env=rig.environment(version, tp), timeout_s=1500)
        ranks = [json.loads(path.read_text()) for path in sorted(out.parent.iterdir())]
        assert ranks[0]["version"].startswith(version)
        return ranks if torchrun else ranks[0]

    return run_once
