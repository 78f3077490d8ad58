"""Runs inside vLLM's environment: set an engine's logprobs beside those that it should report.

The oracle is the model in `transformers`, and each sampling parameter as vLLM documents it.
"""

import math

import torch

PROMPT = "one two three four, one two three four, one two"  # Three fit one prefill step.
TOKENS = 7
EOS = 50256
ONE, TWO, THREE, FOUR, COMMA = 530, 734, 1115, 1440, 11
BAD_WORD = ", one two"
SAMPLED = {"temperature": 0.7, "seed": 1}
PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.1}
# The requests of each list run together.
BATCHES = [
    {
        "greedy": {},
        "top_k": SAMPLED | {"top_k": 5},
        "top_p and penalties": SAMPLED | PENALTIES | {"temperature": 1.2, "top_p": 0.9},
    },
    {
        # The first draft ends past the minimum. EOS is among the six logprobs at every position.
        "min_tokens": {"min_tokens": 3, "allowed_token_ids": [ONE, TWO, THREE, FOUR, COMMA, EOS]},
        "bad_words": SAMPLED | {"bad_words": [BAD_WORD]},
    },
    {"logprob_token_ids": SAMPLED | {"logprobs": 2, "logprob_token_ids": [7, EOS]}},
]


def compare(llm):
    """For each request: the largest error in a logprob, and the ids at each position."""
    from transformers import AutoModelForCausalLM
    from vllm import SamplingParams

    config = llm.llm_engine.model_config
    model = AutoModelForCausalLM.from_pretrained(config.model, dtype=torch.float32)
    prompt, found = llm.get_tokenizer().encode(PROMPT), {}
    for batch in BATCHES:
        usual = {"temperature": 0, "max_tokens": TOKENS, "logprobs": 6}
        sampling = [SamplingParams(**usual | given) for given in batch.values()]
        results = llm.generate([PROMPT] * len(batch), sampling, use_tqdm=False)
        for name, params, result in zip(batch, sampling, results, strict=True):
            response, errors = list(result.outputs[0].token_ids), []
            with torch.no_grad():
                logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
            reported = result.outputs[0].logprobs
            for position, (row, by_id) in enumerate(zip(logits, reported, strict=True)):
                if config.logprobs_mode == "processed_logprobs":
                    row = process(row, params, prompt, response[:position])
                expected = row.log_softmax(0)
                errors += [error(one.logprob, float(expected[id_])) for id_, one in by_id.items()]
            found[name] = {"error": max(errors), "ids": list(map(sorted, reported))}
    return found


def error(found, expected):
    if math.isnan(found):
        return math.inf
    return 0 if found == expected else abs(found - expected)


def process(logits, params, prompt, response):
    logits = logits.clone()
    for token in {*prompt, *response}:
        logits[token] *= params.repetition_penalty ** (1 if logits[token] < 0 else -1)
    for token in set(response):
        logits[token] -= params.presence_penalty + params.frequency_penalty * response.count(token)
    if params.allowed_token_ids:
        allowed = logits[params.allowed_token_ids]
        logits.fill_(-math.inf)[params.allowed_token_ids] = allowed
    if len(response) < params.min_tokens:
        logits[EOS] = -math.inf
    if params.bad_words and response[-2:] == [COMMA, ONE]:
        logits[TWO] = -math.inf
    logits /= params.temperature or 1
    if params.top_k > 0:
        logits[logits < logits.topk(params.top_k).values[-1]] = -math.inf
    if params.top_p < 1:
        probabilities, ids = logits.double().softmax(0).sort(descending=True)
        logits[ids[probabilities.cumsum(0) - probabilities >= params.top_p]] = -math.inf
    return logits
