"""Runs inside vLLM's environment: start one engine, run workloads, and write down what happened.

python -m tests.real_vllm.engine '{"engine": {...}, "workloads": [...], "daemon": ..., ...}'
"""

import dataclasses
import json
import math
import os
import sys
import time
from pathlib import Path
from unittest import mock

from ngramd.integration.core.request_options import RequestOptions
from ngramd.shm.admin.control import read_status

PROMPTS = [
    "one two three four, one two three four, one two three four, one two",
    "def add(a, b):\n    return a + b\n\ndef sub(a, b):\n    return a - b\n\ndef",
    "The cat sat on the mat. The dog sat on the log. The cat sat on the",
    "Name: Ada, age: 36\nName: Alan, age: 41\nName: Grace, age: 85\nName:",
    "It was a bright morning, and",
    "red green blue red green yellow red green blue red green yellow red",
    "Q: What is 1 + 1? A: 2. Q: What is 2 + 2? A: 4. Q: What is",
]
# GPT-2 does not repeat itself in this many tokens after these, so it needs others' text to draft.
NOVEL_PROMPTS = ["The history of the city begins in", "Scientists have found that the ocean"]
NOVEL_TOKENS = 16
ALICE, BOB = "salt-of-alice", "salt-of-bob"
CROWDED_SALTS = ["a", "b", "c", None, "a", "d", "e"]
SAMPLED_PROMPT = "one two three four, one two"
SAMPLED_TOKENS = 4
COUNTERS = {
    "drafts": "vllm:spec_decode_num_drafts",
    "drafted": "vllm:spec_decode_num_draft_tokens",
    "accepted": "vllm:spec_decode_num_accepted_tokens",
    "preemptions": "vllm:num_preemptions",
}


def greedy(tokens, **options):
    from vllm import SamplingParams

    return SamplingParams(**{"temperature": 0, "max_tokens": tokens, "ignore_eos": True} | options)


def generate(llm, prompts, sampling):
    results = llm.generate(prompts, sampling, use_tqdm=False)
    return [list(output.token_ids) for result in results for output in result.outputs]


def salted(prompt, salt):
    return {"prompt": prompt} | ({"cache_salt": salt} if salt else {})


def plain(llm):
    return generate(llm, PROMPTS[:2], greedy(20))


def crowded(llm):
    """More requests than fit the batch, of unequal lengths, and more tokens than fit the cache."""
    prompts = list(map(salted, PROMPTS, CROWDED_SALTS))
    return generate(llm, prompts, [greedy(tokens) for tokens in (44, 40, 36, 9, 20, 5, 14)])


def chunked(llm):
    """A prompt of several chunks, beside a request that is already decoding."""
    return generate(llm, [PROMPTS[0], " ".join(PROMPTS[1:5])], greedy(12))


def to_the_limit(llm):
    length = llm.llm_engine.model_config.max_model_len - 14
    prompt = {"prompt_token_ids": ([262, 3797, 3332, 319] * length)[:length]}
    return generate(llm, [prompt, PROMPTS[4]], [greedy(None), greedy(16)])


def samples(llm):
    """Samples of one prompt have the same length, and often the same last tokens."""
    return generate(llm, PROMPTS[5], greedy(14, n=3, temperature=0.7, seed=1))


def aborted(llm):
    """The second request takes over the row, and the id, of one that was aborted."""
    engine = llm.llm_engine
    engine.add_request("again", PROMPTS[0], greedy(40))
    for _ in range(3):
        engine.step()
    engine.abort_request(["again"])
    engine.add_request("again", PROMPTS[5], greedy(12))
    outputs = []
    while engine.has_unfinished_requests():
        outputs += [
            list(result.outputs[0].token_ids) for result in engine.step() if result.finished
        ]
    return outputs


def embedded(llm):
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    model = llm.llm_engine.model_config.model
    weights = Path(model, "model.safetensors")
    weights = weights if weights.exists() else hf_hub_download(model, weights.name)
    with safe_open(weights, "pt") as tensors:
        table = tensors.get_tensor("wte.weight")
    prompt = {"prompt_embeds": table[llm.get_tokenizer().encode(PROMPTS[0])]}
    return generate(llm, [prompt], greedy(24))


def repetitive(llm):
    return generate(llm, PROMPTS[0], greedy(48))


def penalized(llm):
    """The model may repeat no token, so no draft is right."""
    return generate(llm, PROMPTS[0], greedy(10, repetition_penalty=100))


def repetitive_again(llm):
    return generate(llm, PROMPTS[5], greedy(48))


def novel(llm, prompt, **extra_args):
    return generate(llm, NOVEL_PROMPTS[prompt], greedy(NOVEL_TOKENS, extra_args=extra_args))


def in_the_engines_namespace(llm):
    return novel(llm, 0)


def in_the_tenants_namespace(llm):
    return novel(llm, 1, ngramd_namespace="tenant")


def the_tenants_prompt_as_a_stranger(llm):
    return novel(llm, 1, ngramd_namespace="stranger")


def the_tenants_prompt_in_the_engines_namespace(llm):
    return novel(llm, 1)


def as_alice(llm):
    return generate(llm, salted(NOVEL_PROMPTS[1], ALICE), greedy(NOVEL_TOKENS))


def samples_with_one_sampling_params(llm):
    """Under a namespace of their own: two samples with each salt, and two with none."""
    prompts = [salted(PROMPTS[0], salt) for salt in (ALICE, None, BOB)]
    extra_args = {"ngramd_namespace": "samples"}
    return generate(llm, prompts, greedy(2, n=2, temperature=0.7, extra_args=extra_args))


