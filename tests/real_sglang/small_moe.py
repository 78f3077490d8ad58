"""Sample a tiny mixture of experts in SGLang, and work out with transformers what it should give.

Its vocabulary is so small that every response's probability can be listed.
"""

import collections
import json
import sys
import tempfile

import numpy as np
import pybase64
import torch
from scipy.stats import chisquare

from tests.real_sglang import plans

VOCABULARY, LAYERS, EXPERTS_PER_TOKEN = 8, 2, 2
PROMPT = [1, 2, 3, 4, 1, 2, 5, 6, 1, 2]
TOKENS, SAMPLES = 4, 300


def build_model(folder):
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    torch.manual_seed(0)
    config = Qwen3MoeConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        moe_intermediate_size=64,
        num_hidden_layers=LAYERS,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=32,
        num_experts=8,
        num_experts_per_tok=EXPERTS_PER_TOKEN,
        norm_topk_prob=True,
        max_position_embeddings=128,
        initializer_range=0.2,
    )
    model = Qwen3MoeForCausalLM(config).eval().requires_grad_(False)
    model.save_pretrained(folder)
    return model


def next_probabilities(logits, response, sampling):
    counts = np.bincount(response, minlength=VOCABULARY)
    logits = logits - counts * sampling.get("frequency_penalty", 0)
    logits -= (counts > 0) * sampling.get("presence_penalty", 0)
    weights = np.exp(logits / sampling["temperature"])
    weights /= weights.sum()
    are_likelier = weights[None, :] > weights[:, None]
    weights *= (
        (are_likelier.sum(1) < sampling.get("top_k", VOCABULARY))
        & (are_likelier @ weights <= sampling.get("top_p", 1))
        & (weights >= weights.max() * sampling.get("min_p", 0))
    )
    return weights / weights.sum()


def response_probabilities(model, sampling):
    responses = {(): 1.0}
    for _ in range(TOKENS):
        logits = model(torch.tensor([[*PROMPT, *response] for response in responses])).logits
        responses = {
            (*response, token): before * probability
            for (response, before), row in zip(responses.items(), logits[:, -1], strict=True)
            for token, probability in enumerate(
                next_probabilities(row.double().numpy(), np.array(response, int), sampling)
            )
            if probability
        }
    return responses


def compare(model, sampling, answers):
    expected = response_probabilities(model, sampling)
    seen = collections.Counter(tuple(answer["output_ids"]) for answer in answers)
    cells = [[0, 0.0]]  # Neighbours are pooled, until the test holds for each cell.
    for response, probability in expected.items():
        if cells[-1][1] >= 10:
            cells.append([0, 0.0])
        cells[-1][0] += seen[response]
        cells[-1][1] += probability * len(answers)
    cells[-2:] = [np.sum(cells[-2:], 0)]
    steps = [answer["meta_info"]["spec_verify_ct"] for answer in answers]
    return {
        "impossible": sum(count for response, count in seen.items() if response not in expected),
        "cells": len(cells),
        "p": chisquare(*np.transpose(cells), sum_check=False).pvalue,
        "by steps": [steps.count(count) for count in range(1, TOKENS)],
    }


def sample(engine, model, samplings, is_seeded):
    """All kinds share each batch, so a node that got another request's parameters would show."""
    requests = [
        sampling | {"max_new_tokens": TOKENS, "sampling_seed": seed if is_seeded else None}
        for seed, sampling in enumerate(samplings * SAMPLES)
    ]
    answers = engine.generate(input_ids=[PROMPT] * len(requests), sampling_params=requests)
    return [compare(model, one, answers[n :: len(samplings)]) for n, one in enumerate(samplings)]


def route(engine, model):
    prompts = [[token, *PROMPT] for token in range(4)]
    sampling = {"temperature": 0.5, "max_new_tokens": 30}
    answers = engine.generate(
        input_ids=prompts, sampling_params=sampling, return_routed_experts=True
    )
    found = collections.defaultdict(list)
    for prompt, answer in zip(prompts, answers, strict=True):
        tokens = torch.tensor([prompt + answer["output_ids"][:-1]])
        scores = torch.stack(model(tokens, output_router_logits=True).router_logits, 1)
        returned = np.frombuffer(pybase64.b64decode(answer["meta_info"]["routed_experts"]), "i4")
        returned = torch.tensor(returned).long().view(-1, LAYERS, EXPERTS_PER_TOKEN)
        # By score, since rounding may decide between two experts that are nearly tied.
        shortfall = (
            scores.topk(EXPERTS_PER_TOKEN).values
            - scores.gather(2, returned).sort(descending=True).values
        )
        found["misrouted"].append(int((shortfall.abs() > 1e-3).sum()))
        found["accepted"].append(answer["meta_info"]["spec_num_correct_drafts"])
    return found


def main(job):
    import sglang

    with tempfile.TemporaryDirectory() as folder:
        model = build_model(folder)
        engine = sglang.Engine(model_path=folder, **job["engine"])
        try:
            plans.dictate(plans.FIXED)
            found = {"seeded": sample(engine, model, job["samplings"], is_seeded=True)}
            plans.dictate(plans.CHANGING)
            found["unseeded"] = sample(engine, model, job["samplings"], is_seeded=False)
            found["experts"] = route(engine, model)
        finally:
            engine.shutdown()
    print("\nfound:", json.dumps(found))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
