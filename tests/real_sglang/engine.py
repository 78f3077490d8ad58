"""One real SGLang engine, which runs a job's workloads. It is started in SGLang's own venv."""

import json
import sys
from pathlib import Path

import psutil

TOKENS = 40
PROMPTS = [
    "one two three four, one two three four, one two",
    "The cat sat on the mat. The cat ate the fish. The cat sat on the roof. The dog sat on the",
    "def add(a, b):\n    return a + b\n\ndef sub(a, b):\n    return a - b\n\ndef mul(a, b):\n" * 2,
    "The history of the Roman Empire",
]
NOVEL_PROMPT = "In a surprising finding, scientists"
SCHEMA = {"type": "array", "items": {"enum": ["red apple", "red rose"]}, "minItems": 6}


def generate(engine, prompts, custom_params=None, **sampling):
    sampling = {"temperature": 0, "max_new_tokens": TOKENS, **sampling}
    answers = engine.generate(prompts, sampling | {"custom_params": custom_params})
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
    return sorted(["ngram_corpus" in paths, "/dev/shm/ngramd-" in paths] for paths in maps)


def main(job):
    import sglang

    engine = sglang.Engine(**job["engine"])
    try:
        results = {name: globals()[name](engine) for name in job["workloads"]}
    finally:
        engine.shutdown()
    Path(job["out"]).write_text(json.dumps(results))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