def with_bad_values(llm):
    return novel(llm, 0, ngramd_namespace=[7], ngramd_prediction=["x"])


def at_temperature_1(llm):
    """The samples, and then the model's own chances at each place of the likeliest response."""
    prompt, probabilities = llm.get_tokenizer().encode(SAMPLED_PROMPT), []
    for _ in range(SAMPLED_TOKENS):  # A first token follows no draft.
        (result,) = llm.generate(
            {"prompt_token_ids": prompt}, greedy(1, logprobs=2), use_tqdm=False
        )
        ranked = sorted(result.outputs[0].logprobs[0].items(), key=lambda one: one[1].rank)
        probabilities.append([[token, math.exp(found.logprob)] for token, found in ranked])
        prompt = [*prompt, ranked[0][0]]
    alone = {"ngramd_namespace": ""}
    sampling = [greedy(SAMPLED_TOKENS, temperature=1, seed=n, extra_args=alone) for n in range(300)]
    return [generate(llm, [SAMPLED_PROMPT] * len(sampling), sampling), probabilities]


def logprobs(llm):
    from vllm.v1.sample.ops import topk_topp_sampler

    from tests.real_vllm.logprobs import compare

    # V2's kernels for top-k and top-p run neither on Triton's interpreter nor on the compiled parts
    # of an older release, so take vLLM's plain version.
    plain = topk_topp_sampler.apply_top_k_top_p_pytorch
    replacements = {"HAS_TRITON": False, "apply_top_k_top_p_cpu": plain}
    with mock.patch.dict(vars(topk_topp_sampler), replacements):
        return compare(llm)


def refusals(llm):
    """What vLLM says to this engine's speculative config, where it could not work."""
    from vllm.config import ParallelConfig
    from vllm.engine.arg_utils import EngineArgs
    from vllm.platforms import current_platform

    model_config = llm.llm_engine.model_config
    ours = json.loads(sys.argv[1])["engine"]["speculative_config"]

    def refusal(device="cpu", stages=1, speculative_config=ours):
        parallel_config = ParallelConfig()
        parallel_config.pipeline_parallel_size = stages
        arguments = EngineArgs(model_config.model, speculative_config=dict(speculative_config))
        with mock.patch.object(type(current_platform), "device_type", device):
            try:
                arguments.create_speculative_config(model_config, parallel_config)
            except RuntimeError as error:
                return str(error)
        return ""

    return {
        **{device: refusal(device) for device in ("npu", "tpu", "hpu")},
        "stages": refusal(stages=2),
        "another method": refusal("npu", 2, {"method": "ngram", "num_speculative_tokens": 2}),
    }


def warm_up(llm):
    """V2's own, which an eager engine leaves out. Its sampling is too much for the interpreter."""
    from vllm import SamplingParams
    from vllm.v1.worker.gpu.warmup import warmup_kernels

    with mock.patch.object(SamplingParams, "for_sampler_warmup", return_value=greedy(8)):
        llm.collective_rpc(
            lambda rank: warmup_kernels(rank.model_runner, rank.execute_model, rank.sample_tokens)
        )
    return []


def read_counters(llm):
    metrics = llm.get_metrics()
    return {
        counter: sum(metric.value for metric in metrics if metric.name == name)
        for counter, name in COUNTERS.items()
    }


def settled_status(llm, daemon):
    llm.llm_engine.step()  # An engine tells its ranks of finished requests in one more step.
    deadline = time.monotonic() + 5
    while any(w.requests for w in read_status(daemon).workers) and time.monotonic() < deadline:
        time.sleep(0.05)
    return dataclasses.asdict(read_status(daemon))


def correct_the_yardstick():
    """Without ngramd, V1 on a CPU samples at random under speculation."""
    from ngramd.integration.vllm.generations import Generation, installed_generation
    from ngramd.integration.vllm.v1_sampler import correct_cpu_kernels

    if installed_generation() is Generation.V1:
        correct_cpu_kernels()


def main(job):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # So that every run schedules alike.
    import vllm

    llm = vllm.LLM(**job["engine"], disable_log_stats=False)
    from tests.support.corpus import list_sizes  # vLLM 0.32 on a CPU cannot start after numba.

    if job["engine"].get("speculative_config", {}).get("method") == "ngram":
        correct_the_yardstick()
    results = {"version": vllm.__version__}
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    update = scheduler.update_from_output
    for workload in job["workloads"]:
        before = read_counters(llm)
        spy = {"autospec": True, "side_effect": RequestOptions.choose}
        with (
            mock.patch.object(RequestOptions, "choose", **spy) as choose,
            mock.patch.object(scheduler, "update_from_output", wraps=update) as updates,
        ):
            outputs = globals()[workload](llm)
        counts = {name: value - before[name] for name, value in read_counters(llm).items()}
        status = job["daemon"] and settled_status(llm, job["daemon"])
        results[workload] = {
            "outputs": outputs,
            "counts": counts,
            "status": status,
            "verified": [
                sum(map(len, call.args[0].scheduled_spec_decode_tokens.values()))
                for call in updates.call_args_list
            ],
            "salts": [call.args[1].cache_salt for call in choose.call_args_list if call.args[1]],
            "corpus": job["shares"] and list_sizes(job["daemon"]),
        }
    Path(f"{job['out']}.{os.environ.get('RANK', 0)}").write_text(json.dumps(results))
    llm.llm_engine.engine_core.shutdown()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
