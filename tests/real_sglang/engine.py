"""One real SGLang engine, which runs a job's workloads. It is started in SGLang's own venv."""

import json
import sys
from pathlib import Path

import psutil

from ngramd.shm.segment.file import path_of
from tests.real_sglang import plans

TOKENS = 40
PROMPTS = [
    "one two three four, one two three four, one two",
    "The cat sat on the mat. The cat ate the fish. The cat sat on the roof. The dog sat on the",
    "def add(a, b):\n    return a + b\n\ndef sub(a, b):\n    return a - b\n\ndef mul(a, b):\n" * 2,
    "The history of the Roman Empire",
]
NOVEL_PROMPT = "In a surprising finding, scientists"
SCHEMA = {"type": "array", "items": {"enum": ["red apple", "red rose"]}, "minItems": 6}
SALTS = "alice's secret", "bob's secret"
CONTEXT_LEN = 1024  # GPT-2 has learned no other positions.
# Forty tokens at random recur often enough to be drafted, and the drafts are almost never right.
NOISE = {"temperature": 8, "logit_bias": dict.fromkeys(map(str, range(1000, 1040)), 100)}
ATTEMPTS_MAX = 30
# Tests count the steps of these, so their width must not change.
FIXED_WORKLOADS = ("shared", "predicted", "salted", "novel", "at_the_contexts_end")
SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 0.7},
    {"temperature": 1.2, "top_k": 3},
    {"temperature": 0.8, "top_p": 0.6, "min_p": 0.1},
    {"temperature": 0.8, "top_k": 3, "frequency_penalty": 0.5, "repetition_penalty": 1.2},
    {"temperature": 0.8, "top_k": 3, "logit_bias": {"50256": 20}, "min_new_tokens": 8},
]


def generate(engine, prompts, custom_params=None, cache_salt=None, **sampling):
    sampling = {"temperature": 0, "max_new_tokens": TOKENS, **sampling}
    answers = engine.generate(
        prompts, sampling | {"custom_params": custom_params}, cache_salt=cache_salt
    )
    return [
        {
            "tokens": answer["output_ids"],
            "steps": answer["meta_info"].get("spec_verify_ct"),
            "retractions": answer["meta_info"].get("num_retractions"),
        }
        for answer in answers
    ]


def plain(engine):
    return generate(engine, PROMPTS)


def stopped(engine):
    """At a token in mid-draft, at a string, and at the prefill."""
    ends = [
        ("ends", {"stop_token_ids": [11]}),
        ("ends", {"stop": "four, one"}),
        ("prefill", {"max_new_tokens": 1}),
    ]
    return [generate(engine, PROMPTS[:1], {"ngramd_namespace": n}, **end)[0] for n, end in ends]


def constrained(engine):
    return generate(engine, ["Some things:"], json_schema=json.dumps(SCHEMA))


def shared(engine):
    def answer(**extras):
        return generate(engine, [NOVEL_PROMPT], extras)[0]

    first = answer(ngramd_namespace="ada")
    engine.update_weights_from_disk(engine.server_args.model_path)
    return {
        "first": first,
        "after a weight update": answer(ngramd_namespace="ada"),
        "another tenant": answer(ngramd_namespace="bob"),
        "predicted": answer(ngramd_namespace="", ngramd_prediction=first["tokens"]),
        "undrafted": answer(ngramd_namespace="ada", ngramd_max_draft_tokens=0),
        "misspelt": answer(ngramd_namspace="ada"),
    }


def predicted(engine):
    (first,) = novel(engine)
    return [first, *generate(engine, [NOVEL_PROMPT], {"ngramd_prediction": first["tokens"]})]


def sampled(engine):
    """Twice, so that the second time's trees have a branch for each of the first's responses."""
    own = {"max_new_tokens": 12, "custom_params": {"ngramd_namespace": "sampled"}}
    requests = [own | one | {"sampling_seed": seed} for seed, one in enumerate(SAMPLINGS)]
    outputs = {"return_logprob": True, "top_logprobs_num": 2, "return_hidden_states": True}
    prompts = [NOVEL_PROMPT] * len(requests)
    answers = [answer for _ in range(2) for answer in engine.generate(prompts, requests, **outputs)]
    return [
        {
            "tokens": answer["output_ids"],
            "steps": (info := answer["meta_info"]).get("spec_verify_ct"),
            "logprobs": [chosen[0] for chosen in info["output_token_logprobs"]],
            "top logprobs": [top[0][0] for top in info["output_top_logprobs"]],
            "hidden states": [state[0] for state in info["hidden_states"][1:]],
        }
        for answer in answers
    ]


def at_the_contexts_end(engine):
    """With drafts, and with padding alone."""
    prompt = ([530, 734, 1115, 1440, 11] * CONTEXT_LEN)[: CONTEXT_LEN - 16]
    sampling = {"temperature": 0, "max_new_tokens": 16}
    answers = [
        engine.generate(input_ids=prompt, sampling_params=sampling | {"custom_params": extras})
        for extras in ({}, {"ngramd_max_draft_tokens": 0})
    ]
    return [
        {"tokens": answer["output_ids"], "steps": answer["meta_info"].get("spec_verify_ct")}
        for answer in answers
    ]


def governed(engine):
    """Noise, repetition, and both again. Each runs until the governor has suited its widths."""
    phases = []
    for prompt, sampling in [(NOVEL_PROMPT, NOISE | {"sampling_seed": 0}), (PROMPTS[0], {})] * 2:
        phases.append([])
        for _ in range(ATTEMPTS_MAX):
            plans.dictate(plans.GOVERNED)
            (answer,) = generate(engine, [prompt], {"ngramd_namespace": ""}, **sampling)
            phases[-1].append(answer | {"widths": plans.read_widths()})
            if (is_plain if sampling else is_drafted)(phases[-1][-1]):
                break
    return phases


def is_plain(answer):
    return answer["widths"][0].count(0) >= 0.8 * TOKENS


def is_drafted(answer):
    return answer["steps"] < TOKENS / 2


def noise(engine):
    return generate(engine, [NOVEL_PROMPT], **NOISE, sampling_seed=0)


def recapture(engine):
    engine.flush_cache()  # See `replayed_graphs`.


def salted(engine):
    return [generate(engine, [NOVEL_PROMPT], cache_salt=salt)[0] for salt in SALTS]


def request_limit(engine):
    return engine.get_server_info()["internal_states"][0]["effective_max_running_requests_per_dp"]


def novel(engine):
    return generate(engine, [NOVEL_PROMPT])


def has_overlap(engine):
    return not engine.get_server_info()["disable_overlap_schedule"]


def mapped_libraries(_engine):
    """For each rank: whether it has loaded SGLang's trie, and whether it has attached."""
    family = psutil.Process().children(recursive=True)
    everyone = psutil.process_iter(["cmdline"], ad_value=[])  # Compilers end meanwhile.
    ranks = [
        one for one in everyone if one in family and "scheduler" in "".join(one.info["cmdline"][:1])
    ]
    maps = [" ".join(mapping.path for mapping in rank.memory_maps()) for rank in ranks]
    return sorted(["ngram_corpus" in paths, str(path_of("")) in paths] for paths in maps)


def main(job):
    import sglang

    engine, results = sglang.Engine(**job["engine"]), {"widths": {}}
    try:
        for name in job["workloads"]:
            plans.dictate(plans.FIXED if name in FIXED_WORKLOADS else plans.CHANGING)
            results[name] = globals()[name](engine)
            results["widths"][name] = plans.read_widths()
    finally:
        engine.shutdown()
    Path(job["out"]).write_text(json.dumps(results))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
